"""Muon's kernel in Triton: the passes around Newton-Schulz, with sums and states as on the CPU."""

import triton
import triton.language as tl

from mmopt_plugin.backends import rule
from mmopt_plugin.backends.triton.common import agreeing_share, count_agreement, flag_bad_gradient
from mmopt_plugin.backends.triton.formats import (
    INFINITY,
    TINY,
    Chunk,
    Launch,
    Tile,
    block_scales,
    chunk_at,
    chunk_of_zeros,
    ema,
    folded,
    load,
    load_grad,
    load_state,
    load_weight,
    steps,
    store_work,
)
from mmopt_plugin.backends.triton.last_pass import rewrite_tile

TALLEST = 2  # the greatest height of a pass
_ROW_EPS = tl.constexpr(rule.ROW_EPS)
_ROW_RATE = tl.constexpr(rule.ROW_RATE)


@triton.jit
def _measure_gradient(t: Tile, h: tl.tuple, UNUSED: tl.constexpr) -> None:
    squares = folded(chunk_of_zeros(t))
    for row in steps(t.first_row, t.end_row, t.row_lanes.shape[0]):
        for start in steps(0, t.columns, t.block):
            stop = tl.minimum(start + t.block, t.columns)
            scales = block_scales(t, t.state_0, t.scales_0, row, start)
            for column in steps(start, stop, t.column_lanes.shape[0]):
                c = chunk_at(t, row, column, stop)
                g = load_grad(t, c)
                m = ema(load_state(t, t.state_0, c, scales), g, h.one_minus_momentum)
                store_work(t, c, ema(m, g, h.look_ahead))
                squares += folded(g * g)
    tl.store(t.partial, tl.sum(squares))


@triton.jit
def _row_factors(h: tl.tuple, statistic: tl.tensor) -> tl.tensor:
    return tl.where(h.normalize_rows > 0, 1 / (tl.sqrt(statistic) + _ROW_EPS), 1.0)


@triton.jit
def _measure_direction(t: Tile, h: tl.tuple, UNUSED: tl.constexpr) -> None:
    if tl.load(t.outcome) == 0:
        before = tl.full(t.row_lanes.shape, 0.0, tl.float32)
        after = before
        counts = folded(chunk_of_zeros(t)), folded(chunk_of_zeros(t))
        for row in steps(t.first_row, t.end_row, t.row_lanes.shape[0]):
            squares = chunk_of_zeros(t)
            for column in steps(0, t.columns, t.column_lanes.shape[0]):
                c = chunk_at(t, row, column, t.columns)
                d, g = load(t.work, c), load_grad(t, c)
                squares += d * d
                counts = count_agreement(counts, d, g)
            rows, row_sums = row + t.row_lanes, tl.sum(squares, axis=1)
            old = tl.load(t.small_0 + rows, rows < t.end_row, other=0.0)
            statistic = ema(old, row_sums / t.columns, _ROW_RATE)
            tl.debug_barrier()
            tl.store(t.small_0 + rows, statistic, rows < t.end_row)
            factors = _row_factors(h, statistic)
            before += row_sums
            after += row_sums * factors * factors
        tl.store(t.partial, tl.sum(before))
        tl.store(t.partial + 1, tl.sum(after))
        tl.store(t.partial + 2, tl.sum(counts[0]))
        tl.store(t.partial + 3, tl.sum(counts[1]))


@triton.jit
def _decide_rate(t: Tile, h: tl.tuple, UNUSED: tl.constexpr) -> None:
    share = agreeing_share(t.sums + 2)
    gain = tl.sqrt(tl.load(t.sums) / tl.maximum(tl.load(t.sums + 1), TINY))
    tl.store(t.scratch, h.lr * gain / tl.where(h.cautious > 0, share, 1.0))


@triton.jit
def _advance(t: Tile, context: tl.tuple, c: Chunk, scales: tl.tuple, UNUSED: tl.constexpr) -> tl.tuple:
    h, rate = context
    d, g = load(t.work, c), load_grad(t, c)
    m = ema(load_state(t, t.state_0, c, scales[0]), g, h.one_minus_momentum)
    rates = rate * _row_factors(h, tl.load(t.small_0 + c.rows, c.has_row, other=1.0))
    update = tl.where(d * g > tl.where(h.cautious > 0, 0.0, -INFINITY), d, 0.0)
    return m, m, load_weight(t, c) * (1 - h.lr * h.muon_decay) - rates[:, None] * update, 0.0


@triton.jit
def _descend(t: Tile, h: tl.tuple, UNUSED: tl.constexpr) -> None:
    if tl.load(t.outcome) == 0:
        rewrite_tile(t, (h, tl.load(t.scratch)), _advance, False, h.lr != 0, True)


LAUNCHES = [
    Launch(_measure_gradient, height=TALLEST),
    Launch(flag_bad_gradient),
    Launch(_measure_direction, height=TALLEST),
    Launch(_decide_rate),
    Launch(_descend),
]

"""Muon's kernel for the CPU: one pass before Newton-Schulz, and two after it.

The first writes ``u`` into ``work``, and the others find the direction there. The small state is ``R``. No
state changes before the gradient is known to be good, so the last pass computes the momentum again.
"""

from __future__ import annotations

import math
from typing import Any

from mmopt_plugin.backends.cpu.common import agreeing_share, count_agreement, flag_bad_gradient
from mmopt_plugin.backends.cpu.formats import (
    Tile,
    block_at,
    block_scale,
    buffer_state,
    commit_block,
    ema,
    f32,
    inline,
    load_state,
    no_extremes,
    store_weight,
    store_work,
)
from mmopt_plugin.backends.cpu.pointers import load
from mmopt_plugin.backends.cpu.simd import LANES, splat, total, where
from mmopt_plugin.backends.rule import ROW_EPS, ROW_RATE
from mmopt_plugin.state.codes import TINY


def _measure_gradient(t: Tile, h: Any) -> None:
    energy = 0.0
    for row in range(t.first_row, t.end_row):
        squares = splat(0)
        for part in range(t.blocks_per_row):
            b = block_at(t, row, part)
            scale = block_scale(t.first, b)
            for i in range(b.start, b.stop, LANES):
                g = load(t.grad, i, b.stop - i)
                m = ema(load_state(t.first, b, i, scale), g, h.one_minus_momentum)
                store_work(t, i, b.stop - i, ema(m, g, h.look_ahead))
                squares += g * g
        energy += total(squares)
    t.partial[0] = energy


@inline
def _row_factor(t: Tile, h: Any, row: int) -> Any:
    return f32(1 / (math.sqrt(t.small[0][row]) + ROW_EPS) if h.normalize_rows else 1)


def _measure_direction(t: Tile, h: Any) -> None:
    if t.outcome[0]:
        return
    before = after = 0.0
    counts = splat(0), splat(0)
    for row in range(t.first_row, t.end_row):
        squares, stop = splat(0), (row + 1) * t.columns
        for i in range(row * t.columns, stop, LANES):
            d, g = load(t.work, i, stop - i), load(t.grad, i, stop - i)
            squares += d * d
            counts = count_agreement(counts, d, g)
        t.small[0][row] = ema(t.small[0][row], total(squares) / f32(t.columns), ROW_RATE)
        factor = _row_factor(t, h, row)
        before += total(squares)
        after += total(squares) * factor * factor
    sums = t.partial
    sums[0], sums[1], sums[2], sums[3] = before, after, total(counts[0]), total(counts[1])


def _decide_rate(t: Tile, h: Any) -> None:
    share = agreeing_share(t, 2) if h.cautious else 1.0
    t.scratch[0] = h.lr * math.sqrt(t.sums[0] / max(t.sums[1], TINY)) / share


def _descend(t: Tile, h: Any) -> None:
    if t.outcome[0]:
        return
    decay_factor, least_product = 1 - h.lr * h.muon_decay, 0.0 if h.cautious else -math.inf
    for row in range(t.first_row, t.end_row):
        rate = t.scratch[0] * _row_factor(t, h, row)
        for part in range(t.blocks_per_row):
            b = block_at(t, row, part)
            scale, extremes = block_scale(t.first, b), no_extremes()
            for i in range(b.start, b.stop, LANES):
                n = b.stop - i
                d, g = load(t.work, i, n), load(t.grad, i, n)
                m = ema(load_state(t.first, b, i, scale), g, h.one_minus_momentum)
                extremes = buffer_state(t.first, b, i, m, extremes)
                if h.lr != 0:
                    update = where(d * g > least_product, d, 0.0)
                    store_weight(t, i, n, load(t.weight, i, n) * decay_factor - rate * update)
            commit_block(t, t.first, b, extremes, True)


FUNCTIONS = _measure_gradient, flag_bad_gradient, _measure_direction, _decide_rate, _descend

"""Muon's passes around its iteration: one sweep before it, and two after.

The first writes ``u`` into ``work``, and the others find the direction there. The small state is ``R``. No
state changes before the gradient is known to be good, so the last sweep computes the momentum again.
"""

from __future__ import annotations

import math
from typing import Any

from mmopt_plugin.backends.cpu.channels_last import close_row, open_row, prefetch_row
from mmopt_plugin.backends.cpu.formats import (
    Tile,
    block_at,
    block_scale,
    commit_block,
    ema,
    f32,
    inline,
    load_state,
    no_extremes,
    stage_state,
    store_weight,
    store_work,
)
from mmopt_plugin.backends.cpu.pointers import load
from mmopt_plugin.backends.cpu.simd import LANES, splat, total, where
from mmopt_plugin.backends.rule import LEAST_AGREEMENT, ROW_EPS, ROW_RATE
from mmopt_plugin.state.codes import TINY


def _look_ahead(tile: Tile, h: Any) -> None:
    energy = 0.0
    for row in range(tile.first_row, tile.end_row):
        t, squares = open_row(tile, row, False), splat(0)
        for part in range(t.blocks_per_row):
            b = block_at(t, row, part)
            scale = block_scale(t.first, b)
            for i in range(b.start, b.stop, LANES):
                prefetch_row(tile, i, False)
                g = load(t.grad, i, b.stop - i)
                m = ema(load_state(t.first, b, i, scale), g, h.one_minus_momentum)
                store_work(t, i, b.stop - i, ema(m, g, h.look_ahead))
                squares += g * g
        energy += total(squares)
    tile.partial[0] = energy


def _judge(t: Tile, h: Any) -> None:
    t.outcome[0] = not math.isfinite(t.sums[0])


@inline
def _row_factor(t: Tile, h: Any, row: int) -> Any:
    return f32(1 / (math.sqrt(t.small[0][row]) + ROW_EPS) if h.normalize_rows else 1)


def _measure_direction(tile: Tile, h: Any) -> None:
    if tile.outcome[0]:
        return
    before = after = 0.0
    agreeing, nonzero = splat(0), splat(0)
    for row in range(tile.first_row, tile.end_row):
        t, squares, stop = open_row(tile, row, False), splat(0), (row + 1) * tile.columns
        for i in range(row * t.columns, stop, LANES):
            prefetch_row(tile, i, False)
            d, g = load(t.work, i, stop - i), load(t.grad, i, stop - i)
            squares += d * d
            agreeing, nonzero = where(d * g > 0, agreeing + 1, agreeing), where(g == 0, nonzero, nonzero + 1)
        t.small[0][row] = ema(t.small[0][row], total(squares) / f32(t.columns), ROW_RATE)
        factor = _row_factor(t, h, row)
        before += total(squares)
        after += total(squares) * factor * factor
    sums = tile.partial
    sums[0], sums[1], sums[2], sums[3] = before, after, total(agreeing), total(nonzero)


def _weigh(t: Tile, h: Any) -> None:
    share = max(t.sums[2] / max(t.sums[3], 1), LEAST_AGREEMENT) if h.cautious else 1.0
    t.scratch[0] = h.lr * math.sqrt(t.sums[0] / max(t.sums[1], TINY)) / share


def _descend(tile: Tile, h: Any) -> None:
    if tile.outcome[0]:
        return
    decay_factor, least_product = 1 - h.lr * h.decay, 0.0 if h.cautious else -math.inf
    for row in range(tile.first_row, tile.end_row):
        t, rate = open_row(tile, row, True), tile.scratch[0] * _row_factor(tile, h, row)
        for part in range(t.blocks_per_row):
            b = block_at(t, row, part)
            scale, extremes = block_scale(t.first, b), no_extremes()
            for i in range(b.start, b.stop, LANES):
                n = b.stop - i
                prefetch_row(tile, i, True)
                d, g = load(t.work, i, n), load(t.grad, i, n)
                m = ema(load_state(t.first, b, i, scale), g, h.one_minus_momentum)
                extremes = stage_state(t.first, b, i, m, extremes)
                if h.lr != 0:
                    update = where(d * g > least_product, d, 0.0)
                    store_weight(t, i, n, load(t.weight, i, n) * decay_factor - rate * update)
            commit_block(t, t.first, b, extremes, True)
        close_row(tile, row)


STAGES = {"muon": (_look_ahead, _judge, _measure_direction, _weigh, _descend)}

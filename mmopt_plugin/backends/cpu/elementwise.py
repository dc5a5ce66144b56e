"""The CPU's driver for elementwise math: the loops, loads and stores around an algorithm's functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from mmopt_plugin.backends.cpu import simd
from mmopt_plugin.backends.cpu.channels_last import close_row, open_row, prefetch_row
from mmopt_plugin.backends.cpu.formats import (
    Floats,
    Tile,
    block_at,
    block_scale,
    commit_block,
    ema,
    inline,
    load_state,
    no_extremes,
    stage_state,
    store_weight,
)
from mmopt_plugin.backends.cpu.pointers import load, store
from mmopt_plugin.backends.cpu.simd import LANES, first_lanes, splat, total, where
from mmopt_plugin.backends.param_info import Variant
from mmopt_plugin.backends.rule import Elementwise
from mmopt_plugin.backends.vocabulary import kernel_functions, translate

# Bound anew for each variant.
ADVANCE: Any = None
MEASURE: Any = None
DECIDE: Any = None
SKIPS_ELEMENTS = READS_WEIGHT = False


@inline
def _sign(values: Floats) -> Floats:
    return where(values > 0, 1.0, where(values < 0, -1.0, 0.0))


_WORDS = dict(ema=ema, sign=_sign, where=where, sqrt=simd.sqrt, maximum=simd.maximum, minimum=simd.minimum)


def _measure(tile: Tile, h: Any) -> None:
    scalars = splat(tile.small[0][0]), splat(tile.small[1][0])
    first_sum = second_sum = third_sum = 0.0
    for row in range(tile.first_row, tile.end_row):
        t = open_row(tile, row, READS_WEIGHT)
        for part in range(t.blocks_per_row):
            b = block_at(t, row, part)
            scales = block_scale(t.first, b), block_scale(t.second, b)
            first = second = third = splat(0)
            for i in range(b.start, b.stop, LANES):
                n = b.stop - i
                state = load_state(t.first, b, i, scales[0]), load_state(t.second, b, i, scales[1])
                prefetch_row(tile, i, READS_WEIGHT)
                terms = MEASURE(h, load(t.grad, i, n), load(t.weight, i, n), state, scalars)
                first += first_lanes(terms[0], n)
                second += first_lanes(terms[1], n)
                third += first_lanes(terms[2], n)
            first_sum += total(first)
            second_sum += total(second)
            third_sum += total(third)
    tile.partial[0], tile.partial[1], tile.partial[2] = first_sum, second_sum, third_sum


def _decide(t: Tile, h: Any) -> None:
    """It leaves the rate in the scratch, and behind that the scalars as they were."""
    ok = math.isfinite(t.sums[0]) and math.isfinite(t.sums[1]) and math.isfinite(t.sums[2])
    sums = where(ok, t.sums[0], 0.0), where(ok, t.sums[1], 0.0), where(ok, t.sums[2], 0.0)
    t.scratch[1], t.scratch[2] = t.small[0][0], t.small[1][0]
    scalars = splat(t.scratch[1]), splat(t.scratch[2])
    factor, first, second = DECIDE(h, sums, scalars)
    t.outcome[0] = not ok
    store(t.outcome, 1, 1, factor)
    t.scratch[0] = h.lr * t.outcome[1]
    store(t.small[0], 0, int(ok), first)
    store(t.small[1], 0, int(ok), second)


def _update(tile: Tile, h: Any) -> None:
    if not SKIPS_ELEMENTS and tile.outcome[0]:
        return
    rate, decay_factor = h.lr if SKIPS_ELEMENTS else tile.scratch[0], 1 - h.lr * h.decay
    moves = rate != 0 or decay_factor != 1
    scalars, verdict = (splat(tile.scratch[1]), splat(tile.scratch[2])), 0.0
    for row in range(tile.first_row, tile.end_row):
        t = open_row(tile, row, True)
        for part in range(t.blocks_per_row):
            b = block_at(t, row, part)
            scales = block_scale(t.first, b), block_scale(t.second, b)
            first_extremes = second_extremes = no_extremes()
            for i in range(b.start, b.stop, LANES):
                n = b.stop - i
                prefetch_row(tile, i, True)
                g, p = load(t.grad, i, n), load(t.weight, i, n)
                state = load_state(t.first, b, i, scales[0]), load_state(t.second, b, i, scales[1])
                direction, first, second = ADVANCE(h, g, p, state, scalars, rate)
                moved = p * decay_factor - rate * direction
                ok = g * g < math.inf
                if SKIPS_ELEMENTS and not simd.every(ok):
                    verdict, moved = math.nan, where(ok, moved, p)
                    first, second = where(ok, first, state[0]), where(ok, second, state[1])
                if moves:
                    store_weight(t, i, n, moved)
                first, second = first_lanes(first, n), first_lanes(second, n)
                first_extremes = stage_state(t.first, b, i, first, first_extremes)
                second_extremes = stage_state(t.second, b, i, second, second_extremes)
            commit_block(t, t.first, b, first_extremes, True)
            commit_block(t, t.second, b, second_extremes, True)
        close_row(tile, row)
    tile.partial[0] = verdict


def _report(t: Tile, h: Any) -> None:
    t.outcome[0] = not math.isfinite(t.sums[0])


def stages(kernel: Elementwise) -> tuple[Callable[..., None], ...]:
    return (_update, _report) if kernel.measure is None else (_measure, _decide, _update)


def bindings(kernel: Elementwise, variant: Variant) -> dict[str, Any]:
    functions = kernel_functions(kernel, len(variant.formats), variant.small_states)
    compiled = (translate(function, _WORDS, inline, lambda number: number) for function in functions)
    names = "ADVANCE", "MEASURE", "DECIDE"
    flags = {"SKIPS_ELEMENTS": kernel.measure is None, "READS_WEIGHT": kernel.reads_weight}
    return dict(zip(names, compiled, strict=False)) | flags

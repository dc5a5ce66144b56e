"""The CPU's driver for elementwise math: the loops, loads and stores around an algorithm's functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from mmopt_plugin.backends.cpu import simd
from mmopt_plugin.backends.cpu.common import flag_bad_gradient
from mmopt_plugin.backends.cpu.formats import (
    Floats,
    Tile,
    block_at,
    block_scale,
    buffer_state,
    commit_block,
    ema,
    inline,
    load_state,
    no_extremes,
    store_weight,
)
from mmopt_plugin.backends.cpu.pointers import load, store
from mmopt_plugin.backends.cpu.simd import LANES, first_lanes, splat, total, where
from mmopt_plugin.backends.rule import Elementwise
from mmopt_plugin.backends.vocabulary import kernel_functions, translate

# Bound anew for each variant.
ADVANCE: Any = None
MEASURE: Any = None
DECIDE: Any = None
SKIPS_ELEMENTS = False


@inline
def _sign(values: Floats) -> Floats:
    return where(values > 0, 1.0, where(values < 0, -1.0, 0.0))


_WORDS = dict(ema=ema, sign=_sign, where=where, sqrt=simd.sqrt, maximum=simd.maximum, minimum=simd.minimum)


def _measure(t: Tile, h: Any) -> None:
    scalars = splat(t.small[0][0]), splat(t.small[1][0])
    first_sum = second_sum = third_sum = 0.0
    for row in range(t.first_row, t.end_row):
        for part in range(t.blocks_per_row):
            b = block_at(t, row, part)
            scales = block_scale(t.first, b), block_scale(t.second, b)
            first = second = third = splat(0)
            for i in range(b.start, b.stop, LANES):
                n = b.stop - i
                state = load_state(t.first, b, i, scales[0]), load_state(t.second, b, i, scales[1])
                terms = MEASURE(h, load(t.grad, i, n), load(t.weight, i, n), state, scalars)
                first += first_lanes(terms[0], n)
                second += first_lanes(terms[1], n)
                third += first_lanes(terms[2], n)
            first_sum += total(first)
            second_sum += total(second)
            third_sum += total(third)
    t.partial[0], t.partial[1], t.partial[2] = first_sum, second_sum, third_sum


def _decide(t: Tile, h: Any) -> None:
    """Run the math's ``decide``, and leave in the scratch the rate and then the old scalars."""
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


def _update(t: Tile, h: Any) -> None:
    if not SKIPS_ELEMENTS and t.outcome[0]:
        return
    rate, decay_factor = h.lr if SKIPS_ELEMENTS else t.scratch[0], 1 - h.lr * h.decay
    moves = rate != 0 or decay_factor != 1
    scalars, verdict = (splat(t.scratch[1]), splat(t.scratch[2])), 0.0
    for row in range(t.first_row, t.end_row):
        for part in range(t.blocks_per_row):
            b = block_at(t, row, part)
            scales = block_scale(t.first, b), block_scale(t.second, b)
            first_extremes = second_extremes = no_extremes()
            for i in range(b.start, b.stop, LANES):
                n = b.stop - i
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
                first_extremes = buffer_state(t.first, b, i, first, first_extremes)
                second_extremes = buffer_state(t.second, b, i, second, second_extremes)
            commit_block(t, t.first, b, first_extremes, True)
            commit_block(t, t.second, b, second_extremes, True)
    t.partial[0] = verdict


def specialise(
    kernel: Elementwise, states: int, scalars: int
) -> tuple[tuple[Callable[..., None], ...], dict[str, Any]]:
    """Return the kernel's passes and decisions in order, and the values of this module's constants."""
    advance, *others = (
        translate(function, _WORDS, inline, lambda number: number)
        for function in kernel_functions(kernel, states, scalars)
    )
    if not others:
        return (_update, flag_bad_gradient), {"ADVANCE": advance, "SKIPS_ELEMENTS": True}
    return (_measure, _decide, _update), {"ADVANCE": advance, "MEASURE": others[0], "DECIDE": others[1]}

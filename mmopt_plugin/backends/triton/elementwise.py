"""Triton's driver for elementwise math: the loops, loads and stores around an algorithm's functions."""

import functools

import triton
import triton.language as tl

from mmopt_plugin.backends.rule import Elementwise
from mmopt_plugin.backends.triton.common import flag_bad_gradient
from mmopt_plugin.backends.triton.formats import (
    Chunk,
    Launch,
    Tile,
    chunk_at,
    chunk_of_zeros,
    ema,
    folded,
    is_finite,
    load_grad,
    load_state,
    load_weight,
    scales_of_states,
    steps,
)
from mmopt_plugin.backends.triton.last_pass import rewrite_tile
from mmopt_plugin.backends.vocabulary import kernel_functions, translate


@triton.jit
def _where(condition: tl.tensor, chosen: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(condition, chosen, otherwise)


@triton.jit
def _sign(values: tl.tensor) -> tl.tensor:
    return tl.where(values > 0, 1.0, tl.where(values < 0, -1.0, 0.0))


@triton.jit
def _sqrt(values: tl.tensor) -> tl.tensor:
    return tl.sqrt(values)


@triton.jit
def _maximum(values: tl.tensor, least: tl.tensor) -> tl.tensor:
    return tl.maximum(values, least)


@triton.jit
def _minimum(values: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(values, most)


_WORDS = dict(ema=ema, where=_where, sign=_sign, sqrt=_sqrt, maximum=_maximum, minimum=_minimum)
_WORDS.update(tl=tl, Values=tl.tensor, ValueTuple=tl.tuple)  # Triton looks the annotations up


@triton.jit
def _states(t: Tile, c: Chunk, scales: tl.tuple) -> tl.tuple:
    return load_state(t, t.state_0, c, scales[0]), load_state(t, t.state_1, c, scales[1])


@triton.jit
def _measure(t: Tile, h: tl.tuple, MEASURE: tl.constexpr) -> None:
    scalars = tl.load(t.small_0), tl.load(t.small_1)
    first = folded(chunk_of_zeros(t))
    second, third = first, first
    for row in steps(t.first_row, t.end_row, t.row_lanes.shape[0]):
        for start in steps(0, t.columns, t.block):
            stop = tl.minimum(start + t.block, t.columns)
            scales = scales_of_states(t, row, start)
            for column in steps(start, stop, t.column_lanes.shape[0]):
                c = chunk_at(t, row, column, stop)
                terms = MEASURE(h, load_grad(t, c), load_weight(t, c), _states(t, c, scales), scalars)
                first += folded(tl.where(c.mask, terms[0], 0.0))
                second += folded(tl.where(c.mask, terms[1], 0.0))
                third += folded(tl.where(c.mask, terms[2], 0.0))
    tl.store(t.partial, tl.sum(first))
    tl.store(t.partial + 1, tl.sum(second))
    tl.store(t.partial + 2, tl.sum(third))


@triton.jit
def _decide(t: Tile, h: tl.tuple, DECIDE: tl.constexpr) -> None:
    """Run the math's ``decide``, and leave in the scratch the rate and then the old scalars."""
    first, second, third = tl.load(t.sums), tl.load(t.sums + 1), tl.load(t.sums + 2)
    ok = is_finite(first) & is_finite(second) & is_finite(third)
    scalars = tl.load(t.small_0), tl.load(t.small_1)
    sums = tl.where(ok, first, 0.0), tl.where(ok, second, 0.0), tl.where(ok, third, 0.0)
    factor, first_scalar, second_scalar = DECIDE(h, sums, scalars)
    tl.store(t.outcome, tl.where(ok, 0.0, 1.0))
    tl.store(t.outcome + 1, factor)
    tl.store(t.scratch, h.lr * factor)
    tl.store(t.scratch + 1, scalars[0])
    tl.store(t.scratch + 2, scalars[1])
    tl.debug_barrier()
    tl.store(t.small_0, first_scalar, ok)
    tl.store(t.small_1, second_scalar, ok)


@triton.jit
def _within(c: Chunk, state: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Put 0 into the lanes beyond a coded block, which the math need not do."""
    if state.dtype.element_ty.primitive_bitwidth < 32:
        values = tl.where(c.mask, values, 0.0)
    return values


@triton.jit
def _advance(t: Tile, context: tl.tuple, c: Chunk, scales: tl.tuple, ADVANCE: tl.constexpr) -> tl.tuple:
    h, scalars, rate = context
    g, p, state = load_grad(t, c), load_weight(t, c), _states(t, c, scales)
    direction, first, second = ADVANCE(h, g, p, state, scalars, rate)
    moved = p * (1 - h.lr * h.decay) - rate * direction
    return _within(c, t.state_0, first), _within(c, t.state_1, second), moved, 0.0


@triton.jit
def _advance_where_good(
    t: Tile, context: tl.tuple, c: Chunk, scales: tl.tuple, ADVANCE: tl.constexpr
) -> tl.tuple:
    first, second, moved, _ = _advance(t, context, c, scales, ADVANCE)
    g, p, state = load_grad(t, c), load_weight(t, c), _states(t, c, scales)
    ok = is_finite(g * g)
    first, second = tl.where(ok, first, state[0]), tl.where(ok, second, state[1])
    return first, second, tl.where(ok, moved, p), folded(g * g * 0)


@triton.jit
def _update_tensor(t: Tile, h: tl.tuple, ADVANCE: tl.constexpr) -> None:
    if tl.load(t.outcome) == 0:
        rate, scalars = tl.load(t.scratch), (tl.load(t.scratch + 1), tl.load(t.scratch + 2))
        moves = (rate != 0) | (h.lr * h.decay != 0)
        rewrite_tile(t, (h, scalars, rate), _advance, ADVANCE, moves, True)


@triton.jit
def _update_elements(t: Tile, h: tl.tuple, ADVANCE: tl.constexpr) -> None:
    context = h, (h.lr, h.lr), h.lr  # such math has no scalars
    tl.store(t.partial, rewrite_tile(t, context, _advance_where_good, ADVANCE, h.lr != 0, True))


@functools.cache
def launches(kernel: Elementwise, states: int, scalars: int) -> list[Launch]:
    """Return the passes and decisions in order. Each one's option is the math's function that it runs."""
    advance, *others = (
        translate(function, _WORDS, triton.jit, tl.constexpr)
        for function in kernel_functions(kernel, states, scalars)
    )
    if not others:
        return [Launch(_update_elements, advance), Launch(flag_bad_gradient)]
    return [Launch(_measure, others[0]), Launch(_decide, others[1]), Launch(_update_tensor, advance)]

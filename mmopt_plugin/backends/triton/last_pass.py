"""The pass that writes a tile's new state and weights, in whatever formats they have."""

import triton
import triton.language as tl

from mmopt_plugin.backends.triton.formats import (
    INFINITY,
    Chunk,
    Tile,
    chunk_at,
    chunk_of_zeros,
    folded,
    scales_of_states,
    steps,
    store_scales,
    store_state,
    store_weight,
)


@triton.jit
def _store_states(t: Tile, c: Chunk, values: tl.tuple, scales: tl.tuple, DITHERS: tl.constexpr) -> None:
    store_state(t, t.state_0, c, values[0], scales[0], t.stochastic_0, DITHERS)
    store_state(t, t.state_1, c, values[1], scales[1], t.stochastic_1, DITHERS)


@triton.jit
def _widened(extremes: tl.tuple, states: tl.tuple) -> tl.tuple:
    """Update each state's largest magnitude and least positive value. The compiler drops unused ones."""
    return (
        tl.maximum(extremes[0], tl.abs(states[0])),
        tl.minimum(extremes[1], tl.where(states[0] > 0, states[0], INFINITY)),
        tl.maximum(extremes[2], tl.abs(states[1])),
        tl.minimum(extremes[3], tl.where(states[1] > 0, states[1], INFINITY)),
    )


@triton.jit
def _rewrite_block(
    t: Tile,
    context: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    moves: tl.tensor,
    verdicts: tl.tensor,
    ADVANCE: tl.constexpr,
    OPTION: tl.constexpr,
    DITHERS: tl.constexpr,
) -> tl.tensor:
    """Advance one block of coded state, and store its codes, scales and weights.

    New values cannot be coded before the block's scale is known, so they wait in registers.

    A block that is too long for that is advanced twice. Its weights move the second time, since the math
    may read them.
    """
    WIDTH: tl.constexpr = t.column_lanes.shape[0]
    stop = tl.minimum(start + t.block, t.columns)
    scales, zeros = scales_of_states(t, row, start), chunk_of_zeros(t)
    extremes, kept = (zeros, zeros + INFINITY, zeros, zeros + INFINITY), ()
    for place in tl.static_range(len(t.kept)):
        first, second = zeros, zeros
        if start + place * WIDTH < stop:
            c = chunk_at(t, row, start + place * WIDTH, stop)
            first, second, weight, verdict = ADVANCE(t, context, c, scales, OPTION)
            store_weight(t, c, weight, moves)
            verdicts += verdict
        kept = kept + ((first, second),)  # type: ignore[assignment]  # noqa: RUF005 (Triton lacks *)
    for place in tl.static_range(len(t.kept)):
        extremes = _widened(extremes, kept[place])
    if len(t.kept) == 0:
        for column in steps(start, stop, WIDTH):
            extremes = _widened(extremes, ADVANCE(t, context, chunk_at(t, row, column, stop), scales, OPTION))

    tops = tl.max(extremes[0], axis=1), tl.max(extremes[2], axis=1)
    bottoms = tl.min(extremes[1], axis=1), tl.min(extremes[3], axis=1)
    tl.debug_barrier()
    new_scales = (
        store_scales(t, t.state_0, t.scales_0, row, start, tops[0], bottoms[0]),
        store_scales(t, t.state_1, t.scales_1, row, start, tops[1], bottoms[1]),
    )

    for place in tl.static_range(len(t.kept)):
        if start + place * WIDTH < stop:
            c = chunk_at(t, row, start + place * WIDTH, stop)
            _store_states(t, c, kept[place], new_scales, DITHERS)
    if len(t.kept) == 0:
        for column in steps(start, stop, WIDTH):
            c = chunk_at(t, row, column, stop)
            first, second, weight, verdict = ADVANCE(t, context, c, scales, OPTION)
            store_weight(t, c, weight, moves)
            verdicts += verdict
            _store_states(t, c, (first, second), new_scales, DITHERS)
    return verdicts


@triton.jit
def rewrite_tile(
    t: Tile,
    context: tl.tuple,
    ADVANCE: tl.constexpr,
    OPTION: tl.constexpr,
    moves: tl.tensor,
    STORES_FP32: tl.constexpr,
    DITHERS: tl.constexpr = True,
) -> tl.tensor:
    """Store what ``ADVANCE(t, context, chunk, scales, OPTION)`` returns: two states, weights and verdicts.

    Returns the sum of the verdicts. Weights are left alone unless ``moves``. Coded states must be 0
    outside the chunk's mask, or those lanes would reach the block's scale.
    """
    FIRST_BITS: tl.constexpr = t.state_0.dtype.element_ty.primitive_bitwidth
    SECOND_BITS: tl.constexpr = t.state_1.dtype.element_ty.primitive_bitwidth
    verdicts = folded(chunk_of_zeros(t))
    for row in steps(t.first_row, t.end_row, t.row_lanes.shape[0]):
        for start in steps(0, t.columns, t.block):
            if FIRST_BITS < 32 or SECOND_BITS < 32:
                verdicts = _rewrite_block(t, context, row, start, moves, verdicts, ADVANCE, OPTION, DITHERS)
            else:
                scales = scales_of_states(t, row, start)
                for column in steps(0, t.columns, t.column_lanes.shape[0]):
                    c = chunk_at(t, row, column, t.columns)
                    first, second, weight, verdict = ADVANCE(t, context, c, scales, OPTION)
                    verdicts += verdict
                    store_weight(t, c, weight, moves)
                    if STORES_FP32:
                        _store_states(t, c, (first, second), scales, False)
    return tl.sum(verdicts)

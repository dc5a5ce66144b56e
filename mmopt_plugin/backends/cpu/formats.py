"""Loads and stores of weights and state, in each of their formats."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba.extending import register_jitable

from mmopt_plugin.backends.cpu.pointers import (
    holds_bf16,
    holds_fp16,
    holds_fp32,
    holds_int4,
    holds_int8,
    holds_nothing,
    holds_uint8,
    load,
    prefetch,
    store,
)
from mmopt_plugin.backends.cpu.simd import (
    LANES,
    bits_of,
    count_from,
    from_bits,
    largest,
    magnitude,
    maximum,
    minimum,
    smallest,
    splat,
    sqrt,
    to_floats,
    to_words,
    truncate,
    where,
)
from mmopt_plugin.state.codes import LOG_RANGE, LOG_STEPS, TINY, TOP_CODE, TOP_HALF, TOP_NIBBLE
from mmopt_plugin.state.rounding import FP16_SMALLEST_NORMAL, MIX_1, MIX_2

# Only compiled code calls these functions. Their wrappers for C would take a tenth of the compilation's time.
_OPTIONS = dict(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)
jit = register_jitable(**_OPTIONS)
inline = register_jitable(**_OPTIONS, forceinline=True)

f32 = np.float32
_EIGHT = int(f32(8 + 0.5 / 65536).view(np.uint32))  # its bits; the last one is worth 2⁻²⁰
Floats: TypeAlias = Any
Pointer: TypeAlias = Any


class Stored(NamedTuple):
    """The pointers to one full-size state."""

    values: Pointer
    scales: Pointer
    buffer: Pointer  # this thread's fp32 copy of the block that is being updated
    stochastic: bool


class Tile(NamedTuple):
    """A row of the table with typed pointers, and the rows that this call covers."""

    weight: Pointer
    grad: Pointer
    work: Pointer
    first: Stored
    second: Stored
    small: tuple[Pointer, ...]
    sums: Pointer  # the totals of the last reduction
    partial: Pointer  # this tile's share of the next one
    scratch: Pointer
    outcome: Pointer
    first_row: int
    end_row: int
    rows: int
    columns: int
    numel: int
    block: int
    blocks_per_row: int
    global_rows: int
    global_numel: int
    stochastic: bool
    counter: int
    dither: Any
    scale_eps: Any


class Block(NamedTuple):
    """Elements of one row that share their scales. A row without a code is one block."""

    number: int
    start: int
    stop: int
    padding: int  # the unused halves of bytes that 4-bit codes have before this row


@inline
def block_at(t: Tile, row: int, part: int) -> Block:
    start = row * t.columns + part * t.block
    stop = min(start + t.block, (row + 1) * t.columns, t.numel)
    return Block(row * t.blocks_per_row + part, start, stop, row * (t.columns & 1))


@inline
def ema(average: Floats, value: Floats, one_minus_beta: float) -> Floats:
    return f32(1 - one_minus_beta) * average + f32(one_minus_beta) * value


@inline
def _random_words(t: Tile, index: int) -> Any:
    words = count_from(t.counter + index)
    words = (words ^ (words >> 16)) * MIX_1
    words = (words ^ (words >> 13)) * MIX_2
    return words ^ (words >> 16)


@inline
def _with_sign_of(values: Floats, size: Floats) -> Floats:
    return from_bits(bits_of(size) | (bits_of(values) & 0x80000000))


@inline
def _to_nearest_bf16(bits: Any) -> Any:
    """Round fp32 bits to the nearest bf16, for a store that drops the low half."""
    return bits + 0x7FFF + ((bits >> 16) & 1)


@inline
def store_work(t: Tile, index: int, count: int, values: Floats) -> None:
    rounded = from_bits(_to_nearest_bf16(bits_of(values))) if holds_bf16(t.work) else values
    store(t.work, index, count, rounded)


@inline
def store_weight(t: Tile, index: int, count: int, values: Floats) -> None:
    if holds_bf16(t.weight):
        bits = bits_of(values)
        bits = bits + (_random_words(t, index) >> 16) if t.stochastic else _to_nearest_bf16(bits)
        values = where(values == values, from_bits(bits), values)
    elif holds_fp16(t.weight) and t.stochastic:
        size = magnitude(values)
        lift = where(size < FP16_SMALLEST_NORMAL, FP16_SMALLEST_NORMAL, 0.0)
        size = from_bits((bits_of(size + lift) + (_random_words(t, index) >> 19)) & 0xFFFFE000) - lift
        values = where(values == values, _with_sign_of(values, size), values)
    store(t.weight, index, count, values)


@inline
def _fractions(t: Tile, index: int) -> Floats:
    return (to_floats(_random_words(t, index) & 0xFFFF) + 0.5) * (1 / 65536)


@inline
def _is_coded(state: Stored) -> bool:
    return not (holds_fp32(state.values) or holds_nothing(state.values))


@inline
def _log_spacing(largest_value: float, smallest_value: float) -> Floats:
    span = to_floats(bits_of(splat(largest_value)) - bits_of(splat(smallest_value)))
    return minimum(maximum(span, 1), LOG_RANGE) * (1 / LOG_STEPS)


@inline
def block_scale(state: Stored, b: Block) -> tuple[Floats, Floats]:
    """Load what ``load_state`` needs of a block: its scale, and for the logarithmic code its spacing."""
    if holds_uint8(state.values):
        top, bottom = state.scales[2 * b.number], state.scales[2 * b.number + 1]
        return splat(top), _log_spacing(top, bottom)
    if holds_int4(state.values):
        return splat(state.scales[b.number] * f32(1 / TOP_NIBBLE)), splat(0)
    return splat(state.scales[b.number] if _is_coded(state) else f32(1)), splat(0)


@inline
def load_state(state: Stored, b: Block, index: int, scale: tuple[Floats, Floats]) -> Floats:
    values = load(state.values, index + b.padding * holds_int4(state.values), b.stop - index)
    if holds_uint8(state.values):
        depth = to_words(((LOG_STEPS + 1) - values) * scale[1])
        return where(values > 0, from_bits(bits_of(scale[0]) - depth), 0.0)
    if holds_int8(state.values):
        values = values * magnitude(values) * (1 / TOP_CODE**2)
    return values * scale[0] if _is_coded(state) else values


@inline
def no_extremes() -> tuple[Floats, Floats]:
    return splat(0), splat(math.inf)


@inline
def buffer_state(
    state: Stored, b: Block, index: int, values: Floats, extremes: tuple[Floats, Floats]
) -> tuple[Floats, Floats]:
    """Store fp32 state. A coded block waits for ``commit_block``, which needs the returned extremes.

    The lanes beyond the block must be 0, or they would reach its scale.
    """
    if not _is_coded(state):
        store(state.values, index, b.stop - index, values)
        return extremes
    store(state.buffer, index - b.start, LANES, values)
    if holds_uint8(state.values):
        return maximum(values, extremes[0]), minimum(where(values > 0, values, math.inf), extremes[1])
    return maximum(magnitude(values), extremes[0]), extremes[1]


@inline
def commit_block(t: Tile, state: Stored, b: Block, extremes: tuple[Floats, Floats], dithers: bool) -> None:
    """Encode the block that ``buffer_state`` has filled, and store its codes and scales."""
    if holds_uint8(state.values):
        _commit_logarithms(t, state, b, extremes)
    elif holds_int4(state.values):
        _commit_nibbles(t, state, b, largest(extremes[0]))
    elif _is_coded(state):
        _commit_signed(t, state, b, largest(extremes[0]), dithers)


@inline
def _commit_logarithms(t: Tile, state: Stored, b: Block, extremes: tuple[Floats, Floats]) -> None:
    top = largest(extremes[0])
    bottom = min(smallest(extremes[1]), top)
    state.scales[2 * b.number], state.scales[2 * b.number + 1] = top, bottom
    inverse = 1 / _log_spacing(top, bottom)
    for i in range(b.start, b.stop, LANES):
        values = load(state.buffer, i - b.start, LANES)
        depth = to_floats(bits_of(splat(top)) - bits_of(values)) * inverse + _fractions(t, i)
        depth = where(values > 0, minimum(depth, LOG_STEPS), LOG_STEPS + 1)
        codes = ((LOG_STEPS + 1) - to_words(depth)) & 0xFF  # the mask lets LLVM skip the trip through floats
        store(state.values, i, b.stop - i, to_floats(codes))


@inline
def _commit_nibbles(t: Tile, state: Stored, b: Block, scale: Any) -> None:
    state.scales[b.number] = scale
    inverse = f32(1) / scale if scale >= TINY else f32(0)
    for i in range(b.start, b.stop, LANES):
        noise = from_bits((_random_words(t, i) & 0xFFFF) * 16 | _EIGHT)  # 8 + _fractions(t, i), but quicker
        levels = load(state.buffer, i - b.start, LANES) * inverse * TOP_NIBBLE
        store(state.values, i + b.padding, b.stop - i, levels + noise)


@inline
def _commit_signed(t: Tile, state: Stored, b: Block, scale: Any, dithers: bool) -> None:
    if holds_fp16(state.values):
        scale = max(scale / f32(TOP_HALF) + t.scale_eps, f32(TINY))
    state.scales[b.number] = scale
    inverse = f32(1) / scale if scale >= TINY else f32(0)
    for i in range(b.start, b.stop, LANES):
        prefetch(t.grad, i + b.stop - b.start)  # this loop only computes: let the next block arrive meanwhile
        prefetch(t.weight, i + b.stop - b.start)
        values = load(state.buffer, i - b.start, LANES) * inverse
        if holds_int8(state.values):
            level = magnitude(values) * TOP_CODE**2
            if state.stochastic:
                below = truncate(sqrt(level))
                code = where(level - below * below > _fractions(t, i) * (below + below + 1), below + 1, below)
                code = minimum(code, TOP_CODE)
            elif dithers:
                root, count = sqrt(level), b.stop - i
                stays = truncate(root + 0.5) == magnitude(load(state.values, i, count))
                code = root + where(load(t.grad, i, count) == 0, where(stays, t.dither, 0.5), 0.5)
            else:
                code = sqrt(level) + 0.5
            values = _with_sign_of(values, code)
        store(state.values, i, b.stop - i, values)

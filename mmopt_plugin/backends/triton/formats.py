"""Loads and stores of weights and state, in each of their formats.

A program walks its tile in chunks of ``ROWS`` by ``COLUMNS``. Anything smaller than a chunk is held by
several threads at once, so a barrier stands between loading such a value and storing over it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mmopt_plugin.backends import param_info, rule
from mmopt_plugin.backends.triton import tiling
from mmopt_plugin.state import codes, rounding

PITCH = tl.constexpr(param_info.PITCH)
FULL_WIDTH = tl.constexpr(tiling.FULL_WIDTH)
TINY = tl.constexpr(codes.TINY)
INFINITY = tl.constexpr(float("inf"))
LEAST_AGREEMENT = tl.constexpr(rule.LEAST_AGREEMENT)
_LOG_STEPS = tl.constexpr(float(codes.LOG_STEPS))
_LOG_RANGE = tl.constexpr(float(codes.LOG_RANGE))
_TOP_CODE = tl.constexpr(float(codes.TOP_CODE))
_TOP_NIBBLE = tl.constexpr(float(codes.TOP_NIBBLE))
_DITHER_STRIDE = tl.constexpr(codes.DITHER_STRIDE)
_DITHER_PERIOD = tl.constexpr(codes.DITHER_PERIOD)
_TOP_HALF = tl.constexpr(codes.TOP_HALF)
_MIX_1 = tl.constexpr(rounding.MIX_1)
_MIX_2 = tl.constexpr(rounding.MIX_2)
_FP16_SMALLEST_NORMAL = tl.constexpr(rounding.FP16_SMALLEST_NORMAL)


def _interpreted_steps(*bounds: tl.tensor | int) -> range:
    """Make a ``range`` from tensors, which an older Triton's interpreter cannot do under NumPy 2.4."""
    return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else int(b) for b in bounds))


steps = _interpreted_steps if triton.knobs.runtime.interpret else tl.range


class Launch(NamedTuple):
    """One pass or decision of a kernel."""

    function: Any
    option: Any = False  # a constant for it
    height: int = 1  # a pass with registers to spare takes this many wide chunks at once


class Tile(NamedTuple):
    """A row of the table with typed pointers, and the rows that this program covers.

    bf16 is held as int16, 4-bit codes as uint16, and a state that the rule lacks as int32. Only a
    field's type is known while compiling, so the length of a tuple stands for a constant.
    """

    weight: tl.tensor
    grad: tl.tensor
    work: tl.tensor
    weight_layout: tl.tuple  # empty if it is contiguous; the channels and positions if it is channels_last
    grad_layout: tl.tuple
    state_0: tl.tensor
    scales_0: tl.tensor
    state_1: tl.tensor
    scales_1: tl.tensor
    stochastic_0: tl.tuple  # has an item if that state's codes are rounded stochastically
    stochastic_1: tl.tuple
    small_0: tl.tensor
    small_1: tl.tensor
    small_2: tl.tensor
    small_3: tl.tensor
    sums: tl.tensor  # the totals of the last reduction
    partial: tl.tensor  # this tile's share of the next one
    scratch: tl.tensor
    outcome: tl.tensor
    first_row: tl.tensor
    end_row: tl.tensor
    columns: tl.tensor
    numel: tl.tensor
    block: tl.tensor
    global_rows: tl.tensor
    global_numel: tl.tensor
    stochastic: tl.tensor
    counter: tl.tensor
    step: tl.tensor
    scale_eps: tl.tensor
    row_lanes: tl.tensor  # 0 to ROWS - 1
    column_lanes: tl.tensor  # 0 to COLUMNS - 1
    nibble_lanes: tl.tensor  # one for each 4-bit code of a load: four if the rows are aligned, else two
    kept: tl.tuple  # an item for each chunk of a coded block that is kept in registers


class Chunk(NamedTuple):
    """The indices and masks of the elements that a program holds at once."""

    rows: tl.tensor
    has_row: tl.tensor
    columns: tl.tensor
    has_column: tl.tensor
    base: tl.tensor  # the first row's first element, in 64 bits
    offset: tl.tensor  # from there, in 32
    mask: tl.tensor
    row: tl.tensor  # the first one, and likewise the column
    column: tl.tensor
    end_column: tl.tensor


@triton.jit
def chunk_at(t: Tile, row: tl.tensor, column: tl.tensor, end_column: tl.tensor) -> Chunk:
    rows, columns = t.row_lanes + row, t.column_lanes + column
    has_row, has_column = rows < t.end_row, columns < end_column
    base = tl.cast(row, tl.int64) * t.columns
    offset = t.row_lanes[:, None] * t.columns + columns[None, :]
    tile_end = tl.minimum(t.numel, t.end_row.to(tl.int64) * t.columns)
    remaining = tl.minimum(tile_end - base, 1 << 30).to(tl.int32)
    mask = has_column[None, :] & (offset < remaining)
    return Chunk(rows, has_row, columns, has_column, base, offset, mask, row, column, end_column)


@triton.jit
def chunk_of_zeros(t: Tile) -> tl.tensor:
    return tl.full((t.row_lanes.shape[0], t.column_lanes.shape[0]), 0.0, tl.float32)


@triton.jit
def folded(values: tl.tensor) -> tl.tensor:
    """Reduce the terms of a sum over the tile to as few registers as can be had without another thread."""
    if values.shape[1] >= FULL_WIDTH:
        values = tl.sum(values, axis=0, keep_dims=True)
    return values


@triton.jit
def masked_unless(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Clear a mask unless the condition holds.

    A branch would cost registers, and the interpreter cannot broadcast ``mask & condition``.
    """
    return tl.where(condition, mask, False)


@triton.jit
def ema(average: tl.tensor, value: tl.tensor, one_minus_beta: tl.tensor) -> tl.tensor:
    return (1 - one_minus_beta) * average + one_minus_beta * value


@triton.jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values) < INFINITY


@triton.jit
def _addresses(array: tl.tensor, c: Chunk, layout: tl.tuple) -> tl.tensor:
    """Compute the addresses of a chunk, which counts in row-major order, in a tensor of either layout.

    ``channels_last`` stores each output channel transposed.

    A chunk's elements still lie close together there, so the caches serve all but the first access to a line.
    """
    if len(layout) == 0:
        addresses = array + c.base + c.offset
    else:
        channels, positions = layout
        size = channels * positions
        behind = (c.base % size.to(tl.int64)).to(tl.uint32)
        index = behind + c.offset.to(tl.uint32)  # from the start of an output channel
        within = index % size
        offset = index - within + within % positions * channels + within // positions
        addresses = array + (c.base - behind) + offset.to(tl.int32)
    return addresses


@triton.jit
def _load(addresses: tl.tensor, c: Chunk) -> tl.tensor:
    raw = tl.load(addresses, c.mask, other=0)
    if raw.dtype == tl.int16:
        values = (raw.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = raw.to(tl.float32)
    return values


@triton.jit
def load(state: tl.tensor, c: Chunk) -> tl.tensor:
    return _load(state + c.base + c.offset, c)


@triton.jit
def load_weight(t: Tile, c: Chunk) -> tl.tensor:
    return _load(_addresses(t.weight, c, t.weight_layout), c)


@triton.jit
def load_grad(t: Tile, c: Chunk) -> tl.tensor:
    return _load(_addresses(t.grad, c, t.grad_layout), c)


@triton.jit
def _random_words(t: Tile, c: Chunk) -> tl.tensor:
    words = (t.counter + c.base).to(tl.uint32) + c.offset.to(tl.uint32)
    words = (words ^ (words >> 16)) * _MIX_1
    words = (words ^ (words >> 13)) * _MIX_2
    return words ^ (words >> 16)


@triton.jit
def _half_of_last_place(bits: tl.tensor) -> tl.tensor:
    """Return what to add so that dropping the low half rounds to the nearest bf16, and a tie to even."""
    return 0x7FFF + ((bits >> 16) & 1)


@triton.jit
def store_work(t: Tile, c: Chunk, values: tl.tensor) -> None:
    if t.work.dtype.element_ty == tl.int16:
        bits = values.to(tl.uint32, bitcast=True)
        values = ((bits + _half_of_last_place(bits)) >> 16).to(tl.int16)
    tl.store(t.work + c.base + c.offset, values, c.mask)


@triton.jit
def store_weight(t: Tile, c: Chunk, values: tl.tensor, moves: tl.tensor) -> None:
    bits = values.to(tl.uint32, bitcast=True)
    if t.weight.dtype.element_ty == tl.int16:
        bits += tl.where(t.stochastic, _random_words(t, c) >> 16, _half_of_last_place(bits))
        stored = tl.where(values == values, bits >> 16, 0x7FC0).to(tl.int16)
    elif t.weight.dtype.element_ty == tl.float16:
        lift = tl.where(tl.abs(values) < _FP16_SMALLEST_NORMAL, _FP16_SMALLEST_NORMAL, 0.0)
        noisy = (tl.abs(values) + lift).to(tl.uint32, bitcast=True) + (_random_words(t, c) >> 19)
        size = (noisy >> 13 << 13).to(tl.float32, bitcast=True) - lift
        rounded = (size.to(tl.uint32, bitcast=True) | (bits >> 31 << 31)).to(tl.float32, bitcast=True)
        stored = tl.where(t.stochastic & (values == values), rounded, values).to(tl.float16)
    else:
        stored = values
    tl.store(_addresses(t.weight, c, t.weight_layout), stored, masked_unless(moves, c.mask))


@triton.jit
def _fractions(t: Tile, c: Chunk) -> tl.tensor:
    return ((_random_words(t, c) & 0xFFFF).to(tl.float32) + 0.5) * (1 / 65536)


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _block_numbers(t: Tile, row: tl.tensor, start: tl.tensor) -> tl.tensor:
    return (row + t.row_lanes).to(tl.int64) * ((t.columns + t.block - 1) // t.block) + start // t.block


@triton.jit
def _log_spacing(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    span = (_bits(top) - _bits(bottom)).to(tl.float32)
    return tl.minimum(tl.maximum(span, 1.0), _LOG_RANGE) * (1 / _LOG_STEPS)


@triton.jit
def block_scales(t: Tile, state: tl.tensor, scales: tl.tensor, row: tl.tensor, start: tl.tensor) -> tl.tuple:
    """Load the scales of the blocks that start at the column ``start``, one for each row of a chunk.

    The second value is the spacing of the logarithmic code.
    """
    has_row = row + t.row_lanes < t.end_row
    scale = tl.full(t.row_lanes.shape, 1.0, tl.float32)
    spacing = scale
    if state.dtype.element_ty == tl.uint8:
        scale = tl.load(scales + 2 * _block_numbers(t, row, start), has_row, other=0.0)
        bottom = tl.load(scales + 2 * _block_numbers(t, row, start) + 1, has_row, other=0.0)
        spacing = _log_spacing(scale, bottom)
    elif state.dtype.element_ty.primitive_bitwidth < 32:
        scale = tl.load(scales + _block_numbers(t, row, start), has_row, other=0.0)
    return scale, spacing


@triton.jit
def scales_of_states(t: Tile, row: tl.tensor, start: tl.tensor) -> tl.tuple:
    first = block_scales(t, t.state_0, t.scales_0, row, start)
    return first, block_scales(t, t.state_1, t.scales_1, row, start)


@triton.jit
def _nibble_words(t: Tile, state: tl.tensor, c: Chunk) -> tl.tuple:
    """Compute the addresses of the words that hold a chunk's 4-bit codes, and their mask."""
    CODES: tl.constexpr = t.nibble_lanes.shape[0]
    if CODES == 2:
        state = state.to(tl.pointer_type(tl.uint8))
    words, row_words = tl.arange(0, c.columns.shape[0] // CODES) + c.column // CODES, (t.columns + 1) // CODES
    addresses = (
        state + tl.cast(c.row, tl.int64) * row_words + (t.row_lanes[:, None] * row_words + words[None, :])
    )
    return addresses, c.has_row[:, None] & (words * CODES < c.end_column)[None, :]


@triton.jit
def _load_nibbles(t: Tile, state: tl.tensor, c: Chunk) -> tl.tensor:
    """Load 4-bit codes as fp32. Each is shifted to the top of a word and back, with its sign."""
    addresses, mask = _nibble_words(t, state, c)
    words = tl.load(addresses, mask, other=0).to(tl.int32)
    codes = (words[:, :, None] << (-4 * t.nibble_lanes + 28)[None, None, :]) >> 28
    return tl.reshape(codes, c.offset.shape).to(tl.float32)


@triton.jit
def _store_nibbles(t: Tile, state: tl.tensor, c: Chunk, codes: tl.tensor) -> None:
    addresses, mask = _nibble_words(t, state, c)
    nibbles = tl.reshape(codes.to(tl.int32) & 0x0F, (mask.shape[0], mask.shape[1], t.nibble_lanes.shape[0]))
    words = tl.sum(nibbles << (4 * t.nibble_lanes)[None, None, :], axis=2)
    tl.store(addresses, words.to(addresses.dtype.element_ty), mask)


@triton.jit
def load_state(t: Tile, state: tl.tensor, c: Chunk, scales: tl.tuple) -> tl.tensor:
    values = chunk_of_zeros(t)
    if state.dtype.element_ty == tl.uint16:
        values = _load_nibbles(t, state, c) * (scales[0] * (1 / _TOP_NIBBLE))[:, None]
    elif state.dtype.element_ty != tl.int32:
        values = load(state, c)
    if state.dtype.element_ty == tl.uint8:
        depth = ((-values + _LOG_STEPS + 1) * scales[1][:, None]).to(tl.int32)
        values = tl.where(values > 0, (_bits(scales[0])[:, None] - depth).to(tl.float32, bitcast=True), 0.0)
    elif state.dtype.element_ty == tl.int8:
        values = values * tl.abs(values) * (1 / (_TOP_CODE * _TOP_CODE)) * scales[0][:, None]
    elif state.dtype.element_ty == tl.float16:
        values = values * scales[0][:, None]
    return values


@triton.jit
def store_scales(
    t: Tile,
    state: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    top: tl.tensor,
    bottom: tl.tensor,
) -> tl.tuple:
    """Store a block's scales, given its extremes, and return what ``block_scales`` now would."""
    has_row = row + t.row_lanes < t.end_row
    spacing = top
    if state.dtype.element_ty == tl.uint8:
        bottom = tl.minimum(bottom, top)
        spacing = _log_spacing(top, bottom)
        tl.store(scales + 2 * _block_numbers(t, row, start), top, has_row)
        tl.store(scales + 2 * _block_numbers(t, row, start) + 1, bottom, has_row)
    elif state.dtype.element_ty.primitive_bitwidth < 32:
        if state.dtype.element_ty == tl.float16:
            top = tl.maximum(top / _TOP_HALF + t.scale_eps, TINY)
        tl.store(scales + _block_numbers(t, row, start), top, has_row)
    return top, spacing


@triton.jit
def store_state(
    t: Tile,
    state: tl.tensor,
    c: Chunk,
    values: tl.tensor,
    scales: tl.tuple,
    stochastic: tl.tuple,
    DITHERS: tl.constexpr,
) -> None:
    if state.dtype.element_ty == tl.uint8:
        distance = (_bits(scales[0])[:, None] - _bits(values)).to(tl.float32)
        depth = tl.minimum(distance * (1 / scales[1])[:, None] + _fractions(t, c), _LOG_STEPS)
        values = tl.where(values > 0, -tl.floor(depth) + _LOG_STEPS + 1, 0.0).to(tl.int32).to(tl.uint8)
    elif state.dtype.element_ty.primitive_bitwidth < 32:
        values *= tl.where(scales[0] >= TINY, 1 / scales[0], 0.0)[:, None]
    if state.dtype.element_ty == tl.int8:
        level = tl.abs(values) * (_TOP_CODE * _TOP_CODE)
        if len(stochastic) > 0:
            below = tl.floor(tl.sqrt(level))
            rises = level - below * below > _fractions(t, c) * (2 * below + 1)
            code = tl.minimum(tl.where(rises, below + 1, below), _TOP_CODE)
        elif DITHERS:
            dither = ((t.step * _DITHER_STRIDE) % _DITHER_PERIOD).to(tl.float32) + 0.5
            root = tl.sqrt(level)
            is_stuck = (load_grad(t, c) == 0) & (tl.floor(root + 0.5) == tl.abs(load(state, c)))
            code = tl.floor(root + tl.where(is_stuck, dither / _DITHER_PERIOD, 0.5))
        else:
            code = tl.floor(tl.sqrt(level) + 0.5)
        values = tl.where(values < 0, -code, code)
    if state.dtype.element_ty == tl.uint16:
        _store_nibbles(t, state, c, tl.floor(values * _TOP_NIBBLE + _fractions(t, c)))
    elif state.dtype.element_ty != tl.int32:
        tl.store(state + c.base + c.offset, values.to(state.dtype.element_ty), c.mask)

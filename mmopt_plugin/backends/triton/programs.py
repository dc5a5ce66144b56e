"""The two functions that are launched: one runs any pass or decision, and one adds up partial sums."""

import triton
import triton.language as tl

from mmopt_plugin.backends.table import FIELDS
from mmopt_plugin.backends.triton.formats import Tile, steps

_FIELDS = tl.constexpr(FIELDS)
_FIELD_COUNT = tl.constexpr(len(FIELDS))

_constexpr_function = getattr(triton, "constexpr_function", None) or tl.constexpr_function  # as in Triton 3.4


@_constexpr_function
def _place(names: tuple[str, ...], name: str) -> int:
    return list(names).index(name)


@_constexpr_function
def _count(names: str) -> int:
    return len(names.split())


@triton.jit
def _field(fields: tl.tensor, NAME: tl.constexpr, MULTIPLE_OF: tl.constexpr = 1) -> tl.tensor:
    """Load one field of a table's row. The compiler vectorises only what it knows to be aligned."""
    value = tl.load(fields + _place(_FIELDS, NAME))
    return tl.multiple_of(value, MULTIPLE_OF)


@triton.jit
def _pointer(fields: tl.tensor, NAME: tl.constexpr, DTYPE: tl.constexpr, ELEMENTS: tl.constexpr) -> tl.tensor:
    pointer = _field(fields, NAME).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(pointer, ELEMENTS * DTYPE.primitive_bitwidth // 8)


@triton.jit
def _partials(partials: tl.tensor, fields: tl.tensor, tile: tl.tensor) -> tl.tensor:
    stride = tl.maximum(_field(fields, "sums_0_size", 4), _field(fields, "sums_1_size", 4))
    return partials + _field(fields, "partials", 4) + tile * stride


@triton.jit
def run_function(
    table: tl.tensor,
    work: tl.tensor,
    settings: tl.tensor,
    partials: tl.tensor,
    HYPERPARAMETERS: tl.constexpr,
    NAMES: tl.constexpr,
    FUNCTION: tl.constexpr,
    OPTION: tl.constexpr,
    SUMS: tl.constexpr,
    WEIGHT: tl.constexpr,
    WORK: tl.constexpr,
    STATE_0: tl.constexpr,
    STATE_1: tl.constexpr,
    STOCHASTIC_0: tl.constexpr,
    STOCHASTIC_1: tl.constexpr,
    WEIGHT_CHANNELS_LAST: tl.constexpr,
    GRAD_CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """Run a pass or a decision. Each program takes one (tensor, tile) pair of ``work``.

    ``settings`` has a row of hyperparameters per tensor. Their ``NAMES`` are part of Triton's cache key.
    """
    tensor, tile = tl.load(work + 2 * tl.program_id(0)), tl.load(work + 2 * tl.program_id(0) + 1)
    fields = table + tensor * _FIELD_COUNT
    tile_rows = _field(fields, "tile_rows")
    layout = _field(fields, "channels").to(tl.uint32), _field(fields, "positions").to(tl.uint32)
    t = Tile(
        _pointer(fields, "weight", WEIGHT, VECTOR),
        _pointer(fields, "grad", WEIGHT, VECTOR),
        _pointer(fields, "work", WORK, VECTOR),
        layout if WEIGHT_CHANNELS_LAST else (),
        layout if GRAD_CHANNELS_LAST else (),
        _pointer(fields, "state_0", STATE_0, VECTOR),
        _pointer(fields, "scales_0", tl.float32, 1),
        _pointer(fields, "state_1", STATE_1, VECTOR),
        _pointer(fields, "scales_1", tl.float32, 1),
        (0,)[:STOCHASTIC_0],
        (0,)[:STOCHASTIC_1],
        _pointer(fields, "small_0", tl.float32, 1),
        _pointer(fields, "small_1", tl.float32, 1),
        _pointer(fields, "small_2", tl.float32, 1),
        _pointer(fields, "small_3", tl.float32, 1),
        _pointer(fields, SUMS, tl.float32, 4),
        _partials(partials, fields, tile),
        _pointer(fields, "scratch", tl.float32, 4),
        _pointer(fields, "outcome", tl.float32, 1),
        (tile * tile_rows).to(tl.int32),
        tl.minimum((tile + 1) * tile_rows, _field(fields, "rows")).to(tl.int32),
        _field(fields, "columns", VECTOR).to(tl.int32),
        _field(fields, "numel", VECTOR),
        _field(fields, "block", VECTOR).to(tl.int32),
        _field(fields, "global_rows").to(tl.float32),
        _field(fields, "global_numel").to(tl.float32),
        _field(fields, "stochastic") != 0,
        _field(fields, "counter"),
        _field(fields, "step"),
        _field(fields, "scale_eps").to(tl.int32).to(tl.float32, bitcast=True),
        tl.arange(0, ROWS),
        tl.arange(0, COLUMNS),
        tl.arange(0, 2 if VECTOR == 1 else VECTOR),
        (0, 0, 0, 0)[:KEPT],
    )
    row = settings + tensor * _count(NAMES)
    values = (tl.load(row),)
    for index in tl.static_range(1, _count(NAMES)):
        values = values + (tl.load(row + index),)  # type: ignore[assignment]  # noqa: RUF005 (Triton lacks *)
    FUNCTION(t, HYPERPARAMETERS(*values), OPTION)


@triton.jit
def collect(
    table: tl.tensor,
    work: tl.tensor,
    partials: tl.tensor,
    SUMS: tl.constexpr,
    SIZE: tl.constexpr,
    TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add the tiles' partial sums in a fixed order, where atomics would add them in any."""
    fields = table + tl.load(work + 2 * tl.program_id(0)) * _FIELD_COUNT
    size, tiles = _field(fields, SIZE, 4), _field(fields, "tiles")
    for column in steps(tl.program_id(1) * COLUMNS, size, tl.num_programs(1) * COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        added = tl.full((TILES, COLUMNS), 0.0, tl.float32)
        for first in steps(0, tiles, TILES):
            tile = first + tl.arange(0, TILES)[:, None]
            mask = (tile < tiles) & (columns < size)[None, :]
            added += tl.load(_partials(partials, fields, tile) + columns[None, :], mask, other=0.0)
        sums = _pointer(fields, SUMS, tl.float32, 4)
        tl.store(sums + columns, tl.sum(added, axis=0), columns < size)

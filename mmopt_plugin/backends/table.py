"""The table that describes many tensors to one kernel launch. Both fused back ends read it.

It has a row of integers for each tensor: addresses, sizes, and what rounding needs. The kernels see each
tensor as rows by columns, which they cut into tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmopt_plugin.backends.param_info import PITCH, Inputs, ParamInfo, Variant, padded
from mmopt_plugin.backends.rule import Rule
from mmopt_plugin.state.codes import BlockCode, HalfCode
from mmopt_plugin.state.rounding import first_counter
from mmopt_plugin.state.sharding import local
from mmopt_plugin.state.spec import scale_key

FIELDS = (
    # Addresses. Each full-size state has its scales; the small states are fp32. On a GPU, `partials` is an
    # offset in the batch's buffer.
    *("weight", "grad", "work", "state_0", "scales_0", "state_1", "scales_1"),
    *("small_0", "small_1", "small_2", "small_3"),
    *("sums_0", "sums_1", "partials", "scratch", "outcome"),
    # Sizes. A tensor without rows of its own is cut into rows of `flat_columns`, the last one short.
    *("sums_0_size", "sums_1_size", "rows", "columns", "numel", "block", "tile_rows", "tiles"),
    *("global_rows", "global_numel", "sharded"),
    # For channels_last on a GPU: the size of dimension 1, and of all those behind it.
    *("channels", "positions"),
    # Rounding. `scale_eps` holds the bits of an fp32.
    *("stochastic", "rounding_key", "first_element", "counter", "step", "scale_eps"),
)
ROW = np.dtype([(name, np.int64) for name in FIELDS])

RowsPerTile = Callable[[int, bool], int]  # a back end's choice, from the columns and `Rule.by_matrix`


class TableRow(NamedTuple):
    """One weight's row of the table, and the memory that the row points into."""

    fields: bytes
    workspace: Tensor
    param: Tensor


def has_rows(rule: Rule) -> bool:
    """Tell whether the kernels need the weight's own rows. Otherwise they cut it up as they like."""
    return rule.by_matrix or bool(rule.matrix_function) or any(rule.codes)


def needs_row_major(rule: Rule, param: Any) -> bool:
    """Tell whether the kernels must visit a weight's elements in row-major order, with contiguous state.

    Blocks, columns and random bits go by that order. Without them, a ``channels_last`` weight whose gradient
    and state are ``channels_last`` too is simply stepped in the order of its memory.
    """
    if param.dtype != torch.float32 or has_rows(rule):
        return True
    return local(param).is_contiguous() or local(param.grad).is_contiguous()


def variant_of(info: ParamInfo) -> Variant:
    rule = info.rule
    assert rule.kernel is not None
    formats = tuple(rule.state[name].format for name in rule.full_state)
    stochastic = tuple(code is not None and code.stochastic for code in rule.codes)
    channels_last = False, False
    states = (local(info.state[name]) for name in rule.full_state)  # a shard's are always contiguous
    if needs_row_major(rule, info.param) or any(map(Tensor.is_contiguous, states)):
        # `choice` lets no third layout through.
        channels_last = not info.weight.is_contiguous(), not info.grad.is_contiguous()
    dtype, small_states = info.param.dtype, len(rule.small_state)
    work = rule.matrix_function.work_dtype(dtype, info.weight.device) if rule.matrix_function else None
    return Variant(rule.kernel, dtype, formats, stochastic, small_states, channels_last, work_dtype=work)


def sizes(info: ParamInfo, flat_columns: int, rows_per_tile: RowsPerTile) -> dict[str, int]:
    """Return the fields of a weight's row that are not addresses."""
    shard, code = info.shard, next(filter(None, info.rule.codes), None)  # all have the same blocks
    numel = math.prod(shard.local_shape)
    columns = math.prod(shard.shape[info.rule.row_dims :]) if has_rows(info.rule) else flat_columns
    rows = -(-numel // columns)
    tile_rows = rows_per_tile(columns, info.rule.by_matrix)
    return {
        "rows": rows,
        "columns": columns,
        "numel": numel,
        "block": min(code.block_size, columns) if isinstance(code, BlockCode) else columns,
        "tile_rows": tile_rows,
        "tiles": -(-rows // tile_rows),
        "global_rows": math.prod(shard.shape[:1]),
        "global_numel": math.prod(shard.shape),
        "sharded": shard.mesh is not None,
        "channels": math.prod(info.param.shape[1:2]),
        "positions": math.prod(info.param.shape[2:]),
        "stochastic": info.stochastic_rounding,
        "rounding_key": info.rounding_key,
        "first_element": shard.first_element,
        "scale_eps": int(np.float32(code.eps).view(np.int32)) if isinstance(code, HalfCode) else 0,
        **{f"sums_{index}_size": sums.numel() for index, sums in enumerate(info.sums)},
    }


def describe(info: ParamInfo, fields: dict[str, int], *, with_partials: bool) -> TableRow:
    """Make a weight's row from its ``sizes``, with its scratch and perhaps its tiles' partial sums."""
    rule = info.rule
    # Scratch is PITCH scalars; a matrix adds two vectors over its columns and two over its rows.
    scratch = PITCH + rule.by_matrix * 2 * (padded(fields["columns"]) + padded(fields["rows"]))
    workspace = info.outcome.new_zeros(scratch + with_partials * fields["tiles"] * max(map(len, info.sums)))

    tensors = {"weight": info.weight, "outcome": info.outcome, "scratch": workspace}
    tensors.update({f"sums_{index}": sums for index, sums in enumerate(info.sums)})
    tensors.update({f"small_{index}": info.state[name] for index, name in enumerate(rule.small_state)})
    for index, name in enumerate(rule.full_state):
        tensors[f"state_{index}"] = info.state[name]
        if rule.state[name].code is not None:
            tensors[f"scales_{index}"] = info.state[scale_key(name)]
    fields.update({name: local(tensor).data_ptr() for name, tensor in tensors.items()})
    fields["partials"] = fields["scratch"] + 4 * scratch
    for index in range(2):  # the elementwise driver always has two scalars: lend it those that a rule lacks
        fields.setdefault(f"small_{index}", fields["scratch"] + 4 * (PITCH - 1 - index))
    row = np.array([fields.get(name, 0) for name in FIELDS], np.int64)
    return TableRow(row.tobytes(), workspace, info.param)


def join(rows: Sequence[TableRow]) -> np.ndarray:
    return np.frombuffer(bytearray().join([row.fields for row in rows]), ROW)


def tiles_of(table: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the tiles of these rows of the table: each one's row, and its number within that tensor."""
    counts = table["tiles"][rows]
    return np.repeat(rows, counts), np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def refresh(table: np.ndarray, variant: Variant, inputs: Inputs) -> None:
    """Fill in what changes from step to step."""
    table["grad"], table["step"] = inputs.grad_addresses, inputs.steps
    if inputs.work:
        table["work"] = list(map(Tensor.data_ptr, inputs.work))
    if variant.weight_dtype != torch.float32 or any(variant.stochastic_codes):
        columns = table["rounding_key"], inputs.steps, table["first_element"]
        # On a single row, Python's integers are ten times as fast as NumPy's arrays.
        table["counter"] = first_counter(*(columns if len(table) > 1 else (each.item() for each in columns)))

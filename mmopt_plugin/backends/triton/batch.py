"""Launches one variant's passes and decisions over a batch of weights, without waiting for the device."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mmopt_plugin.backends import table
from mmopt_plugin.backends.param_info import PITCH, Inputs, ParamInfo, Variant
from mmopt_plugin.backends.rule import CameKernel, Elementwise, Rule
from mmopt_plugin.backends.triton import came, elementwise, muon, tiling
from mmopt_plugin.backends.triton.programs import collect, run_function
from mmopt_plugin.backends.triton.tiling import FULL_WIDTH, VECTOR, ChunkShape
from mmopt_plugin.state.codes import BlockCode
from mmopt_plugin.state.sharding import local

INTERPRETED = not isinstance(run_function, triton.JITFunction)

# A batch's slices take turns in one buffer of partial sums. Each has enough tiles to fill a card.
_MOST_SLICES, _SLICE_TILES = 10, 1500
# A program adds up a few columns of many tiles. The interpreter pays for each program, so there it is wider.
_COLLECTED = dict(TILES=64, COLUMNS=2048 if INTERPRETED else 64)
_MOST_PARTS = 256
_LONGEST_SIDE = 1 << 28  # offsets within a chunk have 32 bits, which saves registers
# A pointer's type tells the compiled code the format of a weight or of a state.
_STORED_AS = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.int16,
    torch.float16: tl.float16,
    "fp32": tl.float32,
    "fp16": tl.float16,
    "int8": tl.int8,
    "int4": tl.uint16,
    "log8": tl.uint8,
    None: tl.int32,
}


def runs_on(device: torch.device) -> bool:
    return device.type == ("cpu" if INTERPRETED else "cuda")


def unsupported(rule: Rule, weight: Tensor) -> str | None:
    """Say why the kernels cannot step this weight, or return None if they can."""
    may_need_rows = table.has_rows(rule) or weight.dim() > 2  # the second for channels_last
    if may_need_rows and max(len(weight), math.prod(weight.shape[rule.row_dims :])) > _LONGEST_SIDE:
        return f"the weight has more than {_LONGEST_SIDE:,} rows or columns"
    return None


def variant_of(info: ParamInfo) -> tuple[Variant, ChunkShape]:
    variant = table.variant_of(info)
    variant = variant._replace(aligned=not any(variant.channels_last) and _is_aligned(info))
    return variant, _whole_tile(info) if INTERPRETED else chunk_shape(info)


def describe(info: ParamInfo) -> table.TableRow:
    return table.describe(info, sizes_of(info), with_partials=False)


def probe_of(info: ParamInfo) -> tuple[Variant, int, int]:
    """Return a weight's variant, and the columns and block size of a test tensor with the same kernels."""
    variant, _ = variant_of(info)
    columns = 320 if INTERPRETED else chunk_shape(info).longest_block or 4096
    block_size = columns * 5 // 8 // VECTOR * VECTOR  # a whole block and a short one in each row
    return variant, columns - (not variant.aligned and not any(variant.channels_last)), block_size


def sizes_of(info: ParamInfo) -> dict[str, int]:
    return table.sizes(info, tiling.FLAT.columns, partial(_rows_per_tile, info))


def chunk_shape(info: ParamInfo) -> ChunkShape:
    if not table.has_rows(info.rule):
        return tiling.FLAT
    codes = [code for code in info.rule.codes if code]
    blocks = [code.block_size for code in codes if isinstance(code, BlockCode)]
    kept_states = len(info.rule.full_state) if codes else 0  # an fp32 state waits beside a coded one
    return tiling.chunk_for(min([math.prod(info.shard.shape[info.rule.row_dims :]), *blocks]), kept_states)


def _whole_tile(info: ParamInfo) -> ChunkShape:
    """Choose a chunk that covers a tile, since the interpreter pays by the operation, not by the element."""
    sizes = sizes_of(info)
    rows = triton.next_power_of_2(max(min(sizes["rows"], sizes["tile_rows"]), 1))
    columns = triton.next_power_of_2(min(max(sizes["block"], VECTOR), 2048))
    return ChunkShape(rows, columns, kept=int(sizes["block"] <= columns))


def _is_aligned(info: ParamInfo) -> bool:
    tensors = [info.weight, info.grad, *(local(info.state[name]) for name in info.rule.full_state)]
    sizes = sizes_of(info)
    return all(tensor.data_ptr() % (VECTOR * tensor.element_size()) == 0 for tensor in tensors) and all(
        sizes[name] % VECTOR == 0 for name in ("columns", "numel", "block")
    )


def _rows_per_tile(info: ParamInfo, columns: int, by_matrix: bool) -> int:
    rows = -(-math.prod(info.shard.local_shape) // columns)
    height = came.TALLEST if by_matrix else muon.TALLEST if info.rule.matrix_function else 1
    return tiling.tile_rows(rows, columns, chunk_shape(info).stacked(height), by_matrix)


def _launch_options(is_crowded: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"enable_fp_fusion": False}  # multiply-adds round as on the CPU
    if not INTERPRETED:
        target = triton.runtime.driver.active.get_current_target()
        options["num_warps"] = tiling.THREADS // target.warp_size
        # Without a limit, NVIDIA's assembler spills from crowded passes to reach a round number of registers.
        # With one it takes more than it needs, so the others get none. ROCm refuses the option.
        if is_crowded and target.backend == "cuda":
            options["maxnreg"] = tiling.MOST_REGISTERS
    return options


def _pass_constants(variant: Variant, chunk: ChunkShape, height: int) -> dict[str, Any]:
    if not INTERPRETED:
        chunk = chunk.stacked(height)
        if not variant.aligned:  # each element then needs registers for its own address
            chunk = chunk._replace(rows=max(chunk.rows // 2, 1))
    state_0, state_1, *_ = (*variant.formats, None, None)
    stochastic_0, stochastic_1, *_ = (*variant.stochastic_codes, False, False)
    return dict(
        WEIGHT=_STORED_AS[variant.weight_dtype],
        WORK=_STORED_AS[variant.work_dtype],
        STATE_0=_STORED_AS[state_0],
        STATE_1=_STORED_AS[state_1],
        STOCHASTIC_0=int(stochastic_0),
        STOCHASTIC_1=int(stochastic_1),
        WEIGHT_CHANNELS_LAST=variant.channels_last[0],
        GRAD_CHANNELS_LAST=variant.channels_last[1],
        VECTOR=VECTOR if variant.aligned else 1,
        ROWS=chunk.rows,
        COLUMNS=chunk.columns,
        KEPT=chunk.kept,
    )


def _launch_constants(variant: Variant, chunk: ChunkShape, hyperparameters: Any) -> list[dict[str, Any]]:
    kernel = variant.kernel
    if isinstance(kernel, Elementwise):
        launches = elementwise.launches(kernel, len(variant.formats), variant.small_states)
    elif isinstance(kernel, CameKernel):
        launches = came.launches(kernel, variant.is_coded)
    else:
        launches = muon.LAUNCHES
    # Between passes only sums and small states are read, so one compilation serves all dtypes and shapes.
    between = _pass_constants(Variant(kernel, torch.float32), ChunkShape(1, FULL_WIDTH, 0), 1)
    has_narrow_codes = "int8" in variant.formats and chunk.columns < FULL_WIDTH
    is_crowded = not variant.aligned or "log8" in variant.formats or has_narrow_codes
    return [
        dict(
            between if number % 2 else _pass_constants(variant, chunk, each.height),
            HYPERPARAMETERS=tl.constexpr(hyperparameters),  # bare, Triton takes the class for a tuple
            NAMES=" ".join(hyperparameters._fields),
            FUNCTION=each.function,
            OPTION=each.option,
            SUMS=f"sums_{max(number - 1, 0) // 2}",
            **_launch_options(number % 2 == 0 and (is_crowded or each.height > 2)),
        )
        for number, each in enumerate(launches)
    ]


def _slices(edges: np.ndarray, tiles: int) -> list[tuple[int, int]]:
    """Cut a batch's tensors into runs with equal shares of partial sums, given where each one's begin."""
    count = min(max(tiles // _SLICE_TILES, 1), _MOST_SLICES)
    cuts = np.searchsorted(edges, edges[-1] * np.arange(1, count) / count)
    return list(itertools.pairwise(sorted({0, *cuts.tolist(), len(edges) - 1})))


class Batch:
    """Steps weights of one variant and shape of chunk, with one launch for each pass and decision."""

    def __init__(
        self, key: tuple[Variant, ChunkShape], hyperparameters: Any, rows: Sequence[table.TableRow]
    ) -> None:
        self._variant, self._device, self._table = key[0], rows[0].workspace.device, table.join(rows)
        with self._on_device():
            self._launches = _launch_constants(*key, hyperparameters)
            self._options = _launch_options(is_crowded=False)
        # Long tiles go first, so that the launch does not end on one.
        order = np.argsort(-self._table["columns"] * self._table["tile_rows"], kind="stable")
        self._tiles = self._upload(np.stack(table.tiles_of(self._table, order), axis=1))
        self._tensors = self._upload(np.stack([order, 0 * order], axis=1))
        sums = np.maximum(self._table["sums_0_size"], self._table["sums_1_size"])[order]
        tiles, self._slices, self._partial_floats = self._table["tiles"][order], [], 0
        tile_edges, float_edges = (np.concatenate([[0], each.cumsum()]) for each in (tiles, tiles * sums))
        for start, end in _slices(float_edges, int(tile_edges[-1]) if sums.max() > PITCH else 0):
            self._table["partials"][order[start:end]] = float_edges[start:end] - float_edges[start]
            self._partial_floats = max(self._partial_floats, int(float_edges[end] - float_edges[start]))
            parts = min(triton.cdiv(int(sums[start:end].max()), _COLLECTED["COLUMNS"]), _MOST_PARTS)
            own_tiles = self._tiles[tile_edges[start] : tile_edges[end]]
            self._slices.append((own_tiles, self._tensors[start:end], parts))

    def begin(self, inputs: Inputs) -> None:
        table.refresh(self._table, self._variant, inputs)
        self._uploaded_table = self._upload(self._table.view(np.int64))
        with np.errstate(over="ignore"):
            self._settings = self._upload(np.ascontiguousarray(inputs.hyperparameters, np.float32))
        if on_device := {row: lr for row, lr in enumerate(inputs.device_lrs) if lr is not None}:
            lrs = torch.stack([lr.to(self._device) for lr in on_device.values()]).float()
            self._settings[:, 0].index_copy_(0, self._upload(np.array(list(on_device), np.int64)), lrs)

    def run(self, pass_index: int) -> None:
        number = 2 * pass_index  # of its launch; a decision comes before it
        leaves_sums = number + 1 < len(self._launches)
        partials = self._settings  # which nothing then writes
        if leaves_sums:
            partials = torch.empty(max(self._partial_floats, 1), dtype=torch.float32, device=self._device)

        def run(work: Tensor, number: int) -> None:
            if len(work) and 0 <= number < len(self._launches):
                arguments = self._uploaded_table, work, self._settings, partials
                launch(run_function, (len(work),), *arguments, **self._launches[number])

        with self._on_device(), np.errstate(all="ignore"):  # the interpreter computes with NumPy
            run(self._tensors, number - 1)
            if not leaves_sums:
                run(self._tiles, number)
                return
            constants = dict(
                SUMS=f"sums_{pass_index}", SIZE=f"sums_{pass_index}_size", **_COLLECTED, **self._options
            )
            for tiles, tensors, parts in self._slices:
                run(tiles, number)
                launch(collect, (len(tensors), parts), self._uploaded_table, tensors, partials, **constants)

    def _on_device(self) -> Any:
        return contextlib.nullcontext() if self._device.type == "cpu" else torch.cuda.device(self._device)

    def _upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cpu":
            return tensor.clone()
        # torch keeps a pinned copy alive until the transfer has ended, so the host may run ahead.
        return tensor.pin_memory().to(self._device, non_blocking=True)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    kernel[grid](*args, **options)

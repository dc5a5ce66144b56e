"""Turns a batch of weights into tasks for the CPU's threads."""

from __future__ import annotations

import ctypes
import functools
import math
import platform
from collections.abc import Sequence
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch

from mmopt_plugin.backends import table
from mmopt_plugin.backends.cpu.simd import LANES
from mmopt_plugin.backends.cpu.threads import run_on_threads
from mmopt_plugin.backends.cpu.worker import BUFFERS, COLLECT, PASS, Launch, Task, compiled
from mmopt_plugin.backends.param_info import Inputs, ParamInfo, Variant, padded
from mmopt_plugin.backends.rule import Rule
from mmopt_plugin.state.sharding import local

_Launches = list[tuple[np.ndarray, int]]  # for each, its tasks and how many threads they are worth
_LaunchArray = ctypes.c_int64 * len(Launch._fields)
_CACHE_LINE = 4 * LANES
_FLAT_COLUMNS = 2048
_TILE_ELEMENTS = 1 << 17
_MATRIX_TILE_ROWS = 512  # keeps a matrix's partial column sums under 0.4% of its size
_ELEMENTS_PER_TENSOR = 1 << 9  # what a tensor costs however small it is
_ELEMENTS_PER_THREAD = 1 << 17  # less work than this is done before a thread has woken up


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu"


def unsupported(rule: Rule, weight: torch.Tensor) -> str | None:
    """Say why the kernels cannot step this weight on this machine, or return None if they can."""
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set. Unset it"
    if torch.float16 in (weight.dtype, *(code.dtype for code in rule.codes if code)) and not _converts_fp16():
        return "this CPU has no fp16 conversion instructions (F16C)"
    return None


@functools.cache
def _converts_fp16() -> bool:
    features = numba.config.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    return "+f16c" in features or platform.machine().lower() in ("arm64", "aarch64")


def _rows_per_tile(rows: int, columns: int, by_matrix: bool) -> int:
    """Choose the height of a tile.

    A matrix has one tile, or an even number of equal ones, so that no thread waits for another's last.
    """
    most = max(_MATRIX_TILE_ROWS if by_matrix else 1, _TILE_ELEMENTS // columns)
    return math.ceil(rows / (2 * math.ceil(rows / (2 * most)))) if by_matrix and rows > most else most


variant_of = table.variant_of


def describe(info: ParamInfo) -> table.TableRow:
    rows = math.prod(info.shard.local_shape[:1])
    sizes = table.sizes(info, _FLAT_COLUMNS, functools.partial(_rows_per_tile, rows))
    return table.describe(info, sizes, with_partials=True)


class Batch:
    """Steps weights of one variant on torch's threads.

    Threads take whole tensors where they can, so that a later pass finds the data still in the cache. A
    shard, a weight with a matrix function, or one too large to balance that way, goes pass by pass with its
    tiles spread over the threads. The tiles are the same either way, and so is every bit of the result.

    The kernels read only row-major tensors, so ``channels_last`` ones are copied, one weight at a time.
    """

    def __init__(self, variant: Variant, hyperparameters: Any, rows: Sequence[table.TableRow]) -> None:
        function, self._actions = compiled(variant._replace(channels_last=(False, False)), hyperparameters)
        self._variant, self._function = variant, function.ctypes
        self._params_to_copy = [row.param for row in rows] if any(variant.channels_last) else []
        self._table = table.join(rows)
        self._hyperparameters = np.empty((len(rows), len(hyperparameters._fields)))
        self._tables = _address(self._table), _address(self._hyperparameters)
        self._buffer_size = padded(int(self._table["block"].max())) * variant.is_coded + LANES
        self._threads = 0

    def begin(self, inputs: Inputs) -> None:
        table.refresh(self._table, self._variant, inputs)
        self._hyperparameters[...] = inputs.hyperparameters
        for row, lr in enumerate(inputs.device_lrs):
            if lr is not None:
                self._hyperparameters[row, 0] = lr.item()
        if self._threads != torch.get_num_threads():
            self._threads = torch.get_num_threads()
            rows = np.arange(len(self._table))
            self._schedules = list(map(self._schedule, rows[:, None] if self._params_to_copy else [rows]))

    def run(self, pass_index: int) -> None:
        if launches := self._schedules[0].get(pass_index):
            if self._params_to_copy:
                self._run_on_copies(pass_index)
            else:
                self._launch(launches)

    def _run_on_copies(self, pass_index: int) -> None:
        """Step each weight through contiguous copies of it and its gradient, which all take the same room."""
        room = local(self._params_to_copy[0]).new_empty(2, int(self._table["numel"].max()))
        for row, param in enumerate(self._params_to_copy):
            weight = local(param)
            weight_copy, grad_copy = room[:, : weight.numel()].view(2, *weight.shape)
            self._table["weight"][row] = weight_copy.copy_(weight).data_ptr()
            self._table["grad"][row] = grad_copy.copy_(local(param.grad)).data_ptr()
            self._launch(self._schedules[row][pass_index])
            weight.copy_(weight_copy)

    def _launch(self, launches: _Launches) -> None:
        for tasks, threads in launches:
            room = (ctypes.c_float * (threads * BUFFERS * self._buffer_size + LANES))()
            buffers = -(-ctypes.addressof(room) // _CACHE_LINE) * _CACHE_LINE
            tasks_at, size = _address(tasks), self._buffer_size
            launch = _LaunchArray(*Launch(0, 0, threads, *self._tables, tasks_at, buffers, len(tasks), size))
            run_on_threads(self._function, ctypes.addressof(launch), threads)

    def _schedule(self, rows: np.ndarray) -> dict[int, _Launches]:
        """Share these rows of the table out into launches, by the call of ``run`` that makes them."""
        numel, tiles = self._table["numel"], self._table["tiles"]
        too_large = (numel > numel[rows].sum() / (2 * self._threads)) & (tiles > 1) & (self._threads > 1)
        has_shards = self._table["sharded"][0] != 0  # then all of the batch are
        waits_between_passes = has_shards or self._variant.work_dtype is not None
        rows = rows[np.argsort(-numel[rows], kind="stable")]
        is_spread = too_large[rows] | waits_between_passes
        whole, spread = rows[~is_spread], rows[is_spread]

        launches: dict[int, _Launches] = {}

        def add(pass_index: int, elements: int, *fields: Any) -> None:
            if count := len(fields[0]):
                tasks = np.empty((count, len(Task._fields)), np.int64)
                for column, values in enumerate(fields):
                    tasks[:, column] = values
                threads = max(1, min(self._threads, count, int(elements) // _ELEMENTS_PER_THREAD))
                launches.setdefault(pass_index if waits_between_passes else 0, []).append((tasks, threads))

        cost = numel[whole].sum() + _ELEMENTS_PER_TENSOR * len(whole)
        add(0, cost, whole, 0, self._actions, 0, tiles[whole])
        if len(spread):
            owners, numbers = table.tiles_of(self._table, spread)
            for action in range(self._actions):
                pass_index = (action + 1) // 3  # the reduction comes between collecting and deciding
                if action % 3 == PASS:
                    order = slice(None, None, -1 if pass_index == 1 else 1)  # as in the worker, for the cache
                    tile = numbers[order]
                    add(pass_index, numel[spread].sum(), owners[order], action, action + 1, tile, tile + 1)
                elif has_shards:
                    add(pass_index, 0, spread, action, action + 1, 0, 0)
                elif action % 3 == COLLECT:  # with no reduction to wait for, one launch decides too
                    add(pass_index, 0, spread, action, action + 2, 0, 0)
        return launches


def _address(array: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # a fifth of the time of array.ctypes.data

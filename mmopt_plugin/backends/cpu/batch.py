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
from mmopt_plugin.backends.cpu.worker import BUFFERS, COLLECT, SWEEP, Launch, Task, compiled, stages_of
from mmopt_plugin.backends.param_info import Inputs, ParamInfo, Variant, padded
from mmopt_plugin.backends.rule import Rule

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
    """A matrix has one tile, or an even number of equal ones, so that no thread waits for another's last."""
    most = max(_MATRIX_TILE_ROWS if by_matrix else 1, _TILE_ELEMENTS // columns)
    return math.ceil(rows / (2 * math.ceil(rows / (2 * most)))) if by_matrix and rows > most else most


def variant_of(info: ParamInfo) -> Variant:
    return table.variant_of(info)


def describe(info: ParamInfo) -> table.TableRow:
    rows = math.prod(info.shard.local_shape[:1])
    return table.describe(info, _FLAT_COLUMNS, functools.partial(_rows_per_tile, rows))


class Batch:
    """Threads take whole tensors where they can, so that a later sweep finds the data still in the cache.

    A shard, a weight that Muon iterates, or one too large to balance that way, goes stage by stage with its
    tiles spread over the threads. The tiles are the same either way, and so is every bit of the result.
    """

    def __init__(self, variant: Variant, hyperparameters: Any, rows: Sequence[table.TableRow]) -> None:
        self._variant, self._function = variant, compiled(variant, hyperparameters).ctypes
        self._table = table.join(rows)
        self._hyperparameters = np.empty((len(rows), len(hyperparameters._fields)))
        self._tables = _address(self._table), _address(self._hyperparameters)
        stages = len(stages_of(variant.kernel))
        self._steps = stages + stages // 2
        longest = self._table["columns" if any(variant.channels_last) else "block"].max()
        self._buffer_size = padded(int(longest)) * (variant.is_coded or any(variant.channels_last)) + LANES
        self._threads = 0

    def begin(self, inputs: Inputs) -> None:
        table.refresh(self._table, self._variant, inputs)
        self._hyperparameters[...] = inputs.hyperparameters
        for row, lr in enumerate(inputs.device_lrs):
            if lr is not None:
                self._hyperparameters[row, 0] = lr.item()
        if self._threads != torch.get_num_threads():
            self._threads = torch.get_num_threads()
            self._launches = self._schedule()

    def run(self, phase: int) -> None:
        for tasks, threads in self._launches.get(phase, ()):
            buffers = (ctypes.c_float * (threads * BUFFERS * self._buffer_size + LANES))()
            launch = _LaunchArray(
                *Launch(
                    0,
                    0,
                    threads,
                    *self._tables,
                    _address(tasks),
                    -(-ctypes.addressof(buffers) // _CACHE_LINE) * _CACHE_LINE,
                    len(tasks),
                    self._buffer_size,
                )
            )
            run_on_threads(self._function, ctypes.addressof(launch), threads)

    def _schedule(self) -> dict[int, list[tuple[np.ndarray, int]]]:
        """For each phase, its launches: the tasks, and how many threads they are worth."""
        numel, tiles = self._table["numel"], self._table["tiles"]
        too_large = (numel > numel.sum() / (2 * self._threads)) & (tiles > 1) & (self._threads > 1)
        has_shards = self._table["sharded"][0] != 0  # then all of the batch are
        is_staged = too_large | has_shards | (self._variant.work_dtype is not None)
        largest_first = np.argsort(-numel, kind="stable")
        whole, staged = largest_first[~is_staged[largest_first]], largest_first[is_staged[largest_first]]

        launches: dict[int, list[tuple[np.ndarray, int]]] = {}

        def add(phase: int, elements: int, *fields: Any) -> None:
            if count := len(fields[0]):
                tasks = np.empty((count, len(Task._fields)), np.int64)
                for column, values in enumerate(fields):
                    tasks[:, column] = values
                threads = max(1, min(self._threads, count, int(elements) // _ELEMENTS_PER_THREAD))
                launches.setdefault(phase, []).append((tasks, threads))

        add(0, numel[whole].sum() + _ELEMENTS_PER_TENSOR * len(whole), whole, 0, self._steps, 0, tiles[whole])
        if len(staged):
            owners, numbers = table.tiles_of(self._table, staged)
            for step in range(self._steps):
                phase = (step + 1) // 3  # the reduction comes between collecting and deciding
                if step % 3 == SWEEP:
                    order = slice(None, None, -1 if phase == 1 else 1)  # as in the worker, for the cache
                    tile = numbers[order]
                    add(phase, numel[staged].sum(), owners[order], step, step + 1, tile, tile + 1)
                elif has_shards:
                    add(phase, 0, staged, step, step + 1, 0, 0)
                elif step % 3 == COLLECT:  # with no reduction to wait for, one launch decides too
                    add(phase, 0, staged, step, step + 2, 0, 0)
        return launches


def _address(array: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # a fifth of the time of array.ctypes.data

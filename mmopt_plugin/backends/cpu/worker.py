"""The compiled loop that each thread runs: claim a task, run its stages, repeat."""

from __future__ import annotations

import collections
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch

from mmopt_plugin.backends.cpu import came, elementwise
from mmopt_plugin.backends.cpu.disk_cache import compile_function
from mmopt_plugin.backends.cpu.formats import Stored, Tile, f32, inline, stage
from mmopt_plugin.backends.cpu.simd import (
    LANES,
    fetch_and_increment,
    load,
    pointer,
    read_record,
    splat,
    store,
)
from mmopt_plugin.backends.param_info import Variant
from mmopt_plugin.backends.rule import Elementwise
from mmopt_plugin.backends.table import FIELDS

# A kernel's steps repeat in threes: sweep the tiles, add up their sums, decide for the whole tensor.
SWEEP, COLLECT, DECIDE = range(3)
Entry = collections.namedtuple("Entry", FIELDS)  # type: ignore[misc]
Task = collections.namedtuple("Task", "entry first_step end_step first_tile end_tile")
# The argument of every thread. The first two fields are counters, which start at 0.
Launch = collections.namedtuple(
    "Launch",
    "threads_started tasks_claimed threads entries hyperparameters tasks staging task_count staging_size",
)
_ENTRY, _TASK, _LAUNCH = (record._make([0] * len(record._fields)) for record in (Entry, Task, Launch))

_EXAMPLES = {
    torch.float32: f32(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
    torch.int8: np.int8(0),
    torch.uint8: np.uint8(0),
    None: np.int32(0),
}


@stage
def _nothing(t: Tile, h: Any) -> None:
    pass


# `compiled` binds these names anew for each variant.
_stage_0 = _stage_1 = _stage_2 = _stage_3 = _stage_4 = _nothing
_WEIGHT = _FIRST = _SECOND = f32(0)
_STOCHASTIC_CODES = False
_HYPERPARAMETERS = None


@inline
def _floats(address: int) -> Any:
    return pointer(address, f32(0))


@inline
def _sums(entry: Any, phase: int) -> tuple[int, int]:
    return (entry.sums_0, entry.sums_0_size) if phase == 0 else (entry.sums_1, entry.sums_1_size)


@stage
def _collect(entry: Any, phase: int) -> None:
    """Add the tiles' partial sums in order."""
    address, size = _sums(entry, phase)
    sums, partials = _floats(address), _floats(entry.partials)
    stride = max(entry.sums_0_size, entry.sums_1_size)
    for j in range(0, size, LANES):
        added = splat(0)
        for tile in range(entry.tiles):
            added += load(partials, tile * stride + j, LANES)
        store(sums, j, LANES, added)


def _work(address: int) -> None:
    launch = read_record(address, 0, _LAUNCH)
    thread = fetch_and_increment(address)
    staging = launch.staging + 8 * launch.staging_size * thread
    while thread < launch.threads:
        claimed = fetch_and_increment(address + 8)
        if claimed >= launch.task_count:
            return
        task = read_record(launch.tasks, claimed, _TASK)
        e = read_record(launch.entries, task.entry, _ENTRY)
        h = read_record(launch.hyperparameters, task.entry, _HYPERPARAMETERS)
        for step in range(task.first_step, task.end_step):
            phase, kind = divmod(step, 3)
            if kind == COLLECT:
                _collect(e, phase)
                continue
            number = 2 * phase + (kind == DECIDE)
            first_tile, end_tile = (task.first_tile, task.end_tile) if kind == SWEEP else (0, 1)
            for count in range(end_tile - first_tile):
                # A sweep starts where the last one ended, which the cache still holds.
                tile = end_tile - 1 - count if phase == 1 else first_tile + count
                partial = _floats(e.partials + 4 * tile * max(e.sums_0_size, e.sums_1_size))
                if kind == SWEEP and phase < 2:
                    for j in range(0, _sums(e, phase)[1], LANES):
                        store(partial, j, LANES, splat(0))
                t = Tile(
                    pointer(e.weight, _WEIGHT),
                    pointer(e.grad, _WEIGHT),
                    Stored(pointer(e.state_0, _FIRST), _floats(e.scales_0), _floats(staging)),
                    Stored(
                        pointer(e.state_1, _SECOND),
                        _floats(e.scales_1),
                        _floats(staging + 4 * launch.staging_size),
                    ),
                    (_floats(e.small_0), _floats(e.small_1), _floats(e.small_2), _floats(e.small_3)),
                    _floats(_sums(e, (number - 1) // 2)[0]),
                    partial,
                    _floats(e.scratch),
                    _floats(e.outcome),
                    tile * e.tile_rows,
                    min((tile + 1) * e.tile_rows, e.rows),
                    e.rows,
                    e.columns,
                    e.numel,
                    e.block,
                    (e.columns + e.block - 1) // e.block,
                    e.global_rows,
                    e.global_numel,
                    e.stochastic != 0,
                    _STOCHASTIC_CODES,
                    e.counter,
                    np.int32(e.scale_eps).view(np.float32),
                )
                if number == 0:
                    _stage_0(t, h)
                elif number == 1:
                    _stage_1(t, h)
                elif number == 2:
                    _stage_2(t, h)
                elif number == 3:
                    _stage_3(t, h)
                else:
                    _stage_4(t, h)


def stages_of(kernel: Elementwise | str) -> tuple[Callable[..., None], ...]:
    return elementwise.stages(kernel) if isinstance(kernel, Elementwise) else came.STAGES[kernel]


def _rebound(function: Any, bindings: dict[str, Any], name: str) -> Any:
    """Numba takes globals for constants. Its own name gives the copy its own symbol and cache file."""
    copy = FunctionType(function.__code__, {**function.__globals__, **bindings}, name)
    copy.__qualname__ = name
    return copy


@functools.cache
def _source_digest(algorithm_file: str) -> str:
    """Numba's cache watches one file, but the compiled code comes from several."""
    backends = Path(__file__).parent.parent
    files = [*backends.glob("cpu/*.py"), *backends.glob("*.py"), *backends.glob("../state/*.py")]
    sources = [file.read_bytes() for file in (*sorted(files), Path(algorithm_file))]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


@functools.cache
def compiled(variant: Variant, hyperparameters: Any) -> Any:
    """``_work`` for one variant, as a C function that takes the address of a ``Launch``."""
    kernel, dtypes = variant.kernel, (*variant.state_dtypes, None, None)[:2]
    if isinstance(kernel, Elementwise):
        options, source = elementwise.bindings(kernel), inspect.getfile(kernel.advance)
    else:
        options, source = {"CAUTIOUS": kernel.startswith("cautious")}, inspect.getfile(hyperparameters)
    parts = kernel, variant.weight_dtype, *dtypes, variant.stochastic_codes, _source_digest(source)
    name = "_".join(map(str, parts)).replace("torch.", "")
    bindings = {
        f"_stage_{number}": stage(_rebound(function, options, f"{name}_{number}"))
        for number, function in enumerate(stages_of(kernel))
    }
    bindings.update(
        _WEIGHT=_EXAMPLES[variant.weight_dtype],
        _FIRST=_EXAMPLES[dtypes[0]],
        _SECOND=_EXAMPLES[dtypes[1]],
        _STOCHASTIC_CODES=variant.stochastic_codes,
        _HYPERPARAMETERS=hyperparameters._make([0.0] * len(hyperparameters._fields)),
    )
    return compile_function(_rebound(_work, bindings, name))

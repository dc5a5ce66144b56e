"""The compiled loop that each thread runs: claim a task, run its stages, repeat."""

from __future__ import annotations

import collections
import functools
import hashlib
import inspect
import re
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
from mmopt_plugin.backends.vocabulary import with_helpers

# A kernel's steps repeat in threes: sweep the tiles, add up their sums, decide for the whole tensor.
SWEEP, COLLECT, DECIDE = range(3)
TableRow = collections.namedtuple("TableRow", FIELDS)  # type: ignore[misc]
Task = collections.namedtuple("Task", "tensor first_step end_step first_tile end_tile")
# The argument of every thread. The first two fields are counters, which start at 0.
Launch = collections.namedtuple(
    "Launch",
    "threads_started tasks_claimed threads table hyperparameters tasks staging task_count staging_size",
)
_TABLE_ROW, _TASK, _LAUNCH = (record._make([0] * len(record._fields)) for record in (TableRow, Task, Launch))

# A pointer's type tells the compiled code the format. See `simd.py` for the types that stand in for others.
_WEIGHTS = {torch.float32: f32(0), torch.bfloat16: np.uint16(0), torch.float16: np.int16(0)}
_FORMATS = {"fp32": f32(0), "fp16": np.int16(0), "int8": np.int8(0), "log8": np.uint8(0), None: np.int32(0)}


@stage
def _nothing(t: Tile, h: Any) -> None:
    pass


# `compiled` binds these names anew for each variant.
_stage_0 = _stage_1 = _stage_2 = _stage_3 = _stage_4 = _nothing
_WEIGHT = _FIRST = _SECOND = f32(0)
_STOCHASTIC_CODES = False, False
_HYPERPARAMETERS = None


@inline
def _floats(address: int) -> Any:
    return pointer(address, f32(0))


@inline
def _sums(fields: Any, phase: int) -> tuple[int, int]:
    return (fields.sums_0, fields.sums_0_size) if phase == 0 else (fields.sums_1, fields.sums_1_size)


@stage
def _collect(fields: Any, phase: int) -> None:
    """Add the tiles' partial sums in order."""
    address, size = _sums(fields, phase)
    sums, partials = _floats(address), _floats(fields.partials)
    stride = max(fields.sums_0_size, fields.sums_1_size)
    for j in range(0, size, LANES):
        added = splat(0)
        for tile in range(fields.tiles):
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
        fields = read_record(launch.table, task.tensor, _TABLE_ROW)
        h = read_record(launch.hyperparameters, task.tensor, _HYPERPARAMETERS)
        for step in range(task.first_step, task.end_step):
            phase, kind = divmod(step, 3)
            if kind == COLLECT:
                _collect(fields, phase)
                continue
            number = 2 * phase + (kind == DECIDE)
            first_tile, end_tile = (task.first_tile, task.end_tile) if kind == SWEEP else (0, 1)
            for count in range(end_tile - first_tile):
                # A sweep starts where the last one ended, which the cache still holds.
                tile = end_tile - 1 - count if phase == 1 else first_tile + count
                partial = _floats(fields.partials + 4 * tile * max(fields.sums_0_size, fields.sums_1_size))
                if kind == SWEEP and phase < 2:
                    for j in range(0, _sums(fields, phase)[1], LANES):
                        store(partial, j, LANES, splat(0))
                t = Tile(
                    pointer(fields.weight, _WEIGHT),
                    pointer(fields.grad, _WEIGHT),
                    Stored(
                        pointer(fields.state_0, _FIRST),
                        _floats(fields.scales_0),
                        _floats(staging),
                        _STOCHASTIC_CODES[0],
                    ),
                    Stored(
                        pointer(fields.state_1, _SECOND),
                        _floats(fields.scales_1),
                        _floats(staging + 4 * launch.staging_size),
                        _STOCHASTIC_CODES[1],
                    ),
                    (
                        _floats(fields.small_0),
                        _floats(fields.small_1),
                        _floats(fields.small_2),
                        _floats(fields.small_3),
                    ),
                    _floats(_sums(fields, (number - 1) // 2)[0]),
                    partial,
                    _floats(fields.scratch),
                    _floats(fields.outcome),
                    tile * fields.tile_rows,
                    min((tile + 1) * fields.tile_rows, fields.rows),
                    fields.rows,
                    fields.columns,
                    fields.numel,
                    fields.block,
                    (fields.columns + fields.block - 1) // fields.block,
                    fields.global_rows,
                    fields.global_numel,
                    fields.stochastic != 0,
                    fields.counter,
                    np.int32(fields.scale_eps).view(np.float32),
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
def _source_digest(files: frozenset[str]) -> str:
    """Numba's cache watches one file, but the compiled code comes from several."""
    backends = Path(__file__).parent.parent
    ours = [*backends.glob("cpu/*.py"), *backends.glob("*.py"), *backends.glob("../state/*.py")]
    sources = [file.read_bytes() for file in (*sorted(ours), *sorted(map(Path, files)))]
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _name(variant: Variant, hyperparameters: Any) -> str:
    """It differs for any two kernels, and changes with their sources."""
    kernel = variant.kernel
    functions = with_helpers(kernel.functions) if isinstance(kernel, Elementwise) else []
    files = frozenset(map(inspect.getfile, (hyperparameters, *functions)))
    lines = [(function.__module__, function.__code__.co_firstlineno) for function in functions]
    identity = repr((variant[1:], hyperparameters._fields, lines, _source_digest(files)))
    parts = kernel, variant.weight_dtype, *variant.formats, hashlib.sha256(identity.encode()).hexdigest()[:12]
    return re.sub(r"\W", "", "_".join(map(str, parts)).replace("torch.", ""))


@functools.cache
def compiled(variant: Variant, hyperparameters: Any) -> Any:
    """``_work`` for one variant, as a C function that takes the address of a ``Launch``."""
    kernel, name = variant.kernel, _name(variant, hyperparameters)
    if isinstance(kernel, Elementwise):
        options = elementwise.bindings(kernel, variant)
    else:
        options = {"CAUTIOUS": kernel.startswith("cautious")}
    bindings = {
        f"_stage_{number}": stage(_rebound(function, options, f"{name}_{number}"))
        for number, function in enumerate(stages_of(kernel))
    }
    first, second, *_ = *variant.formats, None, None
    bindings.update(
        _WEIGHT=_WEIGHTS[variant.weight_dtype],
        _FIRST=_FORMATS[first],
        _SECOND=_FORMATS[second],
        _STOCHASTIC_CODES=(*variant.stochastic_codes, False, False),
        _HYPERPARAMETERS=hyperparameters._make([0.0] * len(hyperparameters._fields)),
    )
    return compile_function(_rebound(_work, bindings, name))

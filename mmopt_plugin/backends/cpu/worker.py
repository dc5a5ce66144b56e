"""The compiled loop that each thread runs: claim a task, run its passes and decisions, repeat."""

from __future__ import annotations

import collections
import functools
import hashlib
import inspect
import re
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch

from mmopt_plugin.backends.cpu import came, elementwise, muon
from mmopt_plugin.backends.cpu.disk_cache import compile_function
from mmopt_plugin.backends.cpu.formats import Stored, Tile, f32, inline, jit
from mmopt_plugin.backends.cpu.pointers import fetch_and_increment, load, pointer, read_record, store
from mmopt_plugin.backends.cpu.simd import LANES, splat
from mmopt_plugin.backends.param_info import Variant
from mmopt_plugin.backends.rule import CameKernel, Elementwise
from mmopt_plugin.backends.table import FIELDS
from mmopt_plugin.state.codes import dither

# A kernel's actions repeat in threes: a pass over the tiles, adding up their sums, and a decision.
PASS, COLLECT, DECIDE = range(3)
BUFFERS = 2  # of each thread: a block of each state
TableRow = collections.namedtuple("TableRow", FIELDS)  # type: ignore[misc]
Task = collections.namedtuple("Task", "tensor first_action end_action first_tile end_tile")
# The argument of every thread. The first two fields are counters, which start at 0.
Launch = collections.namedtuple(
    "Launch",
    "threads_started tasks_claimed threads table hyperparameters tasks buffers task_count buffer_size",
)
_TABLE_ROW, _TASK, _LAUNCH = (record._make([0] * len(record._fields)) for record in (TableRow, Task, Launch))

# A pointer's type tells the compiled code the format. `pointers.py` has the types that stand in for others.
_WEIGHTS = {torch.float32: f32(0), torch.bfloat16: np.uint16(0), torch.float16: np.int16(0)}
_FORMATS = {
    "fp32": f32(0),
    "fp16": np.int16(0),
    "int8": np.int8(0),
    "int4": np.uint32(0),
    "log8": np.uint8(0),
    None: np.int32(0),
}


@jit
def _nothing(t: Tile, h: Any) -> None:
    pass


# `compiled` binds these names anew for each variant.
_function_0 = _function_1 = _function_2 = _function_3 = _function_4 = _nothing
_WEIGHT = _WORK = _FIRST = _SECOND = f32(0)
_STOCHASTIC = False, False
_HYPERPARAMETERS = None


_dither = inline(dither)


@inline
def _floats(address: int) -> Any:
    return pointer(address, f32(0))


@inline
def _sums(row: Any, pass_index: int) -> tuple[int, int]:
    return (row.sums_0, row.sums_0_size) if pass_index == 0 else (row.sums_1, row.sums_1_size)


@jit
def _collect(row: Any, pass_index: int) -> None:
    """Add the tiles' partial sums in order."""
    address, size = _sums(row, pass_index)
    sums, partials = _floats(address), _floats(row.partials)
    stride = max(row.sums_0_size, row.sums_1_size)
    for j in range(0, size, LANES):
        added = splat(0)
        for tile in range(row.tiles):
            added += load(partials, tile * stride + j, LANES)
        store(sums, j, LANES, added)


def _tile_of(row: Any, tile: int, partial: Any, sums: int, buffers: int, size: int) -> Tile:
    return Tile(
        pointer(row.weight, _WEIGHT),
        pointer(row.grad, _WEIGHT),
        pointer(row.work, _WORK),
        Stored(pointer(row.state_0, _FIRST), _floats(row.scales_0), _floats(buffers), _STOCHASTIC[0]),
        Stored(pointer(row.state_1, _SECOND), _floats(row.scales_1), _floats(buffers + size), _STOCHASTIC[1]),
        (_floats(row.small_0), _floats(row.small_1), _floats(row.small_2), _floats(row.small_3)),
        _floats(sums),
        partial,
        _floats(row.scratch),
        _floats(row.outcome),
        tile * row.tile_rows,
        min((tile + 1) * row.tile_rows, row.rows),
        row.rows,
        row.columns,
        row.numel,
        row.block,
        (row.columns + row.block - 1) // row.block,
        row.global_rows,
        row.global_numel,
        row.stochastic != 0,
        row.counter,
        f32(_dither(row.step)),
        np.int32(row.scale_eps).view(np.float32),
    )


def _work(address: int) -> None:
    """Claim and run the tasks of the ``Launch`` at this address, until none is left."""
    launch = read_record(address, 0, _LAUNCH)
    thread = fetch_and_increment(address)
    size = 4 * launch.buffer_size
    buffers = launch.buffers + BUFFERS * size * thread
    while thread < launch.threads:
        claimed = fetch_and_increment(address + 8)
        if claimed >= launch.task_count:
            return
        task = read_record(launch.tasks, claimed, _TASK)
        row = read_record(launch.table, task.tensor, _TABLE_ROW)
        h = read_record(launch.hyperparameters, task.tensor, _HYPERPARAMETERS)
        for action in range(task.first_action, task.end_action):
            pass_index, kind = divmod(action, 3)
            if kind == COLLECT:
                _collect(row, pass_index)
                continue
            number = 2 * pass_index + (kind == DECIDE)
            first_tile, end_tile = (task.first_tile, task.end_tile) if kind == PASS else (0, 1)
            for count in range(end_tile - first_tile):
                # A pass starts where the last one ended, which the cache still holds.
                tile = end_tile - 1 - count if pass_index == 1 else first_tile + count
                partial = _floats(row.partials + 4 * tile * max(row.sums_0_size, row.sums_1_size))
                if kind == PASS and pass_index < 2:
                    for j in range(0, _sums(row, pass_index)[1], LANES):
                        store(partial, j, LANES, splat(0))
                t = _tile_of(row, tile, partial, _sums(row, (number - 1) // 2)[0], buffers, size)
                if number == 0:
                    _function_0(t, h)
                elif number == 1:
                    _function_1(t, h)
                elif number == 2:
                    _function_2(t, h)
                elif number == 3:
                    _function_3(t, h)
                else:
                    _function_4(t, h)


def _rebound(function: Any, bindings: dict[str, Any], name: str) -> Any:
    """Copy a function with other values for some of its globals.

    Numba takes globals for constants. Its own name gives the copy its own symbol and cache file.
    """
    copy = FunctionType(function.__code__, {**function.__globals__, **bindings}, name)
    copy.__qualname__ = name
    return copy


@functools.cache
def _source_digest(files: frozenset[str]) -> str:
    """Hash these files and the kernels' own sources, since Numba's cache watches only one file."""
    backends = Path(__file__).parent.parent
    ours = [*backends.glob("cpu/*.py"), *backends.glob("*.py"), *backends.glob("../state/*.py")]
    sources = [file.read_bytes() for file in (*sorted(ours), *sorted(map(Path, files)))]
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _name(variant: Variant, hyperparameters: Any) -> str:
    """Make a name that differs for any two variants, and changes with their sources."""
    kernel = variant.kernel
    functions = kernel.functions if isinstance(kernel, Elementwise) else []  # their helpers share their files
    files = frozenset(map(inspect.getfile, (hyperparameters, *functions)))
    lines = [(function.__module__, function.__code__.co_firstlineno) for function in functions]
    identity = repr((variant[1:], hyperparameters._fields, lines, _source_digest(files)))
    parts = kernel, variant.weight_dtype, *variant.formats, hashlib.sha256(identity.encode()).hexdigest()[:12]
    return re.sub(r"\W", "", "_".join(map(str, parts)).replace("torch.", ""))


@functools.cache
def compiled(variant: Variant, hyperparameters: Any) -> tuple[Any, int]:
    """Compile ``_work`` for one variant, as a C function of a ``Launch``'s address, and count its actions."""
    kernel, name = variant.kernel, _name(variant, hyperparameters)
    if isinstance(kernel, Elementwise):
        functions, options = elementwise.specialise(kernel, len(variant.formats), variant.small_states)
    elif isinstance(kernel, CameKernel):
        functions, options = came.specialise(kernel)
    else:
        functions, options = muon.FUNCTIONS, {}
    bindings = {
        f"_function_{number}": jit(_rebound(function, options, f"{name}_{number}"))
        for number, function in enumerate(functions)
    }
    first, second, *_ = *variant.formats, None, None
    constants = dict(
        _WEIGHT=_WEIGHTS[variant.weight_dtype],
        _WORK=_WEIGHTS[variant.work_dtype or torch.float32],
        _FIRST=_FORMATS[first],
        _SECOND=_FORMATS[second],
        _STOCHASTIC=(*variant.stochastic_codes, False, False),
    )
    bindings.update(
        _tile_of=inline(_rebound(_tile_of, constants, f"{name}_tile")),
        _HYPERPARAMETERS=hyperparameters._make([0.0] * len(hyperparameters._fields)),
    )
    return compile_function(_rebound(_work, bindings, name)), len(functions) + len(functions) // 2

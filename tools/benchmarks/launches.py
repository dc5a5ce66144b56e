"""What a step asks of a GPU's host. Without a GPU, the kernels are compiled and looked up, but never run."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import itertools
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from mmopt_plugin.backends.table import ROW
from mmopt_plugin.check import timing
from tools.benchmarks import common
from tools.benchmarks.common import a_group_each, build, header, milliseconds, row
from tools.benchmarks.reference import Cost
from tools.model_shapes import Shape, shapes_of

_PROGRAMS_TO_FILL_A_CARD = 1000
_THIN_COLUMNS = 32


class Launch(NamedTuple):
    """What one launch of a pass asks of a card. A program's depth is the chunks that it takes in turn."""

    programs: int
    weights: int
    depth: int
    thin_depth: int  # among the tensors with short rows, such as depthwise convolutions


def _describe(table: Tensor, work: Tensor, rows: int, columns: int) -> Launch:
    """Count from the arguments that the kernel really gets."""
    tensors, tiles = work.cpu().numpy().T
    of = table.cpu().numpy().view(ROW).ravel()[tensors]
    heights = np.minimum(of["tile_rows"], of["rows"] - tiles * of["tile_rows"])
    blocks, rest = np.divmod(of["columns"], of["block"])
    depths = np.ceil(heights / rows) * (blocks * np.ceil(of["block"] / columns) + np.ceil(rest / columns))
    thin = depths[of["columns"] <= _THIN_COLUMNS]
    return Launch(len(work), int(of["numel"][tiles == 0].sum()), int(depths.max()), int(thin.max(initial=0)))


@contextlib.contextmanager
def _recording(device: str) -> Iterator[list[tuple[Any, ...]]]:
    """Record the arguments and the constants of each launch, through private API."""
    if device == "cpu":
        driver = importlib.import_module("tools.check_gpu_kernels").TargetOnlyDriver("sm_90")
        importlib.import_module("triton").runtime.driver.set_active(driver)
    batch, launches = importlib.import_module("mmopt_plugin.backends.triton.batch"), []

    def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        launches.append((args[:2], options))
        kernel.run(*args, grid=grid, warmup=device == "cpu", **options)

    with (
        mock.patch.multiple(batch, launch=launch, runs_on=lambda device: True),
        mock.patch("mmopt_plugin.engine.first_use._failure", return_value=None),  # that check must launch
    ):
        yield launches


def _measure(name: str, shapes: list[Shape], hooked: bool, args: argparse.Namespace) -> list[object]:
    # On a CPU these take no memory, since nothing touches them.
    params, grads = (
        [torch.empty(s, dtype=torch.bfloat16, device=args.device) for s in shapes] for _ in range(2)
    )
    backward = timing.backward_pass([param.requires_grad_() for param in params], grads)
    bare = [torch.empty_like(param, requires_grad=True) for param in params]
    backward_alone = timing.backward_pass(bare, grads)

    with _recording(args.device) as launches:
        optimizer = build(name, a_group_each(params), args, backend="triton")
        finish, times = common.end_of_iteration(optimizer, hooked, args.max_grad_norm), []
        for _ in range(2 + args.rounds):
            start = time.perf_counter()
            backward_alone()
            middle = time.perf_counter()
            backward(), finish()
            times.append(time.perf_counter() - middle - (middle - start))
            for param in bare:
                param.grad = None
            if args.device == "cuda":
                torch.cuda.synchronize()
        launches.clear()
        with Cost() as cost:
            backward(), finish()
    passes = [
        _describe(table, work, options["ROWS"], options["COLUMNS"])
        for (table, work), options in launches
        if "FUNCTION" in options and re.match("_(measure|update|descend)", options["FUNCTION"].__name__)
    ]
    wide = sum(each.weights for each in passes if each.programs >= _PROGRAMS_TO_FILL_A_CARD)
    return [
        len(launches),
        cost.computations,
        milliseconds(times[2:]),
        f"{wide / sum(each.weights for each in passes):.1%}",
        max(each.depth for each in passes),
        max(each.thin_depth for each in passes),
    ]


def per_step(args: argparse.Namespace) -> None:
    """A step's launches and programs, and the host's time, on Sana-1.6B's shapes in bf16. It needs no GPU."""
    if args.max_grad_norm and args.device == "cpu":
        print("Clipping computes on the CPU here, and that counts as the host's time.")
    for model in args.models or ["sana-1.6b"]:
        shapes = shapes_of(model, args.blocks or None)
        wide = f"weights in launches of {_PROGRAMS_TO_FILL_A_CARD:,} programs or more"
        depths = "deepest program, chunks", "of a thin tensor"
        columns = "optimizer", "step", "kernel launches", "torch operations", "host, ms", wide, *depths
        header(f"{model}: {len(shapes)} tensors. The time of a bare backward pass is subtracted.", *columns)
        for name, hooked in itertools.product(args.optimizers, (False, True)):
            row(f"`{name}`", "in backward" if hooked else "plain", *_measure(name, shapes, hooked, args))

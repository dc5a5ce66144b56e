"""What a step asks of a GPU's host. Without a GPU, the kernels are compiled and looked up, but never run."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from tools.benchmarks import common
from tools.benchmarks.common import a_group_each, build, header, milliseconds, row
from tools.benchmarks.reference import Cost
from tools.model_shapes import Shape, shapes_of

_TILES_TO_FILL_A_CARD = 128


@contextlib.contextmanager
def _recording(device: str) -> Iterator[tuple[list[Any], list[tuple[int, int]]]]:
    """Record the grid of each launch, and the tiles and weights of each batch, through private API."""
    if device == "cpu":
        driver = importlib.import_module("tools.check_gpu_kernels").TargetOnlyDriver("sm_90")
        importlib.import_module("triton").runtime.driver.set_active(driver)
    batch = importlib.import_module("mmopt_plugin.backends.triton.batch")
    grids, batches, begin = [], [], batch.Batch.begin

    def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        grids.append(grid)
        kernel.run(*args, grid=grid, warmup=device == "cpu", **options)

    def note_and_begin(self: Any, *args: Any) -> None:
        batches.append((len(self._tiles), int(self._table["numel"].sum())))
        begin(self, *args)

    with (
        mock.patch.multiple(batch, launch=launch, runs_on=lambda device: True),
        mock.patch.object(batch.Batch, "begin", note_and_begin),
        mock.patch("mmopt_plugin.engine.first_use._failure", return_value=None),  # that check must launch
    ):
        yield grids, batches


def _measure(name: str, shapes: list[Shape], hooked: bool, args: argparse.Namespace) -> list[object]:
    # On a CPU these take no memory, since nothing touches them.
    params, grads = (
        [torch.empty(s, dtype=torch.bfloat16, device=args.device) for s in shapes] for _ in range(2)
    )
    backward = common.backward_pass([param.requires_grad_() for param in params], grads)
    bare = [torch.empty_like(param, requires_grad=True) for param in params]
    backward_alone = common.backward_pass(bare, grads)

    with _recording(args.device) as (grids, batches):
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
        grids.clear()
        batches.clear()
        with Cost() as cost:
            backward(), finish()
    wide = sum(weights for tiles, weights in batches if tiles >= _TILES_TO_FILL_A_CARD)
    return [
        len(grids),
        cost.computations,
        milliseconds(times[2:]),
        f"{wide / sum(map(math.prod, shapes)):.1%}",
    ]


def per_step(args: argparse.Namespace) -> None:
    """A step's launches on a GPU, and the host's time, on Sana-1.6B's shapes in bf16. It needs no GPU."""
    if args.max_grad_norm and args.device == "cpu":
        print("Clipping computes on the CPU here, and that counts as the host's time.")
    for model in args.models or ["sana-1.6b"]:
        shapes = shapes_of(model, args.blocks or None)
        wide = f"weights in launches of {_TILES_TO_FILL_A_CARD} tiles or more"
        columns = "optimizer", "step", "kernel launches", "torch operations", "host, ms", wide
        header(f"{model}: {len(shapes)} tensors. The time of a bare backward pass is subtracted.", *columns)
        for name, hooked in itertools.product(args.optimizers, (False, True)):
            row(f"`{name}`", "in backward" if hooked else "plain", *_measure(name, shapes, hooked, args))

"""The time that goes to Python: in the backward pass, on many tiny tensors, and before the first step."""

from __future__ import annotations

import argparse
import itertools
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn

from mmopt_plugin import build_optimizer
from mmopt_plugin.check import timing
from tools.benchmarks import common
from tools.benchmarks.common import DTYPES, a_group_each, build, header, milliseconds, ratio, row
from tools.model_shapes import shapes_of


def _iteration(name: str, dtype: torch.dtype, hooked: bool, args: argparse.Namespace) -> timing.Step:
    shapes = shapes_of("sana-0.6b", 4 if args.blocks is None else args.blocks or None)
    params = timing.make_weights(shapes, dtype, args.device)
    backward = timing.backward_pass(params, [param.grad for param in params])
    finish = common.end_of_iteration(build(name, a_group_each(params), args), hooked, args.max_grad_norm)
    return lambda: (backward(), finish())


def in_backward(args: argparse.Namespace) -> None:
    """Stepping in the backward pass over a plain step, by default on four blocks."""
    title = "Sana-0.6B: a backward pass of finished gradients, step() and zero_grad()"
    header(title, "optimizer", "weights", "plain, ms", "in backward / plain")
    for name, key in itertools.product(args.optimizers, DTYPES):
        steps = {way: _iteration(name, DTYPES[key], way == "hooks", args) for way in ("plain", "hooks")}
        times = timing.interleave(steps, args.rounds, args.device)
        row(f"`{name}`", key, milliseconds(times["plain"]), ratio(times, "hooks", "plain"))
        del steps  # or a whole model would be held four times


def tiny_tensors(args: argparse.Namespace) -> None:
    """A step on 600 tiny tensors in 600 groups, also when each step lacks another share of the gradients."""
    columns = "ms", "/ fused AdamW in one group", "10% missing / steady", "50% missing / steady"
    header("600 tiny tensors", "optimizer", *columns)
    missing = {"adamw": 0.0, "steady": 0.0, "tenth": 0.1, "half": 0.5}
    params = timing.make_weights(300 * [(8, 8), (8,)], torch.float32, args.device)
    grads, chance = [param.grad for param in params], random.Random(0)

    def deal(key: str) -> None:
        for param, grad in zip(params, grads, strict=True):
            param.grad = None if chance.random() < missing[key] else grad

    for name in args.optimizers:
        steps = {key: build(name, a_group_each(params), args).step for key in missing}
        steps["adamw"] = torch.optim.AdamW(params, lr=1e-6, fused=True).step
        times = timing.interleave(steps, 5 * args.rounds, args.device, prepare=deal)
        pairs = ("steady", "adamw"), ("tenth", "steady"), ("half", "steady")
        row(f"`{name}`", milliseconds(times["steady"]), *(ratio(times, *pair) for pair in pairs))


def _first_step(name: str, args: argparse.Namespace) -> float:
    torch.set_num_threads(args.threads)
    params = timing.make_weights(shapes_of("sana-0.6b", 4), torch.float32, "cpu")
    return timing.seconds(build(name, a_group_each(params), args).step, "cpu")


def startup(args: argparse.Namespace) -> None:
    """The seconds that the import, a constructor and a new process's first step take."""
    program = "import time, mmengine.optim; t = time.time(); import mmopt_plugin; print(time.time() - t)"
    seconds = float(subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2]))
    constructors = "MyOptimizerConstructor", "ParamwiseConstructor"
    title = f"import mmopt_plugin, after mmengine.optim: {seconds:.2f} s"
    header(title, "optimizer", "first step, s", *(f"{each} on 10,000 tensors, s" for each in constructors))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(2500)))
    keys = {f"{block}.0.": dict(lr_mult=0.5) for block in range(20)}
    rules = dict(bias_decay_mult=0, norm_decay_mult=0, custom_keys=keys)
    torch.optim.SGD(model[0].parameters())  # the first optimizer of a process imports torch._dynamo
    for name in args.optimizers:
        cfg = dict(args.set, type=f"mmopt_plugin.{name}", lr=1e-4, weight_decay=0.1, paramwise_cfg=rules)
        builds = [partial(build_optimizer, model, dict(cfg, constructor=each)) for each in constructors]
        times = common.in_a_new_process(_first_step, name, args), *(timing.seconds(b, "cpu") for b in builds)
        row(f"`{name}`", *(f"{each:.2f}" for each in times))

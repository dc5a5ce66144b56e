"""The resident peak of whole training steps, each optimizer in a new process. Linux only.

The peak covers building the model and three steps. Two things are subtracted: the activations that autograd
saves, and the process's resident memory before the model exists. That is read after the same steps on a small
model, so that it holds Python, torch, Numba and the kernels.
"""

from __future__ import annotations

import argparse
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tools.benchmarks.common import (
    DTYPES,
    build,
    end_of_iteration,
    header,
    in_a_new_process,
    reset_resident_peak,
    resident_peak,
    row,
)
from tools.benchmarks.speed import build_peer

STEPS, TOKENS = 3, 2  # few tokens, since most CPUs only emulate bf16


class Block(nn.Module):
    """The linear layers of a PixArt block, as residual branches."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, inner, dtype=dtype), nn.GELU(), nn.Linear(inner, width, dtype=dtype)
            )
            for inner in (*4 * [width], 4 * width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        for branch in self.branches:
            tokens = tokens + branch(tokens)
        return tokens


def no_optimizer(params: Iterable[Tensor]) -> torch.optim.Optimizer:
    """Shows what the weights, the backward pass and the allocator take by themselves."""
    params = list(params)
    for param in params:
        param.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    return torch.optim.SGD(params)


def train(
    make: Callable[..., Any], key: str, hooked: bool, max_grad_norm: float | None, width: int, blocks: int
) -> tuple[int, int]:
    """Train a model for a few steps, and return the number of parameters and the bytes of activations."""
    model = nn.Sequential(*(Block(width, DTYPES[key]) for _ in range(blocks)))
    finish = end_of_iteration(make(model.parameters()), hooked, max_grad_norm)
    weights = {param.data_ptr() for param in model.parameters()}
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in weights:
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    for _ in range(STEPS):
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model(torch.randn(TOKENS, width, dtype=DTYPES[key])).float().square().mean()
        loss.backward()
        finish()
    return sum(param.numel() for param in model.parameters()), sum(saved.values())


def measure(make: Callable[..., Any], key: str, hooked: bool, args: argparse.Namespace) -> str:
    torch.set_num_threads(args.threads)
    logging.getLogger("mmopt_plugin").setLevel(logging.ERROR)
    train(make, key, hooked, args.max_grad_norm, width=192, blocks=1)
    baseline = reset_resident_peak()
    count, activations = train(make, key, hooked, args.max_grad_norm, width=1152, blocks=args.blocks or 10)
    return f"{(resident_peak() - activations - baseline) / count:.2f}"


def whole_step(args: argparse.Namespace) -> None:
    """The peak memory of training, in bytes per parameter, on ten blocks of 21 M parameters each."""
    header("Bytes per parameter", "optimizer", "weights", "plain step", "in backward")
    for name in args.optimizers:
        make = partial(build, name, args=args)
        row(f"`{name}`", "bf16", *(in_a_new_process(measure, make, "bf16", h, args) for h in (False, True)))
    others: dict[str, tuple[Any, str]] = {
        "torch's fused AdamW": (partial(build_peer, "AdamW", "torch, fused"), "fp32"),
        "bitsandbytes' AdamW8bit": (partial(build_peer, "AdamW8bit", "bitsandbytes"), "bf16"),
        "came-pytorch": (partial(build_peer, "CAMEWrapper", "came-pytorch"), "bf16"),
        "none, with each gradient freed at once": (no_optimizer, "bf16"),
    }
    for title, (make, key) in () if args.no_peers else others.items():
        try:
            row(title, key, in_a_new_process(measure, make, key, False, args), "")
        except Exception as error:  # a peer that is missing or broken here must not end the run
            row(title, key, f"skipped: {error!r:.80}", "")


def against_the_plan(args: argparse.Namespace) -> None:
    """The peak of the trainer's steps on a full-size transformer, over what its plan says."""
    from tools.benchmarks import plan  # only this needs the train extra

    plan.run(args)

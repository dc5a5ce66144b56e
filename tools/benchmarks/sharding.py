"""The optimizer state and the all-reduced bytes per rank and step under FSDP2, from shapes alone."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from mmopt_plugin.backends.param_info import padded
from mmopt_plugin.optimizers import OPTIMIZERS
from mmopt_plugin.optimizers.base import engine_of
from tools.benchmarks.common import SETTINGS, header, row
from tools.model_shapes import Shape, shapes_of


def cost_per_rank(name: str, shapes: Sequence[Shape], ranks: int, **settings: Any) -> tuple[int, int]:
    """Count the bytes of state on rank 0, which has the largest shards, and those that it all-reduces."""
    settings = {**(SETTINGS[name] if "LARS" in name else {}), **settings}
    optimizer = OPTIMIZERS[name]([torch.empty(1)], lr=1e-4, **settings)  # type: ignore[call-arg]
    engine = engine_of(optimizer)
    assert engine is not None
    algorithm = engine.algorithm
    state = sent = 0
    for shape in shapes:
        rule = algorithm.rule(shape, optimizer.param_groups[0], {})
        for spec in rule.state.values():
            rows = spec.shape[0] if spec.replicated else -(-spec.shape[0] // ranks)
            state += dataclasses.replace(spec, shape=(rows, *spec.shape[1:])).nbytes(torch.float32)
        sent += 4 * sum(padded(size) for reduction in rule.sums for size in reduction)
    return state, sent


def per_rank(args: argparse.Namespace) -> None:
    """Each rank's state under FSDP2, and the bytes that it all-reduces in a step."""
    for model in args.models or ["sana-1.6b"]:
        header(model, "optimizer", *(f"state on {n:,} ranks, MB" for n in args.ranks), "all-reduced, MB")
        for name in args.optimizers:
            costs = [cost_per_rank(name, shapes_of(model), n, **dict(args.set)) for n in args.ranks]
            row(f"`{name}`", *(f"{state / 1e6:.1f}" for state, _ in costs), f"{costs[0][1] / 1e6:.2f}")

"""Print the optimizer state and the all-reduced bytes per rank and step under FSDP2, from shapes alone."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from mmopt_plugin.backends.param_info import padded
from mmopt_plugin.optimizers import OPTIMIZERS
from mmopt_plugin.optimizers.base import engine_of
from tools.model_shapes import MODELS, Shape, shapes_of


def cost_per_rank(name: str, shapes: Sequence[Shape], ranks: int) -> tuple[int, int]:
    """Bytes of state on rank 0, which has the largest shards, and bytes that it hands to all-reduce."""
    settings = {"momentum": 0.9} if "LARS" in name else {}
    optimizer = OPTIMIZERS[name]([torch.empty(1)], lr=1e-4, **settings)  # type: ignore[call-arg, arg-type]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="sana-1.6b")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 1024])
    args = parser.parse_args()
    print("| optimizer |", *(f"state on {ranks:,} ranks, MB |" for ranks in args.ranks), "all-reduced, MB |")
    print("|---" * (len(args.ranks) + 2) + "|")
    for name in (
        "CAMEWrapper",
        "CAME8BitWrapper",
        "CautiousCAME",
        "AdamW8bit",
        "Lion",
        "Lion8bit",
        "CAdamW",
        "DoWG",
        "LARS8bit",
    ):
        costs = [cost_per_rank(name, shapes_of(args.model), ranks) for ranks in args.ranks]
        print(f"| `{name}` |", *(f"{state / 1e6:.1f} |" for state, _ in costs), f"{costs[0][1] / 1e6:.2f} |")


if __name__ == "__main__":
    main()

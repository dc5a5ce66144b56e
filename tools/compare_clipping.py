"""Train on the digits with the true global clip, with its estimate in the backward pass, and with no clip."""

from __future__ import annotations

import argparse
import itertools
import logging
import statistics
import sys
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))

from mmopt_plugin import step_in_backward
from mmopt_plugin.optimizers import OPTIMIZERS
from tools.comparison.runs import BATCH_SIZE, lr_share
from tools.comparison.tasks import DigitDiffusion

CLIPS = ("true", "estimate", "none")
SPIKES = ("none", "throughout", "growing")
MAX_NORM = 0.1  # Sana's, at which every step is clipped
SPIKE_INTERVAL, SPIKE_SIZE = 70, 100.0


def held_out_loss(task: DigitDiffusion, clip: str, spikes: str, seed: int, args: argparse.Namespace) -> float:
    torch.manual_seed(seed)
    model, random = task.model().train(), torch.Generator().manual_seed(seed)
    weights = list(model.parameters())
    optimizer = OPTIMIZERS[args.optimizer](weights, lr=args.lr)  # type: ignore[call-arg]
    if clip == "estimate":
        step_in_backward(optimizer, max_grad_norm=MAX_NORM)

    arrivals = itertools.count()

    def spike(grad: Tensor) -> Tensor:
        """Noise in place of the gradient. A growing spike starts at its size, and so fools the estimate."""
        way_back = next(arrivals) % len(weights) / (len(weights) - 1) if spikes == "growing" else 1.0
        return torch.randn_like(grad) * grad.square().mean().sqrt() * SPIKE_SIZE**way_back

    for step in range(args.steps):
        is_spike = spikes != "none" and (step + 1) % SPIKE_INTERVAL == 0
        hooks = [weight.register_hook(spike) for weight in weights if is_spike]
        optimizer.param_groups[0]["lr"] = args.lr * lr_share(step, args.steps)
        task.loss(model, task.training_batch(BATCH_SIZE, random)).backward()
        if clip == "true":
            torch.nn.utils.clip_grad_norm_(weights, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        for hook in hooks:
            hook.remove()
    with torch.no_grad():
        return task.loss(model.eval(), task.held_out_batch()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="CautiousCAME")
    parser.add_argument("--lr", type=float, default=4e-3)
    parser.add_argument("--steps", type=int, default=480)
    parser.add_argument("--seeds", type=int, default=3)
    args, task = parser.parse_args(), DigitDiffusion()
    torch.set_num_threads(1)
    logging.getLogger("mmopt_plugin").setLevel(logging.ERROR)
    print("| Spikes | " + " | ".join(CLIPS) + " |\n|" + "---|" * (1 + len(CLIPS)))
    for spikes in SPIKES:
        runs = (
            [held_out_loss(task, clip, spikes, seed, args) for seed in range(args.seeds)] for clip in CLIPS
        )
        cells = (f"{statistics.fmean(losses):.3f} ({min(losses):.3f}–{max(losses):.3f})" for losses in runs)
        print(f"| {spikes} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""One training run, and the folder that keeps the finished ones."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write
from tools.comparison.entrants import ENTRANTS, Stepper
from tools.comparison.pretrained import FineTuning
from tools.comparison.tasks import Task

BATCH_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Run:
    entrant: str
    steps: int
    lr: float
    seed: int = 0
    dtype: str = "float32"  # of the weights; the model always computes in fp32
    decay: float = 0.0

    def __str__(self) -> str:
        settings = f"steps={self.steps}_lr={self.lr:g}_decay={self.decay:g}_seed={self.seed}"
        return f"{self.entrant}_{settings}_{self.dtype}"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A diverged run has an infinite loss and no curve."""

    loss: float = math.inf  # held out
    unrelated_loss: float = math.nan
    furthest_move: float = math.nan  # of any one weight, as a multiple of the lr
    bytes_per_parameter: float = math.nan
    curve: Sequence[float] = ()  # of the training loss
    operations: float = math.nan  # of a step's products, in the model and in Newton-Schulz
    samples: Sequence[Sequence[int]] = ()
    seconds: float = math.nan  # of processor time


def lr_share(step: int, steps: int) -> float:
    """A linear warm-up over a tenth of the run, then a cosine to zero."""
    warm_up = steps // 10
    if step < warm_up:
        return (step + 1) / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2


def train(task: Task, batch_size: int, run: Run) -> Outcome:
    began = time.process_time()
    torch.manual_seed(run.seed)
    model, random = task.model().train(), torch.Generator().manual_seed(run.seed)
    first = {weight: weight.detach().clone() for weight in model.parameters() if weight.requires_grad}
    stepper = Stepper(ENTRANTS[run.entrant], run.lr, model, getattr(torch, run.dtype), run.decay)
    curve, counter = [], FlopCounterMode(display=False)
    for step in range(run.steps):
        # Backward takes twice the forward. torch's own count of it ignores a convolution's groups.
        with contextlib.nullcontext() if step else counter:
            loss = task.loss(model, task.training_batch(batch_size, random))
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(list(first), 1.0, foreach=True).isfinite():
            return Outcome()
        stepper.step(run.lr * lr_share(step, run.steps))
        curve.append(loss.item())
    with torch.no_grad():
        held_out = task.loss(model.eval(), task.held_out_batch()).item()
        unrelated = task.unrelated_loss(model).item() if isinstance(task, FineTuning) else math.nan
        furthest = max((weight - start).abs().max().item() for weight, start in first.items())
        sheet = task.samples(model)
    if not math.isfinite(held_out):
        return Outcome()
    return Outcome(
        held_out,
        unrelated,
        furthest / (run.lr or 1),
        stepper.bytes_per_parameter(),
        curve,
        3 * counter.get_total_flops() + stepper.operations(),
        () if sheet is None else sheet.tolist(),
        time.process_time() - began,
    )


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """The runs of one task. It trains only those that it doesn't hold yet."""

    path: Path
    task: Task
    batch_size: int

    def __getitem__(self, run: Run) -> Outcome:
        file = self.path / f"{run}.json"
        if not file.exists():
            outcome = train(self.task, self.batch_size, run)
            self.path.mkdir(parents=True, exist_ok=True)
            with atomic_write(file) as stream:
                stream.write(json.dumps(dataclasses.asdict(outcome)).encode())
            print(f"{self.path.name}/{run}: {outcome.loss:.4f}", flush=True)
        return Outcome(**json.loads(file.read_bytes()))

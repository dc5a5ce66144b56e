"""A run on Sana's recipe stays on CAME, switches to Muon, or switches and goes back."""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from came_pytorch import CAME
from matplotlib.figure import Figure
from torch import nn

from mmopt_plugin import CAME8BitWrapper, CAMEWrapper, CautiousMuon
from tools.comparison.tasks import Task

_LR, _WARM_UP, _CLIP, _AVERAGE_RATE, _BATCH_SIZE = 5e-4, 100, 0.1, 0.99, 64
_LOOKS = 16  # at the held-out loss, in as many steps as come before the switch


@dataclasses.dataclass
class _Branch:
    """A run with its moving average, and that average's held-out loss by step."""

    task: Task
    model: nn.Module
    average: nn.Module
    optimizer: Any
    interval: int
    steps: int = 0
    losses: dict[int, float] = dataclasses.field(default_factory=dict)

    def train(self, steps: int) -> _Branch:
        for _ in range(steps):
            self.steps += 1
            self.optimizer.param_groups[0]["lr"] = _LR * min(self.steps / _WARM_UP, 1)
            batch = self.task.training_batch(_BATCH_SIZE, torch.Generator().manual_seed(self.steps))
            self.task.loss(self.model, batch).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), _CLIP)
            self.optimizer.step()
            self.optimizer.zero_grad()
            with torch.no_grad():
                for old, new in zip(self.average.parameters(), self.model.parameters(), strict=True):
                    old.lerp_(new, 1 - _AVERAGE_RATE)
                if self.steps % self.interval == 0:
                    self.losses[self.steps] = self.task.loss(self.average, self.task.held_out_batch()).item()
        return self

    def switched(self, build: Any, saved: dict[str, Any] | None) -> _Branch:
        model, average = copy.deepcopy((self.model, self.average))
        branch = dataclasses.replace(self, model=model, average=average, optimizer=build(model))
        branch.losses = {self.steps: self.losses[self.steps]}
        if saved:
            branch.optimizer.load_state_dict(saved)
        return branch


def compare_switches(task: Task, steps: int, file: Path) -> dict[str, dict[int, float]]:
    """Train for ``steps``, and then half as long again in each way. Return the losses, and plot them."""
    torch.manual_seed(0)
    model, quarter = task.model(), steps // 4
    optimizer = CAME8BitWrapper(model.parameters(), lr=_LR)
    first = _Branch(task, model, copy.deepcopy(model), optimizer, max(steps // _LOOKS, 1)).train(steps)
    muon = first.switched(lambda model: CautiousMuon(model, take_over=True), optimizer.state_dict()).train(
        quarter
    )
    unscaled = first.switched(CautiousMuon, None)
    bridge = CAMEWrapper(muon.model.parameters(), lr=_LR, factoring="trailing", take_over=True)
    bridge.load_state_dict(muon.optimizer.state_dict())
    back = muon.switched(lambda model: CAME(model.parameters(), lr=_LR), bridge.export_state_dict())
    curves = {
        "staying on CAME": first.train(2 * quarter).losses,
        "Muon with take_over": muon.train(quarter).losses,
        "and back to came-pytorch": back.train(quarter).losses,
        "Muon at CAME's lr, without it": unscaled.train(2 * quarter).losses,
    }
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots(subplot_kw=dict(xlabel="step", ylabel="held-out loss of the moving average"))
    for (name, losses), style in zip(curves.items(), ("k-", "C0-", "C1--", "C7:"), strict=True):
        shown = {step: loss for step, loss in losses.items() if step >= steps - quarter}
        axes.plot(list(shown), list(shown.values()), style, label=name)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=100)
    return curves

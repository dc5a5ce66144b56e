"""The trainer's additions to mmengine's loop."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmopt_plugin.core import FusedOptimizer, report
from mmopt_plugin.errors import first_few
from mmopt_plugin.openmmlab.health_monitor import HealthMonitor, Skip
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.loop.checkpoints import Checkpoint

CURVES = ("lr", "grad_norm", "update_ratio")


class ScheduleHook(Hook):
    """Sets each group's lr from the step alone, so that a resume has nothing to restore or scale again."""

    priority = "HIGHEST"  # before the lr is logged

    def __init__(self, base_lrs: list[float], factor: Callable[[int], float]) -> None:
        self.base_lrs = base_lrs
        self.factor = factor

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        factor = self.factor(runner.iter)
        for group, base_lr in zip(runner.optim_wrapper.param_groups, self.base_lrs, strict=True):
            group["lr"] = base_lr * factor


class SeedHook(Hook):
    """Seeds the model's own dropout from the step, so that a resume repeats it."""

    def before_train(self, runner: Runner) -> None:
        # An optimizer that rounds by torch's random numbers must round every replica of a weight alike.
        optimizer = runner.optim_wrapper.optimizer
        is_replicated = runner.world_size > 1 and not runner.model.config.use_fsdp
        if is_replicated and not isinstance(optimizer, FusedOptimizer):
            optimizer.register_step_pre_hook(lambda *_: _seed(runner, stream=runner.world_size))

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        _seed(runner, stream=runner.rank)


def _seed(runner: Runner, stream: int) -> None:
    seed = np.random.SeedSequence([runner.seed, stream, runner.iter]).generate_state(1)
    torch.manual_seed(int(seed[0]))


class HistoryHook(HealthMonitor):
    """Watches the run's health, and keeps every update's loss and each log line's ``CURVES``.

    Args:
        advice: what to try if the run diverges.
    """

    def __init__(self, transformer: torch.nn.Module, config: TrainConfig, advice: str) -> None:
        super().__init__()
        self._model, self._max_norm = transformer, config.gradient_clip
        self._is_pretrained, self._advice = bool(config.load_from), advice
        self.losses: list[float] = []
        self.curves: dict[int, list[float]] = {}  # by step
        self.weights_by_backend: dict[str, int] = {}  # a checkpoint's, until this run has stepped
        self._has_stepped = False
        self._skipped_in_a_row = 0

    def after_train_iter(self, runner: Any, batch_idx: int, **results: Any) -> None:
        self.losses.append(results["outputs"]["loss"])
        super().after_train_iter(runner, batch_idx)
        if self._has_log_line(runner, batch_idx):
            logged = (runner.message_hub.log_scalars.get(f"train/{name}") for name in CURVES)
            self.curves[runner.iter + 1] = [float(each.current()) if each else math.nan for each in logged]
        if not (self._has_stepped or runner.model.has_skipped):
            self._has_stepped = True  # only a step shows whether the kernels work
            self.weights_by_backend = report.backends(runner.optim_wrapper.optimizer)
            shares = (f"{name} steps {count:,} weights" for name, count in self.weights_by_backend.items())
            runner.logger.info(f"Back end: {', '.join(shares)}")

    def _last_skip(self, runner: Any, name: str) -> Skip | None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if runner.model.has_skipped else 0
        if not self._skipped_in_a_row:
            return None
        culprit, skipped = "loss", "this update was"
        if math.isfinite(self.losses[-1]):
            names = first_few(list(map(self._name_of, runner.model.culprits)))
            culprit = f"gradient{names and f' of {names}'}"
            if runner.model.config.step_in_backward:
                skipped = "the tensors that had one were"
        return Skip(
            self._skipped_in_a_row,
            warning=f"Step {runner.iter + 1}: non-finite {culprit}; {skipped} skipped.",
            error=f"Stopped at step {runner.iter + 1}: the {culprit} is non-finite, and the last "
            f"{self._skipped_in_a_row} updates were skipped. {self._advice}",
            is_fatal=self.is_last_train_iter(runner) and not any(map(math.isfinite, self.losses[-2:])),
        )

    def gather(self) -> Checkpoint:
        """Return its part of a checkpoint."""
        return {
            "losses": torch.tensor(self.losses, dtype=torch.float64),
            "curves": self.curves,
            "skipped_steps": self.skipped_steps[""],
            "backends": self.weights_by_backend,
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        self.losses, self.curves = checkpoint["losses"].tolist(), dict(checkpoint.get("curves", {}))
        self.skipped_steps[""] = checkpoint["skipped_steps"]
        self.weights_by_backend = checkpoint.get("backends", {})

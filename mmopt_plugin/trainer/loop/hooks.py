"""The trainer's additions to mmengine's loop."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmopt_plugin.errors import first_few
from mmopt_plugin.openmmlab.health_hook import MAX_SKIPPED_IN_A_ROW, Diverged
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.optimizers.report import backends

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


class LossHook(Hook):
    """Keeps every update's loss and each log line's ``CURVES``, and stops a run that has diverged."""

    def __init__(self, advice: str) -> None:
        self.advice = advice
        self.losses: list[float] = []
        self.curves: dict[int, list[float]] = {}  # by step
        self.skipped_steps = 0
        self._skipped_in_a_row = 0

    def after_train_iter(self, runner: Runner, outputs: dict[str, float], **_: Any) -> None:
        self.losses.append(outputs["loss"])
        self.skipped_steps += runner.model.has_skipped
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if runner.model.has_skipped else 0
        runner.message_hub.update_scalar("train/skipped_steps", self.skipped_steps)
        if runner.model.has_skipped:
            self._report(runner, outputs["loss"])
        if self.every_n_train_iters(runner, runner.model.config.log_interval) or self.is_last_train_iter(
            runner
        ):
            logged = (runner.message_hub.log_scalars.get(f"train/{name}") for name in CURVES)
            self.curves[runner.iter + 1] = [float(each.current()) if each else math.nan for each in logged]

    def _report(self, runner: Runner, loss: float) -> None:
        names = first_few(runner.model.culprits) if math.isfinite(loss) else ""
        culprit = f"gradient{names and f' of {names}'}" if math.isfinite(loss) else "loss"
        ends_diverged = self.is_last_train_iter(runner) and not any(map(math.isfinite, self.losses[-2:]))
        if self._skipped_in_a_row == MAX_SKIPPED_IN_A_ROW or ends_diverged:
            raise Diverged(
                f"Stopped at step {runner.iter + 1}: the {culprit} is non-finite, and the last "
                f"{self._skipped_in_a_row} updates were skipped. {self.advice}"
            )
        is_partial = runner.model.config.step_in_backward and names
        skipped = "the tensors that had one were" if is_partial else "this update was"
        runner.logger.warning(f"Step {runner.iter + 1}: non-finite {culprit}; {skipped} skipped.")


class BackendHook(Hook):
    """Names the back ends once they have stepped: the first step may find that the kernels do not work."""

    def __init__(self) -> None:
        self.weights_by_backend: dict[str, int] = {}  # a checkpoint's, until this run has stepped
        self._has_looked = False

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        if self._has_looked or runner.model.has_skipped:
            return
        self._has_looked = True
        self.weights_by_backend = backends(runner.optim_wrapper.optimizer)
        shares = (f"{name} steps {count:,} weights" for name, count in self.weights_by_backend.items())
        runner.logger.info(f"Back end: {', '.join(shares)}")

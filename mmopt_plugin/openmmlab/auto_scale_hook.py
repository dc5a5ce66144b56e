"""Batch-size scaling of the learning rate for a stock mmengine ``Runner``."""

from __future__ import annotations

import math
from typing import Any

from mmengine.hooks import Hook

from mmopt_plugin.building.scaling import ScalingRule, finds_own_lr, left_unscaled
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.optim_wrapper import inner_optimizer, wrappers_of
from mmopt_plugin.openmmlab.runner_auto_lr import rule_to_add
from mmopt_plugin.openmmlab.schedules import APPLIED_RATIO, Schedule


class AutoScaleLRHook(Hook):
    """Scale the learning rate by batch size × processes × accumulation.

    The schedule becomes that of a config written with the scaled lr. A resumed run is not scaled
    again, unless its batch size has changed. An optimizer that finds its own lr is left alone.

    Args:
        rule: ``"linear"`` multiplies by ``batch / base_batch_size``, ``"sqrt"`` by its root.
        base_batch_size: the batch size that the config's ``lr`` was chosen for.
        **misspelt: any other argument is refused, with the nearest spelling.

    Example:
        >>> from mmengine.registry import HOOKS
        >>> custom_hooks = [dict(type="AutoScaleLRHook", rule="sqrt")]  # in the Runner's config
        >>> HOOKS.build(custom_hooks[0]).scaling.ratio(batch_size=1024)
        2.0
    """

    priority = "HIGHEST"  # before any hook reads the lr

    def __init__(self, rule: str = "linear", base_batch_size: int = 256, **misspelt: Any) -> None:
        settings = dict(misspelt, rule=rule, base_batch_size=base_batch_size)
        self.scaling = ScalingRule.from_config("AutoScaleLRHook", settings)
        self._configured_lrs: dict[str, list[float]] = {}

    def before_run(self, runner: Any) -> None:
        strategy = getattr(runner, "strategy", None)  # a FlexibleRunner's
        if ((strategy._auto_scale_lr if strategy else runner.auto_scale_lr) or {}).get("enable"):
            raise ConfigError(
                "AutoScaleLRHook (auto_lr) and mmengine's auto_scale_lr would both scale the learning "
                "rate. Set auto_scale_lr.enable=False, or remove the hook."
            )
        if sum(isinstance(hook, AutoScaleLRHook) for hook in runner.hooks) > 1:
            raise ConfigError("The config's hooks hold AutoScaleLRHook twice. Keep one.")
        rule_to_add(runner.cfg.get("auto_lr"), [self.scaling])  # which refuses one that differs
        self._note_configured_lrs(runner)

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        # A FlexibleRunner resumes ahead of before_run. Its optimizers are not yet loaded here.
        self._note_configured_lrs(runner)

    def _note_configured_lrs(self, runner: Any) -> None:
        for name in wrappers_of(runner):
            self._configured_lrs.setdefault(name, Schedule(runner, name).unscheduled("lr"))

    def before_train(self, runner: Any) -> None:
        # The first call after a checkpoint is loaded. The schedulers have long taken their first step.
        if not wrappers_of(runner):
            raise ConfigError(
                f"AutoScaleLRHook cannot tell the batch size of a {type(runner.optim_wrapper).__name__}. "
                "Remove the hook, and write the scaled lr in the config."
            )
        for name, wrapper in wrappers_of(runner).items():
            if finds_own_lr(cls := type(inner_optimizer(wrapper.optimizer))):
                # Its estimate has grown under the checkpoint's factor, so a jump could ruin the run.
                applied = wrapper.param_groups[0].get(APPLIED_RATIO, 1)
                kept = f" The checkpoint's was scaled by {applied:.6g}, and stays so." * (applied != 1)
                runner.logger.info(f"AutoScaleLRHook{name and f' ({name})'}: {left_unscaled(cls)}{kept}")
            else:
                self._scale(runner, name, wrapper)

    def _scale(self, runner: Any, name: str, wrapper: Any) -> None:
        factors = (_batch_size(runner.train_dataloader), runner.world_size, wrapper._accumulative_counts)
        schedule, batch_size = Schedule(runner, name), math.prod(factors)
        ratio, lrs = self.scaling.ratio(batch_size), schedule.unscheduled("lr")
        applied = list(map(_applied_ratio, wrapper.param_groups, lrs, self._configured_lrs[name]))

        # With several groups, the last is mmengine's record of the base settings.
        arithmetic = describe_scaling(self.scaling, lrs[-1] / applied[-1], factors)
        runner.logger.info(f"AutoScaleLRHook{name and f' ({name})'}: {arithmetic}")
        if runner.iter > 0 and not math.isclose(applied[0], ratio):
            runner.logger.warning(
                f"AutoScaleLRHook: the checkpoint's lr was scaled by {applied[0]:.6g}, and a batch size of "
                f"{batch_size} needs {ratio:.6g}. Rescaling the rest of the schedule."
            )
        schedule.set_auto_lr_ratio(ratio, applied)


def describe_scaling(scaling: ScalingRule, lr: float, factors: tuple[int, int, int]) -> str:
    """Spell out the scaling of an lr. The factors are the batch size, the processes and the accumulation."""
    (batch, processes, accumulation), total = factors, math.prod(factors)
    product = f"batch {batch} x {processes} process(es) x accumulation {accumulation} = {total}"
    return f"{product}; {scaling.arithmetic(lr, total)}"


def _applied_ratio(group: dict[str, Any], lr: float, configured_lr: float) -> float:
    # There is no record in a new run, or in a checkpoint whose lr was scaled in some other way or not at all.
    return group.get(APPLIED_RATIO, lr / configured_lr if lr and configured_lr else 1.0)


def _batch_size(dataloader: Any) -> int:
    size = getattr(dataloader.batch_sampler, "batch_size", None) or dataloader.batch_size
    if size is None:
        raise ConfigError("AutoScaleLRHook: neither train_dataloader nor its batch sampler has a batch_size.")
    return size

"""Makes a ``Runner`` follow its config's top-level ``auto_lr``, which mmengine itself does not read."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from mmopt_plugin.building.hosts import SCOPE, package_of
from mmopt_plugin.building.scaling import ScalingRule, is_scaled
from mmopt_plugin.errors import ConfigError


def rule_to_add(auto_lr: Any, of_hooks: list[ScalingRule]) -> ScalingRule | None:
    """Return the rule of a top-level ``auto_lr``, unless it is off or an ``AutoScaleLRHook`` has it."""
    if auto_lr in (None, False, {}):
        return None
    scaling = ScalingRule.from_config("auto_lr", auto_lr)
    if any(other != scaling for other in of_hooks):
        raise ConfigError(
            "auto_lr and AutoScaleLRHook among the hooks are one setting, and differ. Keep one."
        )
    return None if of_hooks else scaling


def follow_auto_lr(runner: Any) -> None:
    """Give the Runner an ``AutoScaleLRHook`` if its config asks for one. Doing it again changes nothing."""
    # A config without optim_wrapper is PixArt's, Sana's or our trainer's, whose scripts read auto_lr.
    if runner is None or not (wrapper := runner.cfg.get("optim_wrapper")) or _holds_scaled_lr(wrapper):
        return
    rules = [getattr(hook, "scaling", None) for hook in runner.hooks]
    of_hooks = [rule for rule in rules if isinstance(rule, ScalingRule)]
    if scaling := rule_to_add(runner.cfg.get("auto_lr"), of_hooks):
        earlier = runner.hooks
        add_hook(runner, dict(type=f"{SCOPE}.AutoScaleLRHook", **dataclasses.asdict(scaling)))
        (hook,) = (hook for hook in runner.hooks if hook not in earlier)
        hook.before_run(runner)  # which the Runner may be calling on the others just now


def add_hook(runner: Any, hook: Any) -> None:
    """Register a hook, even from within another. Its first call is that of the next stage."""
    runner._hooks = list(runner.hooks)  # the Runner goes on through the old list, and so calls none twice
    runner.register_hook(hook)


def runner_building_its_wrapper() -> Any:
    """Return the Runner among the callers whose ``optim_wrapper`` is being built, or None.

    mmengine hands a wrapper no Runner. Its message hub gets the config only later, and a resume replaces that
    by the checkpoint's.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in ("build_optim_wrapper", "train"):  # the second for a FlexibleRunner
            caller = frame.f_locals.get("self")
            bases = {(package_of(base), base.__name__) for base in type(caller).__mro__}
            if bases & {("mmengine", "Runner"), ("mmengine", "FlexibleRunner")}:
                return caller if isinstance(getattr(caller, "optim_wrapper", None), dict) else None
    return None


def _holds_scaled_lr(settings: Any) -> bool:
    """Tell whether the script has passed this config through ``auto_scale_lr`` by itself."""
    if not isinstance(settings, dict):
        return False
    return is_scaled(settings.get("lr")) or any(map(_holds_scaled_lr, settings.values()))

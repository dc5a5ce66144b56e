"""Holds a Runner's config against the checkpoint that it resumes from, whose settings would otherwise win."""

from __future__ import annotations

import ast
import contextlib
import math
from numbers import Real
from typing import Any

from mmengine.hooks import Hook

from mmopt_plugin.config.errors import ConfigError
from mmopt_plugin.config.signatures import Signature
from mmopt_plugin.engine.loading import layout_mismatch
from mmopt_plugin.openmmlab.auto_scale_hook import AutoScaleLRHook
from mmopt_plugin.openmmlab.optim_wrapper import unscheduled_lr, wrappers_of
from mmopt_plugin.openmmlab.rescaling import APPLIED_RATIO, rescale_schedule

# No state depends on these. Others, such as amsgrad, decide what state there is.
_APPLIED = ("lr", "weight_decay", "momentum", "betas", "eps")


class ResumedSettingsHook(Hook):
    """Refuses the checkpoint of other optimizers or groups, and applies an lr that the user has changed."""

    priority = "LOWEST"  # after any hook of the user's that mends the checkpoint

    def __init__(self) -> None:
        self._configured: dict[str, list[dict[str, Any]]] = {}  # each wrapper's groups, before the load

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        saved, wrappers = checkpoint.get("optimizer") or {}, wrappers_of(runner)
        states = {"": saved} if "param_groups" in saved else saved
        # A sharding strategy saves its optimizers in a form of its own.
        is_plain = all(isinstance(state, dict) and "param_groups" in state for state in states.values())
        if not (runner.cfg.get("resume") and wrappers):
            return
        if is_plain:
            _check_groups(states, wrappers)
        # Where the user has changed nothing, any difference is the work of a hook, and stays.
        edited = _edited_keys(checkpoint.get("meta", {}).get("cfg"), runner.cfg)
        if "optim_wrapper" in edited:
            self._configured = {name: list(map(dict, each.param_groups)) for name, each in wrappers.items()}
        if "auto_scale_lr" in edited:
            runner.logger.warning(
                "auto_scale_lr has changed, but mmengine keeps the checkpoint's lr. auto_lr would follow."
            )
        if "param_scheduler" in edited and "param_schedulers" in checkpoint:
            runner.logger.warning(
                "param_scheduler has changed, but mmengine resumes the checkpoint's schedulers with their "
                "own settings. For a new schedule, set load_from without resume."
            )

    def before_train(self, runner: Any) -> None:
        if not any(isinstance(hook, AutoScaleLRHook) for hook in runner.hooks):
            _undo_auto_lr(runner)
        for name, configured in self._configured.items():
            wrapper = wrappers_of(runner)[name]
            optimizer = getattr(wrapper.optimizer, "optim", wrapper.optimizer)  # under ZeRO
            for key in dict.fromkeys((*_APPLIED, *Signature(type(optimizer)).parameters)):
                if not all(key in group for group in (*configured, *wrapper.param_groups)):
                    continue
                old = [_as_configured(group, key) for group in wrapper.param_groups]
                new = [_as_configured(group, key) for group in configured]
                if not (changes := [pair for pair in zip(old, new, strict=True) if _differ(*pair)]):
                    continue
                was, now = changes[-1]  # with several groups, the last is mmengine's record of the base
                outcome = f"and is {now} from here on"
                if key not in _APPLIED or not _apply(runner, name, key, old, new):
                    outcome = f"and stays so. For {now}, set load_from without resume"
                runner.logger.warning(f"{name and name + '.'}{key} was {was} in the checkpoint, {outcome}.")


def _undo_auto_lr(runner: Any) -> None:
    for name, wrapper in wrappers_of(runner).items():
        ratios = [group.get(APPLIED_RATIO, 1) for group in wrapper.param_groups]
        if set(ratios) != {1}:
            runner.logger.warning(f"auto_lr is off now, so the lr is no longer scaled by {ratios[0]:.6g}.")
            rescale_schedule(runner, name, "lr", [1 / ratio for ratio in ratios])
            for group in wrapper.param_groups:
                group[APPLIED_RATIO] = 1.0


def _check_groups(states: dict[str, Any], wrappers: dict[str, Any]) -> None:
    if not states.keys() <= wrappers.keys():
        there, here = ("one optimizer" if "" in side else list(side) for side in (states, wrappers))
        raise ConfigError(
            f"optim_wrapper does not fit the checkpoint: it has {there}, and the config has {here}. "
            "Resume with the earlier optim_wrapper, or set load_from without resume to load the weights."
        )
    for name, state in states.items():
        if mismatch := layout_mismatch(state["param_groups"], wrappers[name].optimizer.param_groups):
            which = f"for {name}, " if name else ""
            raise ConfigError(f"optim_wrapper does not fit the checkpoint: {which}{mismatch}.")


def _edited_keys(saved_text: Any, cfg: Any) -> set[str]:
    """mmengine saves the config as Python, which is compared here and never run."""
    with contextlib.suppress(SyntaxError, TypeError, ValueError):
        there, here = (
            {
                ast.unparse(s.targets[0]): ast.dump(s.value)
                for s in ast.parse(text).body
                if isinstance(s, ast.Assign)
            }
            for text in (saved_text, cfg.pretty_text)
        )
        return {key for key in {*there, *here} if there.get(key) != here.get(key)}
    return {"optim_wrapper"}


def _as_configured(group: dict[str, Any], key: str) -> Any:
    """Before schedulers and ``auto_lr``."""
    if key == "lr":
        return float(f"{unscheduled_lr(group) / group.get(APPLIED_RATIO, 1):.15g}")
    if key == "betas" and "initial_momentum" in group:
        return (group["initial_momentum"], *group[key][1:])
    value = group.get(f"initial_{key}", group[key])
    return tuple(value) if isinstance(value, list) else value


def _differ(old: Any, new: Any) -> bool:
    if isinstance(old, Real) and isinstance(new, Real):
        return not math.isclose(old, new)
    return repr(old) != repr(new)


def _apply(runner: Any, name: str, key: str, old: list[Any], new: list[Any]) -> bool:
    groups = wrappers_of(runner)[name].param_groups
    if key == "betas" and "initial_momentum" in groups[0]:  # the first follows `momentum`
        new = [(group[key][0], *betas[1:]) for group, betas in zip(groups, new, strict=True)]
    elif f"initial_{key}" in groups[0] or (key == "lr" and APPLIED_RATIO in groups[0]):
        if any(now and not was for was, now in zip(old, new, strict=True)):
            return False  # a schedule of zeros says nothing of where it stands
        rescale_schedule(
            runner, name, key, [now / was if was else 1 for was, now in zip(old, new, strict=True)]
        )
        return True
    for group, value in zip(groups, new, strict=True):
        group[key] = value
    return True

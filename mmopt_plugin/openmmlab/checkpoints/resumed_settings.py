"""Holds a Runner's config against the checkpoint that it resumes from, whose settings would otherwise win."""

from __future__ import annotations

import ast
import contextlib
import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

from mmengine.hooks import Hook

from mmopt_plugin.building.hosts import is_ours
from mmopt_plugin.building.named_state import loads_by_name
from mmopt_plugin.engine.loading import layout_mismatch
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.auto_scale_hook import AutoScaleLRHook
from mmopt_plugin.openmmlab.optim_wrapper import describe_change, inner_optimizer, states_in, wrappers_of
from mmopt_plugin.openmmlab.schedules import APPLIED_RATIO, ConfiguredSchedule, Schedule
from mmopt_plugin.values.signatures import Signature

# These may follow from other settings, as from lr_mult. Any other is applied only where it was edited itself,
# since some optimizers write their own choices into the groups.
_COMMON = ("lr", "weight_decay", "momentum", "betas", "eps")
_NEED_MORE_STATE = ("amsgrad", "centered")  # torch's
_PLACE_THE_STATE = ("fused", "capturable")  # torch's, which change no result


class ResumedSettingsHook(Hook):
    """Refuses the checkpoint of other optimizers or groups, and applies what the user has changed."""

    priority = "LOWEST"  # after any hook of the user's that mends the checkpoint

    def __init__(self) -> None:
        self._schedules: list[ConfiguredSchedule] = []
        self._keys: set[str] = set()  # those of the groups in which the config wins
        self._has_begun = False

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        wrappers = wrappers_of(runner)
        if self._has_begun or not (runner._resume and wrappers):
            return
        _check_groups(states_in(checkpoint), wrappers)
        for name, state in states_in(checkpoint).items():  # as when a take-over merges the groups into one
            if wrappers[name].base_param_settings is None:
                state.pop("base_param_settings", None)
        # Where the user has changed nothing, any difference is the work of a hook, and stays.
        edits = _edits(checkpoint.get("meta", {}).get("cfg"), runner.cfg)
        self._keys = {*_COMMON, *edits["optim_wrapper"]} if "optim_wrapper" in edits else set()
        # mmengine's own scaling also follows the number of processes, which is in no config.
        is_scaled = (runner.cfg.get("auto_scale_lr") or {}).get("enable")
        if "auto_scale_lr" in edits or (is_scaled and runner.param_schedulers):
            self._keys.add("lr")

        saved = checkpoint.get("param_schedulers") or {}
        saved = saved if isinstance(saved, dict) else {"": saved}
        self._schedules = [
            ConfiguredSchedule(runner, name, saved.get(name, []), "param_scheduler" in edits)
            for name in wrappers
        ]
        if any(schedule.may_differ for schedule in self._schedules):
            states = {schedule.name: schedule.states_to_load() for schedule in self._schedules}
            checkpoint["param_schedulers"] = states.get("", states)

    def before_train(self, runner: Any) -> None:
        self._has_begun = True
        if not any(isinstance(hook, AutoScaleLRHook) for hook in runner.hooks):
            _undo_auto_lr(runner)
        while self._schedules:
            self._apply_changes(runner, self._schedules.pop(0))

    def _apply_changes(self, runner: Any, schedule: ConfiguredSchedule) -> None:
        wrapper, prefix = schedule.wrapper, schedule.name and schedule.name + "."
        for key in schedule.changed:
            schedule.replay(key)
            runner.logger.warning(
                f"The schedule of {prefix}{key} was another in the checkpoint, and is the config's now."
            )
        cls = type(inner_optimizer(wrapper.optimizer))
        takes_all = "type" in self._keys and is_ours(cls)  # another class of ours has other defaults
        keys = dict.fromkeys((*_COMMON, *Signature(cls).parameters))
        if getattr(inner_optimizer(wrapper.optimizer), "_takes_over", False):
            written = _written_keys(runner.cfg)  # the others were the old class's defaults, which stay
            keys = {key: None for key in keys if key in written or key not in ("lr", "weight_decay")}
        for key in keys:
            is_everywhere = all(key in group for group in (*schedule.configured, *wrapper.param_groups))
            if not (is_everywhere and (takes_all or key in self._keys)) or key in schedule.changed:
                continue
            if schedule.schedulers(key) and not schedule.fields(key):
                schedule.replay(key)  # the optimizer has the field that would tell the old value
                continue
            old = _as_configured(schedule, wrapper.param_groups, key)
            new = _as_configured(schedule, schedule.configured, key)
            if not (changes := [pair for pair in zip(old, new, strict=True) if _differ(*pair)]):
                continue
            was, now = changes[-1]  # with several groups, the last is mmengine's record of the base
            said = f"{prefix}{key} was {was} in the checkpoint"
            if key in _NEED_MORE_STATE and now and not is_ours(cls):
                raise ConfigError(
                    f"{said}, which so lacks the state for it. Set it back, or set load_from without resume."
                )
            if key in _PLACE_THE_STATE:
                runner.logger.warning(f"{said}, and stays so. For {now}, set load_from without resume.")
            else:
                _apply(schedule, key, old, new)
                runner.logger.warning(describe_change(prefix + key, was, now))


def _undo_auto_lr(runner: Any) -> None:
    for name, wrapper in wrappers_of(runner).items():
        ratios = [group.get(APPLIED_RATIO, 1) for group in wrapper.param_groups]
        if set(ratios) != {1}:
            runner.logger.warning(f"auto_lr is off now, so the lr is no longer scaled by {ratios[0]:.6g}.")
            Schedule(runner, name).set_auto_lr_ratio(1.0, ratios)


def _check_groups(states: dict[str, Any], wrappers: dict[str, Any]) -> None:
    if not states.keys() <= wrappers.keys():
        there, here = ("one optimizer" if "" in side else list(side) for side in (states, wrappers))
        raise ConfigError(
            f"optim_wrapper does not fit the checkpoint: it has {there}, and the config has {here}. "
            "Resume with the earlier optim_wrapper, or set load_from without resume to load the weights."
        )
    for name, state in states.items():
        wrapper = wrappers[name]
        if loads_by_name(wrapper.optimizer):  # it checks its groups itself as it loads
            continue
        if mismatch := layout_mismatch(state["param_groups"], wrapper.optimizer.param_groups):
            whose = name and f"for {name}, "
            raise ConfigError(f"optim_wrapper does not fit the checkpoint: {whose}{mismatch}.")


def _edits(saved_text: Any, cfg: Any) -> dict[str, set[str]]:
    """Return the top-level keys that have changed, each with the keys inside it that have.

    mmengine saves the config as Python, which is compared here and never run.
    """
    with contextlib.suppress(SyntaxError, TypeError, ValueError):
        there, here = (
            {
                ast.unparse(s.targets[0]): set(_settings_in(s.value))
                for s in ast.parse(text).body
                if isinstance(s, ast.Assign)
            }
            for text in (saved_text, cfg.pretty_text)
        )
        changes = {key: there.get(key, set()) ^ here.get(key, set()) for key in {*there, *here}}
        return {key: {path[-1] for path, _ in changed} for key, changed in changes.items() if changed}
    return {"optim_wrapper": {"type"}}


def _written_keys(cfg: Any) -> set[str]:
    wrapper = cfg.get("optim_wrapper") or {}
    entries = [entry for entry in (wrapper, *wrapper.values()) if isinstance(entry, dict)]
    return {key for entry in entries for key in entry.get("optimizer") or ()}


def _settings_in(node: ast.expr, path: tuple[str, ...] = ("",)) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each value that is no dict, with the keys that lead to it."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
        for keyword in node.keywords:
            yield from _settings_in(keyword.value, (*path, str(keyword.arg)))
        for argument in node.args:
            yield from _settings_in(argument, path)
    elif isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            yield from _settings_in(value, (*path, str(getattr(key, "value", key))))
    else:
        yield path, ast.dump(node)


def _as_configured(schedule: Schedule, groups: list[dict[str, Any]], key: str) -> list[Any]:
    """Return each group's value before schedulers and ``auto_lr``."""
    pairs = zip(schedule.unscheduled(key, groups), groups, strict=True)
    if key == "lr":
        return [float(f"{lr / group.get(APPLIED_RATIO, 1):.15g}") for lr, group in pairs]
    if key == "betas" and "initial_momentum" in groups[0]:
        return [(group["initial_momentum"], *betas[1:]) for betas, group in pairs]
    return [tuple(value) if isinstance(value, list) else value for value, _ in pairs]


def _differ(old: Any, new: Any) -> bool:
    if isinstance(old, Real) and isinstance(new, Real):
        return not math.isclose(old, new)
    return repr(old) != repr(new)


def _apply(schedule: ConfiguredSchedule, key: str, old: list[Any], new: list[Any]) -> None:
    groups, pairs = schedule.wrapper.param_groups, list(zip(old, new, strict=True))
    if key == "betas" and "initial_momentum" in groups[0]:  # the first follows `momentum`
        new = [(group[key][0], *betas[1:]) for group, betas in zip(groups, new, strict=True)]
    elif key == "lr" or schedule.fields(key):
        if any(now and not was for was, now in pairs):  # a schedule of zeros says nothing of where it stands
            schedule.replay(key)
        else:
            schedule.rescale(key, [now / was if was else 1 for was, now in pairs])
        return
    for group, value in zip(groups, new, strict=True):
        group[key] = value

"""Reads, rescales and replays the values that mmengine's schedulers keep in an optimizer's groups."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from mmopt_plugin.building.groups import scheduled_fields
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.optim_wrapper import wrappers_of

# Kept in each group, so that a checkpoint restores it exactly when it restores the group's lr.
APPLIED_RATIO = "auto_lr_ratio"
# What a scheduler's state holds besides its settings. The last three are ReduceOnPlateau's.
_PROGRESS = frozenset(
    ("last_step", "_global_step", "_last_value", "base_values", "best", "num_bad_epochs", "cooldown_counter")
)
State = dict[str, Any]


class Schedule:
    """One of a Runner's optimizer wrappers, with the schedulers that change its groups.

    A ``key`` is a setting of the groups, such as "lr".
    """

    def __init__(self, runner: Any, name: str) -> None:
        self.runner, self.name, self.wrapper = runner, name, wrappers_of(runner)[name]

    def schedulers(self, key: str | None = None) -> list[Any]:
        """Return all of the wrapper's schedulers, or only those that set ``key``."""
        schedulers = self.runner.param_schedulers or []
        schedulers = schedulers[self.name] if isinstance(schedulers, dict) else schedulers
        return [scheduler for scheduler in schedulers if key in (None, scheduler.param_name)]

    def fields(self, key: str) -> list[str]:
        """Return the groups' fields in which schedulers keep ``key``. The first is the unscheduled value.

        Some optimizers have fields of these names with a meaning of their own, such as optimi's ``max_lr``.
        """
        if any(hasattr(scheduler, "_schedule_phases") for scheduler in self.schedulers(key)):
            return [f"max_{key}", f"initial_{key}", f"min_{key}"]  # OneCycle, which overwrites them
        initial = f"initial_{key}"
        is_there = all(group.get(initial) is not None for group in self.wrapper.param_groups)
        return [initial] if is_there and initial not in self.wrapper.defaults else []

    def unscheduled(self, key: str, groups: list[dict[str, Any]] | None = None) -> list[Any]:
        """Return ``key`` as it was before the schedulers, for the wrapper's groups or for copies of them."""
        field = (*self.fields(key), key)[0]
        values = [group.get(field, group[key]) for group in groups or self.wrapper.param_groups]
        return list(map(float, values)) if key == "lr" else values  # an lr may be a tensor

    def rescale(self, key: str, factors: Sequence[float]) -> None:
        """Go on as if each group had always had its ``key`` times its factor."""
        groups, defaults, fields = self.wrapper.param_groups, self.wrapper.defaults, self.fields(key)
        # optimi divides its decay by max_lr, which is the optimizer's lr unless the config gives another.
        follows = key == "lr" and "max_lr" not in fields and defaults.get("max_lr", ()) == defaults.get("lr")
        if any(factor != 1 for factor in factors):
            floor = _owed_to_eta_min(self.schedulers(key), key, self.runner.train_dataloader)
            for group, factor in zip(groups, factors, strict=True):
                group[key] = (group[key] - floor) * factor + floor
                for field in group.keys() & fields:
                    group[field] = group[field] * factor
                if follows and group.get("max_lr"):
                    group["max_lr"] = group["max_lr"] * factors[-1]
        for scheduler in self.schedulers(key):
            scheduler.base_values = [group.get(f"initial_{key}", group[key]) for group in groups]
            scheduler._last_value = [group[key] for group in groups]

    def set_auto_lr_ratio(self, ratio: float, applied: Sequence[float]) -> None:
        """Scale each group's lr by ``ratio`` in place of the ratio that has been applied to it so far."""
        self.rescale("lr", [ratio / earlier for earlier in applied])
        for group in self.wrapper.param_groups:
            group[APPLIED_RATIO] = ratio


def _owed_to_eta_min(schedulers: list[Any], key: str, dataloader: Any) -> float:
    """Return the part of the current value that does not scale, because ``eta_min`` is absolute.

    Each scheduler maps a value to ``a * value + b``, so that part is what the steps so far make of 0.
    """
    if not any(getattr(scheduler, "eta_min", None) for scheduler in schedulers):
        return 0.0
    group = dict.fromkeys(scheduled_fields(key), 0.0)
    replicas = [copy.copy(s) for s in schedulers if not getattr(s, "need_val_args", False)]
    for replica in replicas:
        replica.optimizer = SimpleNamespace(param_groups=[group])
        replica.base_values, replica.last_step = [0.0], -1

    def steps_taken(index: int) -> Iterator[tuple[int, bool, int]]:
        replica = replicas[index]
        period = len(dataloader) if replica.by_epoch else 1
        for step in range(replica.begin, min(replica.end, replica._global_step + 1)):
            yield step * period, replica.by_epoch, index

    for _, _, index in heapq.merge(*map(steps_taken, range(len(replicas)))):
        replicas[index].last_step += 1
        group[key] = replicas[index]._get_value()[0]
    return group[key]


class ConfiguredSchedule(Schedule):
    """One wrapper's groups and schedulers as the config built them, before a checkpoint replaced both."""

    def __init__(self, runner: Any, name: str, saved: list[State], is_edited: bool) -> None:
        super().__init__(runner, name)
        self.configured = list(map(dict, self.wrapper.param_groups))
        self._fresh = [_copied(scheduler.state_dict()) for scheduler in self.schedulers()]
        self._saved = saved
        # A scheduler's end follows the length of the run and of its epochs, with no edit of its own.
        self.may_differ = is_edited or _spans(self._fresh) != _spans(saved)
        keys = dict.fromkeys(state["param_name"] for state in (*self._fresh, *saved) if self.may_differ)
        self.changed = [key for key in keys if _settings(self._fresh, key) != _settings(saved, key)]

    def states_to_load(self) -> list[State]:
        """Return the states that mmengine should load in place of the checkpoint's.

        mmengine pairs schedulers and states by position, whatever their kinds, and loads the settings.
        """
        saved = {state["param_name"]: iter(_of(self._saved, state["param_name"])) for state in self._fresh}
        return [
            _copied(state)
            if state["param_name"] in self.changed
            else {**next(saved[state["param_name"]]), **_settings_of(state)}
            for state in self._fresh
        ]

    def replay(self, key: str) -> None:
        """Give each group the ``key``, such as "lr", that a run of this config would have by now."""
        if any(map(_goes_by_scores, _of(self._saved, key))):
            raise ConfigError(
                f"The schedule of {key} differs from the checkpoint's, which went by validation scores and "
                "cannot be retraced. Set it back, or set load_from without resume."
            )
        groups = self.wrapper.param_groups
        for group, configured in zip(groups, self.configured, strict=True):
            for field in scheduled_fields(key):
                group.pop(field, None)
                if field in configured:
                    group[field] = configured[field]
            if key == "momentum" and "betas" in configured:  # which mmengine keeps in step
                group["betas"] = (configured["betas"][0], *group["betas"][1:])
        schedulers = self.schedulers(key)
        for scheduler, state in zip(schedulers, _of(self._fresh, key), strict=True):
            scheduler.load_state_dict(_copied(state))
        _step_to_now(self.runner, [each for each in schedulers if not getattr(each, "need_val_args", False)])
        if key == "lr":
            self.rescale(key, [group.get(APPLIED_RATIO, 1) for group in groups])


def _step_to_now(runner: Any, schedulers: list[Any]) -> None:
    """Step fresh schedulers as often, and in the order, that the run so far would have."""
    iterations, length = runner.iter, 0
    if hasattr(runner.train_loop, "run_epoch"):
        length = len(runner.train_dataloader)
        if not 0 <= iterations - runner.epoch * length <= length:  # the epochs were of another length
            iterations = runner.epoch * length
    for scheduler in schedulers:  # or it warns that the optimizer has not stepped
        scheduler.optimizer._global_step = max(scheduler.optimizer._global_step, 0)
    by_iteration, by_epoch = ([s for s in schedulers if bool(s.by_epoch) is kind] for kind in (False, True))
    for done in range(1, iterations + 1):
        ends_epoch = length and done % length == 0 and done // length <= runner.epoch
        for scheduler in by_iteration + by_epoch if ends_epoch else by_iteration:
            scheduler.step()


def _copied(state: State) -> State:
    """Copy a scheduler's state, but for any of its own methods, which must stay bound to it."""
    return {key: value if callable(value) else copy.deepcopy(value) for key, value in state.items()}


def _of(states: list[State], key: str) -> list[State]:
    return [state for state in states if state["param_name"] == key]


def _goes_by_scores(state: State) -> bool:
    return "num_bad_epochs" in state


def _spans(states: list[State]) -> list[tuple[Any, Any]]:
    return [(state.get("begin"), state.get("end")) for state in states]


def _settings_of(state: State) -> State:
    return {key: value for key, value in state.items() if key not in _PROGRESS}


def _settings(states: list[State], key: str) -> list[Any]:
    """Return the settings of the schedulers of ``key``, in a form that can be compared.

    Those of a scheduler that goes by scores are left out, since its new settings act from here on.
    """
    return [
        _goes_by_scores(state)
        or {name: repr(getattr(value, "__name__", value)) for name, value in _settings_of(state).items()}
        for state in _of(states, key)
    ]

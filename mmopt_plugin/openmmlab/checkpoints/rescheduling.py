"""Brings the config's schedulers to where a resumed run stands, if they are not the checkpoint's."""

from __future__ import annotations

import copy
from typing import Any

from mmopt_plugin.building.groups import scheduled_fields
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.rescaling import APPLIED_RATIO, Schedule

# What a scheduler's state holds besides its settings. The last three are ReduceOnPlateau's.
_PROGRESS = frozenset(
    ("last_step", "_global_step", "_last_value", "base_values", "best", "num_bad_epochs", "cooldown_counter")
)
State = dict[str, Any]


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

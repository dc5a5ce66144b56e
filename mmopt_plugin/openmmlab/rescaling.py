"""Reads and rescales the values that mmengine's schedulers keep in an optimizer's groups."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from mmopt_plugin.building.groups import scheduled_fields
from mmopt_plugin.openmmlab.optim_wrapper import wrappers_of

# Kept in each group, so that a checkpoint restores it exactly when it restores the group's lr.
APPLIED_RATIO = "auto_lr_ratio"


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

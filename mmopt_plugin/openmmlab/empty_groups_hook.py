"""Schedules the empty groups that wait for frozen weights, where a resumed checkpoint had none."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook

from mmopt_plugin.building.named_state import PADDED
from mmopt_plugin.openmmlab.optim_wrapper import wrappers_of
from mmopt_plugin.openmmlab.schedules import Schedule


class EmptyGroupsHook(Hook):
    """Private. Our constructors add it to a Runner if its groups may differ from a checkpoint's.

    mmengine's schedulers load one value for each group of the checkpoint, and pass over any further groups.
    """

    priority = "HIGHEST"  # before any hook reads the lr

    def before_train(self, runner: Any) -> None:
        for name, wrapper in wrappers_of(runner).items():
            if saved_count := PADDED.pop(wrapper.optimizer, None):
                schedule = Schedule(runner, name)
                for key in {scheduler.param_name for scheduler in schedule.schedulers()}:
                    _catch_up(schedule, key, saved_count)


def _catch_up(schedule: Schedule, key: str, saved_count: int) -> None:
    """Give each new group the ``key`` that it would have had by now, judging by a saved group's."""
    groups, starts = schedule.wrapper.param_groups, schedule.unscheduled(key)
    is_new = [not group["params"] for group in schedule.wrapper.optimizer.param_groups]
    if len(groups) > len(is_new):  # the record of base settings, which mmengine keeps beside several groups
        is_new.append(saved_count == 1)
    saved = max((index for index, new in enumerate(is_new) if not new), key=starts.__getitem__)
    for scheduler in schedule.schedulers(key):
        if floors := getattr(scheduler, "min_values", None):  # ReduceOnPlateau's
            floors += floors[-1:] * (len(groups) - len(floors))

    before = [dict(group) for group in groups]
    for group, new in zip(groups, is_new, strict=True):
        if new:
            group[key] = groups[saved][key]
    factors = [
        start / starts[saved] if new and starts[saved] else 1
        for start, new in zip(starts, is_new, strict=True)
    ]
    schedule.rescale(key, factors)
    # Only the new groups' current values were behind. The second call gives the schedulers all the groups.
    for group, earlier, new in zip(groups, before, is_new, strict=True):
        group.update(earlier, **{key: (group if new else earlier)[key]})
        if new and key == "momentum" and "betas" in group:  # mmengine keeps a copy of the first as `momentum`
            group["betas"] = (group[key], *group["betas"][1:])
    schedule.rescale(key, [1] * len(groups))

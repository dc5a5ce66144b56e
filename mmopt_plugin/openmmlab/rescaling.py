"""Multiplies the rest of a schedule that mmengine's schedulers have begun."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from mmopt_plugin.openmmlab.optim_wrapper import schedule_fields, schedulers_of, wrappers_of

# Kept in each group, so that a checkpoint restores it exactly when it restores the group's lr.
APPLIED_RATIO = "auto_lr_ratio"


def rescale_schedule(runner: Any, wrapper_name: str, key: str, factors: Sequence[float]) -> None:
    """As if each group of that wrapper had always had its ``key``, such as "lr", times its factor."""
    wrapper, schedulers = wrappers_of(runner)[wrapper_name], schedulers_of(runner, wrapper_name, key)
    groups, fields = wrapper.param_groups, schedule_fields(runner, wrapper_name, key)
    # optimi divides its decay by max_lr, which is the optimizer's lr unless the config gives another.
    follows = (
        key == "lr"
        and "max_lr" not in fields
        and wrapper.defaults.get("max_lr", ()) == wrapper.defaults.get("lr")
    )
    if any(factor != 1 for factor in factors):
        floor = _owed_to_eta_min(schedulers, key, runner.train_dataloader)
        for group, factor in zip(groups, factors, strict=True):
            group[key] = (group[key] - floor) * factor + floor
            for field in group.keys() & fields:
                group[field] = group[field] * factor
            if follows and group.get("max_lr"):
                group["max_lr"] = group["max_lr"] * factors[-1]
    for scheduler in schedulers:
        scheduler.base_values = [group.get(f"initial_{key}", group[key]) for group in groups]
        scheduler._last_value = [group[key] for group in groups]


def _owed_to_eta_min(schedulers: list[Any], key: str, dataloader: Any) -> float:
    """The part of the current value that does not scale, because ``eta_min`` is absolute.

    Each scheduler maps a value to ``a * value + b``, so that part is what the steps so far make of 0.
    """
    if not any(getattr(scheduler, "eta_min", None) for scheduler in schedulers):
        return 0.0
    group = dict.fromkeys((key, f"initial_{key}", f"max_{key}", f"min_{key}"), 0.0)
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

"""Multiplies the rest of a schedule that mmengine's schedulers have begun."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from mmopt_plugin.openmmlab.optim_wrapper import wrappers_of

# Kept in each group, so that a checkpoint restores it exactly when it restores the group's lr.
APPLIED_RATIO = "auto_lr_ratio"


def rescale_schedule(runner: Any, wrapper_name: str, key: str, factors: Sequence[float]) -> None:
    """As if each group of that wrapper had always had its ``key``, such as "lr", times its factor."""
    groups, schedulers = wrappers_of(runner)[wrapper_name].param_groups, runner.param_schedulers or []
    schedulers = schedulers[wrapper_name] if isinstance(schedulers, dict) else schedulers
    schedulers = [scheduler for scheduler in schedulers if scheduler.param_name == key]
    if any(factor != 1 for factor in factors):
        floor = _owed_to_eta_min(schedulers, key, runner.train_dataloader)
        for group, factor in zip(groups, factors, strict=True):
            group[key] = (group[key] - floor) * factor + floor
            for field in group.keys() & _fields_of(key):
                group[field] = group[field] * factor
    for scheduler in schedulers:
        scheduler.base_values = [group.get(f"initial_{key}", group[key]) for group in groups]
        scheduler._last_value = [group[key] for group in groups]


def _fields_of(key: str) -> set[str]:
    return {f"initial_{key}", f"max_{key}", f"min_{key}"}  # the last two are OneCycle's


def _owed_to_eta_min(schedulers: list[Any], key: str, dataloader: Any) -> float:
    """The part of the current value that does not scale, because ``eta_min`` is absolute.

    Each scheduler maps a value to ``a * value + b``, so that part is what the steps so far make of 0.
    """
    if not any(getattr(scheduler, "eta_min", None) for scheduler in schedulers):
        return 0.0
    group = dict.fromkeys((key, *_fields_of(key)), 0.0)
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

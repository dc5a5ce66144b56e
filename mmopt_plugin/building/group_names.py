"""Gives each group the ``name`` of its one parameter, as Sana does, without adding it to any checkpoint.

A saved group has an empty dict in the name's place, for the reason that ``FusedOptimizer.state_dict`` gives.
The name is put back after loading.
"""

from __future__ import annotations

import functools
from typing import Any

from torch.optim import Optimizer

from mmopt_plugin.building.hosts import is_ours
from mmopt_plugin.building.optimizer_names import ZERO


def add_names(optimizer: Optimizer, name_of: dict[int, str]) -> None:
    """Name each group that has one parameter and no name. ``name_of`` goes by the parameter's ``id``."""
    names = {
        index: name_of[id(group["params"][0])]
        for index, group in enumerate(optimizer.param_groups)
        if "name" not in group and len(group["params"]) == 1 and id(group["params"][0]) in name_of
    }
    _restore(names, optimizer)
    cls = type(optimizer)
    is_stock = (cls.state_dict, cls.load_state_dict) == (Optimizer.state_dict, Optimizer.load_state_dict)
    if is_stock or (is_ours(cls) and cls.__name__ != ZERO):
        optimizer.register_state_dict_post_hook(functools.partial(_leave_out, names), prepend=True)
        optimizer.register_load_state_dict_post_hook(functools.partial(_restore, names), prepend=True)
    else:  # methods of its own, such as bitsandbytes', need not run hooks
        vars(optimizer).update(
            state_dict=functools.partial(_save, names, optimizer),
            load_state_dict=functools.partial(_load, names, optimizer),
        )


def _leave_out(names: dict[int, str], optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if "param_groups" in saved:
        saved["param_groups"] = [
            {**group, "name": {}} if index in names else group
            for index, group in enumerate(saved["param_groups"])
        ]


def _restore(names: dict[int, str], optimizer: Optimizer) -> None:
    for index, group in enumerate(optimizer.param_groups):
        if index in names:
            group["name"] = names[index]


def _save(names: dict[int, str], optimizer: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    saved = type(optimizer).state_dict(optimizer, *args, **kwargs)
    _leave_out(names, optimizer, saved)
    return saved


def _load(names: dict[int, str], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = type(optimizer).load_state_dict(optimizer, *args, **kwargs)
    _restore(names, optimizer)
    return result

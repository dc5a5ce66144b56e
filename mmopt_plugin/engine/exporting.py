"""Writes a state dict in the layout of the original optimizer, unquantised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from mmopt_plugin.engine.algorithm import Algorithm, Group, State
from mmopt_plugin.state.sharding import is_dtensor
from mmopt_plugin.state.storage import conformed

_ONLY_OURS = ("format_version", "backend", "optim_bits")


def exported(algorithm: Algorithm, groups: Sequence[Group], saved: Mapping[str, Any]) -> dict[str, Any]:
    """``saved`` is the ``state_dict()`` of the optimizer that has ``groups``."""
    states, new_groups = dict(saved["state"]), []
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        unsaved = [key for key, value in saved_group.items() if isinstance(value, dict) and not value]
        settings = {key: value for key, value in saved_group.items() if key not in (*_ONLY_OURS, *unsaved)}
        new_groups.append({**algorithm.export_group(settings), "algorithm": algorithm.name})
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            if state := saved["state"].get(key):
                states[key] = _exported_state(algorithm, state, param, group)
    return {**saved, "state": states, "param_groups": new_groups}


def _exported_state(algorithm: Algorithm, state: State, param: Tensor, group: Group) -> dict[str, Any]:
    result = {key: value for key, value in state.items() if key not in algorithm.own_keys}
    if "step" in state:
        specs = algorithm.rule(tuple(param.shape), group, state).state
        plain = {name: replace(spec, code=None) for name, spec in specs.items() if name in state}
        result.update(
            algorithm.export_state(param, conformed(state, plain, param, algorithm.packing, copy=True))
        )
    # One weight's at a time, because a card that needed 8-bit state has no room for all of it in 32.
    return {key: v.cpu() if isinstance(v, Tensor) and not is_dtensor(v) else v for key, v in result.items()}

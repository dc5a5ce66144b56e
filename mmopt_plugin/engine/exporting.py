"""The way back to the original optimizers: a state dict in their layout, and a guard against any other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from mmopt_plugin.engine.algorithm import Algorithm, Group, State
from mmopt_plugin.state.sharding import is_dtensor
from mmopt_plugin.state.storage import conformed, scale_state

_ONLY_OURS = ("format_version", "backend", "optim_bits")
# An original raises on finding this text in a setting that it computes with. The lr would not do, since a
# scheduler overwrites it; nor would a new key, which breaks distributed checkpoints.
_GUARD = "Only mmopt_plugin can read this state. For another optimizer, save export_state_dict()."


def guard(algorithm: Algorithm, groups: Sequence[Group], saved_groups: Sequence[dict[str, Any]]) -> None:
    """Change the saved groups so that an original raises, unless it would read their state rightly."""
    if not all(
        algorithm.is_portable(group)
        and not (algorithm.is_quantised(group) or any(map(group.get, algorithm.modes)))
        for group in groups
    ):
        for saved in saved_groups:
            for key in saved.keys() & algorithm.guarded:
                value = unguarded(saved[key])
                saved[key] = (*value, _GUARD) if isinstance(value, (tuple, list)) else (value, _GUARD)


def unguarded(value: Any) -> Any:
    """Return a saved setting's own value."""
    if isinstance(value, (tuple, list)) and value and isinstance(value[-1], str) and value[-1] == _GUARD:
        return value[0] if len(value) == 2 else tuple(value[:-1])
    return value


def exported(algorithm: Algorithm, groups: Sequence[Group], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the ``state_dict()`` of the optimizer that has ``groups`` to the original's layout."""
    states, new_groups = dict(saved["state"]), []
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        unsaved = [key for key, value in saved_group.items() if isinstance(value, dict) and not value]
        settings = {k: unguarded(v) for k, v in saved_group.items() if k not in (*_ONLY_OURS, *unsaved)}
        # This mode stays in the label, so that loading the export back can undo the correction.
        label = algorithm.label({"bias_correction": group.get("bias_correction")})
        new_groups.append({**algorithm.export_group(settings), "algorithm": label})
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            if state := saved["state"].get(key):
                states[key] = _exported_state(algorithm, state, param, group)
    return {**saved, "state": states, "param_groups": new_groups}


def _exported_state(algorithm: Algorithm, state: State, param: Tensor, group: Group) -> dict[str, Any]:
    result = {key: value for key, value in state.items() if key not in algorithm.own_keys}
    if "step" in state:
        specs = algorithm.rule(tuple(param.shape), group, state).state
        plain = {name: replace(spec, code=None) for name, spec in specs.items() if name in state}
        own = conformed(state, plain, param, algorithm.packing, copy=True)
        if group.get("bias_correction"):  # the original will not apply it
            scale_state(own, algorithm.bias_corrections(group, own["step"]), power=-1)
        result.update(algorithm.export_state(param, own))
    # One weight's at a time, because a card that needed 8-bit state has no room for all of it in 32.
    return {key: v.cpu() if isinstance(v, Tensor) and not is_dtensor(v) else v for key, v in result.items()}

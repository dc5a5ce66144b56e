"""Converts checkpoints to the layouts of the original optimizers, and guards those against any other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from mmopt_plugin.engine.algorithm import STEP_SCALE, Algorithm, Group, State
from mmopt_plugin.state.sharding import is_dtensor
from mmopt_plugin.state.storage import convert_state

_ONLY_OURS = ("format_version", "backend", "optim_bits")
# An original raises on finding this text in a setting that it computes with. The lr would not do, since a
# scheduler overwrites it; nor would a new key, which breaks distributed checkpoints.
_GUARD = "Only mmopt_plugin can read this state. For another optimizer, save export_state_dict()."


@dataclass(frozen=True)
class Conversion:
    """What is particular to an algorithm's originals. ``state/foreign.py`` knows torch's and bitsandbytes'.

    Attributes:
        is_original: tells whether an original saved this group, given all keys of the state.
        import_state: converts the original's state to ours, unquantised; and ``import_group`` a group.
        export_state: converts a weight's unquantised state to the original's; and ``export_group`` a group.
        adapt: changes loaded state in place, given its group now and its group as it was saved.
        is_portable: tells whether the originals read a group's 32-bit state rightly, while no mode is on.
        guarded: the settings that the originals compute with before they move a weight.
    """

    is_original: Callable[[Group, set[str]], bool] = lambda group, state_keys: False
    import_state: Callable[[dict[str, Any]], dict[str, Any]] = dict
    import_group: Callable[[dict[str, Any]], dict[str, Any]] = dict
    export_state: Callable[[Tensor, dict[str, Any], Group], dict[str, Any]] = lambda param, state, group: (
        state
    )
    export_group: Callable[[dict[str, Any], Group], dict[str, Any]] = lambda saved, group: saved
    adapt: Callable[[State, Group, Group], None] = lambda state, group, saved: None
    is_portable: Callable[[Group], bool] = lambda group: False
    guarded: tuple[str, ...] = ("weight_decay", "betas", "momentum")


def guard(
    algorithm: Algorithm, conversion: Conversion, groups: Sequence[Group], saved_groups: Sequence[Any]
) -> None:
    """Change the saved groups so that an original raises, unless it would read their state rightly."""
    has_modes = algorithm.uses_modes(groups) or any(STEP_SCALE in group for group in groups)
    if has_modes or any(map(algorithm.is_quantised, groups)) or not all(map(conversion.is_portable, groups)):
        for saved in saved_groups:
            for key in saved.keys() & conversion.guarded:
                value = unguarded(saved[key])
                saved[key] = (*value, _GUARD) if isinstance(value, (tuple, list)) else (value, _GUARD)


def unguarded(value: Any) -> Any:
    """Return a saved setting's own value."""
    if isinstance(value, (tuple, list)) and value and isinstance(value[-1], str) and value[-1] == _GUARD:
        return value[0] if len(value) == 2 else tuple(value[:-1])
    return value


def exported(
    algorithm: Algorithm, conversion: Conversion, groups: Sequence[Group], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """Convert the ``state_dict()`` of the optimizer that has ``groups`` to the original's layout."""
    states, new_groups = dict(saved["state"]), []
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        unsaved = [key for key, value in saved_group.items() if isinstance(value, dict) and not value]
        settings = {k: unguarded(v) for k, v in saved_group.items() if k not in (*_ONLY_OURS, *unsaved)}
        new_groups.append(conversion.export_group({**settings, "algorithm": algorithm.name}, group))
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            if not (state := saved["state"].get(key)):
                continue
            result = {name: value for name, value in state.items() if name not in algorithm.own_keys}
            if "step" in state:
                specs = algorithm.rule(tuple(param.shape), group, state).state
                plain = {name: replace(spec, code=None) for name, spec in specs.items() if name in state}
                own = convert_state(state, plain, param, algorithm.packing, copy=True)
                result.update(conversion.export_state(param, own, group))
            # One weight's at a time, because a card that needed 8-bit state has no room for all of it in 32.
            states[key] = {name: _on_cpu(value) for name, value in result.items()}
    return {**saved, "state": states, "param_groups": new_groups}


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) and not is_dtensor(value) else value

"""Checks a saved state dict against an optimizer's groups and converts it, before anything is changed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmopt_plugin import log
from mmopt_plugin.engine.algorithm import (
    INFERRED_ROLES,
    STEP_SCALE,
    STORAGE_CHECKS,
    Algorithm,
    Group,
    State,
    describe_parameter,
    saved_step_scale,
)
from mmopt_plugin.engine.conversion import Conversion, unguarded
from mmopt_plugin.engine.matching import matched_by_name
from mmopt_plugin.state import foreign
from mmopt_plugin.state.codes import TOP_CODE
from mmopt_plugin.state.sharding import is_dtensor, local
from mmopt_plugin.state.spec import FORMAT_VERSION, StateSpec, scale_key
from mmopt_plugin.state.storage import convert_state
from mmopt_plugin.values.validation import checked, count, size

_FROM_CONSTRUCTOR = (*STORAGE_CHECKS, "algorithm", "format_version")
_OF_THESE_WEIGHTS = ("param_names", INFERRED_ROLES)  # lists with an item for each of the optimizer's weights


class AnotherAlgorithm(ValueError):
    """The checkpoint is whole, but another algorithm's."""


def read(
    algorithm: Algorithm,
    conversion: Conversion,
    groups: Sequence[Group],
    saved: Any,
    respell: Callable[..., Any],
) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
    """Return the groups to hand to torch, and each weight's state, sharing nothing with ``saved``."""
    saved_groups, saved_states, others = unpack(groups, saved)
    merged, states, index = [], {}, 0
    state_keys = foreign.keys_of(list(saved_states.values()))
    for group, old in zip(groups, saved_groups, strict=True):
        settings = respell(settings_of(algorithm, conversion, old, state_keys))
        merged.append(_merged_group(algorithm, group, settings))
        if INFERRED_ROLES not in old:  # that run had none, and goes on as it began
            merged[-1].pop(INFERRED_ROLES, None)
        for position, (param, key) in enumerate(zip(group["params"], old["params"], strict=True)):
            name = describe_parameter(group, position, index + position)
            if state := read_state(algorithm, conversion, saved_states[key], param, merged[-1], old, name):
                states[param] = state
        index += len(old["params"])
    if any(map(foreign.may_be_adam, saved_groups)):
        log.logger.warning(
            "This checkpoint's version of torch saves Adam and AdamW alike, and it is read as AdamW's. "
            "If Adam saved it, its weight_decay now shrinks the weights instead of adding to the gradient."
        )
    return merged, {**states, **copy.deepcopy(others)}


def unpack(groups: Sequence[Group], saved: Any) -> tuple[list[Group], dict[Any, Any], dict[Any, Any]]:
    """Return a state dict's groups in the optimizer's order, its weights' states, and its other state."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError("it is not an optimizer's state dict, which has 'state' and 'param_groups'")
    saved_groups = matched_by_name(list(map(without_guard, saved["param_groups"])), groups)
    if mismatch := layout_mismatch(saved_groups, groups):
        raise ValueError(mismatch)
    return saved_groups, *_split_state({**saved, "param_groups": saved_groups})


def without_guard(saved_group: Group) -> dict[str, Any]:
    return {key: unguarded(value) for key, value in saved_group.items()}


def read_state(
    algorithm: Algorithm,
    conversion: Conversion,
    state: State,
    param: Tensor,
    group: Group,
    old: Group,
    name: str,
) -> dict[str, Any]:
    """Return a copy of a weight's saved state, in the form that ``group`` asks for. ``old`` has saved it."""
    try:
        if state and "format_version" not in old:
            state = _cleaned(_imported(conversion, state), name)
            if state.keys() & algorithm.own_keys:
                state.setdefault("step", old.get("step", 0))
        loaded = _loaded_state(algorithm, state, param, group)
        if "step" in state:
            conversion.adapt(loaded, group, old)
    except KeyError as error:
        raise ValueError(f"{name}: its state lacks {error}") from error
    except ValueError as error:
        raise ValueError(f"{name}: {str(error).rstrip('.')}") from error
    return loaded


def _split_state(saved: Mapping[str, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Part the weights' states from what other code keeps in ``optimizer.state`` under its own keys."""
    rest, listed = dict(saved["state"]), [key for old in saved["param_groups"] for key in old["params"]]
    # dcp.load fills tensors in place, but puts plain values such as `step` under the key's text.
    of_params = {
        key: {**(rest.pop(key, None) or {}), **rest.pop(str(key), {})} for key in dict.fromkeys(listed)
    }
    if unclaimed := [str(key) for key in rest if isinstance(key, (int, *set(map(type, listed))))]:
        raise ValueError(f"it has state for {sorted(unclaimed)}, which no group lists")
    return of_params, rest


def layout_mismatch(saved_groups: Sequence[Group], groups: Sequence[Group]) -> str | None:
    """Say how a checkpoint's groups differ from the optimizer's, if they do, and the likely cure."""
    saved, sizes = ([len(group["params"]) for group in each] for each in (saved_groups, groups))
    if saved == sizes:
        return None
    if len(saved) != len(sizes):
        difference = f"it has {len(saved)} parameter groups, and the optimizer has {len(sizes)}"
    else:
        number = next(number for number, size in enumerate(sizes) if size != saved[number])
        difference = (
            f"its group {number} has {saved[number]} parameters, and the optimizer's has {sizes[number]}"
        )
    return (
        f"{difference}. Most likely the constructor, paramwise_cfg or the frozen parameters have changed "
        "since it was saved. Resume with the earlier settings, or load only the weights (in a Runner, "
        "load_from without resume) and start the optimizer afresh"
    )


def name_of(algorithm: Algorithm, conversion: Conversion, old: Group, state_keys: set[str]) -> str:
    """Name the algorithm that saved a group: this one, if an original of it did."""
    if "format_version" in old or isinstance(old.get("algorithm"), str):  # export_state_dict names it too
        return str(old.get("algorithm")).partition("+")[0]
    return algorithm.name if conversion.is_original(old, state_keys) else foreign.identify(old, state_keys)


def settings_of(
    algorithm: Algorithm, conversion: Conversion, old: Group, state_keys: set[str]
) -> dict[str, Any]:
    """Return those of a saved group's settings that replace the constructor's."""
    is_ours = "format_version" in old
    if is_ours and old["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"it has format version {old['format_version']!r}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade mmopt_plugin to load a newer format"
        )
    if (name := name_of(algorithm, conversion, old, state_keys)) != algorithm.name:
        raise AnotherAlgorithm(f"it is the state of another algorithm: {name}, not {algorithm.name}")
    old = old if is_ours else conversion.import_group(foreign.plain_group(old))
    unsaved = [key for key, value in old.items() if isinstance(value, dict) and not value]
    left_out = *_FROM_CONSTRUCTOR, *algorithm.modes, *unsaved
    return {key: old[key] for key in old if key not in left_out} | saved_step_scale(old)


def _merged_group(algorithm: Algorithm, group: Group, settings: Group) -> dict[str, Any]:
    merged = {**group, **settings, **{key: group[key] for key in _OF_THESE_WEIGHTS if key in group}}
    if STEP_SCALE not in settings:
        merged.pop(STEP_SCALE, None)
    if "param_roles" in group and len(merged["param_roles"]) != len(group["params"]):
        merged["param_roles"] = group["param_roles"]
    if isinstance(merged.get("betas"), (list, tuple)):
        merged["betas"] = tuple(map(foreign.plain_number, merged["betas"]))
    # A schedule may end a rounding error below zero, and that must not cost the run.
    merged.update(checked({**merged, "lr": abs(merged["lr"])}, algorithm.all_checks), lr=merged["lr"])
    return merged


def _imported(conversion: Conversion, state: State) -> dict[str, Any]:
    """Convert an original's state to our layout.

    Decoding multiplies and joins the saved tensors, and fails in torch's words if they don't agree.
    """
    try:
        return conversion.import_state(foreign.plain_state(state))
    except torch.cuda.OutOfMemoryError:
        raise
    except (AttributeError, IndexError, RuntimeError, TypeError) as error:
        raise ValueError(f"the parts of its state do not fit each other ({error})") from error


def _cleaned(state: dict[str, Any], name: str) -> dict[str, Any]:
    """Replace non-finite values in an original's state by 0.

    The originals let NaN into their state, where it would stop those weights for good.
    """
    for key, value in state.items():
        if isinstance(value, Tensor) and not local(value).isfinite().all():
            log.warn(f"The saved {key!r} of {name} has non-finite values. They restart at 0.")
            state[key] = value.nan_to_num(0.0, 0.0, 0.0)
    return state


def _loaded_state(algorithm: Algorithm, state: State, param: Tensor, group: Group) -> dict[str, Any]:
    others = {key: _copied(value, param) for key, value in state.items() if key not in algorithm.own_keys}
    if len(others) == len(state):  # a wrapper's keys, on a parameter that has not stepped
        return others
    specs = algorithm.rule(tuple(param.shape), algorithm.for_weight(param, group, state, None), state).state
    required = {"step", *(name for name, spec in specs.items() if not spec.optional)}
    if missing := required - state.keys():
        raise ValueError(f"its state lacks {sorted(missing)}")
    if unused := state.keys() - {"step", "block_size", *specs, *map(scale_key, specs), *others}:
        raise ValueError(f"its state has {sorted(unused)}, which a weight of this shape does not use")
    for key, check in (("step", count), ("block_size", size)):
        if key in state:
            check(key, foreign.plain_number(state[key]))
    present = {name: spec for name, spec in specs.items() if name in state}
    own = convert_state(state, present, param, algorithm.packing, copy=True)
    if name := _lost_its_scales(state, present):
        raise ValueError(
            f"its state {name!r} holds 8-bit codes without their scales, as when dcp.load fills 32-bit "
            "state. Load the distributed checkpoint with the number of bits that it was saved with, and pass "
            "that optimizer's state_dict() to this one"
        )
    return {**own, **others}


def _lost_its_scales(state: State, specs: Mapping[str, StateSpec]) -> str | None:
    """Name a tensor that was read as numbers, but holds only whole ones up to the largest 8-bit code."""
    for name in specs:
        values = local(state[name])
        is_plain_matrix = scale_key(name) not in state and values.dim() > 1 and values.numel() > 1
        if is_plain_matrix and not values.is_meta and max(values.max(), -values.min()) == TOP_CODE:
            return None if values.frac().any() else name
    return None


def _copied(value: Any, param: Tensor) -> Any:
    return value.detach().to(param.device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def hand_to_shards(
    algorithm: Algorithm, earlier: Sequence[Any], groups: Sequence[Group], states: dict[Any, Any]
) -> None:
    """Move the state of each ``earlier`` weight to the DTensor that now has its place, if one does."""
    places = [(param, group) for group in groups for param in group["params"]]
    for old, (param, group) in zip(earlier, places, strict=False):
        if is_dtensor(param) and not is_dtensor(old) and old in states and old.shape == param.shape:
            states[param] = _loaded_state(algorithm, states.pop(old), param, group)

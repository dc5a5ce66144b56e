"""Pairs a checkpoint's parameters with an optimizer's by their names, where both sides have names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from mmopt_plugin.engine.algorithm import Group

# Where torch.compile, activation checkpointing and FSDP keep the module that they wrap. DDP's "module" is
# left out, since a model may have a child of that name.
WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PER_PARAMETER = ("params", "param_names", "param_roles")


def matched_by_name(saved_groups: Sequence[Group], groups: Sequence[Group]) -> list[Group]:
    """Return the saved groups, each with its weights in the optimizer's order. Differing names raise."""
    if len(saved_groups) != len(groups):
        return list(saved_groups)
    numbers = {
        group["name"]: number for number, group in enumerate(groups) if isinstance(group.get("name"), str)
    }
    for number, (old, group) in enumerate(zip(saved_groups, groups, strict=True)):
        if isinstance(name := old.get("name"), str) and name != group.get("name") and name in numbers:
            raise ValueError(
                f"its group {number} is {name!r}, which is the optimizer's group {numbers[name]}. "
                "Put the groups, or the model's layers, in their earlier order"
            )
    return [_matched(*pair, number) for number, pair in enumerate(zip(saved_groups, groups, strict=True))]


def _matched(old: Group, group: Group, number: int) -> Group:
    # torch.distributed.checkpoint has names as keys. It orders those itself, but not the param_names.
    has_named_keys = all(isinstance(key, str) for key in old["params"])
    saved = _labels(old["params"] if has_named_keys else old.get("param_names", ()))
    wanted = _labels(group.get("param_names", ()))
    if not wanted or (len(saved), len(wanted)) != (len(old["params"]), len(group["params"])):
        return old
    if saved.keys() == wanted.keys():
        lists = [key for key in _PER_PARAMETER if len(old.get(key, ())) == len(saved)]
        return {**old, **{key: [old[key][saved[label]] for label in wanted] for key in lists}}
    if has_named_keys:
        return old
    difference = describe_difference(list(saved), list(wanted), label=itemgetter(0))
    raise ValueError(
        f"in group {number}, {difference}. If these weights were merely renamed, delete 'param_names' "
        "from the checkpoint's groups, and the state is loaded by position"
    )


def describe_difference(saved: list[Any], wanted: list[Any], label: Callable[[Any], str] = str) -> str:
    """Say which weights only the checkpoint has, and which only the optimizer. Empty if there are none."""
    return ", and ".join(
        f"only {whose} has {label(names[0])!r}" + f" and {len(names) - 1} more" * (len(names) > 1)
        for whose, one, other in (
            ("the checkpoint", saved, set(wanted)),
            ("the optimizer", wanted, set(saved)),
        )
        if (names := [name for name in one if name not in other])
    )


def bare_name(name: str) -> str:
    """Return a weight's name without the parts that wrappers put into it."""
    return ".".join(part for part in str(name).split(".") if part not in ("module", *WRAPPED_MODULE_NAMES))


def _labels(names: Iterable[str]) -> dict[tuple[str, int], int]:
    """Return each name's position. Two models in one optimizer may repeat a name, so repeats are counted."""
    seen: Counter[str] = Counter()
    positions = {}
    for position, name in enumerate(names):
        bare = bare_name(name)
        positions[bare, seen[bare]] = position
        seen[bare] += 1
    return positions

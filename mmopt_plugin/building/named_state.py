"""Makes any optimizer from our constructors save its weights' names, and load its state by them.

A new entry would stop older distributed checkpoints from loading, and an empty dict makes no entry. So the
names are saved as the keys of empty dicts, and Sana's ``group["name"]`` as an empty dict.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from mmopt_plugin.building.freezing import FrozenWeights
from mmopt_plugin.building.groups import scheduled_fields
from mmopt_plugin.building.hosts import ZERO, is_ours
from mmopt_plugin.engine.algorithm import Group, saved_step_scale
from mmopt_plugin.engine.loading import layout_mismatch, without_guard
from mmopt_plugin.engine.matching import describe_difference
from mmopt_plugin.errors import ConfigError

NAMES = "parameter_names"
_ROUTING = "use_muon", "split"  # a group's, which may not hold for the weights that join it
_loading_by_name: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# The optimizers whose checkpoint had other groups, each with the number of those.
PADDED: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


def loads_by_name(optimizer: Optimizer) -> bool:
    """Tell whether the optimizer fits a checkpoint's groups to its own, and itself reports a mismatch."""
    return optimizer in _loading_by_name


class NamedState:
    """Hooks into an optimizer's ``state_dict`` and ``load_state_dict``.

    Args:
        names: of all the model's weights.
        frozen: those that are left out for now. A checkpoint may hold some that were unfrozen in its run.
        names_groups: give each group that has no ``name`` that of its one weight, as Sana does.
        in_runner: a hook will fit the schedulers to groups that differ from the checkpoint's.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        names: dict[Tensor, str],
        frozen: FrozenWeights | None,
        names_groups: bool,
        in_runner: bool,
    ) -> None:
        self._in_runner = in_runner
        # Weakly, or a weight that FSDP2 has replaced by its shard would stay on the card, whole.
        self._names, self._frozen = WeakIdKeyDictionary(names), frozen
        self._group_names = {
            index: names[group["params"][0]]
            for index, group in enumerate(optimizer.param_groups if names_groups else ())
            if "name" not in group and len(group["params"]) == 1 and group["params"][0] in names
        }
        self._name_groups(optimizer)
        _loading_by_name.add(optimizer)
        cls = type(optimizer)
        is_stock = (cls.state_dict, cls.load_state_dict) == (Optimizer.state_dict, Optimizer.load_state_dict)
        if is_stock or (is_ours(cls) and cls.__name__ != ZERO):
            optimizer.register_state_dict_post_hook(self._add_names, prepend=True)
            optimizer.register_load_state_dict_pre_hook(self._fitted)
            optimizer.register_load_state_dict_post_hook(self._name_groups, prepend=True)
        else:  # methods of its own, such as bitsandbytes', need not run hooks
            vars(optimizer).update(
                state_dict=functools.partial(self._save, optimizer),
                load_state_dict=functools.partial(self._load, optimizer),
            )

    def _save(self, optimizer: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        saved = type(optimizer).state_dict(optimizer, *args, **kwargs)
        self._add_names(optimizer, saved)
        return saved

    def _load(self, optimizer: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = type(optimizer).load_state_dict(
            optimizer, self._fitted(optimizer, state_dict), *args, **kwargs
        )
        self._name_groups(optimizer)
        return result

    def _name_groups(self, optimizer: Optimizer) -> None:
        for index, group in enumerate(optimizer.param_groups):
            if index in self._group_names:
                group["name"] = self._group_names[index]

    def _add_names(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        if "param_groups" in saved:
            if self._has_its_weights(optimizer):
                saved[NAMES] = {name: {} for names in self._names_in(optimizer) for name in names}
            saved["param_groups"] = [
                {**group, "name": {}} if index in self._group_names else group
                for index, group in enumerate(saved["param_groups"])
            ]

    def _has_its_weights(self, optimizer: Optimizer) -> bool:
        """Tell whether the names apply. accelerate's FSDP2 and DeepSpeed put other tensors in the groups."""
        return any(weight in self._names for group in optimizer.param_groups for weight in group["params"])

    def _names_in(self, optimizer: Optimizer) -> list[list[str]]:
        """List the names of each group's weights. Those from outside the model are numbered."""
        numbers = itertools.count()
        return [
            [self._names.get(weight) or f"added weight {next(numbers)}" for weight in group["params"]]
            for group in optimizer.param_groups
        ]

    def _may_regroup(self, optimizer: Optimizer, old: Sequence[Group]) -> bool:
        """Tell whether the groups may differ, as Muon's do from another algorithm's in a take-over.

        torch's and mmcv's schedulers know groups only by their place, and could not follow.
        """
        is_take_over = getattr(optimizer, "_takes_over", False) or any(map(saved_step_scale, old))
        return is_take_over and (self._in_runner or "initial_lr" not in optimizer.param_groups[0])

    def _fitted(self, optimizer: Optimizer, saved: Any) -> Any:
        """Return the checkpoint with its groups, and the weights in them, in the optimizer's order."""
        if not isinstance(saved, Mapping) or "param_groups" not in saved:
            return saved
        saved = dict(saved)
        names, old = list(saved.pop(NAMES, ())), [group for group in saved["param_groups"] if group["params"]]
        keys = [key for group in old for key in group["params"]]
        # A distributed checkpoint has names as its keys, and torch has put it in order already.
        is_named = len(names) == len(keys) and not any(isinstance(key, str) for key in keys)
        is_named = is_named and self._has_its_weights(optimizer)
        try:
            if is_named and self._frozen:
                self._frozen.add(names)
            groups = [group for group in optimizer.param_groups if group["params"]]
            if is_named and self._may_regroup(optimizer, old):
                by_name = dict(zip(names, keys, strict=True))
                if regrouped := _regrouped(old, by_name, self._names_in(optimizer)):
                    old, PADDED[optimizer] = regrouped, len(saved["param_groups"])
            if is_named:
                old = _reordered(old, dict(zip(names, keys, strict=True)), self._names_in(optimizer))
            if mismatch := layout_mismatch(old, groups):
                raise ValueError(mismatch)
        except ValueError as error:
            raise ConfigError(f"{type(optimizer).__name__} cannot load this checkpoint: {error}.") from error
        empty = [group for group in saved["param_groups"] if not group["params"]]
        waiting = [group for group in optimizer.param_groups if not group["params"]]
        if len(empty) != len(waiting):
            empty = [_on_schedule(group, groups, old) for group in waiting]
            PADDED[optimizer] = len(saved["param_groups"])
        sources = {True: iter(old), False: iter(empty)}
        return {**saved, "param_groups": [next(sources[bool(g["params"])]) for g in optimizer.param_groups]}


def _regrouped(old: list[Group], keys: dict[str, Any], names: list[list[str]]) -> list[Group] | None:
    """Regroup a checkpoint as ``names``, if that differs and each weight keeps its lr and decay."""
    group_of = {key: group for group in old for key in group["params"]}
    wanted = [[keys.get(name) for name in members] for members in names if members]
    if None in itertools.chain(*wanted) or {*map(frozenset, wanted)} == {frozenset(g["params"]) for g in old}:
        return None
    groups: list[Group] = []
    for params in wanted:
        sources = [without_guard(group_of[key]) for key in params]
        if len({(float(source["lr"]), source.get("weight_decay")) for source in sources}) > 1:
            return None
        groups.append(
            {key: value for key, value in sources[0].items() if key not in _ROUTING} | {"params": params}
        )
    return groups


def _reordered(old: list[Group], keys: dict[str, Any], names: list[list[str]]) -> list[Group]:
    """Put saved groups in the order of ``names``. ``keys`` has each saved weight's key, by its name."""
    wanted = [name for members in names for name in members]
    if difference := describe_difference(list(keys), wanted):
        raise ValueError(
            f"{difference}. Resume with the same weights frozen as before. If they were merely renamed, "
            f"delete {NAMES!r} from the checkpoint, and the state is loaded by position"
        )
    by_members = {frozenset(group["params"]): group for group in old}
    if len(old) != sum(map(bool, names)):
        return old
    groups: list[Group] = []
    for place, members in enumerate(filter(None, names)):
        params = [keys[name] for name in members]
        if (source := by_members.get(frozenset(params))) is None:
            raise ValueError(
                f"it groups {members[0]!r} with other weights than the optimizer does. Resume with the "
                "earlier paramwise_cfg, or load only the weights (in a Runner, load_from without resume)"
            )
        if source.get("initial_lr") != old[place].get("initial_lr"):
            raise ValueError(
                f"the group of {members[0]!r} has changed places with one of another lr, and a saved "
                "scheduler knows groups only by their place. Put the model's layers in their earlier order"
            )
        groups.append({**source, "params": params})
    return groups


def _on_schedule(group: Group, groups: Sequence[Group], old: Sequence[Group]) -> Group:
    """Make up the saved form of an empty group, with its lr as far into the schedule as the others' are."""
    other, saved = max(zip(groups, old, strict=True), key=lambda pair: pair[0].get("initial_lr") or 0)
    if not other.get("initial_lr"):
        return group
    ratio = group["initial_lr"] / other["initial_lr"]
    lrs = {key: saved[key] * ratio for key in scheduled_fields("lr") if saved.get(key) is not None}
    return {**group, **lrs}

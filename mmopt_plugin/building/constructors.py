"""The two optimizer constructors, each for both mmengine and mmcv 1.x, and the steps of their build."""

from __future__ import annotations

import sys
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from mmopt_plugin.building import ddp, freezing
from mmopt_plugin.building.groups import ParamSettings, describe, log_groups, merged_groups, one_group_each
from mmopt_plugin.building.named_state import NamedState
from mmopt_plugin.building.optim_wrappers import (
    WHOLE_MODEL,
    entries_of,
    is_entry,
    module_at,
    naming_entry,
    wrap_optimizer,
)
from mmopt_plugin.building.optimizer_spec import OptimizerSpec, warn_of_unread
from mmopt_plugin.building.paramwise_options import read_options
from mmopt_plugin.building.paramwise_rules import Rules
from mmopt_plugin.building.scaling import finds_own_lr
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.log import logger
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.values.readers import as_dict


class Constructor:
    """The base of both constructors. mmcv passes ``optimizer_cfg``, and mmengine ``optim_wrapper_cfg``."""

    merges_groups: ClassVar[bool]
    longest_key_wins: ClassVar[bool]

    def __init__(
        self, optimizer_cfg: Any = None, paramwise_cfg: Any = None, *, optim_wrapper_cfg: Any = None
    ) -> None:
        first = as_dict("optimizer", optimizer_cfg)
        if is_entry(first) or any(map(is_entry, first.values())):  # mmengine's first argument, by position
            optim_wrapper_cfg = optimizer_cfg
        # Both dicts are keyed by the path of the module that is optimized.
        self.recipes: dict[str, Recipe] = {}
        self._wrapper_cfgs = {} if optim_wrapper_cfg is None else entries_of(optim_wrapper_cfg, paramwise_cfg)
        if optim_wrapper_cfg is None:
            spec = OptimizerSpec.from_config(optimizer_cfg, "mmcv")
            self.recipes[WHOLE_MODEL] = Recipe(type(self), spec, paramwise_cfg)
        for path, settings in self._wrapper_cfgs.items():
            with naming_entry(path):
                if path != WHOLE_MODEL and "constructor" in settings:
                    raise ConfigError("'constructor' belongs one level up, and serves every optimizer.")
                spec = OptimizerSpec.from_config(settings.pop("optimizer"), "mmengine")
                self.recipes[path] = Recipe(type(self), spec, settings.pop("paramwise_cfg", None))

    def __call__(self, model: nn.Module) -> Any:
        """Build the optimizer; for mmengine, its ``OptimWrapper``, or an ``OptimWrapperDict`` of several."""
        if not self._wrapper_cfgs:
            return self.recipes[WHOLE_MODEL].build(model)
        wrappers = {}
        for path, recipe in self.recipes.items():
            module = module_at(model, path)
            if path != WHOLE_MODEL:
                logger.info("The optimizer of %s:", path)
            with naming_entry(path):
                wrappers[path] = wrap_optimizer(recipe.build(module, within=model), self._wrapper_cfgs[path])
        if WHOLE_MODEL in wrappers:
            return wrappers[WHOLE_MODEL]
        return sys.modules["mmengine.optim"].OptimWrapperDict(**wrappers)


class MyOptimizerConstructor(Constructor):
    """Applies ``paramwise_cfg`` with PixArt's and Sana's layout, so that their checkpoints load.

    There is one group per parameter, in the model's order, frozen ones too, and ``group["name"]`` is that
    parameter's name. Where several keys set one field, the last in the config wins.

    Args:
        optimizer_cfg: ``type`` and the optimizer's arguments, as mmcv 1.x passes them. Calling the
            constructor with a model then returns the optimizer.
        paramwise_cfg: multipliers such as ``norm_decay_mult``, and ``custom_keys``.
        optim_wrapper_cfg: in place of ``optimizer_cfg``, mmengine's ``optim_wrapper`` with its
            ``optimizer``. The call then returns an ``OptimWrapper``. With one such entry for each child of
            the model, it returns an ``OptimWrapperDict``.

    Example:
        >>> constructor = MyOptimizerConstructor(dict(type="Lion", lr=1e-4), dict(bias_lr_mult=2))
        >>> [(group["name"], group["lr"]) for group in constructor(nn.Linear(4, 4)).param_groups]
        [('weight', 0.0001), ('bias', 0.0002)]
    """

    merges_groups = False
    longest_key_wins = False


class ParamwiseConstructor(Constructor):
    """Applies ``paramwise_cfg`` with as few groups as possible. Use it for new work.

    Parameters with equal settings share a group. A frozen one joins its group when it is unfrozen.
    Where several keys set one field, the longest wins. ``rules="mmengine"`` gives mmengine's settings.

    Args:
        optimizer_cfg: ``type`` and the optimizer's arguments, as mmcv 1.x passes them. Calling the
            constructor with a model then returns the optimizer.
        paramwise_cfg: multipliers such as ``norm_decay_mult``, and ``custom_keys``.
        optim_wrapper_cfg: in place of ``optimizer_cfg``, mmengine's ``optim_wrapper`` with its
            ``optimizer``. The call then returns an ``OptimWrapper``. With one such entry for each child of
            the model, it returns an ``OptimWrapperDict``.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
        >>> constructor = ParamwiseConstructor(dict(type="Lion", weight_decay=0.1), dict(norm_decay_mult=0))
        >>> [(len(group["params"]), group["weight_decay"]) for group in constructor(model).param_groups]
        [(4, 0.1), (2, 0.0)]
    """

    merges_groups = True
    longest_key_wins = True


CONSTRUCTORS = {cls.__name__: cls for cls in (MyOptimizerConstructor, ParamwiseConstructor)}


class Recipe:
    """An optimizer's parsed settings and rules: all that building it takes but a model."""

    def __init__(self, preset: type[Constructor], spec: OptimizerSpec, paramwise_cfg: Any) -> None:
        self.spec = spec
        options = read_options(paramwise_cfg, spec.signature)
        decay_is_default = "weight_decay" not in spec.arguments
        self.rules = Rules(options, spec.base_values, preset.longest_key_wins, decay_is_default)
        self.merges_groups = preset.merges_groups or spec.cls is torch.optim.LBFGS  # LBFGS takes one group
        # A config of PixArt's or Sana's, which has no rules, was never meant for mmengine's constructor.
        self._may_come_from_mmengine = preset.merges_groups or bool(paramwise_cfg)
        # mmengine copies requires_grad=False into the group, and trains the parameter all the same.
        self._freezes = self.rules.options.rules != "mmengine"

    def build(self, model: nn.Module, *, within: nn.Module | None = None) -> Optimizer:
        optimizer, table = self.build_with_table(model, within=within)
        log_groups(optimizer, table)
        return optimizer

    def build_with_table(
        self, model: nn.Module, *, lists_frozen: bool = True, within: nn.Module | None = None
    ) -> tuple[Optimizer, str]:
        """Build the optimizer, and a table of its groups. ``within`` is a Runner's whole, wrapped model."""
        assignments = self.rules.assign(model, compare=self._may_come_from_mmengine)
        cls, own_table = self.spec.without_zero().cls, ""
        if isinstance(cls, type) and issubclass(cls, FusedOptimizer):
            own_table = cls._see_model(model, {each.parameter: each.settings for each in assignments})
        optimizer = self._build(assignments, lists_frozen, in_runner=within is not None)
        if lists_frozen:  # otherwise the trainer has fixed which weights train
            frozen = [e for e in assignments if not e.parameter.requires_grad or freezing.is_asked_for(e)]
            ddp.watch(model if within is None else within, [each.parameter for each in frozen])
        if self._freezes and freezing.freeze_as_asked(assignments):
            ddp.update_now()

        unread = self._unread_fields(assignments)
        warn_of_unread(unread, self.spec.without_zero().name)
        return optimizer, f"{describe(assignments, unread)}\n\n{own_table}".rstrip()

    def _build(self, assignments: list[ParamSettings], lists_frozen: bool, in_runner: bool) -> Optimizer:
        keep_frozen = self.rules.options.keep_frozen or (lists_frozen and not self.merges_groups)
        members: list[ParamSettings] = []
        frozen: list[ParamSettings] = []
        for each in assignments:
            is_frozen = (
                freezing.is_frozen_by_the_model(each) if lists_frozen else not each.parameter.requires_grad
            )
            (frozen if is_frozen and not keep_frozen else members).append(each)
        if not members:
            raise ConfigError(
                "The model has no trainable parameters to give to the optimizer. If they are unfrozen "
                "later, set paramwise_cfg.keep_frozen=True."
            )
        refusal = None
        if not lists_frozen:
            refusal = (
                "the trainer fixes which weights train before its first step. Start a new run from this one"
            )
        elif self.spec.without_zero() is not self.spec or self.spec.cls is torch.optim.LBFGS:
            refusal = f"{self.spec.name} takes no further weights. Start with paramwise_cfg.keep_frozen=True"
        # A Runner's hooks may unfreeze weights, and its schedulers must know their groups from the start.
        # But Prodigy and its kind refuse a group of another lr, even an empty one.
        makes_room = in_runner and not refusal and not finds_own_lr(self.spec.without_zero().cls)
        merged = merged_groups(members, later=frozen if makes_room else [])
        self.spec.explain_name()
        optimizer = self.spec.build(list(merged.values()) if self.merges_groups else one_group_each(members))
        numbers = {key: number for number, key in enumerate(merged)}
        left_out = freezing.FrozenWeights(optimizer, frozen, numbers, refusal) if frozen else None
        names: dict[torch.Tensor, str] = {each.parameter: each.name for each in assignments}
        NamedState(optimizer, names, left_out, names_groups=not self.merges_groups)
        return optimizer

    def _unread_fields(self, assignments: list[ParamSettings]) -> set[str]:
        fields = {
            field: value
            for each in assignments
            if not freezing.is_frozen_by_the_model(each)
            for field, value in each.settings.items()
            if field not in self.rules.base and not (field == "requires_grad" and self._is_applied(each))
        }
        return self.spec.unread(fields)

    def _is_applied(self, assignment: ParamSettings) -> bool:
        """Tell whether the parameter ends up frozen, or trained, as its ``requires_grad`` field asks."""
        is_as_asked = assignment.parameter.requires_grad != freezing.is_asked_for(assignment)
        return is_as_asked or (self._freezes and freezing.is_asked_for(assignment))

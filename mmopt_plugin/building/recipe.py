"""The steps that build an optimizer for a model, from its settings and its ``paramwise_cfg``."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from mmopt_plugin.building import ddp, freezing
from mmopt_plugin.building.groups import ParamSettings, describe, log_groups, merged_groups, one_group_each
from mmopt_plugin.building.named_state import NamedState
from mmopt_plugin.building.optimizer_spec import OptimizerSpec, warn_of_unread
from mmopt_plugin.building.paramwise_options import read_options
from mmopt_plugin.building.paramwise_rules import Rules
from mmopt_plugin.building.scaling import finds_own_lr
from mmopt_plugin.engine.replicas import note_ddps
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.optimizers.base import FusedOptimizer


class Preset(NamedTuple):
    """What sets our two constructors apart."""

    merges_groups: bool
    longest_key_wins: bool


PRESETS = {"MyOptimizerConstructor": Preset(False, False), "ParamwiseConstructor": Preset(True, True)}


class Recipe:
    """An optimizer's parsed settings and rules: all that building it takes but a model."""

    def __init__(self, preset: Preset, spec: OptimizerSpec, paramwise_cfg: Any) -> None:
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
            settings: dict[torch.Tensor, Any] = {each.parameter: each.settings for each in assignments}
            own_table = cls._see_model(
                model, settings, functools.partial(self._grouped, assignments), self.spec.arguments
            )
        note_ddps(model if within is None else within)
        optimizer = self._build(assignments, lists_frozen, in_runner=within is not None)
        if lists_frozen:  # otherwise the trainer has fixed which weights train
            frozen = [e for e in assignments if not e.parameter.requires_grad or freezing.is_asked_for(e)]
            ddp.watch([each.parameter for each in frozen])
        if self._freezes and freezing.freeze_as_asked(assignments):
            ddp.update_now()

        unread = self._unread_fields(assignments)
        warn_of_unread(unread, self.spec.without_zero().name)
        return optimizer, f"{describe(assignments, unread)}\n\n{own_table}".rstrip()

    def _grouped(self, assignments: list[ParamSettings]) -> list[list[torch.Tensor]]:
        """Fix which weights share a group, by their settings as they are now."""
        groups: dict[str, list[torch.Tensor]] = defaultdict(list)
        for each in assignments:
            groups[each.key if self.merges_groups else each.name].append(each.parameter)
        return list(groups.values())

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
        NamedState(optimizer, names, left_out, not self.merges_groups, in_runner)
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

"""An optimizer's checked config together with its checked rules: all that building it takes but a model."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mmopt_plugin.building import freezing
from mmopt_plugin.building.group_names import add_names
from mmopt_plugin.building.groups import ParamSettings, describe, log_groups, merged_groups, one_group_each
from mmopt_plugin.building.optimizer_spec import OptimizerSpec, warn_of_unread
from mmopt_plugin.building.paramwise_rules import Rules
from mmopt_plugin.config.errors import ConfigError


class Recipe:
    """One optimizer's settings, parsed once. The keyword arguments are those of the constructor."""

    def __init__(
        self, spec: OptimizerSpec, paramwise_cfg: Any, *, merges_groups: bool, longest_key_wins: bool
    ) -> None:
        self.spec = spec
        self.rules = Rules(
            paramwise_cfg,
            spec.base_values,
            longest_key_wins,
            spec.signature.read_group_fields,
            decay_is_default="weight_decay" not in spec.arguments,
        )
        self.merges_groups = merges_groups or spec.cls is torch.optim.LBFGS  # which allows one group only
        # A config of PixArt's or Sana's, which has no rules, was never meant for mmengine's constructor.
        self._may_come_from_mmengine = merges_groups or bool(paramwise_cfg)
        # mmengine copies requires_grad=False into the group, and trains the parameter all the same.
        self._freezes = self.rules.options.rules != "mmengine"

    def build(self, model: nn.Module) -> Optimizer:
        optimizer, table = self.build_with_table(model)
        log_groups(optimizer, table)
        return optimizer

    def build_with_table(self, model: nn.Module, *, lists_frozen: bool = True) -> tuple[Optimizer, str]:
        assignments = self.rules.assign(model, compare=self._may_come_from_mmengine)
        keep_frozen = self.rules.options.keep_frozen or (lists_frozen and not self.merges_groups)
        left_out = {} if keep_frozen else freezing.frozen_by_the_model(assignments)
        if not (members := [each for each in assignments if each.name not in left_out]):
            raise ConfigError(
                "The model has no trainable parameters to give to the optimizer. If they are unfrozen "
                "later, set paramwise_cfg.keep_frozen=True."
            )
        self.spec.explain_name()
        optimizer = self.spec.build(merged_groups(members) if self.merges_groups else one_group_each(members))
        if not self.merges_groups:
            add_names(optimizer, {id(each.parameter): each.name for each in members})
        if self._freezes:
            freezing.freeze_as_asked(members, optimizer)

        if left_out:
            optimizer.register_step_pre_hook(freezing.UnfreezingWatch(left_out))
        unread = self._unread_fields(members)
        warn_of_unread(unread, self.spec.without_zero().name)
        return optimizer, describe(assignments, unread)

    def _unread_fields(self, assignments: list[ParamSettings]) -> set[str]:
        fields = {
            field: value
            for each in assignments
            for field, value in each.settings.items()
            if field not in self.rules.base and not (field == "requires_grad" and self._is_applied(each))
        }
        return self.spec.unread(fields)

    def _is_applied(self, assignment: ParamSettings) -> bool:
        """Whether the parameter ends up frozen, or trained, as its ``requires_grad`` field asks."""
        is_as_asked = assignment.parameter.requires_grad != freezing.is_asked_for(assignment)
        return is_as_asked or (self._freezes and freezing.is_asked_for(assignment))

"""Applies the rules of ``paramwise_cfg`` to each parameter: ours, or on request mmengine's."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from mmopt_plugin import log
from mmopt_plugin.building.groups import ParamSettings
from mmopt_plugin.building.layer_depth import layer_depths
from mmopt_plugin.building.model_walk import (
    ModelParam,
    declared_lr_scales,
    declared_without_decay,
    locate_parameters,
)
from mmopt_plugin.building.paramwise_options import MULTIPLIED_FIELD, CustomKey, Options
from mmopt_plugin.errors import ConfigError

_MMENGINE_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


class Rules:
    """The rules of one ``paramwise_cfg``, which give each parameter its settings.

    Args:
        options: the user's settings.
        base: the optimizer's ``lr`` and ``weight_decay``, where it has them.
        longest_key_wins: otherwise the last key of ``custom_keys``, or of ``lr_scale``, to set a field wins.
        decay_is_default: the config has no ``weight_decay``, so mmengine would multiply none.
    """

    def __init__(
        self, options: Options, base: dict[str, Any], longest_key_wins: bool, decay_is_default: bool = False
    ) -> None:
        self.options = options
        self.base = base
        self._follows_mmengine = self.options.rules == "mmengine"
        self._longest_key_wins = longest_key_wins or self._follows_mmengine
        self._longest_first = sorted(
            self.options.custom_keys, key=lambda k: (-len(k.module_path + k.substring), str(k.key))
        )
        self._custom_keys = self._longest_first[::-1] if self._longest_key_wins else self.options.custom_keys
        self._mmengine_multipliers = dict(self.options.multipliers)
        # mmengine refuses the other multipliers of a decay that the config lacks, and ignores this one.
        is_ignored = decay_is_default and self._mmengine_multipliers.pop("flat_decay_mult", None) is not None
        if is_ignored and self._follows_mmengine:
            log.warn("paramwise_cfg.flat_decay_mult has no effect in mmengine: set optimizer.weight_decay.")

    def assign(self, model: nn.Module, *, compare: bool = False, warn: bool = True) -> list[ParamSettings]:
        """Return each parameter's settings.

        With ``compare``, and no choice of ``rules``, the log says where mmengine's settings differ.
        With ``warn``, it names the keys that match nothing.
        """
        parameters = locate_parameters(model)
        if self._follows_mmengine:
            assignments = list(map(self._assign_as_mmengine, parameters))
        else:
            exempt, lr_scales = (
                declared_without_decay(model),
                declared_lr_scales(model, self._longest_key_wins),
            )
            assignments = [self._assign(param, exempt, lr_scales) for param in parameters]
            if compare and self.options.rules is None:
                _log_differences(assignments, list(map(self._assign_as_mmengine, parameters)))
        if (rate := self.options.layer_decay_rate) is not None:
            depths = layer_depths(model, parameters, self.options.layer_blocks)
            for assignment, (depth, count) in zip(assignments, depths, strict=True):
                _decay_lr(assignment, rate, depth, count)
        if warn:
            self._warn_of_unmatched(parameters)
        return assignments

    def _warn_of_unmatched(self, parameters: list[ModelParam]) -> None:
        for custom in self._custom_keys:
            if not any(map(custom.matches, parameters)):
                log.warn(f"paramwise_cfg.custom_keys: {custom.key!r} matches no parameter.")
        if self.options.embeddings and not any(param.is_embedding for param in parameters):
            log.warn("paramwise_cfg.embeddings matches no parameter: the model has no nn.Embedding.")

    def _assign(self, param: ModelParam, exempt: set[int], lr_scales: dict[int, float]) -> ParamSettings:
        in_norm, in_offset = param.in_norm, param.under_deformable_conv
        is_bias = param.is_bias and not in_norm
        assignment = self._by_type(param, self.options.multipliers, in_norm, is_bias, in_offset)
        if id(param.parameter) in exempt:
            self._multiply(assignment, "weight_decay", 0.0, "zero_weight_decay")
        if id(param.parameter) in lr_scales:
            self._multiply(assignment, "lr", lr_scales[id(param.parameter)], "lr_scale")
        for custom in self._custom_keys:
            if custom.matches(param):
                self._apply_entry(assignment, custom, f"custom_keys[{custom.key!r}]")
        return assignment

    def _assign_as_mmengine(self, param: ModelParam) -> ParamSettings:
        """Return the settings that mmengine's constructor would give a parameter.

        There, the longest matching key decides alone, and only torch's and mmcv's own layers count.
        """
        operators = sys.modules.get("mmcv.ops")
        deformable = tuple(getattr(operators, name, ()) for name in ("DeformConv2d", "ModulatedDeformConv2d"))
        custom = next((custom for custom in self._longest_first if custom.matches(param)), None)
        assignment = self._by_type(
            param,
            {} if custom else self._mmengine_multipliers,
            in_norm=isinstance(param.module, _MMENGINE_NORMS),
            is_bias=param.local_name == "bias",
            in_offset=isinstance(param.parent, deformable),
        )
        if custom:
            self._apply_entry(assignment, custom, f"custom_keys[{custom.key!r}]")
        return assignment

    def _by_type(
        self, param: ModelParam, multipliers: dict[str, float], in_norm: bool, is_bias: bool, in_offset: bool
    ) -> ParamSettings:
        assignment = ParamSettings(param.name, param.parameter, dict(self.base), {})
        is_offset_conv = "conv_offset" in param.module_path and isinstance(param.module, nn.Conv2d)
        lr_rules = dict(
            dcn_offset_lr_mult=in_offset and is_offset_conv,
            bias_lr_mult=is_bias and not in_norm and not in_offset,
        )
        decay_rules = dict(
            norm_decay_mult=in_norm,
            bias_decay_mult=is_bias and not in_offset,
            dwconv_decay_mult=param.in_depthwise_conv,
            flat_decay_mult=param.parameter.ndim == 1 and not in_offset,
        )
        for field, applies in (("lr", lr_rules), ("weight_decay", decay_rules)):
            if rule := next((rule for rule in applies if applies[rule] and rule in multipliers), None):
                self._multiply(assignment, field, multipliers[rule], rule)
        if param.is_embedding and self.options.embeddings:
            self._apply_entry(assignment, self.options.embeddings, "embeddings")
        if any(param.in_norm if kind == "norm" else param.is_bias for kind in self.options.lars_exclude):
            assignment.settings["lars_exclude"], assignment.reasons["lars_exclude"] = True, "its type"
        return assignment

    def _apply_entry(self, assignment: ParamSettings, custom: CustomKey, reason: str) -> None:
        for name, multiplier in custom.multipliers.items():
            self._multiply(assignment, MULTIPLIED_FIELD[name], multiplier, reason)
        assignment.settings.update(custom.values)
        assignment.reasons.update(dict.fromkeys(custom.values, reason))

    def _multiply(self, assignment: ParamSettings, field: str, multiplier: float, reason: str) -> None:
        if field in self.base:
            assignment.settings[field] = self.base[field] * multiplier
            assignment.reasons[field] = reason
        elif field == "lr":
            rule = "The model's lr_scale" if reason == "lr_scale" else f"paramwise_cfg.{reason}"
            raise ConfigError(f"{rule} multiplies the learning rate: set optimizer.lr.")


def _log_differences(ours: list[ParamSettings], theirs: list[ParamSettings]) -> None:
    trained = [pair for pair in zip(ours, theirs, strict=True) if pair[0].parameter.requires_grad]
    differing = [(here, there) for here, there in trained if here.settings != there.settings]
    if differing:
        here, there = differing[0]
        field = next(key for key, value in here.settings.items() if value != there.settings.get(key, ...))
        log.logger.warning(
            f"{len(differing)} of {len(trained)} tensors get other settings than mmengine's constructor "
            f"gives: {here.name} has {field}={here.settings[field]} here, and "
            f"{there.settings.get(field, 'the default')} there. Set paramwise_cfg.rules='mmengine' for "
            "its settings, or 'mmopt_plugin' to keep these."
        )


def _decay_lr(assignment: ParamSettings, rate: float, depth: int, count: int) -> None:
    if "lr" not in assignment.settings:
        raise ConfigError("paramwise_cfg.layer_decay_rate multiplies the learning rate: set optimizer.lr.")
    assignment.settings["lr"] = assignment.settings["lr"] * rate ** (count - 1 - depth)
    reason = f"layer_decay_rate (depth {depth})"
    earlier = assignment.reasons.get("lr")
    assignment.reasons["lr"] = f"{earlier} x {reason}" if earlier else reason

"""Decides which of a transformer's weights train, and in which dtype they are kept."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import Tensor

from mmopt_plugin.building.model_walk import locate_parameters
from mmopt_plugin.building.paramwise_rules import Rules
from mmopt_plugin.building.values import as_bool, as_dict
from mmopt_plugin.errors import ConfigError, did_you_mean
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.models.lora import add_adapters
from mmopt_plugin.trainer.models.transformers import Transformer


def prepare(transformer: Transformer, config: TrainConfig) -> Transformer:
    """Apply ``weight_dtype``, ``lora``, ``freeze`` and the ``requires_grad`` of ``custom_keys``, in place."""
    if config.weight_dtype == "bf16":
        transformer.bfloat16()
    if config.lora:
        add_adapters(transformer, config.lora, config.seed)
    for pattern in config.freeze or ():
        _freeze(transformer, pattern)
    _freeze_custom_keys(transformer, config)
    if not trained_weights(transformer):
        raise ConfigError("freeze: every weight is frozen, so nothing would train.")
    return transformer


def trained_weights(transformer: Transformer) -> dict[str, Tensor]:
    return {name: weight for name, weight in transformer.named_parameters() if weight.requires_grad}


def _freeze(transformer: Transformer, pattern: str) -> None:
    """A pattern matches whole parts of a name, so that ``transformer_blocks.1`` spares block 10."""
    weights = dict(transformer.named_parameters())
    matches = [name for name in weights if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")]
    if not matches:
        parts = {part for name in weights for part in re.findall(r"[a-zA-Z]\w*", name)}
        raise ConfigError(f"freeze: {pattern!r} matches no parameter. {did_you_mean(pattern, parts)}")
    for name in matches:
        weights[name].requires_grad_(False)


def _freeze_custom_keys(transformer: Transformer, config: TrainConfig) -> None:
    """The constructor comes too late for the average and for DDP, and may be another project's."""
    paramwise = as_dict("paramwise_cfg", config.optimizer.get("paramwise_cfg"))
    asked = {
        key: {"requires_grad": entry["requires_grad"]}
        for key, entry in as_dict("paramwise_cfg.custom_keys", paramwise.get("custom_keys")).items()
        if isinstance(entry, Mapping) and entry.get("requires_grad") is not None
    }
    constructor = str(config.optimizer.get("constructor") or "MyOptimizerConstructor")
    longest_wins = "MyOptimizerConstructor" not in constructor or paramwise.get("rules") == "mmengine"
    keys = Rules({"custom_keys": asked}, {}, longest_wins, lambda _, values: values).custom_keys
    for located in locate_parameters(transformer):
        if winner := next((custom for custom in reversed(keys) if custom.matches(located)), None):
            where = f"paramwise_cfg.custom_keys[{winner.key!r}].requires_grad"
            if not as_bool(where, winner.values["requires_grad"]):
                located.parameter.requires_grad_(False)
            elif not located.parameter.requires_grad:
                raise ConfigError(f"{where} cannot train {located.name}, which lora or freeze has frozen.")

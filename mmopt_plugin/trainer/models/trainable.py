"""Decides which of a transformer's weights train, and in which dtype they are kept."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from torch import Tensor

from mmopt_plugin.core import freeze_custom_keys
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
    # The constructor comes too late for the average and for DDP.
    freeze_custom_keys(transformer, config.optimizer)
    if not trained_weights(transformer):
        raise ConfigError("freeze: every weight is frozen, so nothing would train.")
    return transformer


def trained_weights(transformer: Transformer) -> dict[str, Tensor]:
    return {name: weight for name, weight in transformer.named_parameters() if weight.requires_grad}


def _freeze(transformer: Transformer, pattern: str) -> None:
    """Freeze the weights that match in whole parts of their names: ``blocks.1`` spares ``blocks.10``."""
    weights = dict(transformer.named_parameters())
    matches = [name for name in weights if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")]
    if not matches:
        parts = {part for name in weights for part in re.findall(r"[a-zA-Z]\w*", name)}
        raise ConfigError(f"freeze: {pattern!r} matches no parameter. {did_you_mean(pattern, parts)}")
    for name in matches:
        weights[name].requires_grad_(False)

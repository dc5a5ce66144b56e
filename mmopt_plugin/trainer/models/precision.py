"""Which checkpoints run in which precision."""

from __future__ import annotations

import re

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.log import warn
from mmopt_plugin.trainer.config.settings import TrainConfig

_ABOUT_SANA = (
    "Sana's default checkpoints were trained in fp16 and do not run in bf16; "
    "Efficient-Large-Model/Sana_1600M_1024px_BF16_diffusers does."
)
_WITHOUT_BF16 = "weight_dtype='fp32' with mixed_precision='fp16' or 'no'"
_MADE_FOR_FP16 = re.compile(r"(?i)sana_(600|1600)m_(512|1024)px(_multiling)?_diffusers([/\\]|$)")


def is_made_for_fp16(config: TrainConfig) -> bool:
    """Tell whether the model fails in bf16. Only its name shows that, as its files may be in any dtype."""
    return bool(_MADE_FOR_FP16.search(config.load_from or "")) and not config.load_transformer_from


def refuse_if_made_for_fp16(config: TrainConfig) -> None:
    if _uses_bf16(config) and is_made_for_fp16(config):
        raise ConfigError(
            f"load_from is {config.load_from}. {_ABOUT_SANA} With this one, set {_WITHOUT_BF16}."
        )


def warn_if_made_for_fp16(pipeline_name: str, config: TrainConfig) -> None:
    """Warn of bf16 where the name only resembles that of a published model that fails in it."""
    name = re.search(r"(?i)sana_(600|1600)m_[^/\\]*", pipeline_name)
    if _uses_bf16(config) and name and "bf16" not in name[0].lower() and not is_made_for_fp16(config):
        warn(f"load_from is {pipeline_name}. {_ABOUT_SANA} With this one, set {_WITHOUT_BF16}.")


def advice_on_divergence(config: TrainConfig, *, is_sana: bool) -> str:
    """Say what to change when the loss is no longer finite."""
    advice = "Lower optimizer.lr or lengthen the warm-up, then --resume from the last checkpoint."
    about_sana = f" {_ABOUT_SANA}" if is_sana and config.load_from else ""
    if config.mixed_precision == "fp16":
        return f"{advice} If fp16 overflows, set mixed_precision='no'.{about_sana}"
    if _uses_bf16(config):
        return f"{advice} If the model does not run in bf16, set {_WITHOUT_BF16}.{about_sana}"
    return advice


def _uses_bf16(config: TrainConfig) -> bool:
    return "bf16" in (config.mixed_precision, config.weight_dtype)

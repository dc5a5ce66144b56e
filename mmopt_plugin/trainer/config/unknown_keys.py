"""Decides what becomes of keys that the trainer does not read: an error, a warning, or nothing."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from mmengine import Config

from mmopt_plugin.errors import ConfigError, reject_unknown
from mmopt_plugin.log import warn
from mmopt_plugin.trainer.config.keys import is_helper

# Keys of PixArt's, Sana's and mmengine's trainers that would change no result here.
_HARMLESS = (
    "default_scope",
    "eval_batch_size",
    "fp32_attention",
    "log_level",
    "report_to",
    "s3_work_dir",
    "save_model_epochs",
    "tracker_project_name",
)
# For each project: the names of its datasets, and our nearest recipe.
_THEIR_TRAINERS = {
    "PixArt": (r"InternalData\w*|SAM|DreamBooth", "pixart/pixart_sigma_1024px_lora.py"),
    "Sana": (r"Sana\w*Dataset\w*", "sana/sana_1600m_1024px_lora.py"),
}
_OTHER_LORA_KEYS = re.compile(r"lora_\w+|use_lora|network_(dim|alpha)", re.IGNORECASE)


def check_keys(cfg: Config, valid: Collection[str], overrides: Collection[str]) -> None:
    """Refuse the top-level keys that the trainer does not read, or warn of those that change no result."""
    given = cfg.to_dict()
    _refuse_their_configs(given)
    for key in map(str, given):
        if _OTHER_LORA_KEYS.fullmatch(key) and (key in overrides or not is_helper(key, cfg)):
            raise ConfigError(
                f"Unknown key {key!r}. Write lora = dict(rank=16), or lora.rank=16 in --cfg-options; "
                "it also takes alpha, dropout and target_modules."
            )
    reject_unknown("--cfg-options", (key.removeprefix("train.").split(".")[0] for key in overrides), valid)
    unknown = [str(key) for key in given if key not in valid]
    _report_unknown([key for key in unknown if not is_helper(key, cfg)], valid)


def _refuse_their_configs(given: Mapping[str, Any]) -> None:
    sections = {key: value for key, value in given.items() if isinstance(value, Mapping)}
    data, model = sections.get("data", {}), sections.get("model", {})
    signs = {
        "PixArt": isinstance(given.get("model"), str) and "vae_pretrained" in given,
        "Sana": str(model.get("model")).startswith("Sana"),
    }
    for project, (dataset, recipe) in _THEIR_TRAINERS.items():
        if signs[project] or re.fullmatch(dataset, str(data.get("type"))):
            raise ConfigError(
                f"This is a config for {project}'s own train.py, whose models and datasets this trainer does "
                "not have. To use our optimizers in that script, see docs/pixart-sana.md. To fine-tune a "
                f"diffusers pipeline here, start from --cfg {recipe} and docs/fine-tuning.md."
            )


def _report_unknown(keys: list[str], valid: Collection[str]) -> None:
    """Refuse all but the harmless keys: ignoring ``learning_rate``, say, would give another run."""
    for key in keys:
        if key not in _HARMLESS:
            near = difflib.get_close_matches(key.lower(), valid, 1, 0.75)
            hint = f"Did you mean {near[0]!r}?" if near else "docs/training.md lists this trainer's keys."
            raise ConfigError(f"Unknown key {key!r}. {hint} If it is your own, name it '_{key}'.")
    if keys:
        warn(f"This trainer ignores these keys: {', '.join(keys)}.")

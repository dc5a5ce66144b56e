"""Puts keys where a run looks for them: those of Sana's ``train`` section, and of ``--cfg-options``."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Container
from typing import Any

from mmengine import Config

from mmopt_plugin.config.errors import ConfigError, reject_unknown

# Besides the arguments of Runner itself.
_READ_FROM_RUNNER_CFG = (
    "activation_checkpointing",
    "auto_lr",
    "compile",
    "custom_imports",
    "efficient_conv_bn_eval",
    "find_unused_parameters",
    "model_wrapper_cfg",
    "runner_type",
    "strategy",
    "sync_bn",
)


def is_runner_config(settings: Container[str]) -> bool:
    return any(key in settings for key in ("optim_wrapper", "train_dataloader", "train_cfg"))


def lift_train_section(settings: dict[str, Any], set_in_this_file: Collection[str]) -> None:
    section = settings.get("train")
    if not isinstance(section, dict) or "type" in section or is_runner_config(settings):
        return
    for key in section:
        if key in set_in_this_file and key in settings and settings[key] != section[key]:
            raise ConfigError(f"{key} and train.{key} are one setting, with two values. Keep one.")
    del settings["train"]
    inherited = {key: settings[key] for key in section if isinstance(settings.get(key), dict)}
    for key, value in section.items():
        merge = key in inherited and isinstance(value, dict)
        settings[key] = Config._merge_a_into_b({key: value}, inherited)[key] if merge else value


def override(settings: dict[str, Any], dotted_key: str, value: Any) -> None:
    if is_runner_config(settings):
        _refuse_idle_override(settings, dotted_key)
    parts = dotted_key.split(".")
    if not all(parts):
        raise ConfigError(f"--cfg-options: {dotted_key!r} is not a key. Write KEY=VALUE or KEY.SUBKEY=VALUE.")
    if parts[0] == "train" and len(parts) > 1 and "train" not in settings:
        del parts[0]

    def replaced(node: Any, depth: int) -> Any:
        if depth == len(parts):
            merge = isinstance(node, dict) and isinstance(value, dict)
            return Config._merge_a_into_b({"": dict(value)}, {"": node})[""] if merge else value
        part = parts[depth]
        if node is None or isinstance(node, dict):
            node = {} if node is None else node
            node[part] = replaced(node.get(part), depth + 1)
            return node
        if isinstance(node, list | tuple) and part.isdecimal() and int(part) < len(node):
            items = list(node)
            items[int(part)] = replaced(items[int(part)], depth + 1)
            return type(node)(items)
        raise ConfigError(
            f"--cfg-options {dotted_key}: {'.'.join(parts[:depth])} is {node!r}, and has no {part!r}."
        )

    replaced(settings, 0)


def _refuse_idle_override(settings: dict[str, Any], dotted_key: str) -> None:
    """A Runner passes over the keys that it does not know, so the run would go ahead unchanged."""
    from mmengine.runner import Runner  # slow to import

    key = dotted_key.partition(".")[0]
    if key == "optimizer":
        raise ConfigError(f"--cfg-options {dotted_key}: a Runner reads optim_wrapper.{dotted_key} instead.")
    valid = {*settings, *inspect.signature(Runner).parameters, *_READ_FROM_RUNNER_CFG}
    reject_unknown("--cfg-options", [key], valid)

"""Puts keys where a run looks for them: those of Sana's ``train`` section, and of ``--cfg-options``."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from typing import Any

from mmengine import Config

from mmopt_plugin.errors import ConfigError, first_few, reject_unknown
from mmopt_plugin.log import warn
from mmopt_plugin.trainer.config import limits
from mmopt_plugin.trainer.config.command_line import Unread

TextTypes = Callable[[str], type | None]  # from a dotted key to what ``Unread.read`` takes
_RUNNER_TEXTS = ("work_dir", "load_from", "experiment_name")
# What datasets, hooks and models call their paths and names, at any depth.
_NESTED_TEXTS = re.compile(
    r"(^|\.)((\w+_)?root|(out|output|save|show|log|img|ann|cache)_dir|ann_file|outfile_prefix"
    r"|data_prefix(\.\w+)?|init_cfg\.checkpoint|metainfo\.classes)(\.\d+)?$"
)
_STRING_OR_COMMENT = re.compile(r"""(?P<f>f)?("[^"\n]*"|'[^'\n]*')|#.*""")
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
    """Move the keys under ``train``, where Sana keeps them, to the top level."""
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


def is_helper(key: str, cfg: Config) -> bool:
    """Tell whether the config defines this name for its own use.

    That is a ``_name``, a YAML anchor, or a variable that it reads, also through ``_base_``.
    """
    name = re.escape(key)
    if key.startswith("_") or re.search(rf"\b{name}:\s*&|_base_\.{name}\b", cfg.text or ""):
        return True
    code = _STRING_OR_COMMENT.sub(lambda match: match[0] if match["f"] else "", cfg.text or "")
    code = re.sub(r"(?m)^\s*\w+:", "", code)  # the keys of a base in YAML
    is_python = str(cfg.filename).lower().endswith(".py")
    return is_python and re.search(rf"(?<![\w/]){name}\b(?!\s*=[^=])", code) is not None


def text_types(cfg: Config, trainers: TextTypes) -> TextTypes:
    """Return what tells which keys of this config take text."""
    own = dict.fromkeys(_RUNNER_TEXTS, str).get if is_runner_config(cfg._cfg_dict) else trainers
    return lambda key: own(key) or (list if _NESTED_TEXTS.search(key) else None)


def apply_overrides(cfg: Config, overrides: Mapping[str, Any], text_type_of: TextTypes) -> None:
    """Set each dotted key of ``--cfg-options`` in the config."""
    if is_runner_config(cfg._cfg_dict):
        for key in overrides:
            _check_runner_override(cfg, key, overrides)
    for key, value in overrides.items():
        _override(cfg._cfg_dict, key, value, text_type_of)


def _override(settings: dict[str, Any], dotted_key: str, value: Any, text_type_of: TextTypes) -> None:
    parts = dotted_key.split(".")
    if not all(parts):
        raise ConfigError(f"--cfg-options: {dotted_key!r} is not a key. Write KEY=VALUE or KEY.SUBKEY=VALUE.")
    if parts[0] == "train" and len(parts) > 1 and "train" not in settings:
        del parts[0]

    def replaced(node: Any, depth: int) -> Any:
        if depth == len(parts):
            new = value
            if isinstance(value, Unread):
                # An optimizer's signature says more than its old value: loss_scale is "dynamic" or 512.
                old = None if parts[0] in ("optimizer", "optim_wrapper") else node
                new = value.read(text_type_of(".".join(parts)), old)
            merge = isinstance(node, dict) and isinstance(new, dict)
            return Config._merge_a_into_b({"": dict(new)}, {"": node})[""] if merge else new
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


def _check_runner_override(cfg: Config, dotted_key: str, overrides: Collection[str]) -> None:
    """Refuse an override that would change nothing, since a Runner ignores keys that it does not know."""
    from mmengine.runner import Runner  # slow to import

    settings, key = cfg._cfg_dict, dotted_key.partition(".")[0]
    if key == "optimizer":
        raise ConfigError(f"--cfg-options {dotted_key}: a Runner reads optim_wrapper.{dotted_key} instead.")
    read = {*inspect.signature(Runner).parameters, *_READ_FROM_RUNNER_CFG}
    reject_unknown("--cfg-options", [key], {*settings, *read})
    if key in read:
        return
    sections = {name: value for name, value in dict.items(settings) if name in read}
    uses = [place + dotted_key.removeprefix(key) for place in _places_of(dict.get(settings, key), sections)]
    if uses and set(uses) <= set(overrides):
        return
    if is_helper(key, cfg):
        raise ConfigError(
            f"--cfg-options {dotted_key}: {key} is a variable that the config has already used, so this "
            f"would change nothing. Edit the file, or set {first_few(uses) or 'the keys that use it'}."
        )
    warn(f"--cfg-options {dotted_key}: a Runner does not read {key}. Only your own code can, in runner.cfg.")


def _places_of(wanted: Any, node: Any) -> Iterator[str]:
    """Yield the dotted keys that hold this value."""
    for name, item in limits.items_of(node):
        if type(item) is type(wanted) and repr(item) == repr(wanted):
            yield str(name)
        else:
            yield from (f"{name}.{place}" for place in _places_of(wanted, item))

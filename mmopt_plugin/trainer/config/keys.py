"""Decides what becomes of a config's keys: Sana's ``train`` section, ``--cfg-options``, and unknown ones."""

from __future__ import annotations

import difflib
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
_THEIR_STEPS = {
    "PixArt": "add custom_imports=dict(imports=['mmopt_plugin']) to its config, and set optimizer.type",
    "Sana": "import its build_optimizer from mmopt_plugin, and set optimizer.type",
}
# For each project: the names of its datasets, and our nearest recipe.
_THEIR_TRAINERS = {
    "PixArt": (r"InternalData\w*|SAM|DreamBooth", "pixart/pixart_sigma_1024px_lora.py"),
    "Sana": (r"Sana\w*Dataset\w*", "sana/sana_1600m_1024px_lora.py"),
}
_OTHER_LORA_KEYS = re.compile(r"lora_\w+|use_lora|network_(dim|alpha)", re.IGNORECASE)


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
                f"not have. To use our optimizers in that script, {_THEIR_STEPS[project]}. To fine-tune a "
                f"diffusers pipeline here, start from --cfg {recipe} --cfg-options data.root=FOLDER."
            )


def _report_unknown(keys: list[str], valid: Collection[str]) -> None:
    """Refuse all but the harmless keys: ignoring ``learning_rate``, say, would give another run."""
    for key in keys:
        if key not in _HARMLESS:
            near = difflib.get_close_matches(key.lower(), valid, 1, 0.75)
            hint = f"Did you mean {near[0]!r}?" if near else f"Valid: {', '.join(sorted(valid))}."
            raise ConfigError(f"Unknown key {key!r}. {hint} If it is your own, name it '_{key}'.")
    if keys:
        warn(f"This trainer ignores these keys: {', '.join(keys)}.")

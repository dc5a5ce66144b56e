"""Reads and checks ``paramwise_cfg``."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from mmopt_plugin import log
from mmopt_plugin.building.model_walk import ModelParam
from mmopt_plugin.errors import ConfigError, did_you_mean, reject_near_misses
from mmopt_plugin.values.readers import as_bool, as_choice, as_dict, as_float, as_texts
from mmopt_plugin.values.signatures import Signature

MULTIPLIERS = (
    "norm_decay_mult",
    "bias_lr_mult",
    "bias_decay_mult",
    "dwconv_decay_mult",
    "flat_decay_mult",
    "dcn_offset_lr_mult",
)
# mmengine needs bypass_duplicate for tied weights; here they are always included once.
_MMENGINE_OPTIONS = (*MULTIPLIERS, "custom_keys", "bypass_duplicate")
_OWN_OPTIONS = ("rules", "embeddings", "layer_decay_rate", "layer_blocks", "lars_exclude", "keep_frozen")
# Read by mmdet's and mmseg's own constructors. To pass over these would drop a layer decay, say.
_PROJECTS_OPTIONS = ("decay_rate", "decay_type", "num_layers", "force_default_settings")
_USE_OURS = "Set optim_wrapper.constructor='mmopt_plugin.ParamwiseConstructor'."
_LARS_KINDS = ("norm", "bias")
MULTIPLIED_FIELD = {"lr_mult": "lr", "decay_mult": "weight_decay"}
# Other spellings of these two, such as weight_decay_mult, which would be copied into the group unread.
_MISNAMED = {
    "lr_mult": re.compile(r"(lr|learning_?rate)_?mul", re.IGNORECASE),
    "decay_mult": re.compile(r"(wd|(weight_?)?decay)_?mul", re.IGNORECASE),
}


@dataclass(frozen=True)
class CustomKey:
    """One entry of ``custom_keys``. ``multipliers`` scale base values, and ``values`` go in as they are."""

    key: str | tuple[str | None, str]
    module_path: str
    substring: str
    multipliers: dict[str, float]
    values: dict[str, Any]

    def matches(self, param: ModelParam) -> bool:
        if self.module_path and f".{self.module_path}." not in f".{param.module_path}.":
            return False
        # As in mmengine, a top-level parameter also answers to ".name".
        return self.substring in f"{param.module_path}.{param.local_name}"


@dataclass(frozen=True)
class Options:
    """The options of ``paramwise_cfg``, converted. ``custom_keys`` are in the config's order."""

    multipliers: dict[str, float]
    custom_keys: list[CustomKey]
    embeddings: CustomKey | None  # for the weights of all embedding layers, whatever their names
    rules: str | None
    layer_decay_rate: float | None
    layer_blocks: list[str]
    lars_exclude: list[str]
    keep_frozen: bool


def read_options(paramwise_cfg: Any, signature: Signature) -> Options:
    """Convert and check ``paramwise_cfg``. ``signature`` is the optimizer's, for the fields of groups."""
    written = as_dict("paramwise_cfg", paramwise_cfg)
    given = {key: value for key, value in written.items() if value is not None}
    if (rules := given.get("rules")) is not None:
        rules = as_choice("paramwise_cfg.rules", rules, ("mmopt_plugin", "mmengine"))
    is_lenient = rules == "mmengine"
    for key in written:
        _check_known(key, is_harmless=is_lenient and key not in _PROJECTS_OPTIONS)
    custom_keys = [
        _read_entry(f"paramwise_cfg.custom_keys[{key!r}]", key, entry, signature, is_lenient)
        for key, entry in as_dict("paramwise_cfg.custom_keys", given.get("custom_keys")).items()
    ]
    if (embeddings := given.get("embeddings")) is not None:
        embeddings = _read_entry("paramwise_cfg.embeddings", "", embeddings, signature, is_lenient)
    blocks = _as_names("paramwise_cfg.layer_blocks", given.get("layer_blocks", []))
    if (rate := given.get("layer_decay_rate")) is not None:
        rate = as_float("paramwise_cfg.layer_decay_rate", rate, above=0, maximum=1)
    elif blocks:
        raise ConfigError("paramwise_cfg.layer_blocks has no effect without layer_decay_rate.")
    multipliers = {
        name: as_float(f"paramwise_cfg.{name}", given[name], minimum=0)
        for name in MULTIPLIERS
        if name in given
    }
    # Given no paramwise_cfg, mmengine hands the optimizer every parameter.
    keep_frozen = as_bool(
        "paramwise_cfg.keep_frozen", given.get("keep_frozen", is_lenient and len(written) == 1)
    )
    lars_exclude = _read_lars_exclude(given.get("lars_exclude", []))
    return Options(multipliers, custom_keys, embeddings, rules, rate, blocks, lars_exclude, keep_frozen)


def converted_for_mmengine(paramwise_cfg: Any, signature: Signature) -> dict[str, Any]:
    """Convert ``paramwise_cfg`` for mmengine's constructor, and warn of the keys that it will ignore."""
    given = as_dict("paramwise_cfg", paramwise_cfg)
    for key in _OWN_OPTIONS:
        if given.pop(key, None) is not None:
            log.warn(f"paramwise_cfg.{key} has no effect with mmengine's constructor. {_USE_OURS}")
    for key in _PROJECTS_OPTIONS:
        if given.pop(key, None) is not None:
            log.warn(f"paramwise_cfg.{key} has no effect without the project's own constructor for it.")
    options = read_options({**given, "rules": "mmengine"}, signature)
    if any("requires_grad" in custom.values for custom in options.custom_keys):
        log.warn(f"requires_grad in custom_keys freezes nothing with mmengine's constructor. {_USE_OURS}")
    custom_keys = {custom.key: custom.multipliers | custom.values for custom in options.custom_keys}
    return {**options.multipliers, "custom_keys": custom_keys}


def _check_known(key: Any, is_harmless: bool) -> None:
    if key in (valid := (*_MMENGINE_OPTIONS, *_OWN_OPTIONS)):
        return
    message = f"paramwise_cfg: unknown key {key!r}. {did_you_mean(key, valid)}"
    if not is_harmless:
        raise ConfigError(
            f"{message} If it comes from a base config, it may be meant for that config's constructor, which "
            "works with our optimizers too: keep that one, or put _delete_=True in paramwise_cfg."
        )
    log.warn(f"{message} As in mmengine, it has no effect.")


def _read_lars_exclude(value: Any) -> list[str]:
    where = "paramwise_cfg.lars_exclude"
    if isinstance(value, bool):
        return list(_LARS_KINDS) if value else []
    return [as_choice(where, kind, _LARS_KINDS) for kind in _as_names(where, value)]


def _as_names(where: str, value: Any) -> list[str]:
    return [name.strip() for name in as_texts(where, value)]


def _read_entry(where: str, key: Any, entry: Any, signature: Signature, is_lenient: bool) -> CustomKey:
    module_path, substring = key if isinstance(key, tuple) and len(key) == 2 else (None, key)
    if not isinstance(substring, str) or not isinstance(module_path, str | None):
        raise ConfigError(f"{where}: a key must be a string, in quotes, or a (module path, substring) pair.")
    values = as_dict(where, entry)
    if "params" in values:
        raise ConfigError(f"{where}: 'params' cannot be set; the key chooses the parameters.")
    multipliers = {
        name: as_float(f"{where}.{name}", values.pop(name), minimum=0)
        for name in MULTIPLIED_FIELD
        if name in values
    }
    for name in list(values):
        try:
            _check_spelling(where, name, signature)
        except ConfigError as error:
            if not is_lenient:  # configs that run under mmengine hold keys that it never reads
                raise
            log.warn(f"{error} As in mmengine, it has no effect.")
            del values[name]
    values = signature.convert(where, values)
    return CustomKey(key, (module_path or "").strip("."), substring, multipliers, values)


def _check_spelling(where: str, field: Any, signature: Signature) -> None:
    reject_near_misses(where, [field], MULTIPLIED_FIELD)
    for name, spelling in _MISNAMED.items():
        if spelling.match(str(field)):
            raise ConfigError(f"{where}: unknown key {field!r}. Did you mean {name!r}?")
    reject_near_misses(where, [field], signature.parameters)

"""Reads and checks ``paramwise_cfg``."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mmopt_plugin import log
from mmopt_plugin.building.model_walk import ModelParam
from mmopt_plugin.building.values import as_bool, as_choice, as_dict, as_float, as_texts
from mmopt_plugin.errors import ConfigError, did_you_mean, reject_near_misses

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
_LARS_KINDS = ("norm", "bias")
_MULTIPLIED_FIELD = {"lr_mult": "lr", "decay_mult": "weight_decay"}
# Other spellings of these two, such as weight_decay_mult, which would be copied into the group unread.
_MISNAMED = {
    "lr_mult": re.compile(r"(lr|learning_?rate)_?mul", re.IGNORECASE),
    "decay_mult": re.compile(r"(wd|(weight_?)?decay)_?mul", re.IGNORECASE),
}

# Takes a config path and a dict of optimizer arguments, and returns them converted and checked.
ReadArguments = Callable[[str, dict[str, Any]], dict[str, Any]]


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


def read_options(paramwise_cfg: Any, read_arguments: ReadArguments) -> Options:
    given = as_dict("paramwise_cfg", paramwise_cfg)
    rules = given.pop("rules", None)
    if rules is not None:
        rules = as_choice("paramwise_cfg.rules", rules, ("mmopt_plugin", "mmengine"))
    is_lenient = rules == "mmengine"
    for key in given:
        is_harmless = is_lenient and key not in _PROJECTS_OPTIONS
        with _unknown_keys_warn(is_harmless):
            _check_known(key, is_harmless)
    entries = as_dict("paramwise_cfg.custom_keys", given.get("custom_keys"))
    rate, blocks = _read_layer_decay(given)
    # Given no paramwise_cfg, mmengine hands the optimizer every parameter.
    keep_frozen = given["keep_frozen"] if given.get("keep_frozen") is not None else is_lenient and not given
    return Options(
        multipliers={
            name: as_float(f"paramwise_cfg.{name}", given[name], minimum=0)
            for name in MULTIPLIERS
            if given.get(name) is not None
        },
        custom_keys=[
            _read_entry(f"paramwise_cfg.custom_keys[{key!r}]", key, entry, read_arguments, is_lenient)
            for key, entry in entries.items()
        ],
        embeddings=None
        if given.get("embeddings") is None
        else _read_entry("paramwise_cfg.embeddings", "", given["embeddings"], read_arguments, is_lenient),
        rules=rules,
        layer_decay_rate=rate,
        layer_blocks=blocks,
        lars_exclude=_read_lars_exclude(given.get("lars_exclude")),
        keep_frozen=as_bool("paramwise_cfg.keep_frozen", keep_frozen),
    )


def converted_for_mmengine(paramwise_cfg: Any, read_arguments: ReadArguments) -> dict[str, Any]:
    """For mmengine's own constructor, which takes numbers only, and passes over unknown keys in silence."""
    given = as_dict("paramwise_cfg", paramwise_cfg)
    for key in _OWN_OPTIONS:
        if given.pop(key, None) is not None:
            log.warn(
                f"paramwise_cfg.{key} has no effect with mmengine's constructor. "
                "Set optim_wrapper.constructor='mmopt_plugin.ParamwiseConstructor'."
            )
    for key in _PROJECTS_OPTIONS:
        if given.pop(key, None) is not None:
            log.warn(f"paramwise_cfg.{key} has no effect without the project's own constructor for it.")
    options = read_options({**given, "rules": "mmengine"}, read_arguments)
    if any("requires_grad" in custom.values for custom in options.custom_keys):
        log.warn(
            "requires_grad in paramwise_cfg.custom_keys freezes nothing with mmengine's constructor. "
            "Set optim_wrapper.constructor='mmopt_plugin.ParamwiseConstructor'."
        )
    option_of = {field: name for name, field in _MULTIPLIED_FIELD.items()}
    custom_keys = {
        custom.key: {**{option_of[f]: value for f, value in custom.multipliers.items()}, **custom.values}
        for custom in options.custom_keys
    }
    return {**options.multipliers, "custom_keys": custom_keys}


@contextlib.contextmanager
def _unknown_keys_warn(is_lenient: bool) -> Iterator[None]:
    """Configs that run under mmengine hold keys that it never reads. Under its rules, so may ours."""
    try:
        yield
    except ConfigError as error:
        if not is_lenient:
            raise
        log.warn(f"{error} As in mmengine, it has no effect.")


def _check_known(key: Any, is_lenient: bool) -> None:
    valid = (*_MMENGINE_OPTIONS, *_OWN_OPTIONS)
    if key not in valid:
        cure = (
            " If it comes from a base config, it may be meant for that config's constructor, which works "
            "with our optimizers too: keep that one, or put _delete_=True in paramwise_cfg."
        )
        hint = did_you_mean(key, valid) + cure * (not is_lenient)
        raise ConfigError(f"paramwise_cfg: unknown key {key!r}. {hint}")


def _read_layer_decay(given: dict[str, Any]) -> tuple[float | None, list[str]]:
    blocks = _as_names("paramwise_cfg.layer_blocks", given.get("layer_blocks"))
    if given.get("layer_decay_rate") is None:
        if blocks:
            raise ConfigError("paramwise_cfg.layer_blocks has no effect without layer_decay_rate.")
        return None, []
    return as_float("paramwise_cfg.layer_decay_rate", given["layer_decay_rate"], above=0, maximum=1), blocks


def _read_lars_exclude(value: Any) -> list[str]:
    where = "paramwise_cfg.lars_exclude"
    if isinstance(value, bool):
        return list(_LARS_KINDS) if value else []
    return [as_choice(where, kind, _LARS_KINDS) for kind in _as_names(where, value)]


def _as_names(where: str, value: Any) -> list[str]:
    return [] if value is None else [name.strip() for name in as_texts(where, value)]


def _read_entry(
    where: str, key: Any, entry: Any, read_arguments: ReadArguments, is_lenient: bool
) -> CustomKey:
    module_path, substring = key if isinstance(key, tuple) and len(key) == 2 else (None, key)
    if not isinstance(substring, str) or not isinstance(module_path, str | None):
        raise ConfigError(f"{where}: a key must be a string, in quotes, or a (module path, substring) pair.")
    values = as_dict(where, entry)
    if "params" in values:
        raise ConfigError(f"{where}: 'params' cannot be set; the key chooses the parameters.")
    multipliers = {
        field: as_float(f"{where}.{name}", values.pop(name), minimum=0)
        for name, field in _MULTIPLIED_FIELD.items()
        if name in values
    }
    fields = {}
    for name, value in values.items():
        with _unknown_keys_warn(is_lenient):
            _check_spelling(where, name, read_arguments)
            fields[name] = value
    return CustomKey(
        key, (module_path or "").strip("."), substring, multipliers, read_arguments(where, fields)
    )


def _check_spelling(where: str, field: Any, read_arguments: ReadArguments) -> None:
    reject_near_misses(where, [field], _MULTIPLIED_FIELD)
    for name, spelling in _MISNAMED.items():
        if spelling.match(str(field)):
            raise ConfigError(f"{where}: unknown key {field!r}. Did you mean {name!r}?")
    read_arguments(where, {field: None})  # with no value to convert, it can only refuse the name

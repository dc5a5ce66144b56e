"""Reads mmengine's ``optim_wrapper``, and builds its wrappers.

An entry is the settings of one wrapper, with its optimizer. ``optim_wrapper`` is one entry for the whole
model, or holds one for each child of the model.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mmopt_plugin.building.hosts import SCOPE, registry_of
from mmopt_plugin.building.model_walk import walk
from mmopt_plugin.errors import ConfigError, did_you_mean, reject_near_misses, reject_unknown
from mmopt_plugin.openmmlab.runner_auto_lr import add_hook, follow_auto_lr, runner_building_its_wrapper
from mmopt_plugin.optimizers.taking_over import TakesOver
from mmopt_plugin.values.readers import as_choice, as_dict, as_float, as_int
from mmopt_plugin.values.signatures import Signature

WHOLE_MODEL = ""
_KEEP_THEIRS = "Keep the project's own constructor: it works with our optimizers too."
_CLIP_ARGUMENTS = {
    "norm": ("max_norm", "norm_type", "error_if_nonfinite", "foreach"),
    "value": ("clip_value", "foreach"),
}


def is_entry(value: Any) -> bool:
    """Tell whether the value is the settings of one wrapper, with its optimizer."""
    return isinstance(value, Mapping) and "optimizer" in value


def entries_of(optim_wrapper_cfg: Any, paramwise_cfg: Any) -> dict[str, dict[str, Any]]:
    """Copy each optimizer's settings, keyed by its module's path. A lone one is for ``WHOLE_MODEL``."""
    given = as_dict("optim_wrapper", optim_wrapper_cfg)
    entries = {name: as_dict(name, value) for name, value in given.items() if is_entry(value)}
    if any(settings.get("modules") is not None for settings in (given, *entries.values())):
        raise ConfigError(f"optim_wrapper: 'modules' is for mmagic's own constructor. {_KEEP_THEIRS}")
    if not entries:
        if "optimizer" not in given:
            for keys in (given, *(value for value in given.values() if isinstance(value, Mapping))):
                reject_near_misses("optim_wrapper", keys, ["optimizer"])
            raise ConfigError("optim_wrapper.optimizer is missing.")
        return {WHOLE_MODEL: {**given, "paramwise_cfg": paramwise_cfg}}

    # None is how a config switches off an entry of its base.
    beside = {**given, "paramwise_cfg": paramwise_cfg or None, "_scope_": None}
    if stray := [key for key, value in beside.items() if value is not None and key not in entries]:
        raise ConfigError(
            f"optim_wrapper has an optimizer for each of {list(entries)}, so {stray[0]!r} belongs inside one "
            "of those, or is an entry without 'optimizer'. If it is inherited from a base config, set it "
            f"to None. Or is it meant for another constructor? {_KEEP_THEIRS}"
        )
    return entries


def module_at(model: nn.Module, path: str) -> nn.Module:
    """Return the part of the model that an entry's key names."""
    if path == WHOLE_MODEL:
        return model
    modules = {name: module for name, module, _ in walk(model)}
    if path not in modules:
        if not re.fullmatch(r"[\w.]+", path):
            raise ConfigError(f"optim_wrapper: {path!r} is a pattern, not a module's path. {_KEEP_THEIRS}")
        children = [name for name in modules if name and name.count(".") == path.count(".")]
        raise ConfigError(
            f"optim_wrapper.{path}: the model has no such module. {did_you_mean(path, children)} "
            "If the entry is inherited from a base config, set it to None."
        )
    return modules[path]


@contextlib.contextmanager
def naming_entry(path: str) -> Iterator[None]:
    """Put the entry's key in front of any ``ConfigError`` that is raised meanwhile."""
    try:
        yield
    except ConfigError as error:
        if path == WHOLE_MODEL:
            raise
        raise ConfigError(f"In optim_wrapper.{path}: {error}") from error


def wrap_optimizer(optimizer: Optimizer, wrapper_cfg: dict[str, Any]) -> Any:
    """Build the wrapper that an entry describes, around its optimizer."""
    settings = read_wrapper_settings(wrapper_cfg)
    follow_auto_lr(runner := runner_building_its_wrapper())
    may_regroup = isinstance(optimizer, TakesOver)
    if runner is not None and (may_regroup or not all(group["params"] for group in optimizer.param_groups)):
        add_hook(runner, dict(type=f"{SCOPE}.EmptyGroupsHook"))
    return registry_of("mmengine", "wrapper").build(settings, default_args=dict(optimizer=optimizer))


def wrapper_class(wrapper_cfg: dict[str, Any]) -> Any:
    name = wrapper_cfg.get("type", "OptimWrapper")
    wrappers = registry_of("mmengine", "wrapper")
    with wrappers.switch_scope_and_registry(wrapper_cfg.get("_scope_")) as registry:
        cls = registry.get(name) if isinstance(name, str) else name
    if not callable(cls):
        valid = {*wrappers.module_dict, *registry.module_dict}
        raise ConfigError(f"optim_wrapper.type: unknown {name!r}. {did_you_mean(name, valid)}")
    return cls


def read_wrapper_settings(wrapper_cfg: dict[str, Any]) -> dict[str, Any]:
    """Convert and check the keys of ``optim_wrapper`` that are the wrapper's own."""
    given = as_dict("optim_wrapper", wrapper_cfg)
    cls = wrapper_class(given)
    naming = {"type": given.pop("type", "OptimWrapper")}
    if "_scope_" in given:
        naming["_scope_"] = given.pop("_scope_")
    signature = Signature(cls)
    try:
        settings = signature.read(
            "optim_wrapper", given, ("type", "optimizer", "constructor", "paramwise_cfg")
        )
    except ConfigError as error:
        if given.keys() <= signature.parameters.keys():
            raise
        raise ConfigError(
            f"{error} If it is inherited from a base config, it may be meant for that config's wrapper type "
            "or constructor: keep those, and change only 'optimizer'."
        ) from None
    if "accumulative_counts" in settings:
        key = "optim_wrapper.accumulative_counts"
        settings["accumulative_counts"] = as_int(key, settings["accumulative_counts"], minimum=1)
    if settings.get("clip_grad") is not None:
        settings["clip_grad"] = read_clip_grad(settings["clip_grad"])
    return {**naming, **settings}


def read_clip_grad(clip_grad: Any) -> dict[str, Any]:
    """Convert and check the ``clip_grad`` of a wrapper."""
    where = "optim_wrapper.clip_grad"
    settings = as_dict(where, clip_grad)
    kind = settings["type"] = as_choice(f"{where}.type", settings.get("type", "norm"), _CLIP_ARGUMENTS)
    reject_unknown(where, settings, ("type", *_CLIP_ARGUMENTS[kind]))
    limit = _CLIP_ARGUMENTS[kind][0]
    if limit not in settings:
        raise ConfigError(f"{where}.{limit} is missing.")
    for name in settings.keys() & {limit, "norm_type"}:
        is_infinite = str(settings[name]).strip().lower() == "inf"
        settings[name] = math.inf if is_infinite else as_float(f"{where}.{name}", settings[name])
    if settings[limit] <= 0:  # torch would zero the gradient, or reverse it
        raise ConfigError(
            f"{where}.{limit} must be positive, got {settings[limit]:g}. clip_grad=None turns clipping off."
        )
    return settings

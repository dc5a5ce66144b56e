"""Checks and converts the settings of an ordinary ``Runner`` config, before mmengine reads them."""

from __future__ import annotations

import dataclasses
from typing import Any

from mmengine import Config
from mmengine.device import get_device

from mmopt_plugin.core import (
    OptimizerSpec,
    ScalingRule,
)
from mmopt_plugin.errors import ConfigError, reject_near_misses
from mmopt_plugin.openmmlab.constructors import convert_for_default_constructor
from mmopt_plugin.openmmlab.runner_auto_lr import rule_to_add
from mmopt_plugin.openmmlab.wrapper_config import is_entry, read_wrapper_settings
from mmopt_plugin.values.readers import as_dict, convert

_REQUIRED_KEYS = ("model", "train_dataloader", "train_cfg", "optim_wrapper")
_OPTIONAL_KEYS = ("auto_lr", "param_scheduler", "custom_hooks", "custom_imports")
_CONSTRUCTOR_KEYS = ("optimizer", "constructor", "paramwise_cfg")
_NUMERIC_SECTIONS = (
    "train_dataloader",
    "val_dataloader",
    "train_cfg",
    "param_scheduler",
    "randomness",
    "auto_scale_lr",
)


def check_keys(cfg: Config) -> None:
    # A Runner config may hold variables of its own, so only a misspelling of an absent key is refused.
    absent = [key for key in (*_REQUIRED_KEYS, *_OPTIONAL_KEYS) if key not in cfg]
    reject_near_misses("config", [key for key in cfg if not _is_variant_of(key, absent)], absent)
    for key in _REQUIRED_KEYS:
        if cfg.get(key) is None:
            raise ConfigError(f"{key} is missing. A Runner config needs {', '.join(_REQUIRED_KEYS)}.")


def convert_runner_settings(cfg: Config) -> None:
    """Convert text in mmengine's own settings. What text means to a model or a dataset is theirs to say."""
    for key in _NUMERIC_SECTIONS:
        for section in _as_list(cfg.get(key)):
            for name, value in as_dict(key, section).items():
                # Only text: a pure-Python config cannot save a class that was written back.
                if any(isinstance(item, str) for item in _as_list(value)):
                    section[name] = convert(f"{key}.{name}", value, set())


def refuse_what_mmengine_crashes_on(cfg: Config) -> None:
    for scheduler in _as_list(cfg.get("param_scheduler")):
        settings = as_dict("param_scheduler", scheduler)
        if _name_of(settings.get("type")) == "LinearLR" and settings.get("start_factor") == 0:
            raise ConfigError("param_scheduler: LinearLR divides by start_factor, so use 1e-6 rather than 0.")
    wrapper_type = _name_of(as_dict("optim_wrapper", cfg.optim_wrapper).get("type"))
    if wrapper_type == "AmpOptimWrapper" and get_device() == "cpu":
        raise ConfigError("optim_wrapper.type: AmpOptimWrapper needs a GPU. On CPU, use 'OptimWrapper'.")


def convert_optimizer_settings(optim_wrapper: Any) -> None:
    """Convert and check ``optim_wrapper`` for mmengine's default constructor, which takes numbers only."""
    if "optimizer" not in as_dict("optim_wrapper", optim_wrapper):
        reject_near_misses("optim_wrapper", optim_wrapper, ["optimizer"])
        if not optim_wrapper.get("constructor"):
            cure = "With one for each child of the model, add constructor='ParamwiseConstructor'."
            is_several = any(map(is_entry, optim_wrapper.values()))
            raise ConfigError(f"optim_wrapper.optimizer is missing. {cure * is_several}".strip())
        return  # several optimizers, in a layout that only their own constructor knows
    if optim_wrapper.get("constructor") is None:
        optim_wrapper.pop("constructor", None)
    if _name_of(optim_wrapper.get("constructor", "")) not in ("", "DefaultOptimWrapperConstructor"):
        return
    convert_for_default_constructor(optim_wrapper)
    own = {key: value for key, value in optim_wrapper.items() if key not in _CONSTRUCTOR_KEYS}
    optim_wrapper.update({key: value for key, value in read_wrapper_settings(own).items() if key != "type"})


def check_momentum_schedulers(cfg: Config) -> None:
    """Refuse a momentum scheduler with CAME's three betas, since mmengine's unpack exactly two."""
    names = [_name_of(scheduler.get("type")) for scheduler in _as_list(cfg.get("param_scheduler"))]
    schedulers = [name for name in names if name.endswith("Momentum")]
    if not schedulers or not (optimizer := cfg.optim_wrapper.get("optimizer")):
        return
    arguments = (spec := OptimizerSpec.from_config(optimizer, "mmengine").without_zero()).signature.parameters
    if not spec.cls.__module__.startswith(("mmopt_plugin.", "came_pytorch.")) or "momentum" in arguments:
        return
    if "betas" not in arguments or len(arguments["betas"].default) != 2:
        raise ConfigError(
            f"param_scheduler: {schedulers[0]} needs an optimizer with momentum or exactly two betas, such "
            f"as AdamW, Lion or LARS. {_name_of(spec.asked_for)} has neither. If the scheduler is inherited "
            "from a base config, restate param_scheduler without it."
        )


def add_hooks(cfg: Config) -> ScalingRule | None:
    """Add our hooks to the config. One replaces ``auto_lr``, so that the saved config scales once too."""
    hooks = _as_list(cfg.get("custom_hooks"))
    present = [*hooks, *as_dict("default_hooks", cfg.get("default_hooks")).values()]
    by_name = {_name_of(hook.get("type")): hook for hook in present if isinstance(hook, dict)}
    scaling = None
    if hook := by_name.get("AutoScaleLRHook"):
        settings = {key: value for key, value in hook.items() if key not in ("type", "priority", "_scope_")}
        scaling = ScalingRule.from_config("AutoScaleLRHook", settings)
    if added := rule_to_add(cfg.pop("auto_lr", None), [scaling] if scaling else []):
        scaling = added
        hooks.append(dict(type="mmopt_plugin.AutoScaleLRHook", **dataclasses.asdict(scaling)))
    if scaling and (cfg.get("auto_scale_lr") or {}).get("enable"):
        raise ConfigError(
            "auto_lr and mmengine's auto_scale_lr would both scale the learning rate. Keep one."
        )
    hooks += [
        dict(type=f"mmopt_plugin.{name}") for name in ("HealthHook", "SafeResumeHook") if name not in by_name
    ]
    cfg.custom_hooks = hooks
    return scaling


def _is_variant_of(key: str, names: list[str]) -> bool:
    """Tell whether a key is a variable such as ``param_scheduler_2``, and so no typing mistake."""
    return any(key.startswith(f"{name}_") or key.endswith(f"_{name}") for name in names)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _name_of(registered: Any) -> str:
    return getattr(registered, "__name__", str(registered)).rpartition(".")[2]

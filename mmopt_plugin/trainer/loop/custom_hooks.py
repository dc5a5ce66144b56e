"""The user's own mmengine hooks."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.hooks import EarlyStoppingHook, Hook
from mmengine.registry import HOOKS
from mmengine.runner import get_priority

from mmopt_plugin.errors import ConfigError, did_you_mean
from mmopt_plugin.trainer.config.settings import TrainConfig

# Hooks that would work against the trainer's own, and what does their job here.
_REPLACED = {
    "AutoScaleLRHook": "auto_lr",
    "CheckpointHook": "save_model_steps",
    "EMAHook": "ema_rate",
    "ParamSchedulerHook": "lr_schedule",
    "SafeResumeHook": "--resume",
}


def build_custom_hooks(config: TrainConfig) -> list[Hook]:
    """Build the config's hooks, and refuse those that would not work with this trainer."""
    hooks = [_build(dict(settings)) for settings in config.custom_hooks or ()]
    if not config.dataset.holds_out and any(isinstance(hook, EarlyStoppingHook) for hook in hooks):
        raise ConfigError(
            "custom_hooks: EarlyStoppingHook has no held-out loss to watch, and would never stop the run. "
            "Set data.validation_share or data.validation_root."
        )
    return hooks


def _build(settings: dict[str, Any]) -> Hook:
    name = settings["type"]
    hook_class = HOOKS.get(name) if isinstance(name, str) else name
    if not isinstance(hook_class, type) or not issubclass(hook_class, Hook):
        hint = did_you_mean(name, HOOKS.module_dict)
        raise ConfigError(f"custom_hooks: no hook is called {name!r}; is it in custom_imports? {hint}")
    for base in hook_class.__mro__:
        if base.__name__ == "HealthHook":
            raise ConfigError("custom_hooks: leave out HealthHook, whose work this trainer always does.")
        if base.__name__ in _REPLACED:
            raise ConfigError(f"custom_hooks: use {_REPLACED[base.__name__]} in place of {base.__name__}.")
    priority = settings.pop("priority", None)
    try:
        hook = HOOKS.build(settings)
        if priority is not None:
            hook.priority = get_priority(priority)
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"custom_hooks: {hook_class.__name__}: {error}") from error
    return hook


def check_additions(added: Mapping[str, Any]) -> None:
    """Refuse what a hook has put into a checkpoint, if the checkpoint would no longer load."""
    for key, value in added.items():
        torch.save(value, file := io.BytesIO())
        try:
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except pickle.UnpicklingError as error:
            raise ConfigError(
                f"custom_hooks: a hook saves {key!r}, which must hold only tensors and plain values."
            ) from error

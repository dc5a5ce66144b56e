"""PixArt's and Sana's learning-rate schedules."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sized
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from mmopt_plugin import log
from mmopt_plugin.config.errors import ConfigError, reject_near_misses, reject_unknown
from mmopt_plugin.config.values import as_choice, as_dict, as_float, as_int

_WARM_UP = ("num_warmup_steps", "warmup_ratio")
SCHEDULE_ARGUMENTS = {
    "constant": _WARM_UP,
    "cosine": (*_WARM_UP, "min_lr_ratio"),
    "cosine_decay_to_constant": (*_WARM_UP, "num_decay"),
}


def _warm_up_then_decay(step: int, *, warmup_steps: int, decay_end: int, final: float) -> float:
    if step < warmup_steps:
        return step / warmup_steps
    if step >= decay_end:
        return final
    progress = (step - warmup_steps) / (decay_end - warmup_steps)
    return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2


def lr_factor(
    name: str, args: Any, total_steps: int, lr_scale_ratio: float, accumulation: int = 1
) -> Callable[[int], float]:
    """The schedule as a function from the number of updates so far to a multiple of the learning rate.

    ``accumulation`` is how many of the ``total_steps`` make one update, where those count batches.
    """
    name = as_choice("lr_schedule", name, SCHEDULE_ARGUMENTS)
    args = _given(args)
    reject_unknown(f"lr_schedule_args (for {name!r})", args, SCHEDULE_ARGUMENTS[name])
    warmup_steps = as_int("lr_schedule_args.num_warmup_steps", args.get("num_warmup_steps", 0), minimum=0)
    if "warmup_ratio" in args:
        warmup_share = as_float("lr_schedule_args.warmup_ratio", args["warmup_ratio"], minimum=0, maximum=1)
        if warmup_steps:
            raise ConfigError(
                f"lr_schedule_args has both warmup_ratio and num_warmup_steps={warmup_steps}, perhaps from a "
                "base config. Set one of them to None."
            )
        warmup_steps = math.ceil(round(warmup_share * total_steps / accumulation, 6))

    if name == "constant":
        decay_end, final = 0, 1.0
    elif name == "cosine":
        floor = as_float("lr_schedule_args.min_lr_ratio", args.get("min_lr_ratio", 0), minimum=0, maximum=1)
        decay_end, final = total_steps, floor
    else:
        share = as_float("lr_schedule_args.num_decay", args.get("num_decay", 0.667))
        if not 0 <= share <= 1:
            raise ConfigError(f"lr_schedule_args.num_decay is a share of the run, 0 to 1, got {share}.")
        ratio = as_float("lr_scale_ratio", lr_scale_ratio)
        if ratio < 1:
            raise ConfigError(
                f"lr_schedule {name!r} decays to the unscaled lr, so it needs an lr_scale_ratio of at "
                f"least 1, got {ratio:.6g}. Lower auto_lr.base_batch_size or choose another schedule."
            )
        decay_end, final = int(total_steps * share), 1 / ratio
    return functools.partial(_warm_up_then_decay, warmup_steps=warmup_steps, decay_end=decay_end, final=final)


def build_lr_scheduler(
    config: Any, optimizer: Optimizer, train_dataloader: Sized, lr_scale_ratio: float = 1.0
) -> LambdaLR:
    """Build the schedule that ``config.lr_schedule`` and ``config.lr_schedule_args`` describe.

    Each schedule rises linearly from 0 over ``num_warmup_steps``, or over the share ``warmup_ratio`` of the
    run's updates. With ``N = len(train_dataloader) * config.num_epochs``, ``"constant"`` then stays at the
    optimizer's lr, ``"cosine"`` falls to ``min_lr_ratio`` (by default 0) times that at step ``N``, and
    ``"cosine_decay_to_constant"`` falls to ``lr / lr_scale_ratio`` at step ``int(N * num_decay)`` and stays
    there. As in PixArt, ``N`` counts batches, so with ``config.gradient_accumulation_steps`` a cosine stops
    early, and a warning says where.

    Args:
        config: a dict, ``Config`` or dataclass with these keys, at the top or under ``train``.
        optimizer: the optimizer to schedule.
        train_dataloader: only its length is used.
        lr_scale_ratio: what :func:`auto_scale_lr` returned.

    Example:
        >>> import torch
        >>> optimizer = torch.optim.SGD(torch.nn.Linear(4, 4).parameters(), lr=0.1)
        >>> config = dict(lr_schedule="constant", lr_schedule_args=dict(num_warmup_steps=2))
        >>> scheduler = build_lr_scheduler(config, optimizer, range(100))
        >>> optimizer.step()
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.05]
    """
    settings = _settings_of(config)
    if "lr_schedule" not in settings and settings.get("train") is not None:
        settings = {**settings, **_settings_of(settings["train"])}
    keys = ("lr_schedule", "lr_schedule_args", "num_epochs")
    if not all(key in settings for key in keys):
        reject_near_misses("config", settings, keys)
    if "lr_schedule" not in settings:
        raise ConfigError(f"The config has no lr_schedule. Valid: {', '.join(SCHEDULE_ARGUMENTS)}.")

    name = as_choice("lr_schedule", settings["lr_schedule"], SCHEDULE_ARGUMENTS)
    args, total_steps, accumulation = _given(settings.get("lr_schedule_args")), 0, 1
    if name != "constant" or args.get("warmup_ratio"):  # otherwise a stream of unknown length will do
        total_steps = len(train_dataloader) * as_int("num_epochs", settings.get("num_epochs"), minimum=1)
    with contextlib.suppress(ConfigError):  # the script's own setting, which it may keep in any form
        accumulation = as_int(
            "gradient_accumulation_steps", settings.get("gradient_accumulation_steps"), minimum=1
        )
    factor = lr_factor(name, args, total_steps, lr_scale_ratio, accumulation)
    if name != "constant":
        _warn_if_cut_short(name, factor, total_steps, accumulation)
    return LambdaLR(optimizer, factor)


def _given(args: Any) -> dict[str, Any]:
    return {key: value for key, value in as_dict("lr_schedule_args", args).items() if value is not None}


def _warn_if_cut_short(name: str, factor: Callable[[int], float], batches: int, steps: int) -> None:
    updates = math.ceil(batches / steps)
    if factor(updates) != factor(batches):
        log.warn(
            f"lr_schedule {name!r} spans {batches} batches, as PixArt's does, but with "
            f"gradient_accumulation_steps={steps} accelerate steps it only {updates} times. The run will end "
            f"at {factor(updates):.2f} of the peak lr, not at {factor(batches):.2f}. For the whole schedule, "
            f"give build_lr_scheduler range(len(train_dataloader) // {steps}) as the loader, and a config "
            "without gradient_accumulation_steps."
        )


def _settings_of(config: Any) -> dict[str, Any]:
    if hasattr(config, "items"):
        return dict(config.items())
    return {name: getattr(config, name, None) for name in dir(config) if not name.startswith("_")}

"""Learning-rate schedules: PixArt's and Sana's, and one whose cool-down can start at any checkpoint."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from mmopt_plugin import log
from mmopt_plugin.errors import ConfigError, reject_near_misses, reject_unknown
from mmopt_plugin.values.readers import as_choice, as_dict, as_float, as_int

_WARM_UP = ("num_warmup_steps", "warmup_ratio")
WSD = "warmup_stable_decay"
_COOL_DOWN_SHARE = 0.1  # of the run, by default
SCHEDULE_ARGUMENTS = {
    "constant": _WARM_UP,
    "cosine": (*_WARM_UP, "min_lr_ratio"),
    "cosine_decay_to_constant": (*_WARM_UP, "num_decay"),
    WSD: (*_WARM_UP, "min_lr_ratio", "decay_start", "num_decay_steps"),
}


def _warm_up_then_decay(
    step: int, *, warmup_steps: int, decay_end: int, final: float, gain: float = 1
) -> float:
    if step < warmup_steps:
        return step / warmup_steps
    if step >= decay_end:
        return final
    progress = (step - warmup_steps) / (decay_end - warmup_steps)
    return final + gain * (1 - final) * (1 + math.cos(math.pi * progress)) / 2


class _CoolDown(NamedTuple):
    """A linear fall from the share ``top`` of the lr. Until a resume, it may have no ``start``."""

    start: int | None
    end: int
    length: int | None
    final: float
    top: float = 1.0

    def resumed(self, step: int, share: float, saved: Sequence[Any] | None) -> _CoolDown:
        """Return the line from a checkpoint's share of the lr. One that has begun, as ``saved``, goes on."""
        begun = _CoolDown(*saved) if saved and saved[0] is not None and saved[0] < step else None
        end = self.end
        if self.start is None and self.length:
            end = (begun.start if begun else step) + self.length  # type: ignore[operator]
        if begun and (begun.end, begun.final) == (end, self.final):
            return begun
        if self.start is not None and step < self.start:
            return self
        return self._replace(start=step, end=max(end, step), top=max(share, self.final))


def _warm_up_stable_decay(step: int, *, warmup_steps: int, cool_down: _CoolDown) -> float:
    start, end, _, final, top = cool_down
    if step < warmup_steps:
        return step / warmup_steps
    if start is None or step < start:
        return 1.0
    return final + (top - final) * (end - step) / (end - start) if step < end else final


def _cool_down(args: dict[str, Any], total_steps: int, per_update: int, final: float) -> _CoolDown:
    """Read a cool-down, whose settings count updates, into the scheduler's steps."""
    start, length = args.get("decay_start"), args.get("num_decay_steps")
    if length is not None:
        length = as_int("lr_schedule_args.num_decay_steps", length, minimum=1) * per_update
    if start in ("resume", -1):  # Sana's loader takes only whole numbers here
        return _CoolDown(None, total_steps, length, final)
    if start is None:
        start = total_steps - (length or math.ceil(_COOL_DOWN_SHARE * total_steps))
    else:
        start = as_int('lr_schedule_args.decay_start (a step, or "resume")', start, minimum=0) * per_update
    return _CoolDown(start, start + length if length else total_steps, length, final)


def _resumed(
    factor: functools.partial[float], step: int, share: float, saved: Sequence[Any] | None
) -> functools.partial[float]:
    """Return the schedule with its cool-down going on from a checkpoint's share of the lr."""
    if step < factor.keywords["warmup_steps"]:
        step, share = factor.keywords["warmup_steps"], 1.0
    return functools.partial(factor, cool_down=factor.keywords["cool_down"].resumed(step, share, saved))


def lr_factor(
    name: str,
    args: Any,
    total_steps: int,
    lr_scale_ratio: float,
    steps_per_update: int = 1,
    resumed_at: tuple[int, float, Any] | None = None,
) -> functools.partial[float]:
    """Return the schedule as a function from the steps so far to a multiple of the learning rate.

    ``resumed_at`` has a checkpoint's steps, the multiple that it had there, and its cool-down.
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
        warmup_steps = math.ceil(round(warmup_share * total_steps, 6))

    floor = as_float("lr_schedule_args.min_lr_ratio", args.get("min_lr_ratio", 0), minimum=0, maximum=1)
    if name == WSD:
        cool_down = _cool_down(args, total_steps, steps_per_update, floor)
        if cool_down.start is not None:
            cool_down = cool_down._replace(start=max(cool_down.start, warmup_steps))
        factor = functools.partial(_warm_up_stable_decay, warmup_steps=warmup_steps, cool_down=cool_down)
        return _resumed(factor, *resumed_at) if resumed_at else factor
    if name == "constant":
        decay_end, final = 0, 1.0
    elif name == "cosine":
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
    run's ``N`` steps. ``"constant"`` then stays at the optimizer's lr, ``"cosine"`` falls to ``min_lr_ratio``
    (by default 0) times that at step ``N``, and ``"cosine_decay_to_constant"`` falls to
    ``lr / lr_scale_ratio`` at step ``int(N * num_decay)`` and stays there.

    ``"warmup_stable_decay"`` stays at the lr, and then falls linearly to ``min_lr_ratio`` times it. That
    cool-down takes ``num_decay_steps`` updates, and begins at the update ``decay_start``, or with
    ``decay_start="resume"`` or -1 at the checkpoint that is loaded. Without the one or the other it ends
    with the run, and without both it takes the last tenth.

    ``N`` is ``len(train_dataloader) * config.num_epochs``, corrected to the number of times that the
    scheduler is stepped: once for every ``config.gradient_accumulation_steps`` batches, and under accelerate
    that often for each process. A run that was saved on PixArt's longer curve decays from the lr that it has.

    Args:
        config: a dict, ``Config`` or dataclass with these keys, at the top or under ``train``.
        optimizer: the optimizer to schedule.
        train_dataloader: gives the batches in an epoch, and tells whether they are one process's share.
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
    args, batches, steps = _given(settings.get("lr_schedule_args")), 0, 0
    has_own_end = name == "constant" or {"decay_start", "num_decay_steps"} <= args.keys()
    if not has_own_end or args.get("warmup_ratio"):  # otherwise a stream of unknown length will do
        epochs, accumulation = as_int("num_epochs", settings.get("num_epochs"), minimum=1), 1
        with contextlib.suppress(ConfigError):  # the script's own setting, which it may keep in any form
            key = "gradient_accumulation_steps"
            accumulation = as_int(key, settings.get(key), minimum=1)
        batches, steps = len(train_dataloader) * epochs, _count_steps(train_dataloader, epochs, accumulation)
    factor = lr_factor(name, args, steps, lr_scale_ratio, _steps_per_update(train_dataloader))
    if name == WSD:
        return _CoolingLR(optimizer, factor)
    return LambdaLR(optimizer, factor) if steps == batches else _RecountedLR(optimizer, factor)


def _processes() -> int | None:
    """Return the number of accelerate's processes, if it is in use."""
    state = sys.modules.get("accelerate.state")
    return state.AcceleratorState().num_processes if state and state.is_initialized() else None


def _steps_per_update(loader: Any) -> int:
    """Count a scheduler's steps in an update. accelerate takes one for each batch of a process's own."""
    parts = (loader, *(getattr(loader, name, None) for name in ("batch_sampler", "sampler", "dataset")))
    return 1 if any(getattr(part, "split_batches", False) for part in parts) else _processes() or 1


def _count_steps(loader: Sized, epochs: int, accumulation: int) -> int:
    """Count how often the run steps its scheduler."""
    if (processes := _processes()) is None:
        return math.ceil(len(loader) * epochs / accumulation)
    if getattr(loader, "_is_accelerate_prepared", False):
        batches = len(loader)
    elif processes > 1 and _samples_one_share(loader, processes):
        return processes * math.ceil(len(loader) * epochs / accumulation)
    else:
        batches = math.ceil(len(loader) / processes)
    # Its loaders end an epoch with an update.
    return _steps_per_update(loader) * math.ceil(batches / accumulation) * epochs


def _samples_one_share(loader: Any, processes: int) -> bool:
    """Tell whether the loader splits the data itself, as Sana's does, and so never goes to accelerate."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    return isinstance(sampler, Sized) and len(sampler) <= math.ceil(len(loader.dataset) / processes)


def _saved_share(scheduler: LambdaLR, default: float) -> float:
    pairs = zip(scheduler.get_last_lr(), scheduler.base_lrs, strict=True)
    return next((float(lr / base) for lr, base in pairs if base), default)


class _CoolingLR(LambdaLR):
    """A schedule whose cool-down goes on from the lr of the checkpoint that is loaded."""

    def __init__(self, optimizer: Optimizer, factor: functools.partial[float]) -> None:
        super().__init__(optimizer, factor)
        self._as_configured = factor

    def state_dict(self) -> dict[str, Any]:
        state = {key: value for key, value in super().state_dict().items() if key != "_as_configured"}
        factor: Any = self.lr_lambdas[0]
        return {**state, "cool_down": list(factor.keywords["cool_down"])}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        saved = vars(self).pop("cool_down", None)
        factor = _resumed(self._as_configured, self.last_epoch, _saved_share(self, 1.0), saved)
        self.lr_lambdas = [factor] * len(self.lr_lambdas)
        start, end, _, final, _ = factor.keywords["cool_down"]
        log.logger.info(
            f"The lr cools down to {final:g} of its peak from the scheduler's step {start:,} to {end:,}. "
            f"It has taken {self.last_epoch:,}."
        )


class _RecountedLR(LambdaLR):
    """A schedule whose length is not PixArt's, so that a checkpoint's lr may lie off its curve."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        curve: Any = self.lr_lambdas[0]
        factor, step = _with_gain(curve, 1), self.last_epoch
        planned, final = factor(step), factor.keywords["final"]
        saved = _saved_share(self, planned)
        if not math.isclose(saved, planned):
            if step >= factor.keywords["warmup_steps"] and min(saved, planned) > final:
                factor = _with_gain(curve, (saved - final) / (planned - final))
                outcome = f"It decays from there, and reaches {final:.3g} with the schedule."
            else:
                outcome = "It follows the schedule from the next step on."
            log.warn(
                f"The checkpoint's lr is {saved:.3g} of the peak, where the schedule has {planned:.3g}: the "
                f"run began with a schedule of another length. {outcome}"
            )
        self.lr_lambdas = [factor] * len(self.lr_lambdas)


def _with_gain(curve: functools.partial[float], gain: float) -> functools.partial[float]:
    return functools.partial(curve.func, **{**curve.keywords, "gain": gain})


def _given(args: Any) -> dict[str, Any]:
    return {key: value for key, value in as_dict("lr_schedule_args", args).items() if value is not None}


def _settings_of(config: Any) -> dict[str, Any]:
    if hasattr(config, "items"):
        return dict(config.items())
    return {name: getattr(config, name, None) for name in dir(config) if not name.startswith("_")}

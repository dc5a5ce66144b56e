"""Judges a run's updates, for ``HealthHook`` and for our trainer alike."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from mmengine.hooks import Hook, LoggerHook
from torch import Tensor

from mmopt_plugin.building.model_walk import unwrap
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.optim_wrapper import weights_of, wrappers_of
from mmopt_plugin.openmmlab.schedules import Schedule
from mmopt_plugin.state.sharding import local

_SAMPLE_SIZE = 1024  # elements of each tensor
_SETTLING_STEPS = 20  # the first updates of most optimizers are not their usual ones
_LOW_LINES_IN_A_ROW = 2
# GradScaler halves its scale of 2**16 at each skipped update, so fp16 may need many to settle.
_MAX_SKIPPED_IN_A_ROW = 25


class Diverged(ConfigError):
    """The loss, the gradient or the weights stay non-finite."""


class Skip(NamedTuple):
    """An update that left out some or all of the weights, since their gradient was not finite."""

    in_a_row: int
    warning: str | None  # for the log, if the run goes on
    error: str  # if it does not
    is_fatal: bool = False  # however few there were in a row


class HealthMonitor(Hook):
    """Logs the size of the updates, warns of an lr that is far off, and stops a run that keeps skipping.

    A subclass says which updates were skipped. Only the last update before each log line is measured, and no
    bit of the training changes. Sizes are sums of absolute values: stochastic rounding leaves those unbiased,
    where it would make a small update's 2-norm several times too large.
    """

    # What a subclass may know better.
    healthy_range: tuple[float, float] | None = None
    _model: torch.nn.Module | None = None  # whose names the weights go by, if not the Runner's
    _is_pretrained = False
    _max_norm: float | None = None  # of a model that clips by itself

    def __init__(self) -> None:
        self.skipped_steps = Counter[str]()  # by wrapper
        self._samples: dict[str, dict[Tensor, Tensor]] = {}  # by wrapper, during an update that is measured
        self._counts: dict[str, int] = {}  # each wrapper's backward passes before this iteration
        self._lrs: dict[str, float] = {}
        self._clippable = 0  # updates since the last log line
        self._worst: dict[str, str] = {}
        self._low_lines = Counter[str]()
        self._has_moved: set[str] = set()  # by a healthy amount. Later, small updates may mean convergence
        self._has_warned = False

    def before_train(self, runner: Any) -> None:
        named = unwrap(self._model or runner.model).named_parameters()
        self._names: dict[Tensor, str] = {weight: name for name, weight in named}
        self._wrappers = wrappers_of(runner)
        self._loggers = [hook for hook in runner.hooks if isinstance(hook, LoggerHook)]
        self._peak_lrs: dict[str, float] = {}
        self._first_sizes: dict[str, float] = {}
        for name, wrapper in self._wrappers.items():
            lrs = Schedule(runner, name).unscheduled("lr", wrapper.optimizer.param_groups)
            self._peak_lrs[name] = max(lrs)
            if samples := samples_of(wrapper.optimizer):
                self._first_sizes[name] = float(_sums(samples)[:, 1].sum())
            self._log(runner, name, skipped_steps=self.skipped_steps[name])
        if runner.iter:
            self._has_moved.update(self._wrappers)
        # mmengine logs the norms of all wrappers under one name, so they can be told only by one limit.
        self._clipping = {name: self._max_norm or _max_norm(each) for name, each in self._wrappers.items()}
        limits = set(filter(None, self._clipping.values()))
        self._max_norm = limits.pop() if len(limits) == 1 else None

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        for name, wrapper in self._wrappers.items():
            self._counts[name] = wrapper.inner_count
            coming = range(batch_idx, batch_idx + wrapper._accumulative_counts)
            if wrapper.should_sync() and any(self._has_log_line(runner, index) for index in coming):
                self._samples[name] = samples_of(wrapper.optimizer)
                self._lrs[name] = max(float(group["lr"]) for group in wrapper.optimizer.param_groups)

    def after_train_iter(self, runner: Any, batch_idx: int, **_: Any) -> None:
        for name, wrapper in self._wrappers.items():
            before = self._samples.pop(name, None)
            if wrapper.inner_count != self._counts[name] and wrapper.should_update():
                self._clippable += bool(self._clipping[name])
                self._after_update(runner, name, before)
            if self._has_log_line(runner, batch_idx) and (lr := _real_lr(wrapper.optimizer)) is not None:
                self._log(runner, name, lr=lr)
        if self._has_log_line(runner, batch_idx):
            self._log_clipped_share(runner)

    def _after_update(self, runner: Any, name: str, before: Mapping[Tensor, Tensor] | None) -> None:
        """Measure and count one update. ``before`` has samples of the weights, if this update is measured."""
        if before:
            self._log_update_ratio(runner, name, before)
        if skip := self._last_skip(runner, name):
            self.skipped_steps[name] += 1
            self._log(runner, name, skipped_steps=self.skipped_steps[name])
            if skip.is_fatal or skip.in_a_row >= _MAX_SKIPPED_IN_A_ROW:
                raise Diverged(skip.error)
            if skip.warning:
                runner.logger.warning(skip.warning)

    def _last_skip(self, runner: Any, name: str) -> Skip | None:
        """Return what that wrapper's last update left out, if anything. It is called once for each update."""
        raise NotImplementedError

    def _log_update_ratio(self, runner: Any, name: str, before: Mapping[Tensor, Tensor]) -> None:
        moved, size = _sums(before).unbind(1)
        ratio, each = float(moved.sum() / size.sum()), (moved / size).nan_to_num(0)
        if not math.isfinite(ratio):
            return
        self._log(runner, name, update_ratio=ratio, max_update_ratio=float(each.max()))
        if not ratio:  # skipped, or at an lr of 0
            return
        worst = self._name_of(list(before)[int(each.argmax())])
        if worst != self._worst.get(name):
            self._worst[name] = worst
            runner.logger.info(f"The largest update_ratio, {each.max():.1e}, is now that of {worst}.")
        if self._lrs[name] and runner.iter >= _SETTLING_STEPS and not self._has_warned:
            # An lr that is far too high soon inflates the weights, which would make its ratio look healthy.
            first_size = self._first_sizes.get(name) or float(size.sum())
            self._warn_if_out_of_range(runner, name, float(moved.sum()) / first_size)

    def _warn_if_out_of_range(self, runner: Any, name: str, ratio: float) -> None:
        updates = runner.max_iters / self._wrappers[name]._accumulative_counts
        low, high = self.healthy_range or _healthy_range(updates, self._is_pretrained)
        if ratio >= low:
            self._has_moved.add(name)
        at_peak = ratio * max(self._peak_lrs[name] / self._lrs[name], 1)  # a warm-up is meant to be slow
        is_low = at_peak < low and name not in self._has_moved
        self._low_lines[name] = self._low_lines[name] + 1 if is_low else 0
        if ratio > high or self._low_lines[name] == _LOW_LINES_IN_A_ROW:
            self._has_warned = True
            runner.logger.warning(
                f"Step {runner.iter + 1}: an update moves the weights{name and f' of {name}'} by {ratio:.1e} "
                f"of the size that they began with, outside the healthy range of {low:.2g} to {high:.2g}. "
                f"The lr is probably too {'high' if ratio > high else 'low'}."
            )

    def _log_clipped_share(self, runner: Any) -> None:
        updates, self._clippable = self._clippable, 0
        norms = runner.message_hub.log_scalars.get("train/grad_norm")
        if updates and self._max_norm and norms is not None:
            self._log(runner, "", clipped=float((norms.data[0][-updates:] > self._max_norm).mean()))

    def _has_log_line(self, runner: Any, index: int) -> bool:
        """Return whether a ``LoggerHook`` writes a line after that batch."""
        loader = runner.train_dataloader
        return any(
            self.every_n_inner_iters(index, hook.interval)
            or (self.end_of_epoch(loader, index) and (not hook.ignore_last or len(loader) <= hook.interval))
            for hook in self._loggers
        )

    def _name_of(self, weight: Tensor) -> str:
        return self._names.get(weight) or f"a weight of shape {tuple(weight.shape)}"

    @staticmethod
    def _log(runner: Any, name: str, **scalars: float) -> None:
        for key, value in scalars.items():
            runner.message_hub.update_scalar(f"train/{name and name + '.'}{key}", value)


def _healthy_range(updates: float, is_pretrained: bool) -> tuple[float, float]:
    """Return the lowest and the highest update ratio that get no warning.

    docs/training.md has the measurements. A longer run can go as far in smaller steps.
    """
    return min(1e-3, 1 / updates) / (100 if is_pretrained else 1), 0.05


@torch.no_grad()
def samples_of(optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor]:
    """Return a sample of each weight that trains, from this process's own shard."""
    trained = (weight for weight in weights_of(optimizer) if weight.requires_grad)
    return {weight: _sample(weight) for weight in trained if local(weight).numel()}


def _sample(weight: Tensor) -> Tensor:
    values = local(weight)
    return values.take(_places(values.numel(), values.device))


@functools.lru_cache(256)
def _places(count: int, device: torch.device) -> Tensor:
    """Return the indices to sample in a tensor of ``count`` elements.

    Steps of the golden ratio spread over rows and columns alike, and draw no random number.
    """
    stride = next(n for n in range(int(0.618 * count), count + 1) if math.gcd(n, count) == 1)
    return torch.arange(min(count, _SAMPLE_SIZE), device=device) * stride % count


@torch.no_grad()
def _sums(before: Mapping[Tensor, Tensor]) -> Tensor:
    """Estimate the size of each tensor's update, and its own size. It waits for the device once."""
    device = next(iter(before.values())).device
    pairs = [torch.stack([old, _sample(weight)]).to(device) for weight, old in before.items()]
    on_the_host = torch.cat(pairs, 1).cpu().split([pair.shape[1] for pair in pairs], 1)
    sums = []
    for weight, pair in zip(before, on_the_host, strict=True):
        old, new = pair.to(torch.promote_types(pair.dtype, torch.float64)).nan_to_num(0, 0, 0)
        size = max(old.abs().mean(), new.abs().mean())  # some weights start at 0
        sums.append(torch.stack([(new - old).abs().mean(), size]) * weight.numel())
    return torch.stack(sums)


def _max_norm(wrapper: Any) -> float | None:
    return getattr(wrapper, "max_norm", None) or (wrapper.clip_grad_kwargs or {}).get("max_norm")


def _real_lr(optimizer: torch.optim.Optimizer) -> float | None:
    """Return the first group's real lr, for an optimizer whose ``lr`` is only a factor of it."""
    group = optimizer.param_groups[0]
    if "d" in group and group.keys() & {"d0", "growth_rate"}:  # Prodigy and D-Adaptation
        return float(group["d"] * group["lr"])
    return float(group["scheduled_lr"]) if "scheduled_lr" in group else None  # schedule-free's own warm-up

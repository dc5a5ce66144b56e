"""The exponential moving average of the weights that train."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from mmopt_plugin import gather_state_dict
from mmopt_plugin.core import Shard, is_dtensor, local
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.loop.checkpoints import Checkpoint, up_to_date
from mmopt_plugin.trainer.loop.offloading import OffloadedAverages

_SETTLED = 10  # updates, after which their time is no longer that of starting up


@contextlib.contextmanager
def restored_afterwards(weights: Iterable[Tensor]) -> Iterator[None]:
    """Keep the weights in the CPU's memory, and put them back bit for bit. It needs ``no_grad``."""
    kept = [(weight, weight.to("cpu", copy=True)) for weight in weights]
    try:
        yield
    finally:
        for weight, values in kept:
            weight.copy_(values)


class WeightAverage(Hook):
    """Keeps the moving average in fp32, since in bf16 a step of 1 − 0.9999 would round to nothing.

    Each process averages its own shards.
    """

    @torch.no_grad()
    def __init__(self, weights: Mapping[str, Tensor], config: TrainConfig) -> None:
        self._weights = weights
        self._momentum = 1 - (config.ema_rate or 0)
        self._every = config.ema_every
        device = next(iter(weights.values())).device
        home = "cpu" if config.ema_device == "cpu" else device
        self._averages = [weight.to(home, copy=True).float().contiguous() for weight in self._local_weights()]
        is_offloaded = self._averages[0].device != device
        self._offloaded = OffloadedAverages(self._averages, self._local_weights()) if is_offloaded else None
        self._has_warned = False
        self._steps = 0
        self._share = 0.0  # of the weights in the next update, for all the steps since the last one

    @torch.no_grad()
    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        # The rate starts low, or a short run's average would be little but its first weights.
        share = max(self._momentum, 9 / (10 + self._steps)) if self._steps else 1.0
        self._share = share + (1 - share) * self._share
        self._steps += 1
        if self._steps > 1 and self._steps % self._every and not self.is_last_train_iter(runner):
            return
        if self._offloaded:
            if (
                self._offloaded.is_busy
                and self._steps > _SETTLED * self._every
                and not self._has_warned
                and not self.is_last_train_iter(runner)
            ):
                self._has_warned = True
                runner.logger.warning("The GPU waits for the moving average on the CPU. Raise ema_every.")
            self._offloaded.start(self._local_weights(), self._share)
        else:
            for average, weight in zip(self._averages, self._local_weights(), strict=True):
                average.lerp_(weight.float(), self._share)
        self._share = 0.0

    @contextlib.contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        """Put the up-to-date average into the model within the context.

        The average itself stays as it is, or the result would depend on how often the run looks at it.
        """
        with torch.no_grad(), restored_afterwards(weights := self._local_weights()):
            for weight, average in zip(weights, self._current(), strict=True):
                weight.copy_(up_to_date(average, weight, self._share))
            yield

    def gather(self) -> Checkpoint:
        """Return its part of a checkpoint. Every process calls this together."""
        averages = {}
        for (name, weight), average in zip(self._weights.items(), self._current(), strict=True):
            if is_dtensor(weight):
                average = Shard.of(weight).wrap(average.to(weight.device), tuple(weight.shape))
            averages[name] = gather_state_dict(average)
        owed = {"ema_share": self._share} if self._share else {}
        return {"ema_state_dict": averages, "ema_steps": self._steps, **owed}

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        saved = {**checkpoint["state_dict"], **checkpoint.get("ema_state_dict", {})}
        for (name, weight), average in zip(self._weights.items(), self._averages, strict=True):
            average.copy_(Shard.of(weight).take(saved[name]))
        self._steps, self._share = checkpoint.get("ema_steps", 0), checkpoint.get("ema_share", 0.0)

    def _local_weights(self) -> list[Tensor]:
        return [local(weight) for weight in self._weights.values()]

    def _current(self) -> list[Tensor]:
        if self._offloaded:
            self._offloaded.finish()
        return self._averages

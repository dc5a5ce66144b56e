"""One optimizer update, which is one iteration of mmengine's loop.

Accumulation happens inside it, so that logs, schedule, EMA and checkpoints all count updates.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import all_reduce
from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmopt_plugin.safety.processes import local_device
from mmopt_plugin.safety.stopping import StopRequest
from mmopt_plugin.state.sharding import whole
from mmopt_plugin.trainer.config import TrainConfig
from mmopt_plugin.trainer.data.batches import Batch
from mmopt_plugin.trainer.loop.parallel import replicate
from mmopt_plugin.trainer.loop.state import TrainingState
from mmopt_plugin.trainer.models.objectives import DiffusionModel


def autocast(config: TrainConfig) -> torch.autocast:
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(config.mixed_precision)
    return torch.autocast(local_device().type, dtype, enabled=dtype is not None)


class Updater(nn.Module):
    """The Runner's model. Skips an update whose gradient is not finite, and waits for the device once.

    It scales and clips by itself: mmengine's ``AmpOptimWrapper`` needs a GPU and waits several times, and its
    clipping logs one shard's norm under FSDP2.
    """

    def __init__(self, model: DiffusionModel, state: TrainingState, stop: StopRequest) -> None:
        super().__init__()
        config = state.config
        self.transformer = model.transformer  # for custom hooks
        is_replicated = dist.is_initialized() and not (config.use_fsdp or config.step_in_backward)
        self.model = replicate(model) if is_replicated else model
        self.config = config
        self.stop = stop
        self.scaler = state.scaler
        self.has_skipped = False  # the last update
        # Under no_sync, DDP would allocate gradients beside its buckets, unless they are its buckets already.
        self._keeps_gradients = is_replicated and config.gradient_accumulation_steps > 1
        self._has_gradients = False

    def train_step(self, batches: list[Batch], optim_wrapper: OptimWrapper) -> dict[str, float]:
        optimizer = optim_wrapper.optimizer
        if self._keeps_gradients and not self._has_gradients:
            self._move_gradients_into_buckets(batches[0], optim_wrapper)
        bad = optimizer.nonfinite_count if self.config.step_in_backward else 0
        loss = self._forward_and_backward(batches, optim_wrapper)
        all_reduce(loss, op="mean")
        if self.config.step_in_backward:
            optim_wrapper.step()
            norm = torch.full_like(loss, math.nan if optimizer.nonfinite_count > bad else 0)
        else:
            self.scaler.unscale_(optimizer)
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            norm = whole(nn.utils.clip_grad_norm_(weights, self.config.gradient_clip or math.inf))

        loss, norm, signal = torch.stack([loss, norm.float(), self.stop.poll(loss.device)]).tolist()
        self.stop.agreed = int(signal)
        self.has_skipped = not math.isfinite(norm)
        if not (self.has_skipped or self.config.step_in_backward):
            optim_wrapper.step()  # the scaler's own step would wait, to learn what the norm has told
        self.scaler.update()
        optimizer.zero_grad(set_to_none=not self._keeps_gradients)
        return {"loss": loss, "grad_norm": norm}

    def _forward_and_backward(self, batches: list[Batch], optim_wrapper: OptimWrapper) -> Any:
        total = torch.zeros((), device=local_device())
        for batch in batches:
            # FSDP2 reduces after every micro-batch, which keeps the gradients sharded.
            is_local = isinstance(self.model, DistributedDataParallel) and batch is not batches[-1]
            with self.model.no_sync() if is_local else contextlib.nullcontext():
                loss = self._loss(batch) / len(batches)
                optim_wrapper.backward(self.scaler.scale(loss))
            total += loss.detach()
        return total

    def _loss(self, batch: Batch) -> Tensor:
        with autocast(self.config):
            return self.model(batch.to(local_device()))

    def _move_gradients_into_buckets(self, batch: Batch, optim_wrapper: OptimWrapper) -> None:
        """DDP does that in a pass that reduces. It is thrown away, so that every step sums alike."""
        device = local_device()
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            self._loss(batch).backward()
        optim_wrapper.optimizer.zero_grad(set_to_none=False)
        self._has_gradients = True

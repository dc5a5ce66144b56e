"""One optimizer update, which is one iteration of mmengine's loop.

Accumulation happens inside it, so that logs, schedule, EMA and checkpoints all count updates.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import all_reduce
from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmopt_plugin import step_in_backward
from mmopt_plugin.core import local, whole
from mmopt_plugin.openmmlab.optim_wrapper import skipped_in_a_row, weights_of
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.batches import Batch
from mmopt_plugin.trainer.loop.parallel import replicate
from mmopt_plugin.trainer.loop.state import TrainingState
from mmopt_plugin.trainer.models.objectives import DiffusionModel
from mmopt_plugin.trainer.process.processes import forked_randomness, local_device
from mmopt_plugin.trainer.process.stopping import StopRequest
from mmopt_plugin.trainer.process.terminal import muted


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
        self.model: Any = replicate(model) if is_replicated else model
        self.config = config
        self.stop = stop
        self.scaler = state.scaler
        self.has_skipped = False  # the last update, or under step_in_backward a part of it
        self.culprits: list[Tensor] = []  # the weights whose gradient was not finite then
        self._in_backward = None
        if config.step_in_backward:
            with muted():  # its log line is advice for whoever writes the loop
                self._in_backward = step_in_backward(
                    state.optim_wrapper.optimizer,
                    max_grad_norm=config.gradient_clip or math.inf,
                    accumulation_steps=config.gradient_accumulation_steps,
                )
        # Under no_sync, DDP would allocate gradients beside its buckets, unless they are its buckets already.
        self._keeps_gradients = is_replicated and config.gradient_accumulation_steps > 1
        self._has_gradients = False

    def train_step(self, batches: list[Batch], optim_wrapper: OptimWrapper) -> dict[str, float]:
        optimizer = optim_wrapper.optimizer
        if self._keeps_gradients and not self._has_gradients:
            self._move_gradients_into_buckets(batches[0], optim_wrapper)
        loss = self._forward_and_backward(batches, optim_wrapper)
        all_reduce(loss, op="mean")
        if self._in_backward:
            optim_wrapper.step()
            losses = self._wait_for(loss, self._in_backward.grad_norm)
            self.culprits = list(skipped_in_a_row(optimizer))
            self.has_skipped = bool(self.culprits)
        else:
            losses = self._clip_and_step(loss, optim_wrapper)
        optimizer.zero_grad(set_to_none=not self._keeps_gradients)
        return losses

    def _clip_and_step(self, loss: Tensor, optim_wrapper: OptimWrapper) -> dict[str, float]:
        """Clip and step, or skip. ``clip_grad_norm_`` would spread one weight's NaN over all gradients."""
        self.scaler.unscale_(optim_wrapper.optimizer)
        grads = {each: each.grad for each in weights_of(optim_wrapper.optimizer) if each.grad is not None}
        norms = torch.stack(torch._foreach_norm(list(grads.values())))
        losses = self._wait_for(loss, norm := whole(torch.linalg.vector_norm(norms)))
        self.has_skipped, self.culprits = not math.isfinite(losses["grad_norm"]), []
        if self.has_skipped:
            self.culprits = list(itertools.compress(grads, (~whole(norms).isfinite()).tolist()))
        else:
            if self.config.gradient_clip:
                factor = (self.config.gradient_clip / (norm + 1e-6)).clamp(max=1)
                torch._foreach_mul_([local(grad) for grad in grads.values()], factor)
            optim_wrapper.step()  # the scaler's own step would wait, to learn what the norm has told
        self.scaler.update()
        return losses

    def _wait_for(self, loss: Tensor, norm: Any) -> dict[str, float]:
        *values, signal = torch.stack([loss, norm.float(), self.stop.poll(loss.device)]).tolist()
        self.stop.agreed = int(signal)
        return dict(zip(("loss", "grad_norm"), values, strict=True))

    def _forward_and_backward(self, batches: list[Batch], optim_wrapper: OptimWrapper) -> Any:
        total = torch.zeros((), device=local_device())
        for batch in batches:
            # FSDP2 reduces after every micro-batch, which keeps the gradients sharded.
            defers = isinstance(self.model, DistributedDataParallel) and batch is not batches[-1]
            with self.model.no_sync() if defers else contextlib.nullcontext():
                loss = self._loss(batch) / len(batches)
                optim_wrapper.backward(self.scaler.scale(loss))
            total += loss.detach()
        return total

    def _loss(self, batch: Batch) -> Tensor:
        with autocast(self.config):
            return self.model(batch.to(local_device()))

    def _move_gradients_into_buckets(self, batch: Batch, optim_wrapper: OptimWrapper) -> None:
        """Run a backward pass in which DDP moves the gradients into its buckets.

        Its result is thrown away, so that every real step sums alike.
        """
        with forked_randomness():
            self._loss(batch).backward()
        optim_wrapper.optimizer.zero_grad(set_to_none=False)
        self._has_gradients = True

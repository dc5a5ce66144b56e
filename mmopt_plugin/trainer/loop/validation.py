"""The loss on held-out examples, taken as the run goes."""

from __future__ import annotations

import math
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmopt_plugin.openmmlab.checkpoints.early_stopping import replay
from mmopt_plugin.trainer.data.batches import Batch, Examples, validation_batch
from mmopt_plugin.trainer.loop.state import TrainingState
from mmopt_plugin.trainer.loop.update import autocast
from mmopt_plugin.trainer.loop.visualizer import show_validation_loss
from mmopt_plugin.trainer.models.objectives import DiffusionModel
from mmopt_plugin.trainer.process.processes import local_device
from mmopt_plugin.trainer.process.stopping import StopRequest

_DEFAULT_INTERVAL = 100


class ValidationHook(Hook):
    """Takes the held-out loss before the first step, every ``eval_steps`` and after the last step.

    A signal cuts it short, so that the checkpoint comes first. The resume then takes the loss.
    """

    priority = 55  # after the average has taken the step, and before the checkpoint

    def __init__(
        self, state: TrainingState, model: DiffusionModel, examples: Examples, stop: StopRequest
    ) -> None:
        self.state = state
        self.model = model
        self.examples = examples
        self.stop = stop

    def before_train(self, runner: Runner) -> None:
        losses = self.state.validation_losses
        replay(runner, [{"validation_loss": loss} for loss in losses.values()])
        if self._is_due(runner, runner.iter) and runner.iter not in losses:
            self._record(runner, runner.iter)

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        if self._is_due(runner, runner.iter + 1):
            self._record(runner, runner.iter + 1)

    def _is_due(self, runner: Runner, step: int) -> bool:
        return step % (self.state.config.eval_steps or _DEFAULT_INTERVAL) == 0 or step == runner.max_iters

    def _record(self, runner: Runner, step: int) -> None:
        if (loss := self._loss(runner.rank, runner.world_size)) is None:
            return
        self.state.validation_losses[step] = loss
        runner.logger.info(
            f"Step {step}: validation_loss {loss:.4f} on {len(self.examples.held_out):,} held out"
        )
        if runner.rank == 0:
            show_validation_loss(runner.visualizer, loss, step)
        for hook in runner.custom_hooks:  # mmengine's own would look for a validation loop
            hook.after_val_epoch(runner, metrics={"validation_loss": loss})

    def _loss(self, rank: int, world_size: int) -> float | None:
        indices, config = self.examples.held_out, self.state.config
        losses = torch.zeros(math.ceil(len(indices) / world_size) * world_size, device=local_device())
        with self.state.evaluating(), autocast(config):
            # FSDP2 needs as many forward passes on each process, so the last slots may repeat examples.
            for slot in range(rank, len(losses), world_size):
                if self.stop.ask():
                    return None
                batch = validation_batch(self.examples, indices[slot % len(indices)], config.seed)
                # No more at a time than in training, which is what the card has room for.
                parts = (tensor.split(config.train_batch_size) for tensor in batch.to(local_device()))
                for part in map(Batch._make, zip(*parts, strict=True)):
                    losses[slot] += self.model(part) * (len(part.noise) / len(batch.noise))
        all_reduce(losses)
        return losses[: len(indices)].mean().item()

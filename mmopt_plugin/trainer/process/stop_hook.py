"""Saves and stops a ``Runner`` that a signal has asked to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mmengine.hooks import Hook

from mmopt_plugin.openmmlab.optim_wrapper import wrappers_of
from mmopt_plugin.trainer.process.stopping import StopRequest


class StopHook(Hook):
    """Saves and stops before an iteration, when every hook and scheduler has finished with the one before.

    Args:
        save: called on every process, with the index of the batch that comes next.
        polls: whether to ask the other processes here, which waits for the GPU. If not, the model asks.
    """

    priority = "HIGHEST"

    def __init__(self, request: StopRequest, save: Callable[[int], None], *, polls: bool = True) -> None:
        self.request = request
        self.save = save
        self.polls = polls
        self._has_trained = False

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if not self._has_trained:
            self._has_trained = True
            self.request.listen()
            return
        # An accumulation is finished first, so that its gradients need no saving.
        if not all(wrapper.should_update() for wrapper in wrappers_of(runner).values()):
            return
        if self.polls or runner.world_size == 1:
            self.request.ask()
        if self.request.agreed:
            self.save(batch_idx)
            runner.call_hook("after_run")  # which closes TensorBoard's files
            self.request.end(runner.iter)

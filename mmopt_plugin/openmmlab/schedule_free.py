"""Calls ``train()`` and ``eval()`` of the optimizers that have them, which mmengine never does."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook

from mmopt_plugin.openmmlab.optim_wrapper import is_schedule_free, wrappers_of


class ScheduleFreeHook(Hook):
    """Leaves the weights to evaluate in the model for validation, for checkpoints, and after the run."""

    priority = "VERY_HIGH"  # before any hook reads the weights

    def __init__(self) -> None:
        self._optimizers: list[Any] = []
        self._mode = ""

    def before_train(self, runner: Any) -> None:
        optimizers = (wrapper.optimizer for wrapper in wrappers_of(runner).values())
        self._optimizers, self._mode = list(filter(is_schedule_free, optimizers)), ""
        if not self._optimizers:
            return
        save = runner.save_checkpoint

        # before_save_checkpoint is too late: the weights have been copied by then.
        def save_in_eval(*args: Any, **kwargs: Any) -> None:
            self._switch_to("eval")
            save(*args, **kwargs)

        runner.save_checkpoint = save_in_eval

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self._switch_to("train")

    def before_val(self, runner: Any) -> None:
        self._switch_to("eval")

    def after_train(self, runner: Any) -> None:
        self._switch_to("eval")

    def _switch_to(self, mode: str) -> None:
        if mode != self._mode:
            self._mode = mode
            for optimizer in self._optimizers:
                getattr(optimizer, mode)()

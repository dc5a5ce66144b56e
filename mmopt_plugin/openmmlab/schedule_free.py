"""Calls ``train()`` and ``eval()`` of the optimizers that have them, which mmengine never does."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from torch.optim import Optimizer

from mmopt_plugin.openmmlab.optim_wrapper import wrappers_of


def is_schedule_free(optimizer: Optimizer) -> bool:
    """Return whether the optimizer keeps one set of weights to train, and another to evaluate."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def set_mode(optimizer: Optimizer, mode: str) -> None:
    """Have a schedule-free optimizer put its "train" or "eval" weights into the model. Others have none."""
    if is_schedule_free(optimizer):
        getattr(optimizer, mode)()


class ScheduleFreeHook(Hook):
    """Leaves the weights to evaluate in the model for validation, for checkpoints, and after the run."""

    priority = "VERY_HIGH"  # before any hook reads the weights
    _mode = ""

    def before_train(self, runner: Any) -> None:
        self._mode = ""  # a resume may have changed it

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self._switch_to("train", runner)

    def before_val(self, runner: Any) -> None:
        self._switch_to("eval", runner)

    # SafeSaver calls before_saving. mmengine's before_save_checkpoint comes after the weights are copied.
    after_train = before_saving = before_val

    def _switch_to(self, mode: str, runner: Any) -> None:
        if mode != self._mode:
            self._mode = mode
            for wrapper in wrappers_of(runner).values():
                set_mode(wrapper.optimizer, mode)

"""Makes a stock mmengine ``Runner``'s checkpoints resumable."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.utils import apply_to

from mmopt_plugin.openmmlab.checkpoints import position
from mmopt_plugin.openmmlab.checkpoints.early_stopping import ScoreHistoryHook
from mmopt_plugin.openmmlab.checkpoints.position import (
    ACCUMULATED,
    EPOCH_SHARE,
    POSITION,
    restore_accumulated,
)
from mmopt_plugin.openmmlab.checkpoints.resumed_settings import ResumedSettingsHook
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint
from mmopt_plugin.openmmlab.checkpoints.safe_save import SafeSaver
from mmopt_plugin.openmmlab.optim_wrapper import states_in
from mmopt_plugin.openmmlab.runner_auto_lr import add_hook, follow_auto_lr
from mmopt_plugin.openmmlab.schedule_free import ScheduleFreeHook
from mmopt_plugin.patches import load_checkpoints_with

# What a Runner copies into tensors of its own.
_COPIED_FROM = ("state_dict", "ema_state_dict", "optimizer")


class SafeResumeHook(Hook):
    """Let ``resume`` and ``load_from`` work on current torch, without running code from the file.

    From its creation on, mmengine reads every local checkpoint in this process with
    ``weights_only=True``, plus the few types that mmengine itself saves, and refuses a damaged one. Each
    checkpoint is written atomically, and older ones are removed only after that. Under ZeRO, the hook also
    gathers the optimizer's state whenever a checkpoint is about to be written.

    A resumed run follows the config's optimizer settings and schedule, and goes on within its epoch and its
    accumulation. The hook takes no arguments.

    Example:
        >>> from mmengine.registry import HOOKS
        >>> custom_hooks = [dict(type="SafeResumeHook")]  # in the Runner's config
        >>> isinstance(HOOKS.build(custom_hooks[0]), SafeResumeHook)
        True
    """

    def __init__(self) -> None:
        # Not in before_run, which would be too late for a script that calls runner.resume() itself.
        load_checkpoints_with(_load)
        self._meta: dict[str, Any] = {}  # of the checkpoint that was loaded
        self._is_starting = self._is_validating = False
        self._position: dict[str, Any] | None = None  # of a stop, until the next iteration
        self._saver: SafeSaver | None = None
        self._share = 0.0  # of the loaded checkpoint's epoch, that is trained
        self._accumulated: dict[str, Any] = {}  # by wrapper, on their way out of a checkpoint
        self._latest = (-1, 0)  # the epoch of the latest batch, and how many that epoch has had

    def before_run(self, runner: Any) -> None:
        _add_helper_hooks(runner)

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        _add_helper_hooks(runner)  # a FlexibleRunner resumes ahead of before_run
        # Runner.resume would run this as Python. mmengine saves its config as "cfg", which stays text.
        if isinstance(checkpoint.get("meta"), dict):
            checkpoint["meta"].pop("config", None)
            self._meta, self._share = checkpoint["meta"], position.trained_share(checkpoint)
        states = states_in(checkpoint).items()
        self._accumulated = {name: state.pop(ACCUMULATED) for name, state in states if ACCUMULATED in state}

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        meta, (epoch, batches) = checkpoint["meta"], self._latest
        # mmengine may count an iteration or an epoch as done that has not begun.
        if POSITION in meta or self._is_validating:
            meta.update(epoch=runner.epoch, iter=runner.iter)
        if hasattr(runner.train_loop, "run_epoch"):
            meta[EPOCH_SHARE] = batches / len(runner.train_dataloader) if meta["epoch"] == epoch else 0.0
        for name, state in states_in(checkpoint).items():
            if self._saver and name in self._saver.accumulated:
                state[ACCUMULATED] = self._saver.accumulated[name]

    def before_val(self, runner: Any) -> None:
        self._is_validating = True

    def after_val(self, runner: Any) -> None:
        self._is_validating = False

    def before_train(self, runner: Any) -> None:
        self._is_starting = True

    def before_train_epoch(self, runner: Any) -> None:
        """Finish a resume and install the saver, once ``CheckpointHook`` has set itself up."""
        if not self._is_starting:
            return
        self._is_starting = False
        accumulated, self._accumulated = self._accumulated, {}
        if runner.iter and self._meta.get("iter") == runner.iter:  # load_from starts at 0
            self._position = self._meta.get(POSITION)
            trained = round(self._share * len(runner.train_dataloader)) if self._share else 0
            if self._position and EPOCH_SHARE not in self._meta:
                trained = self._position["batch"]
            position.skip_trained_batches(runner, trained)
            self._latest = (runner.epoch, trained)
            restore_accumulated(runner, accumulated)
        runner.save_checkpoint = self._saver = SafeSaver(runner, resumes_a_stop=self._position is not None)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self._latest = (runner.epoch, batch_idx + 1)
        if self._position:
            position.restore_randomness(self._position)
            self._position = None


def _add_helper_hooks(runner: Any) -> None:
    """Register the hooks that do those parts of the work that need another priority.

    Our trainer, whose config has no ``optim_wrapper``, does their work itself.
    """
    if "optim_wrapper" in runner.cfg and not any(isinstance(h, ResumedSettingsHook) for h in runner.hooks):
        runner.register_hook(ResumedSettingsHook())  # last in the list, so the present call reaches it
        add_hook(runner, ScoreHistoryHook())
        add_hook(runner, ScheduleFreeHook())
    follow_auto_lr(runner)


def _load(filename: str, map_location: Any = None) -> Any:
    """Load a checkpoint for mmengine, but leave the tensors that a Runner will copy on the CPU.

    A resume asks for the whole checkpoint on the card, where it would lie beside the model and its state.
    """
    if not isinstance(map_location, (str, torch.device)) or str(map_location) == "cpu":
        return load_checkpoint(filename, map_location)
    checkpoint = load_checkpoint(filename, mmap=True)
    if not isinstance(checkpoint, dict) or "message_hub" not in checkpoint:  # no Runner's
        return load_checkpoint(filename, map_location)
    for key in checkpoint.keys() - _COPIED_FROM:
        checkpoint[key] = apply_to(checkpoint[key], torch.is_tensor, lambda tensor: tensor.to(map_location))
    return checkpoint

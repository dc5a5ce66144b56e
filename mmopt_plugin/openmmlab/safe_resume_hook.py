"""Makes a stock mmengine ``Runner``'s checkpoints resumable."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.utils import apply_to

from mmopt_plugin.building.zero import ZeroRedundancyOptimizer
from mmopt_plugin.openmmlab.optim_wrapper import wrappers_of
from mmopt_plugin.openmmlab.position import POSITION, Position
from mmopt_plugin.openmmlab.safe_save import SafeSaver, local_checkpoint_hooks, stop_checkpoint
from mmopt_plugin.patches import load_checkpoints_with
from mmopt_plugin.safety.safe_load import load_checkpoint

# What a Runner copies into tensors of its own.
_COPIED_FROM = ("state_dict", "ema_state_dict", "optimizer")


class SafeResumeHook(Hook):
    """Let ``resume`` and ``load_from`` work on current torch, without running code from the file.

    From its creation on, mmengine reads every local checkpoint in this process with
    ``weights_only=True``, plus the few types that mmengine itself saves, and refuses a damaged one. Each
    checkpoint is written atomically, and older ones are removed only after that. Under ZeRO, the hook also
    gathers the optimizer's state whenever a checkpoint is about to be written. It takes no arguments.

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
        self._is_starting = False
        self._position: Position | None = None

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        # Runner.resume would run this as Python. mmengine saves its config as "cfg", which stays text.
        if isinstance(checkpoint.get("meta"), dict):
            checkpoint["meta"].pop("config", None)
            self._meta = checkpoint["meta"]

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if POSITION in checkpoint["meta"]:  # mmengine counts the iteration as done, which has not begun
            checkpoint["meta"].update(epoch=runner.epoch, iter=runner.iter)

    def before_train(self, runner: Any) -> None:
        self._is_starting = True

    def before_train_epoch(self, runner: Any) -> None:
        """The first call comes after ``CheckpointHook`` has set itself up."""
        if not self._is_starting:
            return
        self._is_starting = False
        if POSITION in self._meta and self._meta["iter"] == runner.iter:  # load_from starts at 0
            self._position = Position(**self._meta[POSITION])
            self._position.skip_trained_batches(runner)
        _save_safely(runner, resumes_a_stop=self._position is not None)
        _gather_before_saving(runner)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if self._position:
            self._position.restore_randomness()
            self._position = None


def _load(filename: str, map_location: Any = None) -> Any:
    """A resume asks for the whole checkpoint on the card, to lie beside the model and its state."""
    if not isinstance(map_location, (str, torch.device)) or str(map_location) == "cpu":
        return load_checkpoint(filename, map_location)
    checkpoint = load_checkpoint(filename, mmap=True)
    if not isinstance(checkpoint, dict) or "message_hub" not in checkpoint:  # no Runner's
        return load_checkpoint(filename, map_location)
    for key in checkpoint.keys() - _COPIED_FROM:
        checkpoint[key] = apply_to(checkpoint[key], torch.is_tensor, lambda tensor: tensor.to(map_location))
    return checkpoint


def _save_safely(runner: Any, resumes_a_stop: bool) -> None:
    strategy = type(runner.strategy).__name__ if hasattr(runner, "strategy") else None  # a FlexibleRunner's
    if strategy not in (None, "SingleDeviceStrategy", "DDPStrategy"):  # each rank may write a part
        runner.logger.warning(f"Under {strategy}, checkpoints are not written atomically.")
        return
    runner.save_checkpoint = saver = SafeSaver(runner)
    for hook in local_checkpoint_hooks(runner)[:1] if resumes_a_stop else ():
        # max_keep_ckpts counts only what the hook has written itself.
        if hook.max_keep_ckpts > 0 and (hook.by_epoch or runner.iter not in hook.keep_ckpt_ids):
            saver.remove_when_superseded(stop_checkpoint(runner))


def _gather_before_saving(runner: Any) -> None:
    optimizers = [wrapper.optimizer for wrapper in wrappers_of(runner).values()]
    sharded = [optimizer for optimizer in optimizers if isinstance(optimizer, ZeroRedundancyOptimizer)]
    if not sharded:
        return
    save_on_rank_zero = runner.save_checkpoint

    # Every rank calls this method, but only rank 0 gets as far as the hooks inside it.
    def gather_and_save(*args: Any, **kwargs: Any) -> None:
        if kwargs.get("save_optimizer", True):
            for optimizer in sharded:
                optimizer.consolidate_state_dict()
        save_on_rank_zero(*args, **kwargs)

    runner.save_checkpoint = gather_and_save

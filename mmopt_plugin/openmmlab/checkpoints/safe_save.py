"""Writes each checkpoint whole, and removes an older one only after that."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.fileio import LocalBackend
from mmengine.hooks import CheckpointHook

from mmopt_plugin.building.zero import ZeroRedundancyOptimizer
from mmopt_plugin.openmmlab.checkpoints.position import POSITION, gather_accumulated
from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write, remove_leftovers, staged
from mmopt_plugin.openmmlab.optim_wrapper import wrappers_of

RECORD = "last_checkpoint"  # the file in a work dir in which mmengine names the newest


@contextlib.contextmanager
def saving(path: Path, outdated: Iterable[Path], record_in: Path | None = None) -> Iterator[Path]:
    """Yield where to write a checkpoint. Once it is whole, it becomes ``path``, and the outdated ones go.

    ``record_in`` is the work dir whose newest checkpoint it is. mmengine records that only later.
    """
    remove_leftovers(path.parent)
    with staged(path) as partial:
        yield partial
    if record_in:
        with atomic_write(record_in / RECORD) as file:
            file.write(os.fsencode(path))
    for old in set(outdated) - {path}:
        old.unlink(missing_ok=True)


def stop_checkpoint(runner: Any) -> Path:
    """Return where a run that is stopped at this iteration is saved: beside its other checkpoints."""
    folders = [hook.out_dir for hook in _local_hooks(runner)]
    return Path(folders[0] if folders else runner.work_dir, f"iter_{runner.iter}.pth")


class SafeSaver:
    """Takes the place of ``runner.save_checkpoint``, which every rank calls and only the first acts on.

    It is built once training has begun, when each ``CheckpointHook`` knows its folder.
    """

    def __init__(self, runner: Any, resumes_a_stop: bool) -> None:
        self.accumulated: dict[str, Any] = {}  # by wrapper, while a checkpoint is written
        self._runner, self._save = runner, runner.save_checkpoint
        strategy = type(runner.strategy).__name__ if hasattr(runner, "strategy") else None  # FlexibleRunner's
        self._is_atomic = strategy in (None, "SingleDeviceStrategy", "DDPStrategy")
        if not self._is_atomic:  # each rank may write a part
            runner.logger.warning(f"Under {strategy}, checkpoints are not written atomically.")
        self._outdated: list[Path] = []  # which go with the next checkpoint
        self._stops: list[Path] = []  # which go with the next one that a run can resume from
        hooks = _local_hooks(runner) if self._is_atomic else []
        for hook in hooks:
            hook.file_backend = _RemovingLater(self._outdated)
        for hook in hooks[:1] if resumes_a_stop else ():
            # max_keep_ckpts counts only what the hook has written itself.
            if hook.max_keep_ckpts > 0 and (hook.by_epoch or runner.iter not in hook.keep_ckpt_ids):
                self._stops.append(stop_checkpoint(runner))

    def __call__(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        runner, path = self._runner, Path(out_dir, filename)
        hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
        is_regular = any(hook.last_ckpt and Path(hook.last_ckpt) == path for hook in hooks)
        runner.call_hook("before_saving")
        if kwargs.get("save_optimizer", True):
            for wrapper in wrappers_of(runner).values():
                if isinstance(wrapper.optimizer, ZeroRedundancyOptimizer):
                    wrapper.optimizer.consolidate_state_dict()
            # Someone else's hook may save on rank 0 alone, and would wait for the others for ever.
            if runner.world_size == 1 or is_regular:
                self.accumulated = gather_accumulated(runner)
        try:
            if not (self._is_atomic and is_main_process() and _is_local(out_dir)):
                self._save(out_dir, filename, *args, **kwargs)
                return
            is_newest = is_regular or POSITION in (kwargs.get("meta") or {})
            outdated = [*self._outdated, *(self._stops if is_newest else ())]
            with saving(path, outdated, Path(runner.work_dir) if is_newest else None) as partial:
                self._save(str(partial.parent), partial.name, *args, **kwargs)
            self._outdated.clear()
        finally:
            self.accumulated = {}


class _RemovingLater(LocalBackend):
    """A file back end that only notes what to remove.

    ``CheckpointHook`` removes the oldest checkpoint, or the best so far, before it writes the next.
    """

    def __init__(self, outdated: list[Path]) -> None:
        self._outdated = outdated

    def remove(self, filepath: str | Path) -> None:
        self._outdated.append(Path(filepath))


def _local_hooks(runner: Any) -> list[CheckpointHook]:
    return [hook for hook in runner.hooks if isinstance(hook, CheckpointHook) and _is_local(hook.out_dir)]


def _is_local(folder: str | Path | None) -> bool:
    return folder is not None and "://" not in str(folder)

"""Makes a ``Runner`` write each checkpoint whole, and remove an older one only after that."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.fileio import LocalBackend
from mmengine.hooks import CheckpointHook

from mmopt_plugin.openmmlab.checkpoints.checkpoint_files import record_as_newest
from mmopt_plugin.openmmlab.checkpoints.position import POSITION, Position
from mmopt_plugin.openmmlab.checkpoints.writing import remove_leftovers, staged
from mmopt_plugin.trainer.process.processes import failing_together


def local_checkpoint_hooks(runner: Any) -> list[CheckpointHook]:
    """They know their folders once training has begun."""
    hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
    return [hook for hook in hooks if _is_local(hook.out_dir)]


def stop_checkpoint(runner: Any) -> Path:
    """Where a run that is stopped at this iteration is saved: beside its other checkpoints."""
    folders = [hook.out_dir for hook in local_checkpoint_hooks(runner)]
    return Path(folders[0] if folders else runner.work_dir, f"iter_{runner.iter}.pth")


def save_stopped(runner: Any, next_batch: int) -> None:
    """Every process calls this together, between two iterations."""
    path, meta = stop_checkpoint(runner), {POSITION: vars(Position.gather(next_batch))}
    with failing_together():
        runner.save_checkpoint(str(path.parent), path.name, meta=meta, by_epoch=False)


class SafeSaver:
    """Takes the place of ``runner.save_checkpoint``, which every rank calls and only the first acts on."""

    def __init__(self, runner: Any) -> None:
        self._save = runner.save_checkpoint
        self._work_dir = Path(runner.work_dir)
        self._hooks = local_checkpoint_hooks(runner)
        self._outdated: list[Path] = []
        self._stopgaps: list[Path] = []
        for hook in self._hooks:
            hook.file_backend = _RemovingLater(self._outdated)

    def remove_when_superseded(self, path: Path) -> None:
        self._stopgaps.append(path)

    def __call__(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        if not is_main_process() or not _is_local(out_dir):
            self._save(out_dir, filename, *args, **kwargs)
            return
        path = Path(out_dir, filename)
        remove_leftovers(path.parent)
        with staged(path) as partial:
            self._save(str(partial.parent), partial.name, *args, **kwargs)
        is_regular = any(hook.last_ckpt and Path(hook.last_ckpt) == path for hook in self._hooks)
        if is_regular or POSITION in (kwargs.get("meta") or {}):
            record_as_newest(path, self._work_dir)  # mmengine does so later, when the older one is gone
            _remove(self._stopgaps, but=path)
        _remove(self._outdated, but=path)


class _RemovingLater(LocalBackend):
    """``CheckpointHook`` removes the oldest checkpoint, or the best so far, before it writes the next."""

    def __init__(self, outdated: list[Path]) -> None:
        self._outdated = outdated

    def remove(self, filepath: str | Path) -> None:
        self._outdated.append(Path(filepath))


def _remove(paths: list[Path], but: Path) -> None:
    while paths:
        if (path := paths.pop()) != but:
            path.unlink(missing_ok=True)


def _is_local(folder: str | Path | None) -> bool:
    return folder is not None and "://" not in str(folder)

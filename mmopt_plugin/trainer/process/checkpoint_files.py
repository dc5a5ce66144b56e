"""Finds a run's checkpoints, also where mmengine's record of the newest is missing or out of date."""

from __future__ import annotations

import contextlib
import heapq
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint
from mmopt_plugin.openmmlab.checkpoints.safe_save import RECORD


def checkpoints_of(work_dir: Path, *, has_record: bool) -> Iterator[Path]:
    """Yield a run's checkpoints, newest first. Without ``has_record``, the numbers in their names decide."""
    recorded = Path((has_record and _recorded(work_dir)) or work_dir / RECORD)
    names = [r"epoch_(\d+)\.pth", r"iter_(\d+)\.pth"]
    if numbered := re.fullmatch(r"(.*?)\d+(\D*)", recorded.name):  # CheckpointHook's filename_tmpl
        names.append(rf"{re.escape(numbered[1])}(\d+){re.escape(numbered[2])}")
    # The record holds a full path. That is stale in a folder that was moved, and elsewhere with an out_dir.
    for folder in (work_dir, recorded.parent):
        paths = [path for path in folder.glob("*") if path.name != RECORD]
        newest = [path for path in paths if path.name == recorded.name]
        others = [path for path in paths if path.name != recorded.name]
        series = [found for name in dict.fromkeys(names) if (found := _numbered(others, name))]
        if newest or series:
            yield from newest
            # Only their content orders a checkpoint of an epoch and one of an iteration.
            yield from heapq.merge(*series, key=_iteration if len(series) > 1 else None, reverse=True)
            return


def newest_checkpoint(work_dir: Path, *, has_record: bool) -> str | None:
    if has_record and "://" in (recorded := _recorded(work_dir)):  # on one of mmengine's remote back ends
        return recorded
    return next(map(str, checkpoints_of(work_dir, has_record=has_record)), None)


def checkpoint_to_resume(work_dir: Path, *, resume: bool, has_record: bool) -> str | None:
    """Return the newest checkpoint, if any. Refuse to replace another run, or to restart a lost one."""
    newest = newest_checkpoint(work_dir, has_record=has_record)
    if newest and not resume:
        raise ConfigError(
            f"work_dir: {work_dir} already holds another run's checkpoints ({Path(newest).name}). "
            "Add --resume to continue that run, or choose another --work-dir."
        )
    if resume and has_record and not newest and (work_dir / RECORD).exists():
        raise ConfigError(
            f"There is no checkpoint at {_recorded(work_dir) or work_dir}. Put it back, or delete "
            f"{work_dir / RECORD} to start again."
        )
    return newest


def _recorded(work_dir: Path) -> str:
    record = work_dir / RECORD
    return os.fsdecode(record.read_bytes()).replace("\0", "").strip() if record.is_file() else ""


def _numbered(paths: list[Path], name: str) -> list[Path]:
    numbers = {path: int(match[1]) for path in paths if (match := re.fullmatch(name, path.name))}
    return sorted(numbers, key=numbers.__getitem__, reverse=True)


def _iteration(path: Path) -> float:
    with contextlib.suppress(ConfigError, OSError, KeyError, TypeError):
        return load_checkpoint(path, mmap=True)["meta"]["iter"]
    return math.inf  # it may be the newest, so it is reported and not passed over

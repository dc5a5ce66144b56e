"""Finds a run's checkpoints, also where mmengine's record of the newest is missing or out of date."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint
from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write

_RECORD = "last_checkpoint"


def record_as_newest(path: Path, work_dir: Path) -> None:
    with atomic_write(work_dir / _RECORD) as file:
        file.write(os.fsencode(path))


def checkpoints_of(work_dir: Path, *, has_record: bool = True) -> Iterator[Path]:
    """Newest first. Without ``has_record``, the numbers in their names alone decide."""
    recorded = Path((has_record and _recorded(work_dir)) or work_dir / _RECORD)
    names = [r"epoch_(\d+)\.pth", r"iter_(\d+)\.pth"]
    if numbered := re.fullmatch(r"(.*?)\d+(\D*)", recorded.name):  # CheckpointHook's filename_tmpl
        names.append(rf"{re.escape(numbered[1])}(\d+){re.escape(numbered[2])}")
    # The record holds a full path. That is stale in a folder that was moved, and elsewhere with an out_dir.
    for folder in (work_dir, recorded.parent):
        paths = [path for path in folder.glob("*") if path.name != _RECORD]
        newest = [path for path in paths if path.name == recorded.name]
        others = [path for path in paths if path.name != recorded.name]
        series = [found for name in dict.fromkeys(names) if (found := _numbered(others, name))]
        if newest or series:
            yield from newest
            yield from _merged(series)
            return


def newest_checkpoint(work_dir: Path, *, has_record: bool = True) -> str | None:
    if has_record and "://" in (recorded := _recorded(work_dir)):  # on one of mmengine's remote back ends
        return recorded
    return next(map(str, checkpoints_of(work_dir, has_record=has_record)), None)


def check_nothing_is_missing(work_dir: Path) -> None:
    """For a work dir without checkpoints, which a resume would otherwise start again from nothing."""
    if (work_dir / _RECORD).exists():
        raise ConfigError(
            f"There is no checkpoint at {_recorded(work_dir) or work_dir}. Put it back, or delete "
            f"{work_dir / _RECORD} to start again."
        )


def _recorded(work_dir: Path) -> str:
    record = work_dir / _RECORD
    return os.fsdecode(record.read_bytes()).replace("\0", "").strip() if record.is_file() else ""


def _numbered(paths: list[Path], name: str) -> list[Path]:
    numbers = {path: int(match[1]) for path in paths if (match := re.fullmatch(name, path.name))}
    return sorted(numbers, key=numbers.__getitem__, reverse=True)


def _merged(series: list[list[Path]]) -> Iterator[Path]:
    """Only their content orders a checkpoint of an epoch and one of an iteration."""
    while series := [paths for paths in series if paths]:
        newest = max(series, key=lambda paths: _iteration(paths[0])) if len(series) > 1 else series[0]
        yield newest.pop(0)


def _iteration(path: Path) -> float:
    with contextlib.suppress(ConfigError, OSError, KeyError, TypeError):
        return load_checkpoint(path, mmap=True)["meta"]["iter"]
    return math.inf  # it may be the newest, so it is reported and not passed over

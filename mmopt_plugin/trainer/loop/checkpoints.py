"""Checkpoint files: whole tensors and plain values, whatever the number of processes that wrote them."""

from __future__ import annotations

import pickle
import re
from pathlib import Path
from typing import Any

import torch

from mmopt_plugin.config.errors import ConfigError
from mmopt_plugin.safety.integrity import Damaged, check_whole, with_way_on
from mmopt_plugin.safety.writing import atomic_write, flush_names

FORMAT_VERSION = 1
Checkpoint = dict[str, Any]  # docs/checkpoints.md lists the keys


def list_checkpoints(work_dir: Path) -> list[Path]:
    """Oldest first. Only a finished file has such a name."""
    matches = (re.fullmatch(r"iter_(\d+)\.pth", path.name) for path in work_dir.glob("iter_*.pth"))
    return [work_dir / match[0] for match in sorted(filter(None, matches), key=lambda match: int(match[1]))]


def checkpoint_to_resume(work_dir: Path, *, resume: bool) -> Path | None:
    """The newest checkpoint, if any, after making sure that the run will replace nobody's results."""
    found = list_checkpoints(work_dir)
    if found and not resume:
        raise ConfigError(
            f"work_dir: {work_dir} already holds a run's checkpoints ({found[-1].name}). "
            "Add --resume to continue that run, or choose another --work-dir."
        )
    for result in ("transformer", "lora"):
        if not found and (work_dir / result).exists():
            raise ConfigError(
                f"work_dir: {work_dir} has a {result}/ that this run would replace, and no checkpoint. "
                "Choose another --work-dir."
            )
    return found[-1] if found else None


def write_checkpoint(checkpoint: Checkpoint, path: Path, *, keep: int | None) -> None:
    if path.exists():
        raise ConfigError(f"work_dir: another run has written {path}. Give each its own --work-dir.")
    with atomic_write(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)
    flush_names(path.parent)
    if keep is not None:
        for old in list_checkpoints(path.parent)[:-keep]:
            old.unlink()


def read_to_resume(newest: Path) -> Checkpoint:
    try:
        return read_checkpoint(newest)
    except Damaged as error:
        raise with_way_on(error, reversed(list_checkpoints(newest.parent)[:-1])) from error


def read_checkpoint(path: Path, asked_by: str = "--resume") -> Checkpoint:
    check_whole(path)
    try:
        # Mapped, so that the processes of one machine share a single copy.
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise Damaged(
            f"{asked_by}: {path} is damaged, or holds more than tensors and plain values."
        ) from error
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if not isinstance(version, int):
        raise ConfigError(f"{asked_by}: {path} was not written by this trainer.")
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"{asked_by}: {path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade mmopt_plugin."
        )
    return checkpoint

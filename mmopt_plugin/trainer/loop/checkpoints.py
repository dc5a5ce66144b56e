"""Checkpoint files: whole tensors and plain values, whatever the number of processes that wrote them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.checkpoint_files import checkpoints_of
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint
from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write, flush_names

FORMAT_VERSION = 1
Checkpoint = dict[str, Any]  # docs/checkpoints.md lists the keys


def list_checkpoints(work_dir: Path) -> list[Path]:
    """Newest first. mmengine's record of the newest knows of no skipped save, and of no stop."""
    return list(checkpoints_of(work_dir, has_record=False))


def checkpoint_to_resume(work_dir: Path, *, resume: bool) -> Path | None:
    """The newest checkpoint, if any, after making sure that the run will replace nobody's results."""
    found = list_checkpoints(work_dir)
    if found and not resume:
        raise ConfigError(
            f"work_dir: {work_dir} already holds a run's checkpoints ({found[0].name}). "
            "Add --resume to continue that run, or choose another --work-dir."
        )
    for result in ("transformer", "lora"):
        if not found and (work_dir / result).exists():
            raise ConfigError(
                f"work_dir: {work_dir} has a {result}/ that this run would replace, and no checkpoint. "
                "Choose another --work-dir."
            )
    return found[0] if found else None


def write_checkpoint(checkpoint: Checkpoint, path: Path, *, keep: int | None) -> None:
    if path.exists():
        raise ConfigError(f"work_dir: another run has written {path}. Give each its own --work-dir.")
    with atomic_write(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)
    flush_names(path.parent)
    if keep is not None:
        for old in [old for old in list_checkpoints(path.parent) if old.match("iter_*")][keep:]:
            old.unlink()


def read_checkpoint(path: Path, asked_by: str = "--resume") -> Checkpoint:
    checkpoint = load_checkpoint(path, mmap=True)
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if not isinstance(version, int):
        raise ConfigError(f"{asked_by}: {path} was not written by this trainer.")
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"{asked_by}: {path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade mmopt_plugin."
        )
    return checkpoint


def final_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The weights to generate with: the average, where the run kept one, as of the checkpoint's step."""
    averages, share = checkpoint.get("ema_state_dict", {}), checkpoint.get("ema_share", 0.0)
    trained = checkpoint.get("training_weights") or checkpoint["state_dict"]
    return {
        **checkpoint["state_dict"],
        **{name: up_to_date(average, trained[name], share) for name, average in averages.items()},
    }


def up_to_date(average: Tensor, weight: Tensor, share: float) -> Tensor:
    """What the average would be if the weight joined it now, with the share that ``ema_every`` still owes."""
    return average.lerp(weight.to(average), share) if share else average

"""Checkpoint files: whole tensors and plain values, whatever the number of processes that wrote them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mmopt_plugin
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint
from mmopt_plugin.openmmlab.checkpoints.safe_save import saving
from mmopt_plugin.trainer.process.checkpoint_files import checkpoints_of

FORMAT_VERSION = 1
Checkpoint = dict[str, Any]  # docs/checkpoints.md lists the keys


def list_checkpoints(work_dir: Path) -> list[Path]:
    """Return the checkpoints, newest first. mmengine's record knows of no skipped save, and of no stop."""
    return list(checkpoints_of(work_dir, has_record=False))


def write_checkpoint(checkpoint: Checkpoint, path: Path, *, keep: int | None) -> None:
    """Write the run's newest checkpoint, and then remove all but the last ``keep``."""
    if path.exists():
        raise ConfigError(f"work_dir: another run has written {path}. Give each its own --work-dir.")
    earlier = [old for old in list_checkpoints(path.parent) if old.match("iter_*")]
    with saving(path, outdated=earlier[keep - 1 :] if keep else []) as partial, partial.open("wb") as file:
        torch.save(
            {
                "format_version": FORMAT_VERSION,
                "mmopt_plugin_version": mmopt_plugin.__version__,
                **checkpoint,
            },
            file,
        )


def read_checkpoint(path: Path, asked_by: str = "--resume") -> Checkpoint:
    """Load one of this trainer's checkpoints. ``asked_by`` is the flag or key that an error names."""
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
    """Return the weights to generate with: the average, if the run kept one, as of the checkpoint's step."""
    averages, share = checkpoint.get("ema_state_dict", {}), checkpoint.get("ema_share", 0.0)
    trained = checkpoint.get("training_weights") or checkpoint["state_dict"]
    return {
        **checkpoint["state_dict"],
        **{name: up_to_date(average, trained[name], share) for name, average in averages.items()},
    }


def up_to_date(average: Tensor, weight: Tensor, share: float) -> Tensor:
    """Return the average as if the weight joined it now, with the share that ``ema_every`` still owes."""
    return average.lerp(weight.to(average), share) if share else average

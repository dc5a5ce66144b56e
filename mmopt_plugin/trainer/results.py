"""What a run leaves: the exported weights, the pictures and the summary."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from mmengine.logging import MMLogger
from torch import Tensor

import mmopt_plugin
from mmopt_plugin.errors import printable
from mmopt_plugin.trainer.export import export_weights, write_json
from mmopt_plugin.trainer.loop.checkpoints import list_checkpoints, read_checkpoint
from mmopt_plugin.trainer.plots import draw_losses, draw_samples
from mmopt_plugin.trainer.previews import skipped_without_room
from mmopt_plugin.trainer.tasks.task import Task

NO_SAMPLES = "There is no room on the GPU or the host to draw samples.png. The other results are written."


def write_results(
    task: Task, work_dir: Path, summary: dict[str, Any], held_out: dict[int, float]
) -> dict[str, Any]:
    """Write the weights, ``loss.png`` and the summary.

    They come from the last checkpoint, which is whole even where the processes held shards.
    """
    checkpoint = read_checkpoint(list_checkpoints(work_dir)[0])
    export_weights(task, checkpoint, work_dir)
    losses = checkpoint["losses"][checkpoint["losses"].isfinite()].tolist()
    window = min(max(len(losses) // 10, 1), 100)
    curves = checkpoint.get("curves", {})
    draw_losses(checkpoint["losses"].tolist(), window, work_dir / "loss.png", held_out, curves)
    summary = {
        "mmopt_plugin_version": mmopt_plugin.__version__,
        "steps": checkpoint["meta"]["iter"],
        "skipped_steps": checkpoint["skipped_steps"],
        "first_loss": losses[0],
        "final_loss": sum(losses[-window:]) / window,
        **_validation_summary(held_out),
        **summary,
    }
    write_json(summary, work_dir / "summary.json")
    return summary


def add_samples(task: Task, latents: Tensor | None, work_dir: Path, summary: dict[str, Any]) -> None:
    """Draw ``samples.png`` and log the summary. This comes last, so that a failure costs no other result."""
    if latents is not None:
        with skipped_without_room(NO_SAMPLES):
            samples = task.decode(latents)
            draw_samples(samples, work_dir / "samples.png")
            write_json(summary := summary | samples.metrics, work_dir / "summary.json")
    MMLogger.get_current_instance().info(
        f"Results are in {printable(work_dir)}:\n{json.dumps(summary, indent=2)}"
    )


def _validation_summary(losses: dict[int, float]) -> dict[str, Any]:
    if not losses:
        return {}
    finite = {step: loss for step, loss in losses.items() if math.isfinite(loss)}  # JSON has no NaN
    return {
        "validation_loss": finite.get(max(losses)),
        "best_validation_step": min(finite, key=finite.__getitem__, default=None),
        "validation_losses": {step: finite.get(step) for step in losses},
    }

"""Draws ``loss.png`` and ``samples.png``."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write
from mmopt_plugin.trainer.loop.hooks import CURVES
from mmopt_plugin.trainer.tasks.task import Samples

_WIDTH_INCHES = 10


def running_mean(values: Sequence[float], window: int) -> np.ndarray:
    """Average the finite values around each one, in a window that narrows at the start."""
    finite, index = np.isfinite(values), np.arange(len(values))
    reach = np.minimum(index, window // 2)
    first, end = index - reach, np.minimum(index + reach + 1, len(values))
    sums, counts = (np.cumsum([0, *terms]) for terms in (np.where(finite, values, 0), finite))
    with np.errstate(invalid="ignore"):
        return (sums[end] - sums[first]) / (counts[end] - counts[first])


def draw_losses(
    losses: Sequence[float],
    window: int,
    path: Path,
    held_out: Mapping[int, float],
    curves: Mapping[int, Sequence[float]],
) -> None:
    """Plot the losses, and the other curves below them.

    ``curves`` has, for the step of each log line, a value for each of ``CURVES``.
    """
    figure = Figure(figsize=(7, 8), layout="constrained")
    axes, *below = figure.subplots(1 + len(CURVES), sharex=True, height_ratios=[3] + [1] * len(CURVES))
    steps = range(1, len(losses) + 1)
    axes.plot(steps, losses, color="C0", alpha=0.3, linewidth=0.8, label="each update")
    axes.plot(steps, running_mean(losses, window), color="C0", label="running mean")
    if held_out:
        axes.plot(list(held_out), list(held_out.values()), "o-", color="C1", markersize=4, label="held out")
    axes.set(ylabel="loss" if held_out else "training loss")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    for index, (name, axes) in enumerate(zip(CURVES, below, strict=True)):
        values = np.array([row[index] for row in curves.values()])
        axes.plot(list(curves), values, ".-", color="C2", linewidth=0.8, markersize=3)
        if name != "lr" and (np.isfinite(values) & (values > 0)).any():
            axes.set_yscale("log", nonpositive="mask")
        axes.set_ylabel(name)
        axes.grid(alpha=0.3)
    axes.set_xlabel("optimizer update")
    _save(figure, path, dpi=120)


def draw_samples(samples: Samples, path: Path) -> None:
    rows = math.ceil(len(samples.images) / samples.columns)
    cell = _WIDTH_INCHES / max(samples.columns, 2)
    figure = Figure(figsize=(cell * samples.columns, cell * rows + 0.5), layout="constrained")
    for index, image in enumerate(samples.images):
        axes = figure.add_subplot(rows, samples.columns, index + 1, xticks=[], yticks=[])
        axes.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
        if index < len(samples.captions):
            lines = textwrap.wrap(samples.captions[index], int(cell * 11), max_lines=3, placeholder=" …")
            axes.set_title("\n".join(lines), fontsize=11, parse_math=False, usetex=False)
    # At least one dot for each of an image's pixels.
    _save(figure, path, dpi=max(80, math.ceil(samples.images[0].shape[1] / cell)))


def _save(figure: Figure, path: Path, dpi: int) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=dpi)

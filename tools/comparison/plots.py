"""The pictures of training from scratch: the losses, and what the models draw."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from tools.comparison.contests import Result


def save_curves(tasks: Mapping[str, Mapping[str, Result]], file: Path) -> None:
    """Plot each whole run's last held-out loss against all its operations, as means over the seeds."""
    figure = Figure(figsize=(4.5 * len(tasks), 3.6), layout="constrained")
    for axes, (title, results) in zip(
        figure.subplots(1, len(tasks), squeeze=False)[0], tasks.items(), strict=True
    ):
        for number, (name, result) in enumerate(results.items()):
            label = "AdamW" if not number else "the recipe's CAME" if result.is_yardstick else name
            steps = sorted(set.intersection(*map(set, result.lengths)))
            means = [statistics.fmean(losses[length] for losses in result.lengths) for length in steps]
            operations = [length * result.outcomes[0].operations / 1e12 for length in steps]
            axes.plot(operations, means, "o-", color=("k", "C7", "C0", "C1")[number % 4], label=label)
        axes.set(title=title, xlabel="TFLOP of the whole run, Newton-Schulz included", ylabel="held-out loss")
    axes.legend(frameon=False)
    figure.savefig(file, dpi=100)


def save_samples(tasks: Mapping[str, Mapping[str, Result]], file: Path) -> None:
    """Show what each optimizer's model draws after the same number of steps, on the first reported seed."""
    rows = max(map(len, tasks.values()))
    figure = Figure(figsize=(4.2 * len(tasks), 1.15 * rows), layout="constrained")
    for column, (title, results) in enumerate(tasks.items()):
        for row, (name, result) in enumerate(results.items()):
            axes = figure.add_subplot(rows, len(tasks), 1 + row * len(tasks) + column, xticks=[], yticks=[])
            axes.imshow(result.outcomes[0].samples or [[0]], cmap="gray", vmin=0, vmax=255)
            axes.set_title(f"{title}: {name}", fontsize=10)
    figure.savefig(file, dpi=90)

"""The pictures of training from scratch: the losses, and what the models draw."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mmopt_plugin.trainer.plots import running_mean
from tools.comparison.contests import Result


def save_curves(tasks: Mapping[str, Mapping[str, Result]], file: Path) -> None:
    figure = Figure(figsize=(4.2 * len(tasks), 7), layout="constrained")
    colours: dict[str, str] = {}
    lines = {}
    columns = figure.subplots(2, len(tasks), squeeze=False).T
    for (title, results), (curves, finals) in zip(tasks.items(), columns, strict=True):
        yardstick = next(iter(results.values()))
        for name, result in results.items():
            label = "AdamW" if result is yardstick else "the recipe's CAME" if result.is_yardstick else name
            colour = "k" if result is yardstick else f"C{len(colours) - 1}"
            colour = colours.setdefault(label, colour)
            if finished := [outcome.curve for outcome in result.outcomes if outcome.curve]:
                smooth = running_mean(np.mean(finished, axis=0).tolist(), result.best.steps // 12 + 1)
                # The first steps' losses would flatten the rest.
                steps = range(len(smooth) // 5, len(smooth))
                (lines[label],) = curves.plot(steps, smooth[steps.start :], color=colour)
            shared = sorted(set.intersection(*map(set, result.lengths)))
            means = [statistics.fmean(losses[length] for losses in result.lengths) for length in shared]
            finals.plot(shared, means, "o-", color=colour)
            if result.is_yardstick:
                finals.axhline(means[0], color=colour, linestyle=":")
        curves.set(title=title, xlabel="step", ylabel="training loss, running mean")
        finals.set(xlabel="steps of the whole run", ylabel="held-out loss at its end")
    figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(file, dpi=90)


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

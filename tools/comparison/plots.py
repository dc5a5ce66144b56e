"""The picture of training from scratch, with a column for each task."""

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
            label, colour = ("AdamW", "k") if result is yardstick else (name, f"C{len(colours)}")
            colour = colours.setdefault(label, colour)
            if finished := [outcome.curve for outcome in result.outcomes if outcome.curve]:
                smooth = running_mean(np.mean(finished, axis=0).tolist(), result.best.steps // 12 + 1)
                # The first steps' losses would flatten the rest.
                steps = range(len(smooth) // 5, len(smooth))
                (lines[label],) = curves.plot(steps, smooth[steps.start :], color=colour)
            shared = sorted(set.intersection(*map(set, result.lengths)))
            means = [statistics.fmean(losses[length] for losses in result.lengths) for length in shared]
            finals.plot(shared, means, "o-", color=colour)
            if result is yardstick:
                finals.axhline(means[0], color=colour, linestyle=":")
        curves.set(title=title, xlabel="step", ylabel="training loss, running mean")
        finals.set(xlabel="steps of the whole run", ylabel="held-out loss at its end")
    figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(file, dpi=90)

"""The comparison's results in Markdown. A cell with several figures has one for each seed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from tools.comparison.contests import Result
from tools.comparison.runs import Outcome
from tools.comparison.tuning import steps_to_reach


def _table(title: str, rows: Mapping[str, Mapping[str, str]]) -> str:
    columns = next(iter(rows.values()))
    lines = [
        ("", *columns),
        ("---",) * (1 + len(columns)),
        *((name, *row.values()) for name, row in rows.items()),
    ]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _cell(figures: Iterable[float], style: str = "#.4g") -> str:
    return ", ".join("diverged" if math.isinf(figure) else format(figure, style) for figure in figures)


def _steps(losses: dict[int, float], target: float) -> str:
    steps = steps_to_reach(losses, target)
    if math.isinf(steps):
        return f"over {max(losses)}"
    return f"{'under ' * (steps == min(losses))}{steps:.0f}"


def _operations(result: Result, yardstick: Result) -> str:
    """The operations to the yardstick's loss, as a share of its own."""
    runs = zip(result.lengths, result.outcomes, yardstick.outcomes, strict=True)
    shares = (
        steps_to_reach(losses, theirs.loss) * own.operations / (yardstick.best.steps * theirs.operations)
        for losses, own, theirs in runs
    )
    return ", ".join("" if math.isinf(share) else f"{share:.2f}" for share in shares)


def ranking(title: str, results: Mapping[str, Result]) -> str:
    yardsticks = {name: result for name, result in results.items() if result.is_yardstick}
    rows = {}
    for name, result in results.items():
        outcomes = result.outcomes
        row = rows[name] = {"lr": f"{result.best.lr:g}", "decay": f"{result.best.decay:g}"}
        row["held-out loss"] = _cell(o.loss for o in outcomes)
        if result.lengths:
            for whose, yardstick in yardsticks.items():
                steps = ", ".join(map(_steps, result.lengths, (o.loss for o in yardstick.outcomes)))
                row[f"steps to {whose}'s loss"] = "" if result.is_yardstick else steps
                row[f"operations, over {whose}'s"] = (
                    "" if result.is_yardstick else _operations(result, yardstick)
                )
        else:
            row["unrelated loss"] = _cell(o.unrelated_loss for o in outcomes)
            row["furthest move, in lr"] = _cell((o.furthest_move for o in outcomes), ".0f")
        row["state, B per parameter"] = f"{outcomes[0].bytes_per_parameter:.2f}"
        for setting, grid in (("lr", result.grid), ("decay", result.decays)):
            row[f"the tuning seed's loss by {setting}"] = ", ".join(
                f"{at:g}: {x:#.4g}" for at, x in grid.items()
            )
    return _table(title, rows)


def losses(title: str, groups: Mapping[str, list[Outcome]]) -> str:
    return _table(
        title, {name: {"held-out loss": _cell(o.loss for o in group)} for name, group in groups.items()}
    )


def by_step(title: str, curves: Mapping[str, Mapping[int, float]]) -> str:
    """Tabulate losses from the first step at which the curves part."""
    steps = sorted({step for losses in list(curves.values())[1:] for step in losses})
    rows = {
        name: {str(s): _cell([losses[s]] if s in losses else []) for s in steps}
        for name, losses in curves.items()
    }
    return _table(title, rows)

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
    return f"over {max(losses)}" if math.isinf(steps) else f"{steps:.0f}"


def ranking(title: str, results: Mapping[str, Result]) -> str:
    targets = [outcome.loss for outcome in next(iter(results.values())).outcomes]
    rows = {}
    for name, result in results.items():
        outcomes = result.outcomes
        row = rows[name] = {"lr": f"{result.best.lr:g}", "held-out loss": _cell(o.loss for o in outcomes)}
        if result.lengths:
            row["steps to AdamW's loss"] = ", ".join(map(_steps, result.lengths, targets))
        else:
            row["unrelated loss"] = _cell(o.unrelated_loss for o in outcomes)
            row["furthest move, in lr"] = _cell((o.furthest_move for o in outcomes), ".0f")
        row["state, B per parameter"] = f"{outcomes[0].bytes_per_parameter:.2f}"
        row["the tuning seed's loss by lr"] = ", ".join(f"{lr:g}: {x:#.4g}" for lr, x in result.grid.items())
    return _table(title, rows)


def losses(title: str, groups: Mapping[str, list[Outcome]]) -> str:
    return _table(
        title, {name: {"held-out loss": _cell(o.loss for o in group)} for name, group in groups.items()}
    )

"""Turns each parameter's settings into an optimizer's parameter groups, and into a table for people."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mmopt_plugin import log

_HEADER = ("tensors", "parameters", "lr", "decay", "set by", "for example")
_EXAMPLES = 2


@dataclass(frozen=True)
class ParamSettings:
    """A parameter's settings, and for each one that is not the base value, the rule that set it."""

    name: str
    parameter: nn.Parameter
    settings: dict[str, Any]
    reasons: dict[str, str]

    @functools.cached_property
    def key(self) -> str:
        """What the parameters of one group have in common. It stays as it was when first read."""
        return settings_key(self.settings)


def one_group_each(assignments: list[ParamSettings]) -> list[dict[str, Any]]:
    """Give each parameter a group, frozen ones too, as in PixArt's and Sana's checkpoints."""
    groups = []
    for assignment in assignments:
        frozen = {} if assignment.parameter.requires_grad else {"requires_grad": False}
        groups.append({"params": [assignment.parameter], **assignment.settings, **frozen})
    return groups


def merged_groups(members: list[ParamSettings], later: list[ParamSettings]) -> dict[str, dict[str, Any]]:
    """Make one group for each ``key``. Those that only ``later`` weights need start empty."""
    groups: dict[str, dict[str, Any]] = {}
    for assignment in members:
        group = groups.setdefault(assignment.key, {"params": [], **assignment.settings})
        group["params"].append(assignment.parameter)
    for assignment in later:
        groups.setdefault(assignment.key, {"params": [], **assignment.settings})
    return groups


def scheduled_fields(key: str) -> tuple[str, ...]:
    """Return the fields that schedulers may keep in a group for a key such as "lr". OneCycle has all four."""
    return key, f"initial_{key}", f"max_{key}", f"min_{key}"


def settings_key(settings: dict[str, Any]) -> str:
    """Return a dict key that is equal for equal settings, whose values need not be hashable."""
    return repr([(key, _comparable(settings[key])) for key in sorted(settings)])


def _comparable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return float(value) if type(value) is int else value


def describe(assignments: list[ParamSettings], unread: Container[str] = ()) -> str:
    """Format a table with a row for the parameters that got the same settings from the same rules."""
    alike: dict[tuple[str, str], list[ParamSettings]] = defaultdict(list)
    for assignment in assignments:
        settings = settings_key(assignment.settings) if assignment.parameter.requires_grad else ""
        alike[settings, _reason(assignment, unread)].append(assignment)

    rows = [_HEADER, *(_row(members, reason) for (_, reason), members in alike.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = (str.rjust, str.rjust, *[str.ljust] * 4)
    return "\n".join(
        "  ".join(align(cell, width) for cell, width, align in zip(row, widths, aligns, strict=True)).rstrip()
        for row in rows
    )


def log_groups(optimizer: Optimizer, table: str) -> None:
    name, count = type(optimizer).__name__, len(optimizer.param_groups)
    log.logger.info("%s with %d parameter group(s):\n%s", name, count, table)


def _row(members: list[ParamSettings], reason: str) -> tuple[str, ...]:
    first = members[0]
    settings = first.settings if first.parameter.requires_grad else {}
    examples = [member.name for member in members[:_EXAMPLES]] + ["..."] * (len(members) > _EXAMPLES)
    return (
        str(len(members)),
        f"{sum(member.parameter.numel() for member in members):,}",
        _number(settings.get("lr")),
        _number(settings.get("weight_decay")),
        reason,
        ", ".join(examples),
    )


def _reason(assignment: ParamSettings, unread: Container[str]) -> str:
    if not assignment.parameter.requires_grad:
        return "frozen"
    reasons = [
        rule
        if field in ("lr", "weight_decay")
        else f"{rule} ({field}={assignment.settings[field]!r}{', not read' * (field in unread)})"
        for field, rule in assignment.reasons.items()
    ]
    return ", ".join(dict.fromkeys(reasons)) or "base values"


def _number(value: Any) -> str:
    return "-" if value is None else f"{float(value):.6g}"

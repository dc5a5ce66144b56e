"""Checks an optimizer's arguments. Each check returns the value as a plain Python one.

They convert no text. ``readers.py`` does that for configs, and uses the same ranges.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mmopt_plugin.errors import did_you_mean

Check = Callable[[str, Any], Any]
_BOUNDS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}


def in_range(value: float, **bounds: float) -> bool:
    """Tell whether a number keeps the bounds: any of ``minimum``, ``maximum``, ``above`` and ``below``."""
    return all(_BOUNDS[name][0](value, bound) for name, bound in bounds.items())


def describe_range(**bounds: float) -> str:
    """Put the bounds of ``in_range`` into words, as in "at least 0 and below 1"."""
    return " and ".join(f"{_BOUNDS[name][1]} {bound}" for name, bound in bounds.items())


def _invalid(name: str, value: Any, expected: str) -> ValueError:
    return ValueError(f"Invalid {name}: {value!r}. It must be {expected}.")


def number(accepts: Callable[[float], bool], expected: str, *, whole: bool = False) -> Check:
    """Make a check of a real number. ``expected`` says in words what ``accepts`` tests."""

    def check(name: str, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not accepts(float(value)):
            raise _invalid(name, value, expected)
        if whole and not float(value).is_integer():
            raise _invalid(name, value, expected)
        return int(value) if whole else float(value)  # type: ignore[call-overload]

    return check


def bounded(*, whole: bool = False, **bounds: float) -> Check:
    """Make a check of a number within the bounds of ``in_range``."""
    expected = f"a {'whole number' if whole else 'number'}, {describe_range(**bounds)}"
    return number(lambda x: in_range(x, **bounds), expected, whole=whole)


non_negative = bounded(minimum=0, below=math.inf)
positive = bounded(above=0)
beta = bounded(minimum=0, below=1)
count = bounded(minimum=0, whole=True)
size = bounded(minimum=1, whole=True)
integer = number(lambda x: True, "a whole number", whole=True)


def learning_rate(name: str, value: Any) -> float | Tensor:
    if value is None:
        raise ValueError(f"Missing {name}: this optimizer has no default for it, and got None.")
    if not isinstance(value, Tensor):
        return non_negative(name, value)
    if value.numel() != 1:
        raise _invalid(name, value, "a number, or a tensor of one element")
    if not value.is_meta:
        non_negative(name, value.item())
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
        raise _invalid(name, value, "True or False")
    return bool(value)


def only(accepted: Any, because: str) -> Check:
    """Make a check that accepts one value, for another project's argument that we cannot honour."""

    def check(name: str, value: Any) -> Any:
        if value != accepted:
            raise _invalid(name, value, f"{accepted!r}: {because}")
        return accepted

    return check


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def one_of(*valid: str) -> Check:
    def check(name: str, value: Any) -> str:
        if value not in valid:
            raise ValueError(f"Invalid {name}: {value!r}. {did_you_mean(value, valid)}")
        return value

    return check


def tuple_of(length: int, check_item: Check) -> Check:
    def check(name: str, value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) or not isinstance(value, Sequence) or len(value) != length:
            raise _invalid(name, value, f"{length} numbers")
        return tuple(check_item(f"{name}[{index}]", item) for index, item in enumerate(value))

    return check


def checked(settings: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """Check and return the settings that have a check. Groups may carry other keys, as in torch."""
    return {name: check(name, settings[name]) for name, check in checks.items() if name in settings}

"""Reads config values as people write them, with no library: ``build_optimizer`` needs only torch.

A reader takes a key and its value. It returns the typed value, or raises a ``ConfigError`` about the key.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import operator
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from mmopt_plugin.errors import ConfigError, did_you_mean, reject_unknown

# mmengine and mmcv leave it in a config wherever no base had anything to delete.
DELETE_KEY = "_delete_"
# Such as 2024_05_01. Python would read a number, but nobody groups a number's digits so.
DATE_LIKE = re.compile(r"\d+(_\d+)*?_\d\d?(_\d+)*")
_BOUNDS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_Settings = TypeVar("_Settings")


def read_settings(cls: type[_Settings], section: str, given: Mapping[str, Any]) -> _Settings:
    """Fills a dataclass whose fields are ``Annotated[type, reader]``. An unset key takes its default."""
    hints = get_type_hints(cls, include_extras=True)
    reject_unknown(section, given, hints)
    values = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        key = f"{section}.{field.name}" if section else field.name
        value = given.get(field.name)
        # A path that has no default to select may be a folder called "none".
        is_word = (
            field.default is dataclasses.MISSING and text_type(cls, field.name) and str(value or "").strip()
        )
        if is_word or not is_unset(value):
            values[field.name] = hints[field.name].__metadata__[0](key, value)
        elif field.default is dataclasses.MISSING:
            raise ConfigError(f"The config has no {key}, which has no default.")
    return cls(**values)


def text_type(cls: type, name: str) -> type | None:
    """``str`` if that field of a ``read_settings`` class takes text or a path, and ``list`` if several."""
    hint = get_type_hints(cls).get(name)
    for option in get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]:
        if option in (str, Path):
            return str
        if get_args(option) == (str,):
            return list
    return None


def is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))


def as_dict(key: str, value: Any) -> dict[Any, Any]:
    """A new dict from any mapping or ``Config``, without ``_delete_``; ``None`` gives an empty one."""
    if value is None:
        return {}
    if isinstance(value, Mapping) or hasattr(value, "_cfg_dict"):
        return {name: item for name, item in value.items() if name != DELETE_KEY}
    raise ConfigError(f"{key} must be a dict of settings, got {value!r}.")


def as_float(key: str, value: Any, **bounds: float) -> float:
    """A finite number, also from a string: YAML reads ``1e-4`` as one. For ``bounds``, see ``_within``."""
    try:
        is_number = isinstance(value, (str, numbers.Real)) and math.isfinite(number := float(value))
    except (ValueError, OverflowError):
        is_number = False
    if is_number and not isinstance(value, bool):
        return _within(key, number, **bounds)
    hint = ""
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?", value.strip()):
        hint = f" Did you mean {value.strip().replace(',', '.')}?"
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", value.strip()):
            hint = f"{hint[:-1]} or {value.strip().replace(',', '')}?"
    raise ConfigError(f"{key} must be a finite number, got {value!r}.{hint}")


def as_int(key: str, value: Any, **bounds: float) -> int:
    number = value if isinstance(value, int) and not isinstance(value, bool) else as_float(key, value)
    if number != int(number):
        raise ConfigError(f"{key} must be a whole number, got {value!r}.")
    return int(_within(key, number, **bounds))


def _within(key: str, number: float, **bounds: float) -> float:
    """The bounds may be ``minimum``, ``maximum``, ``above`` and ``below``."""
    if not all(_BOUNDS[name][0](number, bound) for name, bound in bounds.items()):
        wanted = " and ".join(f"{_BOUNDS[name][1]} {bound}" for name, bound in bounds.items())
        raise ConfigError(f"{key} must be {wanted}, got {number}.")
    return number


def as_bool(key: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ConfigError(f"{key} must be true or false, got {value!r}.")


def as_choice(key: str, value: Any, valid: Iterable[str]) -> str:
    """The valid spelling that matches in any letter case."""
    valid = list(valid)
    for name in valid:
        if isinstance(value, str) and value.strip().lower() == name.lower():
            return name
    raise ConfigError(f"{key}: unknown value {value!r}. {did_you_mean(value, valid)}")


def as_path(key: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, os.PathLike)):
        raise ConfigError(f"{key} must be a path, got {value!r}.")
    return os.path.expanduser(str(value))


def as_text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{key} must be text, got {value!r}.")
    return str(value)


def as_texts(key: str, value: Any) -> list[str]:
    """One string or a list of them. A set is refused, since its order differs from run to run."""
    if not isinstance(value, (str, list, tuple)):
        raise ConfigError(f"{key} must be a list of strings, got {value!r}.")
    return (
        [value] if isinstance(value, str) else [as_text(f"{key}.{i}", text) for i, text in enumerate(value)]
    )

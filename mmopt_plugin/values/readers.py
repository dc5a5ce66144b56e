"""Converts a config's values, as people write them, to their keys' types. Nothing else does.

A reader, such as ``as_float``, takes a key and its value. It returns the typed value, or raises a
``ConfigError`` about the key. ``convert`` picks the reader from a signature's types, and ``read_settings``
from a dataclass. They use no library, since ``build_optimizer`` needs only torch.
"""

from __future__ import annotations

import ast
import dataclasses
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from mmopt_plugin.errors import ConfigError, did_you_mean, reject_unknown
from mmopt_plugin.values.validation import describe_range, in_range

# mmengine and mmcv leave it in a config wherever no base had anything to delete.
DELETE_KEY = "_delete_"
_SEQUENCES = {tuple, list, Sequence, Iterable}
_NUMERAL = re.compile(r"[-+]?[\d.,_]*\d[\d.,_]*([eE][-+]?\d+)?")
_ROUND_BRACKETS = re.compile(r"^\((.*,.*)\)$", re.DOTALL)  # "(true, false)" is no literal of Python's
_Settings = TypeVar("_Settings")
# Such as 2024_05_01. Python would read a number, but nobody groups a number's digits so.
DATE_LIKE = re.compile(r"\d+(_\d+)*?_\d\d?(_\d+)*")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
# Single quotes count only around a whole item, so an apostrophe is none.
_QUOTED_OR_MARK = re.compile(
    r"""(?:^|(?<=[,\[(]))\s*'(?:\\.|[^'\\])*'(?=\s*(?:[],)]|$))|(?<!\w)"(?:\\.|[^"\\])*"|[][(){},]""",
    re.DOTALL,
)


def types_in(annotation: Any) -> set[Any]:
    """Return every type that an annotation mentions. ``tuple[float, float] | None`` has three."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return set(map(type, arguments))
    return {kind for kind in [origin or annotation] if isinstance(kind, type)}.union(
        *map(types_in, arguments)
    )


def convert(key: str, value: Any, types: set[Any]) -> Any:
    """Convert a value to one of the ``types_in`` its key's annotation. Without any, its looks decide.

    ``numbers.Real`` stands for a number that may be whole or not. A list becomes a tuple.
    """
    if isinstance(value, str):
        if str in types:
            return value
        if _NUMERAL.fullmatch(text := value.strip()):
            is_whole = float not in types and text.lstrip("+-").isdecimal()
            value = as_int(key, value) if is_whole else as_float(key, value)
        elif isinstance(value := parse_value(_ROUND_BRACKETS.sub(r"[\1]", text)), list | tuple):
            value = [str(item) if type(item) is int else item for item in value]  # "(0, 0.99)" has two floats
    if isinstance(value, list | tuple):
        if types & {float, int, bool} and not types & _SEQUENCES:
            raise ConfigError(
                f"{key} must be one value, got {value!r}. Is there a comma in place of a point?"
            )
        return tuple(convert(f"{key}[{index}]", item, types) for index, item in enumerate(value))
    if not isinstance(value, str | numbers.Real):
        return value
    if types & {float, numbers.Real}:
        is_number = isinstance(value, numbers.Real) and (bool in types or not isinstance(value, bool))
        return value if is_number else as_float(key, value)
    if bool in types:
        return as_bool(key, value)
    return as_int(key, value) if int in types else value


def read_settings(cls: type[_Settings], section: str, given: Mapping[str, Any]) -> _Settings:
    """Fill a dataclass whose fields are ``Annotated[type, reader]``. An unset key takes its default."""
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
    """Return ``str`` if a field of ``read_settings`` takes text or a path, and ``list`` if several."""
    types = types_in(get_type_hints(cls).get(name))
    if dict in types or not types & {str, Path}:
        return None
    return list if types & _SEQUENCES else str


def is_unset(value: Any) -> bool:
    """Tell whether the value asks for the key's default."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))


def as_dict(key: str, value: Any) -> dict[Any, Any]:
    """Copy any mapping or ``Config`` into a dict, without ``_delete_``. ``None`` gives an empty one."""
    if value is None:
        return {}
    if isinstance(value, Mapping) or hasattr(value, "_cfg_dict"):
        return {name: item for name, item in value.items() if name != DELETE_KEY}
    raise ConfigError(f"{key} must be a dict of settings, got {value!r}.")


def as_float(key: str, value: Any, **bounds: float) -> float:
    """Read a finite number, also from text. The ``bounds`` are those of ``validation.in_range``."""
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
    if not in_range(number, **bounds):
        raise ConfigError(f"{key} must be {describe_range(**bounds)}, got {number}.")
    return number


def as_bool(key: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ConfigError(f"{key} must be true or false, got {value!r}.")


def as_choice(key: str, value: Any, valid: Iterable[str]) -> str:
    """Return the valid spelling that matches in any letter case."""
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
    """Read one string or a list of them. A set is refused, since its order differs from run to run."""
    if not isinstance(value, (str, list, tuple)):
        raise ConfigError(f"{key} must be a list of strings, got {value!r}.")
    return (
        [value] if isinstance(value, str) else [as_text(f"{key}.{i}", text) for i, text in enumerate(value)]
    )


def parse_value(text: str) -> Any:
    """Return the value that the text spells, or else the text. A list's items need no quotes."""
    # "1,5" is more likely a decimal comma than a pair, and the key's own check will say so.
    if re.fullmatch(r"\d+,\d+([eE][-+]?\d+)?", text) or DATE_LIKE.fullmatch(text):
        return text
    if (value := parse_literal(text)) is text and (items := split_list(text)) is not None:
        return list(map(parse_value, items))
    return value


def parse_literal(text: str) -> Any:
    """Return the value of a Python literal or of a word such as ``null``, or else the text itself."""
    source = text.strip()
    try:
        value = ast.literal_eval(node := ast.parse(source, mode="eval").body)
    except (SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
        return _WORDS.get(source.lower(), text)
    # Python would take the end of `"Love" #1 poster` for a comment.
    return text if isinstance(value, str) and ast.get_source_segment(source, node) != source else value


def split_list(text: str) -> list[str] | None:
    """Split a list in square brackets, if that is the text. A comma in quotes or brackets splits nothing."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    inner, commas, opened = text[1:-1], [], []
    for found in _QUOTED_OR_MARK.finditer(inner):
        if found[0] == ",":
            commas.append(found.start())
        elif found[0] in "([{":
            opened.append(len(commas))
        elif found[0] in ")]}" and opened:
            del commas[opened.pop() :]
        elif found[0] == "]":  # as in "[trigger] a cat [photo]"
            return None
    items = [
        inner[start + 1 : end].strip() for start, end in zip([-1, *commas], [*commas, None], strict=True)
    ]
    return items if items[-1] else items[:-1]

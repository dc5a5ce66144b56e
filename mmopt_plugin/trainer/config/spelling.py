"""Keeps how YAML and JSON values were typed until their keys are known, so that ``root: 007`` is no 7."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class _Spelt:
    """A number with its spelling. It acts as its value, since a Python config may compute with it."""

    value: float
    text: str

    def __repr__(self) -> str:
        return repr(self.value)


class _SpeltInt(_Spelt, int):
    """A spelt integer or truth value, since bool can have no subclasses."""


class _SpeltFloat(_Spelt, float):
    pass


def spelt(value: float, text: str) -> Any:
    """Return a number or a truth value that remembers its text."""
    result = _SpeltFloat(value) if isinstance(value, float) else _SpeltInt(value)
    result.value, result.text = value, text
    return result


def settle(node: Any, takes_text: Callable[[str], object], key: str = "") -> Any:
    """Replace each ``spelt`` value by its text, if its dotted key takes text, and else by the plain value."""
    if isinstance(node, _Spelt):
        return node.text if takes_text(key) else node.value
    prefix = key and f"{key}."
    if type(node) in (list, tuple):
        return type(node)(settle(item, takes_text, f"{prefix}{index}") for index, item in enumerate(node))
    if isinstance(node, dict):
        # dict's own methods, because a pure-Python config's would import what its values name.
        items = list(dict.items(node))
        dict.clear(node)
        for name, item in items:
            name = settle(name, lambda _: key.endswith("custom_keys"))
            dict.__setitem__(node, name, settle(item, takes_text, f"{prefix}{name}"))
    return node

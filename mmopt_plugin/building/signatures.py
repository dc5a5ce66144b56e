"""Converts a config's values to what a class's signature asks for: YAML gives ``1e-4`` as a string."""

from __future__ import annotations

import inspect
import numbers
import re
from collections.abc import Callable, Iterable
from typing import Any

from mmopt_plugin.building.values import as_bool, as_float, as_int
from mmopt_plugin.errors import ConfigError, reject_near_misses, reject_unknown

# What these are even where a signature doesn't say.
_KNOWN_TYPES = {
    **dict.fromkeys(("lr", "weight_decay", "momentum"), ("float",)),
    **dict.fromkeys(("betas", "eps"), ("float", "tuple")),
}
_SEQUENCES = {"tuple", "sequence", "list", "iterable"}
_LOOKS_LIKE_A_NUMBER = re.compile(r"[-+]?[\d.,_]*\d[\d.,_]*([eE][-+]?\d+)?")


class Signature:
    """The keyword arguments of a class whose first argument is not the config's to give."""

    def __init__(self, cls: Callable[..., Any]) -> None:
        self.parameters: dict[str, inspect.Parameter] = {}
        self.takes_any_keyword = False
        inits = [vars(base)["__init__"] for base in getattr(cls, "__mro__", ()) if "__init__" in vars(base)]
        signatures = [list(inspect.signature(init).parameters.values())[1:] for init in inits]
        # A class that takes **kwargs most likely hands them to its base class.
        for parameters in signatures or [list(inspect.signature(cls).parameters.values())]:
            for parameter in parameters[1:]:
                if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                    self.parameters.setdefault(parameter.name, parameter)
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                break
            self.takes_any_keyword = True
        self.parameters.pop("defaults", None)  # torch.optim.Optimizer's own

    def numeric_default(self, name: str) -> Any:
        default = self.parameters[name].default if name in self.parameters else None
        return default if isinstance(default, numbers.Real) else None

    def read(self, where: str, given: dict[str, Any], also_valid: Iterable[str] = ()) -> dict[str, Any]:
        """The arguments of a call. ``also_valid`` are keys that the caller has taken out, for suggestions."""
        if self.takes_any_keyword:
            reject_near_misses(where, given, [*self.parameters, *also_valid])
        else:
            reject_unknown(where, given, [*self.parameters, *also_valid])
            for name, parameter in self.parameters.items():
                if parameter.default is parameter.empty and name not in given:
                    raise ConfigError(f"{where}.{name} is missing, and has no default.")
        return self._convert_all(where, given)

    def read_group_fields(self, where: str, given: dict[str, Any]) -> dict[str, Any]:
        """The fields of a parameter group, which may hold the user's own besides the optimizer's."""
        reject_near_misses(where, given, self.parameters)
        return self._convert_all(where, given)

    def _convert_all(self, where: str, given: dict[str, Any]) -> dict[str, Any]:
        return {name: _convert(f"{where}.{name}", given[name], self._types(name)) for name in given}

    def _types(self, name: str) -> set[str]:
        """The lower-case names of the types that an argument's annotation and default mention."""
        types = set(_KNOWN_TYPES.get(name, ()))
        if parameter := self.parameters.get(name):
            if parameter.annotation is not parameter.empty:
                types |= _type_names(parameter.annotation)
            if isinstance(parameter.default, bool | str | tuple):
                types.add(type(parameter.default).__name__)
            elif isinstance(parameter.default, numbers.Real) and "int" not in types:
                types.add("float?")  # "momentum=0" does not say whether a fraction will do
        return types


def from_text(key: str, value: Any) -> Any:
    """With no signature to go by: text that spells a number, a truth value or a list of them becomes that."""
    items = value if isinstance(value, list | tuple) else [value]
    return _convert(key, value, set()) if any(isinstance(item, str) for item in items) else value


def _type_names(annotation: Any) -> set[str]:
    """The lower-case words of an annotation. Other projects' are often text that cannot be evaluated."""
    return set(re.findall(r"[a-z]+", str(annotation).lower()))


def _convert(key: str, value: Any, types: set[str]) -> Any:
    """``value`` as one of the ``_type_names`` given. "float?" keeps whole numbers whole."""
    is_text = isinstance(value, str)
    if is_text and types & {"str", "literal"}:
        return value
    if is_text and value.strip().lower() in ("none", "null"):
        return None
    if is_text and (listed := re.fullmatch(r"\s*[(\[](.*?),?\s*[)\]]\s*", value, re.DOTALL)):
        value = listed[1].split(",")
    elif is_text and types & _SEQUENCES and ", " in value:
        value = value.split(", ")

    if isinstance(value, list | tuple):
        if types & {"float", "int", "bool"} and not types & _SEQUENCES:
            raise ConfigError(
                f"{key} must be one value, got {value!r}. Is there a comma in place of a point?"
            )
        return tuple(_convert(f"{key}[{i}]", item, types) for i, item in enumerate(value))
    if not isinstance(value, str | numbers.Real):
        return value
    if types & {"float", "float?"}:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if is_number or ("bool" in types and isinstance(value, bool)):
            return value
        return as_float(key, value) if "float" in types else _as_number(key, value)
    if "bool" in types:
        return as_bool(key, value)
    if "int" in types:
        return as_int(key, value)
    if isinstance(value, str) and _LOOKS_LIKE_A_NUMBER.fullmatch(value.strip()):
        return _as_number(key, value)
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return as_bool(key, value)
    return value


def _as_number(key: str, value: Any) -> float:
    return as_int(key, value) if re.fullmatch(r"\s*[-+]?\d+\s*", str(value)) else as_float(key, value)

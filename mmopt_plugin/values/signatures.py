"""Converts a config's values to what a class's signature asks for: YAML gives ``1e-4`` as a string."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from mmopt_plugin.errors import ConfigError, reject_near_misses, reject_unknown
from mmopt_plugin.values.readers import convert, types_in

# What these are even where a signature doesn't say.
_KNOWN_TYPES = {
    **dict.fromkeys(("lr", "weight_decay", "momentum"), (float,)),
    **dict.fromkeys(("betas", "eps"), (float, tuple)),
    "requires_grad": (bool,),
}


class Signature:
    """The keyword arguments of a class whose first argument is not the config's to give."""

    def __init__(self, cls: Callable[..., Any]) -> None:
        self.parameters: dict[str, inspect.Parameter] = {}
        self.takes_any_keyword = False
        inits = [vars(base)["__init__"] for base in getattr(cls, "__mro__", ()) if "__init__" in vars(base)]
        # A class that takes **kwargs most likely hands them to its base class.
        for function in inits or [cls]:
            start = 1 if inits else 0  # past self
            parameters = list(inspect.signature(function).parameters.values())[start:]
            for parameter in parameters[1:]:
                if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                    self.parameters.setdefault(parameter.name, _evaluated(parameter, function))
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                break
            self.takes_any_keyword = True
        self.parameters.pop("defaults", None)  # torch.optim.Optimizer's own

    def numeric_default(self, name: str) -> Any:
        default = self.parameters[name].default if name in self.parameters else None
        return default if isinstance(default, numbers.Real) else None

    def read(self, where: str, given: dict[str, Any], also_valid: Iterable[str] = ()) -> dict[str, Any]:
        """Check and convert a call's arguments. ``also_valid`` are keys that the caller has taken out."""
        if self.takes_any_keyword:
            reject_near_misses(where, given, [*self.parameters, *also_valid])
        else:
            reject_unknown(where, given, [*self.parameters, *also_valid])
            for name, parameter in self.parameters.items():
                if parameter.default is parameter.empty and name not in given:
                    raise ConfigError(f"{where}.{name} is missing, and has no default.")
        return self.convert(where, given)

    def convert(self, where: str, given: dict[str, Any]) -> dict[str, Any]:
        """Convert each value to its argument's type. A parameter group may hold other keys too."""
        return {name: convert(f"{where}.{name}", given[name], self._types(name)) for name in given}

    def _types(self, name: str) -> set[Any]:
        """Return the types that an argument's name, annotation and default suggest."""
        types: set[Any] = set(_KNOWN_TYPES.get(name, ()))
        if parameter := self.parameters.get(name):
            types |= types_in(parameter.annotation)
            if isinstance(parameter.default, bool | str | tuple):
                types.add(type(parameter.default))
            elif isinstance(parameter.default, numbers.Real) and int not in types:
                types.add(numbers.Real)  # "momentum=0" does not say whether a fraction will do
        return types


def _evaluated(parameter: inspect.Parameter, function: Callable[..., Any]) -> inspect.Parameter:
    """Evaluate an annotation that is text. ``object`` stands for a name that only a type checker imports."""
    with contextlib.suppress(AttributeError, SyntaxError, TypeError):
        if isinstance(parameter.annotation, str):
            names = defaultdict(lambda: object, vars(builtins) | inspect.unwrap(function).__globals__)
            return parameter.replace(annotation=eval(parameter.annotation, {}, names))
    return parameter

"""The words of elementwise math, in torch. Each fused back end has its own of the same names.

Besides these, the math may use ``+ - * /``, ``<`` and ``>``, and call other functions of its file.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mmopt_plugin.backends.rule import Elementwise

# A tensor here, a SIMD vector on the CPU and a chunk in Triton.
Values: TypeAlias = Any
ValueTuple: TypeAlias = tuple[Values, ...]


def ema(average: Tensor, value: Tensor, one_minus_beta: float) -> Tensor:
    """Advance a running mean. Rounded to fp32, ``1 − β`` keeps the digits that ``β`` itself would lose."""
    return average.lerp(value, one_minus_beta)


def where(condition: Tensor | bool, chosen: Values, otherwise: Values) -> Values:
    if isinstance(condition, Tensor):
        return torch.where(condition, chosen, otherwise)
    return chosen if condition else otherwise


def sign(fresh: Tensor) -> Tensor:
    """Return the signs. Give it a value that you don't use again, since it may be overwritten."""
    return fresh.sign_()


def sqrt(values: Tensor) -> Tensor:
    return values.sqrt()


def maximum(values: Tensor, least: Values) -> Tensor:
    return values.clamp_min(least)


def minimum(values: Tensor, most: Values) -> Tensor:
    return values.clamp_max(most)


def translate(
    function: Callable[..., Any],
    words: Mapping[str, Any],
    compile_: Callable[..., Any],
    constant: Callable[..., Any],
) -> Any:
    """Compile a function, and those that it calls, with a back end's ``words`` in place of ours."""
    scope = {**function.__globals__, **words}
    for name in set(function.__code__.co_names) - words.keys():
        if isinstance(scope.get(name), FunctionType):
            scope[name] = translate(scope[name], words, compile_, constant)
        elif isinstance(scope.get(name), (int, float)):
            scope[name] = constant(scope[name])
    return compile_(FunctionType(function.__code__, scope))


# A kernel always has two states and two scalars. These three hand the math as many as its rule declares, and
# hand the others back unchanged. `kernel_functions` binds the names in capitals.
ADVANCE: Any = None
MEASURE: Any = None
DECIDE: Any = None
STATES = SCALARS = 0


def _padded_advance(
    h: Values, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple, rate: Values
) -> ValueTuple:
    direction, new = ADVANCE(h, g, p, state[:STATES], scalars[:SCALARS], rate)
    first, second = new + state[STATES:]
    return direction, first, second


def _padded_measure(h: Values, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple) -> ValueTuple:
    first, second, third = MEASURE(h, g, p, state[:STATES], scalars[:SCALARS])
    return first, second, third


def _padded_decide(h: Values, sums: ValueTuple, scalars: ValueTuple) -> ValueTuple:
    factor, new = DECIDE(h, sums, scalars[:SCALARS])
    first, second = new + scalars[SCALARS:]
    return factor, first, second


def kernel_functions(math: Elementwise, states: int, scalars: int) -> list[Callable[..., Any]]:
    """Adapt ``math.functions`` to the fused drivers' calls, ready for ``translate``."""
    bound = dict(
        ADVANCE=math.advance, MEASURE=math.measure, DECIDE=math.decide, STATES=states, SCALARS=scalars
    )
    adapters = (_padded_advance, _padded_measure, _padded_decide)[: len(math.functions)]
    return [FunctionType(adapter.__code__, {**globals(), **bound}) for adapter in adapters]

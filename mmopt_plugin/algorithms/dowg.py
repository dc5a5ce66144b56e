"""DoWG (Khaled, Mishchenko and Jin 2023, arXiv 2305.16284), with one step size per tensor."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from mmopt_plugin.backends.reference.elementwise import elementwise_rule
from mmopt_plugin.backends.rule import Elementwise, Rule
from mmopt_plugin.backends.vocabulary import Values, ValueTuple, maximum, minimum, sqrt, where
from mmopt_plugin.engine.algorithm import Algorithm, Group, State, int8_code
from mmopt_plugin.state.codes import TINY
from mmopt_plugin.state.spec import Shape, StateSpec
from mmopt_plugin.values import validation


class Hyperparameters(NamedTuple):
    lr: float
    decay: float  # always 0: DoWG adds its decay to the gradient
    coupled_decay: float
    r_epsilon: float
    clip: float
    eps: float


def _clipped(h: Hyperparameters, g: Values) -> Values:
    return maximum(minimum(g, h.clip), -h.clip)


def _measure(h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple) -> ValueTuple:
    (displacement,) = state
    clipped = _clipped(h, g)
    return g * g, clipped * clipped, displacement * displacement


def _hypot(a: Values, b: Values) -> Values:
    unit = maximum(maximum(a, b), TINY)  # or the squares could leave fp32's range
    return unit * sqrt((a / unit) * (a / unit) + (b / unit) * (b / unit))


def _decide(h: Hyperparameters, sums: ValueTuple, scalars: ValueTuple) -> ValueTuple:
    """Choose the step size, and advance the two scalars.

    Keeps ``sqrt(v) / r``, which is the size of a gradient norm, because ``v`` itself underflows.
    """
    _, squared_grad_norm, squared_distance = sums
    max_distance, weighted_grad_norm = scalars
    r = maximum(maximum(max_distance, sqrt(squared_distance)), h.r_epsilon)
    weighted_norm = _hypot(weighted_grad_norm * (max_distance / r), sqrt(squared_grad_norm))
    return where(weighted_norm > 0, r / (weighted_norm + h.eps / r), 0.0), (r, weighted_norm)


def _advance(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple, rate: Values
) -> ValueTuple:
    (displacement,) = state
    direction = _clipped(h, g) + h.coupled_decay * p
    return direction, (displacement - rate * direction,)


_MATH = Elementwise(_advance, _measure, _decide, reads_weight=True)


def _hyperparameters(group: Group) -> Hyperparameters:
    clip = math.inf if group["clip"] is None else group["clip"]
    return Hyperparameters(0.0, 0.0, group["weight_decay"], group["r_epsilon"], clip, group["eps"])


def _resume(param: Tensor, state: State) -> State:
    """Turn the original's starting weights into our displacement.

    The original saves its starting weights, and the weights may be loaded after the optimizer.
    """
    if "x0" not in state:
        return state
    resumed = dict(state)
    start = resumed.pop("x0").to(param.device)
    return {**resumed, "displacement": param.to(start.dtype) - start}


def dowg(*, quantised: bool) -> Algorithm:
    def rule(shape: Shape, group: Group, state: State) -> Rule:
        code = int8_code(shape, group, stochastic=True) if quantised else None
        full = {"x0": StateSpec(shape)} if "x0" in state else {"displacement": StateSpec(shape, code)}
        scalar = StateSpec((1,), replicated=True)
        return elementwise_rule(_MATH, full, {"max_distance": scalar, "weighted_grad_norm": scalar})

    return Algorithm(
        "DoWG",
        rule,
        _hyperparameters,
        checks={
            "r_epsilon": validation.number(lambda x: TINY <= x < math.inf, "a finite number above 0"),
            "clip": validation.optional(validation.positive),
            "eps": validation.non_negative,
        },
        state_names=("displacement", "x0", "max_distance", "weighted_grad_norm"),
        probe_settings=dict(r_epsilon=100.0, clip=0.5, eps=1e-6),
        is_quantised=lambda group: quantised,
        resume=_resume,
    )

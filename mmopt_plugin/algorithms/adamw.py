"""AdamW (Loshchilov and Hutter 2019), and its cautious form (Liang et al. 2024, arXiv 2411.16085)."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mmopt_plugin.backends.reference.elementwise import elementwise_rule
from mmopt_plugin.backends.rule import LEAST_AGREEMENT, Elementwise, Rule
from mmopt_plugin.backends.vocabulary import Values, ValueTuple, ema, maximum, sqrt, where
from mmopt_plugin.engine.algorithm import (
    Algorithm,
    Group,
    State,
    decay_of,
    int8_code,
    with_bitsandbytes_overrides,
)
from mmopt_plugin.state.codes import TINY, LogCode
from mmopt_plugin.state.spec import Shape, StateSpec
from mmopt_plugin.state.storage import Packing
from mmopt_plugin.values import validation

_LEAST_ROOT = 2.0**-63  # where v has underflowed and m has not, it keeps their ratio small


class Hyperparameters(NamedTuple):
    lr: float
    decay: float
    one_minus_beta1: float
    one_minus_beta2: float
    eps: float
    grad_sign: float  # −1 to maximise
    m_correction: float = 1.0  # the bias corrections of m and of sqrt(v)
    v_correction: float = 1.0


def _momentum(h: Hyperparameters, g: Values, m: Values) -> Values:
    return ema(m, g * h.grad_sign, h.one_minus_beta1)


def _direction(h: Hyperparameters, m: Values, root: Values) -> Values:
    return m * h.m_correction / (root * h.v_correction + h.eps)


def _plain(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple, rate: Values
) -> ValueTuple:
    m, v = state
    m, v = _momentum(h, g, m), ema(v, g * g, h.one_minus_beta2)
    return _direction(h, m, sqrt(v)), (m, v)


def _packed(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple, rate: Values
) -> ValueTuple:
    """Advance AdamW from the form that its 8-bit state has.

    Codes hold ``m / sqrt(v)`` and ``sqrt(v)``. That ratio is near 1 however uneven the gradients are.
    """
    ratio, root = state
    m = _momentum(h, g, ratio * (root + _LEAST_ROOT))
    root = sqrt(ema(root * root, g * g, h.one_minus_beta2))
    return _direction(h, m, root), (m / (root + _LEAST_ROOT), root)


def _amsgrad(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple, rate: Values
) -> ValueTuple:
    m, v, most = state
    m, v = _momentum(h, g, m), ema(v, g * g, h.one_minus_beta2)
    most = maximum(most, v)
    return _direction(h, m, sqrt(most)), (m, v, most)


def _sign(values: Values) -> Values:
    return where(values > 0, 1.0, where(values < 0, -1.0, 0.0))


def _counts(h: Hyperparameters, g: Values, m: Values) -> ValueTuple:
    """Return the terms whose sums show a bad gradient, and the share of elements that the mask lets move."""
    return g * g, where(_sign(g) * h.grad_sign * m > 0, 1.0, 0.0), _sign(g) * _sign(g)


def _masked(h: Hyperparameters, g: Values, advanced: ValueTuple) -> ValueTuple:
    direction, state = advanced
    m = state[0]  # or its ratio to sqrt(v), which has the same sign
    _, agrees, _ = _counts(h, g, m)
    return direction * agrees, state


def _decide(h: Hyperparameters, sums: ValueTuple, scalars: ValueTuple) -> ValueTuple:
    _, agreeing, nonzero = sums
    return 1 / maximum(agreeing / maximum(nonzero, 1.0), LEAST_AGREEMENT), scalars


def _measure(h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple) -> ValueTuple:
    m = state[0]  # with or without amsgrad's third
    return _counts(h, g, _momentum(h, g, m))


def _measure_packed(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple
) -> ValueTuple:
    ratio, root = state
    return _counts(h, g, _momentum(h, g, ratio * (root + _LEAST_ROOT)))


def _cautious(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple, rate: Values
) -> ValueTuple:
    return _masked(h, g, _plain(h, g, p, state, scalars, rate))


def _cautious_packed(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple, rate: Values
) -> ValueTuple:
    return _masked(h, g, _packed(h, g, p, state, scalars, rate))


def _cautious_amsgrad(h: Hyperparameters, g: Values, *others: Any) -> ValueTuple:
    return _masked(h, g, _amsgrad(h, g, *others))


# By form, and then by `cautious`.
_MATH = {
    "plain": (Elementwise(_plain), Elementwise(_cautious, _measure, _decide)),
    "packed": (Elementwise(_packed), Elementwise(_cautious_packed, _measure_packed, _decide)),
    "amsgrad": (Elementwise(_amsgrad), Elementwise(_cautious_amsgrad, _measure, _decide)),
}


def _pack(state: dict[str, Tensor]) -> dict[str, Tensor]:
    root = state["exp_avg_sq"].float().sqrt()
    return {"exp_avg": state["exp_avg"].float() / (root + _LEAST_ROOT), "exp_avg_sq": root}


def _unpack(state: dict[str, Tensor]) -> dict[str, Tensor]:
    root = state["exp_avg_sq"]
    return {"exp_avg": state["exp_avg"] * (root + _LEAST_ROOT), "exp_avg_sq": root * root}


def _hyperparameters(group: Group) -> Hyperparameters:
    beta1, beta2 = group["betas"]
    eps, grad_sign = max(group["eps"], TINY), -1.0 if group["maximize"] else 1.0  # eps=0 must not give 0 / 0
    return Hyperparameters(0.0, decay_of(group), 1 - beta1, 1 - beta2, eps, grad_sign)


def at_adamw_step(h: Any, step: Any) -> Hyperparameters:
    c1, c2 = (
        1 - np.float_power(1 - complement, step) for complement in (h.one_minus_beta1, h.one_minus_beta2)
    )
    return h._replace(m_correction=1 / c1, v_correction=1 / np.sqrt(c2))


def adamw(*, quantised: bool) -> Algorithm:
    def rule(shape: Shape, group: Group, state: State) -> Rule:
        code = int8_code(shape, group) if quantised and not group["amsgrad"] else None
        full = {
            "exp_avg": StateSpec(shape, code),
            "exp_avg_sq": StateSpec(shape, code and LogCode(code.block_size)),
        }
        most = {"max_exp_avg_sq": StateSpec(shape, optional=True)}
        cautious = group.get("cautious", False)
        if group["amsgrad"]:
            unfused = elementwise_rule(_MATH["amsgrad"][cautious], full | most)
            return replace(unfused, unfused_because="amsgrad has no kernel")
        fused = elementwise_rule(_MATH["packed" if code else "plain"][cautious], full)
        return replace(fused, state=full | most) if "max_exp_avg_sq" in state else fused

    return Algorithm(
        "AdamW",
        rule,
        _hyperparameters,
        checks={
            "betas": validation.tuple_of(2, validation.beta),
            "eps": validation.non_negative,
            "cautious": validation.flag,
            "maximize": validation.flag,
            "amsgrad": validation.only(False, "AdamW8bit has no amsgrad; AdamW has")
            if quantised
            else validation.flag,
        },
        state_names=("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
        structure=lambda group: (group.get("cautious"), group["amsgrad"]),
        at_step=at_adamw_step,
        probe_settings=dict(betas=(0.7, 0.9), eps=1e-3),
        is_quantised=lambda group: quantised,
        for_weight=with_bitsandbytes_overrides if quantised else Algorithm.for_weight,
        modes=("cautious",),
        packing=Packing(_pack, _unpack),
    )

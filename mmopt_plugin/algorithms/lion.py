"""Lion (Chen et al. 2023, arXiv 2302.06675)."""

from __future__ import annotations

from typing import NamedTuple

from mmopt_plugin.backends.reference.elementwise import elementwise_rule
from mmopt_plugin.backends.rule import Elementwise, Rule
from mmopt_plugin.backends.vocabulary import Values, ValueTuple, ema, sign
from mmopt_plugin.engine.algorithm import Algorithm, Group, State, int8_code, with_bitsandbytes_overrides
from mmopt_plugin.state.spec import Shape, StateSpec
from mmopt_plugin.values import validation


class Hyperparameters(NamedTuple):
    lr: float
    decay: float
    one_minus_beta1: float
    one_minus_beta2: float


def _advance(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple, rate: Values
) -> ValueTuple:
    (m,) = state
    return sign(ema(m, g, h.one_minus_beta1)), (ema(m, g, h.one_minus_beta2),)


SIGN_DESCENT = Elementwise(_advance)


def _hyperparameters(group: Group) -> Hyperparameters:
    beta1, beta2 = group["betas"]
    return Hyperparameters(0.0, group["weight_decay"], 1 - beta1, 1 - beta2)


def lion(*, quantised: bool) -> Algorithm:
    def rule(shape: Shape, group: Group, state: State) -> Rule:
        code = int8_code(shape, group) if quantised else None
        return elementwise_rule(SIGN_DESCENT, {"exp_avg": StateSpec(shape, code)})

    return Algorithm(
        "Lion",
        rule,
        _hyperparameters,
        checks={"betas": validation.tuple_of(2, validation.beta)},
        state_names=("exp_avg",),
        probe_settings=dict(betas=(0.7, 0.9)),
        is_quantised=lambda group: quantised,
        for_weight=with_bitsandbytes_overrides,
    )

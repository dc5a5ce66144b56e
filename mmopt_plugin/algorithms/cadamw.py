"""CAdamW, after Ascend's AscendSpeed: Lion's math with equal betas, and momentum in scaled fp16."""

from __future__ import annotations

from mmopt_plugin.algorithms.lion import SIGN_DESCENT, Hyperparameters
from mmopt_plugin.backends.reference.elementwise import elementwise_rule
from mmopt_plugin.backends.rule import Rule
from mmopt_plugin.engine.algorithm import Algorithm, Group, State
from mmopt_plugin.state.codes import HalfCode
from mmopt_plugin.state.spec import Shape, StateSpec
from mmopt_plugin.values import validation


def _rule(shape: Shape, group: Group, state: State) -> Rule:
    code = HalfCode(group["eps"]) if len(shape) > 1 and all(shape) else None
    return elementwise_rule(SIGN_DESCENT, {"exp_avg": StateSpec(shape, code)})


def _hyperparameters(group: Group) -> Hyperparameters:
    return Hyperparameters(0.0, group["weight_decay"], 1 - group["beta"], 1 - group["beta"])


CADAMW = Algorithm(
    "CAdamW",
    _rule,
    _hyperparameters,
    checks={"beta": validation.beta, "eps": validation.non_negative},
    state_names=("exp_avg",),
    structure=lambda group: group["eps"],
    probe_settings=dict(beta=0.9, eps=1e-8),
)

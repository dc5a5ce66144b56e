"""CAdamW, after Ascend's AscendSpeed: Lion's math with equal betas, and momentum in scaled fp16."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mmopt_plugin.algorithms.lion import SIGN_DESCENT, Hyperparameters
from mmopt_plugin.backends.reference.elementwise import elementwise_rule
from mmopt_plugin.backends.rule import Rule
from mmopt_plugin.engine import validation
from mmopt_plugin.engine.algorithm import Algorithm, Group, State
from mmopt_plugin.state.codes import HalfCode
from mmopt_plugin.state.spec import Shape, StateSpec


def _rule(shape: Shape, group: Group, state: State) -> Rule:
    code = HalfCode(group["eps"]) if len(shape) > 1 and all(shape) else None
    return elementwise_rule(SIGN_DESCENT, {"exp_avg": StateSpec(shape, code)})


def _hyperparameters(group: Group) -> Hyperparameters:
    return Hyperparameters(0.0, group["weight_decay"], 1 - group["beta"], 1 - group["beta"])


def _is_original(group: Group, state_keys: set[str]) -> bool:
    return "beta" in group and "eps" in group and state_keys <= {"step", "exp_avg", "qs_val_1"}


def _import_state(state: dict[str, Any]) -> dict[str, Any]:
    if "qs_val_1" in state:
        state["exp_avg"] = state["exp_avg"].float() * state.pop("qs_val_1")
    return state


def _export_state(param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    """The original multiplies its momentum by one scale per last dimension."""
    return {**state, "qs_val_1": state["exp_avg"].new_ones(*param.shape[:-1], 1) if param.dim() else 1.0}


CADAMW = Algorithm(
    "CAdamW",
    _rule,
    _hyperparameters,
    checks={"beta": validation.beta, "eps": validation.non_negative},
    state_names=("exp_avg",),
    structure=lambda group: group["eps"],
    probe_settings=dict(beta=0.9, eps=1e-8),
    is_original=_is_original,
    import_state=_import_state,
    export_state=_export_state,
)

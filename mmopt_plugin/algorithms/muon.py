"""Muon (Jordan et al. 2024) with normalised rows and a cautious mask, and AdamW for the other weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mmopt_plugin.algorithms.adamw import adamw, at_adamw_step
from mmopt_plugin.backends.newton_schulz import NewtonSchulz
from mmopt_plugin.backends.reference.view import View, agreeing_share, assign, is_finite
from mmopt_plugin.backends.rule import ROW_EPS, ROW_RATE, MuonKernel, Passes, Rule
from mmopt_plugin.engine.algorithm import INFERRED_ROLES, Algorithm, Group, State, decay_of, int8_code
from mmopt_plugin.state.codes import TINY
from mmopt_plugin.state.spec import Shape, StateSpec
from mmopt_plugin.state.storage import Packing
from mmopt_plugin.values import validation

_ADAMW = {8: adamw(quantised=True), 32: adamw(quantised=False)}
_MULTIPLIERS = "adamw_lr_mult", "adamw_decay_mult"
_ADAMW_BLOCK_SIZE = 256  # AdamW8bit's, whose code for the second moment needs short blocks
_SHORTEST_SIDE = 4

Split = int | Sequence[int]  # into so many equal parts, or into parts of these many rows
# By weight, for the groups in which our constructors have left `use_muon` and `split` as None.
ROLES_IN_MIXED_GROUPS = WeakIdKeyDictionary()


class Hyperparameters(NamedTuple):
    """AdamW's hyperparameters under the names that its math reads, followed by Muon's own."""

    lr: Any
    decay: float
    one_minus_beta1: float
    one_minus_beta2: float
    eps: float
    grad_sign: float
    m_correction: float
    v_correction: float
    adamw_lr_mult: float
    muon_decay: float
    one_minus_momentum: float
    look_ahead: float  # the gradient's further share in u: 1 − momentum under nesterov, and otherwise 0
    normalize_rows: float  # 1 or 0
    cautious: float  # 1 or 0


def _reference(view: View, h: Hyperparameters, *, row_dims: int) -> Passes:
    def momentum() -> Tensor:
        return torch.lerp(
            view.read("momentum_buffer"), view.grad(), h.one_minus_momentum, out=view.temporary()
        )

    def masked_direction() -> tuple[Tensor, Tensor]:
        mask = (view.work * view.grad()).gt_(0)
        return view.temporary().copy_(view.work), mask

    view.work.copy_(momentum().lerp_(view.grad(), h.look_ahead))
    (squares,) = yield (view.square(view.grad()).sum(),)  # and `work` comes back as the direction
    ok = view.ok = is_finite(squares)

    across = tuple(range(row_dims, len(view.shape)))
    direction, mask = masked_direction()
    row_sums = direction.square_().sum(across, True)
    old = view.read("exp_avg_sq_row", tuple(row_sums.shape))
    statistic = old.lerp(row_sums / math.prod(view.shape[row_dims:]), ROW_RATE)
    factor = statistic.sqrt().add_(ROW_EPS).reciprocal_() if h.normalize_rows else torch.ones_like(statistic)
    terms = [row_sums.sum(), (row_sums * factor * factor).sum(), mask.sum(), view.grad().count_nonzero()]
    del direction, mask
    ((before, after, agreeing, nonzero),) = yield (torch.stack(terms),)

    assign(old, statistic, ok)
    view.write("momentum_buffer", momentum(), ok)
    direction, mask = masked_direction()
    factor.mul_((before / after.clamp_min(TINY)).sqrt())
    if h.cautious:
        direction.mul_(mask)
        factor.div_(agreeing_share(agreeing, nonzero))
    del mask
    view.descend(direction.nan_to_num_(0.0, 0.0, 0.0), factor.where(ok, 0.0), h.lr, h.lr * h.muon_decay, ok)


def suits_muon(shape: Shape) -> bool:
    """Tell whether a shape is neither a vector, a thin matrix nor a depthwise convolution.

    The rows of a depthwise convolution share no inputs.
    """
    is_depthwise = len(shape) > 2 and shape[1] == 1
    return len(shape) > 1 and not is_depthwise and min(shape[0], math.prod(shape[1:])) >= _SHORTEST_SIDE


def _is_stack(shape: Shape, split: Split) -> bool:
    """Tell whether ``split`` asks for a stack of matrices, such as experts: for one or more of each."""
    return len(shape) == 3 and shape[0] > 1 and isinstance(split, int) and split % shape[0] == 0


def _for_weight(shape: Shape, group: Group, state: State, role: Any = None) -> dict[str, Any]:
    """Decide a weight's ``use_muon`` and ``split``: by its group, its state, its role, then its shape."""
    is_hidden, split = role or (True, 1)
    if "exp_avg_sq_row" in state and (state["exp_avg_sq_row"].dim() == 2) != _is_stack(shape, split):
        split = 1 if _is_stack(shape, split) else shape[0]
    split = group.get("split") or split
    takes_muon = is_hidden and (suits_muon(shape) or _is_stack(shape, split))
    if "momentum_buffer" in state or "exp_avg" in state:
        takes_muon = "momentum_buffer" in state
    if group.get("use_muon") is not None:
        takes_muon = group["use_muon"] and len(shape) > 1
    return {**group, "use_muon": takes_muon, "split": split}


def _for_param(param: Tensor, group: Group, state: State, role: Any) -> dict[str, Any]:
    if role is None and "use_muon" in group:  # it has joined its group late, or others have
        role = ROLES_IN_MIXED_GROUPS.get(param)
    return _for_weight(tuple(param.shape), group, state, role)


def _matrix_rows(shape: Shape, rows: int, split: Split) -> tuple[int, ...]:
    if not isinstance(split, int):
        if sum(split) != rows:
            raise ValueError(f"split={list(split)} does not add up to the rows of a weight of shape {shape}")
        return tuple(split)
    if rows % split:
        raise ValueError(f"split={split} does not divide the rows of a weight of shape {shape}")
    return (rows // split,) * split


def as_adamw(group: Group) -> dict[str, Any]:
    """Return the group as AdamW reads it. ``betas`` and ``eps`` are what other Muons call its settings."""
    own = dict(betas=group["adamw_betas"], eps=group["adamw_eps"], amsgrad=False, maximize=False)
    return {**own, **group, "block_size": min(group["block_size"], _ADAMW_BLOCK_SIZE)}


def _rule(shape: Shape, group: Group, state: State) -> Rule:
    group = _for_weight(shape, group, state)
    if not group["use_muon"]:
        return _ADAMW[group["optim_bits"]].rule(shape, as_adamw(group), state)
    row_dims = 2 if _is_stack(shape, group["split"]) else 1
    if row_dims == 2:  # a block must not cross from one of a matrix's rows to the next
        group["block_size"] = next(n for n in range(group["block_size"], 0, -1) if shape[2] % n == 0)
    specs = {
        "momentum_buffer": StateSpec(shape, int8_code(shape, group) if _is_quantised(group) else None),
        "exp_avg_sq_row": StateSpec(shape[:row_dims], optional=True),  # torch's Muon has none
    }
    return Rule(
        partial(_reference, row_dims=row_dims),
        specs,
        sums=((1,), (4,)),
        kernel=MuonKernel(),
        full_state=("momentum_buffer",),
        small_state=("exp_avg_sq_row",),
        matrix_function=NewtonSchulz(group["ns_steps"] or 0),
        matrix_rows=_matrix_rows(shape, math.prod(shape[:row_dims]), group["split"]),
        row_dims=row_dims,
    )


def _is_quantised(group: Group) -> bool:
    return group["optim_bits"] == 8


def _hyperparameters(group: Group) -> Hyperparameters:
    share, decay, lr_mult = 1 - group["momentum"], decay_of(group), group.get("adamw_lr_mult", 1.0)
    adamw_decay = group["weight_decay"] * lr_mult * group.get("adamw_decay_mult", 1.0)
    of_adamw = _ADAMW[32].hyperparameters({**as_adamw(group), "weight_decay": adamw_decay})
    own = decay, share, share * group["nesterov"], group["normalize_rows"], group.get("cautious", False)
    return Hyperparameters._make((*of_adamw, lr_mult, *own))


def _at_step(h: Any, step: Any) -> Hyperparameters:
    """Fill in AdamW's bias corrections. The first also carries the multiplier of its lr."""
    h = at_adamw_step(h, step)
    return h._replace(m_correction=h.m_correction * h.adamw_lr_mult)


def _check_split(name: str, value: Any) -> Split:
    if isinstance(value, (list, tuple)) and value:
        return validation.tuple_of(len(value), validation.size)(name, value)
    return validation.size(name, value)


def _for_adamw_alone(convert: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    return lambda state: convert(state) if "exp_avg" in state else state


MUON = Algorithm(
    "Muon",
    _rule,
    _hyperparameters,
    checks={
        "momentum": validation.beta,
        "ns_steps": validation.optional(validation.size),
        **dict.fromkeys(("adamw_betas", "betas"), validation.tuple_of(2, validation.beta)),
        **dict.fromkeys(("adamw_eps", "eps", *_MULTIPLIERS), validation.non_negative),
        "use_muon": validation.optional(validation.flag),
        "split": validation.optional(_check_split),
        **dict.fromkeys(("nesterov", "cautious", "normalize_rows"), validation.flag),
    },
    state_names=("momentum_buffer", "exp_avg_sq_row", "exp_avg", "exp_avg_sq"),
    structure=lambda group: tuple(map(group.get, ("use_muon", "split", "ns_steps", "cautious"))),
    for_weight=_for_param,
    at_step=_at_step,
    # One Newton-Schulz step, since each further one in bf16 spreads a last bit's difference.
    probe_settings=dict(momentum=0.8, ns_steps=1, split=1, betas=(0.7, 0.9), eps=1e-3),
    is_quantised=_is_quantised,
    modes=("cautious",),
    unsaved=(*_MULTIPLIERS, INFERRED_ROLES),
    packing=Packing(*map(_for_adamw_alone, _ADAMW[8].packing)),
)

"""CAME (Luo et al. 2023, arXiv 2307.02047), with optional bias correction and a cautious mask."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmopt_plugin.backends.reference.view import View, agreeing_share, assign, in_fp32, is_finite
from mmopt_plugin.backends.rule import CameKernel, Passes, Rule
from mmopt_plugin.engine.algorithm import Algorithm, Group, State, decay_of, int8_code
from mmopt_plugin.state.codes import TINY, Code, Int4Code
from mmopt_plugin.state.spec import Shape, StateSpec
from mmopt_plugin.values import validation

# "stack" is a batch of matrices over the last two dimensions. Each lies whole on one rank.
Layout = Literal["unfactored", "matrix", "stack"]
FACTORINGS = ("matrix", "trailing", "rows")
FACTORS = ("exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_res_row", "exp_avg_res_col")
_INT4_BLOCK_SIZE = 128  # 15 levels cannot span the values of a longer one
_check_bits = validation.number(lambda x: x in (4, 8, 32), "4, 8 or 32", whole=True)
check_eps = validation.tuple_of(2, validation.non_negative)


class Hyperparameters(NamedTuple):
    lr: Any
    decay: float  # decoupled, times lr
    fixed_decay: float  # decoupled, not times lr
    coupled_decay: float  # added to the gradient
    one_minus_beta1: float
    one_minus_beta2: float
    one_minus_beta3: float
    eps1: float
    eps2: float
    clip_threshold: float
    step_limit: float  # inf for none
    corrected: float  # 1 or 0
    m_correction: float = 1.0  # the bias corrections: 1 / c1, sqrt(c2) and sqrt(c3)
    v_correction: float = 1.0
    residual_correction: float = 1.0


def _gradient(view: View, h: Hyperparameters) -> Tensor:
    return view.grad().add(view.weight(), alpha=h.coupled_decay) if h.coupled_decay else view.grad()


def _statistic(old: Tensor, sums: Tensor, count: int, eps: float, one_minus_beta: float) -> Tensor:
    """Advance a running mean of squares, with a floor that keeps its root safe to divide by."""
    return old.lerp(torch.add(max(eps, 2 * TINY / one_minus_beta), sums, alpha=1 / count), one_minus_beta)


def _clip_divisor(view: View, h: Hyperparameters, norm: Tensor, gain: float) -> Tensor:
    """Return what to divide by, so that ``u = gain · x`` is clipped, given ``‖x‖``."""
    return norm.mul_(1 / (math.sqrt(math.prod(view.shape)) * h.clip_threshold)).clamp_min_(1 / gain)


def _agreement(m: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cautious mask, and the counts of its ones and of the elements that have a gradient."""
    mask = (m * g).gt_(0)
    return mask, torch.stack([mask.sum(), g.count_nonzero()])


def _descend(
    view: View, h: Hyperparameters, direction: Tensor, factor: Tensor, ok: Tensor, gain: float
) -> None:
    if h.step_limit < math.inf:
        most = h.step_limit / gain
        direction, factor = torch.mul(direction, factor, out=view.temporary()).clamp_(-most, most), ok
    view.descend(direction, factor, h.lr, h.lr * h.decay + h.fixed_decay, ok, gain)


def _unfactored(view: View, h: Hyperparameters, *, ams_bound: bool, cautious: bool) -> Passes:
    def moments() -> tuple[Tensor, Tensor, Tensor]:
        square = view.square(_gradient(view, h))
        v = _statistic(view.read("exp_avg_sq"), square, 1, h.eps1, h.one_minus_beta2)
        bound = torch.maximum(view.read("max_exp_avg_sq"), v) if ams_bound else v
        return v, bound, square.div_(bound).sum()  # inf / inf gives a bad gradient away

    (energy,) = yield (view.once(moments)[2],)
    ok = view.ok = is_finite(energy)
    v, bound, _ = view.once(moments)
    u = torch.rsqrt(bound, out=view.temporary()).mul_(_gradient(view, h))
    u.div_(_clip_divisor(view, h, energy.sqrt(), h.v_correction))
    m = view.read("exp_avg")
    m.lerp_(torch.where(ok, u, m, out=u), h.one_minus_beta1)
    view.write("exp_avg_sq", v, ok)
    if ams_bound:
        view.write("max_exp_avg_sq", bound, ok)
    del v, bound

    factor = ok
    if cautious:
        (counts,) = yield (_agreement(m, _gradient(view, h))[1],)
        m, factor = _agreement(m, _gradient(view, h))[0].mul_(m), ok / agreeing_share(counts[0], counts[1])
    _descend(view, h, m, factor, ok, h.m_correction)


def _factored(view: View, h: Hyperparameters, *, stack: bool, ams_bound: bool, cautious: bool) -> Passes:
    """Step a matrix, or a stack of them, by CAME's factored rule.

    Row and column values keep their dimensions, so that they broadcast over a weight of any layout.
    """
    shape = view.local_shape
    across: Shape
    if stack:
        across, down, rows, columns = (-1,), -2, shape[-2], shape[-1]
        row_shape, column_shape = (*shape[:-1], 1), (*shape[:-2], 1, shape[-1])
    else:
        across, down, rows, columns = tuple(range(1, len(shape))), 0, view.shape[0], math.prod(shape[1:])
        row_shape, column_shape = (shape[0], *[1] * len(across)), shape[1:]
    old = [view.read(name, column_shape if "col" in name else row_shape) for name in FACTORS]

    square = view.square(_gradient(view, h))
    row = _statistic(old[0], square.sum(across, True), columns, h.eps1, h.one_minus_beta2)
    sums = [row.sum(down, stack), square.sum(down, stack), square.div_(row).sum(down, stack)]
    row_total, column_sum, weighted_sum = sums if stack else (yield sums)
    column = _statistic(old[1], column_sum, rows, h.eps1, h.one_minus_beta2)
    # approx(R, C) is row_factor · column_factor / sqrt(rows). Applied in this order, a zero row and a zero
    # column among large values give 0, not inf · 0.
    row_factor, column_factor = row.rsqrt(), column.rsqrt().mul_(row_total.sqrt())

    def bound() -> Tensor:
        second_moment = (row / (row_total / rows) * column).clamp_min_(TINY)
        return torch.maximum(view.read("max_exp_avg_sq"), second_moment)

    if ams_bound:
        (energy,) = yield (
            view.square(_gradient(view, h)).div_(bound()).sum() + in_fp32(column_sum).sum() * 0,
        )
        norm = energy.sqrt()
        ok = view.ok = is_finite(norm)
        view.write("max_exp_avg_sq", bound(), ok)
        divisor = _clip_divisor(view, h, norm, h.v_correction)
    else:
        # Σu² = mean(R) · Σ_j (Σ_i g² / R[i]) / C[j], which saves a pass. Adding 0 · inf gives NaN.
        norm = weighted_sum.sqrt().mul_(column_factor).add_(in_fp32(column_sum), alpha=0).norm()
        if stack:
            norm = (yield (norm.square(),))[0].sqrt()
        ok = view.ok = is_finite(norm)
        column_factor.div_(_clip_divisor(view, h, norm, h.v_correction / math.sqrt(rows)))

    def advance() -> tuple[Tensor, Tensor]:
        g, u, m = _gradient(view, h), view.temporary(), view.read("exp_avg")
        if ams_bound:
            torch.div(g, bound().sqrt_(), out=u).div_(divisor)
        else:
            torch.mul(g, row_factor, out=u).mul_(column_factor)
        return m.lerp_(torch.where(ok, u, m, out=u), h.one_minus_beta1), u

    def momentum() -> Tensor:
        """Return the new momentum. A coded one is stored last, since the step needs it unquantised."""
        return view.once(advance)[0] if view.is_coded("exp_avg") else view.read("exp_avg")

    residual = view.once(advance)[1].sub_(momentum()).square_()
    residual_row = _statistic(old[2], residual.sum(across, True), columns, h.eps2, h.one_minus_beta3)
    sums = [residual_row.sum(down, stack), residual.sum(down, stack)]
    counts = [_agreement(momentum(), _gradient(view, h))[1]] if cautious else []
    if not stack:
        sums[0], sums[1], *counts = yield [*sums, *counts]
    elif cautious:
        counts = list((yield counts))
    residual_column = _statistic(old[3], sums[1], rows, h.eps2, h.one_minus_beta3)

    for stored, new in zip(old, (row, column, residual_row, residual_column), strict=True):
        assign(stored, new, ok)
    m = momentum()
    if view.is_coded("exp_avg"):
        view.write("exp_avg", m, ok, dithers=not cautious)
    direction = torch.mul(m, residual_row.rsqrt_(), out=view.temporary())
    confidence = residual_column.rsqrt_().mul_(sums[0].sqrt()).mul_(ok)
    if cautious:
        direction.mul_(_agreement(m, _gradient(view, h))[0])
        confidence.div_(agreeing_share(counts[0][0], counts[0][1]))
    del m
    view.pause()  # frees a decoded momentum before the weight is widened
    _descend(view, h, direction, confidence, ok, h.m_correction * h.residual_correction / math.sqrt(rows))


def layout_of(shape: Shape, factoring: str) -> Layout:
    """Return how a ``factoring`` rule keeps the statistics of a weight of this shape."""
    if len(shape) < 2:
        return "unfactored"
    if len(shape) == 2 or factoring == "rows":
        return "matrix"
    return "stack" if factoring == "trailing" else "matrix" if shape[2:] == (1, 1) else "unfactored"


def stored_layout(shape: Shape, state: State) -> Layout | None:
    """Return the layout of existing state, if any factoring rule gives it to this shape."""
    layout: Layout = "unfactored"
    if isinstance(rows := state.get("exp_avg_sq_row"), Tensor):
        layout = "matrix" if rows.dim() == 1 else "stack"
    elif "exp_avg_sq" not in state:
        return None
    return layout if any(layout == layout_of(shape, factoring) for factoring in FACTORINGS) else None


def _momentum_code(shape: Shape, group: Group, bits: int) -> Code | None:
    if bits == 32 or math.prod(shape) <= group["min_8bit_size"]:
        return None
    if bits == 8:
        return int8_code(shape, group)
    return Int4Code(max(min(group["block_size"], _INT4_BLOCK_SIZE) // 2 * 2, 2), shape[1:])


def _rule(shape: Shape, group: Group, state: State, *, bits: int | None) -> Rule:
    layout = stored_layout(shape, state) or layout_of(shape, group["factoring"])
    ams_bound, cautious = group.get("ams_bound", False), group.get("cautious", False)
    code = None if layout == "unfactored" else _momentum_code(shape, group, bits or group["optim_bits"])
    specs = {"exp_avg": StateSpec(shape, code)}
    counts = (2,) * cautious
    sums: tuple[tuple[int, ...], ...] = ((1,), counts) if cautious else ((1,),)
    if layout == "unfactored":
        specs["exp_avg_sq"] = StateSpec(shape)
        reference = partial(_unfactored, ams_bound=ams_bound, cautious=cautious)
    else:
        if layout == "stack":
            row, column = StateSpec(shape[:-1]), StateSpec((*shape[:-2], shape[-1]))
        else:
            columns = math.prod(shape[1:])
            row, column = StateSpec(shape[:1]), StateSpec((columns,), replicated=True)
            sums = ((1, columns, columns), *[(1,)] * ams_bound, (1, columns, *counts))
        specs.update(zip(FACTORS, (row, column, row, column), strict=True))
        reference = partial(_factored, stack=layout == "stack", ams_bound=ams_bound, cautious=cautious)
    full, small = (("exp_avg", "exp_avg_sq"), ()) if layout == "unfactored" else (("exp_avg",), FACTORS)
    if ams_bound or "max_exp_avg_sq" in state:
        specs["max_exp_avg_sq"] = StateSpec(shape, optional=True)

    if ams_bound or not group.get("weight_decouple", True):
        reason = "ams_bound and weight_decouple=False have no kernel"
    elif layout == "stack":
        reason = "trailing factoring has kernels for 2-D weights only"
    else:
        kernel = CameKernel(layout == "matrix", bool(cautious), limited=bool(group.get("step_limit")))
        return Rule(reference, specs, sums, kernel, full, small, by_matrix=kernel.factored)
    return Rule(reference, specs, sums, unfused_because=reason)


def _hyperparameters(group: Group) -> Hyperparameters:
    decay = group["weight_decay"]
    if not group.get("weight_decouple", True):
        decays = 0.0, 0.0, decay
    else:
        decays = (0.0, decay, 0.0) if group.get("fixed_decay") else (decay_of(group), 0.0, 0.0)
    eps1, eps2 = group.get("eps") or (group["eps1"], group["eps2"])
    one_minus_beta1, one_minus_beta2, one_minus_beta3 = (1 - beta for beta in group["betas"])
    corrected = group.get("bias_correction", False)
    return Hyperparameters(
        0.0,
        *decays,
        one_minus_beta1,
        one_minus_beta2,
        one_minus_beta3,
        eps1,
        eps2,
        group["clip_threshold"],
        group.get("step_limit") or math.inf,
        corrected,
    )


def _at_step(h: Any, step: Any) -> Hyperparameters:
    if not np.count_nonzero(h.corrected):
        return h
    c1, c2, c3 = (
        1 - h.corrected * np.float_power(1 - complement, step)
        for complement in (h.one_minus_beta1, h.one_minus_beta2, h.one_minus_beta3)
    )
    return h._replace(m_correction=1 / c1, v_correction=np.sqrt(c2), residual_correction=np.sqrt(c3))


def came(bits: int | None) -> Algorithm:
    """Declare CAME with its momentum in this many bits, or if None in each group's ``optim_bits``."""
    flags = "weight_decouple", "fixed_decay", "ams_bound", "bias_correction", "cautious"
    return Algorithm(
        "CAME",
        partial(_rule, bits=bits),
        _hyperparameters,
        checks={
            "betas": validation.tuple_of(3, validation.beta),
            "eps": check_eps,
            "eps1": validation.non_negative,
            "eps2": validation.non_negative,
            "clip_threshold": validation.positive,
            "factoring": validation.one_of(*FACTORINGS),
            "step_limit": validation.optional(validation.positive),
            **dict.fromkeys(flags, validation.flag),
            **({} if bits else {"optim_bits": _check_bits}),
        },
        state_names=("exp_avg", "exp_avg_sq", "max_exp_avg_sq", *FACTORS),
        structure=lambda group: tuple(
            map(group.get, ("factoring", "weight_decouple", "ams_bound", "cautious", "step_limit"))
        ),
        at_step=_at_step,
        probe_settings=dict(betas=(0.8, 0.9, 0.95), eps=(1e-30, 1e-16), clip_threshold=1.0),
        is_quantised=lambda group: (bits or group["optim_bits"]) < 32,
        modes=("bias_correction", "cautious", "step_limit"),
    )

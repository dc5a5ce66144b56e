"""Loads and stores for a rule written in plain torch, whatever the formats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from mmopt_plugin.backends.param_info import ParamInfo
from mmopt_plugin.backends.reference.workspace import Workspace
from mmopt_plugin.backends.rule import LEAST_AGREEMENT
from mmopt_plugin.state import rounding
from mmopt_plugin.state.codes import Int8Code
from mmopt_plugin.state.sharding import local
from mmopt_plugin.state.spec import Shape, arithmetic_dtype, scale_key

Result = TypeVar("Result")
_LARGEST_FP32 = torch.finfo(torch.float32).max


def in_fp32(values: Tensor) -> Tensor:
    """Convert to fp32, in which gradients are checked, so that fp64 weights skip the same ones as others."""
    return values if values.dtype == torch.float32 else values.float()


def is_finite(sums_of_squares: Tensor) -> Tensor:
    return in_fp32(sums_of_squares) < math.inf


def agreeing_share(agreeing: Tensor, nonzero: Tensor) -> Tensor:
    """Return what a cautious step is divided by, from the counts of its moves and of nonzero gradients."""
    return (agreeing / nonzero.clamp_min(1)).clamp_min_(LEAST_AGREEMENT)


class View:
    """One weight during one step. All loads have the arithmetic dtype.

    A shard's rule waits at each ``yield`` while all others run, so it may hold no full-size value there.
    """

    def __init__(self, info: ParamInfo, workspace: Workspace, work: Tensor | None = None) -> None:
        self._info, self._workspace, self._weight = info, workspace, info.weight
        self._dtype = arithmetic_dtype(info.param.dtype)
        self._remembered: dict[Any, Any] = {}
        self.shape, self.local_shape = info.shard.shape, info.shard.local_shape
        self.is_sharded = info.shard.mesh is not None
        if work is not None:
            self.work = work.view(self.local_shape)
        self.ok: Tensor | None = None  # the rule's verdict on the gradient

    def pause(self) -> None:
        """Forget what ``once`` has kept."""
        self._remembered.clear()

    def once(self, compute: Callable[[], Result]) -> Result:
        """Return ``compute()``, which a whole tensor keeps across a ``yield`` and a shard computes again."""
        if compute not in self._remembered:
            self._remembered[compute] = compute()
        return self._remembered[compute]

    def temporary(self, number: int = 0) -> Tensor:
        """Return full-size temporary 0 or 1. Temporary 1 also holds a widened gradient."""
        return self._workspace.temporary(number, self.local_shape)

    def grad(self) -> Tensor:
        """Return the gradient, which must not be changed in place."""
        grad = self._info.grad
        return grad if grad.dtype == self._dtype else self.once(self._widened_grad)

    def weight(self) -> Tensor:
        """Return the weight, which must not be changed in place."""
        return self._weight.to(self._dtype)

    def square(self, values: Tensor) -> Tensor:
        """Square the values into temporary 0."""
        square = torch.mul(values, values, out=self.temporary())
        return (
            square.masked_fill_(square > _LARGEST_FP32, math.inf) if self._dtype == torch.float64 else square
        )

    def is_coded(self, name: str) -> bool:
        return self._info.rule.state[name].code is not None

    def read(self, name: str, shape: Shape | None = None) -> Tensor:
        """Return plain state itself, or a decoded copy of coded state."""
        state, code = self._info.state, self._info.rule.state[name].code
        values = local(state[name])
        if code is not None:
            values = code.decode(values, local(state[scale_key(name)]))
            values = values if values.dtype == self._dtype else values.to(self._dtype)
        return values if shape is None or shape == values.shape else values.view(shape)

    def write(self, name: str, value: Tensor, only_if: Tensor | None = None, *, dithers: bool = True) -> None:
        """Store a state in its format, where ``only_if`` holds.

        A rule that never moves an element without a gradient has no need of the 8-bit code's dither.
        """
        state, code = self._info.state, self._info.rule.state[name].code
        if code is not None:
            if code.stochastic:
                value, scales = code.encode(value, rounding.random_words(self._counter(), value))
            elif dithers and isinstance(code, Int8Code):
                idle = local(state[name]).abs().masked_fill_(self._info.grad != 0, -1)
                value, scales = code.encode(value, idle=idle.view(value.shape), step=state["step"])
            else:
                value, scales = code.encode(value)
            assign(local(state[scale_key(name)]), scales, only_if)
        assign(local(state[name]), value, only_if)

    def descend(
        self, direction: Tensor, factor: Tensor, lr: Any, shrink: Any, gate: Tensor, gain: float = 1.0
    ) -> None:
        """Move the weight.

        ``p ← p − shrink·gate·p − lr·gain·direction·factor``, in place. At ``lr=0``, ``p`` keeps every bit.

        A skipped gradient has a ``gate`` and a ``factor`` of 0, so that no value is read on the host.
        """
        if not isinstance(lr, Tensor) and lr == 0:
            return
        weight = self._weight
        is_deferred = weight.dtype != self._dtype and self._info.stochastic_rounding
        if is_deferred:
            p = self._workspace.widen(weight, self._counter())
        else:
            p = weight if weight.dtype == self._dtype else weight.to(self._dtype)
        if isinstance(lr, Tensor):
            lr, shrink = lr.to(p), torch.as_tensor(shrink).to(p)
            assign(p, p * (1 - shrink * gate) - lr * gain * direction * factor, lr != 0)
        else:
            if shrink:
                p.addcmul_(p, gate, value=-shrink)
            p.addcmul_(direction, factor, value=-lr * gain)
        if p is not weight and not is_deferred:
            weight.copy_(p)

    def report(self, figure: Tensor) -> None:
        """Record the step size of a rule that chooses its own."""
        self._info.outcome[1].copy_(figure)

    def _widened_grad(self) -> Tensor:
        return self.temporary(1).copy_(self._info.grad)

    def _counter(self) -> int:
        info = self._info
        return rounding.first_counter(info.rounding_key, info.state["step"], info.shard.first_element)


def assign(stored: Tensor, value: Tensor, only_if: Tensor | None) -> None:
    if only_if is None:
        stored.copy_(value)
    else:
        torch.where(only_if, value, stored, out=stored)

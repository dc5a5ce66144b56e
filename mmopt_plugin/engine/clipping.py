"""Clips gradients by their global norm while they are still arriving, from an estimate of that norm.

The gradients so far show how large the whole is, given the share of it that they usually are. With ``q`` a
tensor's squared norm, ``w`` its usual share, and sums over the tensors up to and including this one::

    g ← g · min(1, max_norm / (sqrt(Σq / Σw) + 1e-6))

After the step, ``w ← 0.9·w + 0.1·q / Σq``. The shares add up to about 1, so the last tensor sees about the
true norm. A tensor whose gradient is missing, zero or bad stays out of the sums and keeps its share: if that
decayed, the next gradient of a rarely used layer would seem to stand for a huge whole.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mmopt_plugin.engine.history import outside_inference_mode
from mmopt_plugin.state import sharding
from mmopt_plugin.state.codes import TINY
from mmopt_plugin.state.spec import arithmetic_dtype

SHARE = "grad_norm_share"  # the key of `w` in a weight's state, so that checkpoints keep it
# A layer that is unused may still get a tiny gradient, from a penalty on all weights. Below this part of its
# usual share, it keeps that share.
_NEGLIGIBLE = 1e-6
_CPU_CHUNK = 1 << 18  # elements


class Clip:
    """Clips a step's gradients as they arrive, a few at a time."""

    @property
    def norm(self) -> Tensor | None:
        return None

    def clip(self, optimizer: Optimizer, params: list[Tensor], *, are_the_last: bool = False) -> None:
        raise NotImplementedError

    def finish(self, optimizer: Optimizer) -> None:
        """Learn from the step, all of whose gradients have come."""

    def discard(self) -> None:
        """Forget the gradients of a step that was given up."""


class ValueClip(Clip):
    def __init__(self, limit: float) -> None:
        self._limit = limit

    def clip(self, optimizer: Optimizer, params: list[Any], *, are_the_last: bool = False) -> None:
        for param in params:
            param.grad = param.grad.clamp(-self._limit, self._limit)


class NormClip(Clip):
    """Clips by an estimate of the global norm.

    Everything stays on the device. With an infinite ``max_norm`` it only measures.
    """

    def __init__(self, max_norm: float) -> None:
        self._max_norm = max_norm
        self._sums: Tensor | None = None  # Σq and Σw, of this step or else of the last
        self._params: list[Tensor] = []  # those of this step so far
        self._squares: list[Tensor] = []

    @property
    def norm(self) -> Tensor | None:
        return None if self._sums is None else self._sums[0, 0].sqrt()

    def clip(self, optimizer: Optimizer, params: list[Tensor], *, are_the_last: bool = False) -> None:
        """Scale these gradients, given in their order of arrival. The last ones get the true norm."""
        before = self._sums if self._params else None
        with outside_inference_mode():
            device = params[0].device if before is None else before.device
            squares = _squared_norms([param.grad for param in params], device)
            is_good = squares.isfinite()
            shares = squares if self._max_norm == math.inf else _shares(optimizer, params, device)
            terms = torch.stack([squares, shares]).where(is_good & (squares > 0), 0.0)
            sums = terms.cumsum(1) if before is None else terms.cumsum(1) + before
            self._sums, self._params = sums[:, -1:], self._params + params
            self._squares.append(terms[0])
            if self._max_norm == math.inf:
                return
            estimates = (sums[0, -1] if are_the_last else sums[0] / sums[1].clamp_min(TINY)).sqrt()
            # A bad gradient cannot be clipped. As all NaN, it is skipped whole by every algorithm.
            factors = (self._max_norm / (estimates + 1e-6)).clamp_max(1).where(is_good, math.nan)
            for param, factor in zip(params, factors.unbind(), strict=True):
                _scale_gradient(param, factor.to(param.device))

    def finish(self, optimizer: Optimizer) -> None:
        """Move the share of each tensor that was counted towards this step's."""
        params, squares = self._params, self._squares
        self.discard()
        if self._sums is None or not params or self._max_norm == math.inf:
            return
        with outside_inference_mode():
            found = torch.cat(squares) / self._sums[0]
            shares = _shares(optimizer, params, found.device)
            shares = shares.lerp(found, 0.1).where(found > _NEGLIGIBLE * shares, shares)
            torch._foreach_copy_([optimizer.state[param][SHARE] for param in params], shares.split(1))

    def discard(self) -> None:
        self._params, self._squares = [], []


def _shares(optimizer: Optimizer, params: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the weights' usual shares of the squared norm.

    A weight starts with its share of all elements.
    """
    states = [optimizer.state.setdefault(param, {}) for param in params]
    if new := [(param, state) for param, state in zip(params, states, strict=True) if SHARE not in state]:
        held = (param for group in optimizer.param_groups for param in group["params"])
        elements = max(sum(param.numel() for param in held if param.requires_grad), 1)
        for param, state in new:
            state[SHARE] = torch.full(
                (1,), param.numel() / elements, dtype=torch.float32, device=param.device
            )
    for param, state in zip(params, states, strict=True):  # the model may have moved since a load
        state[SHARE] = state[SHARE].to(param.device)
    return torch.cat([state[SHARE].to(device) for state in states])


def _squared_norms(grads: Sequence[Any], device: torch.device) -> Tensor:
    """Return each gradient's squared norm over all shards, in fp32, with one message for each mesh."""
    alike = defaultdict(list)
    for number, grad in enumerate(grads):
        spread = (grad.device_mesh, grad.placements) if sharding.is_dtensor(grad) else None
        alike[grad.device, grad.dtype, spread].append(number)
    results: dict[int, Tensor] = {}
    for (there, dtype, spread), numbers in alike.items():
        parts, dtype = [sharding.local(grads[number]) for number in numbers], arithmetic_dtype(dtype)
        if there.type == "cuda":
            norms = list(torch._foreach_norm(parts, 2, dtype=dtype))
        else:
            norms = [_norm_in_chunks(part, dtype) for part in parts]
        squares = torch.stack(norms).square().float()
        if spread:
            sharding.all_reduce([squares], sharding.Shard.of(grads[numbers[0]]), reach_replicas=True)
        results.update(zip(numbers, squares.to(device).unbind(), strict=True))
    return torch.stack([results[number] for number in range(len(grads))])


def _norm_in_chunks(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Take a norm piece by piece.

    On a CPU, torch would widen a whole bf16 tensor at once, and its long fp32 sums lose digits.
    """
    if values.numel() > _CPU_CHUNK:
        chunks = values.chunk(values.numel() // _CPU_CHUNK + 1)
        values = torch.stack([torch.linalg.vector_norm(chunk, dtype=dtype) for chunk in chunks])
    return torch.linalg.vector_norm(values, dtype=dtype)


def _scale_gradient(param: Any, factor: Tensor) -> None:
    if sharding.is_dtensor(param.grad):
        sharding.local(param.grad).mul_(factor)
    else:  # not in place: after `x + weight[None]`, the gradient of x is the very same memory
        param.grad = (param.grad * factor).to(param.grad.dtype)

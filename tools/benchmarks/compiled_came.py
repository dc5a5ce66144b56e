"""CAME in plain torch under ``torch.compile``: the best that a user could do without fused kernels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

BETA1, BETA2, BETA3, EPS1, EPS2 = 0.9, 0.999, 0.9999, 1e-30, 1e-16


def _scaled(values: Tensor, squares: Tensor, rows: Tensor, columns: Tensor, beta: float) -> Tensor:
    rows.lerp_(squares.mean(1), 1 - beta)
    columns.lerp_(squares.mean(0), 1 - beta)
    return values * (rows.mean() / rows).sqrt()[:, None] * columns.rsqrt()


def _clipped(update: Tensor) -> Tensor:
    return update / update.square().mean().sqrt().clamp_min(1)


@torch.compile(dynamic=False)
def _step_matrix(lr: float, p: Tensor, g: Tensor, m: Tensor, *statistics: Tensor) -> None:
    update = _clipped(_scaled(g, g * g + EPS1, statistics[0], statistics[1], BETA2))
    m.lerp_(update, 1 - BETA1)
    p.sub_(lr * _scaled(m, (update - m) ** 2 + EPS2, statistics[2], statistics[3], BETA3))


@torch.compile(dynamic=False)
def _step_vector(lr: float, p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> None:
    v.lerp_(g * g + EPS1, 1 - BETA2)
    p.sub_(lr * m.lerp_(_clipped(g * v.rsqrt()), 1 - BETA1))


class CompiledCAME(torch.optim.Optimizer):
    """Plain CAME under ``torch.compile``, with default betas, no decay, and Sana's factoring rule."""

    def __init__(self, params: Iterable[Any], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in group["params"]:
                is_matrix = param.dim() == 2 or param.shape[2:] == (1, 1)
                shape = param.shape[:2] if is_matrix else (param.numel(),)
                state = self.state[param]
                if not state:
                    sizes = [shape, *(2 * shape if is_matrix else shape)]
                    state["tensors"] = [param.new_zeros(size) for size in sizes]
                step = _step_matrix if is_matrix else _step_vector
                step(group["lr"], param.data.view(shape), param.grad.view(shape), *state["tensors"])

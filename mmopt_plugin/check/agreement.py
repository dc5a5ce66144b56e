"""Steps a class as a user would and on the reference path, and compares how far the weights moved."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmopt_plugin.optimizers import OPTIMIZERS, report

TOLERANCE = 0.01
_STEPS = 5
_SHAPES = ((261, 1100), (20_000,))  # several tiles and blocks, with a ragged end
_LR = 0.01
# Steps must be large beside bf16's spacing, or rounding would hide them.
_SETTINGS: dict[str, dict[str, Any]] = {
    "DoWG": dict(lr=1.0, r_epsilon=1.0),
    "LARS": dict(lr=1.0, momentum=0.9, max_unorm=0.2),
    "Muon": dict(lr=5 * _LR, ns_steps=1),  # each further step in bf16 spreads a last bit's difference
}


class Finding(NamedTuple):
    """One row of the report: which back end stepped a class, why, and whether it was right."""

    backend: str
    reason: str
    verdict: str
    has_failed: bool = False


def compare(name: str, dtype: torch.dtype, device: str) -> Finding:
    """Step a class on its own choice of back end and on the reference path, and compare the two."""
    try:
        optimizer, moved = _train(name, dtype, device, "auto")
        _, expected = _train(name, dtype, device, "reference")
    except Exception as error:  # kernels, compilers and drivers have no common exception
        return Finding("none", f"{type(error).__name__}: {error}", "FAILED to step", has_failed=True)
    backend = ", ".join(report.backends(optimizer))
    infos = list(map(optimizer._engine.info_of, optimizer.param_groups[0]["params"]))
    reasons = dict.fromkeys(info.fallback_reason for info in infos if info.fallback_reason)
    reason = "; ".join(reasons) or f"the kernels for {device} run here"
    if any(info.kernels_disagree for info in infos):
        return Finding(backend, reason, "DISAGREES, so it is not used", has_failed=True)
    worst = max(map(difference, moved, expected))
    if worst > TOLERANCE:
        return Finding(backend, reason, f"DISAGREES by {worst:.1e}", has_failed=True)
    return Finding(backend, reason, "is the reference" if backend == "reference" else f"agrees ({worst:.0e})")


def difference(moved: Tensor, expected: Tensor) -> float:
    """Return the relative distance of two movements, less the one element in 2,000 that differs most.

    A last bit can flip a sign, a mask or a rounding, which moves a lone weight by a whole step. No flip
    explains more than twice the largest movement.
    """
    errors = (moved - expected).abs().flatten().sort().values
    if not (errors[-1] <= 2 * expected.abs().max() and 0 < expected.norm() < math.inf):
        return math.inf
    return float(errors[: len(errors) - len(errors) // 2000].norm() / expected.norm())


def _train(name: str, dtype: torch.dtype, device: str, backend: str) -> tuple[Any, list[Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    starts = [(0.02 * normal(*shape)).to(dtype) for shape in _SHAPES]
    params = [start.to(device, copy=True).requires_grad_() for start in starts]
    settings = next((values for family, values in _SETTINGS.items() if family in name), dict(lr=_LR))
    build: Any = OPTIMIZERS[name]
    optimizer = build(params, weight_decay=0.1, backend=backend, **settings)
    # Uneven rows and columns, so that a statistic taken from the wrong one shows.
    scales = [(normal(*shape[:-1], 1) / 2 + normal(shape[-1]) / 2).exp() / 100 for shape in _SHAPES]
    for _ in range(_STEPS):
        for param, scale in zip(params, scales, strict=True):
            param.grad = (scale * normal(*param.shape)).to(device, dtype)
        optimizer.step()
    return optimizer, [p.detach().cpu().float() - s.float() for p, s in zip(params, starts, strict=True)]

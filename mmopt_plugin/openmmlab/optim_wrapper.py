"""Finds a Runner's optimizer wrappers, and the weights in them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch import Tensor
from torch.optim import Optimizer

from mmopt_plugin.optimizers.base import engine_of


def wrappers_of(runner: Any) -> dict[str, Any]:
    """A Runner's built optimizer wrappers by name; a lone one is called ``""``."""
    if isinstance(runner.optim_wrapper, OptimWrapperDict):
        return dict(runner.optim_wrapper.items())
    return {"": runner.optim_wrapper} if isinstance(runner.optim_wrapper, OptimWrapper) else {}


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def skipped_in_a_row(optimizer: Optimizer) -> dict[Tensor, int]:
    """The weights that one of our optimizers left out of its last step. It does not wait for the device."""
    optimizer = getattr(optimizer, "optim", optimizer)  # under ZeRO, this process's own
    engine = engine_of(optimizer)
    counts = engine.current_history().nonfinite.in_a_row() if engine else {}
    weights = weights_of(optimizer) if counts else []
    return {weights[index]: count for index, count in counts.items()}


def unscheduled_lr(group: Mapping[str, Any]) -> float:
    """A group's lr before mmengine's schedulers."""
    return float(group.get("max_lr", group.get("initial_lr", group["lr"])))

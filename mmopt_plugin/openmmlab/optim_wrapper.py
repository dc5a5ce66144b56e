"""Finds a Runner's optimizer wrappers, and the weights in them."""

from __future__ import annotations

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


def states_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Each wrapper's state by its name. Empty under a sharding strategy, which has a form of its own."""
    saved = checkpoint.get("optimizer")
    states = {} if not isinstance(saved, dict) else {"": saved} if "param_groups" in saved else saved
    is_plain = all(isinstance(state, dict) and "param_groups" in state for state in states.values())
    return states if is_plain else {}


def schedulers_of(runner: Any, name: str, key: str | None = None) -> list[Any]:
    """Those of one wrapper, or only those of them that set ``key``, such as "lr"."""
    schedulers = runner.param_schedulers or []
    schedulers = schedulers[name] if isinstance(schedulers, dict) else schedulers
    return [scheduler for scheduler in schedulers if key in (None, scheduler.param_name)]


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """Under ZeRO, this process's own."""
    return getattr(optimizer, "optim", optimizer)


def is_schedule_free(optimizer: Optimizer) -> bool:
    """Such an optimizer keeps one set of weights in the model to train, and another to evaluate."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def skipped_in_a_row(optimizer: Optimizer) -> dict[Tensor, int]:
    """The weights that one of our optimizers left out of its last step. It does not wait for the device.

    Each has the number of its bad gradients in a row. A step in which it had no gradient is passed over.
    """
    optimizer = inner_optimizer(optimizer)
    engine = engine_of(optimizer)
    counts = engine.current_history().nonfinite.in_a_row() if engine else {}
    weights = weights_of(optimizer) if counts else []
    return {weights[index]: count for index, count in counts.items()}


def schedule_fields(runner: Any, name: str, key: str) -> list[str]:
    """Where mmengine's schedulers keep ``key`` in that wrapper's groups. The first is the unscheduled value.

    Some optimizers have fields of these names with a meaning of their own, such as optimi's ``max_lr``.
    """
    if any(hasattr(scheduler, "_schedule_phases") for scheduler in schedulers_of(runner, name, key)):
        return [f"max_{key}", f"initial_{key}", f"min_{key}"]  # OneCycle, which overwrites them
    wrapper, initial = wrappers_of(runner)[name], f"initial_{key}"
    is_there = all(group.get(initial) is not None for group in wrapper.param_groups)
    return [initial] if is_there and initial not in wrapper.defaults else []


def unscheduled_lrs(runner: Any, name: str, groups: list[dict[str, Any]] | None = None) -> list[float]:
    """The lr of each of that wrapper's groups, or of copies of them, before mmengine's schedulers."""
    field = (*schedule_fields(runner, name, "lr"), "lr")[0]
    return [
        float(group.get(field, group["lr"])) for group in groups or wrappers_of(runner)[name].param_groups
    ]

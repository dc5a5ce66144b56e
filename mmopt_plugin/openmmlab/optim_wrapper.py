"""Finds a Runner's optimizer wrappers, and the weights in them."""

from __future__ import annotations

import inspect
from typing import Any

from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch import Tensor
from torch.optim import Optimizer

from mmopt_plugin.optimizers.base import engine_of


def wrappers_of(runner: Any) -> dict[str, Any]:
    """Return a Runner's built optimizer wrappers by name; a lone one is called ``""``."""
    if isinstance(runner.optim_wrapper, OptimWrapperDict):
        return dict(runner.optim_wrapper.items())
    return {"": runner.optim_wrapper} if isinstance(runner.optim_wrapper, OptimWrapper) else {}


def states_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return each wrapper's state by name, or none under a sharding strategy, which has its own form."""
    saved = checkpoint.get("optimizer")
    states = {} if not isinstance(saved, dict) else {"": saved} if "param_groups" in saved else saved
    is_plain = all(isinstance(state, dict) and "param_groups" in state for state in states.values())
    return states if is_plain else {}


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return this process's own optimizer under ZeRO, and otherwise the optimizer itself."""
    return getattr(optimizer, "optim", optimizer)


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def skipped_in_a_row(optimizer: Optimizer) -> dict[Tensor, int]:
    """Return the weights that one of our optimizers left out of its last step.

    Each has the number of its bad gradients in a row. A step in which it had no gradient is passed over.
    This does not wait for the device.
    """
    optimizer = inner_optimizer(optimizer)
    engine = engine_of(optimizer)
    counts = engine.current_history().nonfinite.in_a_row() if engine else {}
    weights = weights_of(optimizer) if counts else []
    return {weights[index]: count for index, count in counts.items()}


def settings_of_groups(optimizer: Optimizer) -> set[str]:
    """Return the settings that one of our optimizers reads from a group alone, and not as an argument."""
    engine = engine_of(optimizer)
    return (
        set(engine.algorithm.checks if engine else ()) - inspect.signature(type(optimizer)).parameters.keys()
    )


def describe_change(key: str, was: Any, now: Any) -> str:
    """Return the log line for a setting in which a resumed run follows its config."""
    return f"{key} was {was} in the checkpoint, and is {now} from here on."

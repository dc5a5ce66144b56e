"""Frozen parameters: those that the model froze, and those that ``custom_keys`` asks to freeze.

No optimizer reads ``requires_grad=False`` in a group, so it is applied here.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from mmopt_plugin import log
from mmopt_plugin.building.groups import ParamSettings
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.state.sharding import is_dtensor

# What custom_keys has frozen stays in its group. A second optimizer for the same model must not take it
# for frozen by the model and leave it out, or the first one's checkpoints would not fit.
_frozen_here = WeakIdKeyDictionary()


def is_asked_for(assignment: ParamSettings) -> bool:
    return assignment.settings.get("requires_grad") is not None and not assignment.settings["requires_grad"]


def frozen_by_the_model(assignments: list[ParamSettings]) -> dict[str, Parameter]:
    return {
        each.name: each.parameter
        for each in assignments
        if not each.parameter.requires_grad and not (is_asked_for(each) and each.parameter in _frozen_here)
    }


def freeze_as_asked(assignments: list[ParamSettings], optimizer: Optimizer) -> None:
    asked = [each.parameter for each in assignments if is_asked_for(each) and each.parameter.requires_grad]
    if dist.is_available() and dist.is_initialized() and not all(map(is_dtensor, asked)):
        # DDP may already count on these gradients. As zeros, they add nothing to a clipped norm.
        for parameter in asked:
            parameter.register_hook(torch.zeros_like)
        optimizer.register_step_pre_hook(functools.partial(_drop_gradients, asked))
        if isinstance(optimizer, FusedOptimizer):
            optimizer._frozen_ids = frozenset(map(id, asked))
        return
    for parameter in asked:
        parameter.requires_grad_(False)
        parameter.grad = None
        _frozen_here[parameter] = True


def _drop_gradients(parameters: list[Parameter], *_: Any) -> None:
    for parameter in parameters:
        parameter.grad = None


class UnfreezingWatch:
    """A hook before each step, which warns once if a parameter that was left out as frozen has thawed."""

    def __init__(self, left_out: dict[str, Parameter]) -> None:
        self._left_out = left_out

    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        thawed = [name for name, parameter in self._left_out.items() if parameter.requires_grad]
        if not thawed:
            return
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if untrained := [name for name in thawed if id(self._left_out.pop(name)) not in held]:
            self._left_out = {}
            log.warn(
                f"{len(untrained)} parameter(s), such as {untrained[0]}, were frozen when the optimizer was "
                "built and have been unfrozen since. They are not in the optimizer, and will not train. "
                "Start the run with paramwise_cfg.keep_frozen=True."
            )

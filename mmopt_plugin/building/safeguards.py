"""Speaks up where a built optimizer would not do what its config suggests."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.nn import Parameter
from torch.optim import Optimizer

from mmopt_plugin import log
from mmopt_plugin.optimizers.base import engine_of

# What the hosts' constructors note in a group for themselves, or have applied already.
_BOOKKEEPING = frozenset(
    ("params", "name", "param_name", "param_names", "group_name", "layer_id", "initial_lr")
) | {"lr_mult", "decay_mult", "lr_scale"}


def unread_fields(optimizer: Optimizer) -> set[str]:
    """The keys in the groups of one of our optimizers that it never reads. Other classes don't tell."""
    if (engine := engine_of(optimizer)) is None:
        return set()
    present = {key for group in optimizer.param_groups for key in group}
    return present - optimizer.defaults.keys() - engine.algorithm.checks.keys() - _BOOKKEEPING


def warn_of_unread(fields: Iterable[str], optimizer_name: str) -> None:
    if fields := sorted(fields, key=str):
        log.warn(
            f"paramwise_cfg sets {', '.join(map(repr, fields))}, which {optimizer_name} does not read. "
            "Unless a hook of yours reads that from the groups, it has no effect. It may come from a base "
            "config that was written for another optimizer."
        )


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

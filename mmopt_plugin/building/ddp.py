"""Keeps DDP averaging exactly those of a model's frozen weights that train now.

DDP lists the weights whose gradients it averages when it wraps a model. One that is unfrozen later would
train apart on each process, and DDP would wait in vain for one that is frozen later. A pickled model names
``_Watch``, so that must stay here.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmopt_plugin.building.model_walk import unwrap
from mmopt_plugin.errors import ConfigError


def watch(model: nn.Module, within: nn.Module, weights: list[nn.Parameter]) -> None:
    """Have any DDP around the model or ``within`` it follow each later change of these ``requires_grad``."""
    if not (weights and dist.is_available() and dist.is_initialized()):
        return
    for module in dict.fromkeys([unwrap(model), *map(unwrap, _ddps_in(within))]):
        hook = next((hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _Watch)), None)
        if hook is None:
            module.register_forward_pre_hook(hook := _Watch())
        own = set(module.parameters()).difference(hook.weights)
        hook.add([weight for weight in weights if weight in own])


def update_now(within: nn.Module) -> None:
    """Bring each DDP that is known already up to date, so that a refusal comes before any training."""
    for ddp in _ddps_in(within):
        for hook in unwrap(ddp)._forward_pre_hooks.values():
            if isinstance(hook, _Watch):
                hook.update(ddp)


def _ddps_in(model: nn.Module) -> list[DistributedDataParallel]:
    return [m for m in model.modules() if isinstance(m, DistributedDataParallel) and hasattr(m, "reducer")]


class _Watch:
    """A forward pre-hook. It belongs to the model, since a later optimizer may train these weights too."""

    def __init__(self) -> None:
        self.weights: list[nn.Parameter] = []
        self._flags: list[bool] = []

    def add(self, weights: list[nn.Parameter]) -> None:
        self.weights += weights
        self._flags += [weight.requires_grad for weight in weights]

    def __call__(self, *_: Any) -> None:
        ddp = DistributedDataParallel._active_ddp_module
        is_training = ddp is not None and torch.is_grad_enabled()
        if is_training and [weight.requires_grad for weight in self.weights] != self._flags:
            self.update(ddp)

    @torch._disable_dynamo
    def update(self, ddp: Any) -> None:
        """Rebuild DDP's reducer, unless it holds the right weights."""
        held = {p for bucket in ddp.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()}
        trained = set(ddp._build_params_for_reducer()[0])
        allows_unused = ddp.find_unused_parameters or ddp.static_graph or not trained
        misplaced = trained - held if allows_unused else trained ^ held
        if not misplaced.isdisjoint(self.weights):
            _rebuild_reducer(ddp)
            self.weights += held - trained - set(self.weights)  # others that it has dropped may train again
        self._flags = [weight.requires_grad for weight in self.weights]


def _rebuild_reducer(ddp: Any) -> None:
    has_builtin_hook = ddp._get_ddp_logging_data().get("comm_hook")
    if ddp._comm_hooks or has_builtin_hook or ddp.static_graph or ddp.process_group is not dist.group.WORLD:
        raise ConfigError(
            "Weights were frozen or unfrozen after DDP had wrapped the model, which it cannot follow with a "
            "communication hook, static_graph or a process group of its own. Wrap the model after the "
            "change, or wrap it unfrozen with find_unused_parameters=True."
        )
    ddp.__setstate__(ddp.__getstate__())  # as unpickling does

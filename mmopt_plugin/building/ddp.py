"""Keeps DDP averaging exactly those of a model's frozen weights that train now.

DDP lists the weights whose gradients it averages when it wraps a model. One that is unfrozen later would
train apart on each process, and DDP would wait in vain for one that is frozen later. The check is a hook on
the DDP, and not on the model, which may be scripted, compiled or pickled by itself. A pickled DDP names
``_Watch``, so that must stay here.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from mmopt_plugin.engine.replicas import averaging_ddps, known_ddps
from mmopt_plugin.errors import ConfigError

_watched = WeakIdKeyDictionary()  # the weights that were frozen when an optimizer was built, as its keys


def watch(weights: list[nn.Parameter]) -> None:
    """Have each DDP that holds these weights, now or later, follow the changes of their ``requires_grad``."""
    _watched.update(dict.fromkeys(weights))
    for ddp in averaging_ddps():
        _attach(ddp, ddp.module)


def update_now() -> None:
    """Bring each DDP up to date, so that a refusal comes before any training."""
    for ddp in averaging_ddps():
        if hook := _watch_of(ddp):
            hook(ddp)


def _on_wrapping(parent: nn.Module, name: str, child: nn.Module) -> None:
    if name == "module" and isinstance(parent, DistributedDataParallel):
        known_ddps.add(parent)
        _attach(parent, child)


# A script may wrap its model after it builds the optimizer, or give us only the model inside the DDP.
register_module_module_registration_hook(_on_wrapping)


def _watch_of(ddp: Any) -> _Watch | None:
    return next((hook for hook in ddp._forward_pre_hooks.values() if isinstance(hook, _Watch)), None)


def _attach(ddp: Any, model: nn.Module) -> None:
    if not (weights := [weight for weight in model.parameters() if weight in _watched]):
        return
    if (hook := _watch_of(ddp)) is None:
        ddp.register_forward_pre_hook(hook := _Watch())
        if any(cls.__module__.startswith("mmcv.") for cls in type(ddp).__mro__):  # it calls no hooks
            ddp.train_step = functools.partial(_train_step, ddp)
    hook.add(weights)


def _train_step(ddp: Any, *args: Any, **kwargs: Any) -> Any:
    if hook := _watch_of(ddp):
        hook(ddp)
    return type(ddp).train_step(ddp, *args, **kwargs)


class _Watch:
    """A DDP's forward pre-hook. It outlives the optimizer, since a later one may train these weights too."""

    def __init__(self) -> None:
        self.weights: list[nn.Parameter] = []
        self._flags: list[bool] = []

    def add(self, weights: list[nn.Parameter]) -> None:
        known = set(self.weights)
        self.weights += (new := [weight for weight in weights if weight not in known])
        self._flags += [weight.requires_grad for weight in new]

    def __call__(self, ddp: Any, *_: Any) -> None:
        if torch.is_grad_enabled() and [weight.requires_grad for weight in self.weights] != self._flags:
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

"""``build_optimizer``, and the pieces of it that a dry run needs."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mmopt_plugin.building.constructors import CONSTRUCTORS, MyOptimizerConstructor, Recipe
from mmopt_plugin.building.groups import ParamSettings, describe
from mmopt_plugin.building.hosts import SCOPE, host_of, look_up, registered_names
from mmopt_plugin.building.model_walk import locate_parameters, unwrap
from mmopt_plugin.building.optimizer_spec import OptimizerSpec, unread_fields, warn_of_unread
from mmopt_plugin.building.values import as_dict
from mmopt_plugin.errors import ConfigError, did_you_mean


def build_optimizer(model: nn.Module, optimizer_cfg: Any) -> Optimizer:
    """Build any registered optimizer for a model, and log a summary of its groups.

    Args:
        model: may be wrapped in DDP, FSDP or ``torch.compile``.
        optimizer_cfg: a dict, or a ``ConfigDict`` of mmengine or mmcv; it is left unchanged. It holds
            ``type``, the optimizer's arguments, and optionally ``paramwise_cfg`` and ``constructor``
            (:class:`MyOptimizerConstructor` by default).

    Example:
        >>> cfg = dict(type="AdamW", lr=1e-4, weight_decay=0.1, paramwise_cfg=dict(bias_decay_mult=0))
        >>> [group["weight_decay"] for group in build_optimizer(nn.Linear(4, 4), cfg).param_groups]
        [0.1, 0.0]
    """
    constructor = _constructor_for(optimizer_cfg)
    if isinstance(constructor, Recipe):
        return constructor.build(model)
    return _run(constructor, model)


def build_with_table(
    model: nn.Module, optimizer_cfg: Any, *, lists_frozen: bool = True
) -> tuple[Optimizer, str]:
    """The optimizer, and the table of its groups in place of a log line. The meta device will do.

    Without ``lists_frozen``, ``MyOptimizerConstructor`` leaves frozen parameters out too.
    """
    constructor = _constructor_for(optimizer_cfg)
    if isinstance(constructor, Recipe):
        return constructor.build_with_table(model, lists_frozen=lists_frozen)
    optimizer = _run(constructor, model)
    return optimizer, describe_built(optimizer, model, type(constructor).__name__)


def describe_built(optimizer: Optimizer, model: nn.Module, constructor_name: str) -> str:
    """Another project's constructor keeps its reasons to itself: report what it built."""
    names = {id(param.parameter): param.name for param in locate_parameters(model)}
    reasons = {"lr": constructor_name}
    return describe(
        [
            ParamSettings(
                names.get(id(p), "?"), p, {key: group.get(key) for key in ("lr", "weight_decay")}, reasons
            )
            for group in optimizer.param_groups
            for p in group["params"]
        ]
    )


def _run(constructor: Any, model: nn.Module) -> Optimizer:
    built = constructor(unwrap(model))
    optimizer = built if isinstance(built, Optimizer) else built.optimizer  # mmengine's return a wrapper
    warn_of_unread(unread_fields(optimizer), type(optimizer).__name__)
    return optimizer


def _constructor_for(optimizer_cfg: Any) -> Any:
    """The recipe of one of our constructors, or an instance of another project's."""
    settings = as_dict("optimizer", optimizer_cfg)
    cls, paramwise_cfg = settings.pop("constructor", None), settings.pop("paramwise_cfg", None)
    host = host_of(optimizer_cfg)
    constructor_host = host or "mmengine"
    if cls is None:
        cls = MyOptimizerConstructor
    elif not callable(cls):
        name = str(cls).strip()
        own = CONSTRUCTORS.get(name.removeprefix(f"{SCOPE}."))
        cls, constructor_host = look_up("constructor", name, host) or (own, constructor_host)
        if cls is None:
            hint = did_you_mean(name, {*CONSTRUCTORS, *registered_names("constructor")})
            raise ConfigError(f"optimizer.constructor: unknown constructor {name!r}. {hint}")

    spec = OptimizerSpec.from_config(settings, host)
    if cls in CONSTRUCTORS.values():
        return Recipe(cls, spec, paramwise_cfg)
    spec.explain_name()
    settings = dict(type=spec.cls, **spec.arguments)
    paramwise_cfg = copy.deepcopy(paramwise_cfg)  # theirs may change it
    return cls(dict(optimizer=settings) if constructor_host == "mmengine" else settings, paramwise_cfg)

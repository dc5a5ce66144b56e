"""``build_optimizer``, and the pieces of it that a dry run needs."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mmopt_plugin.building.freezing import freeze_as_asked
from mmopt_plugin.building.groups import ParamSettings, describe
from mmopt_plugin.building.hosts import SCOPE, host_of, is_ours, look_up, registered_names
from mmopt_plugin.building.model_walk import locate_parameters, unwrap
from mmopt_plugin.building.optimizer_spec import OptimizerSpec, unread_fields, warn_of_unread
from mmopt_plugin.building.paramwise_options import read_options
from mmopt_plugin.building.paramwise_rules import Rules
from mmopt_plugin.building.recipe import PRESETS, Recipe
from mmopt_plugin.errors import ConfigError, did_you_mean
from mmopt_plugin.values.readers import as_dict
from mmopt_plugin.values.signatures import Signature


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
    """Build the optimizer, and return the table of its groups unlogged. The meta device will do.

    Without ``lists_frozen``, ``MyOptimizerConstructor`` leaves frozen parameters out too.
    """
    constructor = _constructor_for(optimizer_cfg)
    if isinstance(constructor, Recipe):
        return constructor.build_with_table(model, lists_frozen=lists_frozen)
    optimizer = _run(constructor, model)
    return optimizer, describe_built(optimizer, model, type(constructor).__name__)


def freeze_custom_keys(model: nn.Module, optimizer_cfg: Any) -> None:
    """Freeze what ``custom_keys`` asks for ahead of the build, whichever constructor the config names."""
    paramwise = as_dict("paramwise_cfg", optimizer_cfg.get("paramwise_cfg"))
    entries = {  # the other options may be those of another project's constructor
        key: {"requires_grad": entry["requires_grad"]}
        for key, entry in as_dict("paramwise_cfg.custom_keys", paramwise.get("custom_keys")).items()
        if isinstance(entry, Mapping) and entry.get("requires_grad") is not None
    }
    constructor = str(optimizer_cfg.get("constructor") or "MyOptimizerConstructor")
    longest_wins = "MyOptimizerConstructor" not in constructor or paramwise.get("rules") == "mmengine"
    options = read_options({"custom_keys": entries}, Signature(Optimizer))
    assignments = Rules(options, {}, longest_wins).assign(model, warn=False)  # the build will
    for each in assignments:
        if each.settings.get("requires_grad") and not each.parameter.requires_grad:
            where = f"paramwise_cfg.{each.reasons['requires_grad']}.requires_grad"
            raise ConfigError(f"{where} cannot train {each.name}, which lora or freeze has frozen.")
    freeze_as_asked(assignments)


def describe_built(optimizer: Optimizer, model: nn.Module, constructor_name: str) -> str:
    """Return the table of the groups that another project's constructor has built, for reasons unknown."""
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
    """Return the recipe of one of our constructors, or an instance of another project's."""
    settings = as_dict("optimizer", optimizer_cfg)
    cls, paramwise_cfg = settings.pop("constructor", None), settings.pop("paramwise_cfg", None)
    host = host_of(optimizer_cfg)
    constructor_host, preset = host or "mmengine", None
    if cls is None:
        preset = PRESETS["MyOptimizerConstructor"]
    elif not callable(cls):
        name = str(cls).strip()
        if found := look_up("constructor", name, host):
            cls, constructor_host = found
        elif not (preset := PRESETS.get(name.removeprefix(f"{SCOPE}."))):
            hint = did_you_mean(name, {*PRESETS, *registered_names("constructor")})
            raise ConfigError(f"optimizer.constructor: unknown constructor {name!r}. {hint}")
    spec = OptimizerSpec.from_config(settings, host)
    if preset or is_ours(cls):
        return Recipe(preset or PRESETS[cls.__name__], spec, paramwise_cfg)
    spec.explain_name()
    settings = dict(type=spec.cls, **spec.arguments)
    paramwise_cfg = copy.deepcopy(paramwise_cfg)  # theirs may change it
    return cls(dict(optimizer=settings) if constructor_host == "mmengine" else settings, paramwise_cfg)

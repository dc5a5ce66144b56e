"""Our two optimizer constructors, each for mmengine and mmcv 1.x, and the way to the hosts' own."""

from __future__ import annotations

import sys
from typing import Any, ClassVar

from torch import nn

from mmopt_plugin.building.hosts import look_up, registered_names
from mmopt_plugin.building.optimizer_spec import OptimizerSpec, warn_of_unread
from mmopt_plugin.building.paramwise_options import converted_for_mmengine
from mmopt_plugin.building.recipe import PRESETS, Preset, Recipe
from mmopt_plugin.errors import ConfigError, did_you_mean
from mmopt_plugin.log import logger
from mmopt_plugin.openmmlab.wrapper_config import (
    WHOLE_MODEL,
    entries_of,
    is_entry,
    module_at,
    naming_entry,
    wrap_optimizer,
)
from mmopt_plugin.values.readers import as_dict


class Constructor:
    """The base of both constructors. mmcv passes ``optimizer_cfg``, and mmengine ``optim_wrapper_cfg``."""

    _preset: ClassVar[Preset]

    def __init__(
        self, optimizer_cfg: Any = None, paramwise_cfg: Any = None, *, optim_wrapper_cfg: Any = None
    ) -> None:
        first = as_dict("optimizer", optimizer_cfg)
        if is_entry(first) or any(map(is_entry, first.values())):  # mmengine's first argument, by position
            optim_wrapper_cfg = optimizer_cfg
        # Both dicts are keyed by the path of the module that is optimized.
        self.recipes: dict[str, Recipe] = {}
        self._wrapper_cfgs = {} if optim_wrapper_cfg is None else entries_of(optim_wrapper_cfg, paramwise_cfg)
        if optim_wrapper_cfg is None:
            spec = OptimizerSpec.from_config(optimizer_cfg, "mmcv")
            self.recipes[WHOLE_MODEL] = Recipe(self._preset, spec, paramwise_cfg)
        for path, settings in self._wrapper_cfgs.items():
            with naming_entry(path):
                if path != WHOLE_MODEL and "constructor" in settings:
                    raise ConfigError("'constructor' belongs one level up, and serves every optimizer.")
                spec = OptimizerSpec.from_config(settings.pop("optimizer"), "mmengine")
                self.recipes[path] = Recipe(self._preset, spec, settings.pop("paramwise_cfg", None))

    def __call__(self, model: nn.Module) -> Any:
        """Build the optimizer; for mmengine, its ``OptimWrapper``, or an ``OptimWrapperDict`` of several."""
        if not self._wrapper_cfgs:
            return self.recipes[WHOLE_MODEL].build(model)
        wrappers = {}
        for path, recipe in self.recipes.items():
            module = module_at(model, path)
            if path != WHOLE_MODEL:
                logger.info("The optimizer of %s:", path)
            with naming_entry(path):
                wrappers[path] = wrap_optimizer(recipe.build(module, within=model), self._wrapper_cfgs[path])
        if WHOLE_MODEL in wrappers:
            return wrappers[WHOLE_MODEL]
        return sys.modules["mmengine.optim"].OptimWrapperDict(**wrappers)


class MyOptimizerConstructor(Constructor):
    """Applies ``paramwise_cfg`` with PixArt's and Sana's layout, so that their checkpoints load.

    There is one group per parameter, in the model's order, frozen ones too, and ``group["name"]`` is that
    parameter's name. Where several keys set one field, the last in the config wins.

    Args:
        optimizer_cfg: ``type`` and the optimizer's arguments, as mmcv 1.x passes them. Calling the
            constructor with a model then returns the optimizer.
        paramwise_cfg: multipliers such as ``norm_decay_mult``, and ``custom_keys``.
        optim_wrapper_cfg: in place of ``optimizer_cfg``, mmengine's ``optim_wrapper`` with its
            ``optimizer``. The call then returns an ``OptimWrapper``. With one such entry for each child of
            the model, it returns an ``OptimWrapperDict``.

    Example:
        >>> constructor = MyOptimizerConstructor(dict(type="Lion", lr=1e-4), dict(bias_lr_mult=2))
        >>> [(group["name"], group["lr"]) for group in constructor(nn.Linear(4, 4)).param_groups]
        [('weight', 0.0001), ('bias', 0.0002)]
    """

    _preset = PRESETS["MyOptimizerConstructor"]


class ParamwiseConstructor(Constructor):
    """Applies ``paramwise_cfg`` with as few groups as possible. Use it for new work.

    Parameters with equal settings share a group. A frozen one joins its group when it is unfrozen.
    Where several keys set one field, the longest wins. ``rules="mmengine"`` gives mmengine's settings.

    Args:
        optimizer_cfg: ``type`` and the optimizer's arguments, as mmcv 1.x passes them. Calling the
            constructor with a model then returns the optimizer.
        paramwise_cfg: multipliers such as ``norm_decay_mult``, and ``custom_keys``.
        optim_wrapper_cfg: in place of ``optimizer_cfg``, mmengine's ``optim_wrapper`` with its
            ``optimizer``. The call then returns an ``OptimWrapper``. With one such entry for each child of
            the model, it returns an ``OptimWrapperDict``.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
        >>> constructor = ParamwiseConstructor(dict(type="Lion", weight_decay=0.1), dict(norm_decay_mult=0))
        >>> [(len(group["params"]), group["weight_decay"]) for group in constructor(model).param_groups]
        [(4, 0.1), (2, 0.0)]
    """

    _preset = PRESETS["ParamwiseConstructor"]


CONSTRUCTORS = {cls.__name__: cls for cls in (MyOptimizerConstructor, ParamwiseConstructor)}


def find_constructor(name: Any) -> Any:
    """Return the class that ``optim_wrapper.constructor`` names in mmengine."""
    if callable(name):
        return name
    if found := look_up("constructor", str(name), "mmengine"):
        return found[0]
    hint = did_you_mean(name, registered_names("constructor"))
    raise ConfigError(f"optim_wrapper.constructor: unknown constructor {name!r}. {hint}")


def convert_for_default_constructor(entry: Any) -> None:
    """Check an entry's optimizer and rules, and convert their text, since mmengine's takes numbers only."""
    spec = OptimizerSpec.from_config(entry["optimizer"], "mmengine")
    spec.try_out()
    spec.explain_name()
    if options := entry.get("paramwise_cfg"):
        options.update(converted := converted_for_mmengine(options, spec.signature))
        unread = {field for custom in converted["custom_keys"].values() for field in spec.unread(custom)}
        warn_of_unread(unread - {"requires_grad"}, spec.without_zero().name)  # that one has its own warning
    entry["optimizer"].update({key: spec.arguments[key] for key in spec.arguments if key != "optimizer_type"})
    if "optimizer_type" in spec.arguments:
        entry["optimizer"]["type"] = "mmopt_plugin.ZeroRedundancyOptimizer"

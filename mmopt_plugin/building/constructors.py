"""The two optimizer constructors. Each serves both mmengine and mmcv 1.x."""

from __future__ import annotations

import sys
from typing import Any, ClassVar

from torch import nn

from mmopt_plugin.building.optim_wrappers import (
    WHOLE_MODEL,
    entries_of,
    is_entry,
    module_at,
    naming_entry,
    wrap_optimizer,
)
from mmopt_plugin.building.optimizer_spec import OptimizerSpec
from mmopt_plugin.building.recipe import Recipe
from mmopt_plugin.config.errors import ConfigError
from mmopt_plugin.config.values import as_dict
from mmopt_plugin.log import logger


class Constructor:
    """What the two share. mmcv passes ``optimizer_cfg``, and mmengine ``optim_wrapper_cfg``."""

    merges_groups: ClassVar[bool]
    longest_key_wins: ClassVar[bool]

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
            self.recipes[WHOLE_MODEL] = recipe_of(self, spec, paramwise_cfg)
        for path, settings in self._wrapper_cfgs.items():
            with naming_entry(path):
                if path != WHOLE_MODEL and "constructor" in settings:
                    raise ConfigError("'constructor' belongs one level up, and serves every optimizer.")
                spec = OptimizerSpec.from_config(settings.pop("optimizer"), "mmengine")
                self.recipes[path] = recipe_of(self, spec, settings.pop("paramwise_cfg", None))

    def __call__(self, model: nn.Module) -> Any:
        """The optimizer; for mmengine, its ``OptimWrapper``, or an ``OptimWrapperDict`` of several."""
        if not self._wrapper_cfgs:
            return self.recipes[WHOLE_MODEL].build(model)
        wrappers = {}
        for path, recipe in self.recipes.items():
            module = module_at(model, path)
            if path != WHOLE_MODEL:
                logger.info("The optimizer of %s:", path)
            with naming_entry(path):
                wrappers[path] = wrap_optimizer(recipe.build(module), self._wrapper_cfgs[path])
        if WHOLE_MODEL in wrappers:
            return wrappers[WHOLE_MODEL]
        return sys.modules["mmengine.optim"].OptimWrapperDict(**wrappers)


def recipe_of(preset: Constructor | type[Constructor], spec: OptimizerSpec, paramwise_cfg: Any) -> Recipe:
    return Recipe(
        spec, paramwise_cfg, merges_groups=preset.merges_groups, longest_key_wins=preset.longest_key_wins
    )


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

    merges_groups = False
    longest_key_wins = False


class ParamwiseConstructor(Constructor):
    """Applies ``paramwise_cfg`` with as few groups as possible. Use it for new work.

    Parameters with equal settings share a group, and frozen ones are left out unless ``keep_frozen`` is
    set. Where several keys set one field, the longest wins. ``rules="mmengine"`` gives mmengine's settings.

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

    merges_groups = True
    longest_key_wins = True


CONSTRUCTORS = {cls.__name__: cls for cls in (MyOptimizerConstructor, ParamwiseConstructor)}

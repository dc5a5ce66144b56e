"""Scales a learning rate with the batch size."""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from mmopt_plugin.building.hosts import find_optimizer, host_of
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.log import logger
from mmopt_plugin.values.readers import as_choice, as_dict, as_float, as_int, read_settings
from mmopt_plugin.values.signatures import Signature

# An optimizer that finds its own lr starts from a guess at the distance to go. Prodigy and D-Adaptation call
# that d0, DoWG r_epsilon, and DoG reps_rel.
_FIRST_DISTANCES = frozenset(("d0", "r_epsilon", "reps_rel"))
_scaled_lrs: list[float] = []  # what auto_scale_lr has written in this process


def finds_own_lr(optimizer_class: Any) -> bool:
    """Tell whether the optimizer estimates its step size, so that ``lr`` is only a factor of it."""
    return not _FIRST_DISTANCES.isdisjoint(Signature(optimizer_class).parameters)


def is_scaled(lr: Any) -> bool:
    """Tell whether :func:`auto_scale_lr` wrote this very number. A config's copy holds the same objects."""
    return any(lr is scaled for scaled in _scaled_lrs)


def left_unscaled(optimizer_class: Any) -> str:
    """Return the log line for an optimizer that :func:`finds_own_lr`."""
    name = getattr(optimizer_class, "__name__", optimizer_class)
    return f"{name} finds its own lr, so auto_lr leaves it as it is."


@dataclass(frozen=True)
class ScalingRule:
    """The settings of ``auto_lr``, checked."""

    rule: Annotated[str, partial(as_choice, valid=("linear", "sqrt"))] = "linear"
    base_batch_size: Annotated[int, partial(as_int, minimum=1)] = 256

    @classmethod
    def from_config(cls, where: str, settings: Any) -> ScalingRule:
        return read_settings(cls, where, as_dict(where, settings))

    def ratio(self, batch_size: int) -> float:
        batches = batch_size / self.base_batch_size
        return math.sqrt(batches) if self.rule == "sqrt" else batches

    def arithmetic(self, lr: float, batch_size: int) -> str:
        return f"lr {lr:.6g} x {self.rule}({batch_size} / {self.base_batch_size}) = " + (
            f"{lr:.6g} x {self.ratio(batch_size):.6g} = {lr * self.ratio(batch_size):.6g}"
        )


def auto_scale_lr(
    effective_bs: int,
    optimizer_cfg: MutableMapping[str, Any],
    rule: str = "linear",
    base_batch_size: int = 256,
    **misspelt: Any,
) -> float:
    """Scale ``optimizer_cfg["lr"]`` in place for the batch size, and return the ratio applied.

    An optimizer that finds its own lr, such as Prodigy or DoWG, keeps its ``lr``, and the ratio is 1.

    Args:
        effective_bs: samples per update: batch size × processes × accumulation steps.
        optimizer_cfg: the config that :func:`build_optimizer` will get.
        rule: ``"linear"`` multiplies by ``effective_bs / base_batch_size``, ``"sqrt"`` by its root.
        base_batch_size: the batch size that the config's ``lr`` was chosen for.
        **misspelt: any other argument is refused, with the nearest spelling.

    Example:
        >>> optimizer_cfg = dict(type="CAMEWrapper", lr=1e-4)
        >>> auto_scale_lr(1024, optimizer_cfg, rule="sqrt"), optimizer_cfg["lr"]
        (2.0, 0.0002)
    """
    scaling = ScalingRule.from_config("auto_lr", dict(misspelt, rule=rule, base_batch_size=base_batch_size))
    batch_size = as_int("effective_bs (the effective batch size)", effective_bs, minimum=1)
    settings = as_dict("optimizer", optimizer_cfg)
    if (cls := _class_named_in(optimizer_cfg)) and finds_own_lr(cls):
        logger.info(left_unscaled(cls))
        return 1.0
    if settings.get("lr") is None:
        raise ConfigError("auto_lr needs optimizer.lr, and the optimizer's config has no 'lr'.")
    lr = as_float("optimizer.lr", optimizer_cfg["lr"])
    optimizer_cfg["lr"] = lr * scaling.ratio(batch_size)
    _scaled_lrs.append(optimizer_cfg["lr"])
    logger.info("Scaled for the batch size: %s", scaling.arithmetic(lr, batch_size))
    return scaling.ratio(batch_size)


def _class_named_in(optimizer_cfg: Mapping[str, Any]) -> Any:
    """Return the config's optimizer class, or the one inside ZeRO, or None if only its caller knows it."""
    name = optimizer_cfg.get("optimizer_type", optimizer_cfg.get("type"))
    try:
        return find_optimizer("optimizer.type", name, host_of(optimizer_cfg), optimizer_cfg.get("_scope_"))
    except ConfigError:
        return None

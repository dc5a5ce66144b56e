"""Scales a learning rate with the batch size."""

from __future__ import annotations

import math
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from mmopt_plugin.config.errors import ConfigError, reject_unknown
from mmopt_plugin.config.values import as_choice, as_dict, as_float, as_int
from mmopt_plugin.log import logger


@dataclass(frozen=True)
class ScalingRule:
    """The settings of ``auto_lr``, checked."""

    rule: str
    base_batch_size: int

    @classmethod
    def from_config(cls, where: str, settings: Any) -> ScalingRule:
        settings = as_dict(where, settings)
        reject_unknown(where, settings, ("rule", "base_batch_size"))
        return cls(
            as_choice(f"{where}.rule", settings.get("rule", "linear"), ("linear", "sqrt")),
            as_int(f"{where}.base_batch_size", settings.get("base_batch_size", 256), minimum=1),
        )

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
    if as_dict("optimizer", optimizer_cfg).get("lr") is None:
        raise ConfigError("auto_lr needs optimizer.lr, and the optimizer's config has no 'lr'.")
    lr = as_float("optimizer.lr", optimizer_cfg["lr"])
    optimizer_cfg["lr"] = lr * scaling.ratio(batch_size)
    logger.info("Scaled for the batch size: %s", scaling.arithmetic(lr, batch_size))
    return scaling.ratio(batch_size)

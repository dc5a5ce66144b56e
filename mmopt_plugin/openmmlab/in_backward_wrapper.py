"""``step_in_backward`` as an mmengine ``optim_wrapper``."""

from __future__ import annotations

from typing import Any

from mmengine.optim import OptimWrapper
from torch import Tensor
from torch.optim import Optimizer

from mmopt_plugin.engine.clipping import Clip, NormClip, ValueClip
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.runner_auto_lr import follow_auto_lr, runner_building_its_wrapper
from mmopt_plugin.openmmlab.wrapper_config import read_clip_grad
from mmopt_plugin.optimizers.in_backward import StepInBackwardHandle
from mmopt_plugin.values import validation


class StepInBackwardOptimWrapper(OptimWrapper):
    """Steps the weights during this wrapper's backward pass, so that the gradients never all exist at once.

    Args:
        optimizer: one of this package's optimizers.
        accumulative_counts: as in mmengine. Above 1, one copy of the gradients is held between iterations.
        clip_grad: as in mmengine. ``max_norm`` clips by an estimate of the global 2-norm, from the gradients
            that have arrived, and the true norm is logged as ``grad_norm``.

    Example:
        >>> import torch
        >>> from mmengine.optim import build_optim_wrapper
        >>> model = torch.nn.Linear(2, 1)
        >>> cfg = dict(type="StepInBackwardOptimWrapper", optimizer=dict(type="CautiousCAME", lr=1e-3))
        >>> build_optim_wrapper(model, cfg).update_params(model(torch.ones(2)).sum())
        >>> model.weight.grad is None
        True
    """

    def __init__(self, optimizer: Optimizer, accumulative_counts: int = 1, clip_grad: Any = None) -> None:
        super().__init__(optimizer, accumulative_counts)
        try:
            self._handle = StepInBackwardHandle(optimizer, _clip_of(clip_grad), accumulative_counts)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(f"optim_wrapper: {type(self).__name__} cannot be used. {error}") from error
        self.optimizer._backward_hooks.is_paused = True
        self.max_norm = (clip_grad or {}).get("max_norm")
        follow_auto_lr(runner_building_its_wrapper())

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        # Another wrapper's loss, as in a GAN, may reach these weights too, and must not step them.
        self.optimizer._backward_hooks.is_paused = False
        try:
            super().backward(loss, **kwargs)
        finally:
            self.optimizer._backward_hooks.is_paused = True

    def step(self, **kwargs: Any) -> None:
        super().step(**kwargs)
        if (norm := self._handle.grad_norm) is not None:
            self.message_hub.update_scalar("train/grad_norm", norm)


def _clip_of(clip_grad: Any) -> Clip | None:
    if clip_grad is None:
        return None
    if (given := read_clip_grad(clip_grad))["type"] == "value":
        return ValueClip(given["clip_value"])
    validation.only(2, "only the 2-norm is estimated")("clip_grad.norm_type", given.get("norm_type", 2))
    refuses = given.get("error_if_nonfinite", False)
    validation.only(False, "a bad gradient is skipped and counted")("clip_grad.error_if_nonfinite", refuses)
    return NormClip(given["max_norm"])

"""``step_in_backward`` and its handle."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from mmopt_plugin import log
from mmopt_plugin.engine.clipping import Clip, NormClip
from mmopt_plugin.engine.in_backward import BackwardHooks, loss_scaler_refusal
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.values import validation


class StepInBackwardHandle:
    """What :func:`step_in_backward` returns."""

    def __init__(
        self,
        optimizer: Optimizer,
        clip: Clip | None,
        accumulation_steps: int,
        is_last: Callable[[], bool] | None = None,
    ) -> None:
        if not isinstance(optimizer, FusedOptimizer):
            raise TypeError(
                f"step_in_backward needs one of mmopt_plugin's optimizers, got {type(optimizer).__module__}."
                f"{type(optimizer).__name__}. In place of torch's AdamW there is mmopt_plugin.AdamW."
            )
        if optimizer._backward_hooks:
            raise RuntimeError(
                "This optimizer already steps in the backward pass. Call remove() on that handle first."
            )
        optimizer._follow_sharding()
        self._optimizer = optimizer
        self._hooks = optimizer._backward_hooks = BackwardHooks(optimizer, clip, accumulation_steps, is_last)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's true global norm before clipping, on the device, without any bad gradient.

        None before the first step, and under ``max_grad_norm=None``.
        """
        return self._hooks.clip.norm if self._hooks.clip else None

    def remove(self) -> None:
        """Go back to plain steps."""
        self._hooks.remove()
        if self._optimizer._backward_hooks is self._hooks:
            self._optimizer._backward_hooks = None


def step_in_backward(
    optimizer: Optimizer, *, max_grad_norm: float | None, accumulation_steps: int | None = None
) -> StepInBackwardHandle:
    """Step the weights during ``backward()``, a few percent of them at a time, and free their gradients.

    The gradients then never exist all at once. Without clipping, the result equals a plain step's bit for
    bit. Go on calling ``optimizer.step()`` as before: it ends the iteration. ``zero_grad()`` and schedulers
    work unchanged. It works on one process and under FSDP2. The manual's "Saving memory" has the limits.

    Args:
        optimizer: any of this package's optimizers, also as accelerate has prepared it.
        max_grad_norm: clip by an estimate of the global norm, from the gradients that have arrived. It
            replaces your own clipping, which would find no gradients, so it has no default. ``None`` turns
            clipping off, and ``math.inf`` only measures the norm.
        accumulation_steps: how many ``backward()`` calls make a step. One copy of the gradients is held
            between them. The default is 1, or accelerate's setting.

    Returns:
        A handle. Its ``grad_norm`` is the last step's true norm, and ``remove()`` goes back to plain steps.

    Example:
        >>> import torch
        >>> from mmopt_plugin import Lion, step_in_backward
        >>> weight = torch.nn.Parameter(torch.ones(4))
        >>> optimizer = Lion([weight], lr=0.5)
        >>> handle = step_in_backward(optimizer, max_grad_norm=0.1)
        >>> weight.sum().backward()
        >>> weight.tolist(), weight.grad, handle.grad_norm
        ([0.5, 0.5, 0.5, 0.5], None, tensor(2.))
        >>> optimizer.step()
        >>> handle.remove()
    """
    is_last = None
    if isinstance(optimizer, getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", ())):
        prepared = vars(optimizer)
        if prepared["scaler"] is not None and prepared["scaler"].is_enabled():
            raise loss_scaler_refusal()
        optimizer = prepared["optimizer"]
        gradients = prepared["gradient_state"]
        if accumulation_steps is None:
            accumulation_steps = gradients.num_steps
        # accelerate's FSDP2 reduces the gradients, and so calls the hooks, only in the last micro-batch.
        if (
            getattr(prepared["accelerator_state"], "is_fsdp2", False)
            and accumulation_steps == gradients.num_steps
        ):
            is_last = functools.partial(getattr, gradients, "sync_gradients")
    steps = validation.size("accumulation_steps", 1 if accumulation_steps is None else accumulation_steps)
    clip = None if max_grad_norm is None else NormClip(validation.positive("max_grad_norm", max_grad_norm))
    handle = StepInBackwardHandle(optimizer, clip, steps, is_last)
    log.logger.info(
        f"{type(optimizer).__name__} steps in the backward pass, and leaves no gradients. So clipping after "
        "backward() does nothing and its norm reads 0: use max_grad_norm and the handle's grad_norm. It "
        "also rules out a loss scaler, accumulation beyond accumulation_steps, and using a weight's .data "
        "or .detach() in a layer before the first one that trains it."
    )
    return handle

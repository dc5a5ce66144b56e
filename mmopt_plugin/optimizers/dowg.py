"""DoWG, in 32 and in 8 bits."""

from __future__ import annotations

from collections import deque
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from mmopt_plugin.algorithms import originals
from mmopt_plugin.algorithms.dowg import dowg
from mmopt_plugin.engine.history import History
from mmopt_plugin.optimizers.base import FusedOptimizer, arguments

_REMEMBERED_STEPS = 1000


class _DoWG(FusedOptimizer):
    _conversion = originals.DOWG

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults, History(step_sizes=deque(maxlen=_REMEMBERED_STEPS)))

    @property
    def step_sizes(self) -> list[float]:
        """``η`` in each of the last 1,000 steps, as the mean over tensors. Reading it waits for the GPU."""
        return [float(step_size) for step_size in self._history().step_sizes or ()]

    @property
    def step_dx(self) -> float:
        """The last change of ``step_sizes``; 0 until there are two."""
        history = self._history().step_sizes or deque()
        return float(history[-1]) - float(history[-2]) if len(history) > 1 else 0.0

    def _after_loading(self) -> None:
        self._history().step_sizes = deque(maxlen=_REMEMBERED_STEPS)


class DoWG(_DoWG):
    """Gradient descent that finds its own step size from the distance travelled. Per tensor::

        g ← clamp(g, −clip, clip)
        r ← max(r, ‖d‖);   v ← v + r²·‖g‖²;   η = r² / (sqrt(v) + eps)
        u = −lr·η·(g + λ·p);   p ← p + u;   d ← d + u

    On gradients that are pure noise, with nothing that pulls the weights back, ``r`` grows without bound.

    Args:
        params: parameters, or dicts that define groups.
        r_epsilon: the least ``r``, and so the length of the first step.
        clip: the limit on each element of the gradient, or None.
        lr: multiplies ``η``, for schedules.
        weight_decay: ``λ``.
        eps: ``1e-6`` reproduces the original, which then stalls on small gradients.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import DoWG
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = DoWG([weight], r_epsilon=1e-3)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _algorithm = dowg(quantised=False)

    def __init__(
        self,
        params: ParamsT,
        r_epsilon: float = 5e-7,
        clip: float | None = 0.5,
        *,
        lr: float | Tensor = 1.0,
        weight_decay: float = 0.0,
        eps: float = 0.0,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(params, arguments(locals()))


class DoWG8bit(_DoWG):
    """:class:`DoWG` with ``d`` in 8 bits. It is a running sum, so its codes always round stochastically.

    Args:
        params: parameters, or dicts that define groups.
        r_epsilon: the least ``r``, and so the length of the first step.
        clip: the limit on each element of the gradient, or None.
        lr: multiplies ``η``, for schedules.
        weight_decay: ``λ``.
        eps: ``1e-6`` reproduces the original, which then stalls on small gradients.
        block_size: at most this many consecutive elements of a row share one scale.
        min_8bit_size: tensors of two or more dimensions are quantised from this many elements up.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import DoWG8bit
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = DoWG8bit([weight], r_epsilon=1e-3)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _algorithm = dowg(quantised=True)

    def __init__(
        self,
        params: ParamsT,
        r_epsilon: float = 1e-5,
        clip: float | None = 0.5,
        *,
        lr: float | Tensor = 1.0,
        weight_decay: float = 0.0,
        eps: float = 0.0,
        block_size: int = 2048,
        min_8bit_size: int = 4096,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(params, arguments(locals()))

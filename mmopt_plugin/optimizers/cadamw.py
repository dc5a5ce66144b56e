"""CAdamW, with the signature of Ascend's AscendSpeed."""

from __future__ import annotations

from torch import Tensor
from torch.optim.optimizer import ParamsT

from mmopt_plugin.algorithms import originals
from mmopt_plugin.algorithms.cadamw import CADAMW
from mmopt_plugin.optimizers.base import FusedOptimizer, arguments


class CAdamW(FusedOptimizer):
    """Sign descent with momentum, in 2 bytes per parameter. It is neither Adam nor "cautious" AdamW::

        m ← β·m + (1 − β)·g
        p ← p·(1 − lr·λ) − lr · sign(m)

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        beta: the momentum, ``β``.
        weight_decay: decoupled decay, ``λ``.
        eps: ``m`` is stored as fp16 times ``max|m| / 65503 + eps``, one such scale per row.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import CAdamW
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = CAdamW([weight], lr=1e-4)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _algorithm, _conversion = CADAMW, originals.CADAMW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 5e-6,
        beta: float = 0.965,
        weight_decay: float = 3e-2,
        eps: float = 1e-8,
        *,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(params, arguments(locals()))

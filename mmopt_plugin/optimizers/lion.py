"""Lion, in 32 and in 8 bits, with the arguments that configs pass to lion-pytorch's and bitsandbytes'."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from mmopt_plugin.algorithms import originals
from mmopt_plugin.algorithms.lion import lion
from mmopt_plugin.optimizers import stand_in
from mmopt_plugin.optimizers.base import arguments
from mmopt_plugin.values import validation


class Lion(stand_in.StandIn):
    """Sign descent with two momentum rates. Every weight moves by exactly ``lr``::

        p ← p·(1 − lr·λ) − lr · sign(β1·m + (1 − β1)·g)
        m ← β2·m + (1 − β2)·g

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        betas: ``(β1, β2)``.
        weight_decay: decoupled decay, ``λ``.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.
        use_triton: lion-pytorch's switch for its kernel. Ours are fused wherever they can run.
        decoupled_weight_decay: must be False. lion-pytorch's True divides ``λ`` by the first ``lr``.
        optim_bits: must be 32. For 8 there is :class:`Lion8bit`.
        args: must be None: pass each setting by its name.
        min_8bit_size: bitsandbytes' argument, which has no effect on 32-bit state there either.
        percentile_clipping: must be 100: clip the gradients before the step instead.
        block_wise: must be True: 8-bit state is always kept in blocks.
        is_paged: must be False: the state stays on the weight's device.

    Example:
        >>> import torch
        >>> from mmopt_plugin import Lion
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = Lion([weight], lr=1e-4)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _algorithm, _conversion = lion(quantised=False), originals.LION
    _on_flat_weights = "unaffected"
    _check_bits = validation.only(32, "for 8-bit state, use Lion8bit")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
        use_triton: bool = False,
        decoupled_weight_decay: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: float = 100,
        block_wise: bool = True,
        is_paged: bool = False,
    ) -> None:
        validation.count("min_8bit_size", min_8bit_size)
        validation.only(False, "divide weight_decay by lr instead, which is all that it does")(
            "decoupled_weight_decay", decoupled_weight_decay
        )
        super().__init__(params, arguments(locals(), "use_triton", "decoupled_weight_decay", "min_8bit_size"))


class Lion8bit(stand_in.StandIn):
    """:class:`Lion` with its momentum in 8 bits.

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        betas: ``(β1, β2)``.
        weight_decay: decoupled decay, ``λ``.
        args: must be None: pass each setting by its name.
        min_8bit_size: tensors of two or more dimensions are quantised from this many elements up.
        block_size: at most this many consecutive elements of a row share one scale.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.
        percentile_clipping: must be 100: clip the gradients before the step instead.
        block_wise: must be True: 8-bit state is always kept in blocks.
        is_paged: must be False: the state stays on the weight's device.

    Example:
        >>> import torch
        >>> from mmopt_plugin import Lion8bit
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = Lion8bit([weight], lr=1e-4)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _algorithm, _conversion = lion(quantised=True), originals.LION
    _check_bits = stand_in.ONLY_8_BITS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        args: Any = None,
        min_8bit_size: int = 4096,
        *,
        block_size: int = 2048,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
        percentile_clipping: float = 100,
        block_wise: bool = True,
        is_paged: bool = False,
    ) -> None:
        super().__init__(params, arguments(locals()))

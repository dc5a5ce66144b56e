"""AdamW, in 32 and in 8 bits, with the arguments that configs pass to torch's and bitsandbytes'."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from mmopt_plugin.algorithms import originals
from mmopt_plugin.algorithms.adamw import adamw
from mmopt_plugin.optimizers import stand_in
from mmopt_plugin.optimizers.base import arguments
from mmopt_plugin.optimizers.taking_over import TakesOver, accepts_old_arguments
from mmopt_plugin.values import validation


class AdamW(TakesOver, stand_in.StandIn):
    """torch's AdamW, with bf16 weights that learn, skipped bad gradients, and steps in the backward pass::

        m ← β1·m + (1 − β1)·g;   v ← β2·v + (1 − β2)·g²
        p ← p·(1 − lr·λ) − lr · (m / (1 − β1^t)) / (sqrt(v / (1 − β2^t)) + ε)

    Both moments are fp32, whatever the weights' dtype.

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        betas: ``(β1, β2)``.
        eps: ``ε``.
        weight_decay: decoupled decay, ``λ``.
        amsgrad: divide by the running maximum of ``v``. It costs 4 bytes per parameter, and has no
            kernel.
        cautious: move only the elements whose ``m`` agrees in sign with their gradient, and those
            further (Liang et al. 2024). It takes a second pass, and a bad gradient then skips its whole
            tensor.
        take_over: let ``load_state_dict`` continue the run of any CAME, AdamW or Muon, with steps of the
            size that it had.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.
        maximize: climb the gradient.
        foreach: torch's choice of implementation. Here ``backend`` makes that choice, and the log says
            so.
        fused: like ``foreach``. The kernels are fused wherever they can run.
        capturable: must be False: a step cannot be captured in a CUDA graph.
        differentiable: must be False: autograd cannot see through the kernels.
        optim_bits: must be 32. For 8 there is :class:`AdamW8bit`.
        args: must be None: pass each setting by its name.
        percentile_clipping: must be 100: clip the gradients before the step instead.
        block_wise: must be True: 8-bit state is always kept in blocks.
        is_paged: must be False: the state stays on the weight's device.
        min_8bit_size: bitsandbytes' argument, which has no effect on 32-bit state there either.

    Example:
        >>> import torch
        >>> from mmopt_plugin import AdamW
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = AdamW([weight], lr=1e-3)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _algorithm, _conversion = adamw(quantised=False), originals.ADAMW
    _on_flat_weights = "unaffected"
    _size_advice = "amsgrad keeps a running maximum, of 4 bytes per parameter. "
    _check_bits = validation.only(32, "for 8-bit state, use AdamW8bit")

    @accepts_old_arguments
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        cautious: bool = False,
        take_over: bool = False,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        percentile_clipping: float = 100,
        block_wise: bool = True,
        is_paged: bool = False,
        min_8bit_size: int = 4096,
    ) -> None:
        super().__init__(params, arguments(locals()))


class AdamW8bit(TakesOver, stand_in.StandIn):
    """:class:`AdamW` with both moments in 8 bits: 2 bytes per parameter, at the same settings.

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        betas: ``(β1, β2)``.
        eps: ``ε``.
        weight_decay: decoupled decay, ``λ``.
        amsgrad: must be False, as in bitsandbytes.
        optim_bits: 8, or bitsandbytes' default of 32, which there too means 8 bits in this class.
        args: must be None: pass each setting by its name.
        min_8bit_size: tensors of two or more dimensions are quantised from this many elements up.
        cautious: move only the elements whose ``m`` agrees in sign with their gradient, and those
            further (Liang et al. 2024). It takes a second pass, and a bad gradient then skips its whole
            tensor.
        block_size: at most this many consecutive elements of a row share one scale.
        take_over: let ``load_state_dict`` continue the run of any CAME, AdamW or Muon, with steps of the
            size that it had.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.
        maximize: climb the gradient.
        foreach: torch's choice of implementation. Here ``backend`` makes that choice, and the log says
            so.
        fused: like ``foreach``. The kernels are fused wherever they can run.
        capturable: must be False: a step cannot be captured in a CUDA graph.
        differentiable: must be False: autograd cannot see through the kernels.
        percentile_clipping: must be 100: clip the gradients before the step instead.
        block_wise: must be True: 8-bit state is always kept in blocks.
        is_paged: must be False: the state stays on the weight's device.

    Example:
        >>> import torch
        >>> from mmopt_plugin import AdamW8bit
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = AdamW8bit([weight], lr=1e-3)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _algorithm, _conversion = adamw(quantised=True), originals.ADAMW
    _check_bits = stand_in.ONLY_8_BITS

    @accepts_old_arguments
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        *,
        cautious: bool = False,
        block_size: int = 256,
        take_over: bool = False,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        percentile_clipping: float = 100,
        block_wise: bool = True,
        is_paged: bool = False,
    ) -> None:
        validation.number(lambda x: x in (8, 32), "8 or 32")("optim_bits", optim_bits)
        super().__init__(params, arguments(locals(), "optim_bits"))

"""bitsandbytes' LARS, behind its four signatures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from mmopt_plugin.algorithms import lars, originals
from mmopt_plugin.optimizers.base import FusedOptimizer, arguments


class _LARS(FusedOptimizer):
    _algorithm, _conversion = lars.LARS, originals.LARS

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        args = defaults.pop("args", None)
        for name in ("optim_bits", "min_8bit_size", "percentile_clipping", "max_unorm"):
            value = args.get(name) if isinstance(args, Mapping) else getattr(args, name, None)
            if value is not None:
                defaults[name] = value
        super().__init__(params, defaults)


class LARS(_LARS):
    """SGD with momentum, whose update is at most ``max_unorm`` times the weight's norm. Per tensor::

        d = g + λ·p;   m ← momentum·m + (1 − dampening)·d        (m = d at the first step)
        u = d + momentum·m if nesterov, else m
        p ← p − lr · min(1, max_unorm·‖p‖ / ‖u‖) · u             (no cap while ‖p‖ is 0)

    A group with ``lars_exclude=True`` has no cap.
    This is bitsandbytes' rule, not the trust ratio of You et al. 2017 that mmpretrain calls ``LARS``.

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        momentum: at 0 there is no ``m``, and no state.
        dampening: the share of ``d`` that ``m`` leaves out.
        weight_decay: ``λ``, added to the gradient.
        nesterov: use Nesterov's momentum.
        optim_bits: 8 stores ``m`` in 8 bits, in blocks of 2,048; 32 in fp32.
        args: an object whose ``optim_bits``, ``min_8bit_size``, ``percentile_clipping`` and
            ``max_unorm`` override these arguments, where it has them.
        min_8bit_size: tensors of two or more dimensions are quantised from this many elements up.
        percentile_clipping: below 100, limits ``‖g‖`` to this percentile of its last 100 values.
        max_unorm: the cap on an update, as a share of the weight's norm. 0 turns it off.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import LARS
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = LARS([weight], lr=0.1, momentum=0.9)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: float = 100,
        max_unorm: float = 0.02,
        *,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(params, arguments(locals()))


class _FixedBitsLARS(_LARS):
    _optim_bits: ClassVar[int]

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: float = 100,
        max_unorm: float = 0.02,
        *,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(params, {**arguments(locals()), "optim_bits": self._optim_bits})


class LARS8bit(_FixedBitsLARS):
    """:class:`LARS` with ``optim_bits=8``.

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        momentum: at 0 there is no ``m``, and no state.
        dampening: the share of ``d`` that ``m`` leaves out.
        weight_decay: ``λ``, added to the gradient.
        nesterov: use Nesterov's momentum.
        args: an object whose ``optim_bits``, ``min_8bit_size``, ``percentile_clipping`` and
            ``max_unorm`` override these arguments, where it has them.
        min_8bit_size: tensors of two or more dimensions are quantised from this many elements up.
        percentile_clipping: below 100, limits ``‖g‖`` to this percentile of its last 100 values.
        max_unorm: the cap on an update, as a share of the weight's norm. 0 turns it off.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import LARS8bit
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = LARS8bit([weight], lr=0.1, momentum=0.9)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _optim_bits = 8


class LARS32bit(_FixedBitsLARS):
    """:class:`LARS` with ``optim_bits=32``.

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        momentum: at 0 there is no ``m``, and no state.
        dampening: the share of ``d`` that ``m`` leaves out.
        weight_decay: ``λ``, added to the gradient.
        nesterov: use Nesterov's momentum.
        args: an object whose ``optim_bits``, ``min_8bit_size``, ``percentile_clipping`` and
            ``max_unorm`` override these arguments, where it has them.
        min_8bit_size: tensors of two or more dimensions are quantised from this many elements up.
        percentile_clipping: below 100, limits ``‖g‖`` to this percentile of its last 100 values.
        max_unorm: the cap on an update, as a share of the weight's norm. 0 turns it off.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import LARS32bit
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = LARS32bit([weight], lr=0.1, momentum=0.9)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _optim_bits = 32


class PytorchLARS(_LARS):
    """:class:`LARS` with fp32 momentum, a default learning rate and no percentile clipping.

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        momentum: at 0 there is no ``m``, and no state.
        dampening: the share of ``d`` that ``m`` leaves out.
        weight_decay: ``λ``, added to the gradient.
        nesterov: use Nesterov's momentum.
        max_unorm: the cap on an update, as a share of the weight's norm. 0 turns it off.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import PytorchLARS
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = PytorchLARS([weight], lr=0.1, momentum=0.9)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        max_unorm: float = 0.02,
        *,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(params, arguments(locals()))

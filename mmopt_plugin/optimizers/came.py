"""CAME behind the signatures that people use, and its corrected, cautious form."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from mmopt_plugin import log
from mmopt_plugin.algorithms import originals
from mmopt_plugin.algorithms.came import came, check_eps, layout_of, stored_layout
from mmopt_plugin.engine.algorithm import Group
from mmopt_plugin.optimizers.base import arguments
from mmopt_plugin.optimizers.taking_over import TakesOver, accepts_old_arguments

_WHOSE_RULE = {"matrix": "Sana's", "trailing": "PixArt's and came-pytorch's"}


class _CAME(TakesOver):
    _algorithm, _conversion = came(bits=32), originals.CAME
    _size_advice = (
        "Of a convolution, factoring='trailing' factors each kernel by itself, factoring='matrix' only a "
        "1×1, and factoring='rows' keeps the least. ams_bound costs 4 bytes per parameter. "
    )

    def _respell(self, settings: Group) -> dict[str, Any]:
        respelt = dict(settings)
        if "eps" in self.defaults and ("eps1" in respelt or "eps2" in respelt):
            eps1, eps2 = self.defaults["eps"]
            respelt.setdefault("eps", (respelt.pop("eps1", eps1), respelt.pop("eps2", eps2)))
        elif "eps" not in self.defaults and (eps := respelt.pop("eps", None)) is not None:
            respelt["eps1"], respelt["eps2"] = check_eps("eps", eps)
        return respelt

    def _after_adding_groups(self) -> None:
        super()._after_adding_groups()
        convolutions: dict[str, list[Tensor]] = defaultdict(list)
        for group in self.param_groups:
            convolutions[group["factoring"]] += [
                p for p in group["params"] if p.dim() > 2 and p.requires_grad
            ]
        for factoring, params in convolutions.items():
            if params and self._engine.history.is_first_mention(f"factoring={factoring}"):
                others = "; ".join(f"{k!r} is {whose}" for k, whose in _WHOSE_RULE.items() if k != factoring)
                what = (
                    f"is {_WHOSE_RULE[factoring]} rule"
                    if factoring in _WHOSE_RULE
                    else "keeps the least state"
                )
                log.logger.log(
                    logging.WARNING if factoring in _WHOSE_RULE else logging.INFO,
                    f"{type(self).__name__} uses factoring={factoring!r}, which {what} ({others}). The rules "
                    f"train {len(params)} of these tensors differently, such as {tuple(params[0].shape)}.",
                )

    def _describe_new_mode(self, mode: str, group: Group, step: int) -> str:
        text = super()._describe_new_mode(mode, group, step)
        if mode == "bias_correction" and group.get(mode):
            c1, _, c3 = (1 - beta ** (step + 1) for beta in group["betas"])
            text += (
                f": after {step:,} steps, that changes the step size of matrices by a factor of "
                f"{c3**0.5 / c1:.3g}. To keep it, set take_over=True"
            )
        return text

    def _after_loading(self) -> None:
        self._sized_elements = 0
        self._after_adding_groups()  # the checkpoint's factoring has replaced the constructor's
        differing = sum(
            stored_layout(tuple(param.shape), self.state[param])
            not in (None, layout_of(param.shape, group["factoring"]))
            for group in self.param_groups
            for param in group["params"]
            if param in self.state
        )
        # Once only, since accelerate loads the state again.
        if differing and self._engine.history.is_first_mention("stored factoring"):
            log.logger.warning(
                f"{type(self).__name__}: {differing} parameters were saved under another factoring rule, and "
                "continue as they were stored."
            )


class CAMEWrapper(_CAME):
    """CAME with Sana's and PixArt's signature: Adafactor's statistics, and momentum weighted by confidence.

    For a matrix, with ``approx(R, C)[i, j] = sqrt(mean(R) / (R[i] · C[j]))``::

        R, C   ← running row and column means (β2) of g² + ε1
        u      ← g · approx(R, C),  then u / max(1, rms(u) / clip_threshold)
        m      ← β1·m + (1 − β1)·u
        R', C' ← running row and column means (β3) of (u − m)² + ε2
        p      ← p·(1 − lr·λ) − lr · m · approx(R', C')

    Other tensors keep a full second moment ``v``, with ``u = g / sqrt(v)``, and step by ``lr · m``. A
    matrix's first step is about 11·lr, so CAME needs a warm-up.

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        eps: ``(ε1, ε2)``.
        clip_threshold: the largest RMS of ``u``.
        betas: ``(β1, β2, β3)``.
        weight_decay: decoupled decay, ``λ``.
        factoring: ``"matrix"`` (Sana) factors 2-D weights and 1×1 convolutions. ``"trailing"`` (PixArt,
            came-pytorch) factors the last two dimensions of every tensor that has two. ``"rows"``
            factors each such tensor as dimension 0 by the rest.
        bias_correction: divide each running mean by ``1 − β^t``, as Adam does. AdamW's lr then suits
            CAME.
        cautious: move only the elements whose momentum agrees in sign with their gradient, and those
            further.
        step_limit: no element moves by more than this many times the lr in one step, decay aside. Under
            None, elements whose gradients are steady can move by hundreds of times the lr.
        take_over: let ``load_state_dict`` continue the run of any CAME, AdamW or Muon, with steps of the
            size that it had.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import CAMEWrapper
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = CAMEWrapper([weight], lr=1e-4)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    @accepts_old_arguments
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: Sequence[float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: Sequence[float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        *,
        factoring: str = "matrix",
        bias_correction: bool = False,
        cautious: bool = False,
        step_limit: float | None = None,
        take_over: bool = False,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(params, arguments(locals()))


class CAME8BitWrapper(_CAME):
    """:class:`CAMEWrapper` with the momentum of large factored tensors in 8 bits: 1 byte per parameter.

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        eps: ``(ε1, ε2)``.
        clip_threshold: the largest RMS of ``u``.
        betas: ``(β1, β2, β3)``.
        weight_decay: decoupled decay, ``λ``.
        block_size: at most this many consecutive elements of a row share one scale.
        min_8bit_size: factored tensors with more elements than this are quantised.
        factoring: ``"matrix"`` (Sana) factors 2-D weights and 1×1 convolutions. ``"trailing"`` (PixArt,
            came-pytorch) factors the last two dimensions of every tensor that has two. ``"rows"``
            factors each such tensor as dimension 0 by the rest.
        bias_correction: divide each running mean by ``1 − β^t``, as Adam does. AdamW's lr then suits
            CAME.
        cautious: move only the elements whose momentum agrees in sign with their gradient, and those
            further.
        step_limit: no element moves by more than this many times the lr in one step, decay aside. Under
            None, elements whose gradients are steady can move by hundreds of times the lr.
        take_over: let ``load_state_dict`` continue the run of any CAME, AdamW or Muon, with steps of the
            size that it had.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import CAME8BitWrapper
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = CAME8BitWrapper([weight], lr=1e-4)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _algorithm = came(bits=8)

    @accepts_old_arguments
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: Sequence[float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: Sequence[float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        block_size: int = 2048,
        min_8bit_size: int = 16384,
        *,
        factoring: str = "matrix",
        bias_correction: bool = False,
        cautious: bool = False,
        step_limit: float | None = None,
        take_over: bool = False,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(params, arguments(locals()))


class CAME(_CAME):
    """:class:`CAMEWrapper`'s algorithm with pytorch_optimizer's signature, and trailing factoring.

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        betas: ``(β1, β2, β3)``.
        weight_decay: decoupled decay, ``λ``.
        weight_decouple: if False, ``g + λ·p`` is the gradient and the weights are not shrunk.
        fixed_decay: shrink by ``1 − λ``, whatever the learning rate (unless it is 0).
        clip_threshold: the largest RMS of ``u``.
        ams_bound: divide by the root of the second moment's running maximum. Costs 4 bytes per
            parameter.
        eps1: ``ε1``.
        eps2: ``ε2``.
        eps: ``(eps1, eps2)`` in came-pytorch's spelling. It replaces both.
        factoring: ``"matrix"`` (Sana) factors 2-D weights and 1×1 convolutions. ``"trailing"`` (PixArt,
            came-pytorch) factors the last two dimensions of every tensor that has two. ``"rows"``
            factors each such tensor as dimension 0 by the rest.
        bias_correction: divide each running mean by ``1 − β^t``, as Adam does. AdamW's lr then suits
            CAME.
        cautious: move only the elements whose momentum agrees in sign with their gradient, and those
            further.
        step_limit: no element moves by more than this many times the lr in one step, decay aside. Under
            None, elements whose gradients are steady can move by hundreds of times the lr.
        take_over: let ``load_state_dict`` continue the run of any CAME, AdamW or Muon, with steps of the
            size that it had.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import CAME
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = CAME([weight], lr=1e-4)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    @accepts_old_arguments
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-4,
        betas: Sequence[float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        weight_decouple: bool = True,
        fixed_decay: bool = False,
        clip_threshold: float = 1.0,
        ams_bound: bool = False,
        eps1: float = 1e-30,
        eps2: float = 1e-16,
        *,
        eps: Sequence[float] | None = None,
        factoring: str = "trailing",
        bias_correction: bool = False,
        cautious: bool = False,
        step_limit: float | None = None,
        take_over: bool = False,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        if eps is not None:
            eps1, eps2 = check_eps("eps", eps)
        super().__init__(params, arguments(locals(), "eps"))


class CautiousCAME(_CAME):
    """CAME with bias correction and a cautious mask, in 1 byte per parameter. It takes AdamW's lr.

    With :class:`CAMEWrapper`'s statistics, ``t`` steps so far, and ``c_k = 1 − β_k^t``::

        u ← g · approx(R, C) · sqrt(c2),  then the same clip, m, R' and C'
        d ← (m / c1) · approx(R', C') · sqrt(c3)
        k ← 1 where m·g > 0, else 0
        s ← max(Σk / (number of elements with g ≠ 0), 0.25)
        p ← p·(1 − lr·λ) − lr · clamp(d · k / s, ±step_limit)

    The mask is from Liang et al. 2024, *Cautious Optimizers* (arXiv 2411.16085).

    Args:
        params: parameters, or dicts that define groups.
        lr: the learning rate, as a number or a tensor.
        betas: ``(β1, β2, β3)``.
        eps: ``(ε1, ε2)``.
        weight_decay: decoupled decay, ``λ``.
        clip_threshold: the largest RMS of ``u``.
        optim_bits: 4, 8 or 32, for the momentum of large factored tensors.
        block_size: at most this many consecutive elements of a row share one scale; in 4 bits, 128 at
            most.
        min_8bit_size: factored tensors with more elements than this are quantised.
        factoring: ``"matrix"`` (Sana) factors 2-D weights and 1×1 convolutions. ``"trailing"`` (PixArt,
            came-pytorch) factors the last two dimensions of every tensor that has two. ``"rows"``
            factors each such tensor as dimension 0 by the rest.
        bias_correction: divide each running mean by ``1 − β^t``, as Adam does. AdamW's lr then suits
            CAME.
        cautious: move only the elements whose momentum agrees in sign with their gradient, and those
            further.
        step_limit: no element moves by more than this many times the lr in one step, decay aside. Under
            None, elements whose gradients are steady can move by hundreds of times the lr.
        take_over: let ``load_state_dict`` continue the run of any CAME, AdamW or Muon, with steps of the
            size that it had.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import CautiousCAME
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = CautiousCAME([weight], lr=1e-3)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _algorithm = came(bits=None)
    _on_flat_weights = "refused"

    @accepts_old_arguments
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float] = (0.9, 0.999, 0.9999),
        eps: Sequence[float] = (1e-30, 1e-16),
        weight_decay: float = 0.0,
        *,
        clip_threshold: float = 1.0,
        optim_bits: int = 8,
        block_size: int = 2048,
        min_8bit_size: int = 4096,
        factoring: str = "rows",
        bias_correction: bool = True,
        cautious: bool = True,
        step_limit: float | None = 1.0,
        take_over: bool = False,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(params, arguments(locals()))

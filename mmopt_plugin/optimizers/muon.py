"""Muon for a whole model: the class, and the table that tells a user what went where."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from mmopt_plugin import log
from mmopt_plugin.algorithms import originals
from mmopt_plugin.algorithms.muon import MUON
from mmopt_plugin.engine.algorithm import Group, role_of
from mmopt_plugin.engine.matching import bare_name
from mmopt_plugin.optimizers.base import FusedOptimizer, arguments
from mmopt_plugin.optimizers.muon_roles import roles_by_name, roles_in

_EXAMPLES = 12


class CautiousMuon(FusedOptimizer):
    """Muon for the layers inside a model's blocks and AdamW for the rest, at AdamW's lr, in 1 byte each.

    A weight is a matrix, dimension 0 by the rest. A fused one, such as qkv, is split into its parts::

        m ← β·m + (1 − β)·g;   u ← (1 − β)·g + β·m
        d ← 0.2 · sqrt(longer side) · NewtonSchulz(u / ‖u‖),  part by part
        R ← running row means (0.95) of d²;   d ← d / sqrt(R),  scaled back to its norm
        k ← 1 where d·g > 0, else 0
        p ← p·(1 − lr·λ) − lr · d · k / max(Σk / (number of elements with g ≠ 0), 0.25)

    Muon is from Jordan et al. 2024, its scale from Liu et al. 2025 (arXiv 2502.16982), the rows from NorMuon
    (2510.05491), the splitting from CMuon (2608.02502), and the mask from Liang et al. 2024 (2411.16085).

    Args:
        params: the model, which tells best where each weight belongs; or parameters, named or not; or
            dicts that define groups. A group's ``use_muon`` and ``split`` override the choice for its
            weights.
        lr: the learning rate, as a number or a tensor.
        weight_decay: decoupled decay, ``λ``.
        momentum: the ``β`` of Muon's momentum.
        nesterov: iterate on ``(1 − β)·g + β·m``, and otherwise on ``m``.
        ns_steps: the steps of the Newton-Schulz iteration.
        cautious: move only the elements whose direction agrees in sign with their gradient, and those
            further.
        normalize_rows: even out the rows' step sizes, by a running mean of their squares.
        adamw_betas: ``(β1, β2)`` for the weights that take AdamW.
        adamw_eps: ``ε`` for the weights that take AdamW.
        optim_bits: 8 stores the state of large tensors in 8 bits, and 32 in fp32.
        block_size: at most this many consecutive elements of a row share one scale; under AdamW, 256 at
            most.
        min_8bit_size: tensors of two or more dimensions are quantised from this many elements up.
        backend: ``"cpu"`` (Numba), ``"triton"`` (GPUs) or ``"reference"`` (plain torch). ``"auto"``
            goes by each weight's device.
        stochastic_rounding: round bf16 and fp16 weights without bias, so that small updates add up.
        seed: selects the random bits of that rounding.

    Example:
        >>> import torch
        >>> from mmopt_plugin import CautiousMuon
        >>> weight = torch.nn.Parameter(torch.ones(4, 4))
        >>> optimizer = CautiousMuon([weight], lr=1e-3)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> bool((weight < 1).all())
        True
    """

    _algorithm, _conversion = MUON, originals.MUON
    _on_flat_weights = "refused"
    _sorted_groups = 0

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        ns_steps: int = 5,
        cautious: bool = True,
        normalize_rows: bool = True,
        adamw_betas: Sequence[float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        optim_bits: int = 8,
        block_size: int = 2048,
        min_8bit_size: int = 4096,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        defaults = arguments(locals())
        self._model = params if isinstance(params, nn.Module) else None
        super().__init__(params.parameters() if isinstance(params, nn.Module) else params, defaults)
        del self._model

    @classmethod
    def _see_model(cls, model: nn.Module, settings: Mapping[Tensor, dict[str, Any]]) -> str:
        """Put each weight's role into its settings, which reach every rank under ZeRO. The user's stay."""
        roles = roles_in(model)
        for weight, own in settings.items():
            is_hidden, parts = roles[id(weight)]
            own.setdefault("use_muon", is_hidden)
            own.setdefault("split", parts if own["use_muon"] else 1)
        names = {id(weight): bare_name(name) for name, weight in model.named_parameters()}
        return _describe_choices([{**own, "params": [weight]} for weight, own in settings.items()], names)

    def _after_adding_groups(self) -> None:
        groups, self._sorted_groups = self.param_groups[self._sorted_groups :], len(self.param_groups)
        model = getattr(self, "_model", None)
        named = _named(groups) if model is None else list(model.named_parameters())
        roles = roles_by_name(named) if model is None else roles_in(model)
        for group in groups:
            if group["params"] and all(id(param) in roles for param in group["params"]):
                group.setdefault("param_roles", [list(roles[id(param)]) for param in group["params"]])
        super()._after_adding_groups()
        if any(group.get("use_muon") is None for group in groups):  # or whoever built them has chosen
            self._log_choices(groups, {id(param): name for name, param in named})

    def _log_choices(self, groups: Sequence[Group], names: Mapping[int, str]) -> None:
        if choices := _describe_choices(groups, names):
            log.logger.info("%s sorts the weights:\n%s", type(self).__name__, choices)
        guessed = sum(
            parts > 0 and id(param) not in names and group.get("use_muon") is None
            for param, group, parts in _choices(groups)
        )
        if guessed > 1 and self._engine.history.is_first_mention("unnamed"):
            log.logger.warning(
                f"{type(self).__name__} got {guessed} matrices without names, so Muon takes them all, "
                "unsplit. If a model's embeddings or head are among them, that can cost all of its gain over "
                "AdamW. Pass the model itself, or in a config set "
                "constructor='mmopt_plugin.ParamwiseConstructor'."
            )


def _choices(groups: Sequence[Group]) -> Iterator[tuple[Tensor, Group, int]]:
    """Yield each weight that trains, its group, and the parts that Muon splits it into, or 0 for AdamW."""
    for group in groups:
        for position, param in enumerate(group["params"]):
            if param.requires_grad:
                own = MUON.for_weight(param, group, {}, role_of(group, position))
                yield param, group, own["split"] if own["use_muon"] else 0


def _describe_choices(groups: Sequence[Group], names: Mapping[int, str]) -> str:
    """Return a table of the trained weights that Muon takes whole, that it splits, and that AdamW takes."""
    members = defaultdict(list)
    for param, _, parts in _choices(groups):
        members[parts].append(param)
    lines = [f"tensors  {'parameters':>13}  {'stepped by':16}  which"] if members else []
    for parts, params in sorted(members.items(), key=lambda item: (not item[0], item[0])):
        rule_name = "AdamW" if not parts else "Muon" if parts == 1 else f"Muon, in {parts} parts"
        largest_first = sorted(params, key=lambda param: (param.dim() < 2, -param.numel()))
        kinds = list(dict.fromkeys(_kind(param, names.get(id(param))) for param in largest_first))
        examples = ", ".join(kinds[:_EXAMPLES] + ["..."] * (len(kinds) > _EXAMPLES))
        lines.append(f"{len(params):7}  {sum(p.numel() for p in params):13,}  {rule_name:16}  {examples}")
    return "\n".join(lines)


def _named(groups: Sequence[Group]) -> list[tuple[str, Tensor]]:
    """Pair the weights with their names, where their groups hold any.

    ZeRO leaves a group with the names of all ranks' parameters, which then tell nothing.
    """
    named: list[tuple[str, Tensor]] = []
    for group in groups:
        names = group.get("param_names") or [group.get("param_name", group.get("name"))]
        if len(names) == len(group["params"]) and all(isinstance(name, str) for name in names):
            named += zip(names, group["params"], strict=True)
    return named


def _kind(param: Tensor, name: str | None) -> str:
    """Return a label that is the same for the same weight of every block."""
    if name is None:
        return str(tuple(param.shape))
    return re.sub(r"\b\d+\b", "*", name, count=1).removesuffix(".weight")

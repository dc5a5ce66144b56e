"""Muon for a whole model: the class, and the table that tells a user what went where."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from mmopt_plugin import log
from mmopt_plugin.algorithms import originals
from mmopt_plugin.algorithms.muon import MUON, ROLES_IN_MIXED_GROUPS
from mmopt_plugin.engine.algorithm import INFERRED_ROLES, Group, trained_rules
from mmopt_plugin.engine.matching import bare_name
from mmopt_plugin.engine.replicas import Replicas, note_ddps
from mmopt_plugin.optimizers.base import arguments
from mmopt_plugin.optimizers.muon_roles import Role, roles_of, rough_roles
from mmopt_plugin.optimizers.muon_shapes import roles_by_shape
from mmopt_plugin.optimizers.taking_over import TakesOver, accepts_old_arguments
from mmopt_plugin.values import validation

_EXAMPLES = 12


class Route(NamedTuple):
    """How a weight is stepped: by ``"Muon"``, as matrices of these shapes, or by ``"AdamW"``."""

    optimizer: str
    matrices: tuple[tuple[int, int], ...] = ()


class CautiousMuon(TakesOver):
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
            weights. ``split`` is a number of equal parts, or the parts' rows. :meth:`routing` tells the
            outcome.
        lr: the learning rate, as a number or a tensor.
        weight_decay: decoupled decay, ``λ``.
        momentum: the ``β`` of Muon's momentum.
        nesterov: iterate on ``(1 − β)·g + β·m``, and otherwise on ``m``.
        ns_steps: None takes our Newton-Schulz iteration. A number takes that many steps of
            ``torch.optim.Muon``'s, whose default is 5.
        cautious: move only the elements whose direction agrees in sign with their gradient, and those
            further.
        normalize_rows: even out the rows' step sizes, by a running mean of their squares.
        adamw_betas: ``(β1, β2)`` for the weights that take AdamW, unless their group has ``betas``.
        adamw_eps: ``ε`` for those weights, unless their group has ``eps``.
        adamw_lr_mult: multiplies the lr of those weights.
        adamw_decay_mult: multiplies their ``weight_decay``.
        infer_blocks: find the blocks of a model whose parameters come without names, by their shapes.
            Otherwise Muon takes every such matrix, unsplit.
        share_work: under DDP, iterate each matrix on one process, which sends the result to the others.
            None does so for the weights that a DDP wraps. True says that all processes hold equal copies,
            even without one, and False turns it off.
        share_across_machines: share with all processes, and not only with those on the same machine.
        optim_bits: 8 stores the state of large tensors in 8 bits, and 32 in fp32.
        block_size: at most this many consecutive elements of a row share one scale; under AdamW, 256 at
            most.
        min_8bit_size: tensors of two or more dimensions are quantised from this many elements up.
        take_over: let ``load_state_dict`` continue the run of any CAME, AdamW or Muon, with steps of the
            size that it had.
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
    _infers_blocks = False
    _names: Mapping[int, str] = MappingProxyType({})  # by the weight's id

    @accepts_old_arguments
    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        ns_steps: int | None = None,
        cautious: bool = True,
        normalize_rows: bool = True,
        adamw_betas: Sequence[float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        adamw_lr_mult: float = 1.0,
        adamw_decay_mult: float = 1.0,
        infer_blocks: bool = True,
        share_work: bool | None = None,
        share_across_machines: bool = False,
        optim_bits: int = 8,
        block_size: int = 2048,
        min_8bit_size: int = 4096,
        take_over: bool = False,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        defaults = arguments(locals(), "infer_blocks", "share_work", "share_across_machines")
        self._infers_blocks = validation.flag("infer_blocks", infer_blocks)
        are_copies = validation.optional(validation.flag)("share_work", share_work)
        across_machines = validation.flag("share_across_machines", share_across_machines)
        if are_copies is not False:
            self._replicas = Replicas(type(self).__name__, are_copies, across_machines)
        self._model = params if isinstance(params, nn.Module) else None
        super().__init__(params.parameters() if isinstance(params, nn.Module) else params, defaults)
        del self._model, self._infers_blocks  # a group that is added later is no whole model

    def routing(self, model: nn.Module | None = None) -> dict[str, Route]:
        """Return how each weight that trains is stepped, by its name.

        Args:
            model: gives the names, if the optimizer has none. A weight without one goes by its index.

        Example:
            >>> from torch import nn
            >>> from mmopt_plugin import CautiousMuon
            >>> model = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32) for _ in range(2))
            >>> routes = CautiousMuon(model).routing()
            >>> routes["0.self_attn.in_proj_weight"]
            Route(optimizer='Muon', matrices=((16, 16), (16, 16), (16, 16)))
            >>> routes["0.linear1.bias"].optimizer
            'AdamW'
        """
        named = _named(self.param_groups) if model is None else model.named_parameters()
        names = {**self._names, **{id(param): name for name, param in named}}
        weights = (param for group in self.param_groups for param in group["params"])
        labels = {id(param): names.get(id(param), str(index)) for index, param in enumerate(weights)}
        return {labels[id(param)]: route for param, route in _routes(self.param_groups, self.state)}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_replicas": self._replicas}

    @classmethod
    def _see_model(
        cls,
        model: nn.Module,
        settings: Mapping[Tensor, dict[str, Any]],
        form_groups: Callable[[], list[list[Tensor]]],
        arguments: Mapping[str, Any],
    ) -> str:
        """Put each weight's role into its settings, which reach every rank under ZeRO. The user's stay."""
        named = list(model.named_parameters())
        rough, corrected = rough_roles(named, model), roles_of(named, model)
        roles = {weight: _as_chosen(own, corrected[id(weight)]) for weight, own in settings.items()}
        if not arguments.get("take_over"):  # or the groups must stay the old optimizer's
            for weight, own in settings.items():
                own.update(_keys(_as_chosen(own, rough[id(weight)])))
        for members in form_groups():
            is_mixed = any(roles[weight] != roles[members[0]] for weight in members)
            for weight in members:
                settings[weight].update(_keys((None, None) if is_mixed else roles[weight]))
                ROLES_IN_MIXED_GROUPS.update({weight: roles[weight]} if is_mixed else {})
        parts = {
            weight: (split if isinstance(split, int) else len(split)) * (takes_muon and weight.dim() > 1)
            for weight, (takes_muon, split) in roles.items()
            if weight.requires_grad
        }
        return _describe_parts(parts, {id(weight): bare_name(name) for name, weight in named})

    def _after_adding_groups(self) -> None:
        groups, self._sorted_groups = self.param_groups[self._sorted_groups :], len(self.param_groups)
        model = getattr(self, "_model", None)
        named = _named(groups) if model is None else list(model.named_parameters())
        weights = [param for group in groups for param in group["params"]]
        if model is not None:
            note_ddps(model)
        if named:
            key, roles = "param_roles", roles_of(named, model)
        else:
            may_infer = self._infers_blocks and not any("use_muon" in g for g in groups)
            key, roles = (
                INFERRED_ROLES,
                roles_by_shape(weights) if may_infer and _are_in_order(groups) else {},
            )
        for group in groups:
            if group.get("use_muon", False) is None and all(
                p in ROLES_IN_MIXED_GROUPS for p in group["params"]
            ):
                group[INFERRED_ROLES] = [ROLES_IN_MIXED_GROUPS[param] for param in group["params"]]
            elif group["params"] and all(id(param) in roles for param in group["params"]):
                group.setdefault(key, [list(roles[id(param)]) for param in group["params"]])
        self._names = {**self._names, **{id(param): name for name, param in named}}
        super()._after_adding_groups()
        if not all("use_muon" in group for group in groups):  # or whoever built them has chosen
            self._log_routes(groups)

    def _log_routes(self, groups: Sequence[Group]) -> None:
        parts = {param: len(route.matrices) for param, route in _routes(groups, {})}
        if table := _describe_parts(parts, self._names):
            log.logger.info("%s sorts the weights:\n%s", type(self).__name__, table)
        unsorted = [
            group for group in groups if not group.keys() & {"use_muon", "param_roles", INFERRED_ROLES}
        ]
        guessed = sum(route.optimizer == "Muon" for _, route in _routes(unsorted, {}))
        if guessed > 1 and self._engine.history.is_first_mention("unnamed"):
            log.logger.warning(
                f"{type(self).__name__} got {guessed} matrices without names, and their order shows no "
                "model's blocks. So Muon takes them all, unsplit. If a model's embeddings or head are among "
                "them, that can cost all of its gain over AdamW. Pass the model itself, or in a config set "
                "constructor='mmopt_plugin.ParamwiseConstructor'."
            )


def _as_chosen(settings: Group, role: Role) -> Role:
    """Return a role with the user's own ``use_muon`` and ``split`` in place of its parts."""
    takes_muon = role.is_hidden if settings.get("use_muon") is None else settings["use_muon"]
    return Role(takes_muon, settings.get("split") or (role.split if takes_muon else 1))


def _keys(role: tuple[Any, Any]) -> dict[str, Any]:
    return dict(zip(("use_muon", "split"), role, strict=True))


def _are_in_order(groups: Sequence[Group]) -> bool:
    """Tell whether the weights may be a whole model's. ZeRO hands over a share of them, sorted by size."""
    sizes = [[param.numel() for param in group["params"]] for group in groups]
    return all(sizes) and (
        max(map(len, sizes)) == 1 or any(each != sorted(each, reverse=True) for each in sizes)
    )


def _routes(groups: Sequence[Group], states: Mapping[Tensor, Any]) -> Iterator[tuple[Tensor, Route]]:
    for param, _, rule in trained_rules(MUON, groups, states):
        columns = math.prod(param.shape[rule.row_dims :])
        matrices = tuple((rows, columns) for rows in rule.matrix_rows)
        yield param, Route("Muon" if matrices else "AdamW", matrices)


def _describe_parts(parts_of: Mapping[Tensor, int], names: Mapping[int, str]) -> str:
    """Return a table of the weights that Muon takes whole, that it splits, and that AdamW takes (0)."""
    members = defaultdict(list)
    for param, parts in parts_of.items():
        members[parts].append(param)
    lines = [f"tensors  {'parameters':>13}  {'stepped by':18}  which"] if members else []
    for parts, params in sorted(members.items(), key=lambda item: (not item[0], item[0])):
        rule_name = "AdamW" if not parts else "Muon" if parts == 1 else f"Muon, in {parts} parts"
        largest_first = sorted(params, key=lambda param: (param.dim() < 2, -param.numel()))
        kinds = list(dict.fromkeys(_kind(param, names.get(id(param))) for param in largest_first))
        examples = ", ".join(kinds[:_EXAMPLES] + ["..."] * (len(kinds) > _EXAMPLES))
        lines.append(f"{len(params):7}  {sum(p.numel() for p in params):13,}  {rule_name:18}  {examples}")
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

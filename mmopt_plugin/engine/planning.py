"""Decides how one weight is stepped, and notices when that must be decided again."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmopt_plugin.backends import choice
from mmopt_plugin.backends.param_info import ParamInfo
from mmopt_plugin.engine.algorithm import Algorithm
from mmopt_plugin.engine.fingerprint import take_fingerprint
from mmopt_plugin.engine.first_use import verified_backend
from mmopt_plugin.engine.schedule import Member
from mmopt_plugin.engine.settings import Settings
from mmopt_plugin.state.rounding import parameter_key
from mmopt_plugin.state.sharding import Shard
from mmopt_plugin.state.storage import conformed, with_memory


@dataclass(eq=False, slots=True)
class Plan:
    """All that stays the same for one weight, for as long as its tensors and its group's structure do."""

    param: Tensor
    state: dict[str, Any]
    number: int
    structure: Hashable
    member: Member | None  # None for a weight without elements
    backend: str
    fallback_reason: str | None
    # Its row of a Fingerprint's columns, that one's three lists, and which values of its state they describe.
    fingerprint: tuple[tuple[Any, ...], list[int], list[int], list[int], list[bool]]


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """State made under ``inference_mode`` could not be updated outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def make_plan(
    algorithm: Algorithm,
    param: Any,
    state: dict[str, Any],
    settings: Settings,
    number: int,
    outcome: Tensor,
    shares_memory: bool,
) -> Plan:
    """Brings ``state`` into the declared form, in place. Keys that other code put there stay."""
    shard, group = Shard.of(with_memory(param, "the weight")), settings.group
    if Shard.of(with_memory(param.grad, "its gradient")) != shard:
        raise ValueError("its gradient has another shape or other placements")
    resumed = algorithm.resume(param, state)
    rule = algorithm.rule(shard.shape, group, resumed)
    declared = conformed(resumed, rule.state, param, algorithm.packing, copy=False)
    for key in (state.keys() & algorithm.own_keys) - declared.keys():
        del state[key]
    state.update(declared)

    info = ParamInfo(
        param, state, shard, rule, parameter_key(group["seed"], number), group["stochastic_rounding"], outcome
    )
    backend, reason, member = "reference", None, None
    if param.numel():
        backend, reason = choice.choose(group["backend"], rule, info.weight, info.grad)
        if backend != "reference" and shares_memory:
            backend, reason = "reference", "two parameters share their memory"
        if backend == "triton":
            backend, reason = verified_backend(algorithm, info, group)
        member = Member.of(info, backend)
    is_ours = [isinstance(declared.get(key), Tensor) for key in state]
    (columns, addresses, sizes, ids), _ = take_fingerprint([param], [param.grad], [state], is_ours)
    fingerprint = tuple(item for (item,) in columns), addresses, sizes, ids, is_ours
    return Plan(param, state, number, settings.structure, member, backend, reason, fingerprint)

"""Decides how each weight of an optimizer is stepped, and notices when that must be decided again."""

from __future__ import annotations

import logging
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mmopt_plugin import kernels
from mmopt_plugin.kernels.slot import Slot
from mmopt_plugin.optim.checkpoint import describe_parameter
from mmopt_plugin.optim.first_use import verified_backend
from mmopt_plugin.optim.plan import Plan
from mmopt_plugin.optim.storage import conformed
from mmopt_plugin.sharding import Shard, is_dtensor, local
from mmopt_plugin.state.rounding import parameter_key

if TYPE_CHECKING:
    from mmopt_plugin.optim.base import FusedOptimizer

_logger = logging.getLogger("mmopt_plugin")


class Survey:
    """One look at the parameters that have a gradient. It runs in every step, so it is written for speed.

    Kernels write through raw addresses: ``signature`` holds everything that a plan takes for granted.
    """

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self.signature: list[Any] = []
        self.written: list[Tensor] = []
        self.grad_addresses: list[int] = []
        note, states = self.signature.append, optimizer.state
        for group in optimizer.param_groups:
            note(optimizer._structure(group))
            for param in group["params"]:
                grad = param.grad
                if grad is None:
                    note(None)
                    continue
                if grad.layout is not torch.strided:
                    raise RuntimeError(f"{type(optimizer).__name__} does not support sparse gradients.")
                state = states.get(param, ())
                tensors = state and state.values()
                note((id(param), id(state)))
                self.written.append(param)
                if type(grad) is not Tensor and is_dtensor(grad):
                    note(grad.placements)
                    param, grad, tensors = local(param), local(grad), [local(value) for value in tensors]
                    self.written.append(param)
                address = grad.data_ptr()
                self.grad_addresses.append(address)
                note((param.data_ptr(), param.dtype, param.shape, param.is_contiguous()))
                note((address % 16, grad.dtype, grad.shape, grad.is_contiguous()))
                note([(t.data_ptr(), t.nbytes) for t in tensors if type(t) is Tensor])


def build_plan(optimizer: FusedOptimizer) -> tuple[Plan, list[dict[str, Any]]]:
    """The plan, and the state dicts of the weights that it steps. Creates whatever state is missing."""
    slots, backends, stepped, unfused = [], [], {}, Counter[str]()
    addresses = set()
    index = position = -1
    for group_index, group in enumerate(optimizer.param_groups):
        for place, param in enumerate(group["params"]):
            index += 1
            if param.grad is None:
                continue
            position += 1
            if param in stepped:
                continue
            try:
                slot = _slot(optimizer, param, group, group_index, index)
            except ValueError as error:
                name = describe_parameter(group, place, index)
                raise ValueError(f"{type(optimizer).__name__} cannot step {name}: {error}.") from error
            stepped[param], slot.position = slot.state, position
            if param.numel() == 0:
                continue
            backend, reason = kernels.choose(group["backend"], slot.rule, slot.weight, slot.grad)
            if backend != "reference" and slot.weight.numel() and slot.weight.data_ptr() in addresses:
                backend, reason = "reference", "two parameters share their memory"
            addresses.add(slot.weight.data_ptr())
            if backend == "triton":
                backend, reason = verified_backend(optimizer, slot, group)
            if reason:
                unfused[reason] += 1
            slots.append(slot)
            backends.append(backend)

    for reason in sorted(unfused.keys() - optimizer._already_said):
        optimizer._already_said.add(reason)
        _logger.warning(
            f"{type(optimizer).__name__} steps {unfused[reason]} of {len(slots)} tensors on the slower "
            f"reference path, because {reason}."
        )
    return Plan(slots, backends), list(stepped.values())


def _slot(optimizer: FusedOptimizer, param: Any, group: dict[str, Any], group_index: int, index: int) -> Slot:
    if param.is_complex() or param.grad.is_complex():
        raise RuntimeError(f"{type(optimizer).__name__} does not support complex parameters or gradients.")
    shard = Shard.of(param)
    if Shard.of(param.grad) != shard:
        raise ValueError("its gradient has another shape or other placements")
    state = optimizer._resumed(param, optimizer.state.get(param, {}))
    rule = optimizer._rule(shard.shape, group, state)
    declared = conformed(state, rule.state, param, shard, copy=False)
    state = optimizer.state[param]
    state.clear()
    state.update(declared)
    key = parameter_key(group["seed"], index)
    return Slot(param, state, shard, rule, group_index, key, group["stochastic_rounding"])

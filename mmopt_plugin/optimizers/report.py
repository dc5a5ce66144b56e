"""What an optimizer will hold and where it will run, known before its first step."""

from __future__ import annotations

import contextlib
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from mmopt_plugin.backends import choice
from mmopt_plugin.engine.algorithm import nbytes, trained_rules
from mmopt_plugin.engine.whole_matrices import Matrices, operations_per_rank, peak_elements
from mmopt_plugin.optimizers.base import engine_of
from mmopt_plugin.state.sharding import local


def _trained(optimizer: Optimizer) -> list[tuple[Tensor, dict[str, Any]]]:
    return [(p, group) for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def _stored_bytes(optimizer: Optimizer) -> int:
    leaves = tree_leaves(list(optimizer.state.values()))
    return sum(leaf.numel() * leaf.element_size() for leaf in leaves if isinstance(leaf, Tensor))


def state_bytes(optimizer: Optimizer) -> int | None:
    """Count the state's bytes over all ranks, once every weight has stepped. Meta tensors will do.

    None for someone else's optimizer that has not stepped, and that cannot step on made-up weights.
    """
    if engine := engine_of(optimizer):
        rules = trained_rules(engine.algorithm, optimizer.param_groups, optimizer.state)
        return sum(nbytes(rule, param) for param, _, rule in rules)
    if optimizer.state:
        return _stored_bytes(optimizer)
    # Other optimizers only show their state by stepping: let a twin step, one weight of each kind. Most
    # can do without storage; the rest, such as mmpretrain's LARS, read a norm on the host.
    alike = defaultdict(list)
    for param, group in _trained(optimizer):
        settings = repr([item for item in group.items() if item[0] in optimizer.defaults and item[0] != "lr"])
        alike[param.shape, param.dtype, settings].append((param, group))
    for device in ("meta", "cpu"):
        with contextlib.suppress(RuntimeError, NotImplementedError, TypeError):  # TypeError: needs a closure
            return sum(len(each) * _twin_bytes(optimizer, *each[0], device) for each in alike.values())
    return None


def _twin_bytes(optimizer: Optimizer, param: Tensor, group: dict[str, Any], device: str) -> int:
    """Step a copy of the optimizer on one made-up weight like ``param``, and count its state's bytes."""
    twin_param = torch.ones(param.shape, dtype=param.dtype, device=device, requires_grad=True)
    twin_param.grad = torch.ones_like(twin_param)
    unfused: dict[str, Any] = {key: False for key in ("fused", "foreach") if key in group}
    twin = type(optimizer).__new__(type(optimizer))
    twin.__dict__.update({key: value for key, value in vars(optimizer).items() if key != "step"})
    twin.param_groups, twin.state = [{**group, **unfused, "params": [twin_param]}], defaultdict(dict)
    twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    if hasattr(twin, "train"):  # a schedule-free optimizer refuses to step otherwise
        twin.train()
    twin.step()
    return _stored_bytes(twin)


def _matrices(optimizer: Optimizer) -> list[tuple[Tensor, Matrices]]:
    engine = engine_of(optimizer)
    rules = trained_rules(engine.algorithm, optimizer.param_groups, optimizer.state) if engine else ()
    return [(p, Matrices.of(tuple(p.shape), rule)) for p, _, rule in rules if rule.matrix_function]


def newton_schulz_operations(optimizer: Optimizer, device: torch.device, ranks: int = 1) -> int:
    """Count the multiplications and additions of a step's Newton-Schulz, on each of so many processes."""
    weights = [matrices for _, matrices in _matrices(optimizer)]
    return operations_per_rank(weights, ranks, device) if weights else 0


def newton_schulz_bytes(
    optimizer: Optimizer, device: torch.device, ranks: int = 1, *, is_sharded: bool = False
) -> int:
    """Count the bytes of Newton-Schulz's temporaries on each process, with weights on that device, or 0."""
    if not (found := _matrices(optimizer)):
        return 0
    params, weights = zip(*found, strict=True)
    size = weights[0].function.work_dtype(params[0].dtype, device).itemsize
    return size * peak_elements(weights, ranks, device, is_sharded=is_sharded)


@torch.no_grad()
def backends(optimizer: Optimizer) -> dict[str, int]:
    """Count the weights that each back end steps. Other people's optimizers count as ``"torch"``.

    For a weight that has not stepped this is a forecast, which the kernels' first-use check may overturn.
    """
    if (engine := engine_of(optimizer)) is None:
        return {"torch": sum(param.numel() for param, _ in _trained(optimizer))}
    counts = Counter[str]()
    for param, group, rule in trained_rules(engine.algorithm, optimizer.param_groups, optimizer.state):
        info = engine.info_of(param)
        backend = info.backend if info else choice.choose(group["backend"], rule, local(param), None)[0]
        counts[backend] += param.numel()
    return dict(counts)

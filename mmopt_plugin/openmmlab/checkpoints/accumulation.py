"""Carries the gradients of an unfinished accumulation through a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.dist import all_gather_object, all_reduce, is_main_process
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mmopt_plugin.building.model_walk import unwrap
from mmopt_plugin.openmmlab.optim_wrapper import weights_of, wrappers_of

ACCUMULATED = "mmopt_accumulated"  # its key in the state of each wrapper


@torch.no_grad()
def gather_accumulated(runner: Any) -> dict[str, Any]:
    """Return the gradients of each wrapper that is between two updates. Every process calls this together."""
    model = getattr(runner.model, "_orig_mod", runner.model)
    if runner.world_size > 1 and not isinstance(model, DistributedDataParallel):  # its weights may be shards
        return {}
    accumulated = {}
    for name, wrapper in wrappers_of(runner).items():
        if wrapper.should_update():
            continue
        weights, gradients = _named_weights(runner, wrapper), {}
        used = all_gather_object([key for key, weight in weights.items() if weight.grad is not None])
        for key in sorted(set().union(*used)):
            own = weights[key].grad
            gradient = torch.zeros_like(weights[key]) if own is None else own.clone()
            if runner.world_size > 1:  # as DDP would have at the update
                all_reduce(gradient := gradient.to_dense().contiguous(), op="mean")
            if is_main_process():
                gradients[key] = gradient.cpu()
        accumulated[name] = dict(progress=_progress(wrapper), gradients=gradients)
    return accumulated


def restore_accumulated(runner: Any, accumulated: Mapping[str, Any]) -> None:
    """Give the weights the gradients that :func:`gather_accumulated` has saved."""
    for name, wrapper in wrappers_of(runner).items():
        # Under another accumulative_counts, they belong to no update.
        if name in accumulated and accumulated[name]["progress"] == _progress(wrapper):
            gradients = accumulated[name]["gradients"]
            for key, weight in _named_weights(runner, wrapper).items():
                if key in gradients:  # also of a frozen weight, which a hook may be about to unfreeze
                    gradient = gradients[key].to(weight)
                    weight.grad = gradient if gradient.is_sparse else torch.empty_like(weight).copy_(gradient)


def _progress(wrapper: Any) -> tuple[int, int]:
    return wrapper.inner_count % wrapper._accumulative_counts, wrapper._accumulative_counts


def _named_weights(runner: Any, wrapper: Any) -> dict[str, Tensor]:
    own = set(weights_of(wrapper.optimizer))
    return {name: weight for name, weight in unwrap(runner.model).named_parameters() if weight in own}

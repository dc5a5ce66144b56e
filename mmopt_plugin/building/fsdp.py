"""FSDP2 for a script that was written for DDP: it builds and loads whole, and saves whole."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.state.sharding import gathered, is_dtensor

_Model = TypeVar("_Model", bound=nn.Module)


def shard_model(model: _Model, optimizer: Optimizer | None = None) -> _Model:
    """Shard a model block by block with FSDP2, and move an optimizer and its loaded state to the shards.

    Call it on every process, where the script would wrap the model in DDP. The weights keep their dtype, and
    go to this process's GPU under NCCL. It needs torch 2.6 or later.

    Args:
        model: each member of its outermost ``nn.ModuleList`` modules is a block.
        optimizer: one of this package's, built for the whole model.

    Returns:
        The same model.
    """
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    if optimizer is not None and not isinstance(optimizer, FusedOptimizer):
        raise TypeError(
            f"shard_model moves only mmopt_plugin's optimizers, and before accelerator.prepare. It got "
            f"{type(optimizer).__name__}."
        )
    names = {weight: name for name, weight in model.named_parameters()}
    mesh = dist.init_device_mesh("cuda" if "nccl" in dist.get_backend() else "cpu", (dist.get_world_size(),))
    blocks: list[Any] = list(_blocks(model))
    for module in [*blocks, model]:
        replaced = [weight for weight in module.parameters() if not is_dtensor(weight)]
        fully_shard(module, mesh=mesh)
        for weight in replaced:  # they are whole and on the card now, where any reference would keep them
            weight.data = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
    # Under reentrant checkpoints, as in PixArt, FSDP2 would prefetch finished blocks, and keep them whole.
    for earlier, later in itertools.pairwise(blocks):
        later.set_modules_to_backward_prefetch([earlier])
    if type(model).__call__ is not nn.Module.__call__:  # Sana's calls forward itself, and so skips all hooks
        register_fsdp_forward_method(model, "forward")
    for buffer in model.buffers():  # as DDP does, since each process may have drawn its own
        dist.broadcast(buffer, src=0)
    if optimizer is not None:
        optimizer._note_places()
        for group in optimizer.param_groups:
            group["params"] = [model.get_parameter(names[w]) if w in names else w for w in group["params"]]
        optimizer._follow_sharding()
    return model


def gather_state_dict(state_dict: Any, *, copy: bool = False) -> Any:
    """Make a nested state dict's sharded tensors whole, one at a time, on the first process's CPU.

    Call it on every process. The others get None in place of each tensor.

    Args:
        state_dict: a model's, an optimizer's, or any dicts and lists that hold those.
        copy: also copy the tensors that are whole and on the CPU already.
    """
    return gathered(state_dict, copy=copy, keeps=not dist.is_initialized() or dist.get_rank() == 0)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield child
        else:
            yield from _blocks(child)

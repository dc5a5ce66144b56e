"""Spreads a transformer over the processes, with DDP or FSDP2, and its tensors into and out of shards."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from mmengine.utils import apply_to
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmopt_plugin import log, shard_model
from mmopt_plugin.core import Shard, is_dtensor
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.models.transformers import Transformer
from mmopt_plugin.trainer.process.processes import local_device


def place(transformer: Transformer, *, use_fsdp: bool) -> None:
    """Move the weights to this process's device: all of them, or with FSDP2 its share."""
    if torch.backends.mps.is_available():
        log.logger.warning("The trainer does not use Apple's GPU (MPS). It trains on the CPU.")
    if use_fsdp:
        shard(transformer)
    else:
        transformer.to(local_device())


def shard(model: nn.Module) -> None:
    """Give each process its rows of the weights, with FSDP2."""
    if not dist.is_initialized():
        raise ConfigError("use_fsdp needs torchrun: torchrun --nproc-per-node N --no-python mmopt-train ...")
    if torch.__version__ < "2.6":
        raise ConfigError(f"use_fsdp needs torch 2.6 or later, and this is {torch.__version__}.")
    shard_model(model)


def replicate(model: nn.Module) -> DistributedDataParallel:
    """Wrap the model in DDP, so that it sums the ranks' gradients in the same order at every step."""
    device = local_device()
    return DistributedDataParallel(
        model,
        device_ids=[device] if device.type == "cuda" else None,
        gradient_as_bucket_view=True,
        # Otherwise DDP reorders its buckets after a process's first step. The step after a resume would
        # then sum three or more ranks in another order than the uninterrupted run did.
        find_unused_parameters=True,
    )


def sharded_like(weight: Any, state: Any) -> Any:
    """Shard a weight's whole state, as one of torch's optimizers would have made it under FSDP2."""
    if not is_dtensor(weight):
        return state
    part = Shard.of(weight)

    def placed(tensor: Tensor) -> Tensor:
        if tensor.shape == weight.shape:
            return part.wrap(part.take(tensor).to(weight.device, copy=True), part.shape)
        return type(weight).from_local(tensor.to(weight.device, copy=True), part.mesh)  # a replica

    return apply_to(state, lambda value: torch.is_tensor(value) and value.dim() > 0, placed)

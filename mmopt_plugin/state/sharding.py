"""DTensors in, local tensors out; and the reduction that joins the shards' sums."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mmopt_plugin.state.spec import Shape


def dtensor_api() -> Any:
    """Return the DTensor module if the program has loaded it, else None: then no tensor can be a DTensor."""
    for name in ("torch.distributed.tensor", "torch.distributed._tensor"):  # the second in torch 2.4
        if hasattr(sys.modules.get(name), "DTensor"):
            return sys.modules[name]
    return None


def is_dtensor(tensor: object) -> bool:
    return (api := dtensor_api()) is not None and isinstance(tensor, api.DTensor)


def local(tensor: Any) -> Tensor:
    """Return this rank's part of a tensor. Call it under ``no_grad``."""
    return tensor.to_local() if type(tensor) is not Tensor and is_dtensor(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Gather a tensor from all ranks, which must all call this."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def gathered(tensors: Any, *, copy: bool = False, keeps: bool = True) -> Any:
    """Make nested tensors whole on the CPU, one at a time. Every process calls this, if only to help."""

    def on_the_cpu(tensor: Tensor) -> Tensor | None:
        tensor = whole(tensor.detach())
        return tensor.to("cpu", copy=copy) if keeps else None

    return tree_map_only(Tensor, on_the_cpu, tensors)


@dataclass(frozen=True)
class Shard:
    """Which rows of a weight this process holds. Without a mesh, all of them."""

    shape: Shape
    local_shape: Shape
    first_row: int = 0
    mesh: Any = None
    placements: tuple[Any, ...] = ()

    @classmethod
    def of(cls, weight: Any) -> Shard:
        shape = tuple(weight.shape)
        if not is_dtensor(weight):
            return cls(shape, shape)
        mesh, placements = weight.device_mesh, tuple(weight.placements)
        split = [dim for dim, placement in enumerate(placements) if not placement.is_replicate()]
        if not split:
            return cls(shape, shape, 0, mesh, placements)
        placement = placements[split[0]]
        if len(split) > 1 or type(placement) is not dtensor_api().Shard or placement.dim != 0:
            raise ValueError(
                f"the placements {placements} are not supported: use Shard(0) on at most one mesh dimension "
                "and Replicate() on the others, as fully_shard does by default"
            )
        rank_rows = -(-shape[0] // mesh.size(split[0]))
        first_row = min(rank_rows * mesh.get_local_rank(split[0]), shape[0])
        local_shape = (min(rank_rows, shape[0] - first_row), *shape[1:])
        if tuple(local(weight).shape) != local_shape:
            raise ValueError(
                f"its shard has shape {tuple(local(weight).shape)}, not Shard(0)'s {local_shape}"
            )
        return cls(shape, local_shape, first_row, mesh, placements)

    @property
    def first_element(self) -> int:
        return self.first_row * math.prod(self.shape[1:])

    @property
    def group(self) -> Any:
        """The process group over which the rows are spread, or None if this process has them all."""
        dims = [dim for dim, placement in enumerate(self.placements) if not placement.is_replicate()]
        return self.mesh.get_group(dims[0]) if dims and self.mesh.size(dims[0]) > 1 else None

    def local_part(self, shape: Shape) -> Shape:
        """Return the local shape of a tensor whose dimension 0 is the weight's."""
        return (*self.local_shape[:1], *shape[1:])

    def take(self, tensor: Any) -> Tensor:
        """Return this rank's rows of a whole tensor, or of a DTensor that is sharded like the weight."""
        if is_dtensor(tensor):
            theirs = Shard.of(tensor)
            tensor = local(tensor)
            if theirs.local_shape != theirs.shape:
                if (theirs.first_row, len(tensor)) != (self.first_row, self.local_shape[0]):
                    raise ValueError(
                        "its state is sharded differently from the weight; to change the number of "
                        "processes, save and load with torch.distributed.checkpoint"
                    )
                return tensor
        if self.local_shape == self.shape:
            return tensor
        return tensor.narrow(0, self.first_row, self.local_shape[0])

    def wrap(self, rows: Tensor, shape: Shape) -> Tensor:
        """Make a DTensor of this rank's rows, since distributed checkpoints need to know the sharding."""
        if self.mesh is None:
            return rows
        stride = torch.empty(shape, device="meta").stride()
        wrapped = dtensor_api().DTensor.from_local(
            rows.contiguous(), self.mesh, self.placements, shape=torch.Size(shape), stride=stride
        )
        # from_local moves to the mesh's device, which is wrong for weights offloaded to the CPU.
        return wrapped if local(wrapped).device == rows.device else wrapped.to(rows.device)


def all_reduce(sums: list[Tensor], shard: Shard, *, reach_replicas: bool) -> None:
    """Add up all of ``sums`` in place, as one message, over the ranks that hold the other shards.

    With ``reach_replicas``, a NaN or inf on any replica reaches all of them, so that all skip alike.
    """
    mesh = shard.mesh
    payload = torch.cat(sums).to(mesh.device_type)
    for dim, placement in enumerate(shard.placements):
        if mesh.size(dim) == 1 or (placement.is_replicate() and not reach_replicas):
            continue
        if placement.is_replicate() and mesh.get_local_rank(dim) > 0:
            payload.mul_(0)  # finite sums count once; the others become NaN
        torch.distributed.all_reduce(payload, group=mesh.get_group(dim))
    torch._foreach_copy_(sums, payload.to(sums[0].device).split(list(map(len, sums))))

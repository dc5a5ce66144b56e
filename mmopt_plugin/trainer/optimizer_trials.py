"""Finds out how someone else's optimizer behaves, by letting it step one small, made-up weight."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmopt_plugin.core import OptimizerSpec, Shard, local
from mmopt_plugin.openmmlab.schedule_free import set_mode
from mmopt_plugin.trainer.loop.parallel import shard_modules
from mmopt_plugin.trainer.process.processes import forked_randomness, local_device

_STEPS = 24


@dataclasses.dataclass
class Trials:
    """Tries an optimizer out on small weights.

    Each trial builds a new optimizer, with the settings of ``group``, and raises whatever that raises.
    """

    spec: OptimizerSpec
    group: dict[str, Any]

    def keeps_small_updates(self) -> bool:
        """Return whether bf16 weights move under updates that rounding to the nearest would lose entirely.

        Stochastic rounding, a Kahan sum and an fp32 copy all pass. The weights are of every size, so that
        whatever the size of the updates, some are just too small.
        """
        start = torch.logspace(-48, 8, 64 * 64, base=2).view(64, 64).bfloat16()
        gradients, lr = torch.ones(_STEPS, 64, 64), min(float(self.group["lr"]), 1e-4)
        exact = self._path(_layer(start.float()).weight, gradients, lr=lr)
        rounded = self._path(_layer(start).weight, gradients, lr=lr)
        # Rounding to the nearest value needs at least twice this to change a weight.
        too_small = exact.diff(dim=0).abs().amax(0) < start.float() * torch.finfo(torch.bfloat16).eps / 8
        return bool((rounded[-1] != rounded[0])[too_small].any())

    def steps_shards_as_a_whole(self) -> bool:
        """Return whether a weight moves under FSDP2 as it does in one piece. Every process calls this."""
        rows, generator = 8 * dist.get_world_size(), torch.Generator().manual_seed(0)
        # The rows differ in size, and in how their gradients grow, so no shard's statistics are the whole's.
        sizes = torch.logspace(-2, 0, rows).unsqueeze(1)
        start = torch.randn(rows, 16, generator=generator) * sizes
        growth = sizes.flip(0) ** torch.linspace(1, -1, _STEPS).view(-1, 1, 1)
        gradients = (torch.randn(_STEPS, rows, 16, generator=generator) + 1) * growth
        lr = max(float(self.group["lr"]), 1e-2)  # well above fp32's rounding
        shard_modules(sharded := _layer(start))
        expected = self._path(_layer(start).weight, gradients, lr=lr).transpose(0, 1)
        expected = Shard.of(sharded.weight).take(expected).transpose(0, 1)
        error = (self._path(sharded.weight, gradients, lr=lr) - expected).norm()
        # Muon's Newton-Schulz runs in bf16, where the order of a sum shows.
        agrees = (error <= 0.02 * (expected - expected[0]).norm()).to(local_device(), torch.int32)
        dist.all_reduce(agrees, dist.ReduceOp.MIN)
        return bool(agrees)

    def averages_weights(self) -> bool:
        """Return whether ``eval()`` puts other weights into the model, as it does if it averages them."""
        start, gradients = torch.zeros(8, 8), torch.ones(_STEPS, 8, 8)
        optimizer = self._build(weight := _layer(start).weight)
        trained = _step_through(optimizer, weight, gradients)[-1]
        optimizer.eval()
        return not torch.equal(weight.cpu(), trained)

    def _path(self, weight: Tensor, gradients: Tensor, lr: float) -> Tensor:
        return _step_through(self._build(weight, lr=lr), weight, gradients)

    def _build(self, weight: Tensor, **changes: Any) -> Any:
        settings = {key: value for key, value in self.group.items() if key not in ("params", "param_names")}
        return self.spec.build([{**copy.deepcopy(settings), **changes, "params": [weight]}])


def _layer(values: Tensor) -> Any:
    layer = nn.Module()
    layer.weight = nn.Parameter(values.to(local_device(), copy=True))
    return layer


def _step_through(optimizer: Any, weight: Tensor, gradients: Tensor) -> Tensor:
    """Step by each gradient, and return this process's rows of the weight before and after each, in fp32."""
    with torch.no_grad(), forked_randomness():
        torch.manual_seed(0)
        shard, path = Shard.of(weight), [local(weight).to("cpu", torch.float32, copy=True)]
        set_mode(optimizer, "train")
        for gradient in gradients:
            weight.grad = shard.wrap(shard.take(gradient).to(local(weight), copy=True), shard.shape)
            optimizer.step()
            path.append(local(weight).to("cpu", torch.float32, copy=True))
    return torch.stack(path)

"""The optimizer and the lr schedule that a config gives, with trials of other people's optimizers."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmopt_plugin import auto_scale_lr, shard_model
from mmopt_plugin.core import (
    FusedOptimizer,
    OptimizerSpec,
    Shard,
    build_with_table,
    finds_own_lr,
    local,
    lr_factor,
)
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.schedule_free import is_schedule_free, set_mode
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.batches import effective_batch_size
from mmopt_plugin.trainer.models.precision import refuse_if_made_for_fp16
from mmopt_plugin.trainer.models.transformers import Transformer
from mmopt_plugin.trainer.process.processes import forked_randomness, local_device

_STEPS = 24


class Optimization:
    """Builds a config's optimizer and lr schedule, and refuses those that cannot do what it asks."""

    def __init__(self, config: TrainConfig, world_size: int) -> None:
        if config.step_in_backward and world_size > 1 and not config.use_fsdp:
            raise ConfigError(
                "step_in_backward saves nothing under DDP, whose buckets keep every gradient. On several "
                "processes, add use_fsdp=True."
            )
        refuse_if_made_for_fp16(config)
        self.config = config
        self._is_tried = False
        self.world_size = world_size
        self.batch_size = effective_batch_size(config, world_size)
        # Only this copy is scaled, so the config that the run saves can be run again.
        self._optimizer_cfg = copy.deepcopy(config.optimizer)
        self.lr_scale = 1.0
        if config.auto_lr is not None:
            self.lr_scale = auto_scale_lr(self.batch_size, self._optimizer_cfg, **config.auto_lr)
        self.schedule(config.max_steps or 1)  # only to check it: counting an epoch would read the data

    def schedule(
        self, total_steps: int, resumed_at: tuple[int, float, Any] | None = None
    ) -> Callable[[int], float]:
        arguments = self.config.lr_schedule_args or {}
        return lr_factor(
            self.config.lr_schedule, arguments, total_steps, self.lr_scale, resumed_at=resumed_at
        )

    def build_optimizer(self, transformer: Transformer) -> tuple[torch.optim.Optimizer, str]:
        """Return the optimizer, and the table of its groups."""
        optimizer, table = build_with_table(transformer, self._optimizer_cfg, lists_frozen=False)
        if isinstance(optimizer, (torch.optim.LBFGS, torch.optim.SparseAdam)):
            name = type(optimizer).__name__
            raise ConfigError(
                f"optimizer.type: {name} needs a closure or sparse gradients, and gets neither."
            )
        if optimizer.defaults.get("lr") is None:
            raise ConfigError("optimizer.lr is missing, and the schedule needs one.")
        if not isinstance(optimizer, FusedOptimizer) and not self._is_tried:
            self._try_out(optimizer)
            self._is_tried = True
        if self.config.step_in_backward and not isinstance(optimizer, FusedOptimizer):
            raise ConfigError(
                f"step_in_backward needs one of mmopt_plugin's optimizers, not {type(optimizer).__name__}. "
                "Turn it off, or set optimizer.type to another, such as 'CautiousCAME'."
            )
        return optimizer, table

    def _try_out(self, optimizer: torch.optim.Optimizer) -> None:
        """Refuse someone else's optimizer where it would run without an error, to a wrong result."""
        config, name = self.config, type(optimizer).__name__
        settings = {k: v for k, v in self._optimizer_cfg.items() if k not in ("constructor", "paramwise_cfg")}
        spec = OptimizerSpec.from_config(settings, None)
        group = max(optimizer.param_groups, key=lambda group: sum(p.numel() for p in group["params"]))
        trials = Trials(spec, group)
        if any(weight.requires_grad and weight.dtype == torch.bfloat16 for weight in group["params"]):
            _require(
                trials.keeps_small_updates,
                f"{name} cannot train bf16 weights: it loses every update below about 0.2% of a weight, "
                "so most weights would never change. Set weight_dtype='fp32'"
                f"{' and step_in_backward=False' * config.step_in_backward}, or set optimizer.type to one of "
                "mmopt_plugin's, such as 'AdamW8bit', which round stochastically.",
            )
        if config.use_fsdp and self.world_size > 1:
            refusal = (
                f"{name} does not step a sharded weight as it steps the whole one, so it cannot go with "
                "use_fsdp. Turn that off, or set optimizer.type to 'AdamW' or to one of mmopt_plugin's."
            )
            # Even one that adds up its estimate over the processes would not get its state back on resume.
            if finds_own_lr(type(optimizer)):
                raise ConfigError(f"{refusal} Of those, 'DoWG' finds its own lr too.")
            if dist.is_initialized():  # a dry run has no other processes
                _require(trials.steps_shards_as_a_whole, refusal)
        if config.ema_rate and is_schedule_free(optimizer):
            _require(
                lambda: not trials.averages_weights(),
                f"{name} averages the weights itself, and ema_rate would put an average of its unaveraged "
                "weights in their place. Set ema_rate=None.",
            )


def _require(trial: Callable[[], bool], refusal: str) -> None:
    try:
        has_passed = trial()
    except ConfigError:
        raise
    except Exception as error:  # someone else's code, which may raise anything
        raise ConfigError(f"A trial step failed with {error!r}. So it seems that {refusal}") from error
    if not has_passed:
        raise ConfigError(refusal)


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
        shard_model(sharded := _layer(start))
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

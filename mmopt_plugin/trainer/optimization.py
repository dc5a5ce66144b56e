"""The optimizer and the lr schedule that a config gives on so many processes."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
import torch.distributed as dist

from mmopt_plugin.core import (
    FusedOptimizer,
    OptimizerSpec,
    auto_scale_lr,
    build_with_table,
    finds_own_lr,
    host_of,
    lr_factor,
)
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.schedule_free import is_schedule_free
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.batches import effective_batch_size
from mmopt_plugin.trainer.models.precision import refuse_if_made_for_fp16
from mmopt_plugin.trainer.models.transformers import Transformer
from mmopt_plugin.trainer.optimizer_trials import Trials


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

    def schedule(self, total_steps: int) -> Callable[[int], float]:
        arguments = self.config.lr_schedule_args or {}
        return lr_factor(self.config.lr_schedule, arguments, total_steps, self.lr_scale)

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
        spec = OptimizerSpec.from_config(settings, host_of(self._optimizer_cfg))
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

"""The optimizer and the lr schedule that a config gives on so many processes."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch

from mmopt_plugin.building.builder import build_with_table
from mmopt_plugin.building.scaling import auto_scale_lr
from mmopt_plugin.building.schedules import lr_factor
from mmopt_plugin.config.errors import ConfigError
from mmopt_plugin.log import warn
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.trainer.config import TrainConfig
from mmopt_plugin.trainer.data.batches import effective_batch_size
from mmopt_plugin.trainer.models.transformers import Transformer


class Optimization:
    def __init__(self, config: TrainConfig, world_size: int) -> None:
        if config.step_in_backward and world_size > 1 and not config.use_fsdp:
            raise ConfigError(
                "step_in_backward saves nothing under DDP, whose buckets keep every gradient. On several "
                "processes, add use_fsdp=True."
            )
        self.config = config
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
        """With the table of its groups."""
        optimizer, table = build_with_table(transformer, self._optimizer_cfg, lists_frozen=False)
        if isinstance(optimizer, (torch.optim.LBFGS, torch.optim.SparseAdam)):
            name = type(optimizer).__name__
            raise ConfigError(
                f"optimizer.type: {name} needs a closure or sparse gradients, and gets neither."
            )
        if optimizer.defaults.get("lr") is None:
            raise ConfigError("optimizer.lr is missing, and the schedule needs one.")
        if "d0" in optimizer.defaults and self.lr_scale != 1:  # as Prodigy and D-Adaptation have
            warn(f"{type(optimizer).__name__} finds its own lr, and auto_lr scales that. Set auto_lr=None.")
        if self.config.step_in_backward and not isinstance(optimizer, FusedOptimizer):
            raise ConfigError(
                f"step_in_backward needs one of mmopt_plugin's optimizers, not {type(optimizer).__name__}. "
                "Turn it off, or set optimizer.type to another, such as 'CautiousCAME'."
            )
        return optimizer, table

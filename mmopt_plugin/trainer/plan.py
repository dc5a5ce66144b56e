"""The plan of a run in words, which ``--dry-run`` prints and the log begins with."""

from __future__ import annotations

import torch

from mmopt_plugin.openmmlab.dry_run import describe_state, planned_processes, print_dry_run
from mmopt_plugin.optimizers.report import state_bytes
from mmopt_plugin.safety.processes import local_device
from mmopt_plugin.trainer.config import TrainConfig
from mmopt_plugin.trainer.loop.custom_hooks import build_custom_hooks
from mmopt_plugin.trainer.memory import Footprint, describe_memory
from mmopt_plugin.trainer.models.trainable import prepare
from mmopt_plugin.trainer.models.transformers import Transformer
from mmopt_plugin.trainer.optimization import Optimization
from mmopt_plugin.trainer.tasks.choice import build_task
from mmopt_plugin.trainer.tasks.task import Task


def dry_run(config: TrainConfig, device_memory: int | None = None) -> None:
    task, optimization = build_task(config), Optimization(config, planned_processes())
    build_custom_hooks(config)

    def describe(transformer: Transformer) -> list[str]:
        optimizer, table = optimization.build_optimizer(transformer)
        ends = [f"{key}={value}" for key in ("max_steps", "num_epochs") if (value := getattr(config, key))]
        end = f"The run ends at {' or '.join(ends)}{', whichever comes first' * (len(ends) > 1)}."
        return [table, end, *describe_plan(optimization, task, transformer, optimizer, device_memory)]

    print_dry_run(lambda: prepare(task.blank_transformer(), config), describe)


def describe_plan(
    optimization: Optimization,
    task: Task,
    transformer: Transformer,
    optimizer: torch.optim.Optimizer,
    capacity: int | None = None,
) -> list[str]:
    """For a card of ``capacity`` bytes, or else this process's own."""
    config, world_size, lr = optimization.config, optimization.world_size, optimizer.defaults["lr"]
    scaling = "no auto_lr"
    if config.auto_lr is not None:
        rule = ", ".join(f"{key}={value}" for key, value in config.auto_lr.items())
        scaling = f"{lr / optimization.lr_scale:.6g} x {optimization.lr_scale:.6g} from auto_lr({rule})"
    if capacity is None and local_device().type == "cuda":
        capacity = torch.cuda.get_device_properties(local_device()).total_memory
    footprint = Footprint.of(transformer, task.sizes(transformer), state_bytes(optimizer), config, world_size)
    return [
        f"Effective batch size: {optimization.batch_size} = {config.train_batch_size} per process x "
        f"{world_size} process(es) x {config.gradient_accumulation_steps} accumulation step(s)",
        f"Learning rate: {lr:.6g} ({scaling}), before the {config.lr_schedule} schedule",
        describe_state(optimizer),
        "\n".join(describe_memory(footprint, capacity)),
    ]

"""The plan of a run in words, which ``--dry-run`` prints and the log begins with."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator

import torch

from mmopt_plugin.core import finds_own_lr, report
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.loop.custom_hooks import build_custom_hooks
from mmopt_plugin.trainer.loop.visualizer import visualizer_settings
from mmopt_plugin.trainer.memory import Footprint, describe_memory
from mmopt_plugin.trainer.models.trainable import prepare
from mmopt_plugin.trainer.models.transformers import Transformer
from mmopt_plugin.trainer.optimization import Optimization
from mmopt_plugin.trainer.process.processes import local_device
from mmopt_plugin.trainer.runner.dry_run import describe_state, print_dry_run
from mmopt_plugin.trainer.tasks.choice import build_task
from mmopt_plugin.trainer.tasks.task import Task

_ITERATION_SHARE = 0.25  # of the model's work, above which Muon's own is worth a word


def dry_run(config: TrainConfig, device_memory: int | None = None, processes: int = 1) -> None:
    """Check the config and print the run's plan, without reading data or weights."""
    task, optimization = build_task(config), Optimization(config, processes)
    build_custom_hooks(config)
    visualizer_settings(config)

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
    """Describe the batch, the lr and the memory, for a card of ``capacity`` bytes or else this process's."""
    config, world_size, lr = optimization.config, optimization.world_size, optimizer.defaults["lr"]
    scaling = "no auto_lr"
    if config.auto_lr is not None and finds_own_lr(type(optimizer)):
        scaling = "a factor of the optimizer's own, which auto_lr leaves alone"
    elif config.auto_lr is not None:
        rule = ", ".join(f"{key}={value}" for key, value in config.auto_lr.items())
        scaling = f"{lr / optimization.lr_scale:.6g} x {optimization.lr_scale:.6g} from auto_lr({rule})"
    if capacity is None and local_device().type == "cuda":
        capacity = torch.cuda.get_device_properties(local_device()).total_memory
    ranks = _ranks_that_share(config, world_size)
    sizes, temporaries = (
        task.sizes(transformer),
        report.newton_schulz_bytes(optimizer, local_device(), ranks, is_sharded=config.use_fsdp),
    )
    footprint = Footprint(transformer, sizes, report.state_bytes(optimizer), config, world_size, temporaries)
    return [
        f"Effective batch size: {optimization.batch_size} = {config.train_batch_size} per process x "
        f"{world_size} process(es) x {config.gradient_accumulation_steps} accumulation step(s)",
        f"Learning rate: {lr:.6g} ({scaling}), before the {config.lr_schedule} schedule",
        describe_state(optimizer),
        *_on_small_batches(footprint, report.newton_schulz_operations(optimizer, local_device(), ranks)),
        "\n".join(describe_memory(footprint, capacity)),
    ]


def _ranks_that_share(config: TrainConfig, world_size: int) -> int:
    """Count the processes among which Muon shares its iteration. A dry run assumes 8 to a machine."""
    if config.use_fsdp or config.optimizer.get("share_across_machines"):
        return world_size
    if config.optimizer.get("share_work") is False:
        return 1
    return min(world_size, int(os.environ.get("LOCAL_WORLD_SIZE", 8)))


def _on_small_batches(footprint: Footprint, operations: float) -> Iterator[str]:
    """Remark on a batch so small that Muon's Newton-Schulz iteration is much of the work.

    ``operations`` are those of Muon's iteration on each process, which no batch size changes.
    """
    config = footprint.config
    per_sample = 6 * (footprint.trained + footprint.frozen) * footprint.image_tokens
    samples = config.train_batch_size * config.gradient_accumulation_steps
    if (share := operations / (per_sample * samples)) > _ITERATION_SHARE:
        yield (
            f"At {samples} sample(s) a step on each process, Muon's iteration adds about {share:.0%} to the "
            f"model's own arithmetic. That falls to {_ITERATION_SHARE:.0%} once train_batch_size x "
            f"gradient_accumulation_steps is {math.ceil(samples * share / _ITERATION_SHARE):,}. For small "
            "batches, CautiousCAME is the better choice."
        )

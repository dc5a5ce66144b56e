"""A training run from its config to its results."""

from __future__ import annotations

import contextlib
import gc
from pathlib import Path
from typing import Any

from mmengine.dist import get_dist_info
from mmengine.logging import MMLogger

from mmopt_plugin import log
from mmopt_plugin.building.groups import log_groups
from mmopt_plugin.config.errors import ConfigError
from mmopt_plugin.optimizers.report import backends, state_bytes
from mmopt_plugin.safety.processes import is_first_process
from mmopt_plugin.safety.stopping import StopRequest
from mmopt_plugin.safety.work_dir import locked, telling_the_way_on
from mmopt_plugin.trainer.config import TrainConfig
from mmopt_plugin.trainer.data.batches import Examples, Progress, UpdateBatches
from mmopt_plugin.trainer.loop.average import WeightAverage
from mmopt_plugin.trainer.loop.checkpoints import checkpoint_to_resume, list_checkpoints, read_to_resume
from mmopt_plugin.trainer.loop.custom_hooks import build_custom_hooks
from mmopt_plugin.trainer.loop.diffusion_runner import DiffusionRunner, run_settings
from mmopt_plugin.trainer.loop.hooks import LossHook, StopHook
from mmopt_plugin.trainer.loop.processes import place, process_group
from mmopt_plugin.trainer.loop.state import TrainingState
from mmopt_plugin.trainer.loop.update import DiffusionModel, GuardedOptimWrapper, InBackwardOptimWrapper
from mmopt_plugin.trainer.models.precision import advice_on_divergence
from mmopt_plugin.trainer.models.trainable import trained_weights
from mmopt_plugin.trainer.models.transformers import Transformer, is_sana, keep_linear_attention_in_fp32
from mmopt_plugin.trainer.plan import Plan
from mmopt_plugin.trainer.previews import PreviewHook
from mmopt_plugin.trainer.results import write_results
from mmopt_plugin.trainer.tasks.choice import build_task
from mmopt_plugin.trainer.tasks.task import Task


def train(config: TrainConfig, config_file: Path, *, resume: bool = False) -> None:
    work_dir, is_first = Path(config.work_dir), is_first_process()
    with (
        telling_the_way_on(work_dir, lambda: next(reversed(list_checkpoints(work_dir)), None)),
        locked(work_dir) if is_first else contextlib.nullcontext(),
    ):
        with StopRequest() as stop:
            with process_group():
                task = build_task(config)
                summary = _fit(task, config, config_file, resume, stop)
            stop.end(summary["steps"])
        if is_first:
            gc.collect()  # the Runner's cycles hold the optimizer's state, and sampling needs the room
            write_results(task, work_dir, summary)


def _fit(
    task: Task, config: TrainConfig, config_file: Path, resume: bool, stop: StopRequest
) -> dict[str, Any]:
    """Train up to the last checkpoint, and return the part of the summary that it does not hold."""
    rank, world_size = get_dist_info()
    plan = Plan(config, world_size)
    resume_from = checkpoint_to_resume(Path(config.work_dir), resume=resume)
    checkpoint = read_to_resume(resume_from) if resume_from else None
    meta: dict[str, Any] = checkpoint["meta"] if checkpoint else {"iter": 0, "samples": 0, "settings": {}}
    # The data comes after these, so that no mistake in them waits for hours of encoding. The transformer
    # goes to the device after that, so that it never shares it with the encoders.
    plan.check_schedule()
    custom_hooks, transformer = build_custom_hooks(config), task.initial_transformer()
    model = DiffusionModel(transformer, task.objective(), task.vae_factor)
    with log.muted():
        plan.build_optimizer(transformer)
    start = Progress(meta["iter"], meta["samples"], meta.get("buckets", {}))
    batches = UpdateBatches(task.examples(), config, start, rank, world_size)
    state = build_state(transformer, plan)
    if checkpoint:
        state.restore(checkpoint)
    schedule = plan.schedule(len(batches))
    runner = DiffusionRunner(state, batches, model, schedule, config_file, custom_hooks)
    log.write_early_lines(runner.logger)
    if config.eval_sampling_steps and config.validation_prompts != []:
        runner.register_hook(PreviewHook(state, task, config.eval_sampling_steps))
    runner.register_hook(StopHook(stop))
    if checkpoint:
        for hook in custom_hooks:
            hook.after_load_checkpoint(runner, checkpoint=checkpoint)
        del checkpoint

    optimizer = state.optim_wrapper.optimizer
    for line in plan.describe(optimizer):
        runner.logger.info(line)
    runner.logger.info("\n".join(plan.describe_memory(task, transformer, optimizer)))
    if resume:
        _log_resume(runner.logger, resume_from, meta["settings"], run_settings(batches))
    _log_extent(runner.logger, batches)
    if schedule(len(batches)) < schedule(len(batches) + 1):
        runner.logger.warning("The run ends during the warm-up: see lr_schedule_args.num_warmup_steps.")
    runner.train()
    used = state.backends.weights_by_backend
    return {
        "steps": runner.iter,
        "lr": float(optimizer.defaults["lr"]),
        "lr_scale": plan.lr_scale,
        "effective_batch_size": plan.batch_size,
        "optimizer": type(optimizer).__name__,
        "backend": max(used, key=used.__getitem__, default=None),
        "parameters": sum(p.numel() for p in transformer.parameters() if p.requires_grad),
        "frozen_parameters": sum(p.numel() for p in transformer.parameters() if not p.requires_grad),
        "state_bytes": state_bytes(optimizer),
        "buckets": _bucket_sizes(batches.examples),
    }


def build_state(transformer: Transformer, plan: Plan) -> TrainingState:
    """Move the transformer to its device, and give it its optimizer and its average."""
    config = plan.config
    if config.mixed_precision != "no":
        keep_linear_attention_in_fp32(transformer)
    if config.grad_checkpointing:
        transformer.enable_gradient_checkpointing()
    place(transformer, use_fsdp=config.use_fsdp)
    average = WeightAverage(trained_weights(transformer), config.ema_rate) if config.ema_rate else None
    optimizer, table = plan.build_optimizer(transformer)
    log_groups(optimizer, table)
    try:
        backends(optimizer)
    except RuntimeError as error:
        raise ConfigError(f"optimizer.backend: {error}") from error
    optim_wrapper = (
        InBackwardOptimWrapper(optimizer, config.mixed_precision)
        if config.step_in_backward
        else GuardedOptimWrapper(optimizer, config.mixed_precision, config.gradient_clip)
    )
    history = LossHook(advice_on_divergence(config, is_sana=is_sana(transformer)))
    return TrainingState(config, transformer, optim_wrapper, average, history)


def _bucket_sizes(examples: Examples) -> dict[str, int]:
    return {name: len(set(members)) for name, members in examples.buckets.items()}


def _log_extent(logger: MMLogger, batches: UpdateBatches) -> None:
    config, examples, last = batches.config, batches.examples, len(batches)
    sizes = ", ".join(f"{name}: {count:,}" for name, count in _bucket_sizes(examples).items())
    logger.info(f"Buckets (width x height: pictures): {sizes}")
    by_steps = config.max_steps is not None and config.max_steps <= last
    end = f"max_steps={config.max_steps}" if by_steps else f"num_epochs={config.num_epochs}"
    logger.info(f"Training on {len(examples):,} examples up to step {last:,}, where {end} ends the run.")
    if config.max_steps and not by_steps:
        logger.warning(
            f"The run ends before max_steps={config.max_steps}. To get there, set num_epochs=None."
        )


def _log_resume(logger: MMLogger, path: Path | None, saved: dict[str, str], current: dict[str, str]) -> None:
    logger.info(f"Resuming from {path}." if path else "No checkpoint to resume from: starting at step 0.")
    for key, value in current.items():
        if saved.get(key, value) != value:
            logger.warning(f"{key} was {saved[key]} in the checkpoint, and is {value} from here on.")

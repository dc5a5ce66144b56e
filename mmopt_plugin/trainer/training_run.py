"""A training run from its config to its results."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import get_dist_info
from mmengine.logging import MMLogger
from mmengine.optim import OptimWrapper

from mmopt_plugin.core import log_groups, report
from mmopt_plugin.errors import ConfigError, printable
from mmopt_plugin.openmmlab import host_log
from mmopt_plugin.openmmlab.optim_wrapper import describe_change
from mmopt_plugin.openmmlab.schedule_free import is_schedule_free
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.batches import Examples, Progress, UpdateBatches
from mmopt_plugin.trainer.loop.average import WeightAverage
from mmopt_plugin.trainer.loop.checkpoints import read_checkpoint
from mmopt_plugin.trainer.loop.custom_hooks import build_custom_hooks
from mmopt_plugin.trainer.loop.diffusion_runner import DiffusionRunner, run_settings
from mmopt_plugin.trainer.loop.hooks import HistoryHook
from mmopt_plugin.trainer.loop.parallel import place
from mmopt_plugin.trainer.loop.state import TrainingState
from mmopt_plugin.trainer.loop.visualizer import visualizer_settings
from mmopt_plugin.trainer.models.objectives import DiffusionModel
from mmopt_plugin.trainer.models.precision import advice_on_divergence
from mmopt_plugin.trainer.models.trainable import trained_weights
from mmopt_plugin.trainer.models.transformers import Transformer, is_sana, keep_linear_attention_in_fp32
from mmopt_plugin.trainer.optimization import Optimization
from mmopt_plugin.trainer.plan import describe_plan
from mmopt_plugin.trainer.previews import PreviewHook, denoise
from mmopt_plugin.trainer.process import processes
from mmopt_plugin.trainer.process.checkpoint_files import checkpoint_to_resume
from mmopt_plugin.trainer.process.stopping import StopRequest
from mmopt_plugin.trainer.process.terminal import muted
from mmopt_plugin.trainer.process.work_dir import running_in
from mmopt_plugin.trainer.results import NO_SAMPLES, add_samples, write_results
from mmopt_plugin.trainer.tasks.choice import build_task
from mmopt_plugin.trainer.tasks.history import History
from mmopt_plugin.trainer.tasks.task import Task

# In seconds. The others wait while one process downloads a pipeline or writes a large checkpoint.
_TIMEOUT = 3600


def train(config: TrainConfig, config_file: Path, *, resume: bool = False) -> None:
    """Train as the config says, and write the results into its work dir."""
    work_dir, is_first = Path(config.work_dir), processes.is_first_process()
    with running_in(work_dir, has_record=False) as stop:
        with processes.process_group(timeout=_TIMEOUT):
            task, state, summary = _fit(config, config_file, resume, stop)
            with processes.failing_together():
                if is_first:
                    summary = write_results(task, work_dir, summary, state.validation_losses)
            keeps_dtype = config.use_fsdp or is_schedule_free(state.optim_wrapper.optimizer)
            if processes.local_device().type == "cpu" and not keeps_dtype:
                state.transformer.float()  # most processors are faster so, and the average keeps its bits
            latents = denoise(state, task, NO_SAMPLES)
        del state
        gc.collect()  # the Runner's cycles hold the model and its state, and the VAE needs the room
        if is_first:
            add_samples(task, latents, work_dir, summary)


def _fit(
    config: TrainConfig, config_file: Path, resume: bool, stop: StopRequest
) -> tuple[Task, TrainingState, dict[str, Any]]:
    """Train up to the last checkpoint. The dict is the part of the summary that it does not hold."""
    rank, world_size = get_dist_info()
    resume_from = _choose_checkpoint(Path(config.work_dir), resume)
    if resume_from:
        checkpoint = read_checkpoint(resume_from)
        history = History.of_checkpoint(checkpoint, resume_from, is_resumed=True)
    else:
        checkpoint, history = None, History.of_start(config)
    config = history.fill(config)
    task, optimization = build_task(config), Optimization(config, world_size)
    meta: dict[str, Any] = checkpoint["meta"] if checkpoint else {"iter": 0, "samples": 0, "settings": {}}
    # The data comes after these, so that no mistake in them waits for hours of encoding. The transformer
    # goes to the device after that, so that it never shares it with the encoders.
    custom_hooks, transformer = build_custom_hooks(config), task.initial_transformer()
    if checkpoint:
        task.check_base(checkpoint.get("base_digest"), "--resume")
    visualizer_settings(config)
    model = DiffusionModel(transformer, task.objective(), task.vae_factor)
    with muted():  # it will speak when it is built for real
        optimization.build_optimizer(transformer)
    start = Progress(meta["iter"], meta["samples"], meta.get("buckets", {}))
    batches = UpdateBatches(task.examples(history), config, start, rank, world_size)
    state = build_state(transformer, optimization)
    state.base_digest = task.base_digest
    if checkpoint:
        state.restore(checkpoint)
    share = _saved_lr_share(checkpoint, state.optim_wrapper.param_groups) if checkpoint else 0.0
    resumed_at = (start.steps, share, meta.get("cool_down")) if checkpoint else None
    schedule = optimization.schedule(len(batches), resumed_at)
    scheduler = task.scheduler(config.flow_shift)
    runner = DiffusionRunner(state, batches, model, schedule, config_file, stop, custom_hooks, scheduler)
    host_log.write_early_lines(runner.logger)
    if config.eval_sampling_steps and config.validation_prompts != []:
        runner.register_hook(PreviewHook(state, task, config.eval_sampling_steps, stop))
    if checkpoint:
        for hook in custom_hooks:
            hook.after_load_checkpoint(runner, checkpoint=checkpoint)
        del checkpoint

    optimizer = state.optim_wrapper.optimizer
    for line in describe_plan(optimization, task, transformer, optimizer):
        runner.logger.info(line)
    if resume:
        _log_resume(runner.logger, resume_from, meta["settings"], run_settings(batches))
        _warn_of_a_drop(runner.logger, share, schedule(start.steps))
    _log_extent(runner.logger, batches)
    if schedule(len(batches)) < schedule(len(batches) + 1):
        runner.logger.warning("The run ends during the warm-up: see lr_schedule_args.num_warmup_steps.")
    runner.train()
    stop.ask()
    stop.end(runner.iter)
    used = state.history.weights_by_backend
    summary = {
        "steps": runner.iter,
        "lr": float(optimizer.defaults["lr"]),
        "lr_scale": optimization.lr_scale,
        "effective_batch_size": optimization.batch_size,
        "optimizer": type(optimizer).__name__,
        "backend": max(used, key=used.__getitem__, default=None),
        "parameters": sum(p.numel() for p in transformer.parameters() if p.requires_grad),
        "frozen_parameters": sum(p.numel() for p in transformer.parameters() if not p.requires_grad),
        "state_bytes": report.state_bytes(optimizer),
        "buckets": _bucket_sizes(batches.examples),
    }
    return task, state, summary


def _choose_checkpoint(work_dir: Path, resume: bool) -> Path | None:
    """Return the checkpoint to resume from, after making sure that the run will replace nobody's results."""
    if newest := checkpoint_to_resume(work_dir, resume=resume, has_record=False):
        return Path(newest)
    for result in ("transformer", "lora"):
        if (work_dir / result).exists():
            raise ConfigError(
                f"work_dir: {work_dir} has a {result}/ that this run would replace, and no checkpoint. "
                "Choose another --work-dir."
            )
    return None


def build_state(transformer: Transformer, optimization: Optimization) -> TrainingState:
    """Move the transformer to its device, and give it its optimizer and its average."""
    config = optimization.config
    if config.mixed_precision != "no":
        keep_linear_attention_in_fp32(transformer)
    if config.grad_checkpointing:
        transformer.enable_gradient_checkpointing()
    place(transformer, use_fsdp=config.use_fsdp)
    average = WeightAverage(trained_weights(transformer), config) if config.ema_rate else None
    optimizer, table = optimization.build_optimizer(transformer)
    log_groups(optimizer, table)
    try:
        report.backends(optimizer)
    except RuntimeError as error:
        raise ConfigError(f"optimizer.backend: {error}") from error
    scaler = torch.amp.GradScaler(processes.local_device().type, enabled=config.mixed_precision == "fp16")
    history = HistoryHook(transformer, config, advice_on_divergence(config, is_sana=is_sana(transformer)))
    return TrainingState(config, transformer, OptimWrapper(optimizer), scaler, average, history)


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
    logger.info(
        f"Resuming from {printable(path)}." if path else "No checkpoint to resume from: starting at step 0."
    )
    for key, value in current.items():
        if saved.get(key, value) != value:
            logger.warning(describe_change(key, saved[key], value))


def _saved_lr_share(checkpoint: dict[str, Any], groups: list[dict[str, Any]]) -> float:
    """Return the share of its peak that a checkpoint's lr had. An older one tells only its last step's lr."""
    if "lr_factor" in checkpoint["meta"]:
        return checkpoint["meta"]["lr_factor"]
    saved = checkpoint.get("optimizer", {}).get("param_groups", groups)
    last, peak = (max(float(group["lr"]) for group in each) for each in (saved, groups))
    return min(last / peak, 1.0) if peak else 1.0


def _warn_of_a_drop(logger: MMLogger, before: float, now: float) -> None:
    if now < 0.5 * before:
        logger.warning(
            f"The schedule drops the lr at once, from {before:.3g} of its peak to {now:.3g}. To cool down "
            "from here, set lr_schedule='warmup_stable_decay' and lr_schedule_args.decay_start='resume'."
        )

"""mmengine's Runner, with checkpoints that survive a kill, load safely and work under FSDP2."""

from __future__ import annotations

import dataclasses
import logging
import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.runner import LogProcessor, Runner
from torch import nn
from torch.utils.data import DataLoader

from mmopt_plugin import log
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write
from mmopt_plugin.openmmlab.health_monitor import Diverged
from mmopt_plugin.openmmlab.schedule_free import set_mode
from mmopt_plugin.trainer.data.batches import UpdateBatches
from mmopt_plugin.trainer.data.split import describe_held_out
from mmopt_plugin.trainer.loop.checkpoints import Checkpoint, write_checkpoint
from mmopt_plugin.trainer.loop.custom_hooks import check_additions
from mmopt_plugin.trainer.loop.hooks import ScheduleHook, SeedHook
from mmopt_plugin.trainer.loop.state import TrainingState
from mmopt_plugin.trainer.loop.update import Updater
from mmopt_plugin.trainer.loop.validation import ValidationHook
from mmopt_plugin.trainer.loop.visualizer import show_config, visualizer_settings
from mmopt_plugin.trainer.models.objectives import DiffusionModel
from mmopt_plugin.trainer.process.processes import failing_together, local_device
from mmopt_plugin.trainer.process.stopping import StopHook, StopRequest

# Warnings about mmengine's own calls, which the user can do nothing about.
_MMENGINE_ASIDES = ('"FileClient" will be', '"HardDiskBackend" is', "Advance dataloader")
_SAVED_CONFIG_MARK = b"# Saved by mmopt-train, which replaces this file on resume.\n"


class _Scientific(float):
    """A number that is always formatted with an exponent."""

    def __format__(self, _: str) -> str:
        return f"{float(self):.1e}"


class _LogProcessor(LogProcessor):
    """Shows a fine-tune's update_ratio, which mmengine's four decimals would round to 0.0000."""

    def _collect_scalars(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        scalars = super()._collect_scalars(*args, **kwargs).items()
        return {key: _Scientific(value) if key.endswith("update_ratio") else value for key, value in scalars}


class DiffusionRunner(Runner):
    """Trains ``state`` on ``batches``, from where they start. An iteration is an optimizer update."""

    def __init__(
        self,
        state: TrainingState,
        batches: UpdateBatches,
        model: DiffusionModel,
        lr_factor: Callable[[int], float],
        config_file: Path,
        stop: StopRequest,
        custom_hooks: Sequence[Hook] = (),
        scheduler: Mapping[str, Any] | None = None,
    ) -> None:
        self.scheduler = scheduler  # the pipeline's, so that an export needs only the checkpoint
        self.state = state
        self.batches = batches
        self.lr_factor = lr_factor
        self.config_file = config_file
        self.custom_hooks = custom_hooks
        config = state.config
        base_lrs = [group["lr"] for group in state.optim_wrapper.param_groups]
        hooks = [StopHook(stop, lambda _: self._save_unsaved_steps(), polls=False)]
        hooks += [ScheduleHook(base_lrs, lr_factor), SeedHook(), state.history]
        if state.average is not None:
            hooks.append(state.average)
        if batches.examples.held_out:
            hooks.append(ValidationHook(state, model, batches.examples, stop))
        is_on_a_gpu = local_device().type == "cuda"
        loader = DataLoader(batches, batch_size=None, num_workers=config.num_workers, pin_memory=is_on_a_gpu)
        saving = dict(type="CheckpointHook", by_epoch=False, interval=config.save_model_steps or -1)
        super().__init__(
            model=Updater(model, state, stop),
            work_dir=config.work_dir,
            train_dataloader=loader,
            train_cfg=dict(by_epoch=False, max_iters=len(batches)),
            optim_wrapper=state.optim_wrapper,
            default_hooks=dict(
                logger=dict(type="LoggerHook", interval=config.log_interval, ignore_last=False),
                checkpoint=saving,
                param_scheduler=None,
                sampler_seed=None,
            ),
            custom_hooks=[*hooks, *custom_hooks],
            launcher="pytorch" if dist.is_initialized() else "none",
            env_cfg={},
            log_processor=_LogProcessor(by_epoch=False, window_size=config.log_interval),
            visualizer=visualizer_settings(config),
            randomness=dict(seed=config.seed),
            # mmengine shares the logger and its history between runners of one name and second.
            experiment_name=f"{config_file.stem}_{uuid.uuid4().hex[:6]}",
        )
        self.train_loop._iter = self._saved_steps = batches.start.steps
        if self.rank == 0:
            self.logger.handlers[0].setLevel(logging.INFO)
            show_config(self.visualizer, config)

    def train(self) -> nn.Module:
        set_mode(self.optim_wrapper.optimizer, "train")
        try:
            model = super().train()
            if self.iter < self.max_iters:
                self._save_unsaved_steps()
            return model
        finally:
            # Left to the garbage collector, each data worker takes five seconds to time out.
            del self.train_loop.dataloader_iterator

    def _save_unsaved_steps(self) -> None:
        """Save a run that a signal or a custom hook has stopped, for its resume or its results."""
        if self.iter == 0:
            raise ConfigError("custom_hooks: a hook has stopped the run before its first step.")
        self.logger.info(f"The run is stopped early, at step {self.iter:,}.")
        if self._saved_steps != self.iter:
            self._save(Path(self.work_dir, f"iter_{self.iter}.pth"), self.iter)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """Keep the Runner's long opening lines (environment, config, hooks) for the log file alone."""
        logger = super().build_logger(*args, **kwargs)
        logger.handlers[0].setLevel(logging.ERROR)
        logger.addFilter(lambda record: not record.getMessage().startswith(_MMENGINE_ASIDES))
        logger.addFilter(log.escape)
        return logger

    def wrap_model(self, model_wrapper_cfg: None, model: nn.Module) -> nn.Module:
        """Leave the model as it is, since the transformer is already placed and wrapped."""
        return model

    @master_only
    def dump_config(self) -> None:
        self.logger.info(f"Config:\n{self.state.config.as_python()}")
        path = Path(self.work_dir, f"{self.config_file.stem}.py")
        if path.exists() and path.samefile(self.config_file):
            return
        while path.exists() and not path.read_bytes().startswith(_SAVED_CONFIG_MARK):  # the user's own file
            path = path.with_stem(f"{path.stem}_saved")
        with atomic_write(path) as file:
            file.write(_SAVED_CONFIG_MARK + self.state.config.as_python().encode())

    def save_checkpoint(self, out_dir: str, filename: str, *_: Any, **__: Any) -> None:
        steps = self.iter + 1
        if not math.isfinite(self.state.history.losses[-1]) and steps < self.max_iters:
            self.logger.warning(f"{filename} is not saved, since its loss is non-finite.")
            return
        self._save(Path(out_dir, filename), steps)

    def _save(self, path: Path, steps: int) -> None:
        checkpoint = self.state.gather()
        with failing_together():
            if self.rank == 0:
                self._write(checkpoint, path, steps)
        self._saved_steps = steps

    def _write(self, checkpoint: Checkpoint, path: Path, steps: int) -> None:
        if not all(weight.isfinite().all() for weight in checkpoint["state_dict"].values()):
            raise Diverged(f"Stopped at step {steps}: the weights are non-finite. Lower optimizer.lr.")
        progress = self.batches.progress_after(steps)
        checkpoint["meta"] = {
            "iter": steps,
            "samples": progress.samples,
            "lr_factor": self.lr_factor(steps),
            "cool_down": list(getattr(self.lr_factor, "keywords", {}).get("cool_down", ())),
            "buckets": progress.buckets,
            "settings": run_settings(self.batches),
            "split": self.batches.examples.split.as_record(),
            "scheduler": self.scheduler,
        }
        own_keys = set(checkpoint)
        for hook in self.custom_hooks:
            hook.before_save_checkpoint(self, checkpoint=checkpoint)
        check_additions({key: value for key, value in checkpoint.items() if key not in own_keys})
        write_checkpoint(checkpoint, path, keep=self.state.config.max_keep_ckpts)


def run_settings(batches: UpdateBatches) -> dict[str, str]:
    """Return the settings that a resumed run is compared with, as text."""
    settings = dataclasses.asdict(batches.config)
    del settings["work_dir"]
    settings["effective batch size"] = batches.samples_per_update
    settings["number of examples"] = len(batches.examples)
    if held_out := batches.examples.held_out:
        settings["the held-out set"] = describe_held_out(list(map(batches.examples.noise_seed, held_out)))
    return {key: repr(value) for key, value in settings.items()}

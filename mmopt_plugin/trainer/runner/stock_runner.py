"""Runs an ordinary mmengine ``Runner`` config, with a top-level ``auto_lr`` and a safe resume."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from mmengine import Config
from mmengine.registry import RUNNERS, DefaultScope
from mmengine.runner import Runner

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab import host_log
from mmopt_plugin.openmmlab.checkpoints.position import POSITION, gather_position
from mmopt_plugin.openmmlab.checkpoints.safe_save import stop_checkpoint
from mmopt_plugin.trainer.process.checkpoint_files import checkpoint_to_resume
from mmopt_plugin.trainer.process.processes import failing_together, is_under_torchrun, process_group
from mmopt_plugin.trainer.process.stopping import StopHook
from mmopt_plugin.trainer.process.work_dir import running_in
from mmopt_plugin.trainer.runner import runner_settings
from mmopt_plugin.trainer.runner.dry_run import dry_run_runner_config


def run_stock_config(cfg: Config, *, resume: bool, dry_run: bool, processes: int = 1) -> None:
    """Train as OpenMMLab's own ``tools/train.py`` would; or, in a dry run, print the groups and the lr."""
    cfg = copy.deepcopy(cfg)
    runner_settings.check_keys(cfg)
    runner_settings.convert_runner_settings(cfg)
    if not dry_run:
        runner_settings.refuse_what_mmengine_crashes_on(cfg)

    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
        runner_settings.convert_optimizer_settings(cfg.optim_wrapper)
        runner_settings.check_momentum_schedulers(cfg)
        scaling = runner_settings.add_hooks(cfg)
        if dry_run:
            dry_run_runner_config(cfg, scaling, processes)
            return
    _train(cfg, resume)


def _train(cfg: Config, resume: bool) -> None:
    default = f"work_dirs/{Path(cfg.filename or 'run').stem}"
    cfg.work_dir = os.path.expanduser(str(cfg.get("work_dir") or default))
    with running_in(Path(cfg.work_dir), cfg.get("launcher"), has_record=True) as stop:
        _choose_checkpoint(cfg, resume)
        _spare_the_config_file(cfg)
        with _processes(cfg):
            runner = RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
            host_log.write_early_lines(runner.logger)
            runner.register_hook(StopHook(stop, functools.partial(_save_stopped, runner)))
            runner.train()


def _choose_checkpoint(cfg: Config, resume: bool) -> None:
    """Set ``load_from`` and ``resume``. Without ``resume``, ``load_from`` names the weights to start from."""
    if not resume and cfg.get("resume") and cfg.get("load_from"):  # the config has chosen
        return
    resume = resume or bool(cfg.get("resume"))
    if newest := checkpoint_to_resume(Path(cfg.work_dir), resume=resume, has_record=True):
        cfg.load_from, cfg.resume = newest, True
    elif resume and not cfg.get("load_from"):
        cfg.resume = True


def _save_stopped(runner: Runner, next_batch: int) -> None:
    """Save a run that a signal has stopped. Every process calls this together, between two iterations."""
    path, meta = stop_checkpoint(runner), {POSITION: gather_position(next_batch)}
    with failing_together():
        runner.save_checkpoint(str(path.parent), path.name, meta=meta, by_epoch=False)


def _spare_the_config_file(cfg: Config) -> None:
    """Keep the Runner from overwriting a config that lies in the work dir.

    A Runner saves its config in the work dir under the file's own name, even over that very file.
    """
    if not cfg.filename:
        return
    copy_path = Path(cfg.work_dir, Path(cfg.filename).name)
    if copy_path.exists() and copy_path.samefile(cfg.filename):
        object.__setattr__(cfg, "_filename", None)  # the copy is then named after the time


def _processes(cfg: Config) -> contextlib.AbstractContextManager[None]:
    if is_under_torchrun() and cfg.get("launcher", "none") == "none":
        cfg.launcher = "pytorch"
    if cfg.get("launcher") != "pytorch" or dist.is_initialized():
        return contextlib.nullcontext()
    if not is_under_torchrun():
        raise ConfigError("launcher is 'pytorch', which needs torchrun. Start it so, or set launcher='none'.")
    options = dict((cfg.get("env_cfg") or {}).get("dist_cfg") or {})
    has_own_start = options.pop("init_backend", "torch") != "torch" or cfg.get("strategy")
    if not torch.cuda.is_available():
        unused = cfg.get("find_unused_parameters", False)
        default = dict(
            type="MMDistributedDataParallel", broadcast_buffers=False, find_unused_parameters=unused
        )
        cfg.model_wrapper_cfg = {**(cfg.get("model_wrapper_cfg") or default), "device_ids": None}
    elif has_own_start:  # as DeepSpeed and ColossalAI have
        return contextlib.nullcontext()
    return process_group(**options)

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
from mmopt_plugin.openmmlab.checkpoints.checkpoint_files import check_nothing_is_missing, newest_checkpoint
from mmopt_plugin.openmmlab.checkpoints.safe_save import save_stopped
from mmopt_plugin.trainer.process.processes import is_under_torchrun, process_group
from mmopt_plugin.trainer.process.stop_hook import StopHook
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
            runner.register_hook(StopHook(stop, functools.partial(save_stopped, runner)))
            runner.train()


def _choose_checkpoint(cfg: Config, resume: bool) -> None:
    latest = newest_checkpoint(Path(cfg.work_dir))
    if latest and (resume or (cfg.get("resume") and not cfg.get("load_from"))):
        cfg.load_from, cfg.resume = latest, True
    elif latest and not cfg.get("resume"):
        raise ConfigError(
            f"work_dir: {cfg.work_dir} holds another run's checkpoints. Continue it with --resume, or "
            "choose another folder with --work-dir."
        )
    elif resume or (cfg.get("resume") and not cfg.get("load_from")):
        check_nothing_is_missing(Path(cfg.work_dir))
        if not cfg.get("load_from"):  # which names the weights to start from, not a run to resume
            cfg.resume = True


def _spare_the_config_file(cfg: Config) -> None:
    """A Runner saves its config in the work dir under the file's own name, even over that very file."""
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

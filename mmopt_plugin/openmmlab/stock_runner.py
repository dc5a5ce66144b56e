"""Runs an ordinary mmengine ``Runner`` config, with a top-level ``auto_lr`` and a safe resume."""

from __future__ import annotations

import contextlib
import copy
import os
import re
from collections.abc import Iterator
from pathlib import Path

import mmengine.registry
import torch
import torch.distributed as dist
from mmengine import Config
from mmengine.registry import RUNNERS, DefaultScope, Registry
from mmengine.runner import Runner

from mmopt_plugin import log
from mmopt_plugin.config.errors import ConfigError, did_you_mean
from mmopt_plugin.openmmlab import runner_settings
from mmopt_plugin.openmmlab.dry_run import dry_run_report
from mmopt_plugin.openmmlab.runner_checkpoints import (
    check_nothing_is_missing,
    checkpoints_of,
    newest_checkpoint,
)
from mmopt_plugin.openmmlab.stop_hook import StopHook
from mmopt_plugin.safety.integrity import Damaged, with_way_on
from mmopt_plugin.safety.processes import is_first_process, leave_process_group
from mmopt_plugin.safety.stopping import Stopped, StopRequest
from mmopt_plugin.safety.work_dir import locked, telling_the_way_on


def run_stock_config(cfg: Config, *, resume: bool, dry_run: bool) -> None:
    """Train as OpenMMLab's own ``tools/train.py`` would; or, in a dry run, print the groups and the lr."""
    cfg = copy.deepcopy(cfg)
    runner_settings.check_keys(cfg)
    runner_settings.convert_runner_settings(cfg)
    if not dry_run:
        runner_settings.refuse_what_mmengine_crashes_on(cfg)

    with _naming_unknown_types():
        with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
            runner_settings.convert_optimizer_settings(cfg.optim_wrapper)
            runner_settings.check_momentum_schedulers(cfg)
            scaling = runner_settings.add_hooks(cfg)
            if dry_run:
                print(dry_run_report(cfg, scaling))
                return
        _train(cfg, resume)


def _train(cfg: Config, resume: bool) -> None:
    default = f"work_dirs/{Path(cfg.filename or 'run').stem}"
    cfg.work_dir = os.path.expanduser(str(cfg.get("work_dir") or default))
    work_dir = Path(cfg.work_dir)
    with (
        telling_the_way_on(work_dir, lambda: newest_checkpoint(work_dir)),
        locked(work_dir) if is_first_process(cfg.get("launcher")) else contextlib.nullcontext(),
        StopRequest() as stop,
    ):
        _choose_checkpoint(cfg, resume)
        _spare_the_config_file(cfg)
        with _processes(cfg):
            runner = RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
            log.write_early_lines(runner.logger)
            runner.register_hook(StopHook(stop))
            runner.register_hook(runner_settings.CheckResumedGroupsHook())
            try:
                runner.train()
            except Damaged as error:
                found = list(checkpoints_of(work_dir))
                if not found or cfg.get("load_from") != str(found[0]):
                    raise
                raise with_way_on(error, found[1:]) from error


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


@contextlib.contextmanager
def _processes(cfg: Config) -> Iterator[None]:
    """Join torchrun's other processes. On CPU mmengine's launcher cannot, so gloo is started here."""
    if "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ and cfg.get("launcher", "none") == "none":
        cfg.launcher = "pytorch"
    if cfg.get("launcher") != "pytorch" or dist.is_initialized():
        yield
        return
    if "RANK" not in os.environ:
        raise ConfigError("launcher is 'pytorch', which needs torchrun. Start it so, or set launcher='none'.")
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        unused = cfg.get("find_unused_parameters", False)
        default = dict(
            type="MMDistributedDataParallel", broadcast_buffers=False, find_unused_parameters=unused
        )
        cfg.model_wrapper_cfg = {**(cfg.get("model_wrapper_cfg") or default), "device_ids": None}
    try:
        yield
    except Stopped:
        leave_process_group()
        raise
    leave_process_group()  # not after an error, when the other ranks may never arrive


@contextlib.contextmanager
def _naming_unknown_types() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        if not (
            unknown := re.match(
                r"(\S+) is not in the (?:\w+::)?(.+?) registry", str(error.args and error.args[0])
            )
        ):
            raise
        name, kind = unknown.groups()
        roots = [root for root in vars(mmengine.registry).values() if isinstance(root, Registry)]
        registries = [r for root in roots if root.name == kind for r in (root, *root.children.values())]
        hint = did_you_mean(name, [known for registry in registries for known in registry.module_dict])
        raise ConfigError(f"type: no {kind} is called {name!r}; is it in custom_imports? {hint}") from error

"""A run's processes: their devices, which one writes the files, and how they start, fail and leave."""

from __future__ import annotations

import contextlib
import datetime
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import broadcast_object_list, is_main_process

from mmopt_plugin import log
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.process.stopping import Stopped


def local_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def forked_randomness() -> contextlib.AbstractContextManager[None]:
    """Return a context after which torch's random state is as before, also on this process's device."""
    return torch.random.fork_rng([local_device()] if torch.cuda.is_available() else [])


def is_under_torchrun() -> bool:
    return "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ


def is_first_process(launcher: str | None = None) -> bool:
    """Return whether this process writes the run's files.

    That is known before the processes have met, so that those of a refused run write nothing.
    """
    if dist.is_initialized():
        return dist.get_rank() == 0
    if variable := {"slurm": "SLURM_PROCID", "mpi": "OMPI_COMM_WORLD_RANK"}.get(launcher or ""):
        return os.environ.get(variable, "0") == "0"
    return "MASTER_ADDR" not in os.environ or os.environ.get("RANK", "0") == "0"


@contextlib.contextmanager
def process_group(backend: str = "nccl", timeout: float | None = None, **options: Any) -> Iterator[None]:
    """Join the other processes if torchrun started this one. mmengine's launcher needs a GPU for that.

    The arguments are those of a Runner's ``env_cfg.dist_cfg``, where ``timeout`` is in seconds.
    """
    if dist.is_initialized() or not is_under_torchrun():
        yield
        return
    if (device := local_device()).type == "cuda":
        if device.index >= (count := torch.cuda.device_count()):
            raise ConfigError(f"--nproc-per-node is larger than the {count} visible GPUs.")
        torch.cuda.set_device(device)
        if backend == "nccl" and not dist.is_nccl_available():
            log.logger.warning(
                "This build of torch has no NCCL, and none for Windows has. The processes talk through gloo, "
                "which is slower."
            )
            backend = "gloo"
    else:
        backend = "gloo"
    if timeout is not None:
        options["timeout"] = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, **options)
    try:
        yield
    except Stopped:
        leave_process_group()
        raise
    leave_process_group()  # not after an error, when the other ranks may never arrive


def leave_process_group() -> None:
    dist.barrier()
    # gloo's threads need the GIL to drop their last tensors, and torch 2.4 holds it while it joins them.
    time.sleep(0.2)
    dist.destroy_process_group()


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Wait for all processes, and raise on each what the first one has met, so that none is left waiting."""
    failure: list[Exception | None] = [None]
    try:
        yield
    except (ConfigError, OSError) as error:
        if not is_main_process():
            raise
        failure = [error]
    broadcast_object_list(shared := list(failure))
    if met := failure[0] or shared[0]:
        raise met

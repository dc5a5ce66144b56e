"""A stand-in for NCCL, for the memory and the waits of one rank."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel


def _twin_group(options, _):
    return FakeProcessGroup._create_internal(options.group_rank, options.group_size)


@contextlib.contextmanager
def as_rank_0_of_2():
    """Inside, "nccl" takes only "cuda" tensors, and the other rank is this one's twin."""
    if not hasattr(dist.Backend, "TWIN"):
        dist.Backend.register_backend("twin", _twin_group, extended_api=True, devices=["cuda"])
    join, wrap = dist.init_process_group, DistributedDataParallel.__init__

    def join_the_twin(*_, **__):
        join("twin", store=dist.HashStore(), rank=0, world_size=2)

    def wrap_without_averaging(self, *args, **kwargs):  # the twin has the same gradients
        wrap(self, *args, **kwargs)
        self.register_comm_hook(None, noop_hook)

    with (
        mock.patch.dict(os.environ, WORLD_SIZE="2", RANK="0", LOCAL_RANK="1", MASTER_ADDR="unused"),
        mock.patch.multiple(dist, init_process_group=join_the_twin, get_backend=lambda group=None: "nccl"),
        mock.patch.object(torch.cuda.nccl, "version", lambda: (2, 0, 0)),
        mock.patch.object(DistributedDataParallel, "__init__", wrap_without_averaging),
        mock.patch.object(dist.Logger, "set_runtime_stats_and_log", lambda _: None),  # it needs real events
        torch.cuda.device(0),
    ):
        try:
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()

"""A process group whose only member is the test's own process."""

import contextlib

import torch.distributed as dist

# If a DDP wrapper frees its group, it holds the GIL while it waits for gloo's threads, which may need it too.
_never_freed = []


@contextlib.contextmanager
def group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    _never_freed.append(dist.group.WORLD)
    try:
        yield
    finally:
        dist.destroy_process_group()

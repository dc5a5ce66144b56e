"""Real processes without their ten seconds of imports: each is a fork of one server that has done those."""

import multiprocessing

import torch

_SLOW_IMPORTS = [
    "mmopt_plugin.backends.cpu.batch",
    "mmopt_plugin.trainer.training_run",
    "diffusers.models.transformers",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "pytest",
]

forks = multiprocessing.get_context("forkserver")
# Some of these imports would start CUDA, which does not survive a fork.
forks.set_forkserver_preload([] if torch.cuda.is_available() else _SLOW_IMPORTS)

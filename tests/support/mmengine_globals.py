"""Keeps what one test registers with mmengine from reaching the next."""

import contextlib
import copy

import torch
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.runner import CheckpointLoader
from mmengine.visualization import Visualizer


@contextlib.contextmanager
def isolation():
    """A Runner registers its logger, history, scope and loader for the whole process, and seeds torch."""
    managers = (MMLogger, MessageHub, DefaultScope, Visualizer)
    before = [copy.copy(manager._instance_dict) for manager in managers]
    loaders = copy.copy(CheckpointLoader._schemes)
    with torch.random.fork_rng(devices=[]):
        yield
    CheckpointLoader._schemes = loaders
    for name, logger in MMLogger._instance_dict.items():
        if name not in before[0]:
            for handler in logger.handlers:
                handler.close()
    for manager, instances in zip(managers, before, strict=True):
        manager._instance_dict = instances

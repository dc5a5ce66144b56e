import copy

import pytest
import torch
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer
from training import tiny_pipelines


@pytest.fixture(autouse=True)
def isolated_globals():
    """A Runner registers its logger, history and scope for the whole process, and seeds torch."""
    managers = (MMLogger, MessageHub, DefaultScope, Visualizer)
    before = [copy.copy(manager._instance_dict) for manager in managers]
    with torch.random.fork_rng(devices=[]):
        yield
    for name, logger in MMLogger._instance_dict.items():
        if name not in before[0]:
            for handler in logger.handlers:
                handler.close()
    for manager, instances in zip(managers, before, strict=True):
        manager._instance_dict = instances


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    tiny_pipelines.pixart().save_pretrained(root / "pixart")
    tiny_pipelines.sana().save_pretrained(root / "sana")
    return {"pixart": root / "pixart", "sana": root / "sana"}


@pytest.fixture
def photos(tmp_path):
    return tiny_pipelines.write_photos(tmp_path / "my phötos")

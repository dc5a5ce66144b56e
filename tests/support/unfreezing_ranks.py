"""What each rank does in the test of weights that are frozen or unfrozen under DDP."""

import copy
import importlib
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from mmopt_plugin import ConfigError, build_optimizer
from mmopt_plugin.building.hosts import is_installed

SGD = dict(type="SGD", lr=0.1, constructor="ParamwiseConstructor")


class Network(nn.Module):
    def __init__(self, frozen=True):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.backbone, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.backbone.requires_grad_(not frozen)

    def forward(self, inputs):
        return self.head(checkpoint(self.backbone, self.stem(inputs), use_reentrant=True))

    def train_step(self, inputs):
        return self(inputs)


def train(called, model, optimizer, thawed=(False, False, True, True, False, False, True)):
    """DDP gets this rank's half of each batch, and a plain model all of it."""
    batches = torch.randn(len(thawed), 2, 3, 4, generator=torch.Generator().manual_seed(0))
    for batch, is_thawed in zip(batches, thawed, strict=True):
        model.backbone.requires_grad_(is_thawed)
        called(batch if called is model else batch[dist.get_rank()]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def check_all():
    plain = Network()
    expected = train(plain, plain, torch.optim.SGD(plain.parameters(), lr=0.1))
    by_keys = dict(SGD, paramwise_cfg=dict(custom_keys={"backbone": dict(requires_grad=False)}))
    for cfg in (SGD, by_keys):
        for order in ("wrapped", "its module", "before wrapping", "another optimizer"):
            model = Network(frozen=cfg is SGD)
            ddp = None if order == "before wrapping" else DistributedDataParallel(model)
            optimizer = build_optimizer(ddp if order == "wrapped" else model, cfg)
            if order == "another optimizer":
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            torch.testing.assert_close(
                train(ddp or DistributedDataParallel(model), model, optimizer), expected
            )
            assert b"mmopt_plugin" not in pickle.dumps(model) and not model._forward_pre_hooks
    for twin in (copy.deepcopy(ddp), pickle.loads(pickle.dumps(ddp))):
        torch.testing.assert_close(twin(torch.ones(4)), model(torch.ones(4)))

    if is_installed("mmcv"):
        ddp = importlib.import_module("mmcv.parallel").MMDistributedDataParallel(
            model := Network(frozen=False)
        )
        optimizer = build_optimizer(ddp, by_keys)
        torch.testing.assert_close(train(ddp.train_step, model, optimizer), expected)

    ddp = DistributedDataParallel(model := Network())
    ddp.register_comm_hook(None, allreduce_hook)
    with pytest.raises(ConfigError, match="communication hook"):
        train(ddp, model, build_optimizer(ddp, SGD), thawed=[True])
    torch.testing.assert_close(model.state_dict(), Network().state_dict())

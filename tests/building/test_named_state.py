"""Sana's ``name`` is in the live groups of any optimizer, and in no checkpoint."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.one_process import group_of_one
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from mmopt_plugin import CAMEWrapper, build_optimizer

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

NAMES = ["0.weight", "0.bias", "1.weight", "1.bias"]


class LoadsWithoutHooks(torch.optim.SGD):
    """As bitsandbytes' optimizers do."""

    def load_state_dict(self, state_dict):
        pairs = zip(state_dict["param_groups"], self.param_groups, strict=True)
        self.param_groups = [dict(saved, params=group["params"]) for saved, group in pairs]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


def train(model, step):
    for _ in range(2):
        model(torch.eye(3)).square().sum().backward()
        step()
        model.zero_grad()


def names_of(optimizer):
    assert all(f"{key}" == key for group in optimizer.param_groups for key in group)
    return [group["name"] for group in optimizer.param_groups]


@pytest.mark.parametrize("cls", [torch.optim.AdamW, CAMEWrapper, LoadsWithoutHooks])
def test_names_outlive_loading_and_stay_out_of_the_state_dict(cls):
    model = network()
    model[1].bias.requires_grad_(False)
    optimizer = build_optimizer(nn.DataParallel(model), dict(type=cls, lr=0.1))
    for lr in (0.2, 0.3):
        assert names_of(optimizer) == NAMES
        saved = optimizer.state_dict()
        assert not any(group["name"] for group in saved["param_groups"])
        saved["param_groups"][0]["lr"] = lr
        optimizer.load_state_dict(saved)
        assert optimizer.param_groups[0]["lr"] == lr
    assert names_of(optimizer) == names_of(copy.deepcopy(optimizer)) == NAMES


def test_a_checkpoint_leaves_alone_the_names_that_another_builder_gave():
    model = network()
    optimizer = CAMEWrapper([dict(params=[p], name=name) for name, p in model.named_parameters()], lr=0.1)
    optimizer.load_state_dict(build_optimizer(model, dict(type="CAMEWrapper", lr=0.1)).state_dict())
    assert names_of(optimizer) == [name for name, _ in model.named_parameters()]


def test_names_under_zero():
    with group_of_one():
        model = network()
        optimizer = build_optimizer(model, dict(type="ZeroRedundancyOptimizer", optimizer_type="AdamW"))
        train(model, optimizer.step)
        optimizer.consolidate_state_dict()
        saved = optimizer.state_dict()
        optimizer.load_state_dict(saved)
    assert names_of(optimizer) == NAMES and not any(group["name"] for group in saved["param_groups"])


def test_a_name_from_the_config_is_an_ordinary_setting():
    rules = dict(custom_keys={"1.": dict(name="head")})
    optimizer = build_optimizer(network(), dict(type="AdamW", paramwise_cfg=rules))
    optimizer.load_state_dict(optimizer.state_dict())
    assert names_of(optimizer) == [*NAMES[:2], "head", "head"]
    assert optimizer.state_dict()["param_groups"][2]["name"] == "head"


def test_a_pickled_torch_optimizer_does_not_need_the_plugin():
    pickled = pickle.dumps(build_optimizer(network(), dict(type="AdamW")))
    assert b"mmopt_plugin" not in pickled and names_of(pickle.loads(pickled)) == NAMES


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("cls", [torch.optim.AdamW, CAMEWrapper])
def test_a_distributed_checkpoint_without_names_loads(cls, flat, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model = network()
    unnamed = cls([dict(params=[parameter]) for parameter in model.parameters()], lr=0.1)
    train(model, unnamed.step)
    dcp.save(get_optimizer_state_dict(model, unnamed, options=options), checkpoint_id=tmp_path)

    resumed = copy.deepcopy(model)
    optimizer = build_optimizer(resumed, dict(type=cls, lr=0.5))
    state = get_optimizer_state_dict(resumed, optimizer, options=options)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(resumed, optimizer, state, options=options)
    assert names_of(optimizer) == NAMES
    train(model, unnamed.step)
    train(resumed, optimizer.step)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_torchs_optimizers_still_compile():
    eager, compiled = network(), network()
    train(eager, build_optimizer(eager, dict(type="AdamW")).step)
    step = build_optimizer(compiled, dict(type="AdamW")).step
    train(compiled, torch.compile(step, backend="eager"))
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())

"""``requires_grad=False`` in ``custom_keys`` keeps those weights as they are, and no group changes."""

import copy

import pytest
import torch
from mmengine import Config
from mmengine.optim import build_optim_wrapper
from support import toy
from support.one_process import group_of_one
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

from mmopt_plugin import build_optimizer, step_in_backward
from mmopt_plugin.openmmlab.stock_runner import run_stock_config

FROZEN = dict(custom_keys={"backbone": dict(requires_grad=False)})
OPTIMIZERS = [dict(type="SGD"), dict(type="Lion", backend="reference")]


def config(optimizer, constructor="ParamwiseConstructor", **rules):
    return dict(optimizer, lr=0.1, weight_decay=0.1, constructor=constructor, paramwise_cfg=FROZEN | rules)


def train(model, optimizer):
    for _ in range(2):  # DDP misses a gradient only at the second pass
        model(torch.ones(2, 4), torch.ones(2, 1))["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=["torch", "ours"])
@pytest.mark.parametrize(
    ("constructor", "sizes"), [("ParamwiseConstructor", [4, 2]), ("MyOptimizerConstructor", [1] * 6)]
)
def test_the_weights_stay_and_so_do_their_groups(optimizer, constructor, sizes):
    model, start = toy.ToyRegressor(), toy.ToyRegressor()
    built = build_optimizer(model, config(optimizer, constructor))
    train(model, built)
    toy.assert_same_weights(model.backbone, start.backbone)
    assert not torch.equal(model.head.weight, start.head.weight)
    assert [len(group["params"]) for group in built.param_groups] == sizes
    build_optimizer(model, config(optimizer, constructor)).load_state_dict(built.state_dict())


def test_what_the_model_has_frozen_itself_is_still_left_out():
    model = toy.ToyRegressor()
    model.backbone[0].requires_grad_(False)
    groups = build_optimizer(model, config(OPTIMIZERS[0])).param_groups
    assert [len(group["params"]) for group in groups] == [2, 2]


@pytest.mark.parametrize("sharded", [False, True])
def test_they_stay_frozen_when_stepping_in_backward_in_a_process_group(sharded):
    if sharded and not hasattr(fsdp, "fully_shard"):
        pytest.skip("needs FSDP2")
    model, first = toy.ToyRegressor(), toy.ToyRegressor()
    with group_of_one():
        optimizer = build_optimizer(fsdp.fully_shard(model) if sharded else model, config(OPTIMIZERS[1]))
        step_in_backward(optimizer, max_grad_norm=1.0)
        for _ in range(2):
            model(torch.ones(2, 4), torch.ones(2, 1))["loss"].backward()
            optimizer.step()
    for name, weight in model.named_parameters():
        is_same = torch.equal(weight.to_local() if sharded else weight, first.get_parameter(name))
        assert is_same == name.startswith("backbone"), name


def test_a_model_that_ddp_has_already_wrapped():
    expected = toy.ToyRegressor()
    expected.backbone.requires_grad_(False)
    train(expected, torch.optim.SGD(expected.head.parameters(), lr=0.1, weight_decay=0.1))
    with group_of_one():
        model = DistributedDataParallel(toy.ToyRegressor())
        train(model, build_optimizer(model, config(OPTIMIZERS[0])))
    torch.testing.assert_close(model.module.state_dict(), expected.state_dict())


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=["torch", "ours"])
def test_mmengines_rules_train_on_as_mmengine_does_and_say_so(optimizer):
    ours, theirs = toy.ToyRegressor(), toy.ToyRegressor()
    with pytest.warns(UserWarning, match="'requires_grad', which .* does not read"):
        train(ours, build_optimizer(ours, config(optimizer, rules="mmengine")))
    wrapper = dict(optimizer=dict(optimizer, lr=0.1, weight_decay=0.1), paramwise_cfg=copy.deepcopy(FROZEN))
    train(theirs, build_optim_wrapper(theirs, wrapper).optimizer)
    toy.assert_same_weights(ours, theirs)


def test_our_script_warns_under_mmengines_constructor(tmp_path):
    wrapper = dict(optimizer=dict(type="SGD", lr=0.1), paramwise_cfg=FROZEN)
    settings = Config(toy.settings(tmp_path, optim_wrapper=wrapper), format_python_code=False)
    with pytest.warns(UserWarning, match="freezes nothing"):
        run_stock_config(settings, resume=False, dry_run=True)

"""Frozen weights stay as they are, and train once they are unfrozen."""

import copy

import pytest
import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.optim import ExponentialLR, OptimWrapper, build_optim_wrapper
from mmengine.runner import Runner
from support import toy, unfreezing_ranks
from support.one_process import group_of_one
from support.processes import Ranks
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

from mmopt_plugin import ConfigError, SafeResumeHook, build_optimizer, step_in_backward
from mmopt_plugin.trainer.runner.stock_runner import run_stock_config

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


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_later_optimizer_trains_what_custom_keys_froze_in_a_process_group(wrapped):
    model, expected = toy.ToyRegressor(), toy.ToyRegressor()
    train(expected, torch.optim.SGD(expected.parameters(), lr=0.1))
    with group_of_one():
        trained = DistributedDataParallel(model) if wrapped else model
        earlier = build_optimizer(trained, config(OPTIMIZERS[0]))
        train(trained.requires_grad_(), torch.optim.SGD(model.parameters(), lr=0.1))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert not earlier.state


def test_ddp_follows_what_is_frozen_on_two_ranks():
    with Ranks(2) as ranks:
        assert ranks.run(unfreezing_ranks.check_all) == [None, None]


SLOW_BACKBONE = dict(custom_keys={"backbone": dict(lr_mult=0.1)})


def thawing_run(rules, first=0, saved=None, **optimizer):
    """The backbone is unfrozen before the third step. Also returns the checkpoint after each step."""
    model, checkpoints = toy.ToyRegressor(), []
    model.backbone.requires_grad_(False)
    cfg = dict(optimizer, lr=0.1, weight_decay=0.1, constructor="ParamwiseConstructor", paramwise_cfg=rules)
    built = build_optimizer(model, cfg)
    if saved:
        model.load_state_dict(saved[0])
        built.load_state_dict(saved[1])
    for step in range(first, 5):
        model.backbone.requires_grad_(step >= 2)
        train(model, built)
        checkpoints.append(copy.deepcopy((model.state_dict(), built.state_dict())))
    return checkpoints


@pytest.mark.parametrize("rules", [{}, SLOW_BACKBONE], ids=["in the same group", "in their own"])
@pytest.mark.parametrize("name", ["AdamW", "CautiousMuon"])
def test_unfrozen_weights_train_as_if_listed_from_the_start_and_resume(name, rules):
    optimizer = dict(type=name, **dict(backend="reference") if name != "AdamW" else {})
    checkpoints = thawing_run(rules, **optimizer)
    torch.testing.assert_close(
        checkpoints[-1][0], thawing_run(dict(rules, keep_frozen=True), **optimizer)[-1][0]
    )
    for step in (1, 3):
        resumed = thawing_run(rules, step, checkpoints[step - 1], **optimizer)
        torch.testing.assert_close(resumed[-1][0], checkpoints[-1][0], rtol=0, atol=0)


class Unfreeze(Hook):
    def before_train_iter(self, runner, *_, **__):
        runner.model.backbone.requires_grad_(runner.iter >= 4)


def test_a_backbone_that_a_hook_unfreezes_trains_as_under_mmengines_constructor(tmp_path):
    def run(name, constructor, **more):
        model = toy.ToyRegressor()
        model.backbone.requires_grad_(name == "theirs")  # which would leave out what is frozen by now
        Runner(
            model,
            str(tmp_path / name),
            train_dataloader=torch.utils.data.DataLoader([(torch.ones(4), torch.ones(1))] * 8),
            train_cfg=dict(by_epoch=False, max_iters=8),
            optim_wrapper=dict(
                optimizer=dict(type="AdamW", lr=0.1),
                constructor=constructor,
                paramwise_cfg=SLOW_BACKBONE,
                clip_grad=dict(max_norm=0.1),
            ),
            param_scheduler=dict(type="CosineAnnealingLR", by_epoch=False, eta_min=0.005),
            default_hooks=dict(checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=3)),
            custom_hooks=[Unfreeze(), dict(type="SafeResumeHook")],
            **more,
        ).train()
        return model.state_dict()

    expected = run("theirs", "DefaultOptimWrapperConstructor")
    assert not torch.equal(expected["backbone.0.weight"], toy.ToyRegressor().backbone[0].weight)
    torch.testing.assert_close(run("ours", "ParamwiseConstructor"), expected)
    for step in (3, 6):
        resumed = run(
            "resumed", "ParamwiseConstructor", resume=True, load_from=str(tmp_path / f"ours/iter_{step}.pth")
        )
        torch.testing.assert_close(resumed, expected)


def test_a_runners_checkpoint_without_a_group_for_frozen_weights_gives_them_the_schedules_lr():
    """Earlier releases made no such group."""
    model = toy.ToyRegressor()
    model.backbone.requires_grad_(False)
    earlier = OptimWrapper(torch.optim.SGD(model.head.parameters(), lr=0.1))
    cfg = dict(
        optimizer=dict(type="SGD", lr=0.1), constructor="ParamwiseConstructor", paramwise_cfg=SLOW_BACKBONE
    )
    wrapper = build_optim_wrapper(model, cfg)
    schedulers = [ExponentialLR(each, 0.5, by_epoch=False) for each in (earlier, wrapper)]
    earlier.step()
    schedulers[0].step()
    wrapper.load_state_dict(earlier.state_dict())
    assert [group["lr"] for group in wrapper.optimizer.param_groups] == pytest.approx([0.05, 0.005])


@pytest.mark.parametrize(
    ("scheduler", "head"),
    [
        (dict(type="CosineAnnealingLR", eta_min=0.005), {}),
        (dict(type="CosineRestartLR", periods=[5, 5], restart_weights=[1, 0.5], eta_min=0), dict(lr_mult=2)),
    ],
)
def test_a_runner_schedules_the_group_that_its_checkpoint_lacked(scheduler, head, tmp_path):
    def run(name, constructor, **more):
        model = toy.ToyRegressor()
        model.backbone.requires_grad_(False)
        rules = dict(custom_keys={**SLOW_BACKBONE["custom_keys"], "head.bias": head})
        runner = Runner(
            model,
            str(tmp_path / name),
            train_dataloader=torch.utils.data.DataLoader([(torch.ones(4), torch.ones(1))] * 8),
            train_cfg=dict(by_epoch=False, max_iters=7),
            optim_wrapper=dict(
                optimizer=dict(type="SGD", lr=0.1), constructor=constructor, paramwise_cfg=rules
            ),
            param_scheduler=dict(scheduler, by_epoch=False),
            default_hooks=dict(checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=3)),
            custom_hooks=[Unfreeze()] * (name != "released"),
            **more,
        )
        runner.train()
        return [group["lr"] for group in runner.optim_wrapper.param_groups], model.state_dict()

    def as_released(optim_wrapper_cfg, paramwise_cfg):
        cfg = dict(optim_wrapper_cfg["optimizer"], constructor="ParamwiseConstructor")
        return lambda model: OptimWrapper(build_optimizer(model, dict(cfg, paramwise_cfg=paramwise_cfg)))

    SafeResumeHook()  # only for its loader, since mmengine's fails on torch 2.6 and later
    run("released", as_released)
    start = str(tmp_path / "released/iter_3.pth")
    resumed = run("resumed", "ParamwiseConstructor", resume=True, load_from=start)
    torch.testing.assert_close(resumed, run("whole", "ParamwiseConstructor"))


def test_prodigy_gets_no_empty_group_of_another_lr():
    model = toy.ToyRegressor()
    model.backbone.requires_grad_(False)
    prodigy = dict(type=pytest.importorskip("prodigyopt").Prodigy, lr=1.0)
    cfg = dict(optimizer=prodigy, constructor="ParamwiseConstructor", paramwise_cfg=SLOW_BACKBONE)
    train(model, build_optim_wrapper(model, cfg).optimizer)
    assert not torch.equal(model.head.weight, toy.ToyRegressor().head.weight)


def test_an_idle_optimizer_with_a_scheduler_lets_the_next_one_train():
    model, expected = toy.ToyRegressor(), toy.ToyRegressor()
    model.backbone.requires_grad_(False)
    cfg = dict(type="SGD", lr=0.1, constructor="ParamwiseConstructor", paramwise_cfg=SLOW_BACKBONE)
    idle = torch.optim.lr_scheduler.StepLR(build_optimizer(model, cfg), 5)
    for each in (model.requires_grad_(), expected):
        train(each, build_optimizer(each, cfg))
    toy.assert_same_weights(model, expected)
    assert len(idle.optimizer.param_groups) == 1


@pytest.mark.parametrize("obstacle", ["scheduler", "ZeroRedundancyOptimizer"])
def test_unfreezing_is_refused_where_the_weights_cannot_join(obstacle):
    model = toy.ToyRegressor()
    model.backbone.requires_grad_(False)
    kind = dict(type="SGD") if obstacle == "scheduler" else dict(type=obstacle, optimizer_type="SGD")
    with group_of_one():
        cfg = dict(kind, lr=0.1, constructor="ParamwiseConstructor", paramwise_cfg=SLOW_BACKBONE)
        torch.optim.lr_scheduler.LambdaLR(optimizer := build_optimizer(model, cfg), lambda step: 1.0)
        with pytest.raises(ConfigError, match=f"backbone.0.weight.*{obstacle}.*keep_frozen=True"):
            train(model.requires_grad_(), optimizer)
    toy.assert_same_weights(model, toy.ToyRegressor())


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

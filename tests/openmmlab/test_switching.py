"""Switching an inherited OpenMMLab config to one of our optimizers: what stays, and what is said."""

import copy
import math

import pytest
import torch
from mmengine import Config, registry
from mmengine.hooks import EMAHook
from mmengine.optim import DefaultOptimWrapperConstructor, build_optim_wrapper
from mmengine.runner import FlexibleRunner
from support import toy
from support.manual import example
from torch import nn

from mmopt_plugin import CautiousCAME, ConfigError, build_optimizer
from mmopt_plugin.building.builder import build_with_table
from mmopt_plugin.trainer.runner.runner_settings import convert_optimizer_settings
from mmopt_plugin.trainer.runner.stock_runner import run_stock_config


@registry.OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class ToyLayerDecayConstructor(DefaultOptimWrapperConstructor):
    def add_params(self, params, module, **kwargs):
        super().add_params(params, module, **kwargs)
        if not kwargs:
            params[0].update(lr=params[0]["lr"] * self.paramwise_cfg["decay_rate"], layer_id=0, lr_scale=0.5)


def build_as_our_command_does(optim_wrapper):
    convert_optimizer_settings(optim_wrapper)
    return build_optim_wrapper(nn.Linear(2, 2), optim_wrapper)


def inherited(tmp_path, lines):
    """A config with MAE's own constructor, DETR's clipping and backbone lr, and ConvNeXt's EMAHook."""
    wrapper = dict(
        optimizer=dict(type="AdamW", lr=4e-3, weight_decay=0.05, betas=(0.9, 0.95), eps=1e-8),
        constructor="ToyLayerDecayConstructor",
        paramwise_cfg=dict(decay_rate=0.5, norm_decay_mult=0, custom_keys={"backbone.0": dict(lr_mult=0.1)}),
        clip_grad=dict(max_norm=0.1),
        accumulative_counts=2,
    )
    base = toy.settings(tmp_path / "run", epochs=1, optim_wrapper=wrapper, hooks=[dict(type="EMAHook")])
    base.update(custom_imports=dict(imports=["json"]), default_hooks=dict(checkpoint=None))
    (tmp_path / "base.py").write_text("".join(f"{key} = {value!r}\n" for key, value in base.items()))
    (tmp_path / "their_config.py").write_text("_base_ = 'base.py'")
    (tmp_path / "mine.py").write_text(lines)
    return Config.fromfile(tmp_path / "mine.py", format_python_code=False)


@pytest.mark.filterwarnings("error:paramwise_cfg")
@pytest.mark.parametrize("scaled", [False, True])
def test_the_documented_lines_change_only_the_optimizer(tmp_path, scaled):
    recipe, hooks = example("openmmlab-optimizer"), example("openmmlab-hooks")
    cfg = inherited(tmp_path, recipe + hooks * scaled)
    base = Config.fromfile(tmp_path / "base.py").to_dict()
    unchanged = copy.deepcopy(cfg.to_dict())
    unchanged["optim_wrapper"]["optimizer"] = base["optim_wrapper"]["optimizer"]
    unchanged["default_hooks"] = {"checkpoint": unchanged["default_hooks"]["checkpoint"]}
    assert unchanged == base

    runner = toy.train(cfg)
    optimizer, lr = runner.optim_wrapper.optimizer, 4e-3 * (math.sqrt(16 / 256) if scaled else 1)
    assert type(optimizer) is CautiousCAME
    assert [g["lr"] / lr for g in optimizer.param_groups] == pytest.approx([0.05, 0.1, 1, 1, 1, 1])
    assert [g["weight_decay"] for g in optimizer.param_groups] == [0.05, 0.05, 0, 0, 0.05, 0.05]
    assert runner.optim_wrapper.clip_grad_kwargs == dict(max_norm=0.1)
    assert any(isinstance(hook, EMAHook) for hook in runner.hooks)


def test_our_script_finds_the_documented_hooks(tmp_path, capsys):
    lines = example("openmmlab-optimizer") + example("openmmlab-hooks")
    run_stock_config(inherited(tmp_path, lines), resume=False, dry_run=True)
    assert "x 0.25 = 0.001" in capsys.readouterr().out


@pytest.mark.parametrize("constructor", ["DefaultOptimWrapperConstructor", "ParamwiseConstructor"])
@pytest.mark.parametrize("left", [dict(momentum=0.9), dict(betas=(0.9, 0.95)), dict(eps=1e-8)])
def test_an_inherited_argument_is_named_with_its_cure(constructor, left):
    cfg = dict(constructor=constructor, optimizer=dict(type="mmopt_plugin.CautiousCAME", **left))
    with pytest.raises(ConfigError, match=f"{next(iter(left))!r} is inherited.*_delete_=True"):
        build_as_our_command_does(cfg)


@pytest.mark.parametrize("constructor", ["DefaultOptimWrapperConstructor", "ParamwiseConstructor"])
@pytest.mark.parametrize(
    ("name", "field", "is_read"),
    [
        ("Lion", dict(lars_exclude=True), False),
        ("Lion", dict(block_size=64), False),
        ("mmopt_plugin.AdamW8bit", dict(momentum=0.9), False),
        ("Lion8bit", dict(block_size=64), True),
        ("LARS8bit", dict(lars_exclude=True), True),
        ("CAME", dict(eps=(1e-30, 1e-9)), True),
        ("CAMEWrapper", dict(cautious=True, name="biases"), True),
    ],
)
def test_a_field_that_is_not_read_gets_one_warning(caplog, constructor, name, field, is_read):
    rules = dict(custom_keys={"bias": dict(field, decay_mult=0)})
    optimizer = dict(type=name, lr=0.1, weight_decay=0.1)
    build_as_our_command_does(dict(constructor=constructor, optimizer=optimizer, paramwise_cfg=rules))
    assert caplog.text.count("does not read") == (not is_read)


def test_lars_exclude_by_type_and_in_the_table():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    cases = [("norm", {"1.weight", "1.bias"}), (["norm", "bias"], {"0.bias", "1.weight", "1.bias"})]
    for kinds, expected in cases:
        cfg = dict(type="mmopt_plugin.LARS", lr=1, paramwise_cfg=dict(lars_exclude=kinds))
        groups = build_optimizer(model, cfg).param_groups
        assert {names[id(g["params"][0])] for g in groups if g.get("lars_exclude")} == expected
    assert "(lars_exclude=True)" in build_with_table(model, cfg)[1]
    assert "(lars_exclude=True, not read)" in build_with_table(model, dict(cfg, type="Lion"))[1]


@pytest.mark.parametrize("name", ["SGD", "Lion"])
@pytest.mark.parametrize("cure", [None, "keep_frozen", "add_param_group"])
def test_an_unfrozen_backbone_trains(name, cure):
    model = toy.ToyRegressor()
    model.backbone.requires_grad_(False)
    rules = dict(keep_frozen=True) if cure == "keep_frozen" else {}
    cfg = dict(type=name, lr=0.1, constructor="ParamwiseConstructor", paramwise_cfg=rules)
    optimizer = build_optimizer(model, cfg | (dict(backend="reference") if name == "Lion" else {}))
    assert len(optimizer.param_groups[0]["params"]) == (6 if rules else 2)
    before = model.backbone[0].weight.clone()
    for step in range(3):
        if step == 1:
            model.requires_grad_(True)
            if cure == "add_param_group":
                optimizer.add_param_group(dict(params=list(model.backbone.parameters())))
        model(torch.randn(2, 4), torch.ones(2, 1))["loss"].backward()
        optimizer.step()
    assert not torch.equal(model.backbone[0].weight, before)
    assert sum(len(group["params"]) for group in optimizer.param_groups) == 6


@pytest.mark.parametrize(
    ("name", "message"),
    [("AdamW", "parameter groups"), ("Lion", r"6 parameter groups.*constructor.*load_from without resume")],
)
def test_resuming_under_another_constructor_is_refused(name, message):
    model = toy.ToyRegressor()
    saved, current = (
        build_optim_wrapper(model, toy.wrapper(dict(type=name, lr=0.1, weight_decay=0.1), constructor=each))
        for each in ("DefaultOptimWrapperConstructor", "ParamwiseConstructor")
    )
    with pytest.raises(ValueError, match=message):
        current.load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (dict(norm_decay_mul=0), "Did you mean 'norm_decay_mult'"),
        (dict(custom_keys={"head": dict(wd_mult=0)}), "Did you mean 'decay_mult'"),
        (dict(layer_decay_rate=0.5), "layer_decay_rate has no effect.*ParamwiseConstructor"),
    ],
)
def test_our_script_warns_of_what_mmengines_constructor_passes_over(tmp_path, capsys, rules, message):
    settings = toy.settings(tmp_path, optim_wrapper=toy.wrapper(constructor=None, paramwise_cfg=rules))
    with pytest.warns(UserWarning, match=message):
        run_stock_config(Config(settings, format_python_code=False), resume=False, dry_run=True)
    assert "Lion 516 bytes" in capsys.readouterr().out


def test_the_lr_is_scaled_once_under_a_flexible_runner(tmp_path):
    hook, safe = dict(type="AutoScaleLRHook", base_batch_size=4), dict(type="SafeResumeHook")

    def first_lr(name, **others):
        settings = toy.settings(tmp_path / name, env_cfg={}, **others)
        runner = FlexibleRunner.from_cfg(Config(settings, format_python_code=False))
        runner.train()
        return runner.optim_wrapper.param_groups[0]["lr"]

    theirs = dict(enable=True, base_batch_size=4)
    assert (
        first_lr("ours", epochs=1, hooks=[hook]) == first_lr("theirs", epochs=1, auto_scale_lr=theirs) == 0.02
    )
    for name in ("ours", "theirs"):
        assert first_lr(name, epochs=2, hooks=[hook, safe], resume=True) == 0.02
    with pytest.raises(ConfigError, match="would both scale"):
        first_lr("both", hooks=[hook], auto_scale_lr=theirs)

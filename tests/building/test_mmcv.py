"""The real mmcv 1.x, as PixArt and Sana use it. ``make test-legacy`` provides it."""

import copy

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from torch import nn

import mmopt_plugin
from mmopt_plugin.building.hosts import OWN_OPTIMIZERS
from mmopt_plugin.errors import ConfigError

mmcv = pytest.importorskip("mmcv")
runner = pytest.importorskip("mmcv.runner", reason="needs mmcv 1.x")

CONFIG = """\
custom_imports = dict(imports=["mmopt_plugin"])
optimizer = dict(
    type="{name}", lr="1e-2", weight_decay=0.1, constructor="{constructor}",
    paramwise_cfg=dict(norm_decay_mult=0, custom_keys={{("2", "weight"): dict(lr_mult=2)}}),
)
auto_lr = dict(rule="sqrt", base_batch_size="64")
lr_schedule, lr_schedule_args, num_epochs = "cosine", dict(num_warmup_steps=2), 2
"""


def read(tmp_path, name="CAMEWrapper", constructor="MyOptimizerConstructor"):
    (tmp_path / "config.py").write_text(CONFIG.format(name=name, constructor=constructor))
    return mmcv.Config.fromfile(str(tmp_path / "config.py"))


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2, bias=False))


def trained(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.eye(4)).square().sum().backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    "build", [runner.build_optimizer, mmopt_plugin.build_optimizer], ids=["mmcv", "ours"]
)
@pytest.mark.parametrize(
    ("constructor", "count"), [("MyOptimizerConstructor", 5), ("ParamwiseConstructor", 3)]
)
@pytest.mark.parametrize("name", OWN_OPTIMIZERS)
def test_every_optimizer_equals_one_built_by_hand(tmp_path, name, constructor, count, build, no_cpu_kernels):
    cfg, model = read(tmp_path, name, constructor), network()
    by_hand, before = copy.deepcopy(model), copy.deepcopy(cfg.optimizer)
    optimizer = build(model, cfg.optimizer)
    if (name, constructor) == ("CautiousMuon", "ParamwiseConstructor"):
        count += 1  # the first layer's matrix goes to Muon, and its bias to AdamW
    assert (type(optimizer), len(optimizer.param_groups), cfg.optimizer) == (
        OWN_OPTIMIZERS[name],
        count,
        before,
    )

    extras = ({}, dict(weight_decay=0.0), dict(lr=0.02))
    groups = [dict(extra, params=layer.parameters()) for layer, extra in zip(by_hand, extras, strict=True)]
    expected = trained(by_hand, OWN_OPTIMIZERS[name](groups, lr=0.01, weight_decay=0.1))
    torch.testing.assert_close(trained(model, optimizer), expected, rtol=0, atol=0)


def test_the_three_calls_with_an_mmcv_config(tmp_path):
    cfg, model = read(tmp_path), mmcv.parallel.MMDataParallel(network())
    ratio = mmopt_plugin.auto_scale_lr(256, cfg.optimizer, **cfg.auto_lr)
    optimizer = mmopt_plugin.build_optimizer(model, cfg.optimizer)
    scheduler = mmopt_plugin.build_lr_scheduler(cfg, optimizer, range(5), ratio)
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [0.01] * 4 + [0.02]


@pytest.mark.parametrize(
    "build", [runner.build_optimizer, mmopt_plugin.build_optimizer], ids=["mmcv", "ours"]
)
def test_mmcvs_own_constructor_and_scoped_names(build):
    cfg = mmcv.ConfigDict(type="mmopt_plugin.Lion", lr=0.1, constructor="DefaultOptimizerConstructor")
    optimizer = build(network(), cfg)
    assert (type(optimizer), len(optimizer.param_groups)) == (mmopt_plugin.Lion, 1)


@pytest.mark.parametrize("name", ["CAMEWraper", "unknown.CAMEWrapper"])
def test_a_misspelt_name(tmp_path, name):
    with pytest.raises(ConfigError, match="Did you mean 'CAMEWrapper'"):
        runner.build_optimizer(network(), read(tmp_path, name).optimizer)


def test_both_hosts_in_one_process():
    model, cfg = network(), dict(type="Lion", lr=0.1)
    ours = dict(constructor="ParamwiseConstructor", paramwise_cfg=dict(bias_lr_mult=2))
    from_mmcv = runner.build_optimizer(model, dict(cfg, **ours))
    from_mmengine = build_optim_wrapper(model, dict(optimizer=cfg, **ours)).optimizer
    assert type(from_mmcv) is type(from_mmengine) is mmopt_plugin.Lion
    assert from_mmcv.state_dict() == from_mmengine.state_dict()

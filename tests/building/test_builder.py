"""``build_optimizer``: any optimizer, from values as people write them."""

import copy
import inspect
import logging
import pickle

import came_pytorch
import pytest
import torch
from mmengine import Config, ConfigDict
from mmengine.optim import build_optim_wrapper
from torch import nn

import mmopt_plugin
from mmopt_plugin import build_optimizer
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.optimizers import OPTIMIZERS

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")


def settings_of(optimizer):
    return [dict(group, params=None) for group in optimizer.param_groups]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_of_ours_from_its_own_defaults_written_as_text(name):
    model = nn.Linear(2, 2, bias=False)
    direct = getattr(mmopt_plugin, name)([dict(params=model.parameters(), name="weight")], lr=1e-4)
    arguments = inspect.signature(type(direct)).parameters
    as_text = {key: str(value) for key, value in direct.defaults.items() if key in arguments}
    built = build_optimizer(model, dict(type=f"mmopt_plugin.{name}", **as_text))
    assert type(built) is type(direct)
    if name == "CautiousMuon":  # a constructor writes each weight's role as settings
        assert direct.param_groups[0].pop("param_roles") == [[False, 1]]
        direct.param_groups[0].update(use_muon=False, split=1)
    assert settings_of(built) == settings_of(direct)


@pytest.mark.parametrize(
    ("cls", "written", "meant"),
    [
        (
            torch.optim.AdamW,
            dict(lr="1e-4", betas=["0.9", 0.95], eps="1E-10", amsgrad="true", foreach="None"),
            dict(lr=1e-4, betas=(0.9, 0.95), eps=1e-10, amsgrad=True),
        ),
        (torch.optim.Adam, dict(betas="(0, 0.9)", fused="false"), dict(betas=(0.0, 0.9), fused=False)),
        (
            torch.optim.SGD,
            dict(lr=" 1 ", momentum="0.9", nesterov="yes"),
            dict(lr=1, momentum=0.9, nesterov=True),
        ),
        (torch.optim.Rprop, dict(step_sizes=["1e-6", "50"]), dict(step_sizes=(1e-6, 50))),
        (torch.optim.Adagrad, dict(initial_accumulator_value="1e-1"), dict(initial_accumulator_value=0.1)),
        (
            torch.optim.LBFGS,
            dict(max_iter="64", line_search_fn="strong_wolfe"),
            dict(max_iter=64, line_search_fn="strong_wolfe"),
        ),
        (came_pytorch.CAME, dict(lr="2e-5", eps=["1e-30", "1e-16"]), dict(lr=2e-5)),
        (
            mmopt_plugin.Lion8bit,
            dict(block_size=64.0, min_8bit_size="1e3"),
            dict(block_size=64, min_8bit_size=1000),
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_written_values_train_like_the_ones_meant(cls, written, meant):
    models = [nn.Linear(2, 2)]
    models.append(copy.deepcopy(models[0]))
    name = "CAMEUpstream" if cls is came_pytorch.CAME else cls.__name__
    built, direct = (
        build_optimizer(models[0], dict(type=name, **written)),
        cls(models[1].parameters(), **meant),
    )
    assert built.defaults == direct.defaults
    for model, optimizer in zip(models, (built, direct), strict=True):

        def closure(model=model):
            model.zero_grad()
            loss = model(torch.ones(2)).square().sum()
            loss.backward()
            return loss

        optimizer.step(closure)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [dict, ConfigDict, Config])
def test_the_config_is_left_unchanged_and_builds_twice(kind):
    written = dict(type="AdamW", lr="1e-4", paramwise_cfg=dict(custom_keys={"bias": dict(lr_mult="2")}))
    cfg, model = kind(copy.deepcopy(written)), nn.Linear(2, 2)
    first, second = build_optimizer(model, cfg), build_optimizer(model, cfg)
    assert dict(cfg.items()) == written
    assert [g["lr"] for g in first.param_groups] == [g["lr"] for g in second.param_groups] == [1e-4, 2e-4]


def test_an_optimizer_without_weight_decay_gets_none():
    model = nn.Linear(2, 2)
    model.zero_weight_decay = "bias"
    groups = build_optimizer(model, dict(type="Rprop", paramwise_cfg=dict(bias_decay_mult=0))).param_groups
    assert ["weight_decay" in group for group in groups] == [False, False]


def test_a_built_optimizer_is_an_ordinary_one():
    model = nn.Linear(2, 2)
    optimizer = build_optimizer(model, dict(type="SGD", lr=0.1))
    assert settings_of(pickle.loads(pickle.dumps(optimizer))) == settings_of(optimizer)
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group(dict(params=[model.weight]))


def test_a_class_that_passes_its_keywords_on():
    class Wrapper(torch.optim.AdamW):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    cfg = dict(type=Wrapper, eps="1e-10", paramwise_cfg=dict(bias_decay_mult=2))
    bias = build_optimizer(nn.Linear(2, 2), cfg).param_groups[1]
    assert (bias["eps"], bias["weight_decay"]) == (1e-10, 0.02)


def test_another_projects_constructor():
    cfg = dict(type="Lion", lr="1e-4", constructor="DefaultOptimWrapperConstructor")
    optimizer = build_optimizer(nn.Linear(2, 2), dict(cfg, paramwise_cfg=dict(bias_lr_mult=2)))
    assert type(optimizer) is mmopt_plugin.Lion
    assert [group["lr"] for group in optimizer.param_groups] == [1e-4, 2e-4]


def test_a_summary_is_logged(caplog):
    with caplog.at_level(logging.INFO, "mmopt_plugin"):
        build_optimizer(nn.Linear(3, 2), dict(type="SGD", lr=2e-6))
    assert "SGD with 2 parameter group(s)" in caplog.text and "2e-06" in caplog.text


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (dict(type="CAMEWraper"), "optimizer.type: .*Did you mean 'CAMEWrapper'"),
        (dict(type="adamw"), "Did you mean 'AdamW'"),
        (dict(type="mmopt_plugin.Lyon"), "Did you mean 'Lion'"),
        (dict(type="os"), "unknown optimizer 'os'"),
        (dict(type="Lion."), "Did you mean 'Lion'"),
        (dict(type=""), "unknown optimizer ''"),
        (dict(type=None), "optimizer.type must name an optimizer"),
        (dict(Type="Lion"), "Did you mean 'type'"),
        (dict(lr=1), "optimizer.type is missing"),
        (dict(type="AdamW", lr="1,0e-4"), r"optimizer.lr .*Did you mean 1\.0e-4"),
        (dict(type="AdamW", lr=(1, 0e-4)), "optimizer.lr must be one value"),
        (dict(type="AdamW", lr=True), "optimizer.lr must be a finite number"),
        (dict(type="AdamW", lr=-1), "AdamW.*'lr': -1"),
        (dict(type="AdamW", betas=[0.9, "x"]), r"optimizer.betas\[1\]"),
        (dict(type="AdamW", amsgrad="maybe"), "optimizer.amsgrad must be true or false"),
        (dict(type="AdamW", wieght_decay=0), "Did you mean 'weight_decay'"),
        (dict(type="AdamW", paramwise=None), "Did you mean 'paramwise_cfg'"),
        (dict(type="AdamW", constructor="ParamwiseConstructer"), "Did you mean 'ParamwiseConstructor'"),
        (dict(type="CAMEWrapper"), "CAMEWrapper.*lr"),
        (dict(type="CAMEWrapper", lr=1, betas=[0.9, 0.99]), "betas"),
        (dict(type="Lion8bit", block_size="6.4"), "optimizer.block_size must be a whole number"),
        (dict(type="ZeroRedundancyOptimizer", optimizer_type="Lyon"), "optimizer_type: .*'Lion'"),
        (dict(type="ZeroRedundancyOptimizer", optimizer_type="Lion"), "needs a process group"),
        ("AdamW", "optimizer must be a dict"),
    ],
)
def test_mistakes_name_the_key_and_the_nearest_spelling(cfg, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(nn.Linear(2, 2), cfg)


@pytest.mark.parametrize("constructor", ["MyOptimizerConstructor", "ParamwiseConstructor"])
def test_the_wrappers_settings_are_converted_too(constructor):
    cfg = dict(
        optimizer=dict(type="SGD", lr="1e-4"), accumulative_counts="4", clip_grad=dict(max_norm="1e-2")
    )
    wrapper = build_optim_wrapper(nn.Linear(2, 2), dict(cfg, constructor=constructor))
    assert (wrapper._accumulative_counts, wrapper.clip_grad_kwargs) == (4, dict(max_norm=0.01))
    assert wrapper.get_lr()["lr"][0] == 1e-4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (dict(accumulative_count=2), "Did you mean 'accumulative_counts'"),
        (dict(clip_grad=dict(maxnorm=1)), "Did you mean 'max_norm'"),
        (dict(type="OptimWraper"), "Did you mean 'OptimWrapper'"),
        (dict(optimizer=dict(type="SGD", paramwise_cfg={})), "paramwise_cfg belongs one level up"),
    ],
)
def test_mistakes_in_optim_wrapper(mistake, message):
    cfg = dict(optimizer=dict(type="SGD", lr=1), constructor="ParamwiseConstructor")
    with pytest.raises(ConfigError, match=message):
        build_optim_wrapper(nn.Linear(2, 2), {**cfg, **mistake})


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (dict(type="AdamW", betas=(0.9, 0.999, 0.9999)), "optimizer.betas: AdamW takes 2 values"),
        (dict(type="CAMEUpstream", lr=1e-4, betas=(0.9, 0.999)), "optimizer.betas: CAME takes 3 values"),
        (dict(type="CAMEUpstream", lr=1e-4, eps=1e-8), "optimizer.eps: CAME takes 2 values"),
        (
            dict(type="Lion", paramwise_cfg=dict(custom_keys=dict(w=dict(weight_decay_mult=0)))),
            "'decay_mult'",
        ),
        (dict(type="Lion", paramwise_cfg=dict(custom_keys=dict(w=dict(lr_multiplier=0)))), "'lr_mult'"),
    ],
)
def test_mistakes_that_would_show_only_in_training_are_refused(cfg, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(nn.Linear(2, 2), cfg)


def test_a_delete_key_that_the_host_left_behind_is_no_setting():
    rules = dict(_delete_=True, custom_keys=dict(_delete_=True, bias=dict(_delete_=True, lr_mult=2)))
    optimizer = build_optimizer(nn.Linear(2, 2), dict(_delete_=True, type="SGD", lr=0.1, paramwise_cfg=rules))
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.2]
    assert "_delete_" not in optimizer.param_groups[1]


def test_values_are_converted_for_a_class_whose_annotations_name_unknown_types():
    class Theirs(torch.optim.SGD):
        def __init__(self, params, flag=None, name=None, pair=(True, True)):
            super().__init__(params)
            self.given = flag, name, pair

    Theirs.__init__.__annotations__ = dict(flag="bool | Missing", name="str | Missing")
    optimizer = build_optimizer(nn.Linear(2, 2), dict(type=Theirs, flag="no", name="8", pair="(true, false)"))
    assert optimizer.given == (False, "8", (True, False))

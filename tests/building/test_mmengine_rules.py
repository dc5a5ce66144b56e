"""``paramwise_cfg.rules="mmengine"``, against mmengine's own constructor."""

import copy
import random

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.optim.optimizer import default_constructor
from torch import nn

from mmopt_plugin import build_optimizer
from mmopt_plugin.building.paramwise_options import MULTIPLIERS

NAMES = ["backbone", "head", "norm", "conv", "conv_offset", "bias_net", "a"]
KEYS = [*NAMES, "bias", ".bias", "weight", ".token", "head.norm", "n", "o", ""]


class LayerNorm2d(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))


LEAVES = [
    *(lambda: nn.Linear(2, 2), lambda: nn.Conv2d(2, 2, 1), lambda: nn.Conv2d(2, 2, 1, groups=2)),
    *(lambda: nn.BatchNorm2d(2), lambda: nn.InstanceNorm1d(2, affine=True), lambda: nn.GroupNorm(1, 2)),
    *(lambda: nn.LayerNorm(2), lambda: nn.RMSNorm(2), LayerNorm2d, nn.PReLU),
    lambda: nn.MultiheadAttention(2, 1),
]


def random_module(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)().requires_grad_(rng.random() > 0.1)
    module = nn.Module()
    for name in rng.sample(NAMES, 3):
        module.add_module(name, random_module(rng, rng.randrange(depth)))
    module.token = nn.Parameter(torch.ones(rng.choice([(2,), (1, 2)])))
    module.zero_weight_decay = "token" if rng.random() < 0.05 else None
    return module


def random_rules(rng):
    def some(options):
        return {key: rng.choice(values) for key, values in options.items() if rng.random() < 0.4}

    entry = dict(lr_mult=[0, 0.1, 3], decay_mult=[0, 0.3], momentum=[0.5], weight_decay=[7.0])
    rules = some(dict.fromkeys(MULTIPLIERS, (0, 0.2, 2)))
    return rules | some(dict(custom_keys=[{key: some(entry) for key in rng.sample(KEYS, 3)}] * 2))


def settings(model, constructor, rules, **optimizer):
    optimizer = optimizer or dict(type="SGD", lr=0.5, weight_decay=0.1)
    cfg = dict(optimizer=optimizer, constructor=constructor, paramwise_cfg=copy.deepcopy(rules))
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return {
        names[id(parameter)]: (group["lr"], group["weight_decay"], group.get("momentum"))
        for group in build_optim_wrapper(model, cfg).optimizer.param_groups
        for parameter in group["params"]
    }


@pytest.fixture(autouse=True)
def quiet_oracle(monkeypatch):
    monkeypatch.setattr(default_constructor, "print_log", lambda *args, **kwargs: None)


@pytest.mark.filterwarnings("ignore:.*matches no parameter")
def test_random_models_and_configs(caplog):
    differences = 0
    for seed in range(150):
        rng = random.Random(seed)
        model, rules = random_module(rng, 3), random_rules(rng)
        if seed % 3 == 0:
            model.tied = nn.Linear(2, 2)
            model.tied.weight, rules["bypass_duplicate"] = model.token, True
        theirs = settings(model, "DefaultOptimWrapperConstructor", rules)
        caplog.clear()
        assert settings(model, "ParamwiseConstructor", dict(rules, rules="mmengine")) == theirs, seed
        one_each = settings(model, "MyOptimizerConstructor", dict(rules, rules="mmengine"))
        assert one_each.items() >= theirs.items(), seed
        assert "than mmengine's" not in caplog.text

        ours = settings(model, "ParamwiseConstructor", rules)
        differs = not ours.items() <= theirs.items()
        assert caplog.text.count("than mmengine's") == differs, seed
        differences += differs
    assert 20 < differences < 140


def test_the_line_counts_fcos_norm_biases_and_can_be_switched_off(caplog):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.GroupNorm(1, 2))
    rules = dict(bias_lr_mult=2, bias_decay_mult=0)
    ours = settings(model, "ParamwiseConstructor", rules)
    assert "1 of 4 tensors" in caplog.text
    assert "1.bias has weight_decay=0.1 here, and 0.0 there" in caplog.text
    caplog.clear()
    assert settings(model, "ParamwiseConstructor", dict(rules, rules="mmopt_plugin")) == ours
    assert "mmengine" not in caplog.text


def test_a_default_decay_is_not_multiplied():
    model, rules, adamw = nn.Linear(2, 2), dict(flat_decay_mult=0), dict(type="AdamW", lr=0.1)
    with pytest.warns(UserWarning, match="set optimizer.weight_decay"):
        ours = settings(model, "ParamwiseConstructor", dict(rules, rules="mmengine"), **adamw)
    assert ours == settings(model, "DefaultOptimWrapperConstructor", rules, **adamw)


@pytest.mark.parametrize("typo", [dict(_delete=True), dict(custom_keys={"bias": dict(wd_mult=0, lr_mult=2)})])
def test_a_typo_that_mmengine_passes_over_is_a_warning(typo):
    model = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="unknown key .* no effect"):
        ours = settings(model, "ParamwiseConstructor", dict(typo, rules="mmengine"))
    assert ours == settings(model, "DefaultOptimWrapperConstructor", typo)


def test_pixarts_own_exemptions_are_not_compared(caplog):
    model = nn.Linear(2, 2)
    model.zero_weight_decay = "bias"
    build_optimizer(model, dict(type="Lion", weight_decay=0.1))
    assert "mmengine's" not in caplog.text

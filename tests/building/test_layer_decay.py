"""``paramwise_cfg.layer_decay_rate``."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mmopt_plugin import ConfigError, build_optimizer
from mmopt_plugin.building.builder import build_with_table


def config(constructor="ParamwiseConstructor", **rules):
    return dict(type="SGD", lr=1.0, constructor=constructor, paramwise_cfg={"layer_decay_rate": 0.5, **rules})


def halvings(model, cfg):
    """How many times each parameter's lr was halved."""
    lrs = {id(p): group["lr"] for group in build_optimizer(model, cfg).param_groups for p in group["params"]}
    return {name: -math.log2(lrs[id(p)]) for name, p in model.named_parameters()}


def linear(width=4):
    return nn.Linear(width, width, bias=False)


def stack(count, width=4):
    return nn.ModuleList(nn.ModuleDict(dict(fc=linear(width))) for _ in range(count))


def vit():
    model = nn.ModuleDict(dict(first=linear(), blocks=stack(11), last=linear()))
    model.cls_token = nn.Parameter(torch.ones(4))
    return model


@pytest.mark.parametrize("constructor", ["MyOptimizerConstructor", "ParamwiseConstructor"])
def test_before_within_and_after_the_stack(constructor):
    blocks = {f"blocks.{i}.fc.weight": 11 - i for i in range(11)}
    expected = {"cls_token": 12, "first.weight": 12, **blocks, "last.weight": 0}
    assert halvings(vit(), config(constructor)) == expected


def test_it_multiplies_other_rules_and_shows_in_the_table():
    cfg = config(custom_keys={"blocks.10": dict(lr_mult=4)}, rules="mmengine")
    assert halvings(vit(), cfg)["blocks.10.fc.weight"] == -1
    assert "custom_keys['blocks.10'] x layer_decay_rate (depth 11)" in build_with_table(vit(), cfg)[1]


def test_wrapped_blocks_and_a_flat_sequence():
    block = nn.TransformerEncoderLayer
    model = nn.Sequential(linear(), block(4, 1, 4), checkpoint_wrapper(block(4, 1, 4)), linear())
    found = {(name[0], count) for name, count in halvings(model, config()).items()}
    assert found == {("0", 3), ("1", 2), ("2", 1), ("3", 0)}


def test_the_models_own_method_decides():
    model = vit()
    model.get_layer_depth = lambda name: (1 if name.startswith("last") else 3, 4)
    assert {name: n for name, n in halvings(model, config()).items() if n} == {"last.weight": 2}
    model.get_layer_depth = lambda name: 3
    with pytest.raises(ConfigError, match=r"must return \(depth, count\), got 3"):
        halvings(model, config())


@pytest.mark.parametrize(
    ("name", "arguments", "inputs"),
    [
        ("PixArtTransformer2DModel", {}, {"pos_embed", "adaln_single", "caption_projection"}),
        (
            "SanaTransformer2DModel",
            dict(num_cross_attention_heads=2, cross_attention_head_dim=4),
            {"patch_embed", "time_embed", "caption_projection", "caption_norm"},
        ),
    ],
)
def test_diffusers_transformers(name, arguments, inputs):
    cls = getattr(pytest.importorskip("diffusers"), name)
    sizes = dict(num_attention_heads=2, attention_head_dim=4, cross_attention_dim=8, caption_channels=8)
    found = halvings(cls(num_layers=3, sample_size=8, **sizes, **arguments), config())
    by_part = {(".".join(n.split(".")[: 1 + n.startswith("transformer_b")]), k) for n, k in found.items()}
    assert by_part == {
        *((part, 4) for part in inputs),
        *((f"transformer_blocks.{i}", 3 - i) for i in range(3)),
        *(("scale_shift_table", 0), ("proj_out", 0)),
    }


def test_several_stacks_must_be_named():
    model = nn.ModuleDict(dict(encoder=stack(2), bridge=linear(), decoder=stack(1), last=linear()))
    with pytest.raises(ConfigError, match=r"\['encoder', 'decoder'\].*layer_blocks.*get_layer_depth"):
        halvings(model, config())
    assert list(halvings(model, config(layer_blocks=["encoder", "decoder"])).values()) == [3, 2, 2, 1, 0]
    assert list(halvings(model, config(layer_blocks="encoder")).values()) == [2, 1, 0, 0, 0]


def test_stages_are_not_taken_for_blocks():
    model = nn.ModuleDict(dict(stages=nn.ModuleList([stack(2), stack(3, width=8)])))
    with pytest.raises(ConfigError, match=r"\['stages.0', 'stages.1'\]"):
        halvings(model, config())


@pytest.mark.parametrize(
    ("model", "rules", "message"),
    [
        (linear(), {}, "no stack .*get_layer_depth"),
        (vit(), dict(layer_blocks="blcks"), "Did you mean 'blocks'"),
        (vit(), dict(layer_decay_rate=75), "at most 1"),
        (vit(), dict(layer_decay_rate=None, layer_blocks="blocks"), "without layer_decay_rate"),
        (vit(), dict(decay_rate=0.7, rules="mmengine"), "'decay_rate'.*that config's constructor"),
        (vit(), dict(num_layers=12), "'num_layers'.*that config's constructor"),
    ],
)
def test_mistakes_are_named(model, rules, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(model, config(**rules))

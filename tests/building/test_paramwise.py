"""The parameter-wise rules, through both constructors."""

import functools

import pytest
import torch
from mmengine.optim import DefaultOptimWrapperConstructor
from support.one_process import group_of_one
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel

from mmopt_plugin import build_optimizer
from mmopt_plugin.building.builder import build_with_table
from mmopt_plugin.errors import ConfigError

BOTH = ["MyOptimizerConstructor", "ParamwiseConstructor"]


def config(constructor=BOTH[1], **paramwise_cfg):
    return dict(type="SGD", lr=1.0, weight_decay=1.0, constructor=constructor, paramwise_cfg=paramwise_cfg)


def by_name(model, optimizer):
    """``name -> (lr, weight_decay)``, which here are the multipliers."""
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    return {
        name: (groups[id(p)]["lr"], groups[id(p)]["weight_decay"]) for name, p in model.named_parameters()
    }


def changed(model, cfg):
    return {
        name: pair for name, pair in by_name(model, build_optimizer(model, cfg)).items() if pair != (1, 1)
    }


def hand_written(class_name, shape=(4,), base=nn.Module, **children):
    module = type(class_name, (base,), {})(*[4, 4] * (base is nn.Linear))
    if shape:
        module.weight = nn.Parameter(torch.ones(shape))
    for name, child in children.items():
        module.add_module(name, child)
    return module


NORMS = [
    *(nn.BatchNorm2d(4), nn.SyncBatchNorm(4), nn.InstanceNorm1d(4, affine=True)),
    *(nn.GroupNorm(2, 4), nn.LayerNorm([4, 4]), nn.RMSNorm(4)),
    *(hand_written(name) for name in ("RMSNorm", "T5LayerNorm", "LayerNorm2d", "RMSnorm", "ChannelNorm")),
]
NOT_NORMS = [
    hand_written("AdaLayerNormZero", shape=None, linear=nn.Linear(4, 8)),
    hand_written("NormedLinear", shape=None, base=nn.Linear),
    hand_written("NormalPrior"),
    hand_written("PreNormBlock", mlp=nn.Linear(4, 4)),
    hand_written("WeightNormHead", shape=(4, 4)),
]


@pytest.mark.parametrize("layer", NORMS + NOT_NORMS, ids=lambda layer: type(layer).__name__)
def test_what_counts_as_a_norm(layer):
    expected = {name: (1, 0.5) for name, _ in layer.named_parameters() if layer in NORMS}
    assert changed(layer, config(norm_decay_mult=0.5)) == expected


def test_diffusers_norms():
    norms = pytest.importorskip("diffusers.models.normalization")
    model = nn.ModuleDict(dict(rms=norms.RMSNorm(4, 1e-6), ada=norms.AdaLayerNormContinuous(4, 4)))
    assert set(changed(model, config(norm_decay_mult=0))) == {
        "rms.weight",
        "ada.norm.weight",
        "ada.norm.bias",
    }


@pytest.mark.parametrize("constructor", BOTH)
def test_bias_rules_reach_attention_but_not_norms(constructor):
    model = nn.ModuleDict(dict(attn=nn.MultiheadAttention(4, 2), norm=nn.LayerNorm(4)))
    assert changed(model, config(constructor, bias_lr_mult=2, bias_decay_mult="0")) == {
        "attn.in_proj_bias": (2, 0),
        "attn.out_proj.bias": (2, 0),
    }


@pytest.mark.parametrize(
    "paramwise_cfg",
    [
        dict(dwconv_decay_mult=0.3),
        dict(flat_decay_mult=0.4),
        dict(dwconv_decay_mult=0.3, flat_decay_mult=0.4, bias_lr_mult=2),
        dict(norm_decay_mult=0.1, bias_decay_mult=0.2, dwconv_decay_mult=0.3, flat_decay_mult=0.4),
        dict(custom_keys={"0.": dict(lr_mult=2, decay_mult=3), "0.bias": dict(lr_mult=4, decay_mult=5)}),
        dict(
            custom_keys={"0.weight": dict(lr_mult=2), ".weight": dict(lr_mult=3), ".token": dict(lr_mult=4)}
        ),
        dict(custom_keys={"eig": dict(lr_mult=2), "ght": dict(lr_mult=3)}),
    ],
)
def test_agrees_with_mmengines_own_constructor(paramwise_cfg):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.Conv2d(4, 8, 1), nn.PReLU())
    model.token = nn.Parameter(torch.zeros(4))
    oracle = DefaultOptimWrapperConstructor(
        dict(optimizer=dict(type="SGD", lr=1.0, weight_decay=1.0)), paramwise_cfg
    )
    assert by_name(model, build_optimizer(model, config(**paramwise_cfg))) == by_name(
        model, oracle(model).optimizer
    )


def test_the_offsets_of_a_deformable_convolution():
    base = type("ModulatedDeformConv2d", (nn.Module,), {})  # mmcv's needs compiled operators
    dcn = hand_written("Pack", (4, 4, 3, 3), base, conv_offset=nn.Conv2d(4, 27, 3))
    model = nn.ModuleDict(dict(dcn=dcn, conv_offset=nn.Conv2d(4, 8, 1)))
    assert changed(model, config(dcn_offset_lr_mult=0.1, bias_lr_mult=2, flat_decay_mult=0)) == {
        "dcn.conv_offset.weight": (0.1, 1),
        "dcn.conv_offset.bias": (0.1, 1),
        "conv_offset.bias": (2, 0),
    }


def eleven_blocks():
    return nn.ModuleDict(dict(blocks=nn.ModuleList(nn.Linear(2, 2) for _ in range(11))))


@pytest.mark.parametrize("declared", ["bias", ["bias"], {"bias", "blocks"}])
def test_zero_weight_decay_stays_inside_its_module(declared):
    model = eleven_blocks()
    model.blocks[1].zero_weight_decay = declared
    assert changed(model, config()) == {"blocks.1.bias": (1, 0)}


def test_a_pairs_path_matches_whole_components():
    cfg = config(custom_keys={("blocks.1", "weight"): dict(lr_mult=3)})
    assert changed(eleven_blocks(), cfg) == {"blocks.1.weight": (3, 1)}
    assert changed(nn.Sequential(eleven_blocks()), cfg) == {"0.blocks.1.weight": (3, 1)}


@pytest.mark.parametrize("constructor", BOTH)
def test_a_custom_key_replaces_one_field_and_multiplies_the_base(constructor):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].zero_weight_decay = "bias"
    keys = {"0.bias": dict(lr_mult=3), "1.bias": dict(decay_mult=5)}
    cfg = config(constructor, bias_lr_mult=2, bias_decay_mult=0.5, custom_keys=keys)
    assert changed(model, cfg) == {"0.bias": (3, 0.5), "1.bias": (2, 5)}


@pytest.mark.parametrize(("constructor", "winner"), list(zip(BOTH, [3, 2], strict=True)))
def test_which_key_wins(constructor, winner):
    keys = {"0.weight": dict(lr_mult=2), "weight": dict(lr_mult=3, decay_mult=4)}
    assert changed(nn.Sequential(nn.Linear(2, 2)), config(constructor, custom_keys=keys)) == {
        "0.weight": (winner, 4)
    }


def test_other_fields_are_converted_and_copied_into_the_group():
    cfg = config(custom_keys={"bias": dict(momentum="9e-1", name="biases")})
    weights, biases = build_optimizer(nn.Linear(2, 2), cfg).param_groups
    assert (weights["momentum"], biases["momentum"], biases["name"]) == (0, 0.9, "biases")


def test_the_two_layouts_with_frozen_and_tied_weights():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].bias.requires_grad = False
    model[2].weight = model[1].weight
    names = {p: name for name, p in model.named_parameters()}

    def layout(constructor):
        groups = build_optimizer(model, config(constructor, bias_lr_mult=2, bias_decay_mult=1)).param_groups
        return [[names[p] for p in group["params"]] for group in groups], groups

    one_each, groups = layout(BOTH[0])
    assert one_each == [[name] for name in names.values()]
    assert [group.get("requires_grad") for group in groups] == [None, False, None, None, None]
    assert layout(BOTH[1])[0] == [["0.weight", "1.weight"], ["1.bias", "2.bias"]]


def test_rules_start_from_the_optimizers_defaults():
    model = nn.Linear(2, 2)
    cfg = dict(type="AdamW", paramwise_cfg=dict(bias_lr_mult=2, bias_decay_mult=0.5))
    assert by_name(model, build_optimizer(model, cfg)) == {"weight": (1e-3, 1e-2), "bias": (2e-3, 5e-3)}


def test_wrappers_are_unwrapped_by_type(tmp_path):
    inner = nn.Linear(2, 2)
    inner.zero_weight_decay = "bias"
    model = nn.ModuleDict(dict(module=checkpoint_wrapper(inner), head=torch.compile(nn.Linear(2, 2))))
    cfg = config(BOTH[0], custom_keys={"head.weight": dict(lr_mult=2), "module.weight": dict(lr_mult=3)})
    with group_of_one():
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model))
        groups = build_optimizer(wrapped, cfg).param_groups
        assert build_with_table(wrapped, cfg)[1] == build_with_table(model, cfg)[1]
    assert [(g["lr"], g["weight_decay"]) for g in groups] == [(3, 1), (1, 0), (2, 1), (1, 1)]


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(11)))


@pytest.mark.parametrize("constructor", BOTH)
@pytest.mark.parametrize("declared", [{0.1: ["3.weight"]}, {"1e-1": ("3.weight",)}, {"0.1": "3.weight"}])
def test_lr_scale(constructor, declared):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    model.lr_scale = declared
    assert changed(model, config(constructor)) == {"3.weight": (0.1, 1)}
    assert "lr_scale" in build_with_table(model, config(constructor))[1]


@pytest.mark.parametrize("constructor", BOTH)
def test_lr_scale_stays_in_its_module_and_ranks_below_custom_keys(constructor):
    model = blocks()
    model[1].lr_scale, model[2].lr_scale, model[3].lr_scale = {3: ["0."]}, {3: ["bias"]}, None
    model[1].zero_weight_decay = "weight"
    assert changed(model, config(constructor, custom_keys={"2.0": dict(lr_mult=5)})) == {
        **{"1.0.weight": (3, 0), "1.0.bias": (3, 1)},
        **{"2.0.weight": (5, 1), "2.0.bias": (5, 1)},
    }
    with_bias_rule = changed(model, config(constructor, bias_lr_mult=2))
    assert (with_bias_rule["1.0.bias"], with_bias_rule["10.0.bias"]) == ((3, 1), (2, 1))


@pytest.mark.parametrize(("constructor", "winner"), [(BOTH[0], 3), (BOTH[1], 2)])
def test_overlapping_keys_of_lr_scale(constructor, winner):
    model = nn.Linear(2, 2)
    model.lr_scale = {2: ["weight"], 3: ["w"]}
    assert changed(model, config(constructor)) == {"weight": (winner, 1)}


@pytest.mark.parametrize("declared", [{"fast": ["bias"]}, {-1: ["bias"]}, {"bias": 0.1}, {0.1: [3]}])
def test_a_bad_lr_scale_is_named(declared):
    model = blocks()
    model[4].lr_scale = declared
    with pytest.raises(ConfigError, match=r"4\.lr_scale\["):
        build_optimizer(model, config())


@pytest.mark.parametrize(
    ("declared", "message"), [({2: ["hed"]}, "'hed' matches no"), (0.5, "sets no learning")]
)
def test_an_lr_scale_without_effect_is_named(declared, message, caplog):
    model = nn.Linear(2, 2)
    model.lr_scale = declared
    with pytest.warns(UserWarning, match=message):
        assert changed(model, config()) == {}
    assert caplog.text.count(message) == 1


def test_a_key_that_matches_nothing_is_named(caplog):
    with pytest.warns(UserWarning, match="'hed' matches no parameter"):
        build_optimizer(nn.Linear(2, 2), config(custom_keys={"hed": dict(lr_mult=2)}))
    assert caplog.text.count("'hed' matches no parameter") == 1


@pytest.mark.parametrize(
    ("paramwise_cfg", "message"),
    [
        (dict(norm_decay_mul=0), "'norm_decay_mul'. Did you mean 'norm_decay_mult'"),
        (dict(custom_keys={"bias": dict(lr_mul=2)}), "'lr_mul'. Did you mean 'lr_mult'"),
        (dict(custom_keys={"bias": dict(momentun=0.9)}), "Did you mean 'momentum'"),
        (dict(custom_keys={"bias": 0.1}), r"custom_keys\['bias'\] must be a dict"),
        (dict(custom_keys={0: dict(lr_mult=2)}), "must be a string"),
        (dict(custom_keys=["bias"]), "custom_keys must be a dict"),
        (dict(bias_lr_mult=-1), "bias_lr_mult must be at least 0"),
    ],
)
def test_mistakes_are_named(paramwise_cfg, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(nn.Linear(2, 2), config(**paramwise_cfg))


def test_the_report_and_the_optimizer_on_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(1000, 1000), nn.LayerNorm(1000), nn.Linear(1, 7, bias=False))
    model[2].requires_grad_(False)
    cfg = dict(config(norm_decay_mult=0, custom_keys={"0.bias": dict(lr_mult=0.5)}), lr="2e-6")
    assert [" ".join(line.split()) for line in build_with_table(model, cfg)[1].splitlines()[1:]] == [
        "1 1,000,000 2e-06 1 base values 0.weight",
        "1 1,000 1e-06 1 custom_keys['0.bias'] 0.bias",
        "2 2,000 2e-06 0 norm_decay_mult 1.weight, 1.bias",
        "1 7 - - frozen 2.weight",
    ]
    optimizer = build_optimizer(model, cfg)
    assert (type(optimizer), len(optimizer.param_groups)) == (torch.optim.SGD, 3)
    assert (optimizer.defaults["lr"], optimizer.defaults["weight_decay"]) == (2e-6, 1.0)


@pytest.mark.parametrize("name", ["AdamW", "CAMEWrapper"])
@pytest.mark.parametrize("constructor", BOTH)
def test_the_work_grows_linearly_with_the_number_of_tensors(constructor, name):
    """Quadratic duplicate checks show in how often parameters are hashed, which no clock disturbs."""
    hashes = 0

    class Counted(nn.Parameter):
        def __hash__(self):
            nonlocal hashes
            hashes += 1
            return id(self)

    model = nn.ParameterList(Counted(torch.zeros(2)) for _ in range(500))
    build_optimizer(model, dict(config(constructor), type=name))
    assert 0 < hashes <= 10 * len(model)


def test_fsdp_wrappers_leave_no_trace_in_names(tmp_path):
    wrap = functools.partial(FullyShardedDataParallel, use_orig_params=True, device_id=torch.device("cpu"))
    with group_of_one():
        model = wrap(nn.ModuleDict(dict(head=wrap(nn.Linear(2, 2)), norm=nn.LayerNorm(2))))
        cfg = config(BOTH[0], norm_decay_mult=0, custom_keys={"head.bias": dict(lr_mult=2)})
        groups = build_optimizer(model, cfg).param_groups
    assert [(g["lr"], g["weight_decay"]) for g in groups] == [(1, 1), (2, 1), (1, 0), (1, 0)]


@pytest.mark.parametrize("rules", ["mmopt_plugin", "mmengine"])
def test_embeddings_get_their_settings_by_type_also_behind_a_tied_head(rules):
    model = nn.ModuleDict(dict(head=nn.Linear(4, 9), words=nn.Embedding(9, 4), places=nn.Embedding(5, 4)))
    model["head"].weight = model["words"].weight
    paramwise_cfg = dict(rules=rules, embeddings=dict(cautious=False, eps=["1e-30", 1.0], lr_mult=2))
    groups = build_optimizer(
        model, dict(type="CautiousCAME", lr=0.5, paramwise_cfg=paramwise_cfg)
    ).param_groups
    assert [(group["name"], group["lr"], group["cautious"], group["eps"]) for group in groups] == [
        ("head.weight", 1.0, False, (1e-30, 1.0)),
        ("head.bias", 0.5, True, (1e-30, 1e-16)),
        ("places.weight", 1.0, False, (1e-30, 1.0)),
    ]
    with pytest.warns(UserWarning, match="embeddings matches no parameter"):
        build_optimizer(nn.Linear(4, 4), dict(type="CautiousCAME", paramwise_cfg=paramwise_cfg))

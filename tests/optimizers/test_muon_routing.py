"""Which weights Muon takes and in which parts, however they are passed."""

import copy
import logging
import re
import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import real_models
from support.muon_models import BUILDS, misleading, tree
from support.optimizer_cases import (
    DATA,
    assert_moved_alike,
    assert_same_bits,
    through_a_file,
    weights,
)
from support.processes import Workers
from support.released_runs import advance, group_of_one
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from mmopt_plugin import CautiousMuon, build_optimizer
from mmopt_plugin.optimizers import report

needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


def parts_by_name(optimizer, model):
    """For each weight that Muon takes, with only the first of the blocks."""
    found = {name.removesuffix(".weight"): route.matrices for name, route in optimizer.routing(model).items()}
    return {name: len(parts) for name, parts in found.items() if parts and not re.search(r"s\.1\.", name)}


def sana_like():
    """With the names and shapes of the layers in Sana's, PixArt's, DiT's and timm's own classes."""
    layers = {
        "x_embedder.proj": nn.Conv2d(4, 16, 2),
        "t_embedder.mlp.0": nn.Linear(8, 16),
        "t_embedder.mlp.2": nn.Linear(16, 16),
        "t_block.1": nn.Linear(16, 96),
        "y_embedder.y_proj.fc1": nn.Linear(8, 16),
    }
    for block in ("blocks.0", "blocks.1"):
        layers |= {
            f"{block}.scale_shift_table": nn.Parameter(torch.ones(6, 16)),
            f"{block}.attn.qkv": nn.Linear(16, 48),
            f"{block}.attn.proj": nn.Linear(16, 16),
            f"{block}.cross_attn.kv_linear": nn.Linear(16, 32),
            f"{block}.cross_attn.proj": nn.Linear(16, 16),
            f"{block}.mlp.inverted_conv.conv": nn.Conv2d(16, 80, 1),
            f"{block}.mlp.depth_conv.conv": nn.Conv2d(80, 80, 3, groups=80),
            f"{block}.mlp.point_conv.conv": nn.Conv2d(40, 16, 1),
            f"{block}.plain.fc1": nn.Linear(16, 32),
            f"{block}.plain.fc2": nn.Linear(32, 16),
            f"{block}.gated.fc1": nn.Linear(16, 64),
            f"{block}.gated.fc2": nn.Linear(32, 16),
            f"{block}.adaLN_modulation.1": nn.Linear(16, 96),
            f"{block}.router": nn.Linear(16, 3),
        }
    return tree({**layers, "final_layer.linear": nn.Linear(16, 16)})


SANA_LIKE = {
    "blocks.0.attn.qkv": 3,
    "blocks.0.attn.proj": 1,
    "blocks.0.cross_attn.kv_linear": 2,
    "blocks.0.cross_attn.proj": 1,
    "blocks.0.mlp.inverted_conv.conv": 2,
    "blocks.0.mlp.point_conv.conv": 1,
    "blocks.0.plain.fc1": 1,
    "blocks.0.plain.fc2": 1,
    "blocks.0.gated.fc1": 2,
    "blocks.0.gated.fc2": 1,
    "blocks.0.adaLN_modulation.1": 6,
}
WAYS = {
    "model": CautiousMuon,
    "compiled": lambda model: CautiousMuon(torch.compile(model, backend="eager")),
    "groups": lambda model: CautiousMuon([dict(params=[p], name=n) for n, p in model.named_parameters()]),
    "parameters": lambda model: CautiousMuon(model.parameters()),
    "by decay": lambda model: CautiousMuon(
        [dict(params=[p for p in model.parameters() if (p.dim() > 1) == decays]) for decays in (True, False)]
    ),
    "each": lambda model: build_optimizer(model, dict(type="CautiousMuon")),
    "merged": lambda model: build_optimizer(
        model, dict(type="CautiousMuon", constructor="ParamwiseConstructor")
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_takes_the_blocks_layers_splits_the_fused_ones_and_says_so(way, caplog):
    model = sana_like()
    with caplog.at_level(logging.INFO, "mmopt_plugin"):
        assert parts_by_name(WAYS[way](model), model) == SANA_LIKE
    (row,) = [line for line in caplog.text.splitlines() if "Muon, in 3 parts" in line]
    assert row.split()[:2] == ["2", "1,536"] and row.endswith(("blocks.*.attn.qkv", "(48, 16)"))
    assert "without names" not in caplog.text


@needs_torchs
def test_named_parameters_are_sorted_by_their_names_and_stay_one_group():
    model = sana_like()
    optimizer = CautiousMuon(model.named_parameters())
    assert parts_by_name(optimizer, model) == SANA_LIKE and len(optimizer.param_groups) == 1


def test_parameters_without_blocks_all_take_muon_with_a_warning(caplog):
    model = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 16), nn.Linear(16, 4))
    assert parts_by_name(CautiousMuon(model.parameters()), model) == {"0": 1, "1": 1, "2": 1}
    assert "without names" in caplog.text and "ParamwiseConstructor" in caplog.text


@pytest.mark.parametrize(
    "build",
    [
        lambda weights: CautiousMuon([weight for weight in weights if weight.dim() > 1]),
        lambda weights: CautiousMuon(weights, infer_blocks=False),
        lambda weights: CautiousMuon(sorted(weights, key=torch.numel, reverse=True)),  # as ZeRO does
    ],
    ids=["matrices alone", "switched off", "by size"],
)
def test_a_list_that_is_no_model_takes_muon_unsplit(build):
    parts = parts_by_name(build(list((model := sana_like()).parameters())), model)
    assert parts["t_block.1"] == parts["blocks.0.attn.qkv"] == 1
    assert not [name for name in parts if "depth_conv" in name or "router" in name]


def test_diffusers_sana_keeps_about_one_byte_and_its_outer_layers_take_adamw():
    with torch.device("meta"):
        model = pytest.importorskip("diffusers").SanaTransformer2DModel()
    optimizer = CautiousMuon(model)
    first = {n.removeprefix("transformer_blocks.0."): k for n, k in parts_by_name(optimizer, model).items()}
    attention = [f"attn{n}.{layer}" for n in (1, 2) for layer in ("to_q", "to_k", "to_v", "to_out.0")]
    assert {name: parts for name, parts in first.items() if not name.startswith("transformer_blocks.")} == {
        **dict.fromkeys(attention, 1),
        "ff.conv_inverted": 2,
        "ff.conv_point": 1,
    }
    count = sum(param.numel() for param in model.parameters())
    assert count > 1.6e9 and report.state_bytes(optimizer) <= 1.1 * count


def test_torchs_attention_is_split_and_a_tied_head_takes_adamw():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    model = tree({"words": nn.Embedding(50, 16), "encoder": encoder, "out": nn.Linear(16, 50)})
    model.out.weight = model.words.weight
    layers = {"self_attn.in_proj_weight": 3, "self_attn.out_proj": 1, "linear1": 1, "linear2": 1}
    assert parts_by_name(CautiousMuon(model), model) == {
        f"encoder.layers.0.{n}": k for n, k in layers.items()
    }


@pytest.mark.parametrize("parent", ["stable_diffusion", "unbiased"])
def test_a_parents_name_does_not_make_its_layers_tables(parent):
    model = tree({parent: sana_like()})
    assert parts_by_name(CautiousMuon(model), model) == {f"{parent}.{n}": k for n, k in SANA_LIKE.items()}


def test_without_blocks_it_takes_the_hidden_layers():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    assert parts_by_name(CautiousMuon(model), model) == {"1": 1, "2": 1}


def test_a_lora_takes_muon_inside_the_blocks_alone():
    peft = pytest.importorskip("peft")
    model = peft.inject_adapter_in_model(
        peft.LoraConfig(r=4, target_modules=["qkv", "t_block.1"]), sana_like()
    )
    assert parts_by_name(CautiousMuon(model), model) == {
        f"blocks.0.attn.qkv.lora_{x}.default": 1 for x in "AB"
    }


@pytest.mark.parametrize("constructor", ["MyOptimizerConstructor", "ParamwiseConstructor"])
def test_custom_keys_override_the_choice(constructor):
    keys = {
        "t_block": dict(use_muon=True, split=6),
        "attn.proj": dict(use_muon="false"),
        "qkv": dict(split=1),
    }
    config = dict(type="CautiousMuon", constructor=constructor, paramwise_cfg=dict(custom_keys=keys))
    expected = {**SANA_LIKE, "t_block.1": 6, "blocks.0.attn.qkv": 1}
    del expected["blocks.0.attn.proj"], expected["blocks.0.cross_attn.proj"]
    assert parts_by_name(build_optimizer(model := sana_like(), config), model) == expected


@pytest.mark.parametrize("split", [4, [4, 4]], ids=str)
def test_a_split_that_does_not_fit_the_rows_is_an_error(split):
    with pytest.raises(ValueError, match=rf"split={re.escape(str(split))} .*\(9, 40\)"):
        CautiousMuon([dict(params=weights([(9, 40)]), split=split)])


def test_a_checkpoint_brings_the_choice_to_an_optimizer_without_names():
    model = sana_like()
    optimizer = CautiousMuon(model.parameters())
    optimizer.load_state_dict(through_a_file(CautiousMuon(model).state_dict()))
    assert parts_by_name(optimizer, model) == SANA_LIKE


CORRECTED = {
    "stem.0.conv": 0,
    "text_embedder.layers.0.attn.qkv": [(112, 32), (16, 32), (16, 32)],
    "text_embedder.layers.0.attn.proj": 1,
    "text_embedder.layers.0.ff.linear_in": 2,
    "text_embedder.layers.0.ff.linear_out": 1,
    "text_embedder.layers.0.experts.gate_up_proj": [(20, 32)] * 6,
    "text_embedder.layers.0.experts.down_proj": [(32, 20)] * 3,
    "blocks.0.attn.qkv": [(8, 8), (4, 8), (4, 8)],
    "model.0.conv": 0,
    "model.1.conv": 1,
    "model.2.scores.0.0.conv": 1,
    "model.2.scores.0.1": 0,
}


def assert_is_corrected(optimizer, model):
    routes = {name.removesuffix(".weight"): route for name, route in optimizer.routing(model).items()}
    for name, expected in CORRECTED.items():
        matrices = routes[name].matrices
        assert (len(matrices) if isinstance(expected, int) else list(matrices)) == expected, name
        assert routes[name].optimizer == ("Muon" if expected else "AdamW")


@pytest.mark.parametrize("way", ["model", "groups", "each", "merged"])
@pytest.mark.usefixtures("no_cpu_kernels")
def test_the_structure_overrules_the_names_also_after_a_resume(way):
    assert_is_corrected(optimizer := WAYS[way](model := misleading()), model)
    advance(model, optimizer, range(2))
    resumed = WAYS[way](twin := copy.deepcopy(model))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_is_corrected(resumed, twin)
    assert_same_bits(advance(twin, resumed, [2]), advance(model, optimizer, [2]))


@pytest.mark.usefixtures("no_cpu_kernels")
def test_roles_reach_zeros_optimizer_and_weights_that_are_unfrozen_later():
    config = dict(
        type="ZeroRedundancyOptimizer", optimizer_type="CautiousMuon", constructor="ParamwiseConstructor"
    )
    with group_of_one():
        assert_is_corrected(build_optimizer(model := misleading(), config).optim, model)
    (model := misleading()).text_embedder.requires_grad_(False)
    optimizer = WAYS["merged"](model)
    advance(model.requires_grad_(), optimizer, [0])
    assert_is_corrected(optimizer, model)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    with tarfile.open(DATA / "e7c44fe_muon_routing.tar.xz") as file:
        file.extractall(root := tmp_path_factory.mktemp("released"), filter="data")
    return root


def assert_goes_on_as_released(model, optimizer, saved):
    model.load_state_dict(saved["model"])
    start = advance(model, optimizer, [])
    assert_moved_alike(advance(model, optimizer, [4]), saved["expected"], start, 1e-4)


@pytest.mark.parametrize("way", BUILDS)
@pytest.mark.usefixtures("no_cpu_kernels", "fp32_products")
def test_a_released_checkpoint_keeps_its_routing_through_later_ones(way, released):
    saved = torch.load(released / f"{way}.pt", weights_only=True)
    first, second = BUILDS[way](misleading()), BUILDS[way](model := misleading())
    first.load_state_dict(saved["optimizer"])
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_goes_on_as_released(model, second, saved)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch reads only the distributed files of older ones")
@pytest.mark.parametrize("way", BUILDS)
@pytest.mark.usefixtures("no_cpu_kernels", "fp32_products")
def test_so_does_a_distributed_one_by_the_changelogs_steps(way, released, tmp_path):
    model, saved = misleading(), torch.load(released / f"{way}.pt", weights_only=True)
    if way == "parameters":
        optimizer = BUILDS[way](model, infer_blocks=False)
        with group_of_one():
            dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=released / way)
            set_optimizer_state_dict(model, optimizer, state)
    else:
        dcp_to_torch_save(released / way, tmp_path / "whole.pt")
        (optimizer := BUILDS[way](model)).load_state_dict(
            torch.load(tmp_path / "whole.pt", weights_only=True)
        )
    assert_goes_on_as_released(model, optimizer, saved)


@pytest.mark.slow
def test_the_real_classes_of_four_libraries():
    pytest.importorskip("diffusers")
    with Workers() as process:  # its stand-in for torchvision must not reach other tests
        (routes,) = process.run(real_models.routes)
    for name, (by_model, by_shape) in routes.items():
        _, expected, agree = real_models.MODELS[name]
        for ending, parts in expected.items():
            found = {matrices for weight, matrices in by_model.items() if weight.endswith(ending)}
            assert found == {tuple(parts)}, (name, ending)
            if agree:
                assert {m for weight, m in by_shape.items() if weight.endswith(ending)} == found, (
                    name,
                    ending,
                )

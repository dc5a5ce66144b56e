"""What is particular to Muon: which weights it takes, its parts, its iteration, and torch's checkpoints."""

import logging

import numpy as np
import pytest
import torch
from support import textbook
from support.optimizer_cases import (
    BY_NAME,
    CPU,
    REFERENCE,
    WITHOUT_TRITON,
    Run,
    assert_moved_alike,
    assert_same_bits,
    gradient,
    sampled,
    through_a_file,
    weights,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mmopt_plugin import CautiousMuon, build_optimizer
from mmopt_plugin.backends import newton_schulz
from mmopt_plugin.engine.algorithm import trained_rules
from mmopt_plugin.optimizers import report
from tools.model_shapes import shapes_of

MUON = BY_NAME["CautiousMuon"]
without_triton = sampled(backends=WITHOUT_TRITON, name=MUON.name)
AS_TORCHS = dict(cautious=False, normalize_rows=False, optim_bits=32)
needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


def parts_by_name(optimizer, model):
    """For each weight that Muon takes, with only the first of the blocks."""
    names = {id(param): name.removesuffix(".weight") for name, param in model.named_parameters()}
    rules = trained_rules(optimizer._algorithm, optimizer.param_groups, optimizer.state)
    found = {names[id(param)]: rule.matrix_count for param, _, rule in rules if rule.matrix_function}
    return {
        name: parts for name, parts in found.items() if "blocks.1." not in name and "layers.1." not in name
    }


def tree(layers):
    """A model with these layers under these dotted names."""
    model = nn.Module()
    for path, layer in layers.items():
        *parents, name = path.split(".")
        module = model
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, nn.Module())
            module = getattr(module, parent)
        setattr(module, name, layer)
    return model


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
    assert row.split()[:2] == ["2", "1,536"] and row.endswith("blocks.*.attn.qkv")
    assert "without names" not in caplog.text


@needs_torchs
def test_named_parameters_are_sorted_by_their_names_and_stay_one_group():
    model = sana_like()
    optimizer = CautiousMuon(model.named_parameters())
    assert parts_by_name(optimizer, model) == SANA_LIKE and len(optimizer.param_groups) == 1


def test_bare_tensors_go_by_their_shapes_with_a_warning(caplog):
    model = sana_like()
    parts = parts_by_name(CautiousMuon(model.parameters()), model)
    assert parts["t_block.1"] == parts["blocks.0.attn.qkv"] == 1
    assert not [name for name in parts if "depth_conv" in name or "router" in name]
    assert "without names" in caplog.text and "ParamwiseConstructor" in caplog.text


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


def test_the_mask_comes_from_the_constructor_and_a_change_is_said(caplog):
    run = Run(MUON, REFERENCE).steps(1)
    resumed = Run(MUON, REFERENCE, cautious=False)
    resumed.optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    assert not resumed.optimizer.param_groups[0].get("cautious")
    run.optimizer.export_state_dict()
    assert caplog.text.count("had cautious on, and continues with cautious=False") == 2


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
    del expected["blocks.0.attn.proj"]
    assert parts_by_name(build_optimizer(model := sana_like(), config), model) == expected


def test_a_split_that_does_not_divide_the_rows_is_an_error():
    with pytest.raises(ValueError, match=r"split=4 .*\(9, 40\)"):
        CautiousMuon([dict(params=weights([(9, 40)]), split=4)])


def test_a_checkpoint_brings_the_choice_to_an_optimizer_without_names():
    model = sana_like()
    optimizer = CautiousMuon(model.parameters())
    optimizer.load_state_dict(through_a_file(CautiousMuon(model).state_dict()))
    assert parts_by_name(optimizer, model) == SANA_LIKE


@sampled(name=MUON.name, interpreted=[MUON.name], simulated=[])
@pytest.mark.parametrize("products", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_parts_follow_the_textbook_in_each_dtype_of_the_products(products, backend, monkeypatch):
    monkeypatch.setattr(newton_schulz, "product_dtype", lambda device: products)
    run = Run(MUON, backend, [(24, 12), (24, 12), (48, 4), (12, 2, 3, 3)], optim_bits=32, cautious=False)
    run.optimizer.param_groups[0]["split"] = 3
    expected = []
    for index, start in enumerate(run.start):
        grads = [gradient(start.shape, index, step).double().numpy() for step in range(2)]
        final = textbook.muon(start.double().numpy(), grads, 1e-2, 0.1, cautious=False, split=3)
        expected.append(torch.as_tensor(np.asarray(final)))
    assert_moved_alike(run.steps(2).params, expected, run.start, 1e-4 if products == torch.float32 else 8e-2)


@sampled(name=MUON.name, interpreted=[MUON.name])
@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-21, 1e-12, 1e15])
def test_gradients_of_any_size_give_a_step_of_at_most_adamws(scale, backend):
    run, plain = (Run(MUON, backend, weight_decay=0.0) for _ in range(2))
    run.set_gradients(0)
    run.params[0].grad.mul_(scale)
    run.optimizer.step()
    if scale >= 1e-12:
        assert_moved_alike(run.params, plain.steps(1).params, run.start, MUON.tolerance)
    assert (run.snapshot()[0] - run.start[0]).square().mean().sqrt() <= 0.3 * 1e-2 * (scale > 0)


@without_triton
def test_autocast_around_a_step_changes_nothing(backend):
    plain, inside = (Run(MUON, backend) for _ in range(2))
    with torch.autocast("cpu", torch.bfloat16):
        inside.steps(2)
    assert_same_bits(inside.params, plain.steps(2).params)


@without_triton
@pytest.mark.parametrize("threads", [1, 2])
def test_a_matrix_gets_the_same_bits_whichever_share_its_products(threads, backend):
    shapes = [(130, 67)] * 3 + [(128, 256)] * 3 + [(5, 7)] * 2
    together, alone = (Run(MUON, backend, shapes) for _ in range(2))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        alone.set_gradients(0)
        for param in alone.params:
            alone.optimizer.step_parameter(param)
        assert_same_bits(together.steps(1).params, alone.params)
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_the_products_are_batched_and_as_many_as_reported():
    run = Run(MUON, CPU, [(8, 24)] * 10 + [(24, 8)] * 10)
    run.set_gradients(0)
    with FlopCounterMode(display=False) as counter:
        run.optimizer.step()
    with torch.profiler.profile() as profile:
        run.optimizer.step()
    assert (
        counter.get_total_flops()
        == report.newton_schulz_operations(run.optimizer)
        == 20 * (20 * 64 * 24 + 10 * 512)
    )
    assert sum(e.name in ("aten::bmm", "aten::baddbmm") for e in profile.events()) == 2 * 15


def test_the_temporaries_are_a_few_matrices():
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes_of("sana-1.6b")]
    largest = max(param.numel() for param in params)
    for shards in (1, 8):
        held = report.newton_schulz_bytes(CautiousMuon(params), torch.device("meta"), shards)
        assert 2 * largest < held / 4 <= 8 * largest


@needs_torchs
@without_triton
def test_with_its_switches_off_it_is_torchs_muon_and_they_continue_each_other(backend):
    def torchs(lr):
        run = Run(MUON, REFERENCE, [(9, 40), (40, 9)])
        run.optimizer = torch.optim.Muon(run.params, lr, 0.1, adjust_lr_fn="match_rms_adamw")
        return run

    theirs, ours = torchs(1e-2), Run(MUON, backend, [(9, 40), (40, 9)], **AS_TORCHS)
    assert_moved_alike(ours.steps(3).params, theirs.steps(3).params, ours.start, 5e-2)  # it iterates in bf16

    halfway = theirs.snapshot()
    resumed, returned = Run(MUON, backend, [(9, 40), (40, 9)], lr=123.0, **AS_TORCHS), torchs(123.0)
    resumed.optimizer.load_state_dict(through_a_file(theirs.optimizer.state_dict()))
    returned.optimizer.load_state_dict(through_a_file(ours.optimizer.export_state_dict()))
    theirs.steps(1, first=3)
    for run in (resumed, returned):
        run.set_weights(halfway)
        assert_moved_alike(run.steps(1, first=3).params, theirs.params, halfway, 8e-2)


@needs_torchs
def test_an_lr_of_torchs_default_scaling_is_not_taken_over():
    run = Run(MUON, REFERENCE)
    theirs = torch.optim.Muon(run.params, lr=0.5)
    run.set_gradients(0)
    theirs.step()
    with pytest.warns(UserWarning, match="adjust_lr_fn=None"):
        run.optimizer.load_state_dict(theirs.state_dict())
    assert run.optimizer.param_groups[0]["lr"] == 1e-2 and run.state_tensors()[0, "momentum_buffer"].any()

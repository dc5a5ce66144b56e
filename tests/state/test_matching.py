"""Each weight gets its own saved state, or a message that names the weight."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.one_process import group_of_one
from support.optimizer_cases import DATA, through_a_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from mmopt_plugin import AdamW, AdamW8bit, CAME8BitWrapper, build_optimizer

GRADIENTS = dict(a=1.0, b=2.0, c=3.0)


def layers(order):
    return nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in order})


def named(model, rename=str, cls=AdamW):
    """As torch 2.6 and later make it of ``named_parameters()``."""
    names, params = zip(*model.named_parameters(), strict=True)
    return cls([dict(params=list(params), param_names=list(map(rename, names)))], betas=(0.0, 0.9))


def stepped(model, optimizer):
    for name, layer in model.items():
        layer.weight.grad = torch.full((2, 2), GRADIENTS[name])
    optimizer.step()
    return optimizer


def saved_from(order, **settings):
    model = layers(order)
    return stepped(model, named(model, **settings)).state_dict()


def momenta(model, optimizer):
    return {name: optimizer.state[layer.weight]["exp_avg"][0, 0].item() for name, layer in model.items()}


@pytest.mark.parametrize("cls", [AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_layers_that_changed_places_get_their_own_state(cls, prefix):
    saved = saved_from("abc", cls=cls, rename=prefix.__add__)
    groups = copy.deepcopy(saved["param_groups"])
    optimizer = named(model := layers("bca"))
    optimizer.load_state_dict(saved)
    assert momenta(model, optimizer) == GRADIENTS
    assert optimizer.param_groups[0]["param_names"] == ["b.weight", "c.weight", "a.weight"]
    assert saved["param_groups"] == groups


@pytest.mark.parametrize(
    "load", [set_optimizer_state_dict, lambda _, into, saved: into.load_state_dict(saved)]
)
def test_a_distributed_checkpoint_is_put_in_order_only_once(load):
    before, after = layers("abc"), layers("bca")
    saved = get_optimizer_state_dict(before, stepped(before, named(before)))
    load(after, optimizer := named(after), saved)
    assert momenta(after, optimizer) == GRADIENTS


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("ac", "only the checkpoint has 'b.weight', and only the optimizer has 'c.weight'"),
        ("abc", "only the optimizer has 'c.weight'"),
        ("c", "only the checkpoint has 'a.weight' and 1 more"),
    ],
)
def test_other_names_are_refused(order, message):
    optimizer = named(layers(order))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved_from("ab"))
    assert not optimizer.state


@pytest.mark.parametrize("case", ["saved without names", "loaded without names", "one name for all"])
def test_the_position_decides_where_names_cannot(case):
    rename = (lambda name: "weight") if case == "one name for all" else str
    saved, model = saved_from("ab", rename=rename), layers("ac")
    if case == "saved without names":
        del saved["param_groups"][0]["param_names"]
    optimizer = AdamW(model.parameters()) if case == "loaded without names" else named(model, rename)
    optimizer.load_state_dict(saved)
    assert momenta(model, optimizer) == dict(a=1.0, c=2.0)


def constructed(order, name="AdamW", constructor="ParamwiseConstructor", **rules):
    model = layers(order)
    cfg = dict(type=name, lr=0.1, betas=(0.0, 0.9), constructor=constructor, paramwise_cfg=rules)
    if name == "ZeRO":
        cfg.update(type="ZeroRedundancyOptimizer", optimizer_type="AdamW")
    return model, build_optimizer(model, cfg)


FAST_A = dict(custom_keys={"a.": dict(lr_mult=2)})


@pytest.mark.parametrize("constructor", ["ParamwiseConstructor", "MyOptimizerConstructor"])
@pytest.mark.parametrize("name", ["AdamW", "mmopt_plugin.AdamW", "ZeRO"])
def test_our_constructors_give_layers_that_changed_places_their_own_state_and_lr(name, constructor):
    with group_of_one():
        earlier = stepped(*constructed("abc", name, constructor, **FAST_A))
        if name == "ZeRO":
            earlier.consolidate_state_dict()
        model, optimizer = constructed("cba", name, constructor, **FAST_A)
        optimizer.load_state_dict(through_a_file(earlier.state_dict()))
    assert momenta(model, getattr(optimizer, "optim", optimizer)) == GRADIENTS
    lrs = {weight: group["lr"] for group in optimizer.param_groups for weight in group["params"]}
    assert [lrs[model[each].weight] for each in "abc"] == [0.2, 0.1, 0.1]


@pytest.mark.parametrize(
    ("order", "rules", "message"),
    [
        ("ac", FAST_A, "only the checkpoint has 'b.weight'"),
        ("abc", dict(custom_keys={"b.": dict(lr_mult=2)}), "groups 'a.weight' with other weights"),
        ("cba", FAST_A, "a saved scheduler knows groups only by their place"),
    ],
)
def test_our_constructors_refuse_what_names_cannot_mend(order, rules, message):
    earlier = stepped(*constructed("abc", **FAST_A))
    torch.optim.lr_scheduler.LambdaLR(earlier, lambda step: 1.0)
    with pytest.raises(ValueError, match=message):
        constructed(order, **rules)[1].load_state_dict(earlier.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_names_add_no_entry_to_a_distributed_checkpoint(tmp_path):
    dcp.save(
        stepped(model := layers("abc"), torch.optim.AdamW(model.parameters(), betas=(0.0, 0.9))).state_dict(),
        checkpoint_id=tmp_path,
    )
    model, optimizer = constructed("abc")
    dcp.load(state := stepped(model, optimizer).state_dict(), checkpoint_id=tmp_path)
    optimizer.load_state_dict(state)
    assert momenta(model, optimizer) == GRADIENTS and optimizer.param_groups[0]["lr"] == 1e-3


def test_named_groups_that_changed_places_are_refused():
    """Sana's checkpoints have a group for each weight, with its name."""
    before, after = (
        AdamW([dict(params=[layer.weight], name=name) for name, layer in layers(order).items()])
        for order in ("ab", "ba")
    )
    with pytest.raises(ValueError, match="its group 0 is 'a', which is the optimizer's group 1"):
        after.load_state_dict(before.state_dict())


@pytest.mark.parametrize(
    ("key", "value"),
    [("step", bad) for bad in (None, -1, "3", float("nan"), torch.ones(2))]
    + [("block_size", 0), ("exp_avg", [1.0]), ("exp_avg_scale", torch.ones(3))],
)
def test_a_part_that_does_not_fit_is_named_with_its_weight(key, value):
    optimizer = named(model := layers("ab"), cls=lambda *a, **k: AdamW8bit(*a, **k, min_8bit_size=0))
    optimizer.param_groups[0]["backend"] = "reference"
    saved = copy.deepcopy(stepped(model, optimizer).state_dict())
    saved["state"][1][key] = value
    with pytest.raises(ValueError, match=rf"parameter 1 \('b.weight'\) of shape \(2, 2\): .*{key}"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("scales", [2, 99])
def test_bitsandbytes_scales_of_another_weight_are_named(scales):
    codes = dict(state1=torch.zeros(64, 64).byte(), qmap1=torch.zeros(256), absmax1=torch.ones(scales + 1))
    saved = torch.optim.AdamW([weight := torch.ones(64, 64)]).state_dict()
    with pytest.raises(ValueError, match=r"parameter 0 of shape \(64, 64\): .*absmax1"):
        AdamW([weight]).load_state_dict({**saved, "state": {0: codes}})


def test_sanas_chunks_that_do_not_fit_are_named():
    recorded = torch.load(DATA / "checkpoints.pt", weights_only=True)["sana_came_8bit"]
    saved = recorded["state_dict"]
    index, state = next((i, s) for i, s in saved["state"].items() if isinstance(s["exp_avg"], list))
    state["exp_avg"].append({**state["exp_avg"][0], "data": torch.zeros(1, 3).byte()})
    optimizer = CAME8BitWrapper([dict(params=[weight]) for weight in recorded["weights"]], lr=1.0)
    with pytest.raises(ValueError, match=f"parameter {index} of shape .* do not fit each other"):
        optimizer.load_state_dict(saved)

"""``take_over=True``. The oracle is the size of the steps that the old optimizer really took."""

import copy
import functools
import logging
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from came_pytorch import CAME
from support import toy
from support.manual import example
from support.one_process import group_of_one
from support.optimizer_cases import through_a_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import mmopt_plugin as ours

pytestmark = [
    pytest.mark.usefixtures("no_cpu_kernels", "fp32_products"),
    pytest.mark.filterwarnings("ignore"),
]

SHAPES = [(96, 64), (64, 96), (72, 8, 3, 3), (64,)]
SOURCES = {
    "came-pytorch": CAME,
    "torch's AdamW": torch.optim.AdamW,
    "CAME8BitWrapper": functools.partial(ours.CAME8BitWrapper, min_8bit_size=0),
    "CautiousCAME in 4 bits": functools.partial(ours.CautiousCAME, optim_bits=4),
    "AdamW8bit": ours.AdamW8bit,
    "CautiousMuon": ours.CautiousMuon,
}
TARGETS = [ours.CautiousMuon, ours.CautiousCAME, ours.AdamW, ours.AdamW8bit, ours.CAMEWrapper]
LR, AGE = 1e-3, 150


def weights(shapes=SHAPES):
    return nn.ParameterList(torch.zeros(shape) for shape in shapes)


def step_sizes(optimizer, params, steps):
    """The root mean square of the matrices' steps, over the lr. Gradients are noise of uneven sizes."""
    sizes = []
    for step in steps:
        noise, before = torch.Generator().manual_seed(step), copy.deepcopy(params)
        for number, param in enumerate(params):
            rows = torch.logspace(-0.5, 0.5, len(param)).view(-1, *[1] * (param.dim() - 1))
            param.grad = 10.0**-number * rows * torch.randn(param.shape, generator=noise)
        optimizer.step()
        moves = [
            (new - old).detach().flatten() for new, old in zip(params, before, strict=True) if new.dim() > 1
        ]
        sizes.append(float(torch.cat(moves).square().mean().sqrt()) / LR)
    return torch.tensor(sizes)


@functools.cache
def _old_run(name):
    params = weights()
    optimizer = SOURCES[name](params.parameters(), lr=LR, weight_decay=0.01)
    return optimizer.state_dict, float(step_sizes(optimizer, params, range(AGE))[-5:].mean())


def old_run(name):
    state_dict, size = _old_run(name)
    return through_a_file(state_dict()), size


def taken_over(cls, saved, **settings):
    params = weights()
    optimizer = cls(params.parameters(), lr=123.0, take_over=True, **settings)
    optimizer.load_state_dict(saved)
    return optimizer, params


@pytest.mark.parametrize("cls", TARGETS, ids=lambda cls: cls.__name__)
@pytest.mark.parametrize("source", SOURCES)
def test_the_steps_keep_their_size_from_the_first_on(source, cls):
    saved, size = old_run(source)
    optimizer, params = taken_over(cls, saved)
    ratios = step_sizes(optimizer, params, range(AGE, AGE + 20)) / size
    assert ratios.min() > 0.7 and ratios.max() < 1.35, ratios
    assert {state["step"] for state in optimizer.state.values()} == {AGE + 20}
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]) == (LR, 0.01)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
@pytest.mark.parametrize("cls", [ours.CautiousMuon, ours.AdamW], ids=lambda cls: cls.__name__)
@pytest.mark.parametrize("scaling", [None, "match_rms_adamw"])
def test_torchs_muon_is_taken_over_under_either_scaling(scaling, cls):
    params = weights(SHAPES[:2])
    old = torch.optim.Muon(params.parameters(), lr=LR, weight_decay=0, adjust_lr_fn=scaling)
    size = step_sizes(old, params, range(60))[-1]
    (new := cls(params.parameters(), take_over=True)).load_state_dict(old.state_dict())
    ratios = step_sizes(new, params, range(60, 70)) / size
    assert ratios.min() > 0.7 and ratios.max() < 1.35, ratios


@pytest.mark.parametrize("cls", TARGETS[:4], ids=lambda cls: cls.__name__)
@pytest.mark.parametrize("one_by_one", [False, True])
def test_the_decay_in_a_step_stays_what_it_was(cls, one_by_one):
    saved, _ = old_run("came-pytorch")
    ends = []
    for start in (0.0, 100.0):
        optimizer, params = taken_over(cls, saved)
        for param in params:
            param.data.fill_(start)
            param.grad = torch.ones_like(param)
            if one_by_one:
                optimizer.step_parameter(param)
        if not one_by_one:
            optimizer.step()
        ends.append(torch.cat([param.detach().flatten() for param in params]).double())
    assert float((100 - (ends[1] - ends[0])).mean()) == pytest.approx(100 * LR * 0.01, rel=0.02)


@pytest.mark.parametrize("cls", TARGETS[:4], ids=lambda cls: cls.__name__)
@pytest.mark.parametrize("way", ["with the key", "without the key", "pickled", "nested", "flat"])
def test_the_scale_outlives_later_checkpoints(way, cls, tmp_path):
    optimizer, params = taken_over(cls, old_run("came-pytorch")[0])
    step_sizes(optimizer, params, [0])
    optimizer.zero_grad()
    twins = copy.deepcopy(params)
    later = cls(twins.parameters(), take_over=way == "with the key")
    if way == "pickled":
        later, twins = pickle.loads(pickle.dumps((optimizer, params)))
    elif way.endswith("key"):
        later.load_state_dict(through_a_file(optimizer.state_dict()))
    else:
        options = StateDictOptions(flatten_optimizer_state_dict=way == "flat")
        with group_of_one():
            dcp.save(get_optimizer_state_dict(params, optimizer, options=options), checkpoint_id=tmp_path)
            dcp.load(state := get_optimizer_state_dict(twins, later, options=options), checkpoint_id=tmp_path)
            set_optimizer_state_dict(twins, later, state, options=options)
    assert torch.equal(step_sizes(later, twins, [1, 2]), step_sizes(optimizer, params, [1, 2]))


def test_a_later_group_gets_the_scale_and_a_run_without_one_drops_it():
    optimizer, _ = taken_over(ours.AdamW, old_run("came-pytorch")[0])
    scale = optimizer.param_groups[0]["step_scale"]
    copy.deepcopy(optimizer).add_param_group(group := dict(params=[torch.zeros(3)]))
    optimizer.load_state_dict(old_run("torch's AdamW")[0])
    assert group["step_scale"] == scale > 2 and "step_scale" not in optimizer.param_groups[0]


@pytest.mark.parametrize(
    "cls", [ours.CautiousMuon, ours.CautiousCAME, ours.AdamW8bit], ids=lambda c: c.__name__
)
def test_the_way_back_to_their_came_keeps_the_size_too(cls):
    optimizer, params = taken_over(cls, old_run("came-pytorch")[0])
    size = step_sizes(optimizer, params, range(AGE, 3 * AGE))[-5:].mean()
    back, _ = taken_over(ours.CAMEWrapper, optimizer.state_dict(), factoring="trailing")
    (original := CAME(params.parameters(), lr=1.0)).load_state_dict(through_a_file(back.export_state_dict()))
    ratios = step_sizes(original, params, range(10)) / size
    assert ratios.min() > 0.7 and ratios.max() < 1.35, ratios


def test_an_export_for_torchs_adamw_has_the_scale_in_its_lr():
    optimizer, params = taken_over(ours.AdamW, old_run("came-pytorch")[0])
    original = torch.optim.AdamW((twins := weights()).parameters())
    original.load_state_dict(optimizer.export_state_dict())
    torch.testing.assert_close(step_sizes(original, twins, [0, 1]), step_sizes(optimizer, params, [0, 1]))
    original.load_state_dict(optimizer.state_dict())
    with pytest.raises((TypeError, ValueError)):
        original.step()


def test_the_refusal_names_the_key_and_changes_nothing():
    optimizer = ours.CautiousMuon(weights().parameters())
    with pytest.raises(ValueError, match=r"not Muon. To continue that CAME's run.*take_over=True"):
        optimizer.load_state_dict(old_run("came-pytorch")[0])
    assert not optimizer.state


@pytest.mark.parametrize(
    ("old", "message"),
    [
        (ours.Lion, "another algorithm: Lion"),
        (functools.partial(torch.optim.AdamW, maximize=True), "maximize=True"),
        (functools.partial(ours.CAME, weight_decouple=False), "weight_decouple=False"),
    ],
)
def test_what_cannot_be_taken_over_is_refused(old, message):
    step_sizes(optimizer := old((params := weights()).parameters()), params, [0])
    with pytest.raises(ValueError, match=message):
        taken_over(ours.CautiousMuon, optimizer.state_dict())


def test_the_log_gives_the_lr_and_the_old_settings_that_are_left_out(caplog):
    with caplog.at_level(logging.WARNING, "mmopt_plugin"):
        old_settings = dict(betas=(0.9, 0.999, 0.9999), eps=(1e-30, 1e-16), clip_threshold=1.0)
        optimizer, _ = taken_over(ours.AdamW, old_run("came-pytorch")[0], **old_settings)
    assert "leaves out the old optimizer's betas, clip_threshold, eps." in caplog.text
    assert f"amounts to an lr of {LR * optimizer.param_groups[0]['step_scale']:.3g}." in caplog.text
    with pytest.raises(TypeError, match="beats"):
        ours.AdamW(weights().parameters(), take_over=True, beats=(0.9, 0.99))


def test_one_weight_with_huge_steps_does_not_set_the_scale():
    (saved, _), (odd, _) = old_run("came-pytorch"), old_run("came-pytorch")
    odd["state"][0]["exp_avg_res_col"] *= 1e-6
    usual, found = (taken_over(ours.CautiousMuon, s)[0].param_groups[0]["step_scale"] for s in (saved, odd))
    assert found < 1.5 * usual


@pytest.mark.parametrize("has_rules", [True, False])
@pytest.mark.parametrize("constructor", ["ParamwiseConstructor", "DefaultOptimWrapperConstructor"])
def test_a_runner_switches_by_the_manuals_lines(constructor, has_rules, tmp_path):
    def train(name, optimizer, **others):
        wrapper = toy.wrapper(
            optimizer, constructor=constructor, **{} if has_rules else dict(paramwise_cfg=None)
        )
        schedule = [dict(type="CosineAnnealingLR", by_epoch=False)]
        hooks = [dict(type="SafeResumeHook")]
        return toy.train(
            toy.settings(
                tmp_path / name, optim_wrapper=wrapper, param_scheduler=schedule, hooks=hooks, **others
            )
        )

    exec(example("openmmlab-take-over"), edit := {})
    old = dict(type="AdamW", lr=0.01, betas=(0.9, 0.95))  # without rules, it has torch's own decay
    old |= dict(weight_decay=0.1) if has_rules else {}
    new = old | edit["optim_wrapper"]["optimizer"]
    stayed = train("stayed", old)
    switched = train("switched", new, resume=True, load_from=str(tmp_path / "stayed/epoch_1.pth"))
    again = train("again", new, resume=True, load_from=str(tmp_path / "switched/epoch_2.pth"))
    assert type(switched.optim_wrapper.optimizer) is ours.CautiousMuon
    torch.testing.assert_close(switched.record.lrs, stayed.record.lrs[4:])
    for key in ("lr", "weight_decay"):
        assert [g[key] for g in again.record.groups[-1]] == pytest.approx(
            [g[key] for g in stayed.record.groups[-1]]
        )
    toy.assert_same_weights(again.model, switched.model)


@pytest.mark.parametrize("rules", [None, dict(norm_decay_mult=0, custom_keys={"head": dict(lr_mult=2)})])
def test_a_runner_follows_muons_groups_into_and_out_of_a_take_over(rules, tmp_path):
    def train(epoch, **optimizer):
        wrapper = toy.wrapper(dict(lr=0.01, weight_decay=0.1, **optimizer), paramwise_cfg=rules)
        start = dict(resume=True, load_from=str(tmp_path / f"{epoch - 1}/epoch_{epoch}.pth")) if epoch else {}
        schedule, hooks = [dict(type="CosineAnnealingLR", by_epoch=False)], [dict(type="SafeResumeHook")]
        settings = dict(optim_wrapper=wrapper, param_scheduler=schedule, hooks=hooks, epochs=4, **start)
        runner = toy.train(toy.settings(tmp_path / str(epoch), **settings))
        assert {state["step"] for state in runner.optim_wrapper.optimizer.state.values()} == {16}
        return runner.record.lrs.amax(1), runner.record.lrs.amin(1)

    expected = train(0, type="CautiousMuon")
    changes = [dict(type="CautiousCAME", take_over=True), dict(type="CautiousMuon", take_over=True)]
    for epoch, optimizer in enumerate([*changes, dict(type="CautiousMuon")], 1):
        torch.testing.assert_close(train(epoch, **optimizer), tuple(lrs[4 * epoch :] for lrs in expected))


def test_adamws_settings_go_on_beside_muon_also_under_one_cycle():
    old = torch.optim.AdamW((params := weights()).parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(old, LR, total_steps=10)
    step_sizes(old, params, [0])
    groups = [dict(params=params.parameters(), eps=(1e-30, 1e-16))]
    new = ours.CautiousMuon(groups, betas=(0.9, 0.95), take_over=True)
    resumed = torch.optim.lr_scheduler.OneCycleLR(new, LR, total_steps=10)
    new.load_state_dict(old.state_dict())
    resumed.load_state_dict(schedule.state_dict())
    step_sizes(new, params, [1])
    schedule.step(), resumed.step()
    assert new.defaults["adamw_betas"] == (0.9, 0.95) and "eps" not in new.param_groups[0]
    assert [new.param_groups[0][key] for key in ("lr", "betas")] == [
        old.param_groups[0][k] for k in ("lr", "betas")
    ]

"""The manual's changes to PixArt's and Sana's configs and scripts do what it says."""

import types

import pytest
import torch
import yaml
from came_pytorch import CAME
from mmengine import Config
from support import their_scripts
from support.manual import example, patched
from support.processes import Ranks
from torch import nn

import mmopt_plugin
from mmopt_plugin.building.hosts import is_installed

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

RECIPE = dict(type="CAMEWrapper", lr=1e-4, betas=[0.9, 0.999, 0.9999], eps=["1e-30", "1e-16"])
SWITCHED = {**RECIPE, **yaml.safe_load(example("sana-muon"))["train"]["optimizer"], "backend": "reference"}
needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch 2.6")


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    their_scripts.save_a_run_of_theirs(file := tmp_path_factory.mktemp("theirs") / "came.pth")
    return file


def build_as_pixart(model, file):
    config_class, build = Config, mmopt_plugin.build_optimizer
    if is_installed("mmcv"):
        from mmcv import Config as config_class
        from mmcv.runner import build_optimizer as build
    return build(model, config_class.fromfile(str(file)).optimizer)


def relative_distance(weights, expected, start):
    ours, theirs, origin = (
        torch.cat([w[k].flatten().float() for k in start]) for w in (weights, expected, start)
    )
    return float((ours - theirs).norm() / (theirs - origin).norm())


def by_a_plain_loop(file, updates):
    """The weights and the gradients' norms of one process that takes each update's samples at once."""
    saved, model, norms = torch.load(file, weights_only=True), their_scripts.Network(), []
    model.load_state_dict(saved["model"])
    optimizer = mmopt_plugin.build_optimizer(model.bfloat16(), SWITCHED)
    optimizer.load_state_dict(saved["optimizer"])
    for update in updates:
        optimizer.zero_grad()
        model(their_scripts.batch_of(update)).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 1e9)))
        optimizer.step()
    return model.state_dict(), norms


@pytest.mark.parametrize(
    "diff",
    [
        *("sana-one-gpu", "pixart-one-gpu", "sana-ddp", "pixart-ddp"),
        *(pytest.param(name, marks=needs_fsdp2) for name in ("sana-fsdp2", "pixart-fsdp2")),
    ],
)
def test_a_diff_takes_over_counts_every_micro_batch_saves_and_resumes(diff, ranks, theirs, tmp_path):
    def run(start, name, updates):
        arguments = diff, SWITCHED, start, tmp_path / name, updates
        is_alone = diff.endswith("gpu")
        norms, _ = their_scripts.run(*arguments) if is_alone else ranks.run(their_scripts.run, *arguments)[0]
        return torch.load(tmp_path / name, weights_only=True), norms

    whole, norms = run(theirs, "whole", range(4))
    run(theirs, "half", range(2))
    resumed, _ = run(tmp_path / "half", "resumed", range(2, 4))
    for key in ("model", "ema"):
        torch.testing.assert_close(resumed[key], whole[key], rtol=0, atol=0)

    expected, expected_norms = by_a_plain_loop(theirs, range(4))
    start = torch.load(theirs, weights_only=True)["model"]
    assert norms[0] == pytest.approx(expected_norms[0], rel=0.03)  # the last micro-batch alone gives half
    assert relative_distance(whole["model"], expected, start) < 0.25
    assert {state["step"] for state in whole["optimizer"]["state"].values()} == {44}
    assert whole["model"]["x_embedder.weight"].dtype == torch.bfloat16
    if diff.startswith("sana"):
        assert relative_distance(whole["ema"], whole["model"], start) < 0.7


@needs_fsdp2
def test_fsdp2_holds_under_2_bytes_on_each_of_two_processes(ranks, tmp_path):
    optimizer = dict(type="CautiousCAME", backend="reference")
    found = ranks.run(their_scripts.run, "sana-fsdp2", optimizer, None, tmp_path / "run", range(2), (256, 3))
    assert all(1.5 < size < 1.6 for _, size in found)


def test_pixarts_lines_switch_a_config_that_inherits_cames_settings(theirs, tmp_path):
    (tmp_path / "base.py").write_text(f"optimizer = {RECIPE}")
    (tmp_path / "edited.py").write_text("_base_ = ['./base.py']\n" + example("pixart-muon"))
    optimizer = build_as_pixart(model := their_scripts.Network(), tmp_path / "edited.py")
    optimizer.load_state_dict(torch.load(theirs, weights_only=True)["optimizer"])
    assert "momentum_buffer" in optimizer.state[model.blocks[0][0].weight]
    assert "exp_avg" in optimizer.state[model.x_embedder.weight]


def test_the_line_for_going_back_saves_what_their_class_loads(theirs, tmp_path):
    model, names = their_scripts.Network(), dict(torch=torch, file_path=tmp_path / "back")
    ours = mmopt_plugin.build_optimizer(model, dict(RECIPE, take_over=True))
    ours.load_state_dict(torch.load(theirs, weights_only=True)["optimizer"])
    exec(patched(their_scripts.SAVING, example("going-back")), names)
    names["save_checkpoint"](model, model, types.SimpleNamespace(optimizer=ours), model)
    original = CAME([dict(params=[param]) for param in model.parameters()], lr=1.0)
    original.load_state_dict(torch.load(tmp_path / "back", weights_only=True)["optimizer"])
    model(their_scripts.batch_of(0)).backward()
    original.step()
    assert {state["step"] for state in original.state.values()} == {41}


def test_pixarts_two_lines_change_the_class_and_keep_the_result(tmp_path):
    """PixArt's CAMEWrapper is came-pytorch's class, built by mmcv 1.x from a config with a base."""
    (tmp_path / "base.py").write_text("optimizer = dict(type='CAMEUpstream', lr=1e-2, weight_decay=0.0)")
    lines = example("pixart-config")
    assert len(lines.splitlines()) == 2
    (tmp_path / "edited.py").write_text(f"_base_ = ['./base.py']\n{lines}")

    models = []
    for name in ("base.py", "edited.py"):
        torch.manual_seed(0)
        models.append(model := nn.Conv2d(4, 8, 2))
        optimizer = build_as_pixart(model, tmp_path / name)
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(2, 4, 4, 4)).square().mean().backward()
            optimizer.step()
    assert type(optimizer) is mmopt_plugin.CAMEWrapper
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


def test_sanas_line_and_the_three_functions():
    edit = example("sana-import")
    names = dict(model=nn.Linear(2, 2), train_dataloader=range(9))
    exec(edit.splitlines()[1].removeprefix("+"), names)
    assert {names["auto_scale_lr"].__name__, names["build_optimizer"].__name__} < set(mmopt_plugin.__all__)

    names.update(config=Config(), batch_size=64, world_size=8, accumulation_steps=2)
    exec(example("three-functions"), names)
    assert names["scheduler"].base_lrs == [2e-4, 2e-4]

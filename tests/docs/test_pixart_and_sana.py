"""The manual's changes to PixArt's and Sana's configs and scripts do what it says."""

import copy
import textwrap

import pytest
import torch
import yaml
from accelerate.state import AcceleratorState
from mmengine import Config
from support.manual import example
from torch import nn

import mmopt_plugin
from mmopt_plugin.building.hosts import is_installed

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

# The calls that both scripts make, in their order. A diff's lines replace those that start alike.
OUTLINE = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True,
kwargs_handlers=[]
)
optimizer = build_optimizer(model, config.optimizer)
lr_scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
model = accelerator.prepare(model)
optimizer, lr_scheduler = accelerator.prepare(optimizer, lr_scheduler)
def iteration(inputs):
    optimizer.zero_grad()
    accelerator.backward(model(inputs).float().square().sum())
    grad_norm = accelerator.clip_grad_norm_(model.parameters(), config.gradient_clip)
    held = [param.grad for param in model.parameters() if param.grad is not None]
    optimizer.step()
    return grad_norm, held
"""


def build_as_pixart(model, file):
    config_class, build = Config, mmopt_plugin.build_optimizer
    if is_installed("mmcv"):
        from mmcv import Config as config_class
        from mmcv.runner import build_optimizer as build
    return build(model, config_class.fromfile(str(file)).optimizer)


def edited(diff):
    lines, at, indent = OUTLINE.splitlines(), 0, ""
    for line in diff.splitlines():
        sign, text = line[0], line[1:]
        if sign == "+":
            lines.insert(at, textwrap.indent(text, indent))
            at += 1
        elif text.startswith("from diffusion."):
            at, indent = 0, ""
        else:
            (at,) = [number for number, own in enumerate(lines) if own.strip()[:11] == text[:11]]
            indent = "    " * lines.pop(at).startswith(" ")
            if sign == " ":
                lines.insert(at, text)
                at += 1
    return "\n".join(lines)


@pytest.mark.parametrize("name", ["sana-bf16", "pixart-bf16", "sana-in-backward", "pixart-in-backward"])
def test_the_changes_that_save_memory(name):
    from accelerate import InitProcessGroupKwargs

    model, inputs = nn.Linear(64, 128), torch.randn(8, 64).bfloat16()
    first = copy.deepcopy(model).bfloat16()
    first(inputs).float().square().sum().backward()
    true_norm = torch.cat([param.grad.flatten() for param in first.parameters()]).float().norm()

    recipe = dict(optimizer=dict(type="mmopt_plugin.CAME8BitWrapper", lr=1e-2), gradient_clip=0.1)
    names = dict(torch=torch, model=model, config=Config(dict(recipe, train=recipe)), train_dataloader=None)
    names.update(build_optimizer=mmopt_plugin.build_optimizer, init_handler=InitProcessGroupKwargs())
    try:
        exec(edited(example(name)), names)
        norm, held = names["iteration"](inputs)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert model.weight.dtype == torch.bfloat16 and not torch.equal(model.weight, first.weight)
    assert float(norm) == pytest.approx(float(true_norm), rel=1e-2)
    if name.endswith("bf16"):
        assert names["accelerator"].ddp_handler.gradient_as_bucket_view
    else:
        assert not held


@pytest.mark.parametrize("name", ["sana-muon", "pixart-muon"])
def test_the_lines_for_muon_sort_and_split_the_weights(name, tmp_path):
    blocks = [nn.ModuleDict(dict(qkv=nn.Linear(8, 24))) for _ in range(2)]
    model = nn.ModuleDict(dict(x_embedder=nn.Linear(8, 8), blocks=nn.ModuleList(blocks)))
    if name == "sana-muon":
        optimizer = mmopt_plugin.build_optimizer(model, yaml.safe_load(example(name))["train"]["optimizer"])
    else:
        (tmp_path / "base.py").write_text("optimizer = dict(type='CAMEWrapper', betas=(0.9, 0.999, 0.9999))")
        (tmp_path / "edited.py").write_text(f"_base_ = ['./base.py']\n{example(name)}")
        optimizer = build_as_pixart(model, tmp_path / "edited.py")
    twin = copy.deepcopy(model)
    direct = mmopt_plugin.CautiousMuon(twin, lr=optimizer.param_groups[0]["lr"])
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        ours.grad = theirs.grad = torch.randn_like(ours)
    optimizer.step()
    direct.step()
    assert "momentum_buffer" in optimizer.state[blocks[0].qkv.weight]
    assert "exp_avg" in optimizer.state[model.x_embedder.weight]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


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

"""What each rank does in the tests of ZeRO-1."""

import copy
import io
import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from mmengine import Config
from torch import nn

import mmopt_plugin
from mmopt_plugin import build_optimizer
from mmopt_plugin.optimizers import OPTIMIZERS
from mmopt_plugin.trainer.runner.stock_runner import run_stock_config
from support import toy

EXACT = dict(rtol=0, atol=0)


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(160, 128), nn.LayerNorm(128), nn.Linear(128, 40)).to(dtype)


def config(name, zero, backend):
    name = f"mmopt_plugin.{name}"
    cfg = dict(type=name, lr="1e-3", weight_decay=0.1, backend=backend, paramwise_cfg=dict(bias_lr_mult=2))
    if "LARS" in name:
        cfg.update(momentum=0.9)
    return dict(cfg, type="ZeroRedundancyOptimizer", optimizer_type=name) if zero else cfg


def advance(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
        optimizer.step()
    return model.state_dict()


def saved(optimizer):
    """The checkpoint as every rank would read it from rank 0's file."""
    optimizer.consolidate_state_dict()
    file = [io.BytesIO()]
    if dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), file[0])
    dist.broadcast_object_list(file)
    return torch.load(io.BytesIO(file[0].getvalue()), weights_only=True)


def check_optimizer(name, dtype, backend):
    def build(zero, start=None):
        model = copy.deepcopy(start) if start else network(dtype)
        return model, build_optimizer(model, config(name, zero, backend))

    model, optimizer = build(zero=True)
    advance(model, optimizer, range(2))
    assert 0 < len(optimizer.optim.state) < len(optimizer.param_groups)
    checkpoint = saved(optimizer)
    resumed, unsharded = build(zero=True, start=model), build(zero=False, start=model)
    expected = advance(model, optimizer, range(2, 4))
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        optimizer.state_dict()

    resumed[1].load_state_dict(checkpoint)
    torch.testing.assert_close(advance(*resumed, range(2, 4)), expected, **EXACT)
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, expected)
    torch.testing.assert_close(everyones[0], everyones[-1], **EXACT)
    # The others draw random bits by a local index.
    if dtype == torch.float32 and name not in ("DoWG8bit", "AdamW8bit", "CautiousMuon"):
        unsharded[1].load_state_dict(checkpoint)
        torch.testing.assert_close(advance(*unsharded, range(2, 4)), expected, **EXACT)
        torch.testing.assert_close(advance(*build(zero=False), range(4)), expected, **EXACT)


def check_torchs_own_class(name):
    def build(model):
        arguments = dict(lr=1e-3, backend="reference")
        return torch.distributed.optim.ZeroRedundancyOptimizer(
            model.parameters(), OPTIMIZERS[name], **arguments
        )

    model = network()
    advance(model, optimizer := build(model), range(2))
    resumed = build(copied := copy.deepcopy(model))

    resumed.load_state_dict(saved(optimizer))
    torch.testing.assert_close(advance(copied, resumed, [2, 3]), advance(model, optimizer, [2, 3]), **EXACT)


def check_accelerate(folder):
    accelerator = Accelerator(cpu=True)
    model = network()
    model, optimizer = accelerator.prepare(model, build_optimizer(model, config("Lion", True, "reference")))
    advance(model, optimizer, range(2))
    optimizer.optimizer.consolidate_state_dict()
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    expected = copy.deepcopy(advance(model, optimizer, [2, 3]))
    accelerator.load_state(folder)
    torch.testing.assert_close(advance(model, optimizer, [2, 3]), expected, **EXACT)


def check_class(name):
    for dtype in (torch.float32, torch.bfloat16):
        check_optimizer(name, dtype, "reference")
    check_torchs_own_class(name)


def runner(folder, resume_from=None):
    zero = dict(type="ZeroRedundancyOptimizer", optimizer_type="Lion", lr=0.01, backend="reference")
    settings = toy.settings(
        folder,
        batch_size=8 // int(os.environ["WORLD_SIZE"]),
        optim_wrapper=toy.wrapper(zero),
        auto_lr=dict(base_batch_size=4),
        param_scheduler=[dict(type="ExponentialMomentum", gamma=0.9)],
        **(dict(resume=True, load_from=str(resume_from)) if resume_from else {}),
    )
    run_stock_config(Config(settings, format_python_code=False), resume=False, dry_run=False)


def check_resume_before_prepare(take_over):
    """Sana's and PixArt's order. Under a take-over, all ranks must find the scale of the whole model."""
    model = network()
    advance(model, old := build_optimizer(model, config("CAMEWrapper", False, "reference")), range(3))
    name, key = ("AdamW", dict(take_over=True)) if take_over else ("CAMEWrapper", {})
    unsharded = build_optimizer(twin := copy.deepcopy(model), config(name, False, "reference") | key)
    optimizer = build_optimizer(model, config(name, True, "reference") | key)
    assert type(optimizer) is mmopt_plugin.ZeroRedundancyOptimizer
    for each in (unsharded, optimizer):
        each.load_state_dict(old.state_dict())
        each.param_groups[0]["weight_decay"] = 0.5
    optimizer = Accelerator(cpu=True).prepare(optimizer)
    torch.testing.assert_close(advance(model, optimizer, [3, 4]), advance(twin, unsharded, [3, 4]), **EXACT)
    resumed = build_optimizer(copied := copy.deepcopy(model), config(name, True, "reference"))
    resumed.load_state_dict(saved(optimizer.optimizer))
    torch.testing.assert_close(advance(copied, resumed, [5]), advance(twin, unsharded, [5]), **EXACT)

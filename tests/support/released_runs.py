"""Short runs on the public API alone, so that a release can record them and later code continue them.

To record a release, list its runs in RECORDED, and run this file with that release first on PYTHONPATH and
its name as the argument.
"""

import contextlib
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.optim
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import mmopt_plugin

_COMMON = dict(lr=1e-2, weight_decay=0.1)
_CODED = dict(_COMMON, min_8bit_size=64, block_size=24)
SETTINGS = {
    "CautiousCAME": (mmopt_plugin.CautiousCAME, dict(_CODED, step_limit=None)),
    "CautiousCAME4bit": (mmopt_plugin.CautiousCAME, dict(_CODED, optim_bits=4, step_limit=1)),
    "CautiousMuon": (mmopt_plugin.CautiousMuon, _CODED),
    "AdamW": (mmopt_plugin.AdamW, _COMMON),
    "AdamW8bit": (mmopt_plugin.AdamW8bit, _CODED),
    "torch.AdamW": (torch.optim.AdamW, _COMMON),
}
# Triples of an optimizer, how it is built, and the weights' dtype.
PLAIN = [
    (name, "directly", dtype)
    for name in ("CautiousCAME", "AdamW", "AdamW8bit")
    for dtype in ("float32", "bfloat16")
]
NAMED = [(name, "with_names", "float32") for name in ("CautiousCAME", "torch.AdamW")]
ZERO = [("CautiousCAME", how, "float32") for how in ("in_torchs_zero", "in_our_zero")]
RECORDED = {"8057431": [*PLAIN, *NAMED, *ZERO]}
RECORDED["e7c44fe"] = [
    ("CautiousMuon", "directly", "bfloat16"),
    ("CautiousMuon", "with_names", "float32"),
    ("CautiousCAME4bit", "directly", "bfloat16"),
    ("CautiousCAME4bit", "with_names", "float32"),
    ("CautiousCAME", "clipping_in_backward", "float32"),
    ("AdamW8bit", "with_frozen_weights", "float32"),
]
PLAIN += [run for run in RECORDED["e7c44fe"] if run[1] == "directly"]
NAMED += [run for run in RECORDED["e7c44fe"] if run[1] == "with_names"]
OTHERS = RECORDED["e7c44fe"][-2:]


def whole_numbers(shape, seed):
    """Unlike ``randn``, these have the same bits on every processor."""
    return torch.randint(-127, 128, shape, generator=torch.Generator().manual_seed(seed))


def build(name, how, dtype, **changes):
    model = nn.Sequential(nn.Linear(20, 9), nn.Conv2d(3, 4, 3)).to(getattr(torch, dtype))
    for index, param in enumerate(model.parameters()):
        param.data.copy_(whole_numbers(param.shape, index) / 256)
    cls, settings = SETTINGS[name][0], {**SETTINGS[name][1], **changes}
    if how == "directly":
        return model, cls(model.parameters(), **settings)
    if how == "clipping_in_backward":
        mmopt_plugin.step_in_backward(optimizer := cls(model.parameters(), **settings), max_grad_norm=0.1)
        return model, optimizer
    if how == "with_frozen_weights":
        model[0].requires_grad_(False)
        rules = dict(custom_keys={"0.weight": dict(lr_mult=0.1)})
        settings.update(type=cls, constructor="ParamwiseConstructor", paramwise_cfg=rules)
        return model, mmopt_plugin.build_optimizer(model, settings)
    if how == "in_torchs_zero":
        return model, dist.optim.ZeroRedundancyOptimizer(model.parameters(), cls, **settings)
    kind = (
        dict(type="ZeroRedundancyOptimizer", optimizer_type=cls) if how == "in_our_zero" else dict(type=cls)
    )
    return model, mmopt_plugin.build_optimizer(
        model, dict(kind, **settings, paramwise_cfg=dict(bias_lr_mult=2))
    )


def advance(model, optimizer, steps):
    """The weights after these steps. In step 1, our optimizers get one bad gradient."""
    for step in steps:
        model.zero_grad()
        grads = [
            whole_numbers(param.shape, 100 + index) / 256
            + whole_numbers(param.shape, 1000 * step + index) / 256
            for index, param in enumerate(model.parameters())
        ]
        if step == 1 and type(optimizer) is not torch.optim.AdamW:
            grads[1][0] = torch.inf
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*non-finite")
            pairs = zip(model.parameters(), grads, strict=True)
            sum((param * grad.to(param.dtype)).sum() for param, grad in pairs).backward()
            optimizer.step()
    model.zero_grad()
    return [param.detach().clone() for param in model.parameters()]


@contextlib.contextmanager
def group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _record(run, folder):
    """Everything is saved after three steps. ``expected`` is three steps further on."""
    model, optimizer = build(*run)
    folder.mkdir()
    advance(model, optimizer, range(3))
    if run in ZERO:
        optimizer.consolidate_state_dict()
    else:
        torch.save((model, optimizer), folder / "pickled.pt")
    torch.save(dict(model=model.state_dict(), optimizer=optimizer.state_dict()), folder / "state_dicts.pt")
    if run in (*NAMED, *OTHERS):
        for flat in (False, True):
            options = StateDictOptions(flatten_optimizer_state_dict=flat)
            state = get_optimizer_state_dict(model, optimizer, options=options)
            dcp.save(state, checkpoint_id=folder / ("flat" if flat else "nested"))
    if run[0] == "CautiousCAME4bit":
        torch.save(optimizer.export_state_dict(), folder / "exported.pt")
    torch.save(advance(model, optimizer, range(3, 6)), folder / "expected.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, group_of_one():
        mmopt_plugin.backends.newton_schulz.product_dtype = lambda device: torch.float32  # on any processor
        for run in RECORDED[sys.argv[1]]:
            _record(run, Path(root, "-".join(run)))
        shutil.make_archive(Path(__file__).parents[1] / f"data/{sys.argv[1]}_optimizers", "xztar", root)

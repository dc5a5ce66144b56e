"""Models whose names mislead Muon, on the public API alone, so that a release can record its routing.

To record, run this file with that release and ``tests`` first on PYTHONPATH, and its name as the argument.
"""

import copy
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import mmopt_plugin
from support.released_runs import advance, group_of_one, whole_numbers

_SETTINGS = dict(lr=1e-2, min_8bit_size=64)
BUILDS = {
    "model": lambda model: mmopt_plugin.CautiousMuon(model, **_SETTINGS),
    "parameters": lambda model, **more: mmopt_plugin.CautiousMuon(model.parameters(), **_SETTINGS, **more),
    **{
        name: lambda model, name=name: mmopt_plugin.build_optimizer(
            model, dict(_SETTINGS, type="CautiousMuon", constructor=name)
        )
        for name in ("MyOptimizerConstructor", "ParamwiseConstructor")
    },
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


def misleading():
    """An RGB stem, a transformer that is called an embedder, grouped queries, experts and a YOLO's head."""
    layers = {"stem.0.conv": nn.Conv2d(3, 8, 2)}
    for block in ("text_embedder.layers.0", "text_embedder.layers.1"):
        layers |= {
            f"{block}.attn.qkv": nn.Linear(32, 144),
            f"{block}.attn.proj": nn.Linear(112, 32),
            f"{block}.ff.linear_in": nn.Linear(32, 24),
            f"{block}.ff.linear_out": nn.Linear(12, 32),
            f"{block}.experts.gate_up_proj": nn.Parameter(torch.empty(3, 40, 32)),
            f"{block}.experts.down_proj": nn.Parameter(torch.empty(3, 32, 20)),
        }
    for block in ("blocks.0", "blocks.1"):
        layers |= {f"{block}.attn.proj": nn.Linear(8, 8), f"{block}.attn.qkv": nn.Linear(8, 16)}
    layers |= {"model.0.conv": nn.Conv2d(3, 8, 3), "model.1.conv": nn.Conv2d(8, 8, 3)}
    for branch in ("model.2.scores.0", "model.2.scores.1"):
        layers |= {f"{branch}.0.conv": nn.Conv2d(8, 8, 3), f"{branch}.1": nn.Conv2d(8, 5, 1)}
    for index, param in enumerate((model := tree(layers)).parameters()):
        param.data.copy_(whole_numbers(param.shape, index) / 256)
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, group_of_one():
        mmopt_plugin.backends.newton_schulz.product_dtype = lambda device: torch.float32  # on any processor
        for way, build in BUILDS.items():
            advance(model := misleading(), optimizer := build(model), [2, 3])
            dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=Path(root, way))
            saved = copy.deepcopy(dict(model=model.state_dict(), optimizer=optimizer.state_dict()))
            torch.save({**saved, "expected": advance(model, optimizer, [4])}, Path(root, f"{way}.pt"))
        shutil.make_archive(Path(__file__).parents[1] / f"data/{sys.argv[1]}_muon_routing", "xztar", root)

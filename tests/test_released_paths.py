"""A saved config names a class by the module that it had in that release, and still builds it.

Pickles do the same: tests/state/test_released_*.py load the recorded ones.
"""

import pytest
from mmengine.optim import build_optim_wrapper
from mmengine.registry import HOOKS, OPTIM_WRAPPERS
from support.one_process import group_of_one
from torch import nn

import mmopt_plugin

OPTIMIZERS = {
    "cadamw": "CAdamW",
    "came": "CAME CAMEWrapper CAME8BitWrapper",
    "dowg": "DoWG DoWG8bit",
    "lars": "LARS LARS8bit LARS32bit PytorchLARS",
    "lion": "Lion Lion8bit",
}
OPTIMIZER_PATHS = [
    f"{package}.{module}.{name}"
    for package in ("optim", "optimizers")
    for module, names in OPTIMIZERS.items()
    for name in names.split()
]
OPTIMIZER_PATHS += ["optimizers.adamw.AdamW", "optimizers.adamw.AdamW8bit", "optimizers.came.CautiousCAME"]
OPTIMIZER_PATHS += ["optimizers.muon.CautiousMuon"]


def built(optimizer, **settings):
    return build_optim_wrapper(nn.Linear(2, 2), dict(optimizer=dict(optimizer, lr=0.5), **settings))


@pytest.mark.parametrize("path", OPTIMIZER_PATHS)
def test_an_optimizer(path):
    settings = dict(momentum=0.9) if "LARS" in path else {}
    optimizer = built(dict(type=f"mmopt_plugin.{path}", **settings)).optimizer
    assert type(optimizer) is getattr(mmopt_plugin, path.rpartition(".")[2])


@pytest.mark.parametrize("package", ["mm", "building"])
@pytest.mark.parametrize("name", ["MyOptimizerConstructor", "ParamwiseConstructor"])
def test_a_constructor(package, name):
    constructor = f"mmopt_plugin.{package}.constructors.{name}"
    wrapper = built(dict(type="SGD"), constructor=constructor, paramwise_cfg=dict(bias_lr_mult=2))
    assert [group["lr"] for group in wrapper.optimizer.param_groups] == [0.5, 1.0]


@pytest.mark.parametrize("package", ["mm", "building"])
def test_zero(package):
    with group_of_one():
        wrapper = built(
            dict(type=f"mmopt_plugin.{package}.zero.ZeroRedundancyOptimizer", optimizer_type="Lion")
        )
    assert type(wrapper.optimizer.optim) is mmopt_plugin.Lion


@pytest.mark.parametrize(
    ("registry", "path"),
    [
        (HOOKS, "mm.auto_scale_hook.AutoScaleLRHook"),
        (HOOKS, "mm.safe_resume_hook.SafeResumeHook"),
        (HOOKS, "openmmlab.auto_scale_hook.AutoScaleLRHook"),
        (HOOKS, "openmmlab.safe_resume_hook.SafeResumeHook"),
        (OPTIM_WRAPPERS, "openmmlab.in_backward_wrapper.StepInBackwardOptimWrapper"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_hook_or_wrapper_is_the_one_registered_today(registry, path):
    assert registry.get(f"mmopt_plugin.{path}") is registry.module_dict[path.rpartition(".")[2]]

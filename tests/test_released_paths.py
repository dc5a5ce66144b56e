"""Every class or function that a release could put into a pickle or a saved config is still found."""

import io
import pickle

import pytest

import mmopt_plugin  # noqa: F401 (which registers the old names)

NAMED_BY_RELEASES = {
    "optim.cadamw": "CAdamW",
    "optim.came": "CAME CAMEWrapper CAME8BitWrapper",
    "optim.dowg": "DoWG DoWG8bit",
    "optim.lars": "LARS LARS8bit LARS32bit PytorchLARS",
    "optim.lion": "Lion Lion8bit",
    "optim.nonfinite": "NonfiniteCounter",
    "lr.schedules": "_warm_up_then_decay",
    "mm.constructors": "MyOptimizerConstructor ParamwiseConstructor",
    "mm.auto_scale_hook": "AutoScaleLRHook",
    "mm.safe_resume_hook": "SafeResumeHook",
    "mm.zero": "ZeroRedundancyOptimizer",
    "optimizers.adamw": "AdamW AdamW8bit",
    "optimizers.came": "CautiousCAME",
    "engine.nonfinite": "NonfiniteCounter",
    "building.constructors": "MyOptimizerConstructor ParamwiseConstructor",
    "building.recipe": "Recipe",
    "building.optimizer_spec": "OptimizerSpec",
    "building.group_rules": "Rules",
    "building.paramwise_options": "Options CustomKey",
    "building.safeguards": "UnfreezingWatch",
    "building.scaling": "ScalingRule",
    "building.schedules": "_warm_up_then_decay",
    "building.zero": "ZeroRedundancyOptimizer",
    "config.errors": "ConfigError",
    "config.signatures": "Signature",
    "openmmlab.auto_scale_hook": "AutoScaleLRHook",
    "openmmlab.in_backward_wrapper": "StepInBackwardOptimWrapper",
    "openmmlab.safe_resume_hook": "SafeResumeHook",
}


@pytest.mark.parametrize(("module", "names"), NAMED_BY_RELEASES.items(), ids=NAMED_BY_RELEASES)
def test_pickle_finds_an_old_name(module, names):
    unpickler = pickle.Unpickler(io.BytesIO())
    found = [unpickler.find_class(f"mmopt_plugin.{module}", name).__name__ for name in names.split()]
    assert found == names.split()

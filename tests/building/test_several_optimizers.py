"""An ``optim_wrapper`` with one entry for each child of the model."""

import pytest
import torch
from mmengine import Config, registry
from mmengine.optim import OptimWrapperDict, build_optim_wrapper
from support import toy
from torch import nn

from mmopt_plugin import ConfigError, Lion, ParamwiseConstructor
from mmopt_plugin.trainer.runner.stock_runner import run_stock_config


@registry.MODELS.register_module()
class ToyPair(toy.ToyRegressor):
    def train_step(self, data, optim_wrapper):
        for wrapper in optim_wrapper.values():
            self.zero_grad()
            losses = self(**data)
            wrapper.update_params(losses["loss"])
        return losses


@registry.OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class ToyMultiConstructor:
    """A project's own, built on mmengine's."""

    def __init__(self, optim_wrapper_cfg, paramwise_cfg=None):
        self.entries = optim_wrapper_cfg

    def __call__(self, model):
        built = {name: build_optim_wrapper(getattr(model, name), cfg) for name, cfg in self.entries.items()}
        return OptimWrapperDict(**built)


@registry.OPTIMIZERS.register_module()
class ToyNormedSGD(torch.optim.SGD):
    """Like mmpretrain's LARS, it cannot step on the meta device."""

    def step(self):
        self.param_groups[0]["params"][0].norm().item()
        super().step()


def several(constructor="ParamwiseConstructor", **others):
    lion = dict(type="Lion", lr=0.01, weight_decay=0.1, backend="reference")
    return {
        "constructor": constructor,
        "backbone": dict(optimizer=lion, paramwise_cfg=dict(norm_decay_mult=0), clip_grad=dict(max_norm=1)),
        "head": dict(type="OptimWrapper", optimizer=dict(type="AdamW", lr=0.02)),
        **others,
    }


def settings(work_dir, optim_wrapper, **others):
    config = toy.settings(work_dir, model=dict(type="ToyPair"), optim_wrapper=optim_wrapper, **others)
    return dict(config, custom_hooks=[dict(type="SafeResumeHook")])


def test_it_trains_and_resumes_like_mmengines_constructor_on_each_child(tmp_path):
    theirs = toy.train(settings(tmp_path / "theirs", several("ToyMultiConstructor")))
    toy.train(settings(tmp_path / "ours", several(), epochs=1))
    ours = toy.train(settings(tmp_path / "ours", several(), resume=True))
    assert isinstance(ours.optim_wrapper, OptimWrapperDict)
    assert isinstance(ours.optim_wrapper["backbone"].optimizer, Lion)
    toy.assert_same_weights(ours.model, theirs.model)


def test_by_position_under_wrappers_and_without_an_inherited_entry():
    model = nn.DataParallel(toy.ToyRegressor())
    entries = several(constructor=None, backbone=None)
    assert list(ParamwiseConstructor(entries)(model).keys()) == ["head"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (dict(haed=dict(optimizer=dict(type="Lion"))), "no such module. Did you mean 'head'"),
        (dict(head=dict(optimizer=dict(type="Lyon"))), "optim_wrapper.head: .*Did you mean 'Lion'"),
        (dict(optimizer=dict(type="SGD")), "'optimizer' belongs inside .*inherited"),
        (dict(paramwise_cfg=dict(norm_decay_mult=0)), "'paramwise_cfg' belongs inside"),
        (dict(head=dict(optimiser=dict(type="Lion"))), "'head' .* an entry without 'optimizer'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ConfigError, match=message):
        build_optim_wrapper(toy.ToyRegressor(), several(**mistake))


@pytest.mark.parametrize("constructor", ["ParamwiseConstructor", "ToyMultiConstructor"])
def test_a_dry_run_sizes_and_scales_each(tmp_path, capsys, constructor):
    sgd = dict(type="ToyNormedSGD", lr=0.02, momentum=0.9)
    head = dict(type="AmpOptimWrapper", loss_scale=512.0, optimizer=sgd, accumulative_counts=2)
    config = settings(tmp_path, several(constructor, head=head), auto_lr=dict(base_batch_size=4))
    run_stock_config(Config(config, format_python_code=False), resume=False, dry_run=True)
    backbone, head, arithmetic = capsys.readouterr().out.strip().split("\n\n")[-3:]
    assert "Optimizer state for 112 parameters: Lion 448 bytes" in backbone
    assert "Optimizer state for 17 parameters: ToyNormedSGD 68 bytes" in head
    assert " 0.08 " in head
    assert [line.split()[-1] for line in arithmetic.splitlines()] == ["0.02", "0.08"]

"""Under a project's own ``train.py``: ``Runner.from_cfg(cfg).train()``. An edited config is the oracle."""

import pytest
import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, MODELS
from mmengine.runner import FlexibleRunner
from schedulefree import AdamWScheduleFree
from support import toy

from mmopt_plugin import ConfigError, auto_scale_lr
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint

AUTO_LR = dict(rule="sqrt", base_batch_size=2)  # a batch of 8 doubles the lr
SAFE, HEALTH = dict(type="SafeResumeHook"), dict(type="HealthHook")
WARM_UP = dict(type="LinearLR", by_epoch=False, end=3)
COSINE = [WARM_UP, dict(type="CosineAnnealingLR", eta_min=1e-3)]


def wrapper(lr=0.01, name="Lion", *, settings=None, **others):
    own = dict(backend="reference") if name in ("Lion", "DoWG") else {}
    return dict(optimizer=dict(type=name, lr=lr, **own, **settings or {}), **others)


def train(work_dir, *hooks, start=None, flexible=False, **others):
    if start:
        others.update(resume=True, load_from=str(start))
    settings = toy.settings(work_dir, hooks=hooks, **{"optim_wrapper": wrapper(), **others})
    if not flexible:
        return toy.train(settings)
    runner = FlexibleRunner.from_cfg(Config(dict(settings, env_cfg={}), format_python_code=False))
    runner.record = next(hook for hook in runner.hooks if isinstance(hook, toy.ToyRecorder))
    runner.train()
    return runner


def assert_same_lrs(run, meant):
    assert len(run.record.lrs)
    torch.testing.assert_close(run.record.lrs, meant.record.lrs[-len(run.record.lrs) :], rtol=1e-9, atol=0)


@pytest.mark.parametrize("flexible", [False, True], ids=["Runner", "FlexibleRunner"])
@pytest.mark.parametrize(
    ("hooks", "others"),
    [
        ([HEALTH], {}),
        ([SAFE], {}),
        ([], dict(type="StepInBackwardOptimWrapper")),
        ([], dict(constructor="ParamwiseConstructor")),
        ([HEALTH, SAFE, dict(type="AutoScaleLRHook", **AUTO_LR)], dict(constructor="ParamwiseConstructor")),
    ],
    ids=["health", "safe resume", "wrapper", "constructor", "all"],
)
def test_a_top_level_auto_lr_scales_once_also_through_a_resume(tmp_path, hooks, others, flexible):
    meant = train(tmp_path / "meant", optim_wrapper=wrapper(0.02, **others), param_scheduler=COSINE)
    options = dict(
        optim_wrapper=wrapper(**others), param_scheduler=COSINE, auto_lr=AUTO_LR, flexible=flexible
    )
    assert_same_lrs(scaled := train(tmp_path, *hooks, **options), meant)
    assert toy.log_of(scaled).count("sqrt(8 / 2)") == 1
    hooks = hooks if SAFE in hooks else [*hooks, SAFE]
    assert_same_lrs(train(tmp_path, *hooks, start=tmp_path / "epoch_1.pth", **options), meant)


@pytest.mark.parametrize(
    ("hook", "others", "message"),
    [
        (dict(type="AutoScaleLRHook"), {}, "one setting"),
        (HEALTH, dict(auto_scale_lr=dict(enable=True, base_batch_size=2)), "would both scale"),
    ],
)
def test_a_second_rule_is_refused(tmp_path, hook, others, message):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path, hook, auto_lr=AUTO_LR, **others)


def test_a_script_that_follows_auto_lr_by_itself_is_not_scaled_again(tmp_path):
    auto_scale_lr(8, (scaled := wrapper())["optimizer"], **AUTO_LR)
    assert train(tmp_path, HEALTH, optim_wrapper=scaled, auto_lr=AUTO_LR, epochs=1).record.lrs.max() == 0.02


@pytest.mark.parametrize("name", ["DoWG", "prodigyopt.Prodigy"])
def test_an_optimizer_that_finds_its_own_lr_keeps_its_factor(tmp_path, name):
    options = dict(optim_wrapper=wrapper(1.0, name), auto_lr=AUTO_LR)
    assert auto_scale_lr(8, options["optim_wrapper"]["optimizer"], **AUTO_LR) == 1
    assert train(tmp_path, SAFE, epochs=1, **options).record.lrs.unique().tolist() == [1]

    # An earlier release scaled it, and the estimate has grown to suit that.
    checkpoint = load_checkpoint(tmp_path / "epoch_1.pth")
    checkpoint["optimizer"]["param_groups"][0].update(lr=0.125, auto_lr_ratio=0.125)
    torch.save(checkpoint, tmp_path / "old.pth")
    assert train(tmp_path, SAFE, start=tmp_path / "old.pth", **options).record.lrs.unique().tolist() == [
        0.125
    ]


@pytest.mark.parametrize(
    ("settings", "schedule"),
    [({}, None), (dict(decouple_lr=True), COSINE), (dict(decouple_lr=True, max_lr=0.5), COSINE)],
    ids=["none", "the lr", "given"],
)
def test_optimis_max_lr_is_not_taken_for_one_cycles(tmp_path, settings, schedule):
    def run(lr, *hooks, **others):
        optimi = wrapper(lr, "optimi.AdamW", settings=dict(settings, weight_decay=5e-4))
        return train(tmp_path, *hooks, optim_wrapper=optimi, param_scheduler=schedule, **others)

    meant, scaled = run(0.02), run(0.01, HEALTH, SAFE, auto_lr=AUTO_LR)
    torch.testing.assert_close(scaled.model.state_dict(), meant.model.state_dict())
    changed, meant = run(0.03, SAFE, auto_lr=AUTO_LR, start=tmp_path / "epoch_1.pth"), run(0.06)
    assert_same_lrs(changed, meant)
    assert changed.record.groups[-1][0]["max_lr"] == pytest.approx(meant.record.groups[-1][0]["max_lr"])


def frozen_head(lr_mult):
    rules = dict(custom_keys=dict(head=dict(lr_mult=lr_mult)))
    return dict(optim_wrapper=wrapper(paramwise_cfg=rules), param_scheduler=COSINE)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (dict(param_scheduler=COSINE, epochs=2), dict(param_scheduler=COSINE, epochs=4)),
        ({}, dict(param_scheduler=COSINE)),
        (dict(param_scheduler=COSINE), {}),
        (dict(param_scheduler=COSINE), dict(param_scheduler=[dict(type="ConstantMomentum"), *COSINE])),
        (
            dict(param_scheduler=COSINE),
            dict(param_scheduler=dict(type="OneCycleLR", eta_max=1, by_epoch=False)),
        ),
        (frozen_head(0), frozen_head(0.5)),
        (dict(auto_lr=None), dict(auto_lr=None, auto_scale_lr=dict(enable=True, base_batch_size=2))),
    ],
    ids=["longer", "added", "removed", "shifted", "another kind", "from zero", "mmengine's scaling"],
)
def test_a_resume_follows_the_configs_schedule(tmp_path, before, after):
    before, after = {"auto_lr": AUTO_LR, **before}, {"auto_lr": AUTO_LR, **after}
    train(tmp_path, SAFE, **before)
    meant = train(tmp_path / "meant", SAFE, **after)
    assert_same_lrs(resumed := train(tmp_path, SAFE, start=tmp_path / "epoch_1.pth", **after), meant)
    assert resumed.record.groups[0][0]["betas"] == pytest.approx(meant.record.groups[4][0]["betas"])
    again = train(tmp_path / "again", SAFE, start=tmp_path / "epoch_2.pth", **after)
    assert_same_lrs(again, meant)
    assert " in the checkpoint" not in toy.log_of(again)


def test_a_longer_run_keeps_what_a_plateau_has_taken_off_and_another_schedule_is_refused(tmp_path):
    plateau = dict(type="ReduceOnPlateauLR", monitor="toy/score", rule="less", patience=0, factor=0.5)
    options = dict(
        model=dict(type="NoisyRegressor"), size=8, val_cfg={}, val_evaluator=dict(type="EverBetter")
    )
    options["val_dataloader"] = toy.settings(".", size=8)["train_dataloader"]
    train(tmp_path, param_scheduler=plateau, **options)
    options.update(start=tmp_path / "epoch_3.pth", epochs=6)
    # The scores begin at 1 again, which is no better than the checkpoint's best.
    lrs = train(tmp_path, SAFE, param_scheduler=plateau, **options).record.lrs
    assert lrs.flatten().tolist() == [0.005, 0.0025, 0.00125]
    with pytest.raises(ConfigError, match="went by validation scores"):
        train(tmp_path, SAFE, param_scheduler=[WARM_UP, plateau], **options)


def test_a_setting_that_the_checkpoint_has_no_state_for_is_refused(tmp_path):
    train(tmp_path, optim_wrapper=wrapper(name="Adam"), epochs=1)
    with pytest.raises(ConfigError, match=r"amsgrad was False .* lacks the state"):
        amsgrad = wrapper(name="Adam", settings=dict(amsgrad=True))
        train(tmp_path, SAFE, start=tmp_path / "epoch_1.pth", optim_wrapper=amsgrad)


def every(interval):
    return dict(checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=interval))


@pytest.mark.parametrize(
    ("hooks", "others", "flexible"),
    [
        ([], {}, False),
        ([SAFE], dict(accumulative_counts=3), False),
        ([SAFE], dict(accumulative_counts=3), True),
        ([SAFE], dict(accumulative_counts=3, type="StepInBackwardOptimWrapper"), False),
    ],
    ids=["saved without our hook", "accumulating", "flexible", "in backward"],
)
def test_a_resume_goes_on_within_its_epoch_and_its_accumulation(tmp_path, hooks, others, flexible):
    options = dict(optim_wrapper=wrapper(**others), param_scheduler=COSINE, flexible=flexible)
    whole = train(tmp_path, *hooks, default_hooks=every(1), **options)
    for start in (5, 8):  # the second ends an epoch
        resumed = train(tmp_path / "resumed", SAFE, start=tmp_path / f"iter_{start}.pth", **options)
        assert resumed.record.losses == whole.record.losses[start:]
        toy.assert_same_weights(resumed.model, whole.model)


@HOOKS.register_module(force=True)
class Unfreezing(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        runner.model.backbone.requires_grad_(runner.iter >= 3)


@MODELS.register_module(force=True)
class FrozenBackbone(toy.ToyRegressor):
    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False)


def test_a_resume_keeps_the_accumulated_gradients_of_weights_that_a_hook_unfreezes(tmp_path):
    hooks, optim_wrapper = (SAFE, dict(type="Unfreezing")), toy.wrapper(accumulative_counts=3)
    options = dict(model=dict(type="FrozenBackbone"), optim_wrapper=optim_wrapper, epochs=2)
    whole = train(tmp_path, *hooks, default_hooks=every(5), **options)
    resumed = train(tmp_path / "resumed", *hooks, start=tmp_path / "iter_5.pth", **options)
    assert not whole.model.backbone[0].weight.equal(FrozenBackbone().backbone[0].weight)
    toy.assert_same_weights(resumed.model, whole.model)


def test_a_schedule_free_optimizer_saves_and_leaves_the_weights_to_evaluate(tmp_path):
    options = dict(optim_wrapper=wrapper(name="schedulefree.AdamWScheduleFree"))
    whole = train(tmp_path, SAFE, **options)
    model, loader = toy.ToyRegressor(), whole.train_dataloader
    optimizer = AdamWScheduleFree(model.parameters(), lr=0.01)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        optimizer.train()
        for batch in loader:
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.eval()
        saved = load_checkpoint(tmp_path / f"epoch_{epoch + 1}.pth")["state_dict"]
        torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=0)
    toy.assert_same_weights(whole.model, model)
    toy.assert_same_weights(train(tmp_path, SAFE, start=tmp_path / "epoch_1.pth", **options).model, model)

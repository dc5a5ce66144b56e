"""A stock mmengine ``Runner``, by config edits alone."""

import pytest
import torch
from mmengine import Config
from mmengine.optim import OptimWrapper
from support import toy

import mmopt_plugin
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.optimizers import OPTIMIZERS

SAFE_RESUME = dict(type="SafeResumeHook")
WARM_UP = dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=4)
SCHEDULES = {
    "none": None,
    "cosine": [WARM_UP, dict(type="CosineAnnealingLR", eta_min=1e-3, by_epoch=False, begin=2)],
    "mixed": [
        dict(type="MultiStepLR", milestones=[1, 2], gamma=0.5),
        dict(type="PolyLR", eta_min=5e-4, power=2, by_epoch=False),
        dict(type="CosineAnnealingMomentum", eta_min=0.5, by_epoch=False),
    ],
    "restarts": [
        dict(
            type="CosineRestartLR",
            periods=[5, 8],
            restart_weights=[1, 0.5],
            eta_min_ratio=0.1,
            by_epoch=False,
        )
    ],
}


def lion(lr=0.01):
    return dict(type="Lion", lr=lr, weight_decay=0.1, backend="reference")


def scaled(rule="sqrt", base_batch_size=2):
    return dict(type="AutoScaleLRHook", rule=rule, base_batch_size=base_batch_size)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_equals_a_hand_written_loop(tmp_path, name):
    """With accumulation, clipping, a schedule and EMA, under another project's scope."""
    arguments = dict(lr=0.01, weight_decay=0.1, backend="reference")
    wrapper = toy.wrapper(
        dict(type=f"mmopt_plugin.{name}", **arguments), accumulative_counts=2, clip_grad=dict(max_norm=0.5)
    )
    settings = toy.settings(
        tmp_path,
        epochs=2,
        optim_wrapper=wrapper,
        param_scheduler=[dict(type="ExponentialLR", gamma=0.5)],
        hooks=[dict(type="EMAHook", momentum=0.5)],
        default_scope=toy.SCOPE,
    )
    settings["train_dataloader"]["sampler"]["shuffle"] = False
    runner = toy.train(settings)

    model = toy.ToyRegressor()
    linear, norm = model.backbone[:2]
    groups = [
        dict(params=linear.parameters()),
        dict(params=norm.parameters(), weight_decay=0.0),
        dict(params=model.head.parameters(), lr=0.02),
    ]
    optimizer = OPTIMIZERS[name](groups, **arguments)
    for _ in range(2):
        for index, batch in enumerate(torch.utils.data.DataLoader(toy.ToyData(), 8)):
            (model(**batch)["loss"] / 2).backward()
            if index % 2:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.5
    toy.assert_same_weights(runner.model, model)
    assert not torch.equal(model.head.weight, toy.ToyRegressor().head.weight)
    count = 4 if name == "CautiousMuon" else 3  # the one matrix that Muon takes has a group to itself
    assert f"{name} with {count} parameter group(s)" in toy.log_of(runner)


@pytest.mark.parametrize("optimizer", [lion(), dict(type="LARS", lr=0.1, momentum=0.9, backend="reference")])
def test_momentum_schedulers_reach_the_update(tmp_path, optimizer):
    halve = [dict(type="ConstantMomentum", factor=0.5, by_epoch=False, end=100)]
    halved = dict(
        optimizer, **dict(betas=(0.45, 0.99)) if optimizer["type"] == "Lion" else dict(momentum=0.45)
    )
    by_scheduler = toy.train(
        toy.settings(tmp_path, optim_wrapper=toy.wrapper(optimizer), param_scheduler=halve)
    )
    toy.assert_same_weights(
        by_scheduler.model, toy.train(toy.settings(tmp_path, optim_wrapper=toy.wrapper(halved))).model
    )


def test_a_pure_python_config_equals_the_text_one(tmp_path):
    settings = toy.settings(tmp_path, hooks=[scaled(), SAFE_RESUME])
    text = "".join(f"{key} = {value!r}\n" for key, value in settings.items())
    (tmp_path / "text.py").write_text(text)
    names = ("Lion", "ParamwiseConstructor", "AutoScaleLRHook", "SafeResumeHook")
    for name in names:
        text = text.replace(repr(name), name)
    (tmp_path / "pure.py").write_text(
        f"from mmopt_plugin import {', '.join(names)}\n{text}experiment_name = 'pure'"
    )
    pure, text = (toy.train(Config.fromfile(tmp_path / name)) for name in ("pure.py", "text.py"))
    assert pure.cfg.optim_wrapper.constructor is mmopt_plugin.ParamwiseConstructor
    toy.assert_same_weights(pure.model, text.model)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_hook_gives_the_schedule_of_a_config_with_the_scaled_lr(tmp_path, schedule):
    def run(lr, *hooks):
        wrapper = toy.wrapper(lion(lr), accumulative_counts=4)
        return toy.train(
            toy.settings(tmp_path, optim_wrapper=wrapper, param_scheduler=SCHEDULES[schedule], hooks=hooks)
        )

    hooked, written = run(0.01, scaled("SQRT", "2")), run(0.04)
    torch.testing.assert_close(hooked.record.lrs, written.record.lrs, rtol=1e-12, atol=0)
    assert hooked.record.logged == pytest.approx(written.record.lrs[:, 0].tolist())
    assert "batch 8 x 1 process(es) x accumulation 4 = 32; lr 0.01 x sqrt(32 / 2)" in toy.log_of(hooked)


def test_the_hook_scales_one_cycles_peak(tmp_path):
    def run(peak, *hooks, **others):
        schedule = [dict(type="OneCycleLR", eta_max=peak, by_epoch=False)]
        return toy.train(toy.settings(tmp_path, param_scheduler=schedule, hooks=hooks, **others)).record.lrs

    expected = run(0.2)
    torch.testing.assert_close(run(0.1, scaled()), expected)
    resumed = run(0.1, scaled(), SAFE_RESUME, resume=True, load_from=str(tmp_path / "epoch_1.pth"))
    torch.testing.assert_close(resumed, expected[4:])


def test_the_hook_reads_a_batch_sampler(tmp_path):
    settings = toy.settings(tmp_path, epochs=1, hooks=[scaled("linear")])
    settings["train_dataloader"]["batch_sampler"] = dict(type=torch.utils.data.BatchSampler, drop_last=False)
    runner = toy.Runner(**{key: value for key, value in settings.items() if key != "custom_imports"})
    runner.train()
    assert runner.optim_wrapper.get_lr() == dict(base_lr=[0.04], lr=[0.04, 0.04, 0.08])


@pytest.mark.parametrize("schedule", ["none", "mixed"])
def test_a_resume_is_exact_and_never_scales_twice(tmp_path, schedule):
    def run(**others):
        hooks = [scaled(), SAFE_RESUME, dict(type="EMAHook", momentum=0.5)]
        return toy.train(toy.settings(tmp_path, param_scheduler=SCHEDULES[schedule], hooks=hooks, **others))

    whole = run()
    resumed = run(resume=True, load_from=str(tmp_path / "epoch_1.pth"))
    assert torch.equal(resumed.record.lrs, whole.record.lrs[4:])
    toy.assert_same_weights(resumed.model, whole.model)
    assert "Rescaling" not in toy.log_of(resumed)
    assert torch.equal(run(load_from=str(tmp_path / "epoch_1.pth")).record.lrs, whole.record.lrs)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_resume_on_another_batch_size_rescales_and_says_so(tmp_path, schedule):
    def run(folder, batch_size, **others):
        others.update(batch_size=batch_size, size=4 * batch_size, param_scheduler=SCHEDULES[schedule])
        return toy.train(toy.settings(tmp_path / folder, hooks=[scaled(), SAFE_RESUME], **others))

    run("small", 8)
    resumed = run("resumed", 32, resume=True, load_from=str(tmp_path / "small/epoch_2.pth"))
    torch.testing.assert_close(resumed.record.lrs, run("large", 32).record.lrs[8:], rtol=1e-9, atol=0)
    assert "scaled by 2, and a batch size of 32 needs 4. Rescaling" in toy.log_of(resumed)


def test_a_checkpoint_that_mmengine_scaled_is_not_scaled_again(tmp_path):
    theirs = dict(auto_scale_lr=dict(enable=True, base_batch_size=2), param_scheduler=SCHEDULES["cosine"])
    whole = toy.train(toy.settings(tmp_path, **theirs))
    ours = dict(hooks=[scaled("linear"), SAFE_RESUME], param_scheduler=SCHEDULES["cosine"])
    resumed = toy.train(toy.settings(tmp_path, resume=True, load_from=str(tmp_path / "epoch_1.pth"), **ours))
    torch.testing.assert_close(resumed.record.lrs[:, :3], whole.record.lrs[4:, :3])
    assert resumed.record.logged == pytest.approx(whole.record.lrs[4:, 0].tolist())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(hooks=[scaled()], auto_scale_lr=dict(enable=True, base_batch_size=2)), "would both scale"),
        (dict(hooks=[scaled(), scaled("linear")]), "twice"),
        (dict(hooks=[dict(type="AutoScaleLRHook", rul="sqrt")]), "Did you mean 'rule'"),
    ],
)
def test_the_hooks_mistakes(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        toy.train(toy.settings(tmp_path, **settings))


def test_the_hook_scales_each_of_several_optimizers(tmp_path):
    class TwoPart(toy.ToyRegressor):
        def train_step(self, data, optim_wrapper):
            loss = self(**data)["loss"]
            loss.backward()
            for wrapper in optim_wrapper.values():
                wrapper.step()
                wrapper.zero_grad()
            return dict(loss=loss)

    model = TwoPart()
    wrappers = {
        name: OptimWrapper(torch.optim.SGD(part.parameters(), lr=0.01), accumulative_counts=count)
        for name, part, count in (("backbone", model.backbone, 1), ("head", model.head, 4))
    }
    settings = toy.settings(tmp_path, epochs=1, model=model, optim_wrapper=wrappers, custom_hooks=[scaled()])
    del settings["custom_imports"]
    runner = toy.Runner(**settings, param_scheduler=dict(type="ExponentialLR", gamma=0.5, end=2))
    runner.train()
    assert runner.optim_wrapper.get_lr() == {"backbone.lr": [0.01], "head.lr": [0.02]}

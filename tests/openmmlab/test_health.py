"""``HealthHook`` on a Runner config, through the command."""

import json
import math

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper
from mmengine.registry import HOOKS, MODELS, OPTIM_WRAPPERS
from support import toy
from support.training import logged

from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint
from mmopt_plugin.trainer.cli import main

CAME = dict(type="CautiousCAME", lr=1e-3, backend="reference")
CLIP = dict(clip_grad=dict(max_norm=1))


@HOOKS.register_module(force=True)
class BadGradient(Hook):
    """Makes one weight's gradient NaN in these iterations, counted from 1."""

    def __init__(self, first, last=math.inf):
        self.first, self.last = first, last

    def before_train(self, runner):
        runner.model.backbone[0].weight.register_hook(
            lambda grad: grad * math.nan if self.first <= runner.iter + 1 <= self.last else grad
        )


@OPTIM_WRAPPERS.register_module(force=True)
class ScalingWrapper(OptimWrapper):
    """mmengine's own needs a GPU."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.loss_scaler = torch.amp.GradScaler("cpu")

    def backward(self, loss):
        super().backward(self.loss_scaler.scale(loss))

    def step(self):
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()


def run(work_dir, wrapper, *hooks, iterations=60, interval=10, flags=(), **others):
    settings = toy.settings(work_dir, optim_wrapper=wrapper, hooks=hooks, **others)
    settings["train_dataloader"]["dataset"]["size"] = 1000
    settings["train_cfg"] = dict(by_epoch=False, max_iters=iterations)
    settings["train_dataloader"]["sampler"]["type"] = "InfiniteSampler"
    settings["default_hooks"] = dict(
        logger=dict(type="LoggerHook", interval=interval, ignore_last=True),
        checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=iterations - 1),
    )
    (path := work_dir.with_suffix(".json")).write_text(json.dumps(settings))
    return main(["--cfg", str(path), *flags])


@pytest.mark.filterwarnings("ignore:.*non-finite gradient")
@pytest.mark.parametrize(
    ("wrapper", "extent"),
    [
        (dict(optimizer=CAME), "that weight was"),
        (dict(optimizer=CAME, **CLIP), "6 weights were"),
        (dict(optimizer=CAME, type="StepInBackwardOptimWrapper", **CLIP), "that weight was"),
        (dict(optimizer=dict(type="AdamW"), type="ScalingWrapper"), "all weights were"),
        (dict(optimizer=dict(type="AdamW", fused=True), type="ScalingWrapper"), "all weights were"),
    ],
    ids=["plain", "clipped", "in backward", "scaled", "scaled and fused"],
)
def test_25_skips_in_a_row_stop_the_run_and_name_the_weight(wrapper, extent, tmp_path, capsys):
    assert run(tmp_path / "run", wrapper, dict(type="BadGradient", first=11)) == 1
    assert (
        f"error: Stopped at iteration 35: the gradient of backbone.0.weight is not finite, and {extent} "
        "skipped 25 times in a row"
    ) in capsys.readouterr().err
    assert logged(tmp_path / "run", "skipped_steps") == [0, 10, 20]


@MODELS.register_module(force=True)
class WithBadExpert(toy.ToyRegressor):
    """Its expert is used in every second iteration."""

    def __init__(self, **unused):
        super().__init__()
        self.expert, self.calls = torch.nn.Parameter(torch.ones(3)), 0
        self.expert.register_hook(lambda grad: grad * math.nan)

    def forward(self, x, y, mode="loss"):
        self.calls += 1
        loss = super().forward(x, y)["loss"]
        return dict(loss=loss + self.expert.sum() if self.calls % 2 else loss)


@pytest.mark.filterwarnings("ignore:.*non-finite gradient")
@pytest.mark.parametrize(
    ("wrapper", "last"),
    [
        (dict(optimizer=CAME), 49),
        (dict(optimizer=CAME, **CLIP), 49),
        (dict(optimizer=CAME, type="StepInBackwardOptimWrapper"), 49),
        (dict(optimizer=dict(type="AdamW"), type="ScalingWrapper"), 51),  # the first skip names no weight
    ],
    ids=["plain", "clipped", "in backward", "scaled"],
)
def test_an_expert_that_is_nan_whenever_it_is_used_stops_the_run(wrapper, last, tmp_path, capsys):
    assert run(tmp_path / "run", wrapper, model=dict(type="WithBadExpert")) == 1
    assert f"Stopped at iteration {last}: the gradient of expert is not finite" in capsys.readouterr().err
    assert logged(tmp_path / "run", "skipped_steps")[:4] == [5, 10, 15, 20]


@MODELS.register_module(force=True)
class WithAnySettings(toy.ToyRegressor):
    def __init__(self, **unused):
        super().__init__()


@pytest.mark.parametrize(
    ("part", "is_pretrained"),
    [
        (dict(pretrained=None, neck=dict(pretrained=False), head=dict(pretrained="")), False),
        (dict(type="PretrainedNet", pretrained_window_sizes=[8], name="pretrained"), False),
        (dict(init_cfg=dict(type="Pretrained", checkpoint=None)), False),
        (dict(pretrained="torchvision://resnet50"), True),
        (dict(init_cfg=[dict(type="Xavier"), dict(type="Pretrained", checkpoint="a.pth")]), True),
    ],
)
def test_only_a_pretrained_model_may_move_as_little_as_a_fine_tune(part, is_pretrained, tmp_path, capsys):
    wrapper, model = dict(optimizer=dict(type="SGD", lr=1e-4)), dict(type="WithAnySettings", part=part)
    assert run(tmp_path / "run", wrapper, iterations=41, model=model) == 0
    assert ("too low" not in capsys.readouterr().out) == is_pretrained


@pytest.mark.filterwarnings("ignore:.*non-finite gradient")
def test_fewer_skips_are_named_and_counted_also_through_a_resume(tmp_path, capsys):
    hooks = [dict(type="BadGradient", first=first, last=first + 23) for first in (2, 27)]
    assert run(tmp_path / "run", dict(optimizer=CAME), *hooks) == 0
    assert capsys.readouterr().out.count("the gradient of backbone.0.weight is not finite") == 2
    assert run(tmp_path / "run", dict(optimizer=CAME), iterations=70, flags=["--resume"]) == 0
    assert logged(tmp_path / "run", "skipped_steps")[-2:] == [48, 48]


def test_weights_that_another_optimizer_has_made_nan_stop_the_run(tmp_path, capsys):
    assert run(tmp_path / "run", dict(optimizer=dict(type="AdamW")), dict(type="BadGradient", first=10)) == 1
    assert "Stopped at iteration 10: backbone.0.weight became NaN" in capsys.readouterr().err


@pytest.mark.parametrize("counts", [1, 3])
def test_the_scalars_are_those_of_the_weights_and_the_norms(counts, tmp_path):
    """Lion moves every element by its lr. With accumulation, the line at 10 shows the update at 9."""
    wrapper = dict(
        optimizer=dict(type="Lion", lr=0.01), accumulative_counts=counts, clip_grad=dict(max_norm=4)
    )
    last = 10 if counts == 1 else 9
    assert run(tmp_path / "run", wrapper, iterations=11 if counts == 1 else 12) == 0
    saved = load_checkpoint(tmp_path / f"run/iter_{10 if counts == 1 else 11}.pth")
    weights = saved["state_dict"].values()
    expected = 0.01 / torch.cat([weight.flatten() for weight in weights]).abs().mean().item()
    assert logged(tmp_path / "run", "update_ratio") == [pytest.approx(expected, rel=0.03)]
    worst = max(0.01 / weight.abs().mean().item() for weight in weights)
    assert logged(tmp_path / "run", "max_update_ratio") == [pytest.approx(worst, rel=0.3)]
    norms = saved["message_hub"]["log_scalars"]["train/grad_norm"].data[0][: last // counts]
    assert logged(tmp_path / "run", "clipped") == [(norms > 4).mean()]
    assert counts > 1 or 0 < (norms > 4).mean() < 1


@pytest.mark.parametrize(
    ("lr", "others", "verdict"),
    [
        (1e-2, {}, None),
        (3.0, {}, "too high"),
        (1e-5, {}, "too low"),
        (
            1e-2,
            dict(param_scheduler=dict(type="LinearLR", start_factor=1e-6, by_epoch=False, end=10**5)),
            None,
        ),
        (1e-5, dict(hooks=[dict(type="HealthHook", healthy_range=[1e-6, 1])]), None),
    ],
)
def test_an_lr_far_off_gets_one_warning(lr, others, verdict, tmp_path, capsys):
    hooks, others = others.get("hooks", ()), {key: others[key] for key in others.keys() - {"hooks"}}
    assert run(tmp_path / "run", dict(optimizer=dict(type="Lion", lr=lr)), *hooks, **others) == 0
    output = capsys.readouterr().out
    assert output.count("outside the healthy range") == bool(verdict) and (verdict or "") in output


def test_it_changes_no_bit_and_samples_only_for_a_log_line(tmp_path, monkeypatch):
    def trained(name, *hooks):
        logger = dict(logger=dict(type="LoggerHook", interval=3))
        model = dict(type="NoisyRegressor")
        return toy.train(toy.settings(tmp_path / name, model=model, hooks=hooks, default_hooks=logger)).model

    take, calls = torch.Tensor.take, []
    monkeypatch.setattr(torch.Tensor, "take", lambda *arguments: calls.append(1) or take(*arguments))
    toy.assert_same_weights(trained("watched", dict(type="mmopt_plugin.HealthHook")), trained("plain"))
    # Six tensors: thrice at the start and for each epoch's one line, and once for each save and at the end.
    assert len(calls) == 6 * (3 * (1 + 3) + 3 + 1)


@pytest.mark.parametrize("iterations", [16, 13], ids=["at a save", "at the last save"])
def test_nan_weights_between_log_lines_are_neither_saved_nor_a_success(iterations, tmp_path, capsys):
    hooks = dict(type="HealthHook"), dict(type="BadGradient", first=13)
    assert run(tmp_path / "run", dict(optimizer=dict(type="AdamW")), *hooks, iterations=iterations) == 1
    assert "backbone.0.weight" in capsys.readouterr().err
    saved = [load_checkpoint(path)["state_dict"] for path in (tmp_path / "run").glob("*.pth")]
    assert len(saved) == (iterations == 13)
    assert all(weight.isfinite().all() for weights in saved for weight in weights.values())

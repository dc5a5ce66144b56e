"""A run on the digits: what it computes, says and leaves."""

import contextlib
import io
import math
import re

import diffusers
import pytest
import torch
from came_pytorch import CAME
from mmengine.registry import OPTIMIZERS
from PIL import Image
from support.faults import usual_signals  # noqa: F401 (an autouse fixture)
from support.mmengine_globals import isolation
from support.shipped_runs import SHIPPED, assert_trains_previews_stops_and_resumes
from support.training import (
    DEMO,
    DIGITS,
    ROOT,
    SHORT,
    arguments,
    checkpoint,
    exported,
    logged,
    reference_path,
    refusal,
    relative_distance,
    summary,
    train,
    train_unfused,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.optimizer import register_optimizer_step_pre_hook

import mmopt_plugin
from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.config.settings import parse_config
from mmopt_plugin.trainer.config.shipped import find_config, shipped_configs
from mmopt_plugin.trainer.data.batches import Progress, UpdateBatches
from mmopt_plugin.trainer.plots import CURVES, draw_losses
from mmopt_plugin.trainer.tasks.digits import Digits

ONE_FOR_EACH_ALGORITHM = [
    "digits/pixart_came.py",
    *(
        f"digits/sana_{name}.py"
        for name in ("adamw8bit", "lion8bit", "dowg8bit", "lars8bit", "cautious_muon")
    ),
]


def digits_task(name, options):
    config = parse_config(read_config(find_config(name), {**options, "work_dir": "unused"}))
    return config, Digits(config)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The run of `make demo`: its work dir, and what it printed."""
    work_dir = tmp_path_factory.mktemp("demo")
    with isolation(), contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(arguments(work_dir, cfg=ROOT / DEMO)) == 0
    return work_dir, output.getvalue()


@pytest.mark.slow
def test_the_demo_learns_the_digits(demo):
    result = summary(demo[0])
    assert result["sample_accuracy"] >= 0.85
    assert result["final_loss"] < result["first_loss"] / 3
    assert (result["steps"], result["effective_batch_size"]) == (600, 32)


@pytest.mark.slow
def test_the_demo_steps_every_weight_on_the_fused_path(demo):
    work_dir, output = demo
    backend = "triton" if torch.cuda.is_available() else "cpu"
    assert summary(work_dir)["backend"] == backend
    assert f"Back end: {backend} steps 187,012 weights" in output and "reference" not in output


@pytest.mark.slow
def test_the_demos_state_is_in_8_bits(demo):
    result, last = summary(demo[0]), checkpoint(demo[0], 600)
    state = [v for entry in last["optimizer"]["state"].values() for v in entry.values() if torch.is_tensor(v)]
    assert sum(v.numel() for v in state if v.dtype == torch.int8) > 0.9 * result["parameters"]
    assert result["state_bytes"] == pytest.approx(sum(v.nbytes for v in state), rel=0.01)


@pytest.mark.slow
def test_the_demo_exports_its_average_for_diffusers(demo):
    work_dir, _ = demo
    model = diffusers.SanaTransformer2DModel.from_pretrained(work_dir / "transformer")
    assert model.num_parameters() == summary(work_dir)["parameters"]
    average = checkpoint(work_dir, 600)["ema_state_dict"]
    torch.testing.assert_close(model.state_dict(), average, rtol=0, atol=0)


@pytest.mark.slow
def test_the_demo_shows_its_progress(demo):
    work_dir, output = demo
    assert "eta: " in output
    for name in ("loss.png", "samples.png"):
        assert min(Image.open(work_dir / name).size) >= 400
    events = EventAccumulator(str(next(work_dir.glob("*/vis_data")))).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(50, 601, 50))


def test_the_loss_is_plotted_with_values_that_are_missing(tmp_path):
    curves = {1: [0.0] * len(CURVES), 3: [math.nan] * len(CURVES)}
    draw_losses([1.0, math.nan, 0.5], 2, tmp_path / "loss.png", {0: 1.0, 3: math.inf}, curves)
    assert min(Image.open(tmp_path / "loss.png").size) >= 400


def test_a_run_equals_a_plain_loop_with_came_pytorch(tmp_path):
    """Scaling, warm-up, cosine, accumulation, clipping and EMA, each counted in optimizer updates."""
    options = {
        **SHORT,
        "model.dropout": 0,
        "gradient_clip": 0.5,
        "ema_rate": 0.3,
        "auto_lr.base_batch_size": 3,
    }
    result = train_unfused(tmp_path, options, cfg="digits/pixart_came.py")

    unsplit = {**options, "train_batch_size": 12, "gradient_accumulation_steps": 1}
    config, task = digits_task("digits/pixart_came.py", unsplit)
    model, batches = task.initial_transformer(), UpdateBatches(task.examples(), config, Progress())
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    optimizer = CAME(model.parameters(), lr=1.0)
    lrs = [0.0] + [2e-3 * (1 + math.cos(math.pi * step / 5)) / 2 for step in range(5)]
    average, losses = start, []
    for step, lr in enumerate(lrs):
        (batch,) = batches[step]
        noisy, timesteps, target = task.objective()(batch)
        loss = (model(noisy, batch.text, timesteps).sample - target).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        rate = min(0.3, (1 + step) / (10 + step))
        average = {name: rate * average[name] + (1 - rate) * w for name, w in model.state_dict().items()}
        losses.append(loss.item())

    assert result["lr"] == pytest.approx(2e-3) and result["effective_batch_size"] == 12
    assert logged(tmp_path, "lr") == pytest.approx(lrs)
    assert checkpoint(tmp_path, 6)["losses"].tolist() == pytest.approx(losses, rel=1e-3)
    # Keys and their biases get gradients of pure rounding error, which CAME scales up to full steps.
    start = {name: w for name, w in start.items() if not re.search(r"to_k\.bias|attn2\.to_[qk]", name)}
    assert relative_distance(checkpoint(tmp_path, 6)["state_dict"], model.state_dict(), start) < 1e-3
    assert relative_distance(exported(tmp_path), average, start) < 1e-3


def test_every_optimizer_has_a_fragment_and_a_digits_config():
    classes = set(mmopt_plugin.optimizers.OPTIMIZERS.values())
    for pattern in ("_base_/optimizers/*.py", "digits/*.py"):
        configs = map(read_config, shipped_configs().glob(pattern))
        assert {OPTIMIZERS.get(config.optimizer.type) for config in configs} >= classes


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_each_config_trains_previews_stops_and_resumes(name, pipelines, photos, tmp_path):
    assert_trains_previews_stops_and_resumes(name, pipelines, photos, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_FOR_EACH_ALGORITHM)
def test_the_loss_clearly_falls(name, tmp_path):
    train_unfused(tmp_path, {"max_steps": 100, "train_batch_size": 16}, cfg=name)
    losses = checkpoint(tmp_path, 100)["losses"]
    assert losses[-10:].mean() < 0.65 * losses[:5].mean()


@pytest.mark.slow
def test_bf16_weights_move_at_a_tiny_lr_and_their_average_follows(tmp_path):
    options = {"max_steps": 40, "train_batch_size": 4, "weight_dtype": "bf16", "lr_schedule_args": None}
    options |= {"auto_lr": None, "optimizer.lr": 1e-4, "save_model_steps": 39, "model.num_layers": 1}
    train_unfused(tmp_path, options, cfg="digits/sana_lion.py")

    before, after = checkpoint(tmp_path, 39), checkpoint(tmp_path, 40)
    assert {weight.dtype for weight in after["state_dict"].values()} == {torch.bfloat16}
    # These start at 1, where bf16's spacing is 40 times the step: rounding to nearest would hold them.
    assert (after["state_dict"]["caption_norm.weight"] != 1).any()
    for name, average in after["ema_state_dict"].items():
        expected = before["ema_state_dict"][name].lerp(after["state_dict"][name].float(), 9 / 49)
        torch.testing.assert_close(average, expected, rtol=1e-6, atol=1e-9)


def test_mixed_precision_follows_fp32(tmp_path):
    options = {**SHORT, "model.dropout": 0, "max_steps": 3, "model.num_layers": 1}
    train_unfused(tmp_path / "fp32", options)
    for precision in ("fp16", "bf16"):
        train_unfused(tmp_path / precision, {**options, "mixed_precision": precision})
        mixed = checkpoint(tmp_path / precision, 3)
        assert {weight.dtype for weight in mixed["state_dict"].values()} == {torch.float32}
        assert ("loss_scaler" in mixed) == (precision == "fp16")
        for name in ("loss", "grad_norm"):  # the norm is that of the unscaled gradient
            ours, exact = logged(tmp_path / precision, name), logged(tmp_path / "fp32", name)
            assert ours != exact and ours == pytest.approx(exact, rel=0.03)


def test_epochs_count_updates_and_see_each_example_once():
    options = {"max_steps": None, "num_epochs": 2, "train_batch_size": 599, "class_dropout_prob": 0.25}
    config, task = digits_task(DIGITS, options)
    examples = task.examples()
    batches = UpdateBatches(examples, config, Progress())
    assert len(batches) == 6
    assert len(UpdateBatches(examples, config, Progress(), world_size=4)) == 2
    assert len(UpdateBatches(examples, config, Progress(steps=5, samples=1797))) == 8

    epochs = [torch.cat([batches[step][0].latents for step in steps]) for steps in (range(3), range(3, 6))]
    assert not torch.equal(*epochs)
    for epoch in epochs:
        assert sorted(epoch.flatten(1).tolist()) == sorted(examples.images.flatten(1).tolist())
    dropped = torch.cat([batches[step][0].text.sum((1, 2)) == 0 for step in range(6)])
    assert dropped.float().mean() == pytest.approx(0.25, abs=0.03)


def test_the_saved_config_gives_the_same_run_and_is_not_scaled_twice(tmp_path):
    keys = {"to_q": dict(lr_mult=3), "attn1": dict(lr_mult=0.5)}  # the last one wins, so the order matters
    first = train_unfused(
        tmp_path / "first", {**SHORT, "max_steps": 3, "optimizer.paramwise_cfg.custom_keys": keys}
    )
    assert first["lr_scale"] == pytest.approx(math.sqrt(12 / 256))
    assert first["lr"] == pytest.approx(1e-3 * math.sqrt(12 / 256))
    assert train(tmp_path / "again", cfg=tmp_path / "first/sana_came8bit.py") == first
    torch.testing.assert_close(exported(tmp_path / "again"), exported(tmp_path / "first"), rtol=0, atol=0)


def test_a_config_inside_the_work_dir_is_left_alone(tmp_path):
    text = f"_base_ = [{str(find_config('digits/sana_adamw.py'))!r}]\nmax_steps = 1  # mine\n"
    (tmp_path / "mine.py").write_text(text)
    train(tmp_path, cfg=tmp_path / "mine.py")
    assert (tmp_path / "mine.py").read_text() == text


def test_a_loss_that_stays_non_finite_stops_the_run(tmp_path, capsys):
    options = {"optimizer.lr": 1e30, "train_batch_size": 2, "save_model_steps": 5, "lr_schedule_args": None}
    options |= {"model.num_layers": 1, **reference_path()}
    for max_steps, last in ((1000, 26), (4, 4)):
        message = refusal(capsys, tmp_path, {**options, "max_steps": max_steps}, cfg="digits/sana_lion.py")
        assert f"Stopped at step {last}: the loss is non-finite" in message
        assert not list(tmp_path.glob("*.pth")) and not (tmp_path / "summary.json").exists()


def test_one_bad_batch_costs_one_update_even_with_adamw(tmp_path, monkeypatch, capsys):
    fetch = UpdateBatches.__getitem__

    def with_a_bad_batch(self, step):
        batches = fetch(self, step)
        if step == 2 and batches:
            batches[0].latents[0] = math.nan
        return batches

    monkeypatch.setattr(UpdateBatches, "__getitem__", with_a_bad_batch)
    train_unfused(tmp_path, {**SHORT, "save_model_steps": 2, "max_steps": 3}, cfg="digits/sana_adamw.py")
    before, after = (checkpoint(tmp_path, step)["state_dict"] for step in (2, 3))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    result = train_unfused(tmp_path, SHORT, "--resume", cfg="digits/sana_adamw.py")
    assert result["skipped_steps"] == 1
    assert checkpoint(tmp_path, 6)["losses"].isfinite().tolist() == [True, True, False, True, True, True]
    assert "Step 3: non-finite loss" in capsys.readouterr().out


def test_a_dry_run_describes_the_groups_and_writes_nothing(tmp_path, capsys):
    options = {"optimizer.paramwise_cfg.bias_lr_mult": 2, "gradient_accumulation_steps": 32}
    assert main(arguments(tmp_path / "run", options, "--dry-run")) == 0
    output = capsys.readouterr().out
    assert re.search(r"0\.004 .*bias_lr_mult.*\.bias", output)
    assert "Effective batch size: 1024" in output and "0.002 (0.001 x 2 " in output
    assert "AdamW 1.5 MB (8.00 B per parameter)" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "optimizer", "lr", "batch", "warm_up", "clip", "parameters", "state"),
    [
        ("pixart/pixart_alpha_512px_adamw.py", "AdamW", 2e-5, 38, 1000, 0.01, "610,", "4.89 GB"),
        ("pixart/pixart_sigma_256px_came.py", "CAME", 2e-5, 64, 1000, 0.01, "610,", "2.45 GB"),
        ("sana/sana_600m_512px_came.py", "CAMEWrapper", 1e-4, 128, 2000, 0.1, "591,", "2.38 GB"),
        ("sana/sana_1600m_1024px_came8bit.py", "CAME8BitWrapper", 1e-4, 64, 2000, 0.1, "1,604,", "1.64 GB"),
    ],
)
@pytest.mark.slow
def test_the_recipes(name, optimizer, lr, batch, warm_up, clip, parameters, state, tmp_path, capsys):
    cfg = read_config(find_config(name))
    assert (cfg.lr_schedule_args.num_warmup_steps, cfg.gradient_clip) == (warm_up, clip)
    assert (cfg.lr_schedule, cfg.mixed_precision) == ("constant", "fp16")
    assert main(arguments(tmp_path, None, "--dry-run", cfg=name)) == 0
    output = capsys.readouterr().out
    assert f"Learning rate: {lr * math.sqrt(batch / 256):.6g} " in output
    assert f"state for {parameters}" in output and f": {optimizer} {state}" in output
    assert ("AdamW 12.8 GB" in output) == ("1600m" in name)


def test_a_users_file_with_the_saved_configs_name_is_left_alone(tmp_path):
    (tmp_path / "sana_came8bit.py").write_text("print('mine')\n")
    train_unfused(tmp_path, {"max_steps": 1})
    assert (tmp_path / "sana_came8bit.py").read_text() == "print('mine')\n"
    assert "max_steps = 1\n" in (tmp_path / "sana_came8bit_saved.py").read_text()


def test_an_optimizer_that_cannot_be_sized_in_advance_still_trains(tmp_path):
    optimizer = dict(_delete_=True, type="torch.optim.Adafactor", lr=1e-3)
    result = train(tmp_path, {"max_steps": 2, "optimizer": optimizer})
    assert 0 < result["state_bytes"] < 8 * result["parameters"]


def test_a_back_end_that_cannot_run_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mmopt_plugin.backends.triton.batch.INTERPRETED", torch.cuda.is_available())
    assert "optimizer.backend" in refusal(capsys, tmp_path, {"optimizer.backend": "triton"})


def test_the_back_end_named_is_the_one_that_stepped(tmp_path, capsys):
    def with_strided_gradients(optimizer, *_):
        """No kernel takes these, and nothing shows it before the step."""
        for weight in (p for group in optimizer.param_groups for p in group["params"]):
            weight.grad = torch.stack([weight.grad] * 2, dim=-1)[..., 0]

    with register_optimizer_step_pre_hook(with_strided_gradients):
        assert train(tmp_path, {"max_steps": 1}, cfg=DEMO)["backend"] == "reference"
    assert re.findall(r"Back end: (\w+)", capsys.readouterr().out) == ["reference"]
    assert train(tmp_path, {"max_steps": 1}, "--resume", cfg=DEMO)["backend"] == "reference"  # without a step


def test_a_warm_up_by_share_and_a_floor_for_the_cosine(tmp_path):
    schedule = dict(num_warmup_steps=None, warmup_ratio=0.3, min_lr_ratio=0.2)
    options = {
        "max_steps": 6,
        "log_interval": 1,
        "train_batch_size": 2,
        "auto_lr": None,
        "optimizer.lr": 1e-3,
    }
    train_unfused(tmp_path, {**options, "lr_schedule": "cosine", "lr_schedule_args": schedule})
    falling = [0.6 + 0.4 * math.cos(math.pi * step / 4) for step in range(4)]
    assert logged(tmp_path, "lr") == pytest.approx([1e-3 * factor for factor in (0, 0.5, *falling)])

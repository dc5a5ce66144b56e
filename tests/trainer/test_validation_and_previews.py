"""Validation, samples and custom hooks: what they show, and that they leave the training alone."""

import os
import signal
import sys
import weakref
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, VISBACKENDS
from mmengine.visualization import BaseVisBackend
from PIL import Image
from support import training
from support.faults import mishap, usual_signals  # noqa: F401 (an autouse fixture)
from support.recipes import PIPELINES, RECIPES, quick, task_of
from support.training import arguments, assert_same_run, checkpoint, logged, refusal, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.data.batches import validation_batch

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

SHORT = {**training.SHORT, "model.num_layers": 1, "gradient_accumulation_steps": 1}


@pytest.mark.slow
def test_watching_changes_no_bit_of_the_training(pipelines, photos, tmp_path, capsys):
    (held_out := tmp_path / "held out").mkdir()
    Image.open(photos / "camera.png").rotate(90).save(held_out / "a.png")
    (held_out / "a.txt").write_text("a man on his side")
    options, cfg = quick(pipelines["sana"], photos, max_steps=5, ema_rate=0.9), RECIPES["sana"]
    train(tmp_path / "plain", options, cfg=cfg)
    watching = {"data.validation_root": held_out, "eval_steps": 2, "eval_sampling_steps": 2}
    run = photos / "run"  # whose pictures must not be taken for data
    result = train(run, {**options, **watching, "validation_prompts": ["a cat", "$5 <b>/"]}, cfg=cfg)
    assert_same_run(tmp_path / "plain", run, 5)

    losses = result["validation_losses"]
    assert list(losses) == ["0", "2", "4", "5"] and result["validation_loss"] == losses["5"]
    assert f"Step 4: validation_loss {losses['4']:.4f}" in capsys.readouterr().out
    events = EventAccumulator(str(next(run.glob("*/vis_data")))).Reload()
    assert {str(e.step): e.value for e in events.Scalars("validation_loss")} == pytest.approx(losses)
    assert [event.step for event in events.Images("samples/1")] == [2, 4]
    assert len(list(run.glob("samples/step_00000[24]_[01].png"))) == 4
    assert (run / "samples/prompts.txt").read_text() == "0: a cat\n1: $5 <b>/\n"

    _, task = task_of("sana", pipelines["sana"], photos, run, **watching)
    examples = task.examples()
    assert (len(examples), examples.held_out) == (4, [4])
    batch = validation_batch(examples, 4, seed=0)
    noisy, timesteps, target = task.objective()(batch)
    average = (
        PIPELINES["sana"].from_pretrained(pipelines["sana"]).transformer.from_pretrained(run / "transformer")
    )
    caption = batch.text[:, : batch.text_mask[0].sum()]  # without its padding
    loss = (average(noisy, caption, timesteps).sample - target).square().mean()
    assert losses["5"] == pytest.approx(loss.item(), rel=1e-5)


def test_held_out_noise_is_fixed(tmp_path):
    options = {**SHORT, "optimizer.lr": 0, "data.validation_share": 0.005, "eval_steps": 3}
    result = train(tmp_path, {**options, "eval_sampling_steps": 6})
    assert len(result["validation_losses"]) == 3 and len(set(result["validation_losses"].values())) == 1
    assert result["buckets"] == {"8x8": 1797 - 9} and (tmp_path / "samples/step_000006.png").exists()


@HOOKS.register_module(force=True)
class CountingHook(Hook):
    def __init__(self, start):
        self.count = start

    def after_train_iter(self, runner, **_):
        self.count += 1

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint["count"] = self.count if self.count < 1000 else self

    def after_load_checkpoint(self, runner, checkpoint):
        self.count = checkpoint["count"]


def test_custom_hooks_run_and_keep_their_state(tmp_path, capsys):
    options = {**SHORT, "custom_hooks": [dict(type="CountingHook", start=100, priority="LOW")]}
    train(tmp_path, {**options, "max_steps": 2})
    train(tmp_path, {**options, "max_steps": 3}, "--resume")
    assert checkpoint(tmp_path, 3)["count"] == 103
    for hook, word in [
        (dict(type="CountingHook", start=1000), "plain values"),
        (dict(type="CountingHok"), "'CountingHook'"),
        (dict(type="CountingHook", begin=1), "begin"),
        (dict(type="EMAHook"), "ema_rate"),
    ]:
        assert word in refusal(capsys, tmp_path / "bad", {**SHORT, "custom_hooks": [hook]})


@pytest.mark.slow
def test_early_stopping_ends_the_run_at_one_step_however_it_is_resumed(tmp_path):
    hook = dict(type="EarlyStoppingHook", monitor="validation_loss", rule="less", min_delta=10, patience=2)
    options = {**SHORT, "custom_hooks": [hook], "data.validation_share": 0.002, "eval_steps": 2}
    result = train(whole := tmp_path / "whole", options)
    assert result["steps"] == 4 and train(whole, options, "--resume") == result
    for step in (2, 4):  # the signal comes ahead of the held-out loss
        cut = tmp_path / str(step)
        assert main(arguments(cut, {**options, "custom_hooks": [hook, mishap(step, "SIGTERM")]})) == 143
        assert step not in checkpoint(cut, step)["validation_losses"]
        assert train(cut, options, "--resume") == result
    assert train(whole, {**options, "custom_hooks": [dict(hook, patience=3)]}, "--resume")["steps"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("when", ["in the step", "while drawing"])
def test_a_signal_saves_before_any_picture_is_drawn(when, tmp_path):
    passes = []

    def note(module, _):
        if type(module).__name__ == "SanaTransformer2DModel" and not module.training:
            passes.append(os.kill(os.getpid(), signal.SIGTERM))

    hooks = [mishap(2, "SIGTERM")] if when == "in the step" else []
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        options = {**SHORT, "eval_sampling_steps": 2, "custom_hooks": hooks}
        assert main(arguments(tmp_path / "cut", options)) == 143
    assert len(passes) == (when == "while drawing") and not (tmp_path / "cut/samples").exists()
    train(tmp_path / "plain", {**SHORT, "save_model_steps": 2})
    for key in ("state_dict", "ema_state_dict"):
        ours, plain = (checkpoint(tmp_path / name, 2)[key] for name in ("cut", "plain"))
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)


@VISBACKENDS.register_module(force=True)
class NotingBackend(BaseVisBackend):
    seen = experiment = None

    def _init_env(self):
        NotingBackend.seen = []

    def add_config(self, config):
        self._init_env()
        self.seen.append(("config", config.max_steps))

    def add_scalars(self, scalars, step=0, file_path=None):
        self.seen.extend((name, step) for name in scalars.keys() & {"loss", "validation_loss"})

    def add_image(self, name, image, step=0):
        self.seen.append((name, step))


def test_the_visualizers_back_ends_get_the_config_the_numbers_and_the_pictures(tmp_path):
    options = {**SHORT, "max_steps": 1, "data.validation_share": 0.002, "eval_sampling_steps": 1}
    train(tmp_path, {**options, "visualizer.vis_backends": [dict(type="NotingBackend")]})
    names = [("config", 1), ("validation_loss", 0), ("validation_loss", 1), ("loss", 1), ("samples/0", 1)]
    assert NotingBackend.seen == names and len(logged(tmp_path, "loss")) == 1


def test_weights_and_biases_and_mlflow_get_no_files(tmp_path, monkeypatch):
    """mmengine's real back ends, over stand-ins for the services' clients."""
    clients = {name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in ("wandb", "mlflow")}
    for name, client in clients.items():
        monkeypatch.setitem(sys.modules, name, client)
    (tmp_path / "private.py").write_text("")
    backends = [dict(type="WandbVisBackend"), dict(type="MLflowVisBackend")]
    train(tmp_path, {"max_steps": 1, "model.num_layers": 1, "visualizer.vis_backends": backends})

    (sent,) = clients["wandb"].config.update.call_args.args
    assert sent["max_steps"] == 1 and "visualizer" not in sent and not clients["wandb"].run.log_code.called
    assert clients["mlflow"].end_run.called and not clients["mlflow"].log_artifact.called


def test_early_stopping_needs_a_held_out_loss(tmp_path, capsys):
    hooks = [dict(type="EarlyStoppingHook", monitor="validation_loss", rule="less")]
    assert "data.validation_share" in refusal(capsys, tmp_path, {"custom_hooks": hooks}, "--dry-run")


@pytest.mark.slow
def test_no_room_for_samples_does_not_end_the_run(tmp_path, capsys):
    def out_of_memory(module, _):
        if not module.training and not (tmp_path / "run/transformer").exists():
            raise torch.cuda.OutOfMemoryError

    train(tmp_path / "plain", SHORT)
    with torch.nn.modules.module.register_module_forward_pre_hook(out_of_memory):
        train(tmp_path / "run", {**SHORT, "eval_sampling_steps": 4})
    assert "Step 4: no room" in capsys.readouterr().out
    assert_same_run(tmp_path / "plain", tmp_path / "run", 6)


@pytest.mark.slow
def test_the_log_says_what_ends_the_run(tmp_path, capsys):
    train(tmp_path, {"max_steps": 2000, "num_epochs": 1, "train_batch_size": 900, "model.num_layers": 1})
    output = capsys.readouterr().out
    assert "up to step 2, where num_epochs=1 ends the run" in output and "set num_epochs=None" in output


@pytest.mark.slow
def test_the_encoders_are_gone_whenever_the_transformer_trains(pipelines, photos, tmp_path):
    encoders, alive = weakref.WeakSet(), []

    def note(module, _):
        kind = type(module)
        if kind.__module__.endswith(("autoencoder_dc", "modeling_gemma2")) and list(module.parameters()):
            encoders.add(module)
            alive.append(None)
        elif kind.__name__ == "SanaTransformer2DModel" and module.training:
            alive.append([type(encoder).__name__ for encoder in encoders])

    options = quick(pipelines["sana"], photos, validation_prompts=["a"], eval_sampling_steps=1)
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        train(tmp_path, options, cfg=RECIPES["sana"])
    assert None in alive and [names for names in alive if names is not None] == [[], []]

"""Runner configs where two features meet: other runners, changed constructors, logs and workers."""

import json
import os
import select
import signal

import pytest
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper
from mmengine.registry import HOOKS, MODELS
from support import toy
from support.faults import mishap, usual_signals  # noqa: F401 (an autouse fixture)

from mmopt_plugin import ConfigError
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint
from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.process.stopping import Stopped, StopRequest
from mmopt_plugin.trainer.runner.stock_runner import run_stock_config

SGD = dict(type="SGD", lr=0.1, momentum=0.9, weight_decay=0.1)
PLAIN = dict(optimizer=SGD)
SEVERAL = dict(constructor="ParamwiseConstructor", backbone=PLAIN, head=PLAIN)


@MODELS.register_module(force=True)
class AnyOptimizers(toy.ToyRegressor):
    def train_step(self, data, optim_wrapper):
        for wrapper in optim_wrapper.values() if hasattr(optim_wrapper, "values") else [optim_wrapper]:
            self.zero_grad()
            wrapper.update_params((losses := self(**data))["loss"])
        return losses


def run(work_dir, *hooks, resume=False, **others):
    others = {"model": dict(type="AnyOptimizers"), "optim_wrapper": PLAIN, "epochs": 2, **others}
    settings = {**toy.settings(work_dir, **others), "custom_hooks": list(hooks)}
    run_stock_config(Config(settings, format_python_code=False), resume=resume, dry_run=False)


@pytest.mark.parametrize(
    "options",
    [dict(runner_type="FlexibleRunner", env_cfg={}), dict(optim_wrapper=SEVERAL)],
    ids=["flexible", "several optimizers"],
)
def test_a_stop_within_an_epoch_resumes_exactly(tmp_path, options):
    options = dict(options, default_hooks=dict(checkpoint=dict(type="CheckpointHook", interval=1)))
    run(tmp_path / "whole", **options)
    with pytest.raises(Stopped, match=r"continues from .*iter_6\.pth"):
        run(tmp_path / "cut", mishap(6, "SIGTERM"), **options)
    run(tmp_path / "cut", resume=True, **options)
    whole, cut = (load_checkpoint(tmp_path / name / "epoch_2.pth") for name in ("whole", "cut"))
    assert cut["meta"]["iter"] == whole["meta"]["iter"] == 8
    assert all(weight.equal(cut["state_dict"][name]) for name, weight in whole["state_dict"].items())
    assert not any("atomically" in log.read_text() for log in tmp_path.glob("*/*/*.log"))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (toy.wrapper(SGD), PLAIN, "3 parameter groups, and the optimizer has 1. Most likely the constructor"),
        (PLAIN, SEVERAL, r"it has one optimizer, and the config has \['backbone', 'head'\]"),
        (SEVERAL, PLAIN, r"it has \['backbone', 'head'\], and the config has one optimizer"),
        (
            SEVERAL,
            dict(SEVERAL, head=dict(PLAIN, paramwise_cfg=dict(bias_lr_mult=2))),
            "cannot load this checkpoint: it has 1",
        ),
    ],
)
def test_a_checkpoint_of_other_optimizers_is_refused_with_the_cure(tmp_path, before, after, message):
    run(tmp_path, epochs=1, size=8, optim_wrapper=before)
    with pytest.raises(ConfigError, match=f"{message}.*load_from without resume"):
        run(tmp_path, resume=True, size=8, optim_wrapper=after)


def test_another_algorithms_state_is_refused(tmp_path):
    run(tmp_path, epochs=1, size=8)
    with pytest.raises(ValueError, match="Lion cannot load"):
        run(tmp_path, resume=True, size=8, optim_wrapper=dict(optimizer=dict(type="Lion")))


def test_a_resume_does_not_start_again_from_pretrained_weights_when_the_checkpoint_is_gone(tmp_path):
    run(tmp_path / "run", epochs=1, size=8)
    pretrained = (tmp_path / "run/epoch_1.pth").rename(tmp_path / "pretrained.pth")
    with pytest.raises(ConfigError, match="There is no checkpoint at"):
        run(tmp_path / "run", resume=True, load_from=str(pretrained))


@pytest.mark.parametrize(
    "wrapper",
    [dict(PLAIN, type="AmpOptimWrapper", modules=[".*lora"]), {".*head": PLAIN}],
    ids=["modules", "pattern"],
)
def test_mmagics_own_keys_are_sent_to_its_constructor(wrapper):
    with pytest.raises(ConfigError, match="Keep the project's own constructor"):
        build_optim_wrapper(toy.ToyRegressor(), dict(wrapper, constructor="ParamwiseConstructor"))


def test_a_warning_about_the_config_is_in_the_runners_log(tmp_path):
    wrapper = dict(PLAIN, paramwise_cfg=dict(norm_decay_mul=0))
    (path := tmp_path / "config.json").write_text(
        json.dumps(toy.settings(tmp_path / "run", epochs=1, size=8, optim_wrapper=wrapper))
    )
    assert main(["--cfg", str(path)]) == 0
    (log,) = tmp_path.glob("run/*/*.log")
    assert log.read_text().count("Did you mean 'norm_decay_mult'") == 1


@pytest.mark.skipif(not hasattr(signal, "sigtimedwait"), reason="workers act so on Linux only")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_lets_go_of_its_files_when_the_run_is_killed():
    """With an older filelock, one of those files is the work dir's lock."""
    closed, held = os.pipe()
    if not (run_id := os.fork()):
        try:
            started, starting = os.pipe()
            with StopRequest():
                if not os.fork():
                    os.write(starting, b".")
                    select.select([], [], [], 120)
                os.read(started, 1)
        finally:
            os._exit(0)
    os.close(held)
    os.waitpid(run_id, 0)
    with open(closed, "rb") as pipe:
        assert select.select([pipe], [], [], 100)[0]


COSINE = [dict(type="LinearLR", by_epoch=False, end=3), dict(type="CosineAnnealingLR", end=4, eta_min=1e-6)]


@pytest.mark.parametrize(
    "others",
    [
        {},
        dict(param_scheduler=COSINE),
        dict(
            param_scheduler=COSINE,
            auto_lr=dict(rule="sqrt", base_batch_size=2),
            optim_wrapper=toy.wrapper(SGD),
        ),
    ],
    ids=["plain", "scheduled", "scaled"],
)
def test_a_resume_follows_the_lr_and_the_decay_on_the_command_line(others, tmp_path, capsys):
    def groups_after(name, epochs, *options):
        settings = toy.settings(tmp_path / name, epochs=epochs, size=16, **{"optim_wrapper": PLAIN, **others})
        (path := tmp_path / "c.json").write_text(json.dumps(settings))
        assert main(["--cfg", str(path), "--resume", *(["--cfg-options", *options] if options else [])]) == 0
        groups = load_checkpoint(tmp_path / name / f"epoch_{epochs}.pth")["optimizer"]["param_groups"]
        return [group[key] for group in groups for key in ("lr", "weight_decay")]

    options = [f"optim_wrapper.optimizer.{option}" for option in ("lr=1e-5", "weight_decay=0.5")]
    expected = groups_after("meant", 3, *options)
    groups_after("changed", 1)
    groups_after("changed", 2, *options, "optim_wrapper.optimizer.nesterov=True")
    assert groups_after("changed", 3, *options) == pytest.approx(expected, rel=1e-9)
    output = capsys.readouterr().out
    assert output.count("lr was 0.1 in the checkpoint, and is 1e-05 from here on") == 1
    assert "nesterov was False in the checkpoint, and is True from here on" in output
    assert "was another in the checkpoint" not in output


@HOOKS.register_module(force=True)
class HalvingHook(Hook):
    priority = "HIGH"

    def after_train_epoch(self, runner):
        runner.optim_wrapper.param_groups[0]["lr"] /= 2


def test_a_resume_keeps_the_lr_that_a_hook_has_set_although_another_schedule_changes(tmp_path, capsys):
    for epochs in (1, 2):
        schedule = dict(type="ConstantMomentum", factor=1 / epochs)
        run(tmp_path, dict(type="HalvingHook"), resume=True, epochs=epochs, size=8, param_scheduler=schedule)
    assert load_checkpoint(tmp_path / "epoch_2.pth")["optimizer"]["param_groups"][0]["lr"] == 0.025
    assert "The schedule of momentum was another in the checkpoint" in capsys.readouterr().out


def test_a_resume_without_auto_lr_returns_to_the_configs_lr(tmp_path, capsys):
    for epochs, auto_lr, lr in ((1, dict(rule="linear", base_batch_size=2), 0.4), (2, None, 0.1)):
        run(tmp_path, resume=True, epochs=epochs, size=8, auto_lr=auto_lr)
        (group,) = load_checkpoint(tmp_path / f"epoch_{epochs}.pth")["optimizer"]["param_groups"]
        assert group["lr"] == pytest.approx(lr)
    assert "no longer scaled by 4" in capsys.readouterr().out


def test_early_stopping_counts_on_through_a_resume_and_stays_stopped(tmp_path):
    hook = dict(type="EarlyStoppingHook", monitor="toy/score", rule="greater", min_delta=100, patience=2)
    options = dict(model=dict(type="NoisyRegressor"), size=8, epochs=9, val_cfg={}, resume=True)
    options |= dict(
        val_evaluator=dict(type="EverBetter"), val_dataloader=toy.settings(".")["train_dataloader"]
    )
    with pytest.raises(Stopped):
        run(tmp_path, hook, mishap(2, "SIGTERM"), **options)
    for patience, last in ((2, 3), (2, 3), (3, 4)):
        run(tmp_path, dict(hook, patience=patience), **options)
        assert max(tmp_path.glob("epoch_*.pth")).name == f"epoch_{last}.pth"

    # A run may stop between two checkpoints.
    (tmp_path / "epoch_4.pth").unlink()
    (tmp_path / "last_checkpoint").write_text(str(tmp_path / "epoch_3.pth"))
    run(tmp_path, dict(hook, patience=3), **options)
    assert not (tmp_path / "epoch_4.pth").exists()

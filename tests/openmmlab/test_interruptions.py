"""A Runner config's run outlives signals, rivals, kills, damage and a full disk."""

import json
import shutil
import signal

import pytest
import torch
from mmengine import Config
from support import toy
from support.faults import (
    limits_undone,
    mishap,
    usual_signals,  # noqa: F401 (an autouse fixture)
    zero_inside_a_tensor,
)
from support.processes import finished, started

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint
from mmopt_plugin.trainer.process.stopping import Stopped
from mmopt_plugin.trainer.runner.stock_runner import run_stock_config

SAFE = dict(type="SafeResumeHook")


def settings(work_dir, *hooks, by_epoch=True, keep=-1, **others):
    """Twelve iterations, with dropout, accumulation over the ends of epochs, and both kinds of schedule."""
    schedule = [dict(type="LinearLR", by_epoch=False, end=9), dict(type="ExponentialLR", gamma=0.5)]
    values = dict(
        model=dict(type="NoisyRegressor"),
        optim_wrapper=toy.wrapper(dict(type="AdamW", lr=0.01), accumulative_counts=3),
        param_scheduler=schedule,
        default_hooks=dict(checkpoint=dict(type="CheckpointHook", interval=-1, max_keep_ckpts=keep)),
    )
    if not by_epoch:
        values.update(train_cfg=dict(by_epoch=False, max_iters=12), param_scheduler=schedule[:1])
        values["default_hooks"]["checkpoint"]["by_epoch"] = False
    config = toy.settings(work_dir, hooks=hooks, **{**values, **others})
    if not by_epoch:
        config["train_dataloader"]["sampler"]["type"] = "InfiniteSampler"
    return config


def every_epoch(**options):
    return dict(default_hooks=dict(checkpoint=dict(type="CheckpointHook", interval=1, **options)))


def run(config, resume=False):
    run_stock_config(Config(config, format_python_code=False), resume=resume, dry_run=False)


def as_arguments(config, path):
    config["custom_imports"] = dict(imports=["support.toy", "support.faults"])
    path.write_text(json.dumps(config))
    return ["--cfg", path]


def names(work_dir):
    return sorted(path.name for path in work_dir.glob("*.pth*"))


def assert_same_end(one, other):
    ours, theirs = (load_checkpoint((d / "last_checkpoint").read_text()) for d in (one, other))
    assert ours["meta"]["iter"] == theirs["meta"]["iter"]
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("by_epoch", "name", "at", "saved"),
    [(True, "SIGTERM", 5, 6), (True, "SIGINT", 3, 3), (True, "SIGHUP", 7, 9), (False, "SIGTERM", 4, 6)],
)
def test_a_signal_ends_the_accumulation_saves_and_resumes_exactly(tmp_path, by_epoch, name, at, saved):
    run(settings(tmp_path / "whole", by_epoch=by_epoch))
    with pytest.raises(
        Stopped, match=rf"{name} after step {saved}\. --resume continues from .*_{saved}\.pth"
    ):
        run(settings(tmp_path / "cut", mishap(at, name), by_epoch=by_epoch, keep=1))
    run(settings(tmp_path / "cut", by_epoch=by_epoch, keep=1), resume=True)
    assert_same_end(tmp_path / "cut", tmp_path / "whole")
    assert names(tmp_path / "cut") == names(tmp_path / "whole")


def test_a_run_that_is_stopped_again_and_again_keeps_one_checkpoint(tmp_path):
    plain = dict(optim_wrapper=toy.wrapper(), keep=1)
    run(settings(tmp_path / "whole", **plain))
    for step in (1, 2, 4, 7):  # the fourth ends an epoch
        with pytest.raises(Stopped):
            run(settings(tmp_path / "cut", mishap(step, "SIGTERM", "SIGTERM"), **plain), resume=True)
        assert names(tmp_path / "cut") == [f"iter_{step}.pth"]
    toy.train(settings(tmp_path / "cut", SAFE, resume=True, **plain))
    assert_same_end(tmp_path / "cut", tmp_path / "whole")


def test_a_second_ctrl_c_stops_at_once_and_offers_no_checkpoint_that_is_not_there(tmp_path):
    with pytest.raises(KeyboardInterrupt, match="no checkpoint yet"):
        run(settings(tmp_path, mishap(5, "SIGINT", "SIGINT")))
    assert names(tmp_path) == []


@pytest.mark.parametrize("options", [{}, dict(filename_tmpl="v2_{}.pt"), dict(out_dir="elsewhere")])
def test_damage_is_found_and_the_newest_whole_checkpoint_named(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    config = dict(model=dict(type="ToyRegressor"), optim_wrapper=toy.wrapper(), **every_epoch(**options))
    run(settings(tmp_path / "run", **config))
    first, second, third = sorted(tmp_path.rglob("*_[123].pt*"))
    expected = load_checkpoint(third)["state_dict"]
    for path in (second, third):
        zero_inside_a_tensor(path)
    with pytest.raises(ConfigError, match=rf"{third.name} is damaged.* is \S*{first.name}\..*{second.name}"):
        run(settings(tmp_path / "run", **config), resume=True)
    for path in (second, third):
        path.unlink()
    run(settings(tmp_path / "run", **config), resume=True)
    torch.testing.assert_close(load_checkpoint(third)["state_dict"], expected, rtol=0, atol=0)


def test_without_its_record_the_newest_is_found_among_epochs_and_stops(tmp_path):
    config = dict(optim_wrapper=toy.wrapper(), **every_epoch())
    for step in (3, 9):
        with pytest.raises(Stopped):
            run(settings(tmp_path, mishap(step, "SIGTERM"), **config), resume=True)
    (tmp_path / "last_checkpoint").write_text("")
    zero_inside_a_tensor(tmp_path / "iter_9.pth")
    with pytest.raises(ConfigError, match=r"iter_9\.pth is damaged.* is \S*epoch_2\.pth"):
        run(settings(tmp_path, **config), resume=True)
    for path in tmp_path.glob("*.pth"):
        path.unlink()
    with pytest.raises(ConfigError, match="There is no checkpoint"):
        run(settings(tmp_path, **config), resume=True)


def test_a_write_that_fails_keeps_the_only_checkpoint_and_says_how_to_go_on(tmp_path):
    message = r"Cannot write \S*epoch_2\.pth: File too large.* --resume continues from \S*epoch_1\.pth"
    with pytest.raises(OSError, match=message), limits_undone():
        run(settings(tmp_path, dict(type="FailingSave"), **every_epoch(max_keep_ckpts=1)))
    assert names(tmp_path) == ["epoch_1.pth"]
    run(settings(tmp_path, **every_epoch(max_keep_ckpts=1)), resume=True)
    assert names(tmp_path) == ["epoch_3.pth"]


def test_the_hook_alone_keeps_the_best_checkpoint_until_a_better_one_is_whole(tmp_path):
    def train(work_dir, *hooks):
        config = settings(
            work_dir, SAFE, *hooks, **every_epoch(max_keep_ckpts=1, save_best="auto", rule="greater")
        )
        validation = dict(val_cfg={}, val_evaluator=dict(type="EverBetter"))
        toy.train(dict(config, val_dataloader=config["train_dataloader"], **validation))

    train(tmp_path / "whole")
    assert names(tmp_path / "whole") == ["best_toy_score_epoch_3.pth", "epoch_3.pth"]
    with pytest.raises(OSError, match=r"best_toy_score_epoch_2\.pth"), limits_undone():
        train(tmp_path / "cut", dict(type="FailingSave", best=True))
    assert names(tmp_path / "cut") == ["best_toy_score_epoch_1.pth", "epoch_2.pth"]


@pytest.mark.slow
def test_a_kill_while_it_saves_leaves_a_whole_checkpoint_and_no_lock(tmp_path):
    work_dir, config = tmp_path / "run", every_epoch(max_keep_ckpts=1)
    killed = settings(work_dir, dict(type="FailingSave", kill=True), **config)
    status, output = finished(as_arguments(killed, tmp_path / "c.json"))
    assert status == -signal.SIGKILL, output
    whole, partial = names(work_dir)
    assert load_checkpoint(work_dir / whole)["meta"]["epoch"] == 1 and partial.endswith(".partial")
    run(settings(work_dir, **config), resume=True)
    assert names(work_dir) == ["epoch_3.pth"]


@pytest.mark.slow
def test_a_rival_is_refused_while_a_run_lives_and_not_once_it_is_killed(tmp_path):
    paused = settings(tmp_path / "run", mishap(2, "SIGSTOP", whom="group"))
    paused["train_dataloader"]["num_workers"] = 1
    with started(as_arguments(paused, tmp_path / "c.json")) as first:
        first.wait_until_paused()
        for resume in (False, True):
            with pytest.raises(ConfigError, match="another run is using"):
                run(settings(tmp_path / "run"), resume=resume)
        first.kill()  # its data worker is still there
        first.wait()
        run(settings(tmp_path / "run"), resume=True)
    assert names(tmp_path / "run") == ["epoch_3.pth"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_to_the_data_workers_too(tmp_path, name):
    config = settings(tmp_path / "run", mishap(1, name, whom="group"), by_epoch=False)
    config["train_dataloader"].update(num_workers=1, prefetch_factor=1)
    status, output = finished(as_arguments(config, tmp_path / "c.json"), fresh=True)
    assert status == 128 + signal.Signals[name] and "Traceback" not in output, output
    assert names(tmp_path / "run") == ["iter_3.pth"]


@pytest.mark.slow
def test_all_ranks_stop_for_a_signal_to_one_and_zero_is_gathered(tmp_path):
    def torchrun(name, *hooks):
        zero = dict(type="ZeroRedundancyOptimizer", optimizer_type="AdamW", lr=0.01)
        config = settings(tmp_path / name, *hooks, size=64, optim_wrapper=dict(optimizer=zero))
        return finished([*as_arguments(config, tmp_path / "c.json"), "--resume"], processes=2)

    assert torchrun("whole")[0] == 0
    _, output = torchrun("cut", mishap(6, "SIGTERM", rank=1))
    assert names(tmp_path / "cut") == ["iter_6.pth"], output
    shutil.move(tmp_path / "cut", tmp_path / "moved")
    assert torchrun("moved")[0] == 0
    assert_same_end(tmp_path / "moved", tmp_path / "whole")

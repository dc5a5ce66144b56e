"""Prodigy and schedule-free AdamW, from their real packages. A plain loop is the oracle."""

import re

import pytest
import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from support.manual import example
from support.training import (
    DIGITS,
    arguments,
    assert_same_run,
    checkpoint,
    exported,
    fork,
    logged,
    refusal,
    train,
)

from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.config.settings import parse_config
from mmopt_plugin.trainer.config.shipped import find_config
from mmopt_plugin.trainer.data.batches import Progress, UpdateBatches
from mmopt_plugin.trainer.models.objectives import DiffusionModel
from mmopt_plugin.trainer.tasks.digits import Digits

PLAIN = dict.fromkeys(("ema_rate", "auto_lr", "lr_schedule_args", "gradient_clip"))
PLAIN |= {"max_steps": 6, "save_model_steps": 3, "train_batch_size": 4, "log_interval": 1}
PLAIN |= {"model.num_layers": 1, "data.validation_share": 0.002, "eval_steps": 2, "eval_sampling_steps": 4}


@pytest.mark.parametrize(
    ("cls", "settings", "real_lr"),
    [
        (Prodigy, dict(type="prodigyopt.Prodigy", lr=1.0), lambda group: group["d"]),
        (
            AdamWScheduleFree,
            dict(type="schedulefree.AdamWScheduleFree", lr=0.01, warmup_steps=4),
            lambda group: 0.01 * min(group["k"] / 4, 1),
        ),
    ],
    ids=["prodigy", "schedule-free"],
)
def test_it_trains_logs_exports_and_resumes_as_a_plain_loop(cls, settings, real_lr, tmp_path):
    options, whole = {**PLAIN, "optimizer": dict(settings, _delete_=True)}, tmp_path / "whole"
    result = train(whole, options)

    config = parse_config(read_config(find_config(DIGITS), {**options, "work_dir": "unused"}))
    task, lrs = Digits(config), []
    transformer, batches = task.initial_transformer(), UpdateBatches(task.examples(), config, Progress())
    optimizer = cls(transformer.parameters(), **{key: settings[key] for key in settings.keys() - {"type"}})
    getattr(optimizer, "train", int)()
    for step in range(6):
        DiffusionModel(transformer, task.objective())(batches[step][0]).backward()
        optimizer.step()
        optimizer.zero_grad()
        lrs.append(real_lr(optimizer.param_groups[0]))
    getattr(optimizer, "eval", int)()
    torch.testing.assert_close(exported(whole), transformer.state_dict(), rtol=0, atol=0)
    assert logged(whole, "lr") == pytest.approx(lrs) and len(set(lrs)) > 2

    assert train(fork(whole, 3, tmp_path / "resumed"), options, "--resume") == result
    assert_same_run(whole, tmp_path / "resumed", 6)

    # The held-out loss is that of the weights that are exported.
    still = {**options, "optimizer": dict(_delete_=True, type="SGD", lr=0), "max_steps": 7}
    saved = {key: value for key, value in checkpoint(whole, 6).items() if key != "optimizer"}
    (tmp_path / "still").mkdir()
    torch.save(saved, tmp_path / "still/iter_6.pth")
    assert train(tmp_path / "still", still, "--resume")["validation_loss"] == result["validation_loss"]


@pytest.mark.parametrize(("name", "cls"), [("prodigy", Prodigy), ("schedule-free", AdamWScheduleFree)])
def test_the_manuals_lines(name, cls, tmp_path, capsys):
    (path := tmp_path / "mine.py").write_text(f"_base_ = [{str(find_config(DIGITS))!r}]\n{example(name)}")
    assert main(arguments(tmp_path, {"model.num_layers": 1}, "--dry-run", cfg=path)) == 0
    assert re.search(rf"{cls.__name__} [\d.]+ [kM]B", capsys.readouterr().out)


def dry_run(optimizer, **options):
    options |= {"model.num_layers": 1, "optimizer": dict({"lr": 1e-5}, **optimizer, _delete_=True)}
    return {"ema_rate": None, **options}, "--dry-run"


@pytest.mark.parametrize(
    "optimizer",
    [
        dict(type="AdamW"),
        dict(type="SGD", lr=0.1, momentum=0.9),
        dict(type="came_pytorch.CAME"),
        dict(type="prodigyopt.Prodigy", lr=1.0),
        dict(type="schedulefree.AdamWScheduleFree"),
        dict(type="pytorch_optimizer.StableAdamW", kahan_sum=False),
    ],
    ids=lambda optimizer: optimizer["type"],
)
def test_an_optimizer_that_loses_small_updates_gets_no_bf16_weights(optimizer, tmp_path, capsys):
    message = refusal(capsys, tmp_path, *dry_run(optimizer, weight_dtype="bf16"))
    assert "cannot train bf16" in message and "weight_dtype='fp32'" in message and "failed" not in message


def test_a_kahan_sum_trains_bf16_weights(tmp_path):
    optimizer = dict(_delete_=True, type="pytorch_optimizer.StableAdamW", lr=1e-3, weight_decay=0)
    train(tmp_path, {**PLAIN, "optimizer": optimizer, "weight_dtype": "bf16", "eval_sampling_steps": None})
    # These start at 1, which no single step of this size can change.
    assert (exported(tmp_path)["caption_norm.weight"] != 1).any()


def test_auto_lr_leaves_prodigys_factor_alone(tmp_path, capsys):
    assert main(arguments(tmp_path, *dry_run(dict(type="prodigyopt.Prodigy", lr=1.0)))) == 0
    assert "Learning rate: 1 (a factor" in capsys.readouterr().out


def test_prodigy_is_refused_under_fsdp(tmp_path, capsys):
    options = dry_run(dict(type="prodigyopt.Prodigy", lr=1.0), use_fsdp=True)
    assert "cannot go with use_fsdp" in refusal(capsys, tmp_path, *options, "--processes", "2")


def test_a_schedule_free_optimizer_takes_no_second_average(tmp_path, capsys):
    message = refusal(capsys, tmp_path, *dry_run(dict(type="schedulefree.AdamWScheduleFree"), ema_rate=0.9))
    assert message.strip().endswith("Set ema_rate=None.")

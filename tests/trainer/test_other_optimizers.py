"""Prodigy and schedule-free AdamW, from their real packages. A plain loop is the oracle."""

import re

import pytest
import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from support.manual import example
from support.training import DIGITS, arguments, assert_same_run, checkpoint, exported, fork, logged, train

from mmopt_plugin.config.config_file import read_config
from mmopt_plugin.trainer.cli import find_config, main
from mmopt_plugin.trainer.config import parse_config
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


def test_schedule_free_draws_its_samples_from_bf16_weights(tmp_path):
    optimizer = dict(_delete_=True, type="schedulefree.AdamWScheduleFree", lr=0.01)
    train(tmp_path, {**PLAIN, "max_steps": 1, "optimizer": optimizer, "weight_dtype": "bf16"})
    assert (tmp_path / "samples.png").exists()


def test_prodigy_under_auto_lr_gets_a_warning(tmp_path):
    options = {"model.num_layers": 1, "optimizer": dict(_delete_=True, type="prodigyopt.Prodigy", lr=1.0)}
    with pytest.warns(UserWarning, match="finds its own lr"):
        assert main(arguments(tmp_path, options, "--dry-run")) == 0

"""The moving average, against its equations over the checkpoints' weights."""

import math
import tarfile

import pytest
import torch
from support.optimizer_cases import DATA
from support.training import (
    SHORT,
    arguments,
    assert_same_run,
    checkpoint,
    exported,
    fork,
    relative_distance,
    train,
)

from mmopt_plugin.trainer.cli import main

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")


@pytest.mark.parametrize(
    ("every", "updates"), [pytest.param(1, range(1, 8), marks=pytest.mark.slow), (3, [1, 3, 6, 7])]
)
def test_fewer_updates_have_the_matching_rate_and_resume_exactly(every, updates, tmp_path):
    options = {**SHORT, "max_steps": 7, "save_model_steps": 1, "ema_rate": 0.3, "ema_every": every}
    options |= {"model.num_layers": 1, "gradient_accumulation_steps": 1}
    train(whole := tmp_path / "whole", options)
    name, expected, last = "proj_out.weight", None, 0
    for step in updates:
        weight = checkpoint(whole, step)["state_dict"][name].double()
        rate = math.prod(min(0.3, (1 + t) / (10 + t)) for t in range(last, step))
        expected, last = rate * expected + (1 - rate) * weight if last else weight, step
    torch.testing.assert_close(
        checkpoint(whole, 7)["ema_state_dict"][name], expected.float(), rtol=0, atol=1e-7
    )

    train(fork(whole, 5, tmp_path / "resumed"), options, "--resume")
    assert_same_run(whole, tmp_path / "resumed", 7)


def test_losses_samples_and_exports_see_the_steps_since_the_last_update(tmp_path):
    """The oracle ends at that step, and so updates its average there."""
    options = {"ema_every": 50, "data.validation_share": 0.002, "save_model_steps": None}
    ended, stopped, cfg = tmp_path / "ended", tmp_path / "stopped", DATA / "format_1.py"
    expected = train(ended, {**options, "max_steps": 4}, cfg=cfg)
    stop = dict(type="EarlyStoppingHook", monitor="validation_loss", rule="less", min_delta=9, patience=2)
    result = train(stopped, {**options, "max_steps": 9, "eval_steps": 2, "custom_hooks": [stop]}, cfg=cfg)

    assert result["steps"] == 4 and result["validation_loss"] == expected["validation_loss"]
    assert (stopped / "samples.png").read_bytes() == (ended / "samples.png").read_bytes()
    torch.testing.assert_close(exported(stopped), checkpoint(ended, 4)["ema_state_dict"], rtol=0, atol=0)


def test_a_released_checkpoint_with_an_owed_share_exports_and_resumes(tmp_path):
    """The archive holds steps 6 and 9 of the release e7c44fe with these options, and is never rewritten."""
    options, cfg = {"ema_every": 4, "max_steps": 9}, DATA / "format_1.py"
    with tarfile.open(DATA / "e7c44fe_ema_every.tar.xz") as file:
        file.extractall(released := tmp_path / "released", filter="data")
    start, expected, ours = checkpoint(released, 6), checkpoint(released, 9), tmp_path / "ours"

    assert main(arguments(fork(released, 6, ours), options, "--export", "6", cfg=cfg)) == 0
    rate = (5 / 14) * (6 / 15)  # of the two steps since the update at step 4
    weights = start["state_dict"]
    current = {name: rate * old + (1 - rate) * weights[name] for name, old in start["ema_state_dict"].items()}
    torch.testing.assert_close(exported(ours / "exports/step_6"), current, rtol=1e-6, atol=1e-7)

    train(ours, options, "--resume", cfg=cfg)
    torch.testing.assert_close(checkpoint(ours, 9)["losses"], expected["losses"], rtol=1e-3, atol=0)
    # With one caption token, these get gradients of pure rounding error, which CAME scales up.
    origin = {name: weight for name, weight in weights.items() if "attn2.to_" not in name}
    assert relative_distance(exported(ours), expected["ema_state_dict"], origin) < 1e-2

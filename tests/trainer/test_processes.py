"""torchrun with real processes over gloo. One process with accumulation is the oracle."""

import math
import re

import pytest
from support.training import (
    SHORT,
    assert_same_run,
    checkpoint,
    fork,
    launch,
    logged,
    relative_distance,
    summary,
    train,
    train_to_share,
)

pytestmark = pytest.mark.slow

# The model's own dropout differs between processes; the data and the noise do not.
OPTIONS = {**SHORT, "model.dropout": 0, "train_batch_size": 2, "max_steps": 9}
OPTIONS |= {"model.num_layers": 1}


def torchrun(work_dir, processes, options, *flags, **kwargs):
    result = launch(work_dir, options, *flags, processes=processes, **kwargs)
    assert result.returncode == 0, result.stdout
    return result.stdout


def split(processes, **options):
    """An effective batch of 12 on any number of processes."""
    return {**OPTIONS, "gradient_accumulation_steps": 6 // processes, **options}


def uncompiled(processes, **options):
    """For the optimizers whose kernels no other test needs. tests/state has those kernels on shards."""
    return split(processes, **{"optimizer.backend": "reference"}, **options)


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    train_to_share(work_dir := tmp_path_factory.mktemp("one"), uncompiled(1))
    return work_dir


def assert_close_runs(work_dir, oracle):
    ours, theirs = checkpoint(work_dir, 9), checkpoint(oracle, 9)
    assert ours["losses"].tolist() == pytest.approx(theirs["losses"].tolist(), rel=2e-3)
    # With one caption token, these get gradients of pure rounding error, which CAME scales up.
    start = {name: w for name, w in checkpoint(oracle, 3)["state_dict"].items() if "attn2.to_" not in name}
    for key in ("state_dict", "ema_state_dict"):
        assert relative_distance(ours[key], theirs[key], start) < 0.02


@pytest.mark.parametrize("use_fsdp", [False, True], ids=["ddp", "fsdp"])
def test_two_processes_train_as_one_and_hand_over_to_one(use_fsdp, one, tmp_path):
    two, expected = tmp_path / "two", summary(one)
    output = torchrun(two, 2, uncompiled(2, use_fsdp=use_fsdp))

    assert_close_runs(two, one)
    assert logged(two, "grad_norm") == pytest.approx(logged(one, "grad_norm"), rel=0.01)
    for key in ("effective_batch_size", "lr", "backend", "state_bytes", "parameters"):
        assert summary(two)[key] == expected[key]
    assert expected["lr"] == pytest.approx(1e-3 * math.sqrt(12 / 256))
    assert output.count("[9/9]") == output.count("Results are in") == 1
    assert len(list(two.rglob("*.log"))) == len(list(two.rglob("events.out.*"))) == 1

    train(fork(two, 3, tmp_path / "alone"), uncompiled(1), "--resume")
    assert_close_runs(tmp_path / "alone", one)


@pytest.mark.parametrize("use_fsdp", [False, True], ids=["ddp", "fsdp"])
def test_three_processes_take_over_and_resume_exactly(use_fsdp, one, tmp_path):
    three, options = tmp_path / "three", uncompiled(3, use_fsdp=use_fsdp)
    torchrun(fork(one, 3, three), 3, options, "--resume")
    assert_close_runs(three, one)

    torchrun(fork(three, 6, tmp_path / "resumed"), 3, options, "--resume")
    assert_same_run(three, tmp_path / "resumed", 9)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sana_came8bit", {"use_fsdp": True, "weight_dtype": "bf16", "grad_checkpointing": True}),
        ("sana_adamw", {"use_fsdp": True, "mixed_precision": "fp16"}),
        ("sana_cautious_came", {"use_fsdp": True, "weight_dtype": "bf16", "step_in_backward": True}),
        ("sana_dowg8bit", {"weight_dtype": "bf16"}),
    ],
)
def test_two_processes_resume_exactly_in_half_precision(name, options, tmp_path):
    settings = uncompiled if name.endswith("8bit") else split
    cfg, options = f"digits/{name}.py", settings(2, **options, **{"model.dropout": 0.1})
    torchrun(tmp_path / "whole", 2, options, cfg=cfg)
    torchrun(fork(tmp_path / "whole", 3, tmp_path / "resumed"), 2, options, "--resume", cfg=cfg)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed", 9)


def test_stepping_in_backward_under_fsdp_has_a_plain_steps_bits(tmp_path):
    options = uncompiled(2, use_fsdp=True, gradient_clip=None)
    torchrun(tmp_path / "plain", 2, options)
    torchrun(tmp_path / "in backward", 2, {**options, "step_in_backward": True})
    assert_same_run(tmp_path / "plain", tmp_path / "in backward", 9)


def test_divergence_stops_every_process(tmp_path):
    options = uncompiled(2, use_fsdp=True, **{"optimizer.lr": 1e30})
    result = launch(tmp_path, options, processes=2, cfg="digits/sana_lion.py")
    assert result.returncode != 0 and "error: Stopped at step 9" in result.stdout


def test_fsdp_refuses_an_optimizer_that_takes_a_shards_norm_for_the_weights(tmp_path):
    optimizer = dict(_delete_=True, type="support.foreign_optimizers.NormalizedSGD", lr=1e-3)
    result = launch(tmp_path, split(2, use_fsdp=True, optimizer=optimizer), processes=2)
    assert result.returncode != 0 and "cannot go with use_fsdp" in result.stdout
    assert "trial step failed" not in result.stdout and not list(tmp_path.glob("iter_*"))


def test_an_optimizers_random_numbers_are_the_same_on_every_replica(tmp_path):
    optimizer = dict(_delete_=True, type="support.foreign_optimizers.NoisySGD", lr=1e-3)
    output = torchrun(tmp_path, 2, split(2, optimizer=optimizer, max_steps=2))
    draws = re.findall(r"drew ([\d.]+);", output)
    assert len(draws) == 4 and len(set(draws)) == 2

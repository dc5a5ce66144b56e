"""Checkpoints: exact resumes, kills, and what must never be overwritten or unpickled."""

import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from training.helpers import (
    SHORT,
    assert_same_run,
    checkpoint,
    exported,
    fork,
    launch,
    logged,
    refusal,
    train,
)

DATA = Path(__file__).parent / "data"
# Imported through custom_imports: kills the process, with no chance to clean up, inside a call.
KILLER = """
import os, signal, torch
import {module}

original, calls = {function}, []

def dying(*args, **kwargs):
    calls.append(None)
    result = original(*args, **kwargs)
    if len(calls) == {call}:
        if original.__name__ == "save":  # as if half had reached the disk
            args[1].truncate(args[1].tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    return result

{function} = dying
"""


@pytest.fixture
def finished(tmp_path):
    train(tmp_path / "whole", SHORT)
    return tmp_path / "whole"


@pytest.mark.parametrize(
    ("cfg", "options"),
    [
        ("sana_came8bit", {"num_workers": 1}),
        ("sana_came8bit", {"weight_dtype": "bf16", "mixed_precision": "bf16"}),
        ("pixart_came", {"mixed_precision": "fp16", "grad_checkpointing": True}),
        ("sana_dowg8bit", {"weight_dtype": "bf16"}),
        ("sana_adamw", {"ema_rate": None, "optimizer.constructor": "ParamwiseConstructor"}),
    ],
)
def test_a_resumed_run_is_the_same_bit_for_bit(cfg, options, tmp_path):
    options, cfg = {**SHORT, **options}, f"digits/{cfg}.py"
    whole = train(tmp_path / "whole", options, cfg=cfg)
    torch.manual_seed(123)
    resumed = train(fork(tmp_path / "whole", 3, tmp_path / "resumed"), options, "--resume", cfg=cfg)

    assert resumed == whole
    assert logged(tmp_path / "resumed", "step") == [4, 5, 6]
    assert_same_run(tmp_path / "whole", tmp_path / "resumed", 6)


@pytest.mark.parametrize(
    ("module", "function", "call", "left"),
    [
        ("torch", "torch.save", 2, ["iter_3.pth"]),
        pytest.param("torch", "torch.save", 1, [], marks=pytest.mark.slow),
        pytest.param("torch", "torch.nn.utils.clip_grad_norm_", 5, ["iter_3.pth"], marks=pytest.mark.slow),
        pytest.param(
            "diffusers", "diffusers.ConfigMixin.save_config", 1, ["iter_6.pth"], marks=pytest.mark.slow
        ),
    ],
)
def test_sigkill_loses_nothing(module, function, call, left, finished, tmp_path):
    (tmp_path / "killer.py").write_text(KILLER.format(module=module, function=function, call=call))
    options, work_dir = {**SHORT, "max_keep_ckpts": 1}, tmp_path / "killed"
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    killed = launch(work_dir, {**options, "custom_imports.imports": ["killer"]}, env={"PYTHONPATH": path})
    assert killed.returncode == -signal.SIGKILL, killed.stdout
    assert [path.name for path in work_dir.glob("*.pth")] == left

    train(work_dir, options, "--resume")
    assert_same_run(finished, work_dir, 6)
    assert [path.name for path in work_dir.glob("iter_*")] == ["iter_6.pth"]


def test_resuming_a_finished_run_writes_its_results_again(finished, tmp_path):
    train(fork(finished, 6, tmp_path / "again"), SHORT, "--resume")
    assert (tmp_path / "again/summary.json").read_text() == (finished / "summary.json").read_text()
    assert_same_run(finished, tmp_path / "again", 6)


def test_an_edited_config_takes_effect_on_resume_and_says_so(finished, capsys):
    changes = {
        "max_steps": 8,
        "train_batch_size": 24,
        "lr_schedule": "constant",
        "optimizer.weight_decay": 0.5,
    }
    summary = train(finished, {**SHORT, **changes, "optimizer.type": "CAME8BitWrapper"}, "--resume")

    assert "effective batch size was 12 in the checkpoint, and is 48" in capsys.readouterr().out
    assert summary["lr"] == pytest.approx(1e-3 * math.sqrt(48 / 256))
    last = checkpoint(finished, 8)
    assert last["meta"]["samples"] == 6 * 12 + 2 * 48
    assert {(g["lr"], g["weight_decay"]) for g in last["optimizer"]["param_groups"]} == {(summary["lr"], 0.5)}


def test_nothing_is_overwritten_or_changed_by_a_refused_run(finished, tmp_path, capsys):
    def files():
        return {path: path.read_bytes() for path in finished.rglob("*.*") if path.suffix != ".log"}

    before = files()
    assert "--resume" in refusal(capsys, finished, SHORT)
    longer = {**SHORT, "max_steps": 9}
    assert "model does not fit" in refusal(capsys, finished, {**longer, "model.num_layers": 3}, "--resume")
    for other in ("adamw", "lion"):
        assert "optimizer" in refusal(capsys, finished, longer, "--resume", cfg=f"digits/sana_{other}.py")
    regrouped = {**longer, "optimizer.constructor": "ParamwiseConstructor", "optimizer.type": "AdamW"}
    assert "optimizer" in refusal(capsys, finished, regrouped, "--resume")
    assert files() == before

    shutil.copytree(finished / "transformer", tmp_path / "pipeline/transformer")
    assert "transformer/" in refusal(capsys, tmp_path / "pipeline", SHORT, "--resume")


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_bad_checkpoint_is_named_and_never_run(tmp_path, capsys):
    path = tmp_path / "iter_3.pth"
    for content, expected in (
        ({"format_version": 1, "meta": RunsCode(tmp_path / "ran")}, "more than tensors"),
        ({"state_dict": {}}, "not written by this trainer"),
        ({"format_version": 2}, "format version 2"),
    ):
        torch.save(content, path)
        message = refusal(capsys, tmp_path, SHORT, "--resume")
        assert str(path) in message and expected in message
    assert not (tmp_path / "ran").exists()
    for size in (200, 0):
        path.write_bytes(path.read_bytes()[:size])
        assert f"{path} is damaged" in refusal(capsys, tmp_path, SHORT, "--resume")


def test_format_version_1_still_resumes(tmp_path):
    """The files in data/ are steps 3 and 6 of one run of their config. Never write them again."""
    shutil.copy(DATA / "format_1_step_3.pth", tmp_path / "iter_3.pth")
    train(tmp_path, None, "--resume", cfg=DATA / "format_1.py")

    expected = torch.load(DATA / "format_1_step_6.pth", weights_only=True)
    torch.testing.assert_close(checkpoint(tmp_path, 6)["losses"], expected["losses"], rtol=1e-3, atol=0)
    name = "transformer_blocks.0.ff.conv_point.weight"
    torch.testing.assert_close(exported(tmp_path)[name], expected["ema_state_dict"][name], rtol=0, atol=3e-4)


@pytest.mark.parametrize("name", ["AdamW", "Lion8bit"])
def test_groups_and_arguments_follow_the_config_on_resume(name, tmp_path):
    optimizer = dict(_delete_=True, type=name, lr=1e-3, constructor="ParamwiseConstructor")
    train(tmp_path, {**SHORT, "max_steps": 2, "optimizer": dict(optimizer, betas=(0.5, 0.6))})
    slower = dict(optimizer, paramwise_cfg=dict(custom_keys=dict(attn=dict(lr_mult=0.5))))
    train(tmp_path, {**SHORT, "max_steps": 3, "optimizer": slower}, "--resume")

    saved = checkpoint(tmp_path, 3)["optimizer"]
    rest, attention = saved["param_groups"]
    assert attention["lr"] == rest["lr"] / 2 > 0
    assert attention["betas"][0] == rest["betas"][0] == 0.9
    assert {int(state["step"]) for state in saved["state"].values()} == {3}

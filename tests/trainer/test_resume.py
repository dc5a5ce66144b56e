"""Checkpoints: exact resumes, kills, and what must never be overwritten or unpickled."""

import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import training
from support.training import (
    assert_same_run,
    checkpoint,
    exported,
    fork,
    launch,
    logged,
    refusal,
    train,
    train_to_share,
)

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

SHORT = {**training.SHORT, "model.num_layers": 1}
IN_ANY_PROCESS = {**SHORT, "optimizer.backend": "reference"}  # which no fixture has to reach
SLOW = pytest.mark.slow
DATA = Path(__file__).parents[1] / "data"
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


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    train_to_share(work_dir := tmp_path_factory.mktemp("whole"), IN_ANY_PROCESS)
    return work_dir


@pytest.fixture
def finished(whole_run, tmp_path):
    return shutil.copytree(whole_run, tmp_path / "whole")


@pytest.mark.parametrize(
    ("cfg", "options"),
    [
        ("sana_came8bit", {"num_workers": 1}),
        pytest.param("sana_came8bit", {"weight_dtype": "bf16", "mixed_precision": "bf16"}, marks=SLOW),
        pytest.param("pixart_came", {"mixed_precision": "fp16", "grad_checkpointing": True}, marks=SLOW),
        pytest.param("sana_dowg8bit", {"weight_dtype": "bf16"}, marks=SLOW),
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


@SLOW
@pytest.mark.parametrize(
    ("module", "function", "call", "left"),
    [
        ("torch", "torch.save", 2, ["iter_3.pth"]),
        ("torch", "torch.save", 1, []),
        ("torch", "torch.Tensor.backward", 9, ["iter_3.pth"]),
        ("diffusers", "diffusers.ConfigMixin.save_config", 1, ["iter_6.pth"]),
    ],
)
def test_sigkill_loses_nothing(module, function, call, left, finished, tmp_path, monkeypatch):
    (tmp_path / "killer.py").write_text(KILLER.format(module=module, function=function, call=call))
    options, work_dir = {**IN_ANY_PROCESS, "max_keep_ckpts": 1}, tmp_path / "killed"
    monkeypatch.syspath_prepend(tmp_path)
    killed = launch(work_dir, {**options, "custom_imports.imports": ["killer"]})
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


REGROUPED = {"optimizer.constructor": "ParamwiseConstructor", "optimizer.type": "AdamW"}


@pytest.mark.parametrize(
    ("cfg", "changes", "flags", "expected"),
    [
        ("sana_came8bit", {}, [], "--resume"),
        ("sana_came8bit", {"model.num_layers": 3}, ["--resume"], "model does not fit"),
        ("sana_adamw", {}, ["--resume"], "optimizer"),
        ("sana_lion", {}, ["--resume"], "optimizer"),
        ("sana_came8bit", REGROUPED, ["--resume"], "optimizer"),
    ],
)
def test_a_refused_run_changes_nothing(cfg, changes, flags, expected, finished, capsys):
    def files():
        return {path: path.read_bytes() for path in finished.rglob("*.*") if path.suffix != ".log"}

    before, options = files(), {**SHORT, "max_steps": 9, **changes}
    assert expected in refusal(capsys, finished, options, *flags, cfg=f"digits/{cfg}.py")
    assert files() == before


def test_a_folder_with_a_model_and_no_run_is_refused(finished, tmp_path, capsys):
    shutil.copytree(finished / "transformer", tmp_path / "pipeline/transformer")
    assert "transformer/" in refusal(capsys, tmp_path / "pipeline", SHORT, "--resume")


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"format_version": 1, "meta": RunsCode()}, "more than tensors"),
        ({"state_dict": {}}, "not written by this trainer"),
        ({"format_version": 2}, "format version 2"),
    ],
)
def test_a_bad_checkpoint_is_named_and_never_run(content, expected, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(content, path := tmp_path / "iter_3.pth")
    message = refusal(capsys, tmp_path, SHORT, "--resume")
    assert str(path) in message and expected in message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("size", [200, 0])
def test_a_checkpoint_that_is_cut_short_is_named(size, whole_run, tmp_path, capsys):
    (path := tmp_path / "iter_3.pth").write_bytes((whole_run / "iter_3.pth").read_bytes()[:size])
    assert f"{path} is damaged" in refusal(capsys, tmp_path, SHORT, "--resume")


def test_format_version_1_still_resumes(tmp_path):
    """The files in data/ are steps 3 and 6 of one run of their config. Never write them again."""
    shutil.copy(DATA / "format_1_step_3.pth", tmp_path / "iter_3.pth")
    train(tmp_path, None, "--resume", cfg=DATA / "format_1.py")

    expected = torch.load(DATA / "format_1_step_6.pth", weights_only=True)
    torch.testing.assert_close(checkpoint(tmp_path, 6)["losses"], expected["losses"], rtol=1e-3, atol=0)
    name = "transformer_blocks.0.ff.conv_point.weight"
    torch.testing.assert_close(exported(tmp_path)[name], expected["ema_state_dict"][name], rtol=0, atol=3e-4)


@pytest.mark.parametrize("name", [pytest.param("AdamW", marks=SLOW), "Lion8bit"])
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


def test_muons_sorting_follows_the_config_on_resume(tmp_path, capsys):
    def options(steps, **setting):
        rules = dict(custom_keys={"to_q.weight": setting})
        return {**SHORT, "max_steps": steps, "optimizer": dict(muon, paramwise_cfg=rules)}

    muon = dict(_delete_=True, type="CautiousMuon", lr=1e-3)
    train(tmp_path, options(1, split=1))
    assert "to_q" in refusal(capsys, tmp_path, options(2, use_muon=False), "--resume")
    train(tmp_path, options(2, split=2), "--resume")
    groups = checkpoint(tmp_path, 2)["optimizer"]["param_groups"]
    assert {group["split"] for group in groups if "to_q.weight" in group["params"][0]} == {2}


@SLOW
def test_a_larger_share_holds_out_no_trained_digit(tmp_path):
    train(tmp_path, {**SHORT, "max_steps": 1, "data.validation_share": 0.001})
    train(tmp_path, {**SHORT, "max_steps": 2, "data.validation_share": 0.002}, "--resume")
    assert checkpoint(tmp_path, 2)["meta"]["split"] == checkpoint(tmp_path, 1)["meta"]["split"]

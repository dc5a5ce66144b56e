"""The trainer's run outlives signals, rivals, damage and a full disk, and its prompts stay text."""

import os
import shutil
import sys

import pytest
import safetensors.torch
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from support import training
from support.faults import (
    limit_files,
    limits_undone,
    mishap,
    on_a_small_disk,
    usual_signals,  # noqa: F401 (an autouse fixture)
    zero_inside_a_tensor,
)
from support.processes import finished, started
from support.recipes import RECIPES, small
from support.training import arguments, assert_same_run, exported, fork, refusal, train, train_to_share

from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.data.feature_cache import FeatureCache

SHORT = {**training.SHORT, "model.num_layers": 1, "optimizer.backend": "reference"}
UNSAVED = {**SHORT, "save_model_steps": None}


def struck(options, *hooks):
    return {**options, "custom_hooks": list(hooks), "custom_imports.imports": ["support.faults"]}


def names(work_dir):
    return sorted(path.name for path in work_dir.glob("iter_*"))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    train_to_share(work_dir := tmp_path_factory.mktemp("whole"), {**SHORT, "save_model_steps": 1})
    return work_dir


@pytest.mark.parametrize(
    ("name", "step", "status"), [("SIGTERM", 4, 143), pytest.param("SIGINT", 6, 130, marks=pytest.mark.slow)]
)
def test_a_signal_finishes_the_update_saves_and_resumes_exactly(name, step, status, whole, tmp_path, capsys):
    assert main(arguments(tmp_path, struck(UNSAVED, mishap(step, name)))) == status
    assert f"--resume continues from {tmp_path / f'iter_{step}.pth'}" in capsys.readouterr().err
    assert names(tmp_path) == [f"iter_{step}.pth"] and not (tmp_path / "transformer").exists()
    train(tmp_path, UNSAVED, "--resume")
    assert_same_run(tmp_path, whole, 6)


@HOOKS.register_module(force=True)
class ReaderLeaves(Hook):
    """As ``tee`` does on Ctrl-C. Then something prints, as a progress bar would."""

    def __init__(self, descriptor):
        self.descriptor = descriptor

    def after_train_iter(self, runner, **_):
        if runner.iter == 1:
            os.close(self.descriptor)
            for stream in (sys.stdout, sys.stderr):
                print("a bar", file=stream, flush=True)


def test_ctrl_c_behind_a_broken_pipe_still_saves(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    options = struck(UNSAVED, mishap(2, "SIGINT"), dict(type="ReaderLeaves", descriptor=reader))
    with open(writer, "w") as out, open(os.dup(writer), "w") as err, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        assert main(arguments(tmp_path, options)) == 130
    assert names(tmp_path) == ["iter_2.pth"]


def test_a_second_ctrl_c_stops_at_once_and_offers_only_what_exists(tmp_path, capsys):
    assert main(arguments(tmp_path, struck(UNSAVED, mishap(5, "SIGINT", "SIGINT")))) == 130
    assert "no checkpoint yet" in capsys.readouterr().err and names(tmp_path) == []
    assert main(arguments(tmp_path, struck(SHORT, mishap(5, "SIGINT", "SIGINT")))) == 130
    assert "iter_3.pth" in capsys.readouterr().err and names(tmp_path) == ["iter_3.pth"]


def test_damage_is_found_and_the_newest_whole_checkpoint_named(whole, tmp_path, capsys):
    for step in (2, 3, 4, 5):
        shutil.copy(whole / f"iter_{step}.pth", tmp_path)
    zero_inside_a_tensor(tmp_path / "iter_5.pth")
    os.truncate(tmp_path / "iter_4.pth", 10_000)
    message = refusal(capsys, tmp_path, SHORT, "--resume")
    assert message.startswith(f"{tmp_path / 'iter_5.pth'} is damaged")
    assert f"newest whole checkpoint is {tmp_path / 'iter_3.pth'}" in message and "iter_4.pth" in message
    assert "iter_5.pth is damaged" in refusal(capsys, tmp_path, SHORT, "--export", "5")
    for step in (4, 5):
        (tmp_path / f"iter_{step}.pth").unlink()
    train(tmp_path, SHORT, "--resume")
    assert_same_run(tmp_path, whole, 6)


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))


def drop_the_checksum(path):
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes())))


def flip_a_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize(
    "damage", [zero_the_end, flip_a_bit, drop_the_checksum, lambda path: os.truncate(path, 0)]
)
def test_only_a_damaged_cache_entry_is_encoded_again(damage, tmp_path, caplog):
    sources, encoded = {"aa": 1, "bb": 2}, []

    def features(seed):
        return torch.randn(64, 64, generator=torch.Generator().manual_seed(seed)).bfloat16()

    def fill():
        cache = FeatureCache(tmp_path, None)
        cache.fill(sources, lambda: lambda seed: encoded.append(seed) or features(seed))
        return cache

    fill()
    damage(tmp_path / "bb/bb.safetensors")
    assert torch.equal(fill()["bb"], features(2))
    assert encoded == [1, 2, 2] and "bb.safetensors is damaged" in caplog.text


@pytest.mark.slow
@pytest.mark.usefixtures("no_cpu_kernels")
def test_a_damaged_cache_changes_no_weight_and_prompts_stay_text(pipelines, photos, tmp_path):
    prompts = ["$5 or $\\oops{ 100%s", "../a/b\n'''\" <b>é", "{{ fileDirname }} {{{$HOME:x}} {{_base_.a}}"]
    options = small(pipelines["sana"], photos, max_steps=2, save_model_steps=1, eval_sampling_steps=2)
    options["validation_prompts"] = prompts
    train(first := tmp_path / "first", options, cfg=RECIPES["sana"])
    (saved,) = first.glob("*.py")
    assert list(read_config(saved).validation_prompts) == prompts
    lines = (first / "samples/prompts.txt").read_text(encoding="utf-8").splitlines()
    assert lines == [f"{index}: " + prompt.replace("\n", " ") for index, prompt in enumerate(prompts)]
    assert sorted(p.name for p in first.glob("samples/*.png")) == [f"step_000002_{i}.png" for i in range(3)]

    second = fork(first, 1, tmp_path / "second")
    shutil.copytree(first / "cache", second / "cache")
    for entry in second.rglob("*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:-32] + bytes(32))
    with pytest.warns(UserWarning, match="is damaged, and is encoded again"):
        train(second, options, "--resume", cfg=RECIPES["sana"])
    assert_same_run(first, second, 2)


def test_a_refused_write_of_a_checkpoint_keeps_the_one_before(whole, tmp_path, capsys):
    size = (whole / "iter_6.pth").stat().st_size // 2
    options = struck({**SHORT, "max_keep_ckpts": 1}, mishap(5, largest_file=size))
    with limits_undone():
        message = refusal(capsys, tmp_path, options)
    assert message.startswith(f"Cannot write {tmp_path / 'iter_6.pth'}: File too large.")
    assert f"--resume continues from {tmp_path / 'iter_3.pth'}" in message
    assert names(tmp_path) == ["iter_3.pth"]


def test_a_refused_write_of_an_export_keeps_the_one_before(whole, tmp_path, capsys):
    shutil.copytree(whole, work_dir := tmp_path / "run")
    (work_dir / "transformer/README.md").write_text("mine")
    (work_dir / "transformer/diffusion_pytorch_model.safetensors.index.json").write_text("{}")
    size = (work_dir / "transformer/diffusion_pytorch_model.safetensors").stat().st_size // 2
    with limits_undone():
        limit_files(size)
        resumed, alone = (
            refusal(capsys, work_dir, SHORT, *flags) for flags in (["--resume"], ["--export", "3"])
        )
    assert f"Cannot write {work_dir / 'transformer'}" in resumed and "iter_6.pth" in resumed
    assert f"Cannot write {work_dir / 'exports/step_3/transformer'}" in alone and "Free some" in alone
    torch.testing.assert_close(exported(work_dir), exported(whole), rtol=0, atol=0)
    assert not list(work_dir.rglob("*.partial"))

    train(work_dir, SHORT, "--resume")
    kept = {path.name for path in (work_dir / "transformer").iterdir()}
    assert kept == {"README.md", "config.json", "diffusion_pytorch_model.safetensors", "training.json"}


@pytest.mark.slow
def test_a_disk_that_fills_between_saves_ends_with_the_way_on(whole, tmp_path):
    disk = tmp_path / "disk"
    options = {**SHORT, "max_steps": 500, "save_model_steps": 40, "lr_schedule": "constant"}
    options = struck({**options, "train_batch_size": 1}, mishap(41, fill=str(disk / "filler")))
    status, output = finished(
        arguments(disk, options), fresh=True, before=on_a_small_disk(disk, "32m", tmp_path / "copy")
    )
    assert status == 1, output[-4000:]
    (message,) = (line for line in output.splitlines() if line.startswith("error: "))
    assert message.startswith(f"error: Cannot write in {disk}") and str(disk / "iter_40.pth") in message
    assert train(tmp_path / "copy", {**SHORT, "max_steps": 41}, "--resume")["steps"] == 41


@pytest.mark.slow
def test_a_rival_is_refused_while_a_run_lives_and_not_once_it_is_killed(whole, tmp_path, capsys):
    options = struck({**SHORT, "num_workers": 1}, mishap(2, "SIGSTOP", whom="group"))
    with started(arguments(tmp_path, options)) as first:
        first.wait_until_paused()
        before = set(tmp_path.rglob("*"))
        for flags in ([], ["--resume"]):
            assert f"another run is using {tmp_path}" in refusal(capsys, tmp_path, SHORT, *flags)
        assert set(tmp_path.rglob("*")) == before
        first.kill()  # its data worker is still there
        first.wait()
        train(tmp_path, SHORT, "--resume")
    assert_same_run(tmp_path, whole, 6)


@pytest.mark.slow
def test_all_ranks_stop_for_a_signal_to_one_and_its_data_worker(tmp_path):
    options = {**UNSAVED, "use_fsdp": True, "num_workers": 1}
    cut = struck({**options, "save_model_steps": 2}, mishap(3, "SIGTERM", whom="group", rank=1))
    _, output = finished(arguments(tmp_path / "cut", cut), processes=2, fresh=True)
    assert names(tmp_path / "cut") == ["iter_2.pth", "iter_3.pth"], output[-4000:]
    assert "Stopped by SIGTERM after step 3" in output and "SIGABRT" not in output
    fork(tmp_path / "cut", 2, tmp_path / "earlier")
    for name in ("cut", "earlier"):
        status, output = finished(arguments(tmp_path / name, options, "--resume"), processes=2)
        assert status == 0, output[-4000:]
    assert_same_run(tmp_path / "cut", tmp_path / "earlier", 6)

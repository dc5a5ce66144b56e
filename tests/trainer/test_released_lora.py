"""A LoRA run of the release 8057431 goes on to that release's numbers. The archive is never written again.

It holds a tiny Sana pipeline with random weights, and steps 3 and 6 of one run with the options below.
"""

import tarfile

import pytest
import torch
from support import tiny_pipelines
from support.optimizer_cases import DATA
from support.training import arguments, checkpoint, exported, fork, relative_distance, train

from mmopt_plugin.trainer.cli import main

RECIPE = "sana/sana_1600m_1024px_lora.py"
OPTIONS = {
    "load_from": "base",
    "data.root": "photos",
    "data.random_flip": True,
    "lora.rank": 2,
    "lora.alpha": 6,
    "optimizer.lr": 1e-2,
    "lr_schedule_args.num_warmup_steps": 2,
    "weight_dtype": "fp32",
    "mixed_precision": "no",
    "ema_rate": 0.9,
    "model_max_length": 24,
    "max_steps": 6,
    "save_model_steps": 3,
    "eval_sampling_steps": None,
}


@pytest.fixture
def released(tmp_path, monkeypatch):
    with tarfile.open(DATA / "8057431_lora.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    tiny_pipelines.write_photos(tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


@pytest.mark.parametrize("resumes", [True, False], ids=["resumed", "from the start"])
def test_the_run_gives_the_releases_numbers(resumes, released, tmp_path):
    ours = fork(released, 3, tmp_path / "ours") if resumes else tmp_path / "ours"
    train(ours, OPTIONS, *["--resume"] * resumes, cfg=RECIPE)

    start, actual, expected = checkpoint(released, 3), checkpoint(ours, 6), checkpoint(released, 6)
    torch.testing.assert_close(actual["losses"], expected["losses"], rtol=1e-4, atol=0)
    for key in ("state_dict", "ema_state_dict"):
        assert actual[key].keys() == expected[key].keys()
        assert relative_distance(actual[key], expected[key], start[key]) < 1e-2
    torch.testing.assert_close(exported(ours), exported(released), rtol=0, atol=1e-3)


def test_its_checkpoint_exports_the_same_adapters(released, tmp_path):
    ours = fork(released, 6, tmp_path / "ours")
    assert main(arguments(ours, OPTIONS, "--export", str(ours / "iter_6.pth"), cfg=RECIPE)) == 0
    torch.testing.assert_close(exported(ours / "exports/step_6"), exported(released), rtol=0, atol=0)

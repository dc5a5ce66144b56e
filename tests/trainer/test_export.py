"""An export has the config that trained, whatever the recipe's ``model`` says."""

import shutil

import diffusers
import pytest
import torch
from support import tiny_pipelines
from support.recipes import RECIPES, quick
from support.training import arguments, checkpoint, train_unfused

from mmopt_plugin.trainer.cli import main

Transformer = diffusers.PixArtTransformer2DModel


def as_released(work_dir, step):
    saved = checkpoint(work_dir, step)
    del saved["architecture"]
    torch.save(saved, work_dir / f"iter_{step}.pth")


def settings_of(folder):
    return {key: value for key, value in Transformer.from_pretrained(folder).config.items() if key[0] != "_"}


@pytest.mark.parametrize("is_released", [False, True])
def test_with_a_hub_name(is_released, photos, tmp_path, monkeypatch):
    repo, commit = tmp_path / "hub/models--someone--tiny", "0" * 40
    tiny_pipelines.pixart(interpolation_scale=1).save_pretrained(repo / "snapshots" / commit)
    expected = settings_of(repo / "snapshots" / commit / "transformer")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    options, run = quick("someone/tiny", photos), tmp_path / "run"
    train_unfused(run, options, cfg=RECIPES["pixart"])
    as_released(run, 2) if is_released else shutil.rmtree(repo)

    assert main(arguments(run, options, "--export", "2", cfg=RECIPES["pixart"])) == 0
    assert settings_of(run / "exports/step_2/transformer") == settings_of(run / "transformer") == expected


@pytest.mark.parametrize("is_released", [False, True])
def test_after_the_config_was_edited(is_released, tmp_path):
    cfg = "digits/pixart_came.py"
    train_unfused(tmp_path, {"max_steps": 1, "model.interpolation_scale": 2}, cfg=cfg)
    if is_released:
        as_released(tmp_path, 1)
    assert main(arguments(tmp_path, None, "--export", "1", cfg=cfg)) == 0
    assert settings_of(tmp_path / "exports/step_1/transformer")["interpolation_scale"] == 2

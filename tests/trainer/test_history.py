"""What a run passes on to its resume, its export and the runs that start from it."""

import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from support.manual import example
from support.recipes import LORA_RECIPES, quick
from support.training import arguments, checkpoint, refusal, train, train_to_share

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.config.settings import parse_config
from mmopt_plugin.trainer.config.shipped import find_config
from mmopt_plugin.trainer.data.split import Split, in_order
from mmopt_plugin.trainer.tasks.choice import build_task
from mmopt_plugin.trainer.tasks.history import History

SANA = LORA_RECIPES["sana"]
TRAINED_WITH = dict(flow_shift=6, logit_mean=-1, logit_std=0.5, image_size=16, model_max_length=20)
# The first two would be held out in place of any of the others.
EARLY, OTHER_EARLY, HELD, OTHER_HELD, *TRAINED = in_order(f"{index}.png" for index in range(8))


def add(root, *names):
    root.mkdir(exist_ok=True)
    for name in names:
        pixels = np.random.default_rng(int(name[0])).integers(0, 256, (16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / name)
    return root


def options(load_from, root, **more):
    data = {"data.default_caption": "a", "data.validation_share": 0.3}
    return quick(load_from, root, **{"max_steps": 1, "model_max_length": None, **data, **more})


@pytest.fixture(scope="module")
def first(pipelines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    photos = add(folder / "photos", HELD, OTHER_HELD, *TRAINED)
    train_to_share(folder / "run", options(pipelines["sana"], photos, **TRAINED_WITH), cfg=SANA)
    return folder


def as_released(run):
    saved = checkpoint(run, 1)
    del saved["meta"]["split"], saved["meta"]["scheduler"]
    torch.save(saved, run / "iter_1.pth")
    (run / "lora/training.json").unlink()
    shutil.rmtree(run / "scheduler")


def start_from(load_from, root, work_dir, **more):
    config = parse_config(read_config(find_config(SANA), options(load_from, root, work_dir=work_dir, **more)))
    history = History.of_start(config)
    config = history.fill(config)
    return config, set(build_task(config).examples(history).held_out_names.values())


@pytest.mark.parametrize("is_released", [False, True])
def test_a_resume_and_an_export_keep_the_split_and_the_settings(is_released, first, pipelines, tmp_path):
    run = shutil.copytree(first / "run", tmp_path / "run", ignore=shutil.ignore_patterns("cache"))
    if is_released:
        as_released(run)
    photos = add(shutil.copytree(first / "photos", tmp_path / "photos"), EARLY)
    forgetful = options(pipelines["sana"], photos, max_steps=2)
    train(run, forgetful, "--resume", cfg=SANA)
    before, after = (checkpoint(run, step)["meta"]["settings"] for step in (1, 2))
    assert all(before[key] == after[key] != "None" for key in (*TRAINED_WITH, "the held-out set"))

    assert main(arguments(run, forgetful | dict(flow_shift=2), "--export", "1", cfg=SANA)) == 0
    (line,) = [line for line in example("sana-lora").splitlines() if "run/scheduler" in line]
    for result in (run, run / "exports/step_1"):
        pipeline = diffusers.SanaPipeline.from_pretrained(pipelines["sana"])
        exec(line.replace("run/", f"{result.as_posix()}/"), dict(pipeline=pipeline))
        assert pipeline.scheduler.config.flow_shift == 6 and pipeline.scheduler.config.use_flow_sigmas
        config, held_out = start_from(result, photos, tmp_path / "next")
        assert {key: getattr(config, key) for key in TRAINED_WITH} == TRAINED_WITH
        assert held_out == {HELD, OTHER_HELD}


def test_a_chain_of_runs_remembers_pictures_that_were_away(first, tmp_path, capsys):
    others = add(tmp_path / "others", EARLY, OTHER_EARLY)
    train(tmp_path / "second", options(first / "run", others, logit_mean=0), cfg=SANA)
    (tmp_path / "second/iter_1.pth").unlink()
    photos = add(shutil.copytree(first / "photos", tmp_path / "photos"), EARLY, OTHER_EARLY)
    (photos / HELD).rename(photos / "renamed.png")
    (photos / OTHER_HELD).unlink()
    for share in (0.1, 0.9, None):
        config, held_out = start_from(
            tmp_path / "second", photos, tmp_path, **{"data.validation_share": share}
        )
        assert held_out == {EARLY, "renamed.png"} and (config.flow_shift, config.logit_mean) == (6, 0)

    seen = {"data.validation_share": None, "data.validation_root": add(tmp_path / "seen", TRAINED[0])}
    message = refusal(capsys, tmp_path / "third", options(tmp_path / "second", photos, **seen), cfg=SANA)
    assert f"already trained on {TRAINED[0]}" in message


def test_a_released_run_tells_its_pictures_by_its_cache(pipelines, tmp_path):
    photos = add(tmp_path / "photos", HELD, OTHER_HELD, *TRAINED)
    train(tmp_path / "run", options(pipelines["sana"], photos, flow_shift=6), cfg=SANA)
    as_released(tmp_path / "run")
    (add(photos, EARLY) / HELD).unlink()
    config, held_out = start_from(tmp_path / "run", photos, tmp_path, **{"data.validation_share": 0.9})
    assert held_out == {EARLY, OTHER_HELD} and config.flow_shift == 6
    shutil.rmtree(tmp_path / "run/cache")
    with pytest.raises(ConfigError, match="none can be held out"):
        start_from(tmp_path / "run", photos, tmp_path)


def test_copies_and_edited_pictures_stay_on_their_side():
    pictures = {EARLY: ("same", "path 0"), HELD: ("other", "path 1"), TRAINED[0]: ("same", "path 2")}
    assert Split().choose(pictures, 0.3) == {EARLY, TRAINED[0]}
    edited = Split().after(trained=[("before the edit", "path 2")], held_out=[])
    assert edited.choose(pictures, 0.3) == {HELD}
    assert edited.after([], [pictures[HELD]]).choose(pictures, 0) == set()

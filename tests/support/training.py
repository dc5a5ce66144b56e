"""Runs the trainer as its users do, and reads what it leaves."""

import contextlib
import functools
import json
import re
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from mmengine.registry import OPTIMIZERS
from PIL import Image
from safetensors.torch import load_file

from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.config.shipped import find_config
from support.mmengine_globals import isolation
from support.processes import Process, train_py

ROOT = Path(__file__).parents[2]
(DEMO,) = re.findall(r"tools/train\.py --cfg (\S+) --work-dir \S+\n", (ROOT / "Makefile").read_text())
DIGITS = "digits/sana_came8bit.py"
# Dropout, caption dropout, EMA, accumulation and a falling lr: everything that a resume could lose.
SHORT = {
    "max_steps": 6,
    "save_model_steps": 3,
    "train_batch_size": 6,
    "gradient_accumulation_steps": 2,
    "lr_schedule": "cosine",
    "lr_schedule_args.num_warmup_steps": 1,
    "class_dropout_prob": 0.2,
    "model.dropout": 0.1,
    "log_interval": 1,
}


def arguments(work_dir, options=None, *flags, cfg=DIGITS):
    pairs = [f"{key}={value}" for key, value in (options or {}).items()]
    return [
        "--cfg",
        str(cfg),
        "--work-dir",
        str(work_dir),
        *flags,
        *(["--cfg-options", *pairs] if pairs else []),
    ]


@contextlib.contextmanager
def few_samples():
    """Draw few digits, and neither plot them nor the loss: matplotlib takes longer than a short run.

    A sheet of digits still holds their pixels. ``test_run.py`` tests the real plots.
    """
    # Imported late, since Runner tests run without scikit-learn.
    from mmopt_plugin.trainer import plots, previews, results
    from mmopt_plugin.trainer.tasks import digits

    def draw_samples(samples, path):
        if samples.images[0].shape == (8, 8):
            Image.fromarray(np.hstack(samples.images)).save(path)
        else:
            plots.draw_samples(samples, path)

    with (
        mock.patch.multiple(digits, _SAMPLING_STEPS=1, _SAMPLES_PER_CLASS=2, _SHOWN_PER_CLASS=2),
        mock.patch.multiple(results, draw_samples=draw_samples, draw_losses=lambda *_: None),
        mock.patch.multiple(previews, draw_samples=draw_samples),
    ):
        yield


def train(work_dir, options=None, *flags, cfg=DIGITS):
    """Train in this process, and return the summary."""
    with few_samples():
        assert main(arguments(work_dir, options, *flags, cfg=cfg)) == 0
    return summary(work_dir)


@functools.cache
def reference_path(cfg=DIGITS):
    """The option that spares a config's optimizer the compiling of kernels, if it is one of ours."""
    optimizer = OPTIMIZERS.get(read_config(find_config(str(cfg))).optimizer.type)
    return {"optimizer.backend": "reference"} if optimizer.__module__.startswith("mmopt_plugin") else {}


def train_unfused(work_dir, options, *flags, cfg=DIGITS):
    """``train`` on the reference path."""
    return train(work_dir, {**options, **reference_path(cfg)}, *flags, cfg=cfg)


def train_to_share(work_dir, options, cfg=DIGITS):
    """``train`` for a fixture that outlives a test."""
    with isolation():
        train(work_dir, options, cfg=cfg)


def refusal(capsys, work_dir, options=None, *flags, cfg=DIGITS):
    """The message of a run that must fail."""
    capsys.readouterr()
    assert main(arguments(work_dir, options, *flags, cfg=cfg)) == 1
    before, found, message = capsys.readouterr().err.partition("error: ")
    assert found and "Traceback" not in before + message
    return message


@few_samples()
def _train_py(arguments, processes, threads):
    torch.set_num_threads(threads)
    train_py(arguments, processes)


def launch(work_dir, options=None, *flags, cfg=DIGITS, processes=None):
    """``train`` in real processes."""
    command = arguments(work_dir, options, *flags, cfg=cfg)
    with Process(_train_py, command, processes, torch.get_num_threads()) as process:
        return subprocess.CompletedProcess(command, *process.wait())


def summary(work_dir):
    return json.loads((work_dir / "summary.json").read_text())


def checkpoint(work_dir, step):
    return torch.load(work_dir / f"iter_{step}.pth", weights_only=True)


def exported(work_dir):
    lora = work_dir / "lora/pytorch_lora_weights.safetensors"
    return load_file(lora if lora.exists() else work_dir / "transformer/diffusion_pytorch_model.safetensors")


def logged(work_dir, name):
    lines = (
        line
        for path in sorted(work_dir.glob("*/vis_data/scalars.json"))
        for line in path.read_text().splitlines()
    )
    return [json.loads(line)[name] for line in lines]


def fork(work_dir, step, new_dir):
    """A work dir as the run would have left it, had it died after this step."""
    new_dir.mkdir()
    (new_dir / f"iter_{step}.pth").write_bytes((work_dir / f"iter_{step}.pth").read_bytes())
    return new_dir


def assert_same_run(one, other, step):
    ours, theirs = checkpoint(one, step), checkpoint(other, step)
    assert ours.keys() ^ theirs.keys() <= {"validation_losses"}
    assert ours.get("loss_scaler") == theirs.get("loss_scaler")
    for key in {"state_dict", "ema_state_dict", "losses"} & ours.keys():
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0)
    torch.testing.assert_close(exported(one), exported(other), rtol=0, atol=0)


def relative_distance(weights, expected, start):
    """How far two results lie apart, as a share of the way that training went."""
    ours, theirs, origin = (
        torch.cat([w[name].flatten().float() for name in start]) for w in (weights, expected, start)
    )
    return ((ours - theirs).norm() / (theirs - origin).norm()).item()

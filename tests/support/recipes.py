"""Shipped recipes, shrunk to fit the tiny pipelines."""

import diffusers
import numpy as np
import pytest
import torch

from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.config.settings import parse_config
from mmopt_plugin.trainer.config.shipped import find_config
from mmopt_plugin.trainer.tasks.fine_tuning import FineTuning

RECIPES = {"pixart": "pixart/pixart_sigma_256px_came.py", "sana": "sana/sana_1600m_1024px_came8bit.py"}
PIPELINES = {"pixart": diffusers.PixArtSigmaPipeline, "sana": diffusers.SanaPipeline}
both = pytest.mark.parametrize("kind", RECIPES)


def small(pipeline, photos, **more):
    """Turns a recipe into a run for a tiny pipeline."""
    return {
        "load_from": pipeline,
        "data.root": photos,
        "train_batch_size": 4,
        "max_steps": 2,
        "mixed_precision": "no",
        "num_workers": 0,
        "auto_lr": None,
        "optimizer.lr": 1e-3,
        "lr_schedule_args.num_warmup_steps": 5,
        "model_max_length": 24,
        **more,
    }


def task_of(kind, pipeline, photos, work_dir, **more):
    options = small(pipeline, photos, work_dir=work_dir, **more)
    config = parse_config(read_config(find_config(RECIPES[kind]), options))
    return config, FineTuning(config)


def generate(pipeline, prompt, **options):
    generator = torch.Generator().manual_seed(0)
    sizes = dict(height=32, width=32, use_resolution_binning=False, max_sequence_length=24)
    return np.asarray(
        pipeline(prompt, generator=generator, clean_caption=False, **sizes, **options).images[0]
    )


LORA_RECIPES = {"pixart": "pixart/pixart_sigma_1024px_lora.py", "sana": "sana/sana_1600m_1024px_lora.py"}


def quick(pipeline, photos, **more):
    """``small``, in fp32 and with no pictures drawn."""
    quiet = dict(weight_dtype="fp32", validation_prompts=[], eval_sampling_steps=None, lr_schedule_args=None)
    return {**small(pipeline, photos), **quiet, **more}

"""Take real steps with a full-size transformer of random weights, and hold the peak against the plan's.

On a CPU the peak is the process's resident memory above what it held before the model was built (Linux).
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import time
from typing import Any

import torch

from mmopt_plugin.optimizers.report import backends, state_bytes
from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.config.settings import TrainConfig, parse_config
from mmopt_plugin.trainer.config.shipped import find_config
from mmopt_plugin.trainer.data.batches import Batch
from mmopt_plugin.trainer.loop.update import Updater
from mmopt_plugin.trainer.memory import Footprint, describe_memory
from mmopt_plugin.trainer.models.objectives import DiffusionModel, FlowMatching
from mmopt_plugin.trainer.models.trainable import prepare
from mmopt_plugin.trainer.models.transformers import build_transformer
from mmopt_plugin.trainer.optimization import Optimization
from mmopt_plugin.trainer.process.stopping import StopRequest
from mmopt_plugin.trainer.runner.dry_run import as_size
from mmopt_plugin.trainer.tasks.task import Sizes
from mmopt_plugin.trainer.training_run import build_state
from tools.benchmarks.common import reset_resident_peak, resident_peak

SHARED = {
    "work_dir": "unused",
    "image_size": 256,
    "model_max_length": 32,
    "train_batch_size": 1,
    "mixed_precision": "no",
    "grad_checkpointing": False,
    "gradient_clip": None,
    "auto_lr": None,
    "optimizer": dict(_delete_=True, type="CAME8BitWrapper", lr=1e-6),
}
CASES: dict[str, dict[str, Any]] = {
    "full": {},
    "in-backward": {"step_in_backward": True},
    "lora": {"lora": dict(rank=16), "optimizer": dict(_delete_=True, type="AdamW", lr=1e-4)},
}
_SANA_VAE_FACTOR = 32
_M_MMAP_THRESHOLD = -3


def measure(config: TrainConfig, steps: int) -> None:
    on_gpu = torch.cuda.is_available()
    before = 0 if on_gpu else reset_resident_peak()
    transformer = prepare(build_transformer(config.model or {}), config)
    state = build_state(transformer, Optimization(config, 1))
    wrapper, updater = (
        state.optim_wrapper,
        Updater(DiffusionModel(transformer, FlowMatching()), state, StopRequest()),
    )
    size = Sizes((config.image_size or 0) // _SANA_VAE_FACTOR, config.model_max_length or 0)
    count, model = config.train_batch_size, transformer.config
    latents, noise = torch.randn(2, count, model.in_channels, size.latent_side, size.latent_side)
    text = torch.randn(count, size.text_tokens, model.caption_channels)
    batch = Batch(latents, noise, torch.full((count,), 0.5), text, torch.ones(count, size.text_tokens))
    if not on_gpu:
        reset_resident_peak()  # the peak starts here, after the model is built
    losses = [updater.train_step([batch], wrapper)["loss"] for _ in range(steps)]
    peak = torch.cuda.max_memory_allocated() if on_gpu else resident_peak() - before
    footprint = Footprint(transformer, size, state_bytes(wrapper.optimizer), config, 1)
    print(*describe_memory(footprint, None), sep="\n")
    print(f"Measured peak: {as_size(peak)}, {peak / footprint.total():.2f} times the plan")
    print(
        f"Losses on one batch: {', '.join(f'{loss:.4f}' for loss in losses)}; {backends(wrapper.optimizer)}"
    )


def run(args: argparse.Namespace) -> None:
    options = {**SHARED, **CASES[args.case], **dict(args.cfg_options)}
    if not torch.cuda.is_available():
        # glibc would keep freed tensors for later, and they would count as in use.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * 1024)

    print("One block first, so that libraries and compiled kernels are not counted:")
    measure(parse_config(read_config(find_config(args.cfg), {**options, "model.num_layers": 1})), 1)
    gc.collect()
    print("\nThe whole model:")
    start = time.process_time()
    measure(parse_config(read_config(find_config(args.cfg), options)), 3)
    print(f"CPU time: {time.process_time() - start:.0f} s")

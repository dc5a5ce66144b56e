"""Draws the prompts as the run goes, into ``samples/`` and TensorBoard."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image

from mmopt_plugin import log
from mmopt_plugin.safety.out_of_memory import is_out_of_memory
from mmopt_plugin.safety.writing import atomic_write
from mmopt_plugin.trainer.loop.state import TrainingState
from mmopt_plugin.trainer.plots import draw_samples
from mmopt_plugin.trainer.tasks.task import Samples, Task


class PreviewHook(Hook):
    priority = "LOWEST"  # after the checkpoint

    def __init__(self, state: TrainingState, task: Task, interval: int) -> None:
        self.state = state
        self.task = task
        self.interval = interval

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        if not self.every_n_train_iters(runner, self.interval):
            return
        warning = f"Step {runner.iter + 1}: no room on the GPU or the host for samples. Training goes on."
        if (latents := denoise(self.state, self.task, warning)) is not None:
            with skipped_without_room(warning):
                _write(self.task.decode(latents), runner)
        gc.collect()  # the VAE leaves the device
        torch.cuda.empty_cache()


def denoise(state: TrainingState, task: Task, warning: str) -> torch.Tensor | None:
    """Every process calls this together, and the first gets the samples' latents, if there is room."""
    latents = None
    # No process can run a sharded model alone, nor give up alone without leaving the others waiting.
    if (is_sharded := state.config.use_fsdp) or is_main_process():
        with contextlib.nullcontext() if is_sharded else skipped_without_room(warning), state.evaluating():
            latents = task.denoise(state.transformer)
    return latents if is_main_process() else None


@contextlib.contextmanager
def skipped_without_room(warning: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        log.logger.warning(warning)


def _write(samples: Samples, runner: Runner) -> None:
    folder, step = Path(runner.work_dir, "samples"), runner.iter + 1
    folder.mkdir(exist_ok=True)
    if len(samples.images) == len(samples.captions):
        paths = [folder / f"step_{step:06}_{index}.png" for index in range(len(samples.images))]
        for path, image in zip(paths, samples.images, strict=True):
            with atomic_write(path) as file:
                Image.fromarray(image).save(file, "PNG")
        lines = (
            f"{index}: {' '.join(prompt.splitlines())}\n" for index, prompt in enumerate(samples.captions)
        )
        with atomic_write(folder / "prompts.txt") as file:
            file.write("".join(lines).encode())
    else:  # many small pictures, which go on one sheet
        paths = [folder / f"step_{step:06}.png"]
        draw_samples(samples, paths[0])
    board = runner.visualizer.get_backend("TensorboardVisBackend")
    for index, path in enumerate(paths):
        with Image.open(path) as picture:
            board.add_image(f"samples/{index}", np.array(picture.convert("RGB")), step)

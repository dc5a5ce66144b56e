"""Draws the prompts as the run goes, into ``samples/`` and the visualizer."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook

from mmopt_plugin import log
from mmopt_plugin.openmmlab.checkpoints.out_of_memory import is_out_of_memory
from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write
from mmopt_plugin.trainer.loop.state import TrainingState
from mmopt_plugin.trainer.loop.visualizer import show_picture
from mmopt_plugin.trainer.plots import draw_samples
from mmopt_plugin.trainer.process.stopping import StopRequest
from mmopt_plugin.trainer.tasks.task import Samples, Task


class PreviewHook(Hook):
    """Draws samples every ``interval`` steps."""

    priority = "LOWEST"  # after the checkpoint

    def __init__(self, state: TrainingState, task: Task, interval: int, stop: StopRequest) -> None:
        self.state = state
        self.task = task
        self.interval = interval
        self.stop = stop

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        if not self.every_n_train_iters(runner, self.interval):
            return
        warning = f"Step {runner.iter + 1}: no room on the GPU or the host for samples. Training goes on."
        if not self.stop.ask():
            with contextlib.suppress(_CutShort):
                self._draw(runner, warning)
            self.stop.ask()
        gc.collect()  # the VAE leaves the device
        torch.cuda.empty_cache()

    def _draw(self, runner: Runner, warning: str) -> None:
        """Draw and write the samples.

        A signal ends it at the next layer: the checkpoint may have only seconds before a kill.
        """

        def give_up_alone(*_: Any) -> None:
            if self.stop.has_signal:
                raise _CutShort

        def give_up_together(*_: Any) -> None:
            if self.stop.ask():
                raise _CutShort

        with (
            self.state.transformer.register_forward_pre_hook(give_up_together, prepend=True)
            if self.state.config.use_fsdp
            else register_module_forward_pre_hook(give_up_alone)
        ):
            latents = denoise(self.state, self.task, warning)
        if latents is not None:
            with register_module_forward_pre_hook(give_up_alone), skipped_without_room(warning):
                _write(self.task.decode(latents), runner)


class _CutShort(BaseException):
    """Ends a preview for a signal. It is no ``Exception``, which a pipeline might catch."""


def denoise(state: TrainingState, task: Task, warning: str) -> torch.Tensor | None:
    """Return the samples' latents on the first process, if there is room. All call this together."""
    latents = None
    # No process can run a sharded model alone, nor give up alone without leaving the others waiting.
    if (is_sharded := state.config.use_fsdp) or is_main_process():
        with contextlib.nullcontext() if is_sharded else skipped_without_room(warning), state.evaluating():
            latents = task.denoise(state.transformer)
    return latents if is_main_process() else None


@contextlib.contextmanager
def skipped_without_room(warning: str) -> Iterator[None]:
    """Turn a lack of memory into this warning."""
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
    for index, path in enumerate(paths):
        show_picture(runner.visualizer, path, index, step)

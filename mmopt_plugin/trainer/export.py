"""Writes a checkpoint's weights as diffusers and peft load them."""

from __future__ import annotations

import ast
import re
from pathlib import Path

import torch

from mmopt_plugin import log
from mmopt_plugin.config.errors import ConfigError
from mmopt_plugin.safety.writing import staged
from mmopt_plugin.trainer.config import TrainConfig
from mmopt_plugin.trainer.loop.checkpoints import Checkpoint, final_weights, list_checkpoints, read_checkpoint
from mmopt_plugin.trainer.loop.state import check_shapes
from mmopt_plugin.trainer.models.lora import save_adapters
from mmopt_plugin.trainer.models.transformers import (
    Transformer,
    build_transformer,
    from_architecture,
    is_sana,
)
from mmopt_plugin.trainer.tasks.choice import build_task
from mmopt_plugin.trainer.tasks.task import Task


def export_checkpoint(config: TrainConfig, which: str) -> Path:
    """Export the checkpoint with this step, or this file, into a folder beside it."""
    saved = list_checkpoints(Path(config.work_dir))
    named = Path(config.work_dir, f"iter_{which}.pth" if which.isdecimal() else which)
    if not (path := next(filter(Path.is_file, (named, Path(which).expanduser())), None)):
        steps = ", ".join(path.stem.removeprefix("iter_") for path in reversed(saved)) or "none"
        raise ConfigError(
            f"--export: there is no checkpoint {which}. Steps saved in {config.work_dir}: {steps}."
        )
    checkpoint = read_checkpoint(path, "--export")
    if (trained_from := checkpoint["meta"]["settings"].get("load_from")) != repr(config.load_from):
        raise ConfigError(
            f"--export: {path} was trained with load_from={trained_from}, and the config has "
            f"{config.load_from!r}. Give --cfg the config that the run saved in its work dir."
        )
    folder = path.parent / "exports" / f"step_{checkpoint['meta']['iter']}"
    export_weights(build_task(config), checkpoint, folder)
    return folder


def export_weights(task: Task, checkpoint: Checkpoint, folder: Path) -> None:
    """Write ``lora/`` or ``transformer/``."""
    weights = final_weights(checkpoint)
    with torch.device("meta"):
        transformer = _trained_architecture(task, checkpoint)
    if "lora" in checkpoint:
        with staged(folder / "lora") as partial:
            save_adapters(weights, checkpoint["lora"], partial, for_peft=not is_sana(transformer))
    else:
        check_shapes(weights, transformer.state_dict())
        # An fp32 average may sit beside frozen weights in bf16.
        dtype = max((weight.dtype for weight in weights.values()), key=lambda dtype: dtype.itemsize)
        transformer.load_state_dict({name: weight.to(dtype) for name, weight in weights.items()}, assign=True)
        with staged(folder / "transformer") as partial:
            transformer.save_pretrained(partial)
            written = {path.name for path in partial.iterdir()}
        for path in (folder / "transformer").glob("diffusion_pytorch_model*"):
            is_ours = re.fullmatch(r"\w+(-\d+-of-\d+)?\.safetensors(\.index\.json)?", path.name)
            if is_ours and path.name not in written:  # an earlier export in another number of shards
                path.unlink()
    task.write_origin(folder)


def _trained_architecture(task: Task, checkpoint: Checkpoint) -> Transformer:
    if "architecture" in checkpoint:
        return from_architecture(checkpoint["architecture"])
    # A checkpoint of an earlier release. It has trained what load_from holds, or else its own `model`.
    if architecture := task.pretrained_architecture():
        return from_architecture(architecture)
    model = re.sub(r"<class ('[\w.]+')>", r"\1", checkpoint["meta"]["settings"]["model"])
    try:
        return build_transformer(ast.literal_eval(model))
    except (SyntaxError, ValueError):  # it holds objects, and only the config has those
        log.logger.warning("The export takes model from the config. The run trained with %s.", model)
        return task.blank_transformer()

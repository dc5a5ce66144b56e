"""Writes a checkpoint's weights as diffusers and peft load them, or as Sana's and PixArt's own code does."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights

from mmopt_plugin import log
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write, staged
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.loop.checkpoints import Checkpoint, final_weights, list_checkpoints, read_checkpoint
from mmopt_plugin.trainer.loop.state import check_shapes
from mmopt_plugin.trainer.models.lora import as_stored, merge_adapters, save_adapters
from mmopt_plugin.trainer.models.original_format import to_original
from mmopt_plugin.trainer.models.transformers import (
    Transformer,
    build_transformer,
    from_architecture,
    is_sana,
)
from mmopt_plugin.trainer.tasks.choice import build_task
from mmopt_plugin.trainer.tasks.history import HISTORY, history_record, trained_settings
from mmopt_plugin.trainer.tasks.starting_point import RECORD, saved_setting
from mmopt_plugin.trainer.tasks.task import Task


def export_checkpoint(config: TrainConfig, which: str, export_format: str | None = None) -> Path:
    """Export the checkpoint with this step, or this file, into a folder beside it, and say where it is."""
    saved = list_checkpoints(Path(config.work_dir))
    named = Path(config.work_dir, f"iter_{which}.pth" if which.isdecimal() else which)
    if not (path := next(filter(Path.is_file, (named, Path(which).expanduser())), None)):
        steps = ", ".join(path.stem.removeprefix("iter_") for path in reversed(saved)) or "none"
        raise ConfigError(
            f"--export: there is no checkpoint {which}. Steps saved in {config.work_dir}: {steps}."
        )
    checkpoint = read_checkpoint(path, "--export")
    task, settings = build_task(config), checkpoint["meta"]["settings"]
    # A merge compares the frozen weights themselves, so they may be anywhere.
    compares_weights = export_format and "base_digest" in checkpoint
    for key in () if compares_weights else ("load_from", "load_transformer_from"):
        if (trained_from := settings.get(key, "None")) != repr(getattr(config, key)):
            raise ConfigError(
                f"--export: {path} was trained with {key}={trained_from}, and the config has "
                f"{getattr(config, key)!r}. Give --cfg the config that the run saved in its work dir, or "
                f"--cfg-options the earlier {key}."
            )
    if "lora" in checkpoint and export_format and not config.lora:
        raise ConfigError(f"--export: {path} holds a LoRA. Give --cfg the config that the run saved.")
    folder = path.parent / "exports" / f"step_{checkpoint['meta']['iter']}"
    if export_format == "pth":
        weights = to_original(_whole_transformer(task, checkpoint), task.empty_caption())
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / "model.pth") as file:
            torch.save({"state_dict": weights}, file)
        write_json(history_record(checkpoint), folder / HISTORY)
        if shift := trained_settings(checkpoint)["flow_shift"]:
            log.logger.warning(f"A .pth holds no shift. Set scheduler.flow_shift={shift} in Sana's config.")
        return folder / "model.pth"
    export_weights(task, checkpoint, folder, merged=export_format == "merged")
    return folder


def export_weights(task: Task, checkpoint: Checkpoint, folder: Path, *, merged: bool = False) -> None:
    """Write ``lora/`` or ``transformer/``, with what it takes to sample and to train further."""
    if "lora" in checkpoint and not merged:
        with torch.device("meta"):
            for_peft = not is_sana(_trained_architecture(task, checkpoint))
        with staged(folder / "lora") as partial:
            save_adapters(final_weights(checkpoint), checkpoint["lora"], partial, for_peft=for_peft)
            write_json(history_record(checkpoint), partial / HISTORY)
    else:
        transformer = _whole_transformer(task, checkpoint)
        with staged(folder / "transformer") as partial:
            transformer.save_pretrained(partial)
            write_json(history_record(checkpoint), partial / HISTORY)
            written = {path.name for path in partial.iterdir()}
        for path in (folder / "transformer").glob("diffusion_pytorch_model*"):
            is_ours = re.fullmatch(r"\w+(-\d+-of-\d+)?\.safetensors(\.index\.json)?", path.name)
            if is_ours and path.name not in written:  # an earlier export in another number of shards
                path.unlink()
    if origin := task.origin():
        digest = checkpoint.get("base_digest")
        write_json(origin | {"base_digest": digest} if digest else origin, folder / RECORD)
    if scheduler := _trained_scheduler(task, checkpoint):
        write_json(scheduler, folder / "scheduler/scheduler_config.json")


def write_json(content: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        file.write(f"{json.dumps(content, indent=2)}\n".encode())


def _trained_scheduler(task: Task, checkpoint: Checkpoint) -> dict[str, Any] | None:
    if "scheduler" in checkpoint["meta"]:
        return checkpoint["meta"]["scheduler"]
    # A checkpoint of an earlier release, whose weights are exported even if its pipeline is gone.
    shift = trained_settings(checkpoint)["flow_shift"]
    try:
        return task.scheduler(shift)
    except ConfigError as error:
        if shift:
            log.logger.warning("The export has no scheduler/, so sample with flow_shift=%s. %s", shift, error)
        return None


def _whole_transformer(task: Task, checkpoint: Checkpoint) -> Transformer:
    """Build the trained transformer. A LoRA is merged in fp32, since bf16 would round much of it away."""
    weights = final_weights(checkpoint)
    if "lora" in checkpoint:
        base = task.base_transformer()
        task.check_base(checkpoint.get("base_digest"), "--export")
        merge_adapters(base, as_stored(weights, checkpoint["lora"]))
        weights = base.state_dict()
    with init_empty_weights(include_buffers=False):
        transformer = _trained_architecture(task, checkpoint)
    check_shapes(weights, transformer.state_dict())
    # An fp32 average may sit beside frozen weights in bf16.
    dtype = max((weight.dtype for weight in weights.values()), key=lambda dtype: dtype.itemsize)
    transformer.load_state_dict({name: weight.to(dtype) for name, weight in weights.items()}, assign=True)
    return transformer


def _trained_architecture(task: Task, checkpoint: Checkpoint) -> Transformer:
    if "architecture" in checkpoint:
        return from_architecture(checkpoint["architecture"])
    # A checkpoint of an earlier release. It has trained what load_from holds, or else its own `model`.
    if architecture := task.pretrained_architecture():
        return from_architecture(architecture)
    settings = checkpoint["meta"]["settings"]
    if model := saved_setting(settings, "model"):
        return build_transformer(model)
    # It holds objects, and only the config has those.
    log.logger.warning("The export takes model from the config. The run trained with %s.", settings["model"])
    return task.blank_transformer()

"""What a run starts from: a pipeline, perhaps with an earlier run's result or another transformer on top."""

from __future__ import annotations

import ast
import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.loop.checkpoints import list_checkpoints, read_checkpoint
from mmopt_plugin.trainer.models.original_format import HUB_PREFIX

RECORD = "base_model.json"
_WEIGHT_FILES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors")


@dataclasses.dataclass(frozen=True)
class StartingPoint:
    """Where a run's first weights are."""

    pipeline: str
    variant: str | None = None
    transformer: str | None = None  # in place of the pipeline's: a folder, or a file in the original format
    lora: Path | None = None  # on top of that
    base_digest: str | None = None  # of the weights that this LoRA was trained on

    @property
    def transformer_folder(self) -> Path | None:
        return Path(self.transformer) if self.transformer and Path(self.transformer).is_dir() else None

    @property
    def transformer_file(self) -> str | None:
        """The transformer's file in the original format, on this machine or on the hub."""
        name = self.transformer
        return name if name and (name.startswith(HUB_PREFIX) or Path(name).is_file()) else None

    def check_transformer_exists(self) -> None:
        """Refuse a missing transformer. Only loading asks, since a full run is exported without it."""
        if self.transformer and not (self.transformer_folder or self.transformer_file):
            raise ConfigError(f"load_transformer_from: {self.transformer} does not exist.")

    def as_record(self) -> dict[str, Any]:
        """Return what ``base_model.json`` holds, for a run that starts from this one's result."""
        pipeline, transformer = (
            str(Path(name).resolve()) if name and Path(name).exists() else name  # a hub name stays
            for name in (self.pipeline, self.transformer)
        )
        return {"pipeline": pipeline, "variant": self.variant, "transformer": transformer}


def saved_setting(texts: Mapping[str, str], key: str) -> Any:
    """Read one of the settings that a checkpoint holds as text. None if it is not made of plain values."""
    # A Python config may have given paths as objects, and types as classes.
    text = re.sub(r"\b\w+Path(?=\(['\"])|<class ('[\w.]+')>", r"\1", texts.get(key, "None"))
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return None


def find_starting_point(load_from: str, variant: str | None, transformer: str | None = None) -> StartingPoint:
    """Find the weights that ``load_from``, ``variant`` and ``load_transformer_from`` name."""
    if transformer and Path(transformer, "transformer").is_dir():  # as their converters leave it
        transformer = str(Path(transformer, "transformer"))
    folder = Path(load_from)
    if folder.suffix in _WEIGHT_FILES and not folder.is_dir():
        raise ConfigError(
            f"load_from: {load_from} is a checkpoint, not a pipeline. If it is Sana's or PixArt's, give it "
            "as load_transformer_from, with that model's pipeline in load_from. If this trainer wrote it, "
            "--export it and load from that folder, or continue its run with --resume."
        )
    results = ["lora", "transformer"]  # an export may hold a LoRA, and the same one merged
    if folder.name in results and (folder.parent / RECORD).is_file():
        results.sort(key=lambda result: result != folder.name)
        folder = folder.parent
    is_pipeline = (folder / "model_index.json").exists()
    is_run = folder.is_dir() and ((folder / RECORD).is_file() or list_checkpoints(folder))
    if is_run and not is_pipeline:
        return _result_in(folder, results, variant, transformer)
    if not is_pipeline and any((folder / name / "config.json").is_file() for name in ("", "transformer")):
        raise ConfigError(
            f"load_from: {folder} has no model_index.json. If it holds only a transformer, give it as "
            "load_transformer_from, with that model's pipeline in load_from."
        )
    return StartingPoint(load_from, variant, transformer)


def _result_in(folder: Path, kinds: list[str], variant: str | None, transformer: str | None) -> StartingPoint:
    """Start from the first of these kinds of result that the folder has."""
    if not (result := next((folder / name for name in kinds if (folder / name).is_dir()), None)):
        raise ConfigError(
            f"load_from: the run in {folder} has no result yet. Finish it with --resume, or --export one of "
            "its checkpoints and load from there."
        )
    base = _base_of(folder)
    if result.name == "lora":
        start = dataclasses.replace(base, transformer=transformer or base.transformer, lora=result)
    else:
        start = dataclasses.replace(base, transformer=transformer or str(result))
    for needed in (start.pipeline, None if transformer else start.transformer):
        if needed and Path(needed).is_absolute() and not Path(needed).exists():
            raise ConfigError(f"load_from: {needed} is gone. Write where it is now in {folder / RECORD}.")
    return dataclasses.replace(start, variant=variant or base.variant)


def _base_of(folder: Path) -> StartingPoint:
    """Read what the run in this folder started from."""
    if not (folder / RECORD).is_file():  # a run from before that file
        settings = read_checkpoint(list_checkpoints(folder)[0], "load_from")["meta"]["settings"]
        if not (pipeline := saved_setting(settings, "load_from")):
            raise ConfigError(f"load_from: the run in {folder} did not start from a pipeline.")
        return StartingPoint(pipeline)
    try:
        record = json.loads((folder / RECORD).read_bytes())
        variant, transformer, digest = (
            str(record[key]) if record.get(key) else None for key in ("variant", "transformer", "base_digest")
        )
        return StartingPoint(str(record["pipeline"]), variant, transformer, base_digest=digest)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"load_from: {folder / RECORD} must be JSON that names a pipeline.") from error

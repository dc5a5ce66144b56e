"""What ``load_from`` names: a pipeline, or an earlier run's result on top of that run's pipeline."""

from __future__ import annotations

import ast
import dataclasses
import json
from pathlib import Path

from mmopt_plugin.config.errors import ConfigError
from mmopt_plugin.safety.writing import atomic_write
from mmopt_plugin.trainer.loop.checkpoints import list_checkpoints, read_checkpoint

RECORD = "base_model.json"


@dataclasses.dataclass(frozen=True)
class StartingPoint:
    pipeline: str
    variant: str | None = None
    transformer: Path | None = None  # in place of the pipeline's
    lora: Path | None = None  # on top of that

    def write_record(self, folder: Path) -> None:
        """Note beside a result what it belongs to, for a run that starts from it."""
        record = {
            "pipeline": str(Path(self.pipeline).resolve()) if Path(self.pipeline).is_dir() else self.pipeline,
            "variant": self.variant,
            "transformer": str(self.transformer.resolve()) if self.transformer else None,
        }
        with atomic_write(folder / RECORD) as file:
            file.write(f"{json.dumps(record, indent=2)}\n".encode())


def find_starting_point(load_from: str, variant: str | None) -> StartingPoint:
    folder = Path(load_from)
    if folder.is_file() and folder.suffix == ".pth":
        raise ConfigError(
            f"load_from: {folder} is a checkpoint. If this trainer wrote it, --export it and load from that "
            "folder, or continue its run with --resume. Other weights must be a diffusers pipeline."
        )
    if folder.name in ("lora", "transformer") and (folder.parent / RECORD).is_file():
        folder = folder.parent
    is_run = folder.is_dir() and ((folder / RECORD).is_file() or list_checkpoints(folder))
    if not is_run or (folder / "model_index.json").exists():
        return StartingPoint(load_from, variant)
    if not (folder / "transformer").is_dir() and not (folder / "lora").is_dir():
        raise ConfigError(
            f"load_from: the run in {folder} has no result yet. Finish it with --resume, or --export one of "
            "its checkpoints and load from there."
        )
    base = _base_of(folder)
    base = dataclasses.replace(base, variant=variant or base.variant)
    if (folder / "transformer").is_dir():
        return dataclasses.replace(base, transformer=folder / "transformer")
    return dataclasses.replace(base, lora=folder / "lora")


def _base_of(folder: Path) -> StartingPoint:
    if not (folder / RECORD).is_file():  # a run from before that file
        settings = read_checkpoint(list_checkpoints(folder)[0], "load_from")["meta"]["settings"]
        if not (pipeline := ast.literal_eval(settings["load_from"])):
            raise ConfigError(f"load_from: the run in {folder} did not start from a pipeline.")
        return StartingPoint(pipeline)
    try:
        record = json.loads((folder / RECORD).read_bytes())
        transformer = Path(record["transformer"]) if record.get("transformer") else None
        base = StartingPoint(str(record["pipeline"]), record.get("variant"), transformer)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"load_from: {folder / RECORD} must be JSON that names a pipeline.") from error
    for needed in (
        Path(base.pipeline),
        *([transformer] if transformer and (folder / "lora").is_dir() else []),
    ):
        if needed.is_absolute() and not needed.is_dir():
            raise ConfigError(f"load_from: {needed} is gone. Write where it is now in {folder / RECORD}.")
    return base

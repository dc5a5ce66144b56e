"""What a run starts from: a pipeline, perhaps with an earlier run's result or another transformer on top."""

from __future__ import annotations

import ast
import dataclasses
import json
from pathlib import Path

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write
from mmopt_plugin.trainer.loop.checkpoints import list_checkpoints, read_checkpoint
from mmopt_plugin.trainer.models.original_format import HUB_PREFIX

RECORD = "base_model.json"
_WEIGHT_FILES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors")


@dataclasses.dataclass(frozen=True)
class StartingPoint:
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
        """On this machine, or on the hub."""
        name = self.transformer
        return name if name and (name.startswith(HUB_PREFIX) or Path(name).is_file()) else None

    def check_transformer_exists(self) -> None:
        """Not at once: a run that trained all weights is exported without it."""
        if self.transformer and not (self.transformer_folder or self.transformer_file):
            raise ConfigError(f"load_transformer_from: {self.transformer} does not exist.")

    def write_record(self, folder: Path, base_digest: str | None) -> None:
        """Note beside a result what it belongs to, for a run that starts from it."""
        record = {
            "pipeline": _absolute(self.pipeline),
            "variant": self.variant,
            "transformer": self.transformer and _absolute(self.transformer),
            **({"base_digest": base_digest} if base_digest else {}),
        }
        with atomic_write(folder / RECORD) as file:
            file.write(f"{json.dumps(record, indent=2)}\n".encode())


def find_starting_point(load_from: str, variant: str | None, transformer: str | None = None) -> StartingPoint:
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
    is_run = folder.is_dir() and ((folder / RECORD).is_file() or list_checkpoints(folder))
    if (folder / "model_index.json").exists():
        return StartingPoint(load_from, variant, transformer)
    if not is_run:
        if any((folder / name).is_file() for name in ("config.json", "transformer/config.json")):
            raise ConfigError(
                f"load_from: {folder} has no model_index.json. If it holds only a transformer, give it as "
                "load_transformer_from, with that model's pipeline in load_from."
            )
        return StartingPoint(load_from, variant, transformer)
    if not (result := next((folder / name for name in results if (folder / name).is_dir()), None)):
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


def _absolute(name: str) -> str:
    """A hub name stays as it is."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def _base_of(folder: Path) -> StartingPoint:
    if not (folder / RECORD).is_file():  # a run from before that file
        settings = read_checkpoint(list_checkpoints(folder)[0], "load_from")["meta"]["settings"]
        if not (pipeline := ast.literal_eval(settings["load_from"])):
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

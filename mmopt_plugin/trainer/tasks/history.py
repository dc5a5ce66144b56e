"""What a model's earlier training passes on to the run that continues it: its settings and its split."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.log import logger, warn
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.feature_cache import encoded_files
from mmopt_plugin.trainer.data.folder_files import Files
from mmopt_plugin.trainer.data.settings import DigitsSettings
from mmopt_plugin.trainer.data.split import Marks, Split, count_of, find_held_out, in_order
from mmopt_plugin.trainer.loop.checkpoints import Checkpoint, list_checkpoints, read_checkpoint
from mmopt_plugin.trainer.tasks.starting_point import RECORD, find_starting_point, saved_setting
from mmopt_plugin.values.readers import is_unset

HISTORY = "training.json"  # beside exported weights
# The keys that trained weights depend on.
_KEPT = ("flow_shift", "logit_mean", "logit_std", "image_size", "model_max_length")


@dataclasses.dataclass(frozen=True)
class History:
    """The settings and the split of a model's earlier training. Empty if this trainer has not trained it."""

    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    split: Split | None = None
    is_resumed: bool = False
    # Only from a checkpoint: its folder, and all its settings as text.
    work_dir: Path | None = None
    texts: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, path: Path, *, is_resumed: bool = False) -> History:
        meta = checkpoint["meta"]
        split = Split.from_record(meta["split"]) if "split" in meta else None
        return cls(trained_settings(checkpoint), split, is_resumed, path.parent, meta["settings"])

    @classmethod
    def of_start(cls, config: TrainConfig) -> History:
        """Read the history of the weights in ``load_from`` or ``load_transformer_from``."""
        if config.load_from is None or isinstance(config.dataset, DigitsSettings):
            return cls()
        start = find_starting_point(config.load_from, config.variant, config.load_transformer_from)
        weights = start.lora or Path(start.transformer or Path(start.pipeline, "transformer"))
        folder = weights.parent if weights.name == "model.pth" else weights
        recorded = _read(folder / HISTORY) if (folder / HISTORY).is_file() else None
        if recorded and recorded.split:
            return recorded
        if path := _checkpoint_behind(weights):  # of a release that did not write all of that file
            found = cls.of_checkpoint(read_checkpoint(path, "load_from"), path)
            return dataclasses.replace(found, settings=(recorded or found).settings)
        if recorded or (weights.parent / RECORD).is_file():
            lost = "held-out pictures" if recorded else f"held-out pictures, or its {', '.join(_KEPT)}"
            warn(f"{weights} has no record of its {lost}, and its run's checkpoints are gone.")
        return recorded or cls()

    @property
    def data(self) -> dict[str, Any]:
        """The plain values in the ``data`` of the checkpoint's config."""
        return saved_setting(self.texts, "data") or {}

    def fill(self, config: TrainConfig) -> TrainConfig:
        """Give the keys that the config leaves unset the values that the weights were trained with."""
        known = {key: value for key, value in self.settings.items() if value is not None}
        if not (kept := {key: value for key, value in known.items() if getattr(config, key) is None}):
            return config
        logger.info("Kept from the earlier training: %s.", ", ".join(f"{k}={v}" for k, v in kept.items()))
        return dataclasses.replace(config, **kept)

    def split_of(
        self,
        pictures: Mapping[str, Marks],
        seed_of: Callable[[str], int],
        root: Path | None = None,
        marks_of: Callable[[Path], Marks] | None = None,
    ) -> Split:
        """Return the recorded split, or work out that of a release that recorded none.

        ``pictures`` are those in ``root`` now. One that may have been trained on counts as trained.
        """
        if self.split or not self.work_dir:
            return self.split or Split()
        data = {key: str(value) for key, value in self.data.items() if not is_unset(value)}
        old_root = Path(os.path.abspath(os.path.expanduser(data.get("root", ""))))
        if root and marks_of and "root" in data and old_root.is_dir() and not old_root.samefile(root):
            pictures = {p.relative_to(old_root).as_posix(): marks_of(p) for p in Files(old_root).images}
        cache = Path(data.get("cache_dir", self.work_dir / "cache")).expanduser() / "images"
        seen = {p.relative_to(old_root).as_posix() for p in encoded_files(cache) if old_root in p.parents}
        trained_count, share = int(self.texts["number of examples"]), float(data.get("validation_share", 0))
        held_out: set[str] = set()
        if "validation_root" in data:
            other = Path(data["validation_root"]).expanduser().resolve()
            held_out = {name for name in pictures if other in (old_root / name).resolve().parents}
        elif description := self.texts.get("the held-out set"):
            found = (find_held_out(names, description.strip("'"), seed_of) for names in (seen, pictures))
            held_out = set(next(filter(None, found), ()))
        elif share and (count := count_of(share, len(pictures))) == len(pictures) - trained_count:
            held_out = set(in_order(pictures)[:count])
        has_moved = bool(held_out or seen) and held_out | seen <= pictures.keys()
        if not (self.is_resumed or old_root.is_dir() or has_moved):
            warn(f"The earlier run's pictures, {old_root}, are gone, so all of these count as new.")
            return Split()
        if len(seen) < trained_count + len(held_out):  # the cache does not tell which pictures are new
            seen = set(pictures)
        trained = (marks for name, marks in pictures.items() if name in seen and name not in held_out)
        return Split().after(trained, (pictures[name] for name in held_out & pictures.keys()))


NO_HISTORY = History()


def trained_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings that the checkpoint's weights depend on."""
    return {key: saved_setting(checkpoint["meta"]["settings"], key) for key in _KEPT}


def history_record(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return what ``training.json`` holds."""
    return {**trained_settings(checkpoint), "split": checkpoint["meta"].get("split")}


def _read(path: Path) -> History:
    try:
        record = json.loads(path.read_bytes())
        split = record["split"] and Split.from_record(record["split"])
        return History({key: record[key] for key in _KEPT}, split)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"{path} is damaged. Write it again with --export.") from error


def _checkpoint_behind(weights: Path) -> Path | None:
    """Find the checkpoint that a result or an export was made from, or else its run's newest."""
    if weights.name not in ("lora", "transformer", "model.pth") or not weights.exists():
        return None
    folder = weights.resolve().parent
    is_export = folder.parent.name == "exports"
    saved = list_checkpoints(folder.parents[1] if is_export else folder)
    if not (is_export or (folder / "summary.json").is_file() or (folder / RECORD).is_file()):
        return None
    own = (path for path in saved if path.stem == folder.name.replace("step_", "iter_"))
    return next(own, saved[0] if saved else None)

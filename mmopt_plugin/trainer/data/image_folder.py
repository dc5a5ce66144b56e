"""Pairs each image in a folder with its captions, and reports the faults before training starts."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from mmopt_plugin.errors import ConfigError, listing
from mmopt_plugin.log import warn
from mmopt_plugin.trainer.data import other_layouts
from mmopt_plugin.trainer.data.caption_tables import TABLE_NAMES
from mmopt_plugin.trainer.data.captions import Captions, NoCaptionError
from mmopt_plugin.trainer.data.folder_files import Files
from mmopt_plugin.trainer.data.image_decoding import fault_of
from mmopt_plugin.trainer.data.settings import CaptionRules

_LIKE_A_TABLE = re.compile(r"(?i)^(metadata|data_info)|\.(csv|jsonl|xlsx)$")


@dataclass(frozen=True)
class CaptionedImage:
    path: Path
    captions: tuple[str, ...]

    @property
    def caption(self) -> str:
        return self.captions[0]


def scan_image_folder(
    root: str | os.PathLike[str],
    rules: CaptionRules | None = None,
    key: str = "data.root",
    is_encoded: Callable[[Path], bool] = lambda _: False,
) -> list[CaptionedImage]:
    """Return every image under ``root`` with its captions, sorted by path.

    One ``ConfigError``, about the config's ``key``, tells of all unreadable images and missing captions.
    A picture that ``is_encoded`` was readable then, and is not opened.
    """
    root, rules = Path(root).expanduser(), rules or CaptionRules()
    if not root.is_dir():
        raise ConfigError(f"{key}: {root} {'is not a folder' if root.exists() else 'does not exist'}.")
    files = Files(root)
    faults: list[str] = []
    images = _pictures_to_learn(files, rules, faults)
    if not images and not faults:
        hint = " Unpack its .tar files." if any(path.suffix == ".tar" for path in files.paths) else ""
        if (root.absolute().parent / "InternImgs").is_dir() and root.name.startswith("InternData"):
            hint = " Name the folder above it, which holds InternImgs too."
        raise ConfigError(f"{key}: there are no images in {root} or its subfolders.{hint}")
    for suffix in rules.caption_suffixes if key == "data.root" else ():
        if not any(path.name.lower().endswith(f"{suffix.lower()}.json") for path in files.paths):
            raise ConfigError(f"data.caption_suffixes: no file in {root} ends in {suffix}.json.")

    captions, found, lacks_captions = Captions(files, rules, faults), [], False
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        picture_faults = pool.map(lambda path: None if is_encoded(path) else fault_of(path), images)
        for path, fault in zip(images, picture_faults, strict=True):
            if fault:
                faults.append(f"{files.name_of(path)}: {fault}")
            try:
                found.append(CaptionedImage(path, captions.of(path)))
            except ConfigError as error:
                faults.append(f"{files.name_of(path)}: {error}")
                lacks_captions |= isinstance(error, NoCaptionError)
    if faults:
        hints = _why_no_captions(files) if lacks_captions and not found else []
        raise ConfigError(f"{key}: fix these in {root}:{listing(faults)}{listing(hints)}")
    if captions.named_by_folder:
        warn(f"{_some(captions.named_by_folder)} has no caption, and gets its folder's name, as in kohya.")
    return found


def _pictures_to_learn(files: Files, rules: CaptionRules, faults: list[str]) -> list[Path]:
    images = [path for path in files.images if not other_layouts.is_onetrainer_label(path)]
    if not rules.ignore_masks and (labels := list(filter(other_layouts.is_onetrainer_label, files.images))):
        raise ConfigError(
            f"{_some(labels)} is a OneTrainer label, but there is no masked loss here, so the model would "
            "learn what a mask hides. To train on the whole pictures, set data.ignore_masks=True."
        )
    unlisted: dict[Path, Path] = {}  # with the index that should list each
    for index in (path for path in files.paths if path.name == other_layouts.SANA_INDEX):
        if (names := other_layouts.sana_names(index, rules.caption_encoding)) is None:
            continue
        listed: set[Path] = set()
        for name in dict.fromkeys(names):
            # Sana's own example lists a suffix that its picture does not have.
            found = (files.images_called(form) for form in (name, os.path.splitext(name)[0]))
            if not (matches := next(filter(None, (files.under(index.parent, f) for f in found)), None)):
                faults.append(f"{files.name_of(index)}: there is no image {name[:200]!r}")
            listed.update(matches or ())
        unlisted |= {path: index for path in files.under(index.parent, images) if path not in listed}
    if left_out := sorted(unlisted):
        warn(f"{_some(left_out)} is left out, since {files.name_of(unlisted[left_out[0]])} does not list it.")
    return [path for path in images if path not in unlisted]


def _some(paths: Sequence[Path]) -> str:
    return f"{paths[0]} (like {len(paths) - 1:,} more)" if len(paths) > 1 else str(paths[0])


def _why_no_captions(files: Files) -> list[str]:
    """Name the files that may have been meant as tables, and the keys that do without captions."""
    unread = [
        f"{files.name_of(path)} is not read; save it as metadata.csv or metadata.jsonl"
        for path in files.paths
        if _LIKE_A_TABLE.search(path.name)
        and path.name.lower() not in TABLE_NAMES
        and "InternData" not in path.parts
    ]
    return [*unread[:3], "Without caption files, set data.default_caption or data.captions_from_names=True."]

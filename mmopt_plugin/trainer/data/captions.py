"""Finds a picture's captions, wherever the tool that made the folder has put them."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.config import limits
from mmopt_plugin.trainer.config.text_encoding import read_text
from mmopt_plugin.trainer.data import other_layouts
from mmopt_plugin.trainer.data.caption_tables import TABLE_NAMES, Row, read_table
from mmopt_plugin.trainer.data.folder_files import Files
from mmopt_plugin.trainer.data.image_decoding import IMAGE_SUFFIXES
from mmopt_plugin.trainer.data.settings import ENCODING_KEY, CaptionRules

# Terminal colour codes and padding, which a captioning script's output may hold. JSON can spell half a
# character, which no tokenizer takes.
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\ufeff\ud800-\udfff]")
_FAULTS_KEPT = 1000  # the others are only counted, since each of a million rows may have one


class NoCaptionError(ConfigError):
    """A picture's caption is missing or empty."""


class Captions:
    """The captions of one folder. Faults in its tables are added to ``faults``."""

    def __init__(self, files: Files, rules: CaptionRules, faults: list[str]) -> None:
        self._files = files
        self._rules = rules
        self._encoding = rules.caption_encoding
        self._listed = _listed_captions(files, self._encoding, faults)
        self.named_by_folder: list[Path] = []

    def of(self, image: Path) -> tuple[str, ...]:
        """Return the picture's caption, or several to draw from."""
        text, rule = self._text_of(image), self._rules.caption_lines
        lines = [line for line in map(_tidy, text.split("\n")) if line]
        captions = {"join": [" ".join(lines)], "first": lines[:1], "random": lines}[rule]
        for suffix in self._rules.caption_suffixes:
            if path := self._files.find(image.parent, f"{image.stem}{suffix}.json"):
                captions += map(_tidy, other_layouts.sana_alternatives(path, image.stem, self._encoding))
        if not (captions := [caption for caption in captions if caption]):
            raise NoCaptionError("its caption is empty")
        limits.CELL_LENGTH.check(max(map(len, captions)), "its caption")
        return tuple(captions)

    def _text_of(self, image: Path) -> str:
        rules = self._rules
        if _tidy(self._listed.get(image, "")):
            return self._listed[image]
        extensions = [rules.caption_extension] if rules.caption_extension else [".txt", ".caption"]
        for name in (start + extension for extension in extensions for start in (image.name, image.stem)):
            if path := self._files.find(image.parent, name):
                text = read_text(path, limits.CAPTION_FILE_SIZE, self._encoding, ENCODING_KEY)
                if text := text if _tidy(text) else rules.default_caption or "":
                    return text
                raise NoCaptionError(f"its caption, {path.name}, is empty")
        if text := self._json_caption(image):
            return text
        if fallback := image.stem if rules.captions_from_names else rules.default_caption:
            return fallback
        if image in self._listed:
            raise NoCaptionError("its caption in the metadata is empty")
        if text := other_layouts.kohya_folder(image)[1]:
            self.named_by_folder.append(image)
            return text
        raise NoCaptionError(
            f"no caption: neither {image.stem}{extensions[0]} nor a row in metadata.csv or another list"
        )

    def _json_caption(self, image: Path) -> str:
        path = self._files.find(image.parent, f"{image.stem}.json")
        if path and (text := other_layouts.sana_prompt(path, self._encoding)):
            return text
        captions, fault = self._in_other_lists
        if fault:
            raise ConfigError(fault)
        if len(sources := captions.get(image, {})) > 1:
            raise ConfigError(f"it has different captions in {' and '.join(sources.values())}; keep one")
        return next(iter(sources), "")

    @functools.cached_property
    def _in_other_lists(self) -> tuple[dict[Path, dict[str, str]], str]:
        """Each picture's captions with their files, or a fault. Read only if a picture has no other."""
        found: dict[Path, dict[str, str]] = defaultdict(dict)
        try:
            for image, text, source in _entries_of_other_tools(self._files, self._encoding):
                found[image][text] = source
        except ConfigError as error:
            return {}, str(error)
        return found, ""


def _entries_of_other_tools(files: Files, encoding: str | None) -> Iterator[tuple[Path, str, str]]:
    """Yield each picture in kohya's and PixArt's lists, with its caption and the list's name."""
    for path in filter(other_layouts.is_kohya_metadata, files.paths):
        for name, text in other_layouts.kohya_captions(path, encoding).items():
            images = files.images_called(name)
            images = files.under(path.parent, images) or images
            if len({image.parent for image in images}) > 1:
                raise ConfigError(f"{name!r} in {path.name} could be a picture in several folders")
            yield from ((image, text, files.name_of(path)) for image in images)
    for path, folder in other_layouts.pixart_lists(files.root, files.paths):
        for row in read_table(path, encoding):
            if (image := _picture_of(row, folder, files)) and (text := row.text.strip()):
                yield image, text, path.name


def _picture_of(row: Row, folder: Path, files: Files) -> Path | None:
    path = files.find(folder, row.file_name.strip().replace("\\", "/"))
    return path if path and path.suffix.lower() in IMAGE_SUFFIXES else None


def _listed_captions(files: Files, encoding: str | None, faults: list[str]) -> dict[Path, str]:
    captions: dict[Path, str] = {}
    sources: dict[Path, str] = {}
    for table in (path for path in files.paths if path.name.lower() in TABLE_NAMES):
        for row in read_table(table, encoding):
            source = f"{files.name_of(table)}, line {row.line}"
            try:
                if not (path := _picture_of(row, table.parent, files)):
                    raise ConfigError(f"there is no image {row.file_name[:200]!r}")
                if _tidy(captions.setdefault(path, row.text)) != _tidy(row.text):
                    raise ConfigError(f"{files.name_of(path)} has another caption in {sources[path]}")
                sources.setdefault(path, source)
            except ConfigError as error:
                faults.append(f"{source}: {error}" if len(faults) < _FAULTS_KEPT else "")
    return captions


def _tidy(caption: str) -> str:
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", caption)).split())

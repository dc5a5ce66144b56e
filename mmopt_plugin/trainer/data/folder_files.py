"""Lists the files of a data folder, and finds them by the names that people give them."""

from __future__ import annotations

import functools
import os
import posixpath
import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.data.image_decoding import IMAGE_SUFFIXES

# Besides hidden ones: folders of thumbnails and resource forks that archivers and file servers add.
_IGNORED_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_TRAINERS_PICTURES = ("loss.png", "samples.png")
_TRAINERS_SAMPLE = re.compile(r"samples/step_\d{6,}(_\d+)?\.png")


class Files:
    """The files under a root, found by name as macOS and Windows would: accents and case may differ."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names: dict[Path, str] = {}
        self.paths = sorted(_walk(root, ()), key=lambda path: (self.name_of(path), path))
        self.images = [path for path in self.paths if path.suffix.lower() in IMAGE_SUFFIXES]
        self._by_folded_name: dict[str, list[Path]] = defaultdict(list)
        for path in self.paths:
            self._by_folded_name[self.name_of(path).casefold()].append(path)
        self._images_by_ending = functools.cache(self._index_images)

    def name_of(self, path: Path) -> str:
        if path not in self._names:
            self._names[path] = unicodedata.normalize("NFC", path.relative_to(self.root).as_posix())
        return self._names[path]

    def under(self, folder: Path, paths: list[Path]) -> list[Path]:
        """Return those of ``paths`` that lie in the folder. They are sorted, and so are neighbours."""
        if folder == self.root:
            return paths
        name = self.name_of(folder)
        start, end = (bisect_left(paths, name + mark, key=self.name_of) for mark in "/0")  # "0" follows "/"
        return paths[start:end]

    def find(self, folder: Path, name: str) -> Path | None:
        """Find the file with this name, which may be a path from the folder."""
        name = unicodedata.normalize("NFC", name)
        if os.path.isabs(name):
            folder, name = self.root, os.path.relpath(name, self.root)
        name = posixpath.normpath(posixpath.join(self.name_of(folder), name.replace(os.sep, "/")))
        matches = self._by_folded_name.get(name.casefold(), [])
        matches = [path for path in matches if self.name_of(path) == name] or matches
        if len(matches) > 1:
            raise ConfigError(f"{name!r} could be any of {[self.name_of(path) for path in matches]}")
        return matches[0] if matches else None

    def images_called(self, name: str) -> list[Path]:
        """Find the images whose paths end most like the name. It may lack a suffix, or start elsewhere."""
        parts, matches = tuple(_folded(name).replace("\\", "/").split("/")), []
        for length in range(1, len(parts) + 1):
            if not (closer := self._images_by_ending(length).get(parts[-length:])):
                break
            matches = closer
        return matches

    def _index_images(self, length: int) -> dict[tuple[str, ...], list[Path]]:
        """Group the images by the last parts of their paths: a thousand folders may each hold a ``0.png``."""
        index = defaultdict(list)
        for path in self.images:
            for name in (path.name, path.stem):
                index[tuple(map(_folded, (*path.parts[:-1], name)[-length:]))].append(path)
        return index


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in ancestors:  # a link back up the tree
        return
    try:
        entries = list(folder.iterdir())
    except OSError as error:
        raise ConfigError(f"data: cannot list {folder}: {error.strerror}.") from error
    is_work_dir = any(path.match("iter_*.pth") for path in entries)
    for path in entries:
        if path.name.startswith(".") or path.name in _IGNORED_FOLDERS + is_work_dir * _TRAINERS_PICTURES:
            continue
        if path.is_dir():
            yield from _walk(path, (*ancestors, folder.resolve()))
        elif not _TRAINERS_SAMPLE.fullmatch(f"{folder.name}/{path.name}"):
            yield path

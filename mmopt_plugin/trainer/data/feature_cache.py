"""Encoder outputs on disk, one file each, named by a hash of everything that they depend on."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from mmengine.dist import all_gather_object, get_dist_info
from torch import Tensor
from tqdm import tqdm

from mmopt_plugin.errors import ConfigError, listing
from mmopt_plugin.log import warn
from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write, remove_leftovers

Source = TypeVar("Source")


class FeatureCache:
    """A folder of encoded pictures or captions.

    ``settings`` is whatever the features depend on besides their source; its ``repr`` is hashed.
    """

    def __init__(self, folder: Path, settings: object) -> None:
        self.folder = folder
        self._salt = hashlib.sha256(repr(settings).encode()).digest()
        self._whole: set[str] = set()
        self._index = folder / f"{self._salt.hex()[:32]}.json"
        self._known_files = _read_index(self._index)  # by path: the file's stamp and its key
        self._index_is_stale = False

    def key(self, content: bytes) -> str:
        return hashlib.sha256(self._salt + content).hexdigest()[:32]

    def has_file(self, path: Path) -> bool:
        """Tell whether the file is encoded, and untouched since. It is not opened."""
        key = self._recall(path)
        return key is not None and key in self

    def key_of_file(self, path: Path) -> str:
        """Return the key of the file's content, so that a file keeps its entry when it is moved."""
        return self._recall(path) or self._remember(path, self.key)

    def marks_of_file(self, path: Path) -> tuple[str, str]:
        """Return hashes of the file's content and path. Unlike its key, they depend on no setting."""
        content = self._recall(path, "content of ") or self._remember(path, _short_hash, "content of ")
        return content, _short_hash(os.fsencode(os.path.abspath(path)))

    def _recall(self, path: Path, prefix: str = "") -> str | None:
        """Return the hash that the index has for the file, unless the file has changed since."""
        stamp, _, digest = self._known_files.get(prefix + os.path.abspath(path), "").rpartition(" ")
        return digest if stamp and stamp == _stamp(path) else None

    def _remember(self, path: Path, hash_of: Callable[[bytes], str], prefix: str = "") -> str:
        stamp, digest = _stamp(path), hash_of(path.read_bytes())
        self._known_files[prefix + os.path.abspath(path)] = f"{stamp} {digest}"
        self._index_is_stale = True
        return digest

    def fill(
        self, sources: Mapping[str, Source], load_encoder: Callable[[], Callable[[Source], Tensor]]
    ) -> None:
        """Encode what is missing or damaged, shared among the processes. The encoder lives only here."""
        rank, world_size = get_dist_info()
        missing = [key for key in list(sources)[rank::world_size] if key not in self]
        if damaged := [self._path(key) for key in missing if self._path(key).exists()]:
            warn(f"{damaged[0]} is damaged, and is encoded again ({len(damaged):,} lack the right checksum).")
        problems = []
        if missing:
            encode = load_encoder()
            for key in tqdm(missing, desc=f"Encoding {self.folder.name}", disable=rank != 0):
                try:
                    self._write(key, encode(sources[key]))
                except ConfigError as error:
                    problems.append(str(error))
            del encode
            gc.collect()
            torch.cuda.empty_cache()
        problems = [problem for share in all_gather_object(problems) for problem in share]
        if rank == 0:
            self._tidy()
        if problems:
            raise ConfigError(
                f"data: {len(problems):,} of the {self.folder.name} cannot be encoded:{listing(problems)}"
            )

    def __contains__(self, key: str) -> bool:
        """Tell whether the entry is there and whole. Each is read for that once."""
        if key not in self._whole:
            with contextlib.suppress(ConfigError, OSError), self._open(key) as file:
                if (file.metadata() or {}).get("checksum") == _checksum(file.get_tensor("features")):
                    self._whole.add(key)
        return key in self._whole

    def __getitem__(self, key: str) -> Tensor:
        with self._open(key) as file:
            return file.get_tensor("features")

    def shape(self, key: str) -> torch.Size:
        with self._open(key) as file:
            return torch.Size(file.get_slice("features").get_shape())

    def _tidy(self) -> None:
        """Remove leftovers and save the index, if we may: a warm cache can be another user's."""
        with contextlib.suppress(OSError):
            for folder in (self.folder, *self.folder.glob("??")):
                remove_leftovers(folder)
            if self._index_is_stale:
                _write_whole(self._index, json.dumps(self._known_files).encode())

    @contextlib.contextmanager
    def _open(self, key: str) -> Iterator[Any]:
        try:
            with safetensors.safe_open(self._path(key), framework="pt") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise ConfigError(f"{self._path(key)} is damaged. --resume encodes it again.") from error

    def _write(self, key: str, features: Tensor) -> None:
        features = features.cpu().contiguous()
        content = safetensors.torch.save({"features": features}, {"checksum": _checksum(features)})
        self._path(key).parent.mkdir(parents=True, exist_ok=True)
        try:
            _write_whole(self._path(key), content)
        except FileNotFoundError:  # a run that shares the cache took the unfinished file for a leftover
            _write_whole(self._path(key), content)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"


def encoded_files(folder: Path) -> set[Path]:
    """Return the files that any run has encoded into this folder."""
    names = (name for index in folder.glob("*.json") for name in _read_index(index))
    return {Path(name) for name in names if os.path.isabs(name)}


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _write_whole(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def _stamp(path: Path) -> str:
    """Return a file's size and times. ``ctime`` changes even when a copy keeps the old ``mtime``."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read_index(path: Path) -> dict[str, str]:
    try:
        return {name: str(entry) for name, entry in json.loads(path.read_bytes()).items()}
    except (AttributeError, OSError, ValueError):
        return {}


def _checksum(features: Tensor) -> str:
    """Sum up a tensor's type, shape and content, since safetensors checks only its header."""
    content = features.flatten().view(torch.uint8).numpy().data
    return f"{features.dtype} {list(features.shape)} {zlib.crc32(content):08x}"

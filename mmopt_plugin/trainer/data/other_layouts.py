"""What kohya's sd-scripts, OneTrainer, PixArt and Sana leave in a folder besides pictures and text files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.config import limits
from mmopt_plugin.trainer.config.text_encoding import read_text
from mmopt_plugin.trainer.data.settings import ENCODING_KEY

SANA_INDEX = "meta_data.json"
_PIXART_LISTS = ("InternData*/data_info*.json", "InternData*/partition/data_info*.json")  # Σ's and α's
# Neither a year (2024_trip) nor a number to sort by (01_cats).
_KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_(.+)")


def is_onetrainer_label(path: Path) -> bool:
    """Tell whether the picture is a mask, or a conditioning picture for inpainting."""
    return path.stem.lower().endswith(("-masklabel", "-condlabel"))


def kohya_folder(image: Path) -> tuple[int, str]:
    """Read the repeats and the caption in a folder's name, such as ``10_sks dog``. Others give 1 and ""."""
    match = _KOHYA_FOLDER.fullmatch(image.absolute().parent.name)
    return (int(match[1]), match[2]) if match else (1, "")


def is_kohya_metadata(path: Path) -> bool:
    return path.name != SANA_INDEX and re.fullmatch(r"meta(_.+|data)\.json", path.name.lower()) is not None


def kohya_captions(path: Path, encoding: str | None) -> dict[str, str]:
    """Read each picture's path or stem, with its caption. The tags follow each of the caption's lines."""
    captions = {}
    for name, entry in _read_object(path, encoding).items():
        if isinstance(entry, dict):
            lines, tags = _texts([entry.get("caption")]), _texts([entry.get("tags")])
            lines = [line for text in lines for line in text.splitlines() if line.strip()]
            if text := "\n".join([", ".join([line, *tags]) for line in lines] or tags):
                captions[name] = text
    return captions


def pixart_lists(root: Path, paths: Iterable[Path]) -> Iterator[tuple[Path, Path]]:
    """Find each ``InternData/data_info.json``, with the ``InternImgs`` that its names are relative to."""
    if (named := Path(os.path.abspath(root))).name == "InternImgs":
        for pattern in _PIXART_LISTS:
            yield from ((path, root) for path in sorted(named.parent.glob(pattern)))
    for path in (path for path in paths if path.name.startswith("data_info")):
        for pattern in filter(path.relative_to(root).match, _PIXART_LISTS):
            yield path, path.parents[pattern.count("/")] / "InternImgs"


def sana_names(index: Path, encoding: str | None) -> list[str] | None:
    """Read the names that the index lists, with or without a suffix. None if it is another tool's file."""
    try:
        names = _read_object(index, encoding).get("img_names")
    except ConfigError:
        if b"img_names" in index.read_bytes().replace(b"\0", b""):
            raise
        return None
    return _texts(names) if isinstance(names, list) else None


def sana_prompt(path: Path, encoding: str | None) -> str:
    """Read the caption in ``cat.json``, as an unpacked WebDataset shard has it."""
    record = _read_object(path, encoding)
    return next(iter(_texts(record.get(key) for key in ("prompt", "caption", "text"))), "")


def sana_alternatives(path: Path, stem: str, encoding: str | None) -> list[str]:
    """Read the captions in a file such as ``cat_VILA1-5-13B.json``."""
    entry = _read_object(path, encoding).get(stem)
    if not (captions := _texts(entry.values()) if isinstance(entry, dict) else []):
        raise ConfigError(f'{path.name} has no caption of the form {{"{stem}": {{"a name": "a caption"}}}}')
    return captions


def _texts(values: Iterable[Any]) -> list[str]:
    return [value.strip() for value in values if isinstance(value, str) and value.strip()]


def _read_object(path: Path, encoding: str | None) -> dict[str, Any]:
    try:
        text = read_text(path, limits.TABLE_SIZE, encoding, ENCODING_KEY)
        content = json.loads(text, strict=False, parse_int=str)
    except RecursionError as error:
        raise limits.NESTING.error(str(path)) from error
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}: line {error.lineno} is not valid JSON: {error.msg}.") from error
    return content if isinstance(content, dict) else {}

"""The keys of a config's ``data``, for each type."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.values.readers import as_bool, as_choice, as_float, as_path, as_text, as_texts

ENCODING_KEY = "data.caption_encoding"
# None holds out only what an earlier run did.
_Share = Annotated[float | None, partial(as_float, minimum=0, below=1)]


def _path(key: str, value: Any) -> Path:
    return Path(as_path(key, value))


def _extension(key: str, value: Any) -> str:
    return f".{as_text(key, value).strip().lstrip('.')}"


def _encoding(key: str, value: Any) -> str:
    try:
        "".encode(name := as_text(key, value).strip())
    except (LookupError, UnicodeError) as error:
        raise ConfigError(
            f"{key}: unknown encoding {value!r}. Examples are gbk, cp932 and cp1252."
        ) from error
    return name


def _lines(key: str, value: Any) -> str:
    return "\n".join(as_texts(key, value))


@dataclasses.dataclass(frozen=True)
class DigitsSettings:
    validation_share: _Share = None

    @property
    def holds_out(self) -> bool:
        return bool(self.validation_share)


@dataclasses.dataclass(frozen=True)
class CaptionRules:
    """The keys of an ``ImageFolder`` that say how to read the files beside the pictures."""

    caption_lines: Annotated[str, partial(as_choice, valid=("join", "first", "random"))] = "join"
    caption_encoding: Annotated[str | None, _encoding] = None
    caption_extension: Annotated[str | None, _extension] = None
    caption_suffixes: Annotated[Sequence[str], as_texts] = ()
    captions_from_names: Annotated[bool, as_bool] = False
    default_caption: Annotated[str | None, _lines] = None
    ignore_masks: Annotated[bool, as_bool] = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class FolderSettings(CaptionRules):
    root: Annotated[Path, _path]
    cache_dir: Annotated[Path, _path]
    pipeline: Annotated[Any, lambda _, steps: steps] = None  # mmcv's transforms, which check themselves
    aspect_buckets: Annotated[bool, as_bool] = False
    random_flip: Annotated[bool, as_bool] = False
    # None is refused where it matters, since 2_dogs may be a count or only the second folder.
    folder_repeats: Annotated[bool | None, as_bool] = None
    validation_share: _Share = None
    validation_root: Annotated[Path | None, _path] = None

    def __post_init__(self) -> None:
        if self.validation_share and self.validation_root:
            raise ConfigError("Set data.validation_share or data.validation_root, and the other to None.")
        if self.captions_from_names and self.default_caption:
            raise ConfigError("Set data.captions_from_names or data.default_caption, not both.")

    @property
    def holds_out(self) -> bool:
        return bool(self.validation_share or self.validation_root)

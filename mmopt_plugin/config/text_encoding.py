"""Reads text files in the encodings that editors and spreadsheets save."""

from __future__ import annotations

import functools
import io
import json
import tokenize
from pathlib import Path

from mmopt_plugin.config.errors import ConfigError
from mmopt_plugin.config.limits import Limit
from mmopt_plugin.log import warn

# The encodings that nothing in a file confirms.
_GUESSED = {"cp1252": "Windows-1252", "utf-16-le": "UTF-16", "utf-16-be": "UTF-16"}
_warn_once = functools.cache(warn)  # mmengine opens each config several times


def read_text(path: Path, size: Limit, guesses: dict[Path, str] | None = None) -> str:
    """The file's text, without a byte-order mark and with ``\\n`` ending each line.

    A guessed encoding gets a warning, or goes into ``guesses`` for a caller that warns about many at once.
    """
    try:
        size.check(path.stat().st_size, str(path))
        text, encoding = _decode(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except (UnicodeError, SyntaxError, LookupError) as error:
        raise ConfigError(f"Cannot decode {path}: {error}. Save it as UTF-8.") from error
    if "\0" in text:
        raise ConfigError(f"{path} is not text in an encoding that we read. Save it as UTF-8.")
    if (name := _GUESSED.get(encoding)) and guesses is not None:
        guesses[path] = name
    elif name:
        _warn_once(
            f"{path.absolute()} is not UTF-8; reading it as {name}. If that is wrong, save it as UTF-8."
        )
    # 0x1a is the end-of-file mark that some old Windows tools still append.
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> tuple[str, str]:
    """Not by a statistical detector, which takes short UTF-8 such as "½ cup" for Windows-1252."""
    encoding: str = json.detect_encoding(data)  # tells UTF-8, UTF-16 and UTF-32 apart in any text
    try:
        return data.decode(encoding), encoding
    except UnicodeDecodeError:
        if encoding != "utf-8":
            raise
    # tokenize refuses a comment that is not UTF-8, even beside the "# coding:" line that explains it.
    start = io.BytesIO(data[:1000].decode("ascii", "ignore").encode())
    declared, _ = tokenize.detect_encoding(start.readline)
    encoding = "cp1252" if declared == "utf-8" else declared
    return data.decode(encoding), encoding

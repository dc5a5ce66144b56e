"""Reads text files as Unicode, or in the encoding that the user names. No encoding is guessed."""

from __future__ import annotations

import json
from pathlib import Path

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.config.limits import Limit

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # what json.detect_encoding calls a file with a byte-order mark


def read_text(path: Path, size: Limit, encoding: str | None, named_in: str) -> str:
    """Return the file's text, without a byte-order mark and with ``\\n`` ending each line.

    A byte-order mark decides the encoding, then ``encoding``, and the default is UTF-8. ``named_in`` tells
    the user where to name another.
    """
    try:
        size.check(path.stat().st_size, str(path))
        data = path.read_bytes()
        encoding = marked if (marked := json.detect_encoding(data)) in _MARKED else encoding or "utf-8"
        text = data.decode(encoding)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except LookupError as error:
        raise ConfigError(f"{path}: {named_in} names an unknown encoding: {encoding}.") from error
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise ConfigError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding in {named_in}."
        )
    # A code page reads UTF-8 without an error, but breaks its characters into several.
    if "\ufffd" not in (as_utf8 := data.decode(errors="replace")) and len(as_utf8) < len(text):
        raise ConfigError(f"{path} reads as UTF-8 too, but {named_in} says {encoding}. Use one encoding.")
    # 0x1a is the end-of-file mark that some old Windows tools still append.
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")

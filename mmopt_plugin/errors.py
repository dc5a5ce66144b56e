"""The error for a user's mistake, and the hints in it."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any

LIST_BREAK = "\n  "  # the only line break in our errors and warnings
_FAULTS_SHOWN = 20
_NAMES_SHOWN = 5
# Control characters, line separators, overrides of the writing direction, and bytes that are no text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class ConfigError(ValueError):
    """A mistake in the user's settings or files. The message names the key and stands without a traceback."""


def did_you_mean(word: object, valid: Iterable[str]) -> str:
    """Return a sentence that offers the nearest valid spelling, or all of them if none is near."""
    by_lowercase = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(str(word).lower(), by_lowercase, n=1)
    if nearest:
        return f"Did you mean {by_lowercase[nearest[0]]!r}?"
    return f"Valid: {', '.join(sorted(by_lowercase.values()))}."


def reject_unknown(where: str, given: Iterable[Any], valid: Iterable[str]) -> None:
    valid = list(valid)
    for key in given:
        if key not in valid:
            raise ConfigError(f"{where}: unknown key {key!r}. {did_you_mean(key, valid)}")


def reject_near_misses(where: str, given: Iterable[Any], valid: Iterable[str]) -> None:
    """Refuse only the keys that look like misspellings, where the user may have keys of their own."""
    valid = list(valid)
    for key in given:
        if key not in valid and difflib.get_close_matches(str(key).lower(), valid, n=1, cutoff=0.85):
            raise ConfigError(f"{where}: unknown key {key!r}. {did_you_mean(key, valid)}")


def listing(faults: Sequence[str]) -> str:
    """Format the first faults on a line each, and say how many follow."""
    hidden = len(faults) - _FAULTS_SHOWN
    lines = [*faults[:_FAULTS_SHOWN], *([f"and {hidden:,} more"] if hidden > 0 else [])]
    return "".join(LIST_BREAK + printable(line) for line in lines)


def first_few(names: Sequence[str]) -> str:
    """Join the first few names for use within a sentence, and count the rest."""
    hidden = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {hidden:,} more" * (hidden > 0)


def printable(text: object, line_break: str | None = None) -> str:
    """Escape the characters that a terminal would obey, since a file's name may hold anything.

    ``line_break`` is how the message itself starts a new line, which stays.
    """
    if line_break:
        return line_break.join(map(printable, str(text).split(line_break)))
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], str(text))


def opencv_cure(error: ImportError) -> str:
    """Return the cure, if this is how OpenCV's default build fails on a server without a desktop."""
    if not re.match(r"lib(GL|glib|gthread|xcb|X11|Xext|SM|ICE)\b.*cannot open shared object", str(error)):
        return ""
    return (
        " OpenCV, which mmengine and mmcv import, needs a desktop's libraries. For the build that does not, "
        "run: pip uninstall -y opencv-python opencv-python-headless && pip install opencv-python-headless"
    )

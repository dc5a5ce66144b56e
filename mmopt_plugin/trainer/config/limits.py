"""The largest inputs that we read. docs/training.md lists them, and a test keeps the two the same."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from mmopt_plugin.errors import ConfigError


class Limit(NamedTuple):
    most: int
    unit: str

    def error(self, subject: str = "it", hint: str = "") -> ConfigError:
        return ConfigError(f"{subject} is past the limit of {self.most:,} {self.unit}. {hint}".rstrip())

    def check(self, amount: int, subject: str = "it") -> None:
        if amount > self.most:
            raise self.error(subject)


CONFIG_SIZE = Limit(2_000_000, "bytes in a config file")
CONFIG_FILES = Limit(100, "files in a config and its bases")
VALUES = Limit(200_000, "values in a config or a record")
NESTING = Limit(32, "levels of nesting")
TABLE_SIZE = Limit(1_000_000_000, "bytes in a caption table")
TABLE_LINE = Limit(1_000_000, "characters in a line of a table")
CELL_LENGTH = Limit(100_000, "characters in a cell")
CAPTION_FILE_SIZE = Limit(100_000, "bytes in a caption file")
PICTURE_SIZE = Limit(300_000_000, "pixels in a picture")
PICTURE_SIDE = Limit(100_000, "pixels along a side")


def items_of(node: Any) -> Iterable[tuple[Any, Any]]:
    """Return the keys and values of a dict, the indices and items of a list, or nothing."""
    if isinstance(node, dict):
        return dict.items(node)  # a pure-Python config's own method would import what its values name
    return enumerate(node) if isinstance(node, list | tuple) else ()


def _values(node: Any) -> Iterable[Any]:
    return (value for _, value in items_of(node))


def walk(root: Any, children: Callable[[Any], Iterable[Any]] = _values) -> Iterator[Any]:
    """Yield ``root`` and all in it, within the limits. A shared part counts each time it appears."""
    level, count = [root], 0
    for _ in range(NESTING.most + 1):
        yield from level
        level = list(islice(chain.from_iterable(map(children, level)), VALUES.most + 1))
        if not level:
            return
        VALUES.check(count := count + len(level))
    raise NESTING.error()


def check_contents(root: Any) -> None:
    for _ in walk(root):
        pass

"""Reads the values of ``--cfg-options``. Unlike mmengine's ``DictAction``, it keeps text as it was typed."""

from __future__ import annotations

import ast
import dataclasses
import re
from typing import Any

from mmopt_plugin.building.values import DATE_LIKE

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NO_LITERAL = object()
# Single quotes count only around a whole item, so an apostrophe is none.
_QUOTED_OR_MARK = re.compile(
    r"""(?:^|(?<=[,\[(]))\s*'(?:\\.|[^'\\])*'(?=\s*(?:[],)]|$))|(?<!\w)"(?:\\.|[^"\\])*"|[][(){},]""",
    re.DOTALL,
)


@dataclasses.dataclass(frozen=True)
class Unread:
    """A value as it was typed. Its key decides what it means."""

    text: str

    def read(self, wanted: type | None, old: Any = None) -> Any:
        """``wanted`` is ``str`` for a key that takes text, and ``list`` for one that takes several texts.

        Without it, the key's ``old`` value tells whether what looks like a number is one.
        """
        text = self.text.strip()
        if wanted is None:
            value = _by_its_looks(text)
            if _is_word(old) and type(value) in (int, float, complex):
                return text
            has_words = isinstance(old, (list, tuple)) and old and all(map(_is_word, old))
            return self.read(list) if has_words and isinstance(value, list) else value
        value = _WORDS.get(text.lower(), _literal(text))
        is_texts = isinstance(value, (list, tuple, set)) and all(isinstance(item, str) for item in value)
        if value is None or isinstance(value, (str, dict)) or is_texts:
            return value
        if wanted is list and (items := _items(text)) is not None:
            return [held if isinstance(held := _literal(item), (str, dict)) else item for item in items]
        return text


def _is_word(value: Any) -> bool:
    """Text other than a number in quotes."""
    return isinstance(value, str) and isinstance(_by_its_looks(value), str)


def _by_its_looks(text: str) -> Any:
    # "1,5" is more likely a decimal comma than a pair, and the key's own check will say so.
    if re.fullmatch(r"\d+,\d+([eE][-+]?\d+)?", text) or DATE_LIKE.fullmatch(text):
        return text
    if (value := _literal(text)) is not _NO_LITERAL:
        return value
    if (items := _items(text)) is not None:
        return list(map(_by_its_looks, items))
    return _WORDS.get(text.lower(), text)


def _literal(text: str) -> Any:
    try:
        value = ast.literal_eval(node := ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
        return _NO_LITERAL
    # Python would take the end of `"Love" #1 poster` for a comment.
    is_cut = isinstance(value, str) and ast.get_source_segment(text.strip(), node) != text.strip()
    return _NO_LITERAL if is_cut else value


def _items(text: str) -> list[str] | None:
    """Those of a list in square brackets. A comma within quotes or brackets belongs to its item."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    inner, commas, opened = text[1:-1], [], []
    for found in _QUOTED_OR_MARK.finditer(inner):
        if found[0] == ",":
            commas.append(found.start())
        elif found[0] in "([{":
            opened.append(len(commas))
        elif found[0] in ")]}" and opened:
            del commas[opened.pop() :]
        elif found[0] == "]":  # as in "[trigger] a cat [photo]"
            return None
    items = [
        inner[start + 1 : end].strip() for start, end in zip([-1, *commas], [*commas, None], strict=True)
    ]
    return items if items[-1] else items[:-1]

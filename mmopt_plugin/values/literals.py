"""Parses text that spells a value, such as ``1e-4``, ``true`` or ``[a cat, a dog]``."""

from __future__ import annotations

import ast
import re
from typing import Any

# Such as 2024_05_01. Python would read a number, but nobody groups a number's digits so.
DATE_LIKE = re.compile(r"\d+(_\d+)*?_\d\d?(_\d+)*")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
# Single quotes count only around a whole item, so an apostrophe is none.
_QUOTED_OR_MARK = re.compile(
    r"""(?:^|(?<=[,\[(]))\s*'(?:\\.|[^'\\])*'(?=\s*(?:[],)]|$))|(?<!\w)"(?:\\.|[^"\\])*"|[][(){},]""",
    re.DOTALL,
)


def parse_value(text: str) -> Any:
    """Return the value that the text spells, or else the text. A list's items need no quotes."""
    # "1,5" is more likely a decimal comma than a pair, and the key's own check will say so.
    if re.fullmatch(r"\d+,\d+([eE][-+]?\d+)?", text) or DATE_LIKE.fullmatch(text):
        return text
    if (value := parse_literal(text)) is text and (items := split_list(text)) is not None:
        return list(map(parse_value, items))
    return value


def parse_literal(text: str) -> Any:
    """Return the value of a Python literal or of a word such as ``null``, or else the text itself."""
    source = text.strip()
    try:
        value = ast.literal_eval(node := ast.parse(source, mode="eval").body)
    except (SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
        return _WORDS.get(source.lower(), text)
    # Python would take the end of `"Love" #1 poster` for a comment.
    return text if isinstance(value, str) and ast.get_source_segment(source, node) != source else value


def split_list(text: str) -> list[str] | None:
    """Split a list in square brackets, if that is the text. A comma in quotes or brackets splits nothing."""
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

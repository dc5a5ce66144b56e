"""Reads the values of ``--cfg-options``. Unlike mmengine's ``DictAction``, it keeps text as it was typed."""

from __future__ import annotations

import dataclasses
from typing import Any

from mmopt_plugin.values.readers import parse_literal, parse_value, split_list


@dataclasses.dataclass(frozen=True)
class Unread:
    """A value as it was typed. Its key decides what it means."""

    text: str

    def read(self, wanted: type | None, old: Any = None) -> Any:
        """Return the value that this text means for its key.

        ``wanted`` is ``str`` for a key that takes text, and ``list`` for one that takes several texts.
        Without it, the key's ``old`` value tells whether what looks like a number is one.
        """
        text = self.text.strip()
        if wanted is None:
            value = parse_value(text)
            if _is_word(old) and type(value) in (int, float, complex):
                return text
            has_words = isinstance(old, (list, tuple)) and old and all(map(_is_word, old))
            return self.read(list) if has_words and isinstance(value, list) else value
        value = parse_literal(text)
        is_texts = isinstance(value, (list, tuple, set)) and all(isinstance(item, str) for item in value)
        if value is None or isinstance(value, dict) or is_texts:
            return value
        if wanted is list and (items := split_list(text)) is not None:
            return [held if isinstance(held := parse_literal(item), (str, dict)) else item for item in items]
        return value if isinstance(value, str) else text


def _is_word(value: Any) -> bool:
    """Tell whether the value is text, other than a number in quotes."""
    return isinstance(value, str) and isinstance(parse_value(value), str)

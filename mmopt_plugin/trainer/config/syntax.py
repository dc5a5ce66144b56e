"""Parses JSON and YAML configs so that they mean what the same config means in Python.

Numbers keep their spelling until ``settle`` knows their keys, so that ``root: 007`` is no 7.
YAML goes through PyYAML, as in mmengine. ruamel.yaml reads ``no`` as text and ``{a:, b: 1}`` with a key "a:".
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import json5
import yaml

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.config import limits
from mmopt_plugin.values.readers import DATE_LIKE

_TAG = "tag:yaml.org,2002:"
_ESCAPE = re.compile(r'(?P<valid>(?:\\u[0-9a-fA-F]{4})+|[\u2028\u2029])|(?P<short>\\["\\/bfnrt])|\\')


class _Spelt:
    """A number with its spelling. It acts as its value, since a Python config may compute with it."""

    value: float
    text: str

    def __repr__(self) -> str:
        return repr(self.value)


class _SpeltInt(_Spelt, int):
    """A spelt integer or truth value, since bool can have no subclasses."""


class _SpeltFloat(_Spelt, float):
    pass


def spelt(value: float, text: str) -> Any:
    """Return a number or a truth value that remembers its text."""
    result = _SpeltFloat(value) if isinstance(value, float) else _SpeltInt(value)
    result.value, result.text = value, text
    return result


def settle(node: Any, takes_text: Callable[[str], object], key: str = "") -> Any:
    """Replace each ``spelt`` value by its text, if its dotted key takes text, and else by the plain value."""
    if isinstance(node, _Spelt):
        return node.text if takes_text(key) else node.value
    prefix = key and f"{key}."
    if type(node) in (list, tuple):
        return type(node)(settle(item, takes_text, f"{prefix}{index}") for index, item in enumerate(node))
    if isinstance(node, dict):
        # dict's own methods, because a pure-Python config's would import what its values name.
        items = list(dict.items(node))
        dict.clear(node)
        for name, item in items:
            name = settle(name, lambda _: key.endswith("custom_keys"))
            dict.__setitem__(node, name, settle(item, takes_text, f"{prefix}{name}"))
    return node


def parse_json(text: str) -> Any:
    """Parse JSON, with the comments and trailing commas that editors allow in settings files."""
    hooks: dict[str, Any] = dict(
        object_pairs_hook=without_duplicates,
        parse_int=lambda digits, base=10: spelt(int(digits, base), digits),
        parse_float=lambda digits: spelt(float(digits), digits),
    )
    # Programs write the large files, in plain JSON, and json5 takes ten seconds for a megabyte.
    with contextlib.suppress(json.JSONDecodeError):
        return json.loads(text.strip() or "null", **hooks)
    try:
        return json5.loads(_ESCAPE.sub(_as_json_reads_it, text), **hooks)
    except ConfigError:
        raise
    except ValueError as error:
        has_stray = any(escape[0] == "\\" for escape in _ESCAPE.finditer(text))
        hint = " Write each backslash in a path twice." if has_stray else ""
        raise ConfigError(f"it is not valid JSON ({error}).{hint}") from error


def _as_json_reads_it(escape: re.Match[str]) -> str:
    """Rewrite an escape so that JSON5 reads it as JSON does.

    JSON5 would read "C:\\data" as "C:data", and an emoji's two escapes as two broken characters.

    A stray backslash becomes a bare ``\\u``, which is an error in a string and harmless in a comment.
    """
    if escape["valid"]:
        characters = json.loads(f'"{escape[0]}"')
        return "".join(c if ord(c) > 0xFFFF else f"\\u{ord(c):04x}" for c in characters)
    return escape["short"] or "\\u "


def without_duplicates(pairs: Any) -> dict[str, Any]:
    """Make a dict of a JSON object's pairs, and refuse a key that has two values."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if (first := mapping.setdefault(key, value)) is not value and first != value:
            raise ConfigError(
                f"the key {key!r} is given twice, as {first!r:.200} and {value!r:.200}. Keep one."
            )
    return mapping


def parse_yaml(text: str) -> Any:
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = _quote_line(text, mark.line + 1) if mark else "YAML"
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "\xa0" in text:
            hint += " The file holds non-breaking spaces, which YAML does not count as spaces."
        raise ConfigError(f"{where}: {error.problem}.{hint}") from error
    if len(documents) > 1:
        raise ConfigError(f"it holds {len(documents)} YAML documents, separated by '---'. Keep one.")
    return documents[0] if documents else None


def _quote_line(text: str, number: int) -> str:
    line = "".join(text.split("\n")[number - 1 : number]).strip()
    return f"line {number} ({line[:80]!r})" if line else f"line {number}"


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does: ``1e-4`` is one, ``010`` is ten, and ``1:30`` and dates are text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:  # not a plain, unquoted value
            return tag
        if value == "None":
            return _TAG + "null"
        if DATE_LIKE.fullmatch(value):
            return _TAG + "str"
        if re.fullmatch(r"[-+]?\d+(_\d+)*", value, re.ASCII):
            return _TAG + "int"
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value, re.ASCII):
            return _TAG + "float"
        return _TAG + "str" if tag == _TAG + "timestamp" or ":" in value else tag

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if re.fullmatch(r"[-+]?[\d_]+", node.value) else self.construct_yaml_int(node)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        return spelt(value, node.value) if isinstance(value, int | float) else value

    def construct_tuple(self, node: yaml.SequenceNode) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))

    def construct_document(self, node: Any) -> Any:
        characters = 0
        for part in limits.walk(node, _children):  # before any alias is expanded
            if isinstance(part, yaml.MappingNode):
                _check_keys(part)
            elif isinstance(part, yaml.ScalarNode):
                limits.CONFIG_SIZE.check(characters := characters + len(part.value), "with its aliases, it")
        return super().construct_document(node)


_Loader.add_constructor(_TAG + "int", _Loader.construct_integer)
_Loader.add_constructor(_TAG + "python/tuple", _Loader.construct_tuple)  # as mmengine dumps a tuple


def _children(node: Any) -> Iterable[Any]:
    if isinstance(node, yaml.MappingNode):
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _check_keys(mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode) or key.tag == _TAG + "merge":
            continue
        line = key.start_mark.line + 1
        if key.value in lines:
            raise ConfigError(
                f"the key {key.value!r} is given twice, on lines {lines[key.value]} and {line}. Keep one."
            )
        if key.value[:1].isspace() and key.style is None:
            raise ConfigError(f"line {line} is indented with non-breaking spaces. Use ordinary ones.")
        lines[key.value] = line

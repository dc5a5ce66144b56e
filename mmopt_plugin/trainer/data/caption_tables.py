"""Reads ``metadata.csv``, ``metadata.tsv`` and ``metadata.jsonl`` as people and spreadsheets save them."""

from __future__ import annotations

import csv
import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.config import limits
from mmopt_plugin.trainer.config.syntax import without_duplicates
from mmopt_plugin.trainer.config.text_encoding import read_text
from mmopt_plugin.trainer.data.settings import ENCODING_KEY

TABLE_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")

# Each column's own name, then others that people give it; compared without case, spaces or "_".
_COLUMNS = {
    "file_name": ("filename", "file", "image", "imagename", "imagepath", "filepath", "path"),
    "text": ("text", "caption", "prompt"),
}
_SEPARATORS = ",;\t|"
_LINES_SEARCHED_FOR_HEADER = 50
_LINE = re.compile(r".+\n?|\n")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class Row:
    line: int
    file_name: str
    text: str


def read_table(path: Path, encoding: str | None = None) -> Iterator[Row]:
    """Yield a table's rows one at a time, since all together take many times the file's size."""
    text = read_text(path, limits.TABLE_SIZE, encoding, ENCODING_KEY)
    try:
        yield from _jsonl_rows(text) if path.suffix.lower() in (".jsonl", ".json") else _csv_rows(text)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error


def _find_column(column: str, names: Sequence[str]) -> int | None:
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    own_name, *others = _COLUMNS[column]
    found = [i for i, name in enumerate(plain) if name == own_name]
    found = found or [i for i, name in enumerate(plain) if name in others]
    if len(found) > 1:
        choices = " and ".join(repr(names[i]) for i in found)
        raise ConfigError(f"both {choices} could be the column {column!r}. Give one, only, that name.")
    return found[0] if found else None


def _find_header(lines: list[str]) -> tuple[int, str, list[str], int, int]:
    """Return the header's line, separator and cells, and the two columns.

    Titles and ``sep=;`` may precede it.
    """
    declared = lines[0][4:5].strip('"') if lines[0].lower().startswith("sep=") else ""
    for index, line in enumerate(lines):
        for separator in declared + _SEPARATORS:
            try:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            except csv.Error as error:
                raise limits.CELL_LENGTH.error(f"line {index + 1}") from error
            name_column, text_column = _find_column("file_name", cells), _find_column("text", cells)
            if name_column is not None and text_column is not None:
                return index, separator, cells, name_column, text_column
    first = next((line for line in lines if line.strip()), "")
    raise ConfigError(
        "it needs a header row with the columns file_name and text, separated by commas, semicolons, "
        f"tabs or '|'. It starts with {first[:80]!r}."
    )


def _lines_without_padding(text: str, start: int, separator: str) -> Iterator[str]:
    """Yield the lines without the spaces after quoted cells, which would pass for a quoting mistake."""
    inside, most = rf"[^{re.escape(separator)}\n]", limits.CELL_LENGTH.most
    cell = rf' *"[^"]*(?:""[^"]*){{0,{most}}}"( *)(?!{inside})'
    too_long = rf' *"[^"]*(?:""[^"]*){{{most + 1}}}(?s:.*)'  # and all after it: the reader stops there
    cells = re.compile(rf"(?<!{inside})(?:{cell}|{too_long})").finditer(text, start)
    paddings = (found.span(1) for found in cells if found[1])
    padding = next(paddings, None)
    for line in _LINE.finditer(text, start):
        pieces, position = [], line.start()
        while padding and padding[0] < line.end():
            pieces.append(text[position : padding[0]])
            position, padding = padding[1], next(paddings, None)
        yield "".join([*pieces, text[position : line.end()]])


def _csv_rows(text: str) -> Iterator[Row]:
    if too_long := re.search(rf"(?m)^.{{{limits.TABLE_LINE.most}}}.", text):
        line = 1 + text.count("\n", 0, too_long.start())
        raise limits.TABLE_LINE.error(f"line {line}")
    text = text.replace("\ufeff", "")  # each of several exports that were joined has one
    top = list(islice(_LINE.finditer(text), _LINES_SEARCHED_FOR_HEADER))
    lines = [found[0].removesuffix("\n") for found in top] or [""]
    start, separator, header, name_column, text_column = _find_header(lines)
    width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    body_lines = _lines_without_padding(text, top[start].end(), separator)
    reader = csv.reader(body_lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = start + 2 + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):  # csv's own, which is a little above ours
                spans_lines = start + 1 + reader.line_num > line
                hint = "If it should end sooner, a quotation mark is not closed." if spans_lines else ""
                raise limits.CELL_LENGTH.error(f"line {line}", hint) from error
            raise ConfigError(
                f"line {line}: a quotation mark is not closed, or not doubled inside quotes ({error})."
            ) from error
        if cells is None:
            return
        limits.CELL_LENGTH.check(max(map(len, cells), default=0), f"line {line}")
        if any(cell.strip() for cell in cells[width:]):
            raise ConfigError(
                f"line {line} has more cells than the header. Put a text that holds {separator!r} in quotes."
            )
        if any(cell.strip() for cell in cells) and cells != header:
            yield Row(line, *(cells[i] if i < len(cells) else "" for i in (name_column, text_column)))


def _jsonl_rows(text: str) -> Iterator[Row]:
    for line, record in _json_records(text):
        if not isinstance(record, dict):
            raise ConfigError(
                f"line {line} must be an object with file_name and text, got {reprlib.repr(record)}."
            )
        keys, values = list(record), list(record.values())
        cells = []
        for column in _COLUMNS:
            index = _find_column(column, keys)
            if index is None:
                raise ConfigError(f"line {line} has no {column!r}, only {keys[:20]}.")
            if not isinstance(values[index], str | None):
                raise ConfigError(
                    f"line {line}: {column!r} must be one string, got {reprlib.repr(values[index])}."
                )
            cells.append(values[index] or "")
            limits.CELL_LENGTH.check(len(cells[-1]), f"line {line}: {column!r}")
        yield Row(line, *cells)


def _json_records(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each record with its line. One may span lines, and all may be wrapped in an array."""
    # A caption may be a bare number: keep its digits as written.
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, strict=False, object_pairs_hook=without_duplicates
    )
    line, counted, position, in_array = 1, 0, 0, False
    while (position := _BETWEEN_RECORDS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        if text[position] == ("]" if in_array else "["):
            position, in_array = position + 1, not in_array
            continue
        try:
            record, position = decoder.raw_decode(text, position)
            limits.check_contents(record)
        except RecursionError as error:
            raise limits.NESTING.error(f"line {line}") from error
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"line {line} is not valid JSON: {error.msg} (column {error.colno})."
            ) from error
        except ConfigError as error:
            raise ConfigError(f"line {line}: {error}") from error
        yield line, record
    if in_array:
        raise ConfigError(f"line {line} is not valid JSON: the file ends before its array is closed.")

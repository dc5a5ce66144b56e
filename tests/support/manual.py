"""The manual's pages, and the examples and tables in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


def example(name):
    """The code under the line ``<!-- example: name -->``, on whichever page that is."""
    (code,) = re.findall(rf"^<!-- example: {name} -->\n```\w*\n(.*?)^```", TEXT, re.DOTALL | re.MULTILINE)
    return code


def rows(header):
    """The cells of the table whose first line starts with ``header``."""
    _, table = TEXT.split(f"\n{header}")
    _, _, *lines = table.partition("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def patched(text, diff):
    """The text with one of the manual's diffs applied, whose lines are in order but have no indentation."""
    lines, at, indent = text.splitlines(), 0, ""
    for change in diff.splitlines():
        sign, line = change[0], change[1:]
        if sign == "+":
            lines.insert(at, indent + line)
            at += 1
        elif not change.startswith("--- "):
            at = [own.strip() for own in lines].index(line, at)
            indent = lines[at].removesuffix(lines[at].lstrip())
            lines[at : at + 1] = [] if sign == "-" else [lines[at]]
            at += sign == " "
    return "\n".join(lines) + "\n"

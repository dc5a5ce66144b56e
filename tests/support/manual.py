"""The manual's pages, and the examples and tables in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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

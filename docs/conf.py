"""Sphinx's settings. The sources are the repository's Markdown, so its links work there and in the site."""

import re
import shutil
from pathlib import Path
from typing import Any

import mmopt_plugin

project, release = "mmopt_plugin", mmopt_plugin.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build", "work_dirs"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
add_module_names = False

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False


def _add_the_sidebar(app: Any, name: str, source: list[str]) -> None:
    """List the pages of the README's last table in a toctree, which plain Markdown would show as code."""
    if name == root_doc:
        pages = re.findall(r"\]\(([\w/-]+)\.md\)", source[0].partition("## Manual")[2].partition("\n## ")[0])
        source[0] += "\n```{toctree}\n:hidden:\n\n" + "\n".join(pages) + "\n```\n"


def _add_the_front_page(app: Any, error: Exception | None) -> None:
    if (page := Path(app.outdir, f"{root_doc}.html")).exists():
        shutil.copy(page, page.with_name("index.html"))


def setup(app: Any) -> None:
    app.connect("source-read", _add_the_sidebar)
    app.connect("build-finished", _add_the_front_page)

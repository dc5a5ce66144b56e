"""The package keeps the layout that docs/architecture.md describes."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in (ROOT / "mmopt_plugin").rglob("*.py")
}


def imports_of(tree):
    """Pairs of one of our modules and a name in it, also from inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield (inner, "") if inner in MODULES else (node.module, alias.name)


def test_no_import_goes_in_a_circle_or_takes_a_private_name():
    graph = {name: {module for module, _ in imports_of(tree)} for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)
    assert not [pair for tree in MODULES.values() for pair in imports_of(tree) if pair[1].startswith("_")]


def part_of(module):
    """The folder or file directly inside the package, or "" for the package itself."""
    return f"{module}.".split(".")[1]


def documented_layers():
    """The parts in each row of the table in architecture.md, from the top."""
    table = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("Imports point down")[0]
    rows = [line.split("|")[2] for line in table.splitlines() if line.count("|") == 4 and "`" in line]
    return [re.findall(r"`(\w+)(?:/|\.py)`", row) for row in rows]


def test_imports_point_down_the_documented_table():
    height = {part: -number for number, row in enumerate(documented_layers()) for part in row}
    assert set(map(part_of, MODULES)) - height.keys() == {"", "__main__"}
    upward = [
        (name, module)
        for name, tree in MODULES.items()
        for module, _ in imports_of(tree)
        if height.get(part_of(module), 0) > height.get(part_of(name), 0)
    ]
    assert not upward


def test_the_trainer_reaches_the_optimizers_only_through_core():
    taken = {
        pair for name, tree in MODULES.items() if part_of(name) == "trainer" for pair in imports_of(tree)
    }
    allowed = {"trainer", "core", "openmmlab", "values", "errors", "log", ""}
    assert {part_of(module) for module, _ in taken} <= allowed
    offered = {name or module.rpartition(".")[2] for module, name in imports_of(MODULES["mmopt_plugin.core"])}
    assert len(offered) <= 20
    assert offered == {name for module, name in taken if module == "mmopt_plugin.core"}


def test_only_the_adapter_and_the_trainer_import_a_host_and_nothing_imports_a_mock():
    for name, tree in MODULES.items():
        modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        modules += [
            alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names
        ]
        packages = {module.partition(".")[0] for module in modules}
        assert "unittest" not in packages, name
        if part_of(name) not in ("trainer", "openmmlab", "registry", "patches"):
            assert not packages & {"mmengine", "mmcv"}, name

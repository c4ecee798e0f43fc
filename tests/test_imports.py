"""Imports go one way. Those inside functions, and those for types alone, count too."""

import ast
import re
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ("layoutalg", "refkernels")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


@cache
def imports(module):
    """The modules that `module` imports. `from a import b` names a.b if that is a module."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found


@cache
def rows():
    """Each file or folder in the tables of docs/architecture.md, with the number of its row."""
    numbers, package = {}, None
    for number, line in enumerate((ROOT / "docs/architecture.md").read_text("utf-8").splitlines()):
        if heading := re.match(r"\| In `(\w+)/` \|", line):
            package = heading[1]
        elif not line.startswith("|"):
            package = None
        elif package:
            for name in re.findall(r"`([\w/]+?)(?:/|\.py)`", line.split("|")[1]):
                numbers[f"{package}.{name.replace('/', '.')}".removesuffix(".__init__")] = number
    return numbers


def row_of(module):
    owners = [name for name in rows() if name not in PACKAGES and is_within(module, name)]
    assert owners or module in rows(), f"docs/architecture.md has no row for {module}"
    return rows()[max(owners, key=len, default=module)]


def test_there_is_no_import_circle():
    graph = {module: imports(module) & MODULES.keys() for module in MODULES}
    assert len([*TopologicalSorter(graph).static_order()]) == len(MODULES) > 100


def test_a_module_imports_only_from_its_own_row_and_those_above():
    assert rows().keys() <= MODULES.keys()
    assert not [
        f"{module} imports {imported}"
        for module in MODULES
        for imported in imports(module) & MODULES.keys()
        if row_of(imported) > row_of(module)
    ]


def test_only_the_gptq_command_reaches_refkernels_by_name():
    naming = [
        module
        for module, path in MODULES.items()
        if is_within(module, "layoutalg")
        and re.search(r"""["']refkernels(\.[\w.:]+)?["']""", path.read_text("utf-8"))
    ]
    assert naming == ["layoutalg.cli.calibrating"]


def test_the_emulator_knows_nothing_of_layouts_or_matmul():
    allowed = "refkernels.emulator", "refkernels.compile", "refkernels.errors"
    for module in MODULES:
        if is_within(module, "refkernels.emulator"):
            for imported in imports(module) & MODULES.keys():
                assert any(is_within(imported, each) for each in allowed), (module, imported)


def test_only_the_edges_import_torch():
    edges = "refkernels.nn", "refkernels.operators", "refkernels.bench"
    for module in MODULES:
        if any(is_within(imported, "torch") for imported in imports(module)):
            assert any(is_within(module, edge) for edge in edges), module


@pytest.mark.parametrize("package", PACKAGES)
def test_importing_needs_only_numpy(package):
    code = f"import sys; old = {{*sys.modules}}; import {package}; print(*{{*sys.modules}} - old)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    loaded = {name.split(".")[0] for name in printed.split()}
    outside = {name for name in loaded - sys.stdlib_module_names if not name.startswith("_")}
    assert outside == {"numpy", "ml_dtypes", "layoutalg", package}

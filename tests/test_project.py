"""The shape of the project: which way imports go, what ships, and that the docs' examples run."""

import ast
import doctest
import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from refkernels.compile.nvrtc import can_compile

ROOT = Path(__file__).parent.parent

# A module may import from its own level and from those above it in this list.
LEVELS = [
    "layoutalg",
    "layoutalg.quant",
    "layoutalg.checkpoints",
    "layoutalg.viz",
    "layoutalg.strategies layoutalg.cli layoutalg.__main__",
    "refkernels.errors",
    "refkernels.hardware refkernels.problem refkernels.problem.accuracy",
    "refkernels.compile refkernels.codegen",
    "refkernels.kernels",
    "refkernels.planning",
    "refkernels.emulator",
    "refkernels.devices",
    "refkernels.dispatch",
    "refkernels.operators",
    "refkernels.api refkernels.conversion",
    "refkernels",
]


def level(module):
    owners = [(name, i) for i, names in enumerate(LEVELS) for name in names.split()]
    return max((len(name), i) for name, i in owners if f"{module}.".startswith(f"{name}."))[1]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    paths = [*ROOT.glob("layoutalg/**/*.py"), *ROOT.glob("refkernels/**/*.py")]
    paths.remove(ROOT / "layoutalg/__init__.py")
    assert len(paths) > 40
    for path in paths:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for imported in imports(path):
            if imported.startswith(("layoutalg", "refkernels")):
                assert level(imported) <= level(module), f"{module} imports {imported}"
                if module.startswith("refkernels.emulator"):
                    allowed = "refkernels.emulator", "refkernels.compile", "refkernels.errors"
                    assert imported.startswith(allowed), f"{module} imports {imported}"


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, text=True, **options
    ).stdout


@pytest.mark.parametrize("package", ["layoutalg", "refkernels"])
def test_importing_needs_only_numpy(package):
    code = f"import sys; old = {{*sys.modules}}; import {package}; print(*{{*sys.modules}} - old)"
    loaded = {name.split(".")[0] for name in python("-c", code, cwd=ROOT).split()}
    outside = {name for name in loaded - sys.stdlib_module_names if not name.startswith("_")}
    assert outside == {"numpy", "ml_dtypes", "layoutalg", package}


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    env = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    assert python(
        "-c", "import refkernels; print(refkernels.__file__)", cwd=site.parent, env=env
    ).startswith(str(site))
    assert "against the float64 product" in python(
        "-m", "refkernels", "demo", cwd=tmp_path, env=env
    )


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda p: p.name
)
def test_the_examples_in_the_docs(page):
    text = page.read_text("utf-8").replace("\n```", "\n\n```")
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    if not can_compile() and any("emulator" in example.source for example in examples.examples):
        pytest.skip("NVRTC does not exist here")
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0


def test_the_api_reference_is_current():
    written = runpy.run_path(str(ROOT / "docs/write_api.py"))["page"]()
    assert written == (ROOT / "docs/api.md").read_text("utf-8"), "run: python docs/write_api.py"


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.ipynb")]:
        prose = re.sub(r"`[^`\n]+`", "code", page.read_text("utf-8"))
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                assert anchor in [h.replace(" ", "-").replace(".", "") for h in headings], (
                    f"{page.name}: #{anchor}"
                )

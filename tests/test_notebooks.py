"""The notebooks run, show what they were saved with, and bear a reader's changes."""

import ast
import re
from pathlib import Path

import nbformat
import pytest
from huggingface_hub import constants

from notebooks.refresh import execute
from refkernels.compile.nvrtc import can_compile

ROOT = Path(__file__).parent.parent
NOTEBOOKS = {int(path.name[0]): path for path in sorted(ROOT.glob("notebooks/*.ipynb"))}
DOWNLOADING = (5, 6)
WIDEST = 850


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def read_cells(number):
    path = NOTEBOOKS[number]
    if "emulator" in path.read_text("utf-8") and not can_compile():
        pytest.skip("NVRTC does not exist here")
    return code_cells(nbformat.read(path, as_version=4))


def width_of(svg):
    return int(re.search(r'viewBox="0 0 (\d+)', svg)[1])


def shown_by(cell):
    """A cell's text and pictures, but for its lines about this machine's GPU.

    A cell tagged "figures-vary" prints times, or numbers whose rounding depends on the processor.
    Only its words count.
    """
    text = "\n".join(o.get("text") or "\n".join(sorted(o.data.values())) for o in cell.outputs)
    text = re.sub(r"^GPU: .*", "GPU", text, flags=re.MULTILINE)
    if "figures-vary" in cell.metadata.get("tags", ()):
        return set(re.findall(r"[A-Za-z]{2,}", re.sub(r"<[^>]*>", " ", text)))
    return text


@pytest.mark.parametrize(
    "number",
    [pytest.param(n, marks=pytest.mark.slow) if n in DOWNLOADING else n for n in NOTEBOOKS],
)
def test_a_notebook_shows_what_was_saved(number, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    saved = read_cells(number)
    remedy = f"to save it anew: python notebooks/refresh.py notebooks/{NOTEBOOKS[number].name}"
    for before, now in zip(saved, code_cells(execute(NOTEBOOKS[number])), strict=True):
        assert shown_by(now) == shown_by(before), remedy


@pytest.mark.parametrize("number", NOTEBOOKS)
def test_a_notebook_is_saved_small_with_its_outputs(number):
    cells = code_cells(nbformat.read(NOTEBOOKS[number], as_version=4))
    outputs = [output for cell in cells for output in cell.outputs]
    pictures = [o.data["image/svg+xml"] for o in outputs if "image/svg+xml" in o.get("data", {})]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert max(map(width_of, pictures)) <= WIDEST
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert NOTEBOOKS[number].stat().st_size < 150_000


def run_changed(number, old, new):
    """Run a notebook in this process with one piece of its text replaced, and draw its pictures."""
    sources = [cell.source for cell in read_cells(number)]
    assert "".join(sources).count(old) == 1
    names = {"__name__": "notebook"}
    for source in sources:
        *statements, last = ast.parse(source.replace(old, new)).body
        exec(ast.unparse(statements), names)
        shown = (eval if isinstance(last, ast.Expr) else exec)(ast.unparse(last), names)
        if hasattr(shown, "_repr_svg_"):
            assert width_of(shown._repr_svg_()) <= WIDEST


@pytest.fixture
def _offline(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))


FRAGMENTS = "[[(2, 48), (4, 3)], [(4, 12), (3, 1)]]"
PRODUCT = '8, 256, 1024, "H100"'
LAYER = "layers.5.mlp.down_proj"


@pytest.mark.usefixtures("_offline")
@pytest.mark.parametrize(
    ("number", "old", "new", "printed"),
    [
        (1, FRAGMENTS, "[[(2, 48), (4, 4)], [(3, 16), (4, 1)]]", "slice 3:9 of dim 1"),
        (1, FRAGMENTS, "[[(2, 8), (2, 2)], [(2, 4), (2, 1)]]", "= 15\n(3, 3)"),
        (1, FRAGMENTS, "[[(16, 1)], [(2, 128), (2, 64), (2, 16)]]", "= 213\n(5, 7)"),
        (1, "row_major((8, 12))", "row_major((5, 7))", "False True True"),
        (1, "6, 8\n", "20, 4\n", "(19, 3) comes back as (19, 3)"),
        (2, "(16, 256)", "(16, 512)", "byte=2625"),
        (2, "(16, 256)", "(3, 40)", "byte=147"),
        (2, "(128, 8)", "(48, 3)", "Location"),
        (3, "128, 16, (128, 8)", "256, 16, (64, 4)", "show a mistake already"),
        (4, "SIDE = 32", "SIDE = 64", "swizzled: 0 bank conflicts"),
        (4, PRODUCT, '64, 256, 1024, "H100"', "emulator:sm_90: relative error"),
        (4, PRODUCT, '3, 20, 200, "A100"', "emulator:sm_80: relative error"),
        (4, PRODUCT, '8, 256, 1024, "cpu"', "cpu: relative error"),
        (5, LAYER, "layers.0.self_attn.q_proj", "these are random weights"),
    ],
)
def test_a_change_carries_through_to_the_last_cell(number, old, new, printed, capsys):
    run_changed(number, old, new)
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize(
    ("number", "old", "new", "advice"),
    [
        (1, FRAGMENTS, "[[(2, 48), (4, 3)], [(3, 12), (4, 1)]]", "larger strides"),
        (1, FRAGMENTS, "[[(8, 12)], [(12, 1)]]", "a second fragment"),
        (1, "6, 8\n", "6, 6\n", "power of two"),
        (2, "(16, 256)", "(2, 16, 256)", "two dims"),
        (2, "(128, 8)", "(24, 8)", "not a multiple of the 16-value block"),
        (3, "i // tk * tk + j", "i // tk * tk * tl + j", "Go on from 'Mended'"),
        (4, "SIDE = 32", "SIDE = 100", "Choose a SIDE"),
        (4, PRODUCT, '0, 256, 1024, "H100"', "Choose other sizes"),
        (4, PRODUCT, '8, 256, 1024, "H1000"', "the devices are"),
    ],
)
def test_a_change_that_cannot_work_stops_with_advice(number, old, new, advice):
    with pytest.raises((AssertionError, ValueError, RuntimeError), match=advice):
        run_changed(number, old, new)

"""The notebooks run, and read well without being run."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from refkernels.compile.nvrtc import can_compile

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
each = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def run(path, monkeypatch):
    """Returns all that it prints. An error in any cell raises."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = NotebookClient(nbformat.read(path, as_version=4), timeout=600).execute()
    return "".join(o.get("text", "") for cell in notebook.cells for o in cell.get("outputs", []))


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, id=p.stem, marks=[pytest.mark.slow] * ("gptq" in p.stem)) for p in NOTEBOOKS],
)
def test_a_notebook_runs(path, monkeypatch):
    if "emulator" in path.read_text("utf-8") and not can_compile():
        pytest.skip("NVRTC does not exist here")
    assert run(path, monkeypatch)


def test_the_fifth_runs_without_the_model(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    printed = run(NOTEBOOKS[4], monkeypatch)
    assert "these are random weights" in printed
    assert "error of the product" in printed


@each
def test_a_notebook_is_saved_small_with_its_outputs(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/svg+xml" in output.get("data", {}) for output in outputs)
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert path.stat().st_size < 150_000

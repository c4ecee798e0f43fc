"""Runs the notebooks and saves their outputs, without what only a running kernel can show.

`python notebooks/refresh.py` takes all of them, and with paths only those.
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook with fresh outputs. An error in any cell raises."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute()
    notebook.metadata.language_info = {"name": "python"}
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            data = output.get("data", {})
            data.pop("application/vnd.jupyter.widget-view+json", None)
            if data.get("text/plain") in ("Output()", ""):  # the remains of a progress bar
                cell.outputs.remove(output)
    return notebook


if __name__ == "__main__":
    for each in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        nbformat.write(execute(Path(each)), each)

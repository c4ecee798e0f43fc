"""The widget inside a real JupyterLab, with its dark theme, in a laptop's window."""

import nbformat
import numpy as np
import pytest

import layoutalg as la
from tests.layoutalg.viz.browsing import Visitor
from tests.layoutalg.viz.lab import serve

W = np.random.default_rng(0).standard_normal((64, 8192)).astype(np.float32)
WIDE = la.quantize(W)
STACK = la.quantize(W[:, :640].reshape(2, 32, 640), "mxfp4")
CELLS = [
    "import layoutalg as la\n"
    "explorer = la.viz.explore(la.load('model'), original=la.load('floats'))\nexplorer",
    "# the next cell",
]
NOTEBOOK = "jupyterapp.shell.currentWidget"
SCROLLER = ".jp-WindowedPanel-outer"


class Notebook(Visitor):
    def run_cell(self):
        """Runs the first cell, and waits for the new widget to have its values."""
        self.wait_until(
            f"window.jupyterapp && {NOTEBOOK}?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        self.page.evaluate("document.querySelector('.layoutalg-explorer')?.remove()")
        self.page.click(".jp-Cell .cm-content")
        self.press("Control+Enter")
        self.wait_for_values()
        self.wait_for_no_message()
        self.scroll_to(0)

    def wait_for_no_message(self):
        """On a slow machine, the widget says for a while that Python does not answer."""
        self.page.wait_for_selector(".status:empty", state="attached")

    def wait_for_values(self):
        self.wait_for("[data-field=product]", "code ")

    def python(self, expression):
        """The repr of an expression in the notebook's kernel."""
        return self.page.evaluate(
            f"""async (it) => (await {NOTEBOOK}.sessionContext.session.kernel.requestExecute(
                {{ code: "", user_expressions: {{ it }} }}).done
            ).content.user_expressions.it.data["text/plain"]""",
            expression,
        )

    def wait_for_python(self, condition):
        """The browser holds a widget's changes back while the kernel is busy."""
        assert any(self.python(condition) == "True" for _ in range(100)), condition

    def cells(self):
        return self.page.evaluate(
            f"""[{NOTEBOOK}.content.activeCellIndex, ...{NOTEBOOK}.model.sharedModel.cells.map(
                (cell) => [cell.cell_type, cell.source])]"""
        )

    def scroll_to(self, top):
        self.page.eval_on_selector(SCROLLER, "(e, top) => (e.scrollTop = top)", top)

    def wait_until_seen(self, selector):
        self.wait_until(
            """(selectors) => {
                const [box, view] = selectors.map((s) => document.querySelector(s).getBoundingClientRect());
                return box.height && box.top >= view.top - 1 && box.bottom <= view.bottom + 1;
            }""",  # noqa: E501
            [selector, SCROLLER],
        )


@pytest.fixture(scope="module")
def _notebook(browser, tmp_path_factory):
    if browser.browser_type.name != "chromium":
        pytest.skip("JupyterLab is driven in Chromium only")
    folder = tmp_path_factory.mktemp("lab")
    la.save(folder / "model", {"a.weight": WIDE, "experts": STACK, "lone": WIDE[:8]}, "layoutalg")
    la.save(folder / "floats", {"a.weight": W, "experts": STACK.dequantize()}, "layoutalg")
    cells = [nbformat.v4.new_code_cell(source) for source in CELLS]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "a.ipynb")
    with serve(folder) as (url, token):
        notebook = Notebook(browser, url)
        notebook.resize((1280, 720))
        notebook.page.goto(f"{url}lab/tree/a.ipynb?token={token}")
        yield notebook
        notebook.page.close()


@pytest.fixture
def user(_notebook):
    _notebook.run_cell()
    yield _notebook
    assert not _notebook.trouble


def test_keys_in_the_widget_leave_the_notebook_alone(user):
    before = user.cells()
    user.page.mouse.click(*user.in_matrix(2, 3))
    user.press("x", "a", "d", "d", "m", "ArrowDown", "ArrowRight")
    user.assert_shows(WIDE, (3, 4))
    for part in (".overview", ".layoutalg-explorer h3", ".readout", ".memory"):
        user.page.click(part)
        user.press("x", "b")
    user.page.focus("[name=tile]")
    user.press("Home", "ArrowDown", "x")
    user.wait_for_python("explorer.tile == (256, 4)")
    assert user.cells() == before


def test_the_readout_and_an_error_are_in_the_window(user):
    assert user.box(".matrix")["bottom"] > user.box(SCROLLER)["bottom"]
    user.page.mouse.move(*user.in_matrix(1, 40))
    user.assert_shows(WIDE, (1, 40))
    user.wait_until_seen(".readout")
    user.enter("weight", "99, 0")
    assert user.text(".status") == "A weight is from 0, 0 to 63, 8191."
    user.wait_until_seen(".readout")
    user.scroll_to(user.box(".memory")["top"] - user.box(SCROLLER)["top"] - 140)
    user.page.mouse.move(*user.in_memory(WIDE.layout.offset(0, 900)))
    user.assert_shows(WIDE, (0, 900))
    user.wait_until_seen(".readout")
    colours = user.page.eval_on_selector(
        "[name=weight]",
        "e => [getComputedStyle(e, '::placeholder').color, getComputedStyle(e).backgroundColor]",
    )
    assert colours == ["rgb(102, 102, 102)", "rgb(255, 255, 255)"]


def test_the_widget_and_python_follow_each_other(user):
    user.enter("weight", "63, 8191")
    user.wait_for_values()
    user.assert_shows(WIDE, (63, 8191))
    user.wait_for_python("explorer.at == (63, 8191)")
    user.choose("tensor", "lone")
    user.wait_for(".status", "the original has no tensor 'lone'")
    assert user.page.input_value("[name=tensor]") == "a.weight"
    user.choose("tensor", "experts")
    user.wait_for(".layoutalg-explorer h3", "experts: mxfp4")
    user.python("setattr(explorer, 'at', (1, 7, 300))")
    user.wait_for(".at", "[1, 7, 300]")
    user.wait_for_values()
    user.assert_shows(STACK, (1, 7, 300))
    assert user.page.input_value("[name=tensor]") == "experts"


def test_a_busy_kernel_is_waited_for(user):
    kernel = f"{NOTEBOOK}.sessionContext.session.kernel"
    user.page.evaluate(
        f"""new Promise((started) => ({kernel}.requestExecute({{
            code: "import time; print(flush=True); time.sleep(600)",
        }}).onIOPub = ({{ header }}) => header.msg_type === "stream" && started()))"""
    )
    user.enter("weight", "40, 5000")
    user.wait_for(".status", "wait if it is busy")
    user.page.evaluate(f"{kernel}.interrupt()")
    user.wait_for_values()
    user.assert_shows(WIDE, (40, 5000))
    user.wait_for_no_message()


def test_after_a_restart_the_widget_says_to_run_its_cell_again(user):
    user.page.evaluate(f"{NOTEBOOK}.sessionContext.restartKernel()")
    user.choose("tensor", "experts")
    user.wait_for(".status", "Run this cell again")
    assert user.page.input_value("[name=tensor]") == "a.weight"
    user.enter("weight", "63, 8191")
    found = user.fields()
    assert found["byte"] == str(WIDE.locate(63, 8191).byte)
    assert (found["value"], found["product"]) == ("–", "no answer from Python")
    assert "Run this cell again" in user.text(".status")
    user.wait_until_seen(".status")
    user.run_cell()
    user.assert_shows(WIDE, (0, 0))

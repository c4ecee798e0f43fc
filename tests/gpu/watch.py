"""A pytest plugin that keeps one kernel's hang or fault from costing the other tests.

`make gpu` loads it, with workers. pytest-timeout ends a worker that hangs, this plugin ends one
whose CUDA context is lost, and pytest-xdist starts another in its place.
"""

import os
from hashlib import sha256
from pathlib import Path

import pytest

from layoutalg.quant.placement import cupy_with_gpu
from refkernels.devices.cuda.device import Cuda
from refkernels.kernels.registry import find

FOLDER = "GPU_WATCH_FOLDER"
"""The variable that names a folder in which each running test notes its last product."""
_MOST_HANGS = 2
_lost = []


def _note(nodeid):
    return Path(os.environ[FOLDER], sha256(nodeid.encode()).hexdigest())


@pytest.fixture(autouse=True)
def _note_each_product(request, monkeypatch):
    note, multiply = _note(request.node.nodeid), Cuda.multiply

    def noted(self, plan, *operands, **options):
        name = find(plan.strategy)[0].name if plan.strategy else "no kernel"
        hung = [path.read_text().split("\n")[0] for path in note.parent.glob("*.hung")]
        if hung.count(name) >= _MOST_HANGS:
            pytest.fail(f"not run: {name} has hung or crashed {_MOST_HANGS} times", pytrace=False)
        note.write_text(f"{name}\n{plan.strategy}, {plan._product}")
        return multiply(self, plan, *operands, **options)

    monkeypatch.setattr(Cuda, "multiply", noted)


def _last_product(note):
    return f" The last product: {note.read_text().splitlines()[1]}" if note.exists() else ""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A fault is sticky: every later call of the process repeats it."""
    try:
        return (yield)
    finally:
        try:
            cupy_with_gpu().cuda.Device().synchronize()
        except Exception as error:
            _lost.append(error)
            raise RuntimeError(f"{error}.{_last_product(_note(item.nodeid))}") from error
        finally:
            _note(item.nodeid).unlink(missing_ok=True)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish():
    """The test's reports have been sent by now."""
    if _lost and "PYTEST_XDIST_WORKER" in os.environ:
        os._exit(1)


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(crashitem, report):
    note = _note(crashitem)
    if note.exists():
        report.longrepr = f"it hung past its time limit, or crashed.{_last_product(note)}"
        note.rename(note.with_suffix(".hung"))

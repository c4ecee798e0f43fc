"""The GPU benchmark on the stand-in, which is made to hang and to fail."""

import json
import math
import multiprocessing
import os
import re
import sys
import time
from functools import partial
from itertools import groupby

import pytest
from typer.testing import CliRunner

from refkernels.bench import contenders, gpu, isolation, layers
from refkernels.bench.contenders import Peer
from refkernels.bench.layers import QUICK
from refkernels.cli import app
from tests.gpu.small import LAYERS, shrink
from tests.refkernels.conftest import stand_in  # noqa: F401
from tests.refkernels.support import needs_nvrtc

pytestmark = [
    needs_nvrtc,
    pytest.mark.skipif(sys.platform != "linux", reason="its processes are forked"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def cupy(request, monkeypatch):
    """A forked process keeps the stand-in."""
    fake = request.getfixturevalue("stand_in")
    monkeypatch.setattr(isolation, "_PROCESSES", multiprocessing.get_context("fork"))
    monkeypatch.setattr(gpu, "OUR_LIMIT", 300)
    shrink(monkeypatch)
    for who in contenders.PEERS:
        monkeypatch.setitem(contenders.PEERS, who, Peer(None, "not_here", "the-peer"))
    return fake


def bench(tmp_path, *options):
    arguments = ["bench", "--gpu", "--quick", "--json", tmp_path / "b.json", *options]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result, json.loads((tmp_path / "b.json").read_text())["figures"]


def test_ours_come_first_and_a_peers_failure_is_only_noted(tmp_path, monkeypatch):
    def wrong(data):
        return lambda m: contenders.ours(data)(m)._replace(expected=lambda r: -data.expected(r))

    monkeypatch.setitem(contenders.PEERS, "cuBLAS bf16", Peer(contenders.ours, "numpy", ""))
    monkeypatch.setitem(contenders.PEERS, "Humming", Peer(wrong, "numpy", ""))
    monkeypatch.setattr(layers, "QUICK", (LAYERS[0]._replace(rows=(2, 3)), LAYERS[1]))
    options = "--tune", "--strategy", "decode_first", "--plot", tmp_path / "b.svg"
    result, figures = bench(tmp_path, *options)
    assert result.exit_code == 0
    assert "Skipped: Humming, tiny, m = 2, and 1 more: ValueError: a wrong product" in result.stdout
    assert "the copy: 100% of that" in result.stdout
    assert [who for who, _ in groupby(each["who"] for each in figures)] == [
        *("the copy", "quantize", "dequantize", "ours", "candidate"),
        *("cuBLAS bf16", "Humming", "candidate"),
    ]
    assert all(each["us"] for each in figures if each["who"] != "Humming")
    others = [(each["m"], each["strategy"]) for each in figures if each["who"] == "candidate"]
    assert [strategy for m, strategy in others if m == 3] == ["decode_first"]
    assert len([m for m, _ in others if m == 2]) > 1
    assert "<svg" in (tmp_path / "b.svg").read_text()


def test_a_grouped_product(tmp_path, monkeypatch):
    monkeypatch.setitem(contenders.PEERS, "Humming", Peer(contenders.ours, "numpy", "", True))
    monkeypatch.setattr(gpu._Run, "time_passes", lambda *_: None)
    result, figures = bench(tmp_path, "--layer", "DOWN")
    assert result.exit_code == 0
    assert [each["who"] for each in figures if each["us"]] == ["ours", "Humming"]
    assert "Skipped: cuBLAS bf16: it is not installed: pip install the-peer" in result.stdout


def test_the_real_layers_have_a_plan():
    for layer in {*QUICK, *layers.MODELS[-2:]}:
        assert layer.plan(layer.rows[0]).shape == layer.y_shape(layer.rows[0])


def test_each_failure_of_ours_is_named_and_costs_only_its_figure(cupy, tmp_path, monkeypatch):
    tiny = LAYERS[0]._replace(rows=(2, 2048))
    monkeypatch.setattr(layers, "QUICK", (tiny, LAYERS[1]._replace(tuned_rows=())))
    cupy.state.mishaps = {"few_rows": "fault", "quantize": "crash", "dequantize": "idle"}
    result, figures = bench(tmp_path)
    causes = {each["m"] or each["who"]: each["error"] for each in figures}
    assert result.exit_code == 1
    assert "cudaErrorIllegalAddress" in causes[2]
    assert "a wrong product" in causes[2048]
    assert causes["quantize"] == "its process died with exit code 139"
    assert "differs from the CPU's" in causes["dequantize"]
    assert (causes["the copy"], causes[32]) == ("", "")
    assert re.search(r"FAILED: FewRows\(.*\), tiny, m = 2: CUDARuntimeError", result.stdout)


def test_a_new_process_goes_on_after_a_failure():
    works = [os.getpid, os.getpid, lambda: 1 / 0, os.getpid]
    first, same, error, new = isolation.run_each(works, limit=60, deadline=math.inf)
    assert error == "ZeroDivisionError: division by zero"
    assert first == same != new
    assert type(new) is int


def test_hangs_and_the_deadline():
    hang = partial(time.sleep, 3600)
    assert list(isolation.run_each([hang] * 3, limit=0.1, deadline=math.inf)) == [
        *["it hung, and was stopped after 0.1 s"] * 2,
        "not run: too many others failed",
    ]
    late = isolation.run_each([hang] * 2, limit=60, deadline=time.monotonic() + 0.1)
    assert list(late) == [isolation.OUT_OF_TIME] * 2
    assert not multiprocessing.active_children()


def test_mistakes_are_refused_before_any_timing(cupy, tmp_path):
    for options, cause in [
        (["--strategy", "fastest"], "no strategy is named 'fastest'"),
        (["--layer", "BERT"], "no layer's name holds 'BERT'"),
        (["--json", str(tmp_path / "gone" / "b.json")], "No such file"),
    ]:
        result = CliRunner().invoke(app, ["bench", "--gpu", *options])
        assert (result.exit_code, result.stderr.count("\n"), result.stdout) == (1, 1, "")
        assert cause in result.stderr
    cupy.state.available = False
    assert "no CUDA GPU" in CliRunner().invoke(app, ["bench", "--gpu"]).stderr

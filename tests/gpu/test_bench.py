"""The GPU benchmark on the stand-in, which is made to hang and to fail."""

import json
import math
import multiprocessing
import os
import sys
import time
from functools import partial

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
    binaries = os.environ["REFKERNELS_CACHE_DIR"]
    fake = request.getfixturevalue("stand_in")
    monkeypatch.setenv("REFKERNELS_CACHE_DIR", binaries)
    monkeypatch.setattr(isolation, "_PROCESSES", multiprocessing.get_context("fork"))
    monkeypatch.setattr(gpu, "OUR_LIMIT", 300)
    shrink(monkeypatch)
    for who in contenders.PEERS:
        monkeypatch.setitem(contenders.PEERS, who, Peer(None, "not_here", "the-peer"))
    return fake


def bench(tmp_path, *options):
    arguments = ["bench", "--gpu", "--quick", "--json", tmp_path / "b.json", *options]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result, json.loads((tmp_path / "b.json").read_text())


def test_ours_come_first_and_a_peers_failure_is_only_noted(tmp_path, monkeypatch):
    def wrong(data):
        return lambda m: contenders.ours(data)(m)._replace(expected=lambda r: -data.expected(r))

    monkeypatch.setitem(contenders.PEERS, "cuBLAS bf16", Peer(contenders.ours, "numpy", ""))
    monkeypatch.setitem(contenders.PEERS, "torch int4", Peer(wrong, "numpy", ""))
    monkeypatch.setattr(layers, "QUICK", (LAYERS[0]._replace(rows=(2, 3)), LAYERS[1]))
    options = "--tune", "--strategy", "decode_first", "--plot", tmp_path / "b.svg"
    result, saved = bench(tmp_path, *options)
    assert (result.exit_code, saved["failures"]) == (0, {})
    for fact in (
        "Stand-in: copy rate",
        "dequantize: ",
        "Skipped: Humming: it is not installed: pip install the-peer",
        "Skipped: torch int4, tiny, m = 2, and 1 more: WrongResult: a wrong product",
        "cuBLAS bf16 us (over ours)",
    ):
        assert fact in result.stdout
    assert "CPU" not in result.stdout
    order = ["the copy rate", "floats, m = 32", "cuBLAS bf16, tiny", "decode_first, tiny"]
    assert sorted(order, key=result.stderr.index) == order
    tuned, other, floats = saved["products"]
    assert list(tuned["us"]) == list(other["us"]) == ["ours", "cuBLAS bf16"]
    assert {*tuned["candidates"]} > {*other["candidates"]} == {"decode_first"}
    assert floats["candidates"]
    assert "<svg" in (tmp_path / "b.svg").read_text()


def test_a_grouped_product(tmp_path, monkeypatch):
    monkeypatch.setitem(contenders.PEERS, "Humming", Peer(contenders.ours, "numpy", "", True))
    monkeypatch.setitem(contenders.PEERS, "cuBLAS bf16", Peer(None, "numpy", ""))
    monkeypatch.setattr(gpu, "_conversions", lambda results: [])
    result, saved = bench(tmp_path, "--layer", "DOWN")
    (record,) = saved["products"]
    assert (result.exit_code, record["top_k"], [*record["us"]]) == (0, 2, ["ours", "Humming"])
    assert [*saved["skipped"]] == ["torch int4"]
    assert "m tokens to 2 of 4 experts" in result.stdout


def test_the_real_layers_have_a_plan():
    for layer in {*QUICK, *layers.MODELS[-2:]}:
        assert gpu._plan(layer, layer.rows[0]).shape == layer.y_shape(layer.rows[0])


def test_each_failure_of_ours_is_named_and_costs_only_its_figure(cupy, tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "QUICK", LAYERS[:2])
    cupy.state.mishaps = {"few_rows": "fault", "many_rows": "idle", "dequantize": "crash"}
    result, saved = bench(tmp_path)
    causes = {label.split(", tiny, ")[-1]: cause for label, cause in saved["failures"].items()}
    assert result.exit_code == 1
    assert "cudaErrorIllegalAddress" in causes["m = 2"]
    assert "a wrong product" in causes["m = 40"]
    assert causes["dequantize, bfloat16[8, 128]"] == "its process died with exit code 139"
    assert f"FAILED: {saved['products'][0]['strategy']}, tiny, m = 2" in result.stdout
    assert (list(saved["conversions"]), list(saved["products"][-1]["us"])) == (
        ["quantize"],
        ["ours"],
    )


def test_a_new_process_goes_on_after_a_fault_but_not_after_a_plain_error(cupy):
    def fault():
        cupy.state.faulted = True
        cupy.cuda.Device().synchronize()

    works = [os.getpid, lambda: 1 / 0, os.getpid, fault, os.getpid]
    first, plain, same, sticky, new = isolation.each(works, limit=60, deadline=math.inf)
    assert (plain, sticky[:16]) == ("ZeroDivisionError: division by zero", "CUDARuntimeError")
    assert first == same != new
    assert type(new) is int


def test_hangs_and_the_deadline():
    hang = partial(time.sleep, 3600)
    assert list(isolation.each([hang] * 3, limit=0.1, deadline=math.inf)) == [
        *["it hung, and was stopped after 0.1 s"] * 2,
        "not run: given up after 2 hangs",
    ]
    late = isolation.each([hang] * 2, limit=60, deadline=time.monotonic() + 0.1)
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

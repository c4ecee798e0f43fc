"""The benchmark's code, at small sizes. No test here depends on a time."""

import json
import re
import sys

import numpy as np
import pytest

import layoutalg as la
from refkernels.bench import (
    algebra,
    checkpoints,
    contenders,
    cpu,
    gpu,
    harness,
    pictures,
    sass,
    static,
    warm_call,
)
from refkernels.devices.cuda import Cuda
from tests.refkernels.support import needs_nvrtc


def test_on_the_cpu(capsys):
    cpu.report(256)
    pictures.report((16, 256))
    algebra.report(pairs=2, side=128, lines=8, k=128)
    out = capsys.readouterr().out
    assert all(
        re.search(rf"\| {row} +\| [\d.]+ +\| [\d.]+", out) for row in ("dequantize", "relayout")
    )


@needs_nvrtc
@pytest.mark.skipif(not sass.nvdisasm(), reason="nvdisasm does not exist here")
def test_static_figures_are_labelled_as_counts(capsys):
    static.report(256)
    out = capsys.readouterr().out
    assert "Counts, not timings" in out
    for kernel in (
        "arrange_x",
        "find_peaks",
        "quantize",
        "dequantize",
        "finish",
        "staged",
    ):
        assert re.search(rf"\| {kernel} +\| \d+ +\| \d+ +\| 0 ", out)


@needs_nvrtc
def test_a_warm_call(capsys):
    warm_call.report(2)
    assert re.search(r"\| 64 +\| [\d.]+ +\| [\d.]+", capsys.readouterr().out)


@pytest.fixture
def small(stand_in, monkeypatch):
    sizes = {
        "SQUARE": {"tiny": (8, 128)},
        "ROWS": (2, 40),
        "TUNED_ROWS": (2,),
        "COPY_BYTES": 64,
        "CONVERTED": (8, 128),
        "STAGED_SIDE": 32,
    }
    for module, values in ((gpu, sizes), (harness, {"COLD_BYTES": 1, "LAUNCHES": 1, "_ROUNDS": 1})):
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(
        "refkernels.kernels.few_rows.choices.FewRowsRoutine.candidates", lambda *_: ()
    )

    def absent(q, expected):
        raise ImportError("No module named 'humming'")

    monkeypatch.setitem(contenders.PEERS, "Humming", absent)
    monkeypatch.setitem(contenders.PEERS, "cuBLAS bf16", contenders.ours)
    monkeypatch.setitem(
        contenders.PEERS,
        "torch int4",
        lambda q, expected: contenders.ours(q, lambda x: 2 * expected(x)),
    )


@needs_nvrtc
def test_on_the_gpu(small, stand_in, tmp_path, capsys):
    gpu.report(quick=True, tune=True, json_path=tmp_path / "b.json", plot_path=tmp_path / "b.svg")
    out, results = capsys.readouterr().out, json.loads((tmp_path / "b.json").read_text())
    for fact in (
        "Stand-in: copy rate",
        "Humming is skipped: ImportError",
        "torch int4 is skipped: WrongResult",
        "of the roofline",
        "of cuBLAS's rate",
        "decode_first",
    ):
        assert fact in out
    assert [(r["m"], list(r["us"])) for r in results["products"]] == [
        (m, ["ours", "cuBLAS bf16"]) for m in (2, 40)
    ]
    assert "<svg" in (tmp_path / "b.svg").read_text()
    assert "replay" in dict(stand_in.log)


@needs_nvrtc
def test_our_own_wrong_result_stops_it(small, monkeypatch):
    launch = Cuda.launch
    monkeypatch.setattr(
        Cuda, "launch", lambda self, k, args: k.name == "few_rows" or launch(self, k, args)
    )
    with pytest.raises(harness.WrongResult, match="wrong product"):
        gpu.report(quick=True, tune=False, json_path=None, plot_path=None)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_checkpoint_benchmark(tmp_path, capsys):
    checkpoints.report_sizes(size=1e4, shape=(32, 128))
    la.save(tmp_path, {"up_proj.weight": np.random.default_rng(0).standard_normal((64, 256))})
    checkpoints.report_methods(str(tmp_path))
    printed = capsys.readouterr().out
    assert re.search(r"\| convert +\|.*\| [1-9]\d+ +\|$", printed, re.MULTILINE)
    assert re.search(r"nvfp4 +\| search +\| 0\.08", printed)

"""The benchmark's code, at small sizes. No test here depends on a time."""

import re
import sys

import numpy as np
import pytest

import layoutalg as la
from refkernels.bench import (
    algebra,
    block_scaled,
    checkpoints,
    sass,
    scheduling,
    static,
)
from tests.refkernels.support import needs_nvrtc


def test_on_the_cpu(capsys):
    algebra.report(pairs=2, side=128, lines=8, k=128)
    out = capsys.readouterr().out
    assert all(re.search(rf"\| {row} +\| [\d.]+ +\| [\d.]+", out) for row in ("relayout",))


@needs_nvrtc
@pytest.mark.skipif(not sass.nvdisasm(), reason="nvdisasm does not exist here")
def test_static_figures_are_labelled_as_counts(capsys, monkeypatch):
    for module, name, few in (
        (static, "_COMPILED", (("H100", "nvfp4", "bfloat16", (8, 48)),)),
        (static, "_HARD", ()),
        (static, "_EMULATED", (("nvfp4", 8), ("nvfp4", 48))),
        (scheduling, "LAYERS", {"one model": ((4096, 4096),)}),
        (scheduling, "EXPERTS", (scheduling.Experts("tiny", "nvfp4", 4, 2, 256, 256),)),
        (scheduling, "TOKENS", (1,)),
        (block_scaled, "_ROWS", (8,)),
    ):
        monkeypatch.setattr(module, name, few)
    static.report(256)
    out = capsys.readouterr().out
    assert "Counts, not timings" in out
    assert re.search(r"\| 256 +\| 1 +\| 0\.9\d +\| 0\.\d+ +\| 2 ", out)
    assert re.search(r"\| tiny: 4 x 256 x 256 +\| 1 +\| few_rows +\| 8 +\| 2 / 3 ", out)
    assert re.search(r"\| 48 +\| many_rows +\| - +\| 0 +\| 1\.00 ", out)
    for kernel in (
        "arrange_x",
        "find_peaks",
        "quantize",
        "dequantize",
        "finish",
        "staged",
    ):
        assert re.search(rf"\| {kernel} +\| \d+ +\| \d+ +\| 0 ", out)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_checkpoint_benchmark(tmp_path, capsys):
    checkpoints.report_sizes(size=1e4, shape=(32, 128))
    la.save(tmp_path, {"up_proj.weight": np.random.default_rng(0).standard_normal((64, 256))})
    checkpoints.report_methods(str(tmp_path))
    printed = capsys.readouterr().out
    assert re.search(r"\| convert +\|.*\| [1-9]\d+ +\|$", printed, re.MULTILINE)
    assert re.search(r"nvfp4 +\| search +\| 0\.08", printed)

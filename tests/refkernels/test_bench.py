"""The benchmark's code, at small sizes. No test here depends on a time."""

import re
import sys

import numpy as np
import pytest

import layoutalg as la
from refkernels.bench import algebra, checkpoints, median_seconds, static
from tests.refkernels.support import needs_nvdisasm


def table_in(text):
    """Each row of the printed tables, by its first cell."""
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return {row[0]: row[1:] for row in rows if row}


def test_each_job_is_timed_by_its_median():
    ticks = iter(np.cumsum([0, 1, 0, 20, 0, 9, 0, 30, 0, 2, 0, 10]))
    assert median_seconds([list, list], 3, clock=lambda: next(ticks)) == [2, 20]


def test_the_algebra_is_timed_for_each_call_and_beside_its_peer(capsys, monkeypatch):
    def run_and_pretend(jobs, repeats):
        ours, theirs = (job() for job in jobs)
        assert ours is None or ours.ravel().tolist() == theirs
        return [8e-6, 24e-6]

    monkeypatch.setattr(algebra, "median_seconds", run_and_pretend)
    algebra.report(count=2, side=128)
    table = table_in(capsys.readouterr().out)
    assert table["compose"] == ["4.0", "12.0", "3.0"]
    assert table["all 16,384 offsets"] == ["8.0", "24.0", "3.0"]


@needs_nvdisasm
def test_static_figures_are_those_of_the_plans(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(static, "LAYERS", ((4096, 4096),))
    monkeypatch.setattr(static, "ROWS", range(8, 65, 8))
    monkeypatch.setattr(static, "COMPILED", [("H100", "nvfp4", "bfloat16", 8)])
    static.report(plot_path=tmp_path / "fill.svg")
    assert "their mean" in (tmp_path / "fill.svg").read_text()
    printed = capsys.readouterr().out
    assert "counts, not timings" in printed
    fill = static.default_kernel(40, 4096, 4096).schedule.fill(40 * 4096**2, 132)
    assert table_in(printed)["8"][4] == f"{fill:.2f}"
    *_, kernel, per_weight, _, spills = table_in(printed)["H100"]
    assert (kernel, spills) == ("few_rows", "0")
    assert 2.4 < float(per_weight) < 2.6


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_the_checkpoint_benchmark(tmp_path, capsys):
    checkpoints.report_sizes(size=1e4, shape=(32, 128))
    la.save(tmp_path, {"up_proj.weight": np.random.default_rng(0).standard_normal((64, 256))})
    checkpoints.report_methods(str(tmp_path))
    printed = capsys.readouterr().out
    assert re.search(r"\| convert +\|.*\| [1-9]\d+ +\|$", printed, re.MULTILINE)
    assert re.search(r"nvfp4 +\| search +\| 0\.08", printed)

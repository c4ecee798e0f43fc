"""`make gpu` itself, with stand-ins for CuPy and compute-sanitizer in every process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu import run
from tests.refkernels.support import needs_nvrtc

ROOT = Path(__file__).parents[2]

CUPY = """
import pytest
from tests.gpu.small import shrink
from tests.refkernels import fake_cupy, fake_libraries

patch = pytest.MonkeyPatch()
fake_libraries.install(patch)
shrink(patch)
fake_cupy.state.mishaps = {mishaps}
"""
SANITIZER = """#!/bin/sh
echo "========= COMPUTE-SANITIZER"
shift 8
exec "$@"
"""


def make_gpu(tmp_path, target, mishaps, tests):
    (tmp_path / "cupy.py").write_text(CUPY.format(mishaps=mishaps))
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    env = os.environ | {
        "PYTHONPATH": f"{tmp_path}:{ROOT}",
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTEST_ADDOPTS": f"-k '{tests}'",
    }
    env = {name: value for name, value in env.items() if not name.startswith("PYTEST_XDIST")}
    command = ["make", target, f"PYTHON={sys.executable}", f"RESULTS={tmp_path / 'results'}"]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@needs_nvrtc
@pytest.mark.slow
def test_a_sound_run(tmp_path):
    done = make_gpu(tmp_path, "gpu", {}, "test_dequantize_anywhere and 21")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "tests passed, memcheck passed, racecheck passed, bench passed" in done.stdout
    assert sorted(path.name for path in (tmp_path / "results").iterdir()) == [
        *("bench.json", "bench.log", "bench.png", "memcheck.log", "racecheck.log"),
        *("summary.txt", "tests.log"),
    ]
    saved = json.loads((tmp_path / "results" / "bench.json").read_text())
    assert all(each["us"] for each in saved["figures"] if each["who"] == "ours")


@needs_nvrtc
@pytest.mark.slow
def test_a_hang_and_a_fault_each_cost_one_test(tmp_path):
    mishaps = {"few_rows": "fault", "many_rows": "hang"}
    done = make_gpu(tmp_path, "gpu-tests", mishaps, "test_a_call_can_be_captured_in_a_graph")
    assert done.returncode != 0
    failures = {
        line.split("[")[1].split("]")[0]: line for line in done.stdout.split("\ntests/")[1:]
    }
    assert {*failures} == {"cuda-few_rows", "cuda-many_rows"}, done.stdout
    assert "cudaErrorIllegalAddress" in failures["cuda-few_rows"]
    assert "it hung past its time limit, or crashed. The last product: Many" in done.stdout
    assert "2 failed, 0 not finished" in done.stdout


def test_what_the_machine_lacks_is_named(monkeypatch):
    monkeypatch.setattr(run, "NEEDED", {"numpy": "numpy", "not_here.at_all": "the-package"})
    with pytest.raises(SystemExit, match=r"lacks the-package\. Install"):
        run.check_the_machine()

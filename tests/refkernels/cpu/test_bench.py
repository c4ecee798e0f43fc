"""The CPU benchmark's code, at small sizes and in this process. No test depends on a time."""

import os
import re
import subprocess

import pytest

from refkernels.bench import cpu_products, ggml
from refkernels.compile import cc
from refkernels.devices.cpu.device import Cpu

pytestmark = pytest.mark.skipif(bool(Cpu().hardware.refusal), reason="no kernel runs here")


def test_every_table_has_figures_and_a_missing_peer_is_explained(monkeypatch, capsys):
    monkeypatch.delenv(ggml.VARIABLE, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(cpu_products, "_run_apart", lambda _, measure, *rest: measure(*rest))
    monkeypatch.setattr(cpu_products, "find_spec", lambda name: None)
    monkeypatch.setattr(cpu_products, "_EXPERTS", [("tiny", "mxfp4", 4, 2, 16, 64)])
    monkeypatch.setattr(cpu_products, "_HEAD", (16, 64))
    cpu_products.report(16, 128)
    out = capsys.readouterr().out
    assert "make -C build ggml" in out
    assert re.search(r"\| 256 +\| +\| +(\| [\d.]+ +){7}", out)
    assert all(re.search(rf"\| {row} +\| [\d.]+", out) for row in ("16 x 64 mxfp4", "int8", "4"))


def test_a_measurement_runs_apart_with_its_own_variables():
    assert cpu_products._run_apart({"APART": "1"}, os.getenv, "APART") == "1"
    assert "APART" not in os.environ


def test_a_wrong_folder_for_the_peer_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv(ggml.VARIABLE, str(tmp_path))
    with pytest.raises(FileNotFoundError, match="holds no libggml-cpu"):
        ggml.load(ggml.VARIABLE, "avx2")


def test_a_peer_that_was_built_for_other_instructions_is_refused(monkeypatch, tmp_path):
    has = {"avx512_vnni": 0, "avx512": 1}
    source = "".join(f"int ggml_cpu_has_{name}(void) {{ return {has[name]}; }}" for name in has)
    command = [*cc.compiler(), "-shared", "-xc", "-", "-o", tmp_path / "libggml-cpu.so"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv(ggml.VARIABLE, str(tmp_path))
    for ours in ("vnni", "avx2"):
        with pytest.raises(ValueError, match=f"built for avx512, not {ours}"):
            ggml.load(ggml.VARIABLE, ours)

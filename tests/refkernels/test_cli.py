import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from refkernels import demo
from refkernels.cli import app
from tests.refkernels.support import needs_nvrtc, normal


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def error_in(result):
    assert result.exit_code == 0, result.output
    return float(re.search(r"^error +(\S+) against", result.output, re.MULTILINE)[1])


@pytest.fixture
def model(tmp_path):
    tensors = {
        "embed_tokens.weight": normal(300, 40),
        "up\x1b[2J.weight": normal(50, 40, dtype=ml_dtypes.bfloat16),
        "down.weight": normal(8, 32, dtype=np.float32),
        "norm.weight": normal(4000),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@needs_nvrtc
def test_the_demo_times_the_cpu_and_checks_the_cuda_kernel(monkeypatch, model):
    monkeypatch.setattr(demo, "has_gpu", lambda: False)
    monkeypatch.setattr(demo, "_DEFAULT_MODEL", str(model))
    result = run("demo")
    assert error_in(result) < 1e-5
    assert result.output.count("against the float64 product") == 2
    for fact in ("so the CPU", "Layout([[", "in dense float32 NumPy", "emulator", "for sm_90"):
        assert fact in result.output


def test_the_demo_takes_a_random_weight_if_it_has_no_model(monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "has_gpu", lambda: False)
    monkeypatch.setattr(demo, "can_compile", lambda: False)
    monkeypatch.setattr(demo, "_DEFAULT_MODEL", str(tmp_path / "gone"))
    result = run("demo")
    assert error_in(result) < 1e-5
    assert "so the weight is random" in result.output


def test_the_demo_uses_a_gpu(gpu, model):
    result = run("demo", model)
    assert error_in(result) < 1e-5
    assert "the GPU" in result.output
    assert "on cuda" in result.output


def test_the_demo_falls_to_the_cpu_and_picks_a_linear_layer(monkeypatch, model):
    monkeypatch.setattr(demo, "has_gpu", lambda: False)
    monkeypatch.setattr(demo, "can_compile", lambda: False)
    result = run("demo", model.parent)
    assert error_in(result) < 1e-5
    assert "so the CPU" in result.output
    assert r"'up\x1b[2J.weight', bfloat16[50, 40]" in result.output
    assert "float32[8, 32]" in run("demo", model, "--layer", "down.weight").output


def test_a_mistake_gets_one_line(model):
    cut, empty = model.with_name("cut.bin"), model.with_name("empty")
    cut.write_bytes(model.read_bytes()[:-9])
    empty.mkdir()
    for arguments, cause in [
        ([model.with_name("gone.safetensors")], "there is no file"),
        ([cut], "is truncated, or not a safetensors file"),
        ([empty], "no float matrix"),
        ([model, "--layer", "norm.weight"], "no float matrix 'norm.weight'"),
        (["--layer", "x"], "no model is given"),
    ]:
        result = run("demo", *arguments)
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
        assert cause in result.stderr

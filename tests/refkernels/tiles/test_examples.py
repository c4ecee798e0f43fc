"""The examples against NumPy, and what their compiled code costs."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import layoutalg as la
import refkernels as rk
from layoutalg.strategies import quantized_tensors
from refkernels.bench.sass import disassemble, nvdisasm
from refkernels.compile import nvrtc
from tests.refkernels.support import BF16, F16, F32, needs_nvrtc, normal
from tests.refkernels.tiles.kernels import (
    EXAMPLES,
    assert_close,
    example,
    quantized,
    run,
    values,
)

pytestmark = needs_nvrtc
needs_nvdisasm = pytest.mark.skipif(not nvdisasm(), reason="nvdisasm is not installed")
# Nearly every draw has a stored layout of its own, and so compiles. The thorough profile takes 200.
few = settings(
    max_examples=settings().max_examples // 25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
rows, lines, blocks = st.integers(1, 40), st.integers(1, 70), st.integers(1, 10)

SWIGLU = r"""
extern "C" __global__ void swiglu(XTensor x, GateTensor gate, UpTensor up, YTensor y) {
  const auto [m, n] = y.my_tile();
  Sums g(n, m), u(n, m);
  for (K k : K()) {
    g.mma(gate(n, k), x(m, k));
    u.mma(up(n, k), x(m, k));
  }
  g.update([](float g, float u) { return g / (1 + __expf(-g)) * u; }, u);
  y(m, n) = g;
}"""


def swiglu():
    axes = {"x": "M K", "gate": "N K", "up": "N K", "y": "M N"}
    return rk.TileKernel(SWIGLU, "swiglu", tile={"M": 8, "N": 16, "K": 128}, operands=axes, out="y")


def gated(x, gate, up):
    g, u = values(x) @ values(gate).T, values(x) @ values(up).T
    return g * (1 + np.tanh(g / 2)) / 2 * u


def swiglu_operands(m=5, n=24, k=256):
    gate, up = (quantized(n, k, seed=seed).to_tile_order() for seed in (0, 1))
    return normal(m, k) / 16, gate, up


def assert_product(y, x, w):
    """Each sum is close, relative to the sizes of its own terms."""
    assert (abs(y - values(x) @ values(w).T) <= 1e-5 * abs(values(x)) @ abs(values(w)).T).all()


@few
@given(st.data(), rows, lines, blocks, st.sampled_from([F16, BF16]))
def test_matmul(card, data, m, n, k, dtype):
    x, w = normal(m, 16 * k, dtype=dtype), data.draw(quantized_tensors((n, 16 * k)))
    assert_product(run(card, example("matmul")["kernel"], (x, w), (m, n)), x, w)


@few
@given(st.data(), st.integers(1, 140), lines, blocks)
def test_the_pipelined_matmul(card, data, m, n, k):
    x, w = normal(m, 32 * k), data.draw(quantized_tensors((n, 32 * k)))
    assert_product(run(card, example("pipelined")["kernel"], (x, w), (m, n)), x, w)


@few
@given(st.data(), rows, lines, blocks)
def test_swiglu(card, data, m, n, k):
    x, (gate, up) = normal(m, 16 * k), (data.draw(quantized_tensors((n, 16 * k))) for _ in "gu")
    y = run(card, example("swiglu")["kernel"], (x, gate, up), (m, n))
    sizes = (abs(values(x)) @ abs(values(w)).T for w in (gate, up))
    assert (abs(y - gated(x, gate, up)) <= 1e-5 * np.multiply(*sizes)).all()


@few
@given(st.data(), rows, st.integers(1, 40), st.integers(1, 5), st.integers(1, 5))
def test_attention(card, data, m, s, d, e):
    q, keys = normal(m, 16 * d), data.draw(quantized_tensors((s, 16 * d)))
    held = data.draw(quantized_tensors((s, 16 * e)))
    held = replace(held, tensor_scale=np.array(held.tensor_scale.max()))  # S is contracted
    scale = 1 / max(abs(values(q) @ values(keys).T).max(), 1)
    y = run(card, example("attention")["kernel"], (q, keys, held), (m, 16 * e), 4 * scale)
    expected = example("attention")["reference"](q, keys, held, 4 * scale)
    assert abs(y - expected).max() <= 1e-3 * abs(values(held)).max()  # weights are float16


@few
@given(st.data(), rows, lines, blocks)
def test_min_sum(card, data, m, n, k):
    a, b = normal(m, 16 * k, dtype=F32) + 9, data.draw(quantized_tensors((n, 16 * k)))
    y = run(card, example("min_sum")["kernel"], (a, b), (m, n))
    assert (y == (a[:, None] + b.dequantize()).min(-1)).all()


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_has_no_index_no_mask_and_no_ptx(path):
    source = re.sub(r"//.*|const auto \[\w+, \w+\]", "", example(path.stem)["SOURCE"])
    assert not re.search(r"Idx|\[|%|\bif\b|\?|\basm\b", source)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs_as_a_script(path, capsys):
    exec(compile(path.read_text("utf-8"), path.name, "exec"), {"__name__": "__main__"})
    assert float(capsys.readouterr().out.split("largest error:")[1]) < 1e-3


@pytest.mark.sanitize
def test_the_fused_kernel_on_the_emulator_and_through_cupy(anywhere):
    anywhere.device = None  # the arrays say where
    x, gate, up = swiglu_operands()
    assert_close(run(anywhere, swiglu(), (x, gate, up), (5, 24)), gated(x, gate, up))


def test_a_plain_raw_kernel_makes_the_same_launch():
    """It compiles with CuPy's `-ftz=true`."""
    (x, gate, up), y = swiglu_operands(), np.empty((5, 24), F32)
    launch = swiglu().plan(x, gate, up, y)
    raw = rk.emulator.RawKernel(launch.source, launch.name)
    report = raw(launch.grid, launch.block, launch.args, shared_mem=launch.shared_mem)
    assert_close(y, gated(x, gate, up))
    assert report.bank_conflicts == 0


@pytest.mark.sanitize
def test_the_pipelined_matmul_wraps_its_ring(card):
    x, w = normal(130, 256), la.quantize(normal(64, 256))
    assert_product(run(card, example("pipelined")["kernel"], (x, w), (130, 64)), x, w)


def test_a_new_size_compiles_nothing(card, monkeypatch):
    kernel = swiglu()
    run(card, kernel, swiglu_operands(), (5, 24))
    misses = nvrtc._cached.cache_info().misses
    for m, n, k in (1, 8, 128), (13, 72, 416):
        x, gate, up = swiglu_operands(m, n, k)
        assert_close(run(card, kernel, (x, gate, up), (m, n)), gated(x, gate, up))
    assert nvrtc._cached.cache_info().misses == misses


@needs_nvdisasm
def test_the_fused_loop_takes_at_most_3_3_instructions_a_weight():
    sass = disassemble(swiglu().plan(*swiglu_operands(), np.empty((5, 24), F32)).cubin)
    weights = 8 * sum("HMMA" in instruction for instruction in sass.inner_loop)
    assert (weights, sass.spills) == (128, 0)
    assert len(sass.inner_loop) / weights <= 3.3


@needs_nvdisasm
def test_the_pipelined_matmul_leaves_a_product_running():
    """`compile_source` itself refuses a kernel in which the assembler has serialised wgmma."""
    kernel, y = example("pipelined")["kernel"], np.empty((8, 64), F32)
    operands = normal(8, 256), la.quantize(normal(64, 256)), y
    sass = disassemble(kernel.plan(*operands).cubin)
    waits = [text for text in sass.inner_loop if text.startswith("WARPGROUP.DEPBAR")]
    assert {text.split()[-1] for text in waits} == {"0x1"}
    assert (sass.spills, kernel(*operands).bank_conflicts) == (0, 0)

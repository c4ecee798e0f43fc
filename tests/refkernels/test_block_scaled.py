"""NVFP4 by NVFP4 on sm_120's own instruction."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import layoutalg as la
import refkernels as rk
from refkernels.bench.sass import disassemble, nvdisasm
from refkernels.dispatch import calls
from refkernels.kernels.tiles.streams import LOADERS
from tests.refkernels.support import (
    BF16,
    F32,
    Place,
    emulate,
    needs_nvrtc,
    normal,
    reference,
    weights,
)

W = rk.placeholder((8192, 8192), "nvfp4", tile=(128, 8))


@pytest.fixture
def blackwell(card):
    place = card if card.cupy else Place("emulator:sm_120")
    q = place.put(weights(8, 256))
    if "block_scaled for" not in str(rk.plan(q, q.T, device=place.device)):
        pytest.skip("this card has no block-scaled mma")
    return place


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """So that a small product gives an emulated block several tiles, and parts of tiles."""
    device = rk.devices.resolve("emulator:sm_120", {})
    monkeypatch.setattr(device, "hardware", replace(device.hardware, multiprocessors=2))
    calls.forget_plans()
    yield
    calls.forget_plans()


def check(place, a, b, strategy=None):
    """`a @ b.T`, with nothing written around it. Gives the product."""
    around = place.put(np.full((a.shape[0] + 2, b.shape[0] + 4), -7, F32))
    operands, options = (place.put(a), place.put(b).T), {"strategy": strategy}
    rk.matmul(*operands, out=around[1:-1, 2:-2], device=place.device, **options)
    y = place.get(around)
    product = y[1:-1, 2:-2].copy()
    place.assert_close(product, reference(a, b.T), a.shape[1])
    y[1:-1, 2:-2] = -7
    assert (y == -7).all()
    return product


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("m", "n", "k", "tile", "rows", "ways"),
    [
        (260, 100, 768, (128, 8), 128, 1),  # the ring wraps inside a tile, and between tiles
        (3, 300, 768, None, 16, 2),  # the last tile is split
        (150, 20, 330, (128, 8), 32, 1),  # the right operand is the smaller; cp.async for scales
        (50, 70, 576, None, 64, 2),  # scales come four bytes at a time
    ],
)
def test_each_tile_in_any_order_of_blocks(
    blackwell, few_multiprocessors, m, n, k, tile, rows, ways
):
    a, b, pinned = weights(m, k, tile), weights(n, k, tile), rk.BlockScaled(rows=rows, ways=ways)
    product = check(blackwell, a, b, pinned)
    if ways > 1:
        with rk.emulator.shuffled(3):
            assert np.array_equal(check(blackwell, a, b, pinned), product)


@pytest.mark.slow
@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_shape_and_split(blackwell, few_multiprocessors, data):
    m, n = (data.draw(st.integers(1, 300)) for _ in "mn")
    k = 64 * data.draw(st.integers(1, 24))
    a, b = (weights(lines, k, data.draw(st.sampled_from([None, (128, 8)]))) for lines in (m, n))
    served = [each for each in rk.BlockScaled._every() if each.ways <= -(-k // 256)]
    with rk.emulator.shuffled(data.draw(st.integers(0, 9))):
        check(blackwell, a, b, data.draw(st.sampled_from([None, *served])))


def test_scales_for_each_line_a_bias_and_a_narrow_output(blackwell):
    a, b, bias = weights(5, 256, None), weights(40, 256), normal(40, dtype=BF16)
    a = replace(a, tensor_scale=np.arange(1, 6, dtype=F32)[:, None] / 64)
    b = replace(b, tensor_scale=np.arange(1, 41, dtype=F32)[:, None] * 99, divides=True)
    y, expected = blackwell.linear(a, b, bias, out_dtype=BF16), reference(a, b.T) + bias
    assert np.allclose(y.astype(float), expected, rtol=2**-8, atol=1e-5 * abs(expected).max())


def test_a_stack_of_weights_under_broadcast_rows(blackwell):
    a, b = la.quantize(normal(2, 1, 3, 256)), la.quantize(normal(3, 9, 256)).to_tile_order()
    assert isinstance(rk.plan(a, b.T, device="RTX 5090").strategy, rk.BlockScaled)
    blackwell.assert_close(blackwell.matmul(a, b.T), reference(a, b.T), 256)


@pytest.mark.parametrize("loader", LOADERS)
def test_the_staged_kernels_leaf(blackwell, loader):
    a, b = weights(37, 330), weights(75, 330)
    b = replace(b, tensor_scale=np.arange(1, 76, dtype=F32)[:, None], divides=True)
    blueprint = rk.Staged(leaf="block_scaled", loader=loader, tile="min")
    check(blackwell, a, b, blueprint)
    with pytest.raises(rk.MatmulError, match="needs sm_120 or sm_121, and this is sm_90"):
        rk.plan(a, b.T, strategy=blueprint, device="H100")


@pytest.mark.parametrize(("k", "tile"), [(48, None), (128, (64, 8))])
def test_what_tma_cannot_read_takes_the_same_instruction_in_the_staged_kernel(k, tile):
    q = rk.placeholder((24, k), "nvfp4", tile=tile)
    for strategy in (None, "block_scaled"):
        plan = rk.plan(q, q.T, strategy=strategy, device="RTX 5090")
        assert plan.strategy.leaf == "block_scaled"
        assert "TMA" in str(plan)
    with pytest.raises(rk.MatmulError, match="declined: TMA"):
        rk.plan(q, q.T, strategy=rk.BlockScaled(), device="RTX 5090")


@pytest.mark.parametrize(("shape", "rows"), [((1,), 16), ((8, 4), 32), ((4096,), 128)])
def test_it_is_the_default_and_few_rows_split_k(shape, rows):
    plan = rk.plan(rk.placeholder((*shape, 8192), "nvfp4"), W.T, device="RTX 5090")
    (kernel,) = plan.kernels
    assert (plan.strategy.rows, kernel.grid) == (rows, (170,))
    assert rows == 128 or (plan.strategy.ways > 1 and "A is the right operand" in str(plan))


def test_the_roofline_takes_the_rate_of_the_instruction():
    for strategy, rate in (("block_scaled", 1680e12), ("decode_first", 210e12)):
        plan = rk.plan(W, W.T, strategy=strategy, device="RTX 5090")
        assert f"roofline: {2e6 * 8192**3 / rate:,.2f} us" in str(plan)


@needs_nvrtc
@pytest.mark.skipif(not nvdisasm(), reason="nvdisasm is not installed")
@pytest.mark.parametrize(
    "rows", [16, 128, *(pytest.param(rows, marks=pytest.mark.slow) for rows in (32, 64))]
)
def test_the_loop_is_lean(rows):
    """A NOP only fills the wait for the tensor core, and their number varies with the registers."""
    x, w, y = weights(rows, 512), weights(128, 512).T, np.empty((rows, 128), F32)
    plan = rk.plan(x, w, out=y, strategy=rk.BlockScaled(rows=rows), device="emulator:sm_120")
    (kernel,) = plan.kernels
    sass = disassemble(kernel.cubin)
    work = [text for text in sass.inner_loop if text != "NOP"]
    mmas = sum("MMA" in text for text in work)
    assert (emulate(plan, x, w, y).bank_conflicts, sass.spills) == (0, 0)
    assert len(work) - mmas <= (2.25 if rows == 16 else 2) * mmas
    assert re.search(r"; [468] stages", str(kernel))

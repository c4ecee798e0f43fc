"""Known faults of quantized matmuls, ruled out for every strategy, on the emulator and a GPU."""

from itertools import product

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import layoutalg as la
import refkernels as rk
from refkernels.kernels.cuda.few_rows.choices import SPLITS
from refkernels.problem.accuracy import relative_error
from tests import oracle
from tests.refkernels.support import (
    BF16,
    F16,
    F32,
    ROUTES,
    Place,
    needs_nvrtc,
    normal,
    reference,
    weights,
)

both_types = pytest.mark.parametrize("dtype", [F16, BF16], ids=str)


@pytest.fixture(params=ROUTES)
def strategy(request, card):
    card.require(request.param)
    return request.param


@both_types
@pytest.mark.sampled(3)
def test_small_scales_do_not_vanish(card, strategy, dtype):
    packed = np.tile(np.uint8([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]), (128, 2))
    scales = np.minimum(np.arange(128), 0x7E).astype(np.uint8)[:, None] * np.uint8([1, 1])
    scales[:, 1] = scales[::-1, 0]
    q = la.QuantizedTensor.from_packed(packed, scales, 1).to_tile_order()
    y = card.linear(np.eye(32, dtype=dtype), q, strategy=strategy)
    assert np.array_equal(y.astype(float), oracle.decode(packed, scales).T)


@both_types
@pytest.mark.sampled(3)
def test_every_code_decodes_in_every_place_of_a_step(card, strategy, dtype):
    packed = np.random.default_rng(0).integers(0, 256, (256, 64), np.uint8)
    q = la.QuantizedTensor.from_packed(packed, np.full((256, 8), 0x38, np.uint8), 1)
    assert all(len(set(column)) == 16 for column in q.codes().T)
    y = card.linear(np.eye(128, dtype=dtype), q, strategy=strategy)
    assert np.array_equal(y, q.dequantize().T.astype(dtype))


@pytest.mark.parametrize(
    "pinned",
    [
        rk.FewRows(warps=4, blocks=2),
        rk.ManyRows(rows=16, lines=128, blocks=4),
        "decode_first",
        "floor",
    ],
    ids=str,
)
@pytest.mark.parametrize("divides", [False, True])
@pytest.mark.sampled(3)
def test_no_sum_is_narrowed_before_the_tensor_scale(card, pinned, divides):
    card.require(pinned)
    largest = np.full((8, 512), 0x77, np.uint8), np.full((8, 64), 0x7E, np.uint8)
    q = la.QuantizedTensor.from_packed(*largest, 2.0 ** (14 if divides else -14), divides=divides)
    assert (
        card.linear(np.full((2, 1024), 64, F16), q.to_tile_order(), strategy=pinned) == 10752
    ).all()


@pytest.mark.parametrize(
    ("n", "k"),
    [
        pytest.param(n, k, marks=[pytest.mark.sanitize] * (k == 464 and n == 24))
        for n in (5, 24, 160)
        for k in (48, 464, 576)
    ],
)
@pytest.mark.sampled(11)
def test_sizes_off_the_tile(card, strategy, n, k):
    orders = [(128, 8), None] if strategy == "few_rows" else [(128, 8)]
    sizes = (1, 9, 17, 33) if card.cupy else (33,)
    for m, tile in product(sizes, orders):
        q = weights(n, k, tile)
        around_x, around_y = np.full((m + 2, k + 16), np.nan, F16), np.full((m + 2, n + 2), -7, F32)
        x = around_x[1:-1, 8:-8] = normal(m, k)
        around_y, inputs = card.put(around_y), card.put(around_x)[1:-1, 8:-8]
        rk.linear(
            inputs, card.put(q), out=around_y[1:-1, 1:-1], strategy=strategy, device=card.device
        )
        y = card.get(around_y)
        card.assert_close(y[1:-1, 1:-1], reference(x, q.T), k)
        y[1:-1, 1:-1] = -7
        assert (y == -7).all()


def test_a_partial_block_reads_no_x_past_k(card, strategy):
    x, q = np.full((3, 32), np.nan, F16), weights(5, 21)
    x[:, :21] = normal(3, 21)
    y = card.linear(card.put(x)[:, :21], q, out_dtype=F32, strategy=strategy)
    card.assert_close(y, reference(x[:, :21], q.T), 21)


@pytest.mark.sampled(2)
def test_the_same_plan_gives_the_same_bits(card, strategy):
    x, q = normal(8, 1024, dtype=BF16), weights(64, 1024)
    assert (
        len({card.linear(x, q, out_dtype=F32, strategy=strategy).tobytes() for _ in range(2)}) == 1
    )


@pytest.mark.sampled(4)
def test_the_cpus_stored_layout_is_multiplied_or_declined(card, strategy):
    x, q = normal(5, 128), rk.repack(weights(40, 128), device="cpu")
    if strategy == "many_rows":
        with pytest.raises(rk.MatmulError, match=r"many_rows declined: TMA.*rk\.repack"):
            card.check(x, q, strategy=strategy)
    else:
        card.check(x, q, strategy=strategy)


def test_the_cpus_stored_layout_is_repacked_on_the_gpu(gpu):
    x, q = normal(5, 128), weights(40, 128)
    there = rk.repack(gpu.put(rk.repack(q, device="cpu")))
    assert (there.device, there.layout) == ("cuda", q.layout)
    gpu.assert_close(rk.linear(gpu.put(x), there, out_dtype=F32).get(), reference(x, q.T), 128)


def test_bias_per_line_scales_and_accumulation(card, strategy):
    rows, x, bias = weights(40, 128, None), normal(5, 128), normal(40, dtype=BF16)
    q = la.QuantizedTensor.from_packed(
        rows.packed, rows.scales, np.arange(1, 41) * 99, divides=True
    )
    y = card.linear(x, q, bias, out_dtype=F32, strategy=strategy)
    card.assert_close(y, reference(x, q.T) + bias.astype(float), 128)
    total = card.matmul(q, x.T, out=card.put(y.T.copy()), accumulate=True, strategy=strategy)
    card.assert_close(total, y.T + reference(q, x.T), 128)


@needs_nvrtc
@pytest.mark.parametrize("pinned", [None, "floor"])
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_the_oldest_card(pinned, dtype):
    x, q = normal(5, 48, dtype=dtype), weights(9, 48)
    y = Place("emulator:sm_75").linear(x, q, strategy=pinned)
    assert relative_error(y, reference(x, q.T)) < {F16: 5e-4, BF16: 4e-3, F32: 1e-6}[dtype]


tiles = st.sampled_from([(128, 8), (128, 8), None, (64, 8), (64, 1), (32, 4), (48, 3)])


@st.composite
def operands(draw, shape, dtypes, quantized):
    """An array or a tensor of this shape, in some stored order."""
    if not quantized:
        array = normal(*shape, dtype=draw(dtypes))
        return np.asfortranarray(array) if draw(st.integers(0, 3)) == 3 else array
    axis = draw(st.sampled_from([quantized] * 4 + list(range(len(shape)))))
    q = la.quantize(normal(*shape, dtype=F32), axis=axis if len(shape) > 1 else 0, pad=True)
    tile = draw(tiles)
    return q.to_tile_order(tile) if tile and len(shape) > 1 else q


@pytest.mark.parametrize("examples", [6, pytest.param(40, marks=pytest.mark.slow)])
def test_any_product_under_any_strategy(card, examples):
    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def holds(data):
        check_a_drawn_product(card, data)

    holds()


def check_a_drawn_product(card, data):
    m, n, k = (data.draw(st.integers(1, most)) for most in (70, 140, 200))
    batches = st.sampled_from([(), (), (), (1,), (3,), (2, 1), (2, 3)])
    a_shape = data.draw(st.just((k,)) | batches.map(lambda batch: (*batch, m, k)))
    b_shape = data.draw(batches.map(lambda batch: (*batch, k, n)) | st.just((k,)))
    dtypes = st.sampled_from([F16, BF16, F16, BF16, F32])
    sides = data.draw(st.sampled_from(["b", "b", "b", "a", "ab", ""]))
    a = data.draw(operands(a_shape, dtypes, -1 * ("a" in sides)))
    b = data.draw(operands(b_shape, dtypes, -2 * ("b" in sides)))
    blueprints = st.sampled_from(SPLITS) | st.sampled_from(rk.ManyRows._every())
    pinned = data.draw(st.none() | st.sampled_from(rk.strategy_names()) | blueprints)
    try:
        y = card.matmul(a, b, out_dtype=F32, strategy=pinned)
    except rk.MatmulError as error:
        assume(pinned in (None, "floor", "decode_first") or "declined" not in str(error))
        raise
    size = reference(
        *(abs(x.dequantize() if isinstance(x, la.QuantizedTensor) else x) for x in (a, b))
    )
    assert y.shape == size.shape
    assert (abs(y - reference(a, b)) <= 1e-5 * size).all()

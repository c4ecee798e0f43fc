"""The C kernels on each instruction set. Every buffer ends at a page that cannot be read."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.array_utils import byte_bounds

import layoutalg as la
import refkernels as rk
from layoutalg.quant.codecs import SCALES
from refkernels.problem.accuracy import relative_error
from tests.refkernels.support import BF16, F16, F32, grouped_reference, normal, reference

KERNELS = ("few_rows", "many_rows")
DTYPES = st.sampled_from([F32, F16, BF16])
ROUNDING = {F32: 0, F16: 2.0**-10, BF16: 2.0**-7}
EXAMPLES = settings(max_examples=settings().max_examples // 5)


def guarded(array):
    """A copy with the same strides, whose last byte is the last that can be read."""
    low, high = byte_bounds(array)
    room = -(-(high - low) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(pages.ctypes.data + room)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    first = room - high + array.ctypes.data
    copy = np.ndarray(array.shape, array.dtype, pages, first, array.strides)
    copy[...] = array
    return copy


@st.composite
def floats(draw, *shape):
    """In either order, with some dims stepped or reversed."""
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    whole = normal(*(n * abs(step) for n, step in zip(shape, steps, strict=True)), dtype=F32)
    whole = whole.astype(draw(DTYPES), order=draw(st.sampled_from("CCF")))
    return guarded(whole[tuple(slice(None, None, step) for step in steps)])


@st.composite
def quantized(draw, *batch):
    scheme = draw(st.sampled_from(["nvfp4", "mxfp4"]))
    n = draw(st.integers(1, 60) | st.integers(190, 400))
    k = draw(st.integers(1, 140) | st.sampled_from([256, 384, 576, 1000]))
    random = np.random.default_rng([n, k])
    w = random.standard_normal((*batch, n, k)) * 2.0 ** random.integers(-3, 3, (*batch, n, k))
    q = la.quantize(w, scheme=scheme, pad=True)
    if scheme == "nvfp4":
        shape = draw(st.sampled_from([(), (*batch, 1, 1), (*batch, n, 1)]))
        factor = np.asarray(random.uniform(0.5, 2, shape) / 256, F32)
        divides = draw(st.booleans())
        q = replace(q, tensor_scale=np.asarray(1 / factor if divides else factor), divides=divides)
    tiles = st.tuples(st.integers(1, 9).map(q.scheme.block_size.__mul__), st.integers(1, 17))
    if tile := draw(st.sampled_from([None, None, (128, 8), (256, 4)]) | tiles):
        q = q.to_tile_order(tile)
    buffers = ("packed", "scales", "tensor_scale")
    return replace(q, **{name: guarded(getattr(q, name)) for name in buffers})


def assert_close(y, expected):
    assert y.shape == expected.shape
    assert relative_error(y, expected) <= 1e-5 + ROUNDING[y.dtype]


@EXAMPLES
@given(st.data(), quantized(), st.integers(1, 20) | st.sampled_from([33, 70, 257]))
def test_linear_is_the_float64_product(device, data, q, m):
    n, k = q.shape
    m = min(m, 4_000_000 // (n * k))  # which keeps qemu quick
    x, bias = data.draw(floats(m, k)), data.draw(st.none() | floats(n))
    strategy, out = data.draw(st.sampled_from(KERNELS)), data.draw(floats(m, n))
    expected = reference(x, q.T) + (0 if bias is None else bias.astype(np.float64))
    assert_close(rk.linear(x, q, bias, out=out, strategy=strategy, device=device), expected)
    assert_close(rk.linear(x, q, bias, out_dtype=F32, strategy=strategy, device=device), expected)


@EXAMPLES
@given(st.data(), st.sampled_from([(), (3,), (2, 1)]), st.sampled_from([(), (3,), (2, 3)]))
def test_batches_broadcast_with_the_weights_on_either_side(device, data, stack, batch):
    q, m = data.draw(quantized(*stack)), data.draw(st.integers(1, 10))
    if data.draw(st.booleans()):
        a, b = data.draw(floats(*batch, m, q.shape[-1])), q.T
    else:
        a, b = q, data.draw(floats(*batch, q.shape[-1], m))
    product = reference(a, b)
    out, strategy = data.draw(floats(*product.shape)), data.draw(st.sampled_from(KERNELS))
    expected = product + out.astype(np.float64)
    rk.matmul(a, b, out=out, accumulate=True, strategy=strategy, device=device)
    assert_close(out, expected)


@EXAMPLES
@given(st.data(), st.integers(1, 5), st.integers(1, 12) | st.just(150), st.integers(1, 3))
def test_grouped_linear_is_the_float64_product(device, data, experts, tokens, top_k):
    q = data.draw(quantized(experts))
    _, n, k = q.shape
    tokens = min(tokens, 2_000_000 // (n * k))
    x = data.draw(floats(tokens, k) | floats(tokens, top_k, k))
    low, high = data.draw(st.sampled_from([(0, experts), (-2, experts + 2), (0, 1)]))
    ids = guarded(np.random.default_rng(n).integers(low, high, (top_k, tokens), np.int32).T)
    bias, mix = (data.draw(st.none() | floats(*shape)) for shape in ((experts, n), ids.shape))
    expected = grouped_reference(x, q, ids, bias, mix)
    out, strategy = data.draw(floats(*expected.shape)), data.draw(st.sampled_from(KERNELS))
    rk.grouped_linear(x, q, ids, bias, mix=mix, out=out, strategy=strategy, device=device)
    assert_close(out, expected)


@pytest.mark.parametrize("strategy", KERNELS)
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_every_code_under_every_scale_is_exact_in_every_lane(device, scheme, strategy):
    described = la.Scheme.named(scheme)
    count = len(SCALES[described.block_scale]) - 2 * (scheme == "mxfp4")  # 6 * 2^126 overflows
    k = 32
    line, place = np.ogrid[: 16 * count, :k]
    codes = ((line + place) % 16).astype(np.uint8)
    scales = ((line // 16 + place[:, : k // described.block_size]) % count).astype(np.uint8)
    q = la.QuantizedTensor.from_packed(codes[:, ::2] | codes[:, 1::2] << 4, scales, scheme=scheme)
    y = rk.linear(np.eye(k, dtype=F32), q, strategy=strategy, device=device)
    assert (y == q.dequantize().T).all()


@pytest.mark.parametrize("strategy", KERNELS)
def test_x_keeps_every_bit_and_a_nan_stays_in_its_row(device, strategy):
    q = la.QuantizedTensor.from_packed(np.uint8([[2] + [0] * 7]), np.uint8([[0x38]]))
    x = np.zeros((6, 16), F32)
    x[:, 0] = 1 + 2.0**-23, np.inf, 1e-42, np.nan, -1e30, 1 / 3
    y = rk.linear(x, q, strategy=strategy, device=device)
    assert np.array_equal(y[:, 0], x[:, 0], equal_nan=True)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_results_round_as_numpy_rounds(device, dtype):
    ties = 1 + np.arange(1, 9) * 2.0 ** np.c_[[-8, -11]]
    bias = np.float32([*ties.ravel(), 65519, 65520, 3.4e38, -np.inf, 1e-7, 1e-40, np.nan])
    bias = np.append(bias, np.uint32([0x7FFFFFFF, 0x7F800001]).view(F32))
    q = la.quantize(np.zeros((len(bias), 16)))
    y = rk.linear(np.zeros(16, dtype), q, bias, device=device)
    with np.errstate(all="ignore"):
        assert np.array_equal(y.astype(F32), bias.astype(dtype).astype(F32), equal_nan=True)


def test_gpt_oss_is_read_in_place_with_its_biases(device):
    random = np.random.default_rng(0)
    codes, scales = (random.integers(*limits, np.uint8) for limits in
                     ((0, 256, (3, 50, 1440)), (120, 130, (3, 50, 90))))  # fmt: skip
    q = la.QuantizedTensor.from_packed(guarded(codes), guarded(scales), scheme="mxfp4")
    x, bias = normal(7, 2880, dtype=BF16), normal(3, 50, dtype=BF16)
    ids = np.int32([[2, t % 2] for t in range(7)])
    y = rk.grouped_linear(x, q, ids, bias, out_dtype=F32, device=device)
    assert_close(y, grouped_reference(x, q, ids, bias))


def test_named_axes_are_read_where_they_lie(device):
    x, q = normal(36, 5, 16, dtype=F32), la.quantize(normal(20, 576)).to_tile_order()
    y = rk.contract("KB M KI, N (KB KI) -> N M", x, q, strategy="many_rows", device=device)
    assert_close(y, reference(x.swapaxes(0, 1).reshape(5, 576), q.T).T)

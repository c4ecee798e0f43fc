"""The C kernels on each instruction set. Every buffer ends at a page that cannot be read."""

import ctypes
import mmap
from dataclasses import replace
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.lib.array_utils import byte_bounds

import layoutalg as la
import refkernels as rk
from layoutalg.quant.codecs import E2M1, SCALES
from refkernels.devices.cpu.device import Cpu
from refkernels.kernels.cpu.instructions import INSTRUCTION_SETS
from refkernels.problem.accuracy import relative_error
from tests.refkernels.support import BF16, F16, F32, grouped_reference, normal, reference, stacked

NATIVE = Cpu().hardware.name or "neon"
STRATEGIES = st.sampled_from([None, "few_rows", "many_rows"])
DTYPES = st.sampled_from([F32, F16, BF16])
ROUNDING = {F32: 2.0**-23, F16: 2.0**-10, BF16: 2.0**-7}
EXAMPLES = settings(
    max_examples=settings().max_examples // 10,
    suppress_health_check=[*settings().suppress_health_check, HealthCheck.function_scoped_fixture],
)
# Each of these is a binary that takes seconds to compile. An instruction set with a dot product
# shares all other code with the one that lacks it, so a few of their binaries stand for the rest.
BY_DEFAULT = {
    None: ["vnni nvfp4", "vnni mxfp4", "avx2 nvfp4", "dotprod mxfp4"],
    "int8": ["vnni nvfp4", "avx2 mxfp4", "avx512 mxfp4", "dotprod nvfp4"],
}


def for_each_binary(*rounded_to):
    cases = [
        pytest.param(
            *case, marks=() if " ".join(case[:2]) in BY_DEFAULT[case[2]] else pytest.mark.slow
        )
        for case in product(INSTRUCTION_SETS, ["nvfp4", "mxfp4"], rounded_to)
        if case[::2] != ("neon", "int8")
    ]
    return pytest.mark.parametrize(("isa_name", "scheme", "activations"), cases)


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
def quantized(draw, scheme, *batch):
    n = draw(st.integers(1, 70) | st.integers(250, 330))
    k = draw(st.integers(1, 140) | st.sampled_from([256, 576, 1000]))
    random = np.random.default_rng([n, k])
    w = random.standard_normal((*batch, n, k)) * 2.0 ** random.integers(-3, 3, (*batch, n, k))
    q = la.quantize(w, scheme=scheme, pad=True)
    if scheme == "nvfp4":
        shape = draw(st.sampled_from([(), (*batch, 1, 1), (*batch, n, 1)]))
        factor = np.asarray(random.uniform(0.5, 2, shape) / 256, F32)
        divides = draw(st.booleans())
        q = replace(q, tensor_scale=np.asarray(1 / factor if divides else factor), divides=divides)
    tiles = st.tuples(st.integers(1, 9).map(q.scheme.block_size.__mul__), st.integers(1, 17))
    order = draw(st.sampled_from(["repacked", "repacked", None, (128, 8)]) | tiles)
    return guard_buffers(store_in(order, q))


def store_in(order, q):
    return rk.repack(q) if order == "repacked" else q.to_tile_order(order) if order else q


def guard_buffers(q):
    buffers = ("packed", "scales", "tensor_scale")
    return replace(q, **{name: guarded(getattr(q, name)) for name in buffers})


def round_x(x, activations):
    """With int8, each 16 values share a factor: their largest over 127, rounded up to 11 bits."""
    if activations is None:
        return x
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 16)]
    steps = np.pad(x.astype(F32), padding).reshape(*x.shape[:-1], -1, 16)
    mantissas, exponents = np.frexp(abs(steps).max(-1, keepdims=True) / np.float32(127))
    factors = np.ldexp(np.ceil(mantissas * 2**11), exponents - 11)
    rounded = np.rint(steps / np.where(factors, factors, 1)) * factors
    return rounded.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


def in_float64(q):
    """`dequantize` would round, and overflow."""
    rows = q.to_rows()
    scales = SCALES[q.scheme.block_scale][rows.scales].astype(float).repeat(q.scheme.block_size, -1)
    values = E2M1[rows.codes()] * scales[..., : q.shape[-1]]
    return values / q.tensor_scale if q.divides else values * q.tensor_scale


def assert_exact(y, a, b, added=0.0):
    """Each element is within 1e-5 of the summed magnitudes of its products, and y's rounding."""
    a, b, added = (np.asarray(each, np.float64) for each in (a, b, added))
    expected = a @ b + added
    assert y.shape == expected.shape
    allowed = 1e-5 * (abs(a) @ abs(b)) + ROUNDING[y.dtype] * (abs(expected) + abs(added))
    allowed += float(ml_dtypes.finfo(y.dtype).smallest_subnormal)
    assert (abs(y.astype(np.float64) - expected) <= allowed).all()


@for_each_binary(None, "int8")
@EXAMPLES
@given(data=st.data(), m=st.integers(1, 20) | st.sampled_from([33, 70, 257]))
def test_linear_is_the_float64_product(device, scheme, activations, data, m):
    q = data.draw(quantized(scheme))
    n, k = q.shape
    bias = data.draw(st.none() | floats(n))
    options = {"activations": activations, "strategy": data.draw(STRATEGIES), "device": device}
    for rows in (1, min(m, 2_000_000 // (n * k))):  # which keeps qemu quick
        x, out = data.draw(floats(rows, k)), data.draw(floats(rows, n))
        rk.linear(x, q, bias, out=out, **options)
        assert_exact(out, round_x(x, activations), in_float64(q).T, 0 if bias is None else bias)


@for_each_binary(None, "int8")
@pytest.mark.parametrize("order", ["repacked", None, (128, 8), (96, 3)])
def test_every_number_of_rows_in_every_order(device, scheme, activations, order):
    """A stack gives each expert its own number of rows, so one call runs every kernel's tiles."""
    counts = [*range(1, 14), 66]
    q = guard_buffers(store_in(order, stacked(len(counts), 70, 600, scheme)))
    x, offsets = normal(sum(counts), 600, dtype=F32), np.cumsum([0, *counts], dtype=np.int32)
    y = rk.grouped_linear(x, q, offsets=offsets, activations=activations, device=device)
    for w, start, end in zip(in_float64(q), offsets, offsets[1:], strict=False):
        assert_exact(y[start:end], round_x(x[start:end], activations), w.T)


@for_each_binary(None)
@EXAMPLES
@given(
    data=st.data(),
    stack=st.sampled_from([(), (3,), (2, 1)]),
    batch=st.sampled_from([(), (3,), (2, 3)]),
)
def test_batches_broadcast_with_the_weights_on_either_side(
    device, scheme, activations, data, stack, batch
):
    q, m = data.draw(quantized(scheme, *stack)), data.draw(st.integers(1, 7))
    x = data.draw(floats(*batch, m, q.shape[-1]))
    a, b, wide = x, q.T, (x, in_float64(q).mT)
    if data.draw(st.booleans()):
        a, b, wide = q, x.mT, (in_float64(q), x.mT)
    out = data.draw(floats(*reference(a, b).shape))
    held = out.copy()
    rk.matmul(a, b, out=out, accumulate=True, strategy=data.draw(STRATEGIES), device=device)
    assert_exact(out, *wide, held)


@pytest.mark.parametrize("isa_name", [NATIVE])
@EXAMPLES
@given(data=st.data(), tokens=st.integers(1, 12) | st.just(150), top_k=st.integers(1, 3))
def test_grouped_linear_is_the_float64_product(device, data, tokens, top_k):
    experts, activations = data.draw(st.integers(1, 5)), data.draw(st.sampled_from([None, "int8"]))
    q = data.draw(quantized("nvfp4", experts))
    _, n, k = q.shape
    x = data.draw(floats(tokens, k) | floats(tokens, top_k, k))
    low, high = data.draw(st.sampled_from([(0, experts), (-2, experts + 2), (0, 1)]))
    ids = guarded(np.random.default_rng(n).integers(low, high, (top_k, tokens), np.int32).T)
    bias, mix = (data.draw(st.none() | floats(*shape)) for shape in ((experts, n), ids.shape))
    expected = grouped_reference(round_x(x, activations), q, ids, bias, mix)
    out, strategy = data.draw(floats(*expected.shape)), data.draw(STRATEGIES)
    options = {"activations": activations, "strategy": strategy, "device": device}
    rk.grouped_linear(x, q, ids, bias, mix=mix, out=out, **options)
    assert relative_error(out, expected) <= 1e-5 + ROUNDING[out.dtype]


def multiply_by_each_kernel(x, q, **options):
    """The product of a few rows as each kernel gives it. Batches of one row take those for one."""
    if not options.get("activations"):
        with np.errstate(invalid="ignore"):
            y = rk.linear(x, q, strategy="floor")
        yield y
    yield rk.linear(x, q, strategy="many_rows", **options)
    yield rk.linear(x, rk.repack(q), strategy="few_rows", **options)
    for stored in (q, rk.repack(q)):
        stack, ids = la.stack([stored] * len(x)), np.arange(len(x), dtype=np.int32)[:, None]
        yield rk.grouped_linear(x, stack, ids, **options)[:, 0]


@for_each_binary(None)
def test_every_code_under_every_scale_is_exact_in_every_lane(device, scheme, activations):
    described = la.Scheme.named(scheme)
    count = len(SCALES[described.block_scale]) - 2 * (scheme == "mxfp4")  # 6 * 2^126 overflows
    line, place = np.ogrid[: 2 * count, :32]
    codes = ((line + place) % 16).astype(np.uint8)
    scales = ((line // 2 + place[:, : 32 // described.block_size]) % count).astype(np.uint8)
    q = la.QuantizedTensor.from_packed(codes[:, ::2] | codes[:, 1::2] << 4, scales, scheme=scheme)
    for y in multiply_by_each_kernel(np.eye(32, dtype=F32), q, device=device):
        assert (y == q.dequantize().T).all()


@for_each_binary(None)
def test_a_small_value_counts_beside_a_large_one_that_meets_zeros(device, scheme, activations):
    """Each line picks one value of x, so every value must be held by itself."""
    random = np.random.default_rng(0)
    spreads = np.c_[[0, 1, 2, 3, 5, 8, 20]]
    x = random.standard_normal((7, 256)) * 2.0 ** (spreads * random.uniform(-4, 4, (7, 256)))
    q = la.quantize(np.eye(256), scheme)
    for y in multiply_by_each_kernel(x.astype(F32), q, device=device):
        assert_exact(y, x.astype(F32), in_float64(q).T)


@for_each_binary(None, "int8")
@pytest.mark.parametrize(("x_size", "w_size"), [(2.0**125, 2.0**-20), (2.0**-140, 2.0**100)])
def test_any_finite_x_gives_a_result_that_float32_holds(
    device, scheme, activations, x_size, w_size
):
    x = (normal(3, 80, dtype=F32) * np.float32(x_size)).astype(F32)
    q = la.quantize(normal(20, 80, dtype=F32) * np.float32(w_size), scheme, pad=True)
    for y in multiply_by_each_kernel(x, q, activations=activations, device=device):
        if activations:
            assert relative_error(y, x.astype(float) @ in_float64(q).T) < 0.02
        else:
            assert_exact(y, x, in_float64(q).T)


@for_each_binary(None)
def test_rounding_errors_do_not_add_up_along_k(device, scheme, activations):
    """The last row's products are subnormal, and their sum is not."""
    x = np.float32([[0.1], [1 / 3], [2.0**-119 / 3]]).repeat(2**15 + 48, 1)
    q = la.quantize(np.full((3, x.shape[1]), 2.0**-20), scheme, pad=True)
    for y in multiply_by_each_kernel(x, q, device=device):
        assert_exact(y, x, in_float64(q).T)


@for_each_binary(None)
def test_sums_that_round_or_leave_float32s_range_are_exact(device, scheme, activations):
    """Values that each round away when added to the first, which three planes round down too."""
    x = np.full((3, 4096), 0.99 * 2.0**-24, F32)
    x[0, 0] = 1
    x[1, :16], x[1, :2] = 0, (1 + 0.9 * 2.0**-17, 100)
    x[1, 16:] /= 16
    x[2, 2:5] = 3e38, 3e38, -3e38
    w = np.ones((2, 4096)) * np.c_[[1, 2.0**-80]]
    w[:, 1] = 0
    for line, rows in ((w[:1], x), (w[1:], np.full((1, 4096), 2.0**-76, F32))):
        q = la.quantize(line, scheme)
        for y in multiply_by_each_kernel(rows, q, device=device):
            assert_exact(y, rows, in_float64(q).T)


@pytest.mark.parametrize("strategy", [None, "floor"])
def test_a_sum_of_millions_of_values_is_exact(strategy):
    x, ones = np.full((1, 2**23), 0.1, F32), np.full((1, 2**22), 0x22, np.uint8)
    q = la.QuantizedTensor.from_packed(ones, np.full((1, 2**19), 0x38, np.uint8))
    assert rk.linear(x, q, strategy=strategy) == pytest.approx(0.1 * 2**23, rel=1e-5)


@for_each_binary(None, "int8")
def test_nan_and_infinity_stay_so_and_in_their_rows(device, scheme, activations):
    q, x = la.quantize(normal(20, 64), scheme), normal(5, 64, dtype=F32)
    x[1, 3], x[2, 40], x[3, 7], x[3, 60] = np.nan, -np.inf, np.inf, np.inf
    with np.errstate(invalid="ignore"):
        expected = (x[1:4, None] * in_float64(q)).sum(-1)
    assert np.isinf(expected).any()
    for y in multiply_by_each_kernel(x, q, activations=activations, device=device):
        assert np.array_equal(y[1:4], expected, equal_nan=True)
        assert_exact(y[::4], round_x(x[::4], activations), in_float64(q).T)


@for_each_binary("int8")
def test_int8_holds_the_largest_sums_and_keeps_zeros(device, scheme, activations):
    q = la.quantize(np.float32([[6], [-6], [0]]).repeat(64, 1), scheme)
    x = np.float32([[127], [-127], [0], [0.3]]).repeat(64, 1)
    y = rk.linear(x, q, activations=activations, device=device)
    assert_exact(y, round_x(x, activations), in_float64(q).T)


@pytest.mark.parametrize("isa_name", ["vnni", "avx2", "dotprod"])
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_16_bit_weights_are_read_in_place(device, dtype):
    for m, n, k in [(1, 70, 2100), (2, 3, 4200), (3, 300, 31), (7, 17, 290), (33, 5, 64)]:
        w = guarded(normal(n, k + 3, dtype=dtype)[::-1, :k])
        x, y = guarded(normal(m, k, dtype=BF16)), guarded(np.ones((m, n), F32))
        rk.matmul(x, w.T, out=y, accumulate=True, strategy="few_rows", device=device)
        assert_exact(y, x, w.T, 1)
    x, w = np.full((1, 4096), 0.99 * 2.0**-24, F32), np.ones((1, 4096), dtype)
    x[0, 0] = 1
    assert_exact(rk.matmul(x, w.T, device=device), x, w.T)
    x, w = np.full_like(x, 2.0**-140), w * dtype.type(2.0**-14)
    assert_exact(rk.matmul(x, w.T, device=device), x, w.T)
    x, w = np.float32([[3e38, 3e38, -3e38]]), np.array([[2, 2, 3]], dtype)
    assert_exact(rk.matmul(x, w.T, device=device), x, w.T)


@pytest.mark.parametrize("isa_name", ["vnni", "avx2", "dotprod"])
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_results_round_as_numpy_rounds(device, dtype):
    ties = 1 + np.arange(1, 9) * 2.0 ** np.c_[[-8, -11]]
    held = np.float32([*ties.ravel(), 65519, 65520, 3.4e38, -np.inf, 1e-7, 1e-40, np.nan])
    x = np.append(held, np.uint32([0x7FFFFFFF, 0x7F800001]).view(F32))[:, None]
    y = rk.matmul(x, np.ones((2, 1), F16).T, out_dtype=dtype, device=device)
    with np.errstate(all="ignore"):
        assert np.array_equal(y[:, :1].astype(F32), x.astype(dtype).astype(F32), equal_nan=True)


def test_named_axes_are_read_where_they_lie():
    x, q = normal(36, 5, 16, dtype=F32), rk.repack(la.quantize(normal(20, 576)))
    y = rk.contract("KB M KI, N (KB KI) -> N M", x, q, strategy="many_rows")
    assert_exact(y.T, x.swapaxes(0, 1).reshape(5, 576), in_float64(q).T)

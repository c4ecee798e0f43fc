import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import layoutalg as la
from tests import oracle
from tests.memory import scratch_bytes


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_same(a, b):
    assert np.array_equal(a.codes(), b.codes())
    assert np.array_equal(a.dequantize(), b.dequantize())


def assert_follows_the_recipe(w):
    q, (codes, scales, t) = la.quantize(w), oracle.absmax(w)
    assert np.array_equal(q.packed, codes[:, ::2] | codes[:, 1::2] << 4)
    assert np.array_equal(q.scales, scales)
    assert q.tensor_scale == t


@settings(max_examples=40)
@given(arrays(np.float32, (2, 48), elements=st.floats(-(2.0**40), 2.0**40, width=32)))
def test_absmax_follows_the_recipe_on_any_values(w):
    w[0, 0] = 2.0**-20
    assert_follows_the_recipe(w)


def test_absmax_follows_the_recipe_where_short_mantissas_land_on_ties():
    w = normal(24, 128) * 0.5 ** np.arange(24, dtype=np.float32)[:, None]
    assert_follows_the_recipe(w.astype(ml_dtypes.bfloat16).astype(np.float32))


def test_ties_go_to_the_even_code():
    w = np.zeros((1, 32), np.float32)
    w[0, :9], w[0, 16] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0.25000006, 6], 2688
    assert la.quantize(w).codes()[0, :9].tolist() == [0, 2, 2, 4, 4, 6, 6, 1, 7]


def test_a_subnormal_scale_that_rounds_far_down_saturates():
    w = np.zeros((1, 32), np.float32)
    w[0, 0], w[0, 16] = 2688, 0.0164
    assert la.quantize(w).dequantize()[0, 16] == 0.01171875


@pytest.mark.parametrize("value", [0, 1e-6, 1e-42, 1.5e-45, 3e38])
def test_zero_blocks_and_extremes_give_no_nan(value):
    w = np.zeros((4, 64), np.float32)
    w[0, :16] = value
    q = la.quantize(w)
    assert q.scales.max() <= 0x7E
    assert np.allclose(q.dequantize(), w, rtol=0.1, atol=2e-45)
    assert not q.dequantize()[1:].any()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, ">f4"])
def test_every_float_type_is_taken_as_float32(dtype):
    w = normal(5, 64).astype(dtype)
    assert_same(la.quantize(w), la.quantize(w.astype(np.float32)))


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[:, :32],
        lambda a: a[:, ::2],
        lambda a: a[::-1, ::-1],
        np.asfortranarray,
        lambda a: np.broadcast_to(a[:1], (3, 64)),
    ],
)
def test_a_view_gives_what_its_copy_gives(view):
    w = view(normal(6, 64))
    before = w.copy()
    assert_same(la.quantize(w), la.quantize(np.ascontiguousarray(w)))
    assert np.array_equal(w, before)


@pytest.mark.parametrize("shape", [(64,), (2, 3, 5, 32), (700, 1, 512), (2, 2**18 + 48)])
def test_leading_dims_and_long_lines_change_no_block(shape):
    w = normal(*shape)
    q = la.quantize(w)
    assert q.shape == shape
    assert np.array_equal(
        q.dequantize().reshape(-1, 16), la.quantize(w.reshape(-1, 16)).dequantize()
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_blocks_run_along_the_axis(axis):
    w = normal(16, 32, 48)
    q, moved = la.quantize(w, axis=axis), la.quantize(np.moveaxis(w, axis, -1))
    assert (q.shape, q.axis) == (w.shape, axis % 3)
    assert np.array_equal(np.moveaxis(q.dequantize(), axis, -1), moved.dequantize())


def test_a_partial_block_is_refused_unless_padded():
    w = normal(5, 136)
    with pytest.raises(la.QuantizationError, match=r"k=136 .* pad to 144 or pass pad=True"):
        la.quantize(w)
    q, whole = la.quantize(w, pad=True), la.quantize(np.pad(w, [(0, 0), (0, 8)]))
    assert (q.shape, q.layout.shape) == ((5, 136), (5, 144))
    assert np.array_equal(q.packed, whole.packed)
    assert np.array_equal(q.dequantize(), whole.dequantize()[:, :136])


@pytest.mark.parametrize("shape", [(0, 32), (4, 0)])
def test_empty_tensors(shape):
    assert la.quantize(np.zeros(shape)).to_tile_order().to_rows().dequantize().shape == shape


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("axis", [0, 1])
def test_what_is_not_finite_is_refused_with_its_position(value, axis):
    w = np.zeros((1024, 512))
    w[900, 403] = value
    with pytest.raises(la.QuantizationError, match=r"position \(900, 403\)"):
        la.quantize(w, axis=axis)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"w": np.ones((1, 16), int)}, r"int64.*astype"),
        ({"scheme": "fp3"}, "unknown scheme 'fp3'"),
        ({"method": "best"}, "unknown method 'best'"),
        ({"axis": 2}, "axis 2 is not a dim"),
        ({"w": 1.0}, "not a dim of shape"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(la.QuantizationError, match=message):
        la.quantize(**{"w": normal(1, 16), **arguments})


@pytest.mark.parametrize("shape", [(2048, 4096), (2**23,)])
def test_scratch_memory_does_not_grow_with_the_tensor(shape):
    w = normal(*shape)
    assert scratch_bytes(lambda: la.quantize(w)) < 8e6
    assert scratch_bytes(la.quantize(w).dequantize) < 8e6


@pytest.mark.parametrize("method", ["absmax", "search"])
def test_a_given_tensor_scale_is_kept_and_large_values_saturate(method):
    w = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    own = la.quantize(w, method=method)
    again = la.quantize(w, method=method, tensor_scale=own.tensor_scale.reshape(1))
    assert (again.packed.tobytes(), again.tensor_scale) == (own.packed.tobytes(), own.tensor_scale)
    for tiny in (2.0**-22, 2.0**-140):
        saturated = la.quantize(w, method=method, tensor_scale=tiny).dequantize()
        np.testing.assert_array_equal(saturated, np.sign(w) * 2688 * tiny)
    for bad in (0, -1.0, np.nan, 1e39, [1.0, 2.0], "1"):
        with pytest.raises(la.QuantizationError, match="one positive number"):
            la.quantize(w, tensor_scale=bad)
    with pytest.raises(la.QuantizationError, match="mxfp4 has no tensor scale"):
        la.quantize(w, "mxfp4", tensor_scale=1.0)
    with pytest.raises(la.QuantizationError, match="give only one"):
        la.quantize(w, amax=9.0, tensor_scale=1.0)

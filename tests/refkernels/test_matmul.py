"""`matmul` and `linear`, on every device."""

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from tests.memory import scratch_bytes
from tests.refkernels.support import BF16, F16, F32, integers, normal, reference, weights

Q = weights(24, 160)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_the_output_has_the_activations_type_and_is_rounded_once(anywhere, dtype):
    x, q = integers(3, 24, 160)
    bias = np.arange(24).astype(dtype)
    y = anywhere.linear(x.astype(dtype), q, bias)
    assert y.dtype == dtype
    assert np.array_equal(y, (reference(x, q.T) + np.arange(24)).astype(dtype))


@pytest.mark.parametrize("shape", [(160,), (2, 3, 160)], ids=str)
def test_vectors_and_leading_dims(anywhere, shape):
    anywhere.check(normal(*shape), Q)


@pytest.mark.parametrize("shape", [(160,), (160, 3), (2, 160, 3)], ids=str)
def test_a_quantized_left_operand(anywhere, shape):
    x = normal(*shape)
    anywhere.assert_close(anywhere.matmul(Q, x, out_dtype=F32), reference(Q, x), 160)


@pytest.mark.parametrize("shape", [(48,), (2, 48, 48)], ids=str)
def test_a_quantized_vector(anywhere, shape):
    q, x = la.quantize(normal(48, dtype=F32)), normal(*shape)
    for a, b in ((q, x), (x, q)):
        anywhere.assert_close(anywhere.matmul(a, b, out_dtype=F32), reference(a, b), 48)


@pytest.mark.parametrize("divides", [False, True])
def test_a_tensor_scale_for_each_line(anywhere, divides):
    rows = Q.to_rows()
    q = la.QuantizedTensor.from_packed(rows.packed, rows.scales, np.arange(1, 25), divides=divides)
    anywhere.check(normal(3, 160), q.to_tile_order())


def test_joined_matrices_keep_their_own_tensor_scales(anywhere):
    ones = np.full((2, 8), 0x22, np.uint8), np.full((2, 1), 0x38, np.uint8)
    q = la.QuantizedTensor.from_packed(*ones, [1, 2])
    assert anywhere.linear(np.ones(16, F16), q).tolist() == [16, 32]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_accumulating_into_a_strided_out(anywhere, dtype):
    x, q = integers(3, 24, 160)
    start = np.arange(48 * 3).reshape(48, 3).astype(dtype)
    whole = anywhere.put(start.copy())
    out = whole[::-2].T
    operands = anywhere.put(x), anywhere.put(q.T)
    assert rk.matmul(*operands, out=out, accumulate=True, device=anywhere.device) is out
    start[::-2] = start[::-2].astype(float) + reference(x, q.T).T
    assert np.array_equal(anywhere.get(whole), start)


@pytest.mark.parametrize("scheme", ["nvfp4", "int8-tensor"])
def test_k_of_zero_gives_zeros(anywhere, scheme):
    x, q = np.zeros((3, 0), F16), la.quantize(np.zeros((4, 0)), scheme)
    out = anywhere.put(np.full((3, 4), np.nan, F16))
    assert anywhere.matmul(x, q.T, out=out).tolist() == [[0] * 4] * 3
    assert anywhere.linear(x, q, np.float32([1, 2, 3, 4])).tolist() == [[1, 2, 3, 4]] * 3
    assert (
        anywhere.matmul(x, q.T, out=anywhere.put(np.ones((3, 4), F16)), accumulate=True) == 1
    ).all()


def test_an_empty_result(anywhere):
    assert anywhere.linear(np.zeros((0, 160), F16), Q).shape == (0, 24)
    assert anywhere.linear(normal(3, 160), la.quantize(np.zeros((0, 160)))).shape == (3, 0)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (normal(4, 32, dtype=F32), normal(32, 5)),
        (weights(4, 32), weights(5, 32).T),
        (normal(3, 4, dtype=F32), weights(4, 32)),
        (normal(2, 1, 4, 32, dtype=F32), la.quantize(normal(3, 5, 32)).to_tile_order().T),
        (normal(2, 3, 4, 32, dtype=F32), la.quantize(normal(2, 1, 5, 32)).T),
        (la.quantize(normal(3, 5, 32)), normal(32, dtype=F32)),
        (normal(2, 4096, dtype=F32), weights(300, 4096).T),
    ],
    ids=["floats", "both", "blocks along n", "stack", "broadcast stack", "left stack", "strips"],
)
def test_every_kind_of_product(anywhere, a, b):
    y = anywhere.matmul(a, b)
    assert y.dtype == F32
    assert np.allclose(y, reference(a, b), rtol=1e-4, atol=1e-3)


def test_float64_is_kept(anywhere):
    x = normal(3, 160, dtype=np.float64)
    assert np.allclose(anywhere.linear(x, Q), reference(x, Q.T), rtol=1e-13, atol=1e-12)


@pytest.mark.parametrize("strategy", [None, "floor"])
def test_the_cpu_never_holds_the_decoded_weights(strategy):
    x, q = normal(2, 4096), la.concatenate([weights(32, 4096)] * 64)
    assert scratch_bytes(lambda: rk.linear(x, q, strategy=strategy)) < 8e6


X = normal(3, 160)
ODD = np.zeros(3 * 320 + 1, np.uint8)[1:].view(F16).reshape(3, 160)
SHARED = np.zeros((3, 160), F16)


@pytest.mark.parametrize("device", ["cpu", "emulator:sm_90"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": normal(3, 144)}, "k is 144 on the left and 160 on the right"),
        ({"b": Q}, r"use matmul\(x, q.T\)"),
        ({"a": X.astype(np.int8)}, r"a is int8.*a\.astype"),
        ({"a": X.astype(">f2")}, r"a is >f2.*a\.astype"),
        ({"a": X.tolist()}, "a must be a NumPy or CuPy array, or a QuantizedTensor, not a list"),
        ({"a": np.array(1, F16)}, "no dim"),
        ({"out": np.empty((3, 25), F16)}, r"out has shape \(3, 25\).*\(3, 24\)"),
        ({"out": np.empty((3, 24), np.int32)}, "out is int32"),
        (
            {"out": np.empty((3, 24), F16), "out_dtype": F32},
            "out is float16, but out_dtype is float32",
        ),
        ({"out": np.broadcast_to(F16.type(0), (3, 24))}, "share memory"),
        ({"out": np.frombuffer(bytes(144), F16).reshape(3, 24)}, "read-only"),
        ({"a": SHARED, "out": SHARED[:, :24]}, "out shares memory with a"),
        ({"out": Q}, "out must be a NumPy or CuPy array, not"),
        ({"out_dtype": int}, "out_dtype must be"),
        ({"out_dtype": "nope"}, "out_dtype must be"),
        ({"accumulate": True}, "needs out="),
        ({"strategy": "fast"}, "a strategy is None, 'autotune', one of"),
        ({"strategy": ["floor"]}, "a strategy is None"),
        ({"a": rk.placeholder((3, 160), F16)}, "a placeholder, which only plan takes"),
    ],
)
def test_a_wrong_call_is_refused(device, change, message):
    with pytest.raises(rk.MatmulError, match=message):
        rk.matmul(**{"a": X, "b": Q.T, "device": device, **change})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.linear(normal(3, 144), Q), r"x has shape \(3, 144\).*k=160"),
        (lambda: rk.linear(X, X), r"takes an \[n, k\] QuantizedTensor"),
        (lambda: rk.linear(X, Q, normal(23)), r"bias has shape \(23,\)"),
        (lambda: rk.linear(X.astype(int), Q), r"x\.astype"),
        (lambda: rk.linear(ODD, Q, device="emulator:sm_90"), "x is not aligned"),
        (lambda: rk.linear(X, Q, strategy="staged"), "staged declined: it needs a GPU"),
        (lambda: rk.matmul(normal(2, 1, 4), normal(3, 4, 1)), "do not broadcast"),
        (lambda: rk.matmul(X, Q.T, device="tpu"), "unknown device 'tpu'.*emulator:sm_90"),
        (lambda: rk.FewRows(warps=3), r"warps must be one of the integers \(1, 2, 4, 8\)"),
    ],
)
def test_other_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

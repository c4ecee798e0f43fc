"""PyTorch's tensors give what NumPy's arrays of the same values give."""

import ml_dtypes
import numpy as np
import pytest
import torch

import layoutalg as la
from layoutalg.quant.placement import to_numpy

W = np.random.default_rng(0).integers(-100, 100, (8, 32)).astype(np.float32) / 16


def assert_same(one, other):
    for name in ("packed", "scales", "tensor_scale"):
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name), strict=True)


def as_parameter(array, dtype=torch.bfloat16):
    return torch.nn.Parameter(torch.tensor(array).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_parameter_is_quantized(dtype):
    w = as_parameter(W, dtype)
    assert_same(la.quantize(w), la.quantize(W))
    assert_same(la.quantize(w.T, axis=0), la.quantize(W.T, axis=0))
    assert la.error_report(w, la.quantize(w)) == la.error_report(W, la.quantize(W))


def test_lazy_views_are_resolved():
    both = torch.complex(torch.zeros(W.shape), torch.tensor(W)).conj()
    assert both.imag.is_neg()
    assert_same(la.quantize(both.imag), la.quantize(-W))
    np.testing.assert_array_equal(to_numpy(both, "w"), -1j * W)


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("gptq", "hessian", np.eye(32) + 0.5),
        ("gptq", "hessian", np.stack([np.eye(32) + 0.5, np.eye(32)])),
        ("search", "importance", np.arange(32.0)),
        ("absmax", "tensor_scale", np.array(0.125)),
        ("absmax", "amax", np.array(16.0)),
    ],
)
def test_each_option_takes_a_parameter(method, name, value):
    w = W.reshape(2, 4, 32)
    given = la.quantize(w, method=method, **{name: as_parameter(value)})
    assert_same(given, la.quantize(w, method=method, **{name: value}))


def test_packed_buffers_may_be_tensors():
    q = la.quantize(W, tensor_scale=0.125)
    scales = torch.from_numpy(q.scales).view(torch.float8_e4m3fn)
    factor = as_parameter(0.125)
    assert_same(la.QuantizedTensor.from_packed(torch.from_numpy(q.packed), scales, factor), q)


def test_a_tensor_on_the_host_is_not_copied():
    w = as_parameter(W)
    array = to_numpy(w, "w")
    assert (array.dtype, array.ctypes.data) == (ml_dtypes.bfloat16, w.data_ptr())


@pytest.mark.parametrize(
    ("w", "cause"),
    [(torch.ones(2, 16, device="meta"), "meta"), (torch.eye(16).to_sparse(), "Sparse")],
)
def test_a_tensor_without_dense_values_is_refused(w, cause):
    with pytest.raises(la.QuantizationError, match=f"cannot read w, .*{cause}"):
        la.quantize(w)

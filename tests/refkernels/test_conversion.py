"""The quantize and dequantize kernels give the CPU's bits."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import layoutalg as la
import refkernels as rk
from layoutalg.strategies import quantized_tensors
from tests import oracle
from tests.layoutalg.quant.test_codecs import around_every_midpoint
from tests.refkernels.support import BF16, F16, F32, needs_nvrtc, normal, weights


def assert_quantizes_alike(place, w, view=lambda w: w, tile=None, **options):
    q = rk.quantize(view(place.put(w)), tile=tile, device=place.device, **options).to("cpu")
    expected = la.quantize(view(w), **options)
    expected = expected.to_tile_order(tile) if tile else expected
    assert (q.shape, q.axis, q.layout, q.tile) == (
        expected.shape,
        expected.axis,
        expected.layout,
        tile,
    )
    for part in ("packed", "scales", "tensor_scale"):
        assert np.array_equal(getattr(q, part), getattr(expected, part)), part


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", [None, (128, 8), (48, 3)], ids=str)
def test_quantize(anywhere, tile):
    assert_quantizes_alike(anywhere, normal(20, 176, dtype=BF16), tile=tile)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, np.dtype(np.float64)], ids=str)
def test_scales_from_subnormal_to_the_largest(card, dtype):
    w = normal(24, 256, dtype=F32) * 0.5 ** np.arange(24)[:, None]
    assert_quantizes_alike(card, w.astype(dtype))


def test_every_tie_of_codes_and_of_scales(card):
    codes = np.minimum(around_every_midpoint(oracle.MAGNITUDES), 6)
    peaks = 6 * np.minimum(around_every_midpoint(oracle.SCALES), 448)
    w = np.zeros((2 * len(codes) + len(peaks), 16), F32)
    w[: 2 * len(codes), 0], w[: 2 * len(codes), 1] = 6, np.concatenate([codes, -codes])
    w[2 * len(codes) :, 7] = peaks
    assert_quantizes_alike(card, w)


@pytest.mark.parametrize("value", [0, -0.0, 1e-6, 1e-42, 1.5e-45, 3e38])
def test_zeros_and_extremes(card, value):
    w = np.zeros((4, 64), F32)
    w[0, :16] = value
    assert_quantizes_alike(card, w)


@pytest.mark.parametrize(
    ("shape", "view", "options"),
    [
        ((48,), lambda w: w, {}),
        ((5, 21), lambda w: w, {"pad": True, "tile": (64, 8)}),
        ((6, 70), lambda w: w[::-1, 3:67:2], {}),
        ((2, 32, 5), lambda w: w, {"axis": 1, "tile": (32, 4)}),
        ((16, 2, 3), lambda w: w, {"axis": 0}),
        ((0, 16), lambda w: w, {}),
        ((4, 0), lambda w: w, {}),
    ],
)
def test_shapes_and_strides(card, shape, view, options):
    assert_quantizes_alike(card, normal(*shape), view, **options)


@pytest.mark.parametrize("scale", [2e-3, 1e-5, 40, 1.5e-45, 3e38])
def test_a_given_tensor_scale_gives_the_cpus_bits_and_saturates(card, scale):
    w = normal(24, 250, dtype=F32) * 0.5 ** np.arange(-8, 16, dtype=F32)[:, None]
    assert_quantizes_alike(card, w, tile=(128, 8), pad=True, tensor_scale=scale)


@pytest.mark.sanitize
@pytest.mark.parametrize("scale", [np.array(0.01, F32), np.array([0.01], BF16)], ids=repr)
def test_a_tensor_scale_on_the_gpu_is_read_when_the_kernel_runs(gpu, scale):
    w = normal(4, 32)
    there, scale_there = gpu.put(w), gpu.put(scale)
    q = rk.quantize(there, tensor_scale=scale_there, check_finite=False)
    scale_there[...] = 0  # the result has a copy
    assert np.array_equal(q.to("cpu").dequantize(), la.quantize(w, tensor_scale=scale).dequantize())
    with pytest.raises(la.QuantizationError, match="one positive number"):
        rk.quantize(there, tensor_scale=scale_there)
    with pytest.raises(la.QuantizationError, match=r"one float, .* float16 of shape \(4, 32\)"):
        rk.quantize(there, tensor_scale=there)
    with pytest.raises(rk.DeviceError, match="tensor_scale is on the GPU, but w is on the host"):
        rk.quantize(w, tensor_scale=scale_there)


@needs_nvrtc
def test_with_a_given_tensor_scale_it_is_one_launch_and_the_host_reads_nothing(stand_in):
    w, on_gpu = stand_in.asarray(normal(4, 32)), stand_in.asarray(np.array(0.01, F32))
    for scale in (0.01, on_gpu):
        stand_in.log.clear()
        rk.quantize(w, tensor_scale=scale, check_finite=False)
        assert [what for what, _ in stand_in.log if what not in ("allocate", "load")] == ["launch"]


@pytest.mark.parametrize(("value", "scale"), [(np.nan, None), (-np.inf, None), (np.nan, 0.01)])
def test_what_is_not_finite_is_refused_with_its_position(anywhere, value, scale):
    w = normal(40, 256)
    w[33, 201] = value
    with pytest.raises(la.QuantizationError, match=r"position \(33, 201\)"):
        rk.quantize(anywhere.put(w), tensor_scale=scale, device=anywhere.device)


def test_unchecked_it_does_not_wait(gpu):
    w = normal(4, 32)
    w[1, 1] = np.nan
    assert np.isnan(rk.quantize(gpu.put(w), check_finite=False).tensor_scale.get())
    scales = rk.quantize(gpu.put(w), tensor_scale=0.01, check_finite=False).scales.get()
    assert np.argwhere(scales == 0x7F).tolist() == [[1, 0]]


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(
    quantized_tensors() | quantized_tensors((2, 3, 32)),
    st.sampled_from([F32, F32, F16, BF16]),
    st.booleans(),
)
def test_dequantize(card, q, dtype, transposed):
    q = q.T if transposed else q
    with np.errstate(over="ignore"):
        expected = q.dequantize().astype(dtype)
    found = card.get(rk.dequantize(card.put(q), dtype=dtype, device=card.device))
    assert (found.shape, found.dtype) == (q.shape, dtype)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.sanitize
@pytest.mark.parametrize("q", [weights(5, 21), weights(24, 576), la.quantize(normal(16))], ids=str)
def test_dequantize_anywhere(anywhere, q):
    assert np.array_equal(
        anywhere.get(rk.dequantize(anywhere.put(q), device=anywhere.device)), q.dequantize()
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.quantize(normal(2, 20), device="emulator:sm_90"), "pad=True"),
        (lambda: rk.quantize(normal(16), tile=(128, 8), device="emulator:sm_90"), "two dims"),
        (lambda: rk.quantize([1.0] * 16), "not a list"),
        (lambda: rk.quantize(normal(16), tensor_scale=-1, device="emulator:sm_90"), "positive"),
        (lambda: rk.dequantize(normal(16)), "takes a QuantizedTensor"),
        (lambda: rk.dequantize(weights(1, 16), dtype=int), "dtype must be"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@needs_nvrtc
def test_the_other_byte_order():
    w = normal(4, 32).astype(np.dtype(F32).newbyteorder())
    q = rk.quantize(w, device="emulator:sm_90")
    assert np.array_equal(q.dequantize(), la.quantize(w).dequantize())

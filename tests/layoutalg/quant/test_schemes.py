"""MXFP4, the integer schemes, the search and the error report, against plain NumPy."""

from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest

import layoutalg as la

SCHEMES = [
    "nvfp4",
    "mxfp4",
    "int4",
    "int8",
    "int4-block128",
    "int8-block16",
    "int4-tensor",
    "int8-tensor",
]
RANDOM = np.random.default_rng(0)
W = (RANDOM.standard_t(4, (48, 256)) * 2.0 ** RANDOM.integers(-4, 4, (48, 1))).astype(np.float32)


def test_schemes_are_values_with_names():
    assert (
        la.Scheme.named("int4-block32") == la.Scheme.named("int4") == la.quantize(W, "int4").scheme
    )
    assert la.quantize(W, "mxfp4").T.scheme.block == (32, 1)
    assert la.quantize(W, la.tile_order.scheme()).scheme == la.Scheme.named("nvfp4")
    with pytest.raises(la.QuantizationError, match="is not the scheme of its name"):
        la.quantize(W, replace(la.Scheme.named("int4"), block=(8,)))


def test_mxfp4_takes_the_floor_of_the_exponent():
    q = la.quantize(W, "mxfp4")
    blocks = W.reshape(48, -1, 32)
    exponent = np.frexp(np.abs(blocks).max(-1))[1] - 3
    assert (q.scales == exponent + 127).all()
    codes = np.ldexp(blocks, -exponent[..., None]).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    assert (q.codes() == codes.view(np.uint8).reshape(W.shape)).all()
    kind = gguf.GGMLQuantizationType.MXFP4  # whose recipe differs only on ties
    assert (q.dequantize() == gguf.dequantize(gguf.quantize(W, kind), kind)).all()
    zeros = la.quantize(np.float32([0, -0.0] * 16), "mxfp4")
    assert (zeros.scales.tolist(), zeros.codes()[:2].tolist()) == ([0], [0, 8])


@pytest.mark.parametrize(
    ("scheme", "limit", "block"),
    [
        ("int4", 7, 32),
        ("int8-block64", 127, 64),
        ("int4-tensor", 7, W.size),
        ("int8-tensor", 127, W.size),
    ],
)
def test_integers_are_symmetric(scheme, limit, block):
    blocks = W.reshape(-1, block)
    step = np.abs(blocks).max(1, keepdims=True) / np.float32(limit)
    codes = np.rint(blocks / step)
    q = la.quantize(W, scheme)
    assert (q.dequantize() == (codes * step).reshape(W.shape)).all()
    assert (q.codes() == codes.reshape(W.shape) % (2 * limit + 2)).all()
    assert np.abs(codes).max() == limit


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("size", [0, 1e-44, 1e-38, 1, np.finfo(np.float32).max])
def test_any_magnitude_decodes_to_finite_values_near_it(scheme, size):
    w = (np.linspace(-1, 1, 128) * size).astype(np.float32)
    for method in ("absmax", "search")[: 1 + scheme.endswith("fp4")]:
        with np.errstate(over="ignore"):
            decoded = la.quantize(w, scheme, method).dequantize().astype(np.float64)
        assert np.abs(decoded - w).max() <= (0.26 * size if size > 1e-37 else size)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_keeps_its_values_in_any_order(scheme):
    q = la.quantize(W[:5, :200].T, scheme, axis=0, pad=True)
    values = q.dequantize()
    tiled = q.to_tile_order((128, 4))
    assert (tiled.dequantize() == values).all()
    assert (tiled.to_rows().packed == q.packed).all()
    for at in [(0, 0), (131, 4), (199, 3)]:
        place = tiled.locate(*at)
        assert (place.value, place.code) == (values[at], q.codes()[at])


def test_buffers_that_do_not_suit_their_scheme():
    make, codes = la.QuantizedTensor.from_packed, np.zeros((1, 16), np.uint8)
    for build, cause in [
        (lambda: make(codes, np.uint8([[0xFF]]), scheme="mxfp4"), "0xff at .* is NaN"),
        (lambda: make(codes, np.uint8([[1]]), 2, scheme="mxfp4"), "no tensor scale"),
        (lambda: make(codes, np.uint8([[1]]), scheme="int4"), "must be float32"),
        (lambda: make(codes, np.float32([[np.inf]]), scheme="int4"), "cannot be inf"),
        (lambda: make(codes, np.float32([[1]]), scheme="int8-tensor"), "pass None"),
        (lambda: la.quantize(W, "mxfp4").to_tile_order((48, 8)), "mxfp4's 32-value block"),
    ]:
        with pytest.raises(la.QuantizationError, match=cause):
            build()


def errors_under(q, offsets, importance=1):
    """Each block's squared error with its scale byte moved by each offset."""
    found, block = [], q.scheme.block_size
    kind, most = (ml_dtypes.float8_e4m3fn, 0x7E) if block == 16 else (ml_dtypes.float8_e8m0fnu, 252)
    for offset in offsets:
        scales = (q.scales.astype(int) + offset).clip(1, most).astype(np.uint8).view(kind)
        step = (scales.astype(np.float32) * q.tensor_scale).repeat(block, 1)
        decoded = la.codecs.decode_e2m1(la.codecs.encode_e2m1(W / step)) * step
        found.append(((decoded.astype(float) - W) ** 2 * importance).reshape(48, -1, block).sum(-1))
    return np.array(found)


@pytest.mark.parametrize("importance", [None, RANDOM.uniform(0, 9, 256) ** 4])
@pytest.mark.parametrize(("scheme", "offsets"), [("nvfp4", range(-2, 7)), ("mxfp4", range(-1, 2))])
def test_search_finds_the_best_byte_of_its_range(scheme, offsets, importance):
    plain, found = la.quantize(W, scheme), la.quantize(W, scheme, "search", importance=importance)
    weights = 1 if importance is None else importance
    best = errors_under(plain, offsets, weights).min(0)
    np.testing.assert_allclose(errors_under(found, [0], weights)[0], best, rtol=1e-4)
    assert found.tensor_scale == plain.tensor_scale
    assert {*np.unique(found.scales.astype(int) - plain.scales)} <= {*offsets}


def test_search_is_within_half_a_percent_of_the_best_of_all_scales():
    best = errors_under(la.quantize(W), range(-126, 127)).min(0).sum()
    assert np.linalg.norm(la.quantize(W, method="search").dequantize() - W) < 1.005 * best**0.5


def test_search_does_not_depend_on_how_the_tensor_is_cut():
    wide, importance = np.tile(W, (30, 2))[:, :500], RANDOM.uniform(0, 1, 500)
    whole = la.quantize(wide.T, method="search", axis=0, pad=True, importance=importance)
    part = la.quantize(wide[-48:], method="search", pad=True, importance=importance)
    assert (whole.T[-48:].dequantize() == part.dequantize()).all()


def test_amax_sets_the_tensor_scale():
    whole = la.quantize(W)
    assert (la.quantize(W[:3], amax=np.abs(W).max()).dequantize() == whole.dequantize()[:3]).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"importance": np.ones(256)}, "only the method 'search'"),
        ({"method": "search", "importance": np.ones(48)}, "each of k=256"),
        ({"method": "search", "importance": -np.arange(256)}, "-1.0 of channel 1"),
        ({"method": "search", "scheme": "int4"}, "which int4 lacks"),
        ({"amax": 1e-3}, "at least"),
        ({"amax": 1e9, "scheme": "mxfp4"}, "mxfp4 has none"),
    ],
)
def test_options_that_make_no_sense(options, cause):
    with pytest.raises(la.QuantizationError, match=cause):
        la.quantize(W, **options)


def test_the_error_report():
    w = np.zeros((2, 32), np.float32)
    w[0, :4] = 7, 0.1, -3, 1
    report = la.error_report(w.T, la.quantize(w, "mxfp4").T.to_tile_order())
    assert report.relative_error == pytest.approx(np.hypot(1, 0.1) / np.linalg.norm(w))
    assert (report.clipped, report.zeroed) == (1 / 64, 1 / 64)
    used = {v: n for v, n in zip(report.code_values, report.code_counts, strict=True) if n}
    assert used == {0: 61, 6: 1, -3: 1, 1: 1}
    assert la.error_report(W, la.quantize(W, "int4")).clipped == 0
    with pytest.raises(la.QuantizationError, match=r"w has shape \(256, 48\)"):
        la.error_report(W.T, la.quantize(W))

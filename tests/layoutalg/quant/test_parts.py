"""Slices and joins hold exactly the values that NumPy's would."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutalg as la
from layoutalg.quant.tensor import decode_strips, interleave_lines
from tests.memory import scratch_bytes

W = np.random.default_rng(0).standard_normal((3, 10, 120))


@st.composite
def tensors(draw):
    q = la.quantize(W, draw(st.sampled_from(["nvfp4", "mxfp4", "int8", "int4-tensor"])), pad=True)
    if q.scheme.tensor_scale:
        shape = draw(st.sampled_from([(), (3, 1, 1), (3, 10, 1), (1, 10, 1)]))
        factors = np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)
        q = replace(q, tensor_scale=factors, divides=draw(st.booleans()))
    tile = draw(st.sampled_from([None, (64, 4), "interleaved"]))
    return interleave_lines(q) if tile == "interleaved" else q.to_tile_order(tile) if tile else q


@given(tensors(), st.data())
def test_a_part_has_the_values_of_that_part(q, data):
    ends = st.sampled_from([None, 0, 32, 96, -24])
    key = [data.draw(st.integers(-n, n - 1) | st.slices(n)) for n in q.shape[:2]]
    key.append(slice(data.draw(ends), data.draw(ends | st.just(500))))
    if data.draw(st.booleans()):
        q, key = q.T, [key[0], key[2], key[1]]
    part = q[tuple(key)]
    np.testing.assert_array_equal(part.dequantize(), q.dequantize()[tuple(key)], strict=True)
    assert part.tile == (q.tile if part.ndim > 1 else None)
    assert part._is_interleaved == (q._is_interleaved and part.ndim > 1)


@given(tensors(), st.integers(0, 2))
def test_parts_join_to_the_whole(q, axis):
    cut, before = (1, 7, 64)[axis], (slice(None),) * axis
    joined = la.concatenate([q[(*before, slice(cut))], q[(*before, slice(cut, None))]], axis - 3)
    np.testing.assert_array_equal(joined.dequantize(), q.dequantize(), strict=True)
    assert (joined.tile, joined._is_interleaved) == (q.tile, q._is_interleaved)


def test_rows_and_experts_are_views():
    q = la.quantize(W, pad=True)
    assert np.shares_memory(q[1].packed, q.packed)
    assert np.shares_memory(q[1, 2:5, ...].scales, q.scales)
    assert [expert.shape for expert in q] == [(10, 120)] * 3


def test_joined_matrices_keep_their_own_tensor_scales():
    codes, scales = np.full((1, 8), 0x22, np.uint8), np.full((1, 1), 0x38, np.uint8)
    parts = [la.QuantizedTensor.from_packed(codes, scales, t) for t in (1, 2)]
    assert (la.concatenate(parts).dequantize() @ np.ones(16)).tolist() == [16, 32]
    assert la.concatenate([part.T for part in parts], 1).dequantize().sum(0).tolist() == [16, 32]
    assert la.concatenate(parts[:1] * 2).tensor_scale.shape == ()


def test_what_would_need_requantizing_is_refused():
    q, other = la.quantize(W[0, :, :64]), la.quantize(W[1, :, :64])
    for take, cause in [
        (lambda: q[:, 8:32], "8:32 of dim 1 cuts the 16-value blocks"),
        (lambda: q[:, :40], "0:40 of dim 1 cuts"),
        (lambda: q[:, ::2], "0:64:2 of dim 1 cuts"),
        (lambda: q[0, 3], "call locate"),
        (lambda: q[[0, 1]], "integers, slices"),
        (lambda: la.concatenate([q, other], 1), "the same amax="),
        (lambda: la.concatenate([q, q[:, :32]]), r"1 has shape \(any, 32\), .* \(any, 64\)"),
        (lambda: la.concatenate([q, la.quantize(W[0, :, :64], "int4")]), "scheme int4"),
        (lambda: la.concatenate([q, replace(q, divides=True)]), "reciprocal"),
        (lambda: la.concatenate([la.quantize(W, pad=True)] * 2, 2), "ends inside"),
        (lambda: la.concatenate([]), "one or more"),
        (lambda: la.concatenate(q), "a list"),
    ]:
        with pytest.raises(la.QuantizationError, match=cause):
            take()
    with pytest.raises(IndexError, match="index 10 is outside dim 0"):
        q[10]


@given(
    st.lists(
        st.tuples(st.sampled_from([None, (64, 4), (128, 8)]), st.booleans()), min_size=1, max_size=3
    ),
    st.sampled_from(["nvfp4", "mxfp4", "int4-tensor"]),
    st.booleans(),
)
def test_a_stack_holds_each_member_as_it_was(kinds, scheme, transposed):
    members = []
    for w, (tile, by_line) in zip(W, kinds, strict=False):
        parts = np.split(w, [5] * by_line)
        q = la.concatenate([la.quantize(part, scheme, pad=True) for part in parts])
        q = q.to_tile_order(tile) if tile else q
        members.append(q.T if transposed else q)
    stacked = la.stack(iter(members))
    expected = np.stack([q.dequantize() for q in members])
    np.testing.assert_array_equal(stacked.dequantize(), expected, strict=True)
    assert (stacked.tile, stacked.axis) == (members[0].tile, members[0].axis + 1)


def test_members_that_differ_are_not_stacked():
    q = la.quantize(W[0, :, :64])
    for other, cause in [
        (q[:4], r"tensor 1 has shape \(4, 64\), and tensor 0 has shape \(10, 64\)"),
        (la.quantize(W[0, :, :64], "mxfp4"), "scheme mxfp4, and tensor 0 has scheme nvfp4"),
        (la.quantize(W[0, :, :64], axis=0, pad=True), "blocks along axis 0"),
        (replace(q, divides=True), "reciprocal"),
        (W[0], "list of one or more QuantizedTensors"),
    ]:
        with pytest.raises(la.QuantizationError, match=cause):
            la.stack([q, other])


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("key", [np.s_[5], np.s_[:, 64:72], np.s_[..., 896:]])
def test_a_part_copies_no_more_than_itself(key, tiled):
    q = la.QuantizedTensor.from_packed(*(np.zeros((16, 256, n), np.uint8) for n in (512, 64)))
    q = q.to_tile_order() if tiled else q
    assert scratch_bytes(lambda: q[key]) < q.nbytes / 2


@pytest.mark.parametrize(
    "copy",
    [
        lambda rows, tiled: rows.to_tile_order(),
        lambda rows, tiled: tiled.to_rows(),
        lambda rows, tiled: tiled.to_tile_order((48, 3)),
        lambda rows, tiled: tiled[3:],
        lambda rows, tiled: la.concatenate([tiled, rows]),
        lambda rows, tiled: la.stack([tiled, rows]),
    ],
)
def test_a_padded_copy_needs_little_more_memory_than_its_result(copy):
    rows = la.QuantizedTensor.from_packed(*(np.zeros((2881, n), np.uint8) for n in (1440, 180)))
    tiled = rows.to_tile_order()
    assert scratch_bytes(lambda: copy(rows, tiled)) < 1.5 * 2**20 < rows.nbytes / 2


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "int8", "int8-tensor", "int4-tensor"])
@pytest.mark.parametrize("shape", [(3, 0), (0, 32), (0, 0), (2, 3, 0), (0, 3, 32), (2, 0, 32)])
def test_an_empty_tensor_takes_every_operation(scheme, shape):
    w = np.ones(shape, np.float32)
    rows = la.quantize(w, scheme)
    for q in (rows, rows.to_tile_order()):
        for result, expected in [
            (q[1:], w[1:]),
            (q[..., :0], w[..., :0]),
            (q.T.to_rows(), w.swapaxes(-1, -2)),
            (la.concatenate([q, rows]), np.concatenate([w, w])),
            (la.stack([q, rows]), np.stack([w, w])),
        ]:
            assert result.dequantize().shape == result.codes().shape == expected.shape
        assert la.error_report(w, q).relative_error == 0
        if q.ndim == 2:
            assert sum(len(strip) for _, strip in decode_strips(q, (), 64)) == shape[0]

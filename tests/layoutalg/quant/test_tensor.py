import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutalg as la
from tests import oracle

from_packed = la.QuantizedTensor.from_packed
tiles = st.tuples(st.integers(1, 8).map(lambda blocks: 16 * blocks), st.integers(1, 8))


def buffers(*shape):
    random = np.random.default_rng(0)
    packed = random.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)
    return packed, random.integers(0, 127, (*shape[:-1], shape[-1] // 16), np.uint8)


def test_every_code_under_every_scale():
    packed = np.tile(np.uint8([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]), (127, 1))
    scales = np.arange(127, dtype=np.uint8)[:, None]
    q = from_packed(packed, scales.view(ml_dtypes.float8_e4m3fn), 1)
    assert (q.codes() == np.arange(16)).all()
    assert q.dequantize().dtype == np.float32
    assert np.array_equal(q.dequantize(), oracle.decode(packed, scales))


@pytest.mark.parametrize(("divides", "combine"), [(False, np.multiply), (True, np.divide)])
def test_the_tensor_scale_meets_the_block_scale_first(divides, combine):
    (packed, scales), t = buffers(8, 64), np.float32(0.3)
    values = np.float32(oracle.decode(packed, np.full_like(scales, 0x38)))
    expected = values * combine(np.float32(oracle.SCALES)[scales], t).repeat(16, 1)
    assert np.array_equal(from_packed(packed, scales, t, divides=divides).dequantize(), expected)


@pytest.mark.parametrize("lead", [(2,), (2, 3), (2, 3, 1), (1, 3)])
def test_a_tensor_scale_for_each_expert_or_line(lead):
    packed, scales = buffers(2, 3, 32)
    t = 2.0 ** np.arange(np.prod(lead)).reshape(lead)
    expected = oracle.decode(packed, scales) * t.reshape((*lead, 1, 1)[:3])
    q = from_packed(packed, scales, t)
    assert np.array_equal(q.dequantize(), expected)
    assert np.array_equal(q.to_tile_order().T.dequantize(), expected.swapaxes(1, 2))


@given(st.integers(1, 20), st.integers(1, 20), tiles)
def test_tile_order_puts_each_code_where_the_formula_says(n, blocks, tile):
    q = from_packed(*buffers(n, 16 * blocks), 0.5)
    tiled = q.to_tile_order(tile)
    lines, k = tiled.layout.shape
    assert (tiled.shape, tiled.tile, q.tile) == (q.shape, tile, None)
    assert (lines, k) == (n + -n % tile[1], 16 * blocks + -16 * blocks % tile[0])
    assert tiled.T.layout == la.tile_order.matrix_values(
        la.tile_order.kernel_values_read(k, lines, tile, 4)
    )

    j, i = np.ogrid[:n, : 16 * blocks]
    expected = np.zeros(lines * k, np.uint8)
    expected[oracle.tile_offset(i, j, k, tile)] = q.codes()
    assert np.array_equal(tiled.packed.ravel(), expected[::2] | expected[1::2] << 4)
    assert np.array_equal(tiled.scales, np.pad(q.scales, [(0, lines - n), (0, k // 16 - blocks)]))


@given(st.sampled_from([(5, 48), (2, 3, 160)]), tiles, tiles, st.booleans())
def test_reordering_loses_nothing(shape, first, second, transposed):
    rows = from_packed(*buffers(*shape), 0.5)
    q = rows.T if transposed else rows
    moved = q.to_tile_order(first).to_tile_order(second)
    assert (moved.tile, moved.axis) == (second, q.axis)
    assert np.array_equal(moved.dequantize(), q.dequantize())
    assert np.array_equal(moved.to_rows().packed, rows.packed)
    assert np.array_equal(moved.to_rows().scales, rows.scales)


def test_transposing_is_a_view_that_moves_the_axis():
    q = from_packed(*buffers(5, 48), 1).to_tile_order()
    assert (q.T.shape, q.T.axis, q.T.tile, q.T.T.layout) == ((48, 5), 0, (128, 8), q.layout)
    assert q.T.packed is q.packed
    assert q.T.scheme == la.tile_order.scheme()
    assert (str(q.scheme), q.scheme.block) == ("nvfp4", (16,))
    assert np.array_equal(q.T.codes(), q.codes().T)


def test_locate():
    q = from_packed(*buffers(12, 160), np.arange(1, 13)).to_tile_order()
    at, offset = q.locate(9, 133), oracle.tile_offset(133, 9, 256, (128, 8))
    assert (at.word, at.byte, at.nibble, at.scale_index) == (
        offset // 8,
        offset // 2,
        1,
        9 * 16 + 8,
    )
    assert (at.code, at.value) == (q.codes()[9, 133], q.dequantize()[9, 133])
    assert at.scale == oracle.SCALES[q.scales[9, 8]]
    assert q.T.locate(133, 9) == at
    with pytest.raises(la.LayoutError, match="160 is outside dim 1"):
        q.locate(0, 160)


def test_views_are_read_as_views_and_tensors_pickle():
    packed, scales = buffers(6, 64)
    q = pickle.loads(pickle.dumps(from_packed(packed[::-2, :16], scales[::-2, :2], 1)))
    assert np.array_equal(q.dequantize(), oracle.decode(packed, scales)[::-2, :32])


def test_padding_is_never_read():
    q = from_packed(*buffers(5, 48), 1)
    tiled = q.to_tile_order()
    tiled.scales[5:] = tiled.scales[:, 3:] = 0x7F
    assert np.array_equal(tiled.dequantize(), q.dequantize())


PACKED, SCALES = buffers(4, 256)
Q = from_packed(PACKED, SCALES, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_packed(PACKED, SCALES[:, :15], 1), r"scales of shape \(4, 16\).*\(4, 15\)"),
        (lambda: from_packed(PACKED[:, :12], SCALES, 1), "whole blocks"),
        (lambda: from_packed(PACKED.view(np.int8), SCALES, 1), "packed must be uint8"),
        (lambda: from_packed(PACKED, SCALES.astype("f4"), 1), "scales must be uint8"),
        (lambda: from_packed(PACKED, SCALES | 0x7F, 1), r"0x7f at \(0, 0\)"),
        (lambda: from_packed(PACKED, SCALES, np.nan), "cannot be nan"),
        (lambda: from_packed(PACKED, SCALES, 0, divides=True), "divides cannot be 0"),
        (lambda: from_packed(PACKED, SCALES, [1, 2]), r"broadcasts to \(4, 1\)"),
        (lambda: from_packed(PACKED[0], SCALES[0], 1).to_tile_order(), "two dims"),
        (
            lambda: replace(Q, layout=la.assemble([[(4, 128)], [(256, 1)]])),
            "each of the 1024 codes once",
        ),
        (lambda: replace(Q, layout=la.assemble([[(4, 1)], [(256, 4)]])), "together in order"),
        (lambda: replace(Q, shape=(5, 256)), "cannot hold"),
        (lambda: replace(Q, scale_layout=la.Layout.row_major((8, 8))), "need scales of shape"),
    ],
)
def test_buffers_that_disagree_are_refused(call, message):
    with pytest.raises(la.QuantizationError, match=message):
        call()


def test_it_does_not_pass_for_an_array():
    with pytest.raises(TypeError, match="dequantize"):
        np.asarray(Q)


def test_the_matmul_operator_says_to_import_the_kernels_and_then_calls_them():
    code = """
import numpy as np, layoutalg as la
x, q = np.ones((2, 32), np.float32), la.quantize(np.ones((3, 32), np.float32))
for a, b in (x, q.T), (q, x.T):
    try:
        a @ b
    except TypeError as error:
        print("import refkernels" in str(error))
import refkernels
print((x @ q.T).shape, (q @ x.T).shape, (q @ q.T).round()[0, 0])
"""
    root = Path(la.__file__).parent.parent
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert printed == "True\nTrue\n(2, 3) (3, 2) 32.0\n"


def test_codes_start_on_a_cache_line():
    tensors = [la.quantize(np.ones((n, 128))) for n in (1, 3, 8, 4096)]
    tensors += [q.to_tile_order() for q in tensors]
    assert [q.packed.ctypes.data % 64 for q in tensors] == [0] * 8


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "int8", "int4"])
@pytest.mark.parametrize("k", [32, 37])
def test_a_shorter_shape_over_the_same_buffers_gets_zeros_as_padding(scheme, k):
    whole = la.quantize(np.random.default_rng(0).standard_normal((2, 5, 64)), scheme=scheme)
    for source in (whole, whole.to_tile_order()):
        before = source.packed.copy()
        short = replace(source.T, shape=(2, k, 5)).T
        assert (short.codes() == source.codes()[..., :k]).all()
        assert not replace(short, shape=short.layout.shape).codes()[..., k:].any()
        assert (source.packed == before).all()
        assert short.T.packed is short.packed


def test_a_copys_transpose_is_a_view_of_the_copy():
    q = la.QuantizedTensor.from_packed(np.ones((2, 8), "u1"), np.ones((2, 1), "u1"), [1, 2])
    assert q.T.shape == (16, 2)
    copied = pickle.loads(pickle.dumps(q))
    copied.tensor_scale[1] = 5
    assert copied.T.tensor_scale.tolist() == [[1, 5]]

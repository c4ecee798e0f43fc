import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from numpy.lib.stride_tricks import as_strided

import layoutalg as la
from layoutalg.strategies import layouts, tile_orders
from tests.layoutalg.drawn import maybe_swizzled
from tests.memory import scratch_bytes
from tests.oracle import table

ROWS = la.Layout.row_major((4, 6))
HUGE = la.Swizzled(la.Layout.row_major((2**20, 2**20)), la.atoms.SWIZZLE_128B, value_bits=16)


@given(basic_indices((4, 5, 6), allow_newaxis=True, min_dims=1), st.booleans())
def test_strides_in_both_directions(key, transposed):
    buffer = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
    view = buffer[key].T if transposed else buffer[key]
    layout = la.from_array(view, within=buffer)
    assert np.array_equal(layout.offsets(), view)
    assert la.fragments(la.from_array(view)) == la.fragments(layout)
    again = as_strided(buffer.ravel()[layout.base :], layout.shape, la.to_strides(layout, 2))
    assert np.array_equal(again, view)


def unpacked(buffer, bits):
    ones = np.unpackbits(buffer.view(np.uint8), bitorder="little").reshape(-1, bits)
    return ones @ (1 << np.arange(bits))


def assert_moves(src, dst, dtype, bits):
    random, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    words = -(-(int(table(src).max()) + 1) * bits // (8 * size))
    array = random.integers(0, 256, words * size, np.uint8).view(dtype)
    moved = la.relayout(array, src, dst, value_bits=bits)
    assert (moved.dtype, moved.size) == (
        array.dtype,
        -(-(table(dst).max() + 1) * bits // (8 * size)),
    )
    expected = np.zeros(8 * moved.nbytes // bits, np.int64)
    expected[table(dst)] = unpacked(array, bits)[table(src)]
    assert np.array_equal(unpacked(moved, bits), expected)


@given(
    layouts(max_size=200),
    st.sampled_from(
        [
            ("u1", 4),
            ("u4", 4),
            ("u1", 2),
            ("u1", 8),
            (ml_dtypes.bfloat16, 16),
            ("S3", 24),
            (">f4", 32),
        ]
    ),
    st.data(),
)
def test_relayout_between_any_two(src, kind, data):
    assert_moves(src, data.draw(layouts(src.shape, injective=True)), *kind)


@given(maybe_swizzled(layouts((6, 8))), maybe_swizzled(layouts((6, 8), injective=True)))
def test_relayout_with_swizzles(src, dst):
    assert_moves(src, dst, "u1", 8)


@given(tile_orders(), st.booleans())
def test_relayout_of_nibbles_to_tile_order(case, along_k):
    rows = (
        la.Layout.row_major((case.lines, case.k)).T
        if along_k
        else la.Layout.row_major((case.k, case.lines))
    )
    assert_moves(rows, case.matrix, "u1", 4)


@pytest.mark.parametrize("length", [4096, 4099, 10_000])
def test_long_runs(length):
    rows = la.Layout.row_major((3, length))
    assert_moves(rows, rows[::-1], "u2", 16)


def test_a_view_is_read_through_its_buffer():
    buffer = np.arange(48).reshape(6, 8)
    view = buffer[::-1, ::2].T
    assert np.array_equal(
        la.relayout(buffer, la.from_array(view, within=buffer), ROWS), view.ravel()
    )
    with pytest.raises(la.LayoutError, match="not C-contiguous"):
        la.relayout(buffer.T, la.from_array(buffer.T), la.Layout.row_major((8, 6)))


def test_no_elements_and_no_dims():
    assert la.relayout(np.arange(9), ROWS[:0], ROWS[:0]).shape == (0,)
    assert la.relayout(np.arange(9), ROWS[1, 2], ROWS[0, 1]).tolist() == [0, 8]


@pytest.mark.parametrize("transposed", [False, True])
def test_no_index_array_is_as_large_as_the_data(transposed):
    data, rows = np.zeros(2**22, np.uint8), la.Layout.row_major((2048, 4096))
    dst = (
        la.Layout.row_major((4096, 2048)).T
        if transposed
        else la.tile_order.rows_read(4096, 2048, (128, 8), 4)
    )
    assert scratch_bytes(lambda: la.relayout(data, rows, dst, value_bits=4)) < data.nbytes / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: la.relayout(np.zeros(24), ROWS, ROWS.T),
            r"src has shape \(4, 6\) and dst has shape \(6, 4\)",
        ),
        (
            lambda: la.relayout(np.zeros(23), ROWS, ROWS),
            "spans at least 24 values, and the array has 23",
        ),
        (
            lambda: la.relayout(np.zeros(24), ROWS, la.broadcast(ROWS[0], (4, 6))),
            "one would be lost",
        ),
        (lambda: la.relayout(np.zeros(24), la.assemble([[(4, -1)]]), ROWS[:, 0]), "a base of 3"),
        (lambda: la.relayout(np.zeros(24), ROWS, ROWS, value_bits=4), "does not suit float64"),
        (lambda: la.relayout([0] * 24, ROWS, ROWS), "NumPy array"),
        (lambda: la.to_strides(la.merge(ROWS.T), 4), "dim 0 is tiled"),
        (lambda: la.from_array(np.zeros(4, "u1,u4")["f1"]), "not whole 4-byte elements"),
        (lambda: la.from_array(np.zeros(4), within=np.zeros(4)), "does not lie within"),
        (lambda: la.from_array(np.zeros(4), within=np.zeros(8)[::2]), "must be contiguous"),
        (lambda: la.relayout(np.zeros(8, "u2"), HUGE, HUGE.layout), "the array has 8"),
        (lambda: la.from_array([1, 2]), "not a list"),
    ],
)
def test_refusals_say_why(call, message):
    with pytest.raises(la.LayoutError, match=message):
        call()

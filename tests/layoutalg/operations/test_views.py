"""Views against NumPy's, applied to the table of offsets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import layoutalg as la
from layoutalg.strategies import layouts
from tests.layoutalg.operations.test_algebra import gives
from tests.oracle import table

small = layouts(max_size=60)
MATRIX = la.Layout.row_major((4, 6))


@given(small, st.data())
def test_indexing(layout, data):
    key = data.draw(basic_indices(layout.shape, allow_newaxis=True))
    gives(lambda: layout[key], np.asarray(table(layout)[key]))


@pytest.mark.parametrize(
    "key",
    [
        ([3, 1],),
        (slice(None), [0, 1, 4, 5]),
        (0, slice(None), [0, -1]),
        (slice(None), 0, [0, -1]),
        (slice(None), 0, ..., [0, -1]),
        (np.array([True, False, True, False]),),
        (slice(None), [[0, 1], [3, 4]]),
        ([],),
        ([0, 1, 2], [1, 3, 5]),
        np.ix_([0, 2], [1, 2, 3]),
        (np.eye(4, 6, dtype=bool),),
        ([0, 1, 3],),
        (np.int8(-1), slice(np.int64(1), None)),
    ],
    ids=str,
)
def test_indexing_with_a_list(key):
    layout = la.Layout.row_major((4, 6, 5))
    gives(lambda: layout[key], table(layout)[key])


def test_a_slice_across_a_tile_boundary_and_one_of_a_huge_dim():
    assert la.assemble([[(4, 100), (8, 1)]])[6:10] == la.assemble([[(2, 94), (2, 1)]], base=6)
    huge = la.assemble([[(2**70, 100), (8, 1)]])
    assert huge[8::4] == la.assemble([[(2**70 - 1, 100), (2, 4)]], base=100)


@given(small, st.data())
def test_reshape(layout, data):
    shape = [extent for extent, _ in data.draw(layouts([layout.size])).dims[0]]
    gives(lambda: la.reshape(layout, [-1, *shape[1:]]), table(layout).reshape(shape))


@given(small, st.data())
def test_split_and_merge(layout, data):
    first = data.draw(st.integers(0, layout.ndim - 1))
    last = data.draw(st.integers(first, layout.ndim - 1))
    shape = layout.shape
    joined = la.merge(layout, first, last)
    assert np.array_equal(
        table(joined), table(layout).reshape(*shape[:first], -1, *shape[last + 1 :])
    )
    assert la.same_addresses(la.split(joined, first, shape[first : last + 1]), layout)


@given(small, st.integers(0, 3))
def test_broadcast(layout, extent):
    shape = (2, *(extent if e == 1 else e for e in layout.shape))
    assert np.array_equal(table(la.broadcast(layout, shape)), np.broadcast_to(table(layout), shape))


@given(small, st.sampled_from([4, 6, 8, 32]), st.sampled_from([4, 8, 16, 32]), st.data())
def test_recast_addresses_the_same_bits(layout, old, new, data):
    dim = data.draw(st.integers(0, layout.ndim - 1))
    last = np.moveaxis(table(layout), dim, -1)
    bits = (last[..., None] * old + np.arange(old)).reshape(*last.shape[:-1], -1)
    units = bits[..., ::new] // new
    if bits.shape[-1] % new == 0 and np.array_equal(
        bits.ravel(), (units[..., None] * new + np.arange(new)).ravel()
    ):
        recast = la.recast(layout, old, new, dim=dim)
        assert np.array_equal(np.moveaxis(table(recast), dim, -1), units)
        assert la.same_addresses(la.recast(recast, new, old, dim=dim), layout)
    else:
        with pytest.raises(la.LayoutError, match="not whole, aligned runs"):
            la.recast(layout, old, new, dim=dim)


def test_tile_order_in_words():
    words = la.recast(la.tile_order.rows_read(256, 16, (128, 8), 4), 4, 32)
    assert la.same_addresses(
        la.tile_by(words, (8, 16)), la.tile_order.words_in_tiles(256, 16, (128, 8))
    )


def test_empty_views():
    empty = MATRIX[:0]
    assert la.reshape(empty, (3, 0, 5)).shape == (3, 0, 5)
    assert la.tile_by(empty, (2, 3)).shape == (0, 2, 2, 3)
    assert empty[:, 1:].shape == (0, 5)
    assert la.assemble([[(2, 0), (2, 1)], [(2, 2)]])[1:, :0].shape == (3, 0)
    assert la.merge(MATRIX[1, 2]).offsets().tolist() == [8]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: la.recast(la.from_cute("(4,4):(1,6)"), 4, 32, dim=0), "not whole, aligned runs"),
        (lambda: la.recast(MATRIX.T, 16, 32), "dim=0 is"),
        (lambda: la.reshape(MATRIX, (5, -1)), r"24 elements do not make shape \(5, -1\)"),
        (
            lambda: la.reshape(MATRIX.T, (4, 6)),
            r"cut a fragment of \[\(6, 1\), \(4, 6\)\] unevenly",
        ),
        (lambda: la.split(MATRIX, 2, (2, 3)), "has no dim 2"),
        (lambda: la.merge(MATRIX, 1, 0), "comes after"),
        (lambda: la.broadcast(MATRIX, (8, 6)), "does not broadcast"),
        (lambda: MATRIX[4], "index 4 is outside dim 0"),
        (lambda: MATRIX[:, [6]], "outside dim 1"),
        (lambda: MATRIX[0, 0, 0], "at most 2 indices"),
        (lambda: MATRIX[[0], [6]], "out of bounds"),
        (lambda: MATRIX[[[0], [1, 2]]], "a list of indices"),
        (lambda: la.Layout.row_major(2**40)[range(2**39)], "at most 1048576"),
        (lambda: la.Layout.row_major(2**70)[[0, 1]], "int64"),
        (lambda: MATRIX[1.0], "must be an integer"),
        (lambda: MATRIX[True], "True"),
        (lambda: MATRIX[::0], "step cannot be zero"),
    ],
)
def test_refusals_say_why(call, message):
    with pytest.raises(la.LayoutError, match=message):
        call()


def test_a_slice_with_no_layout_is_refused_in_its_own_terms():
    tiled = la.assemble([[(2, 48), (4, 3)], [(4, 12), (3, 1)]])
    wanted = "the slice 1:6 of dim 1 .* offsets 1, 2, 12, 13, 14; take whole tiles of 3"
    for layout in (tiled, la.Swizzled(tiled, la.atoms.SWIZZLE_32B, value_bits=32)):
        with pytest.raises(la.LayoutError, match=f"no layout exists for {wanted}"):
            layout[:, 1:6]
    with pytest.raises(la.LayoutError, match="found no layout for the slice 1: of dim 0"):
        la.assemble([[(2**20, 12), (3, 1)]])[1:]

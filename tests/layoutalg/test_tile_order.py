"""The seven laws of tile order, against a brute-force address function."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutalg as la
from layoutalg import tile_order as to
from layoutalg.strategies import TileOrder, tile_orders
from tests import oracle


def kernel(case):
    return to.kernel_values_read(*case)


def offsets(case):
    return oracle.tile_offset(*np.ogrid[: case.k, : case.lines], case.k, case.tile)


@given(tile_orders())
def test_law_1_matrix_and_kernel_address_each_value_once(case):
    assert (case.matrix.shape, case.matrix.tile) == ((case.k, case.lines), case.tile)
    assert kernel(case).shape == (case.lines, case.k // 16, 16)
    assert np.array_equal(oracle.table(case.matrix), offsets(case))
    assert np.array_equal(oracle.table(kernel(case)).reshape(case.lines, -1).T, offsets(case))
    assert sorted(oracle.addresses(case.matrix)) == list(range(case.k * case.lines))


@given(tile_orders())
def test_law_2_the_kernel_statement_comes_back(case):
    assert to.kernel_values(case.matrix) == kernel(case)


@given(tile_orders(), st.integers(1, 128))
def test_law_3_addresses_do_not_depend_on_the_load(case, other):
    assert oracle.addresses(kernel(case._replace(words_per_load=other))) == oracle.addresses(
        kernel(case)
    )


@given(tile_orders())
def test_law_4_words_in_tiles(case):
    words = oracle.table(to.words_in_tiles(case.k, case.lines, case.tile))
    (x, j), r, tl = np.ogrid[: case.k // 8, : case.lines], case.tile[0] // 8, case.tile[1]
    assert np.array_equal(8 * words[j // tl, x // r, j % tl, x % r], offsets(case)[::8])


@given(tile_orders())
def test_law_5_rows_are_the_matrix_transposed(case):
    rows = to.rows_read(*case)
    assert np.array_equal(oracle.table(rows), offsets(case).T)
    assert rows.tile == case.tile[::-1]
    assert all(extent > 1 for dim in la.fragments(rows) for extent, _ in dim[1:])


@given(st.integers(1, 256), st.integers(1, 20))
def test_law_6_an_untiled_matrix_has_no_tile(k, lines):
    for matrix in (la.Layout.row_major((k, lines)), la.Layout.row_major((lines, k)).T):
        assert to.kernel_values(matrix) is None
        assert to.stored_tile(matrix) is None


@given(tile_orders())
def test_law_7_readers_learn_the_tile_from_the_matrix(case):
    assert to.stored_tile(case.matrix) == case.tile


def test_the_three_statements_of_one_buffer():
    case = TileOrder(256, 16, (128, 8), 4, "N")
    lines, blocks, inside = [(2, 2048), (8, 128)], [(2, 1024), (4, 32), (2, 16)], [(2, 8), (8, 1)]
    assert la.fragments(kernel(case)) == [lines, blocks, [(1, 1024), *inside]]
    assert la.fragments(case.matrix) == [[*blocks, (1, 1024), *inside], lines]
    assert la.fragments(to.rows_read(*case)) == [lines, blocks + inside]


@pytest.mark.parametrize(
    ("words", "coarse"),
    [
        *((w, [("KB", 8), ("MI", 8)]) for w in (1, 2, 3, 16, 128)),
        (4, [("KB", 2), ("KB", 4), ("MI", 8)]),
        (8, [("KB", 4), ("KB", 2), ("MI", 8)]),
        (64, [("KB", 8), ("MI", 4), ("MI", 2)]),
    ],
)
def test_a_load_splits_at_most_one_piece(words, coarse):
    storage = to.values_storage("M", (128, 8), words)
    assert storage == la.storage.Storage([("KI", 8), ("KI", 2), *coarse], ["KI", "KB", "MI"])


def test_a_load_of_four_words_is_served_once_the_statement_says_so():
    read, axes = {"KI": 16, "KB": 2}, to.values_axes("N")
    assert la.storage.serves(to.kernel_values_read(256, 16, (128, 8), 4), axes, read)
    assert not la.storage.serves(to.kernel_values_read(256, 16, (128, 8), 1), axes, read)


def test_other_tiles_are_not_taken_for_tile_order():
    lines_fastest = la.Layout.from_physical([4, 4, 16, 16], [1024, 256, 16, 1], [2, 2])
    unclosed = la.Layout.from_physical([2, 2, 32, 4], [128, 256, 1, 32], [2, 2])
    batched = la.assemble([[(2, 4096)], *TileOrder(256, 16, (128, 8), 4, "N").matrix.dims])
    assert [to.stored_tile(m) for m in (lines_fastest, unclosed, batched)] == [None] * 3
    assert [to.kernel_values(m) for m in (unclosed, batched)] == [None] * 2


def test_the_scheme():
    scheme = to.scheme()
    assert (scheme.value, scheme.block_scale, scheme.tensor_scale) == ("e2m1", "ue4m3", "f32")
    assert (scheme.block, scheme.packed_dim) == ((16, 1), 1)


@pytest.mark.parametrize("state", [to.words_in_tiles, lambda *a: to.kernel_values_read(*a, 4)])
@pytest.mark.parametrize(
    ("k", "lines", "tile", "message"),
    [
        (192, 8, (128, 8), "k=192 is not whole tiles of 128"),
        (136, 8, (128, 8), "k=136 is not whole tiles of 128"),
        (128, 12, (128, 8), "lines=12 is not whole tiles of 8"),
        (96, 8, (24, 8), "not a multiple of the 16-value block"),
        (128, 8, (8, 8), "at least 16, not 8"),
        (128, 8, (128, 0), "at least 1, not 0"),
        (0, 8, (128, 8), "k must be at least 1"),
        (128, 0, (128, 8), "lines must be at least 1"),
        (128, 8, 128, "a tile is a pair"),
    ],
)
def test_bad_sizes_are_refused(state, k, lines, tile, message):
    with pytest.raises(la.LayoutError, match=message):
        state(k, lines, tile)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to.kernel_values_read(128, 8, (128, 8), 0), "words_per_load"),
        (lambda: to.kernel_values_read(128, 8, (128, 8), 4, "K"), "across"),
        (lambda: to.matrix_values(la.Layout.row_major((4, 4))), "expected 3 logical dims"),
        (lambda: to.values_in_rows(la.Layout.row_major((4, 4, 4))), "expected 2 logical dims"),
        (lambda: to.kernel_values(la.assemble([[(16, 4)], [(2, 64), (4, 1)]])), "one block"),
    ],
)
def test_bad_statements_are_refused(call, message):
    with pytest.raises(la.LayoutError, match=message):
        call()

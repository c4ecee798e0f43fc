import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutalg as la
from layoutalg.strategies import layouts
from tests import oracle

TILED = la.assemble([[(2, 48), (4, 3)], [(4, 12), (3, 1)]])


def test_a_tiled_matrix():
    assert (TILED.shape, TILED.size, TILED.tile, TILED.is_tiled) == ((8, 12), 96, (4, 3), True)
    assert (
        TILED.offset(5, 7) == TILED.offset(np.int64(5), np.uint8(7)) == TILED.T.offset(7, 5) == 76
    )
    assert TILED.physical == ((2, 4, 4, 3), (48, 12, 3, 1), (2, 2))


def test_physical_order_is_level_major():
    layout = la.assemble([[(2, 144)], [(2, 72), (4, 6)], [(3, 24), (2, 3), (3, 1)]])
    assert layout.physical == ((2, 2, 3, 4, 2, 3), (144, 72, 24, 6, 3, 1), (1, 2, 3))


@given(layouts(), st.data())
def test_offsets_are_the_brute_force_addresses(layout, data):
    expected = oracle.table(layout)
    assert layout.offsets().dtype == np.int64
    assert np.array_equal(layout.offsets(), expected)
    coordinate = tuple(data.draw(st.integers(0, extent - 1)) for extent in layout.shape)
    assert layout.offset(*coordinate) == expected[coordinate]
    assert np.array_equal(
        layout.offset(*np.indices(layout.shape, np.uint16, sparse=True)), expected
    )


@given(layouts())
def test_every_form_gives_the_statement_back(layout):
    assert la.assemble(la.fragments(layout), layout.base) == layout
    assert la.Layout.from_physical(*layout.physical, base=layout.base) == layout
    assert eval(repr(layout), vars(la)) == layout
    assert {layout: 1}[pickle.loads(pickle.dumps(layout))] == 1


@given(layouts(), st.data())
def test_permuting_moves_no_data(layout, data):
    order = data.draw(st.permutations(range(layout.ndim)))
    assert np.array_equal(layout.permute(*order).offsets(), oracle.table(layout).transpose(order))


def test_equality_counts_idle_fragments():
    padded, plain = la.assemble([[(1, 7), (4, 1)]]), la.assemble([[(4, 1)]])
    assert padded != plain
    assert la.same_addresses(padded, plain)


def test_a_layout_cannot_be_changed():
    with pytest.raises(AttributeError):
        TILED.base = 1
    la.fragments(TILED)[0].clear()
    assert TILED.shape == (8, 12)


def test_no_dims_and_no_elements():
    assert la.assemble([], base=3).offsets() == la.assemble([], base=3).offset() == 3
    assert la.Layout.row_major((3, 0)).offsets().shape == (3, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: la.assemble([[(4, 1)], []]), "dim 1 has no fragment"),
        (lambda: la.assemble([(4, 1)]), "pairs for each dim"),
        (lambda: la.assemble([[(4, 1, 1)]]), r"an \(extent, stride\) pair"),
        (lambda: la.assemble([[(-4, 1)]]), "at least 0, not -4"),
        (lambda: la.assemble([[(4, 1.5)]]), "must be an integer, not 1.5"),
        (lambda: la.Layout.from_physical([2, 2], [1]), "2 dims but there are 1 strides"),
        (lambda: la.Layout.from_physical([2, 2, 2], [4, 2, 1], [2, 2]), "adds up to 4"),
        (lambda: la.Layout.from_physical([2, 2, 2], [4, 2, 1], [1, 1]), "adds up to 2"),
        (lambda: la.Layout.from_physical([2, 2], [2, 1], [0, 2]), "at least 1, not 0"),
        (lambda: la.fragments(TILED, rank=3), "has 2"),
        (lambda: la.assemble([[(8, 1)]]).tile, "two logical dims"),
        (lambda: TILED.offset(8, 0), "8 is outside dim 0"),
        (lambda: TILED.offset(0, -1), "-1 is outside dim 1"),
        (lambda: TILED.offset(np.arange(9), 0), "8 is outside dim 0"),
        (lambda: TILED.offset(np.zeros(2), 0), "must be an integer"),
        (lambda: TILED.offset(1), "takes 2 coordinates"),
        (lambda: TILED.permute(0, 0), "not an order"),
        (lambda: la.Layout.row_major((2**20, 2**20)).offsets(), "lists at most"),
        (lambda: la.assemble([[(3, 2**62)]]).offsets(), "int64"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(la.LayoutError, match=message):
        call()

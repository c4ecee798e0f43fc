import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import layoutalg as la
from tests import oracle
from tests.generators import layouts


@given(layouts())
def test_coalesce_keeps_the_addresses(layout):
    short = la.coalesce(layout)
    assert np.array_equal(oracle.table(short), oracle.table(layout))
    assert la.coalesce(short) == short


@given(layouts(), layouts(st.integers(-3, 8)))
def test_compose_is_right_or_refuses(a, b):
    b = la.assemble(b.dims, base=b.base - min(0, *oracle.addresses(b)))
    assume(max(oracle.addresses(b)) < a.size)
    try:
        composed = la.compose(a, b)
    except la.LayoutError:
        return
    assert np.array_equal(oracle.table(composed), oracle.table(a).ravel()[oracle.table(b)])


def test_compose_splits_a_fragment_where_it_must():
    a, b = la.assemble([[(2, 4), (10, 16)]]), la.assemble([[(3, 1)], [(4, 5)]])
    assert la.compose(a, b) == la.assemble([[(3, 16)], [(2, 4), (2, 80)]])


def test_compose_refuses_a_carry_and_an_index_out_of_range():
    a = la.assemble([[(2, 7), (6, 1)]])
    with pytest.raises(la.LayoutError, match="carry"):
        la.compose(a, la.assemble([[(3, 2)], [(2, 3)]]))
    with pytest.raises(la.LayoutError, match="0 to 12"):
        la.compose(a, la.assemble([[(2, 12)]]))


def test_the_atoms_follow_the_ptx_formulas():
    for lane in range(32):
        g, t = divmod(lane, 4)
        a = [(g + 8 * (v // 2 % 2), 2 * t + v % 2 + 8 * (v // 4)) for v in range(8)]
        b = [(2 * t + v % 2 + 8 * (v // 2), g) for v in range(4)]
        c = [(g + 8 * (v // 2), 2 * t + v % 2) for v in range(4)]
        assert [divmod(i, 16) for i in la.atoms.MMA_M16N8K16_A.offsets()[lane]] == a
        assert [divmod(i, 8) for i in la.atoms.MMA_M16N8K16_B.offsets()[lane]] == b
        assert [divmod(i, 8) for i in la.atoms.MMA_M16N8K16_C.offsets()[lane]] == c

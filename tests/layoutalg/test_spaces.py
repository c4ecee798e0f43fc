import numpy as np
import pytest

import layoutalg as la
from layoutalg.spaces import (
    Matrix,
    Space,
    as_matrix,
    contracted,
    merge,
    output_matrix,
    shared_depth,
)


def axes(matrix):
    return tuple(" ".join(part.axes) for part in matrix)


def test_merging_unites_axes_and_1_yields():
    assert merge(Space(B=1, K=4), Space(K=1, N=0), Space(B=3)) == Space(B=3, K=4, N=0)
    with pytest.raises(la.LayoutError, match="axis 'K' has extent 4 in one space and 5"):
        merge(Space(K=4), Space(K=5))


def test_the_depth_is_that_of_the_merged_operands():
    lhs, rhs, out = Space(M=8, R=1, K=4), Space(R=3, K=4, N=5), Space(M=8, N=5)
    assert contracted(lhs, out) == ("R", "K")
    assert shared_depth(lhs, rhs, out) == Space(R=3, K=4)
    assert shared_depth(Space(M=8), Space(N=5), out).size == 1


@pytest.mark.parametrize(
    ("lhs", "expected"),
    [("B M", ("B", "M", "P N")), ("B M P", ("B M", "P", "N")), ("", ("", "B", "M P N"))],
)
def test_the_output_as_a_matrix(lhs, expected):
    out = Space(B=2, M=3, P=4, N=5)
    assert axes(output_matrix(out, out.only(lhs.split()))) == expected


def test_an_operand_as_a_matrix():
    space = Space(B=2, M=8, U=1, KB=4, KI=16)
    assert axes(as_matrix(space, 8, 64)) == ("B", "M U", "KB KI")
    assert axes(as_matrix(space, 1, 16)) == ("B M U KB", "", "KI")
    for rows, columns, cause in [
        (8, 32, "make 64, not 32"),
        (4, 64, "make 8, not 4"),
        (32, 64, "16, not 32"),
    ]:
        with pytest.raises(la.LayoutError, match=cause):
            as_matrix(space, rows, columns)


def test_restating_keeps_every_address():
    space, layout = Space(KB=4, B=2, M=3, KI=5), la.Layout.row_major((4, 2, 3, 8))
    matrix = Matrix(Space(H=6, B=2), Space(M=3), Space(KB=4, KI=5))
    expected = layout.offsets()[..., :5].transpose(1, 2, 0, 3).reshape(2, 3, 20)
    assert np.array_equal(matrix.restate(layout, space).offsets(), [expected] * 6)
    with pytest.raises(la.LayoutError, match=r"axis 'B' .* has no place"):
        matrix._replace(batch=Space()).restate(layout, space)


@pytest.mark.parametrize("given", [[("M", 2), ("M", 2)], [("M", -1)], [("M", 2.0)], [(1, 2)], "MN"])
def test_what_is_no_space(given):
    with pytest.raises(la.LayoutError):
        Space(given)

"""Digit strings are checked: a slip in one is an error, never a layout."""

import pytest

import layoutalg as la
from refkernels.codegen.digits import Digits, Index
from refkernels.codegen.scope import Scope

D = Digits(row=2, column=3, lap=4)


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        (lambda: D.index("row row column", i="row"), "'row' is repeated"),
        (lambda: D.index("row column", i="row row"), "'row' is repeated"),
        (lambda: D.index("row column", i="row", j="row"), "'row' is repeated"),
        (lambda: D.buffer("row column", broadcast="row"), "'row' is repeated"),
        (lambda: D.size("row row"), "'row' is repeated"),
        (lambda: D.index("row colunm", i="row"), "'colunm' in 'row colunm.* is not one of"),
        (lambda: D.index("row column", i="rwo"), "'rwo' in 'rwo' is not one of"),
        (lambda: D.buffer("row", broadcast="lpa"), "'lpa'"),
        (lambda: D.buffer("row column", pad={"rwo": 1}), r"pad names \['rwo'\]"),
        (lambda: D.buffer("row", pad={"lap": 1}, broadcast="lap"), r"pad names \['lap'\]"),
        (lambda: D.index("row column", i="lap row"), "'lap' is neither stored nor broadcast"),
        (lambda: D.index("row column", i="row").without("j"), r"\['j'\] are not among"),
        (lambda: Index.of(la.Layout.row_major((2, 3)), "i i"), "a name of its own"),
        (lambda: Index.of(la.Layout.row_major((2, 3)), "i"), "a name of its own"),
    ],
)
def test_a_slip_is_refused(statement, complaint):
    with pytest.raises(la.LayoutError, match=complaint):
        statement()


def test_a_broadcast_digit_has_stride_zero():
    ring = D.buffer("row column", pad={"row": 1}, broadcast="lap")
    assert ring.index(i="lap row", j="column").layout == la.assemble([[(4, 0), (2, 4)], [(3, 1)]])


def test_one_index_is_written_alike_in_cuda_in_a_struct_and_in_c():
    index, cuda, c = D.index("row column", i="row", value="column"), Scope(), Scope(device=False)
    with cuda.struct("S") as struct:
        for scope in (cuda, struct, c):
            scope.function("at", index)
    assert str(c) == "static inline unsigned at(unsigned i) {\n  return i * 3;\n}\n"
    assert " ".join(str(cuda).split()) == (
        "__device__ unsigned at(unsigned i) { return i * 3; } "
        "struct S { static __device__ unsigned at(unsigned i) { return i * 3; } };"
    )

import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutalg as la
from layoutalg.strategies import layouts
from tests.layoutalg.drawn import maybe_swizzled

NESTED = la.assemble([[(4, 2)], [(2, 8), (2, 1)]])


@pytest.mark.parametrize(
    "text",
    [
        "(4,(2,2)):(2,(1,8))",
        "(_4,(_2,2)):(_2,(_1,_8))",
        "  ( 4 , (2, 2) )\t:\r\n(2, (1, 8))\n",
        "((4,), ((2,), (2,))):((2,), ((1,), (8,)))",
        "_0 o (4,(2,2)):(2,(1,8))",
    ],
)
def test_spellings(text):
    assert la.from_cute(text) == NESTED


def test_coordinates_are_kept_unless_the_flat_index_is_asked_for():
    assert la.from_cute("(2,3):(3,1)").offset(1, 2) == 5
    assert la.from_cute("(2,3):(3,1)", reverse=True).offsets().ravel().tolist() == [
        0,
        3,
        1,
        4,
        2,
        5,
    ]


@pytest.mark.parametrize(
    ("text", "dims"),
    [
        ("8:_-1", [[(8, -1)]]),
        ("(8):(1)", [[(8, 1)]]),
        ("((2,4)):((1,3))", [[(4, 3), (2, 1)]]),
        ("():()", []),
    ],
)
def test_small_ranks(text, dims):
    assert la.fragments(la.from_cute(text)) == dims
    assert la.from_cute(la.to_cute(la.assemble(dims))) == la.assemble(dims)


@given(maybe_swizzled(layouts()), st.booleans())
def test_printing_reads_back(layout, reverse):
    assert (
        la.from_cute(la.to_cute(layout, reverse=reverse), reverse=reverse, value_bits=8) == layout
    )


def test_a_swizzle_behind_a_pointer_counts_bytes():
    expected = la.Swizzled(la.Layout.row_major((8, 64)), la.atoms.SWIZZLE_128B, value_bits=16)
    assert la.from_cute("Sw<3,4,3> o smem_ptr[16b](unset) o (_8,_64):(_64,_1)") == expected
    assert la.from_cute("Sw<3,3,3> o _0 o (_8,_64):(_64,_1)", value_bits=16) == expected


def test_swizzles_as_python_prints_them_and_in_a_row():
    once = la.Swizzled(la.Layout.row_major((8, 64)), la.atoms.SWIZZLE_128B, value_bits=16)
    for swizzle in ("S<3,3,3>", "S<3, 3, 3>", "SW_3_3_3"):
        assert la.from_cute(f"{swizzle} o 0 o (8,64):(64,1)", value_bits=16) == once
    twice = la.from_cute("S<1,0,-2> o 5 o S<3,3,3> o 0 o (8,64):(64,1)", value_bits=16)
    assert (twice.offsets() == la.Swizzle(1, 0, -2, unit_bits=16)(once.offsets() + 5)).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at character 1, and found the end"),
        ("(4,8)", "expected ':' at character 6"),
        ("(4,8):(1,4", r"expected '\)'"),
        ("(4 8):(1 4)", r"expected '\)' at character 3"),
        ("(4,8):(1,4))", "expected the end"),
        ("(4,8):(1,(2,2))", "not nested alike"),
        ("(4,8):(1,2,3)", "not nested alike"),
        ("4:(1)", "not nested alike"),
        ("(4,8):(1@0,1@1)", "found '@0"),
        ("4.5:1", "found '.5"),
        ("-4:1", "at least 0"),
        ("\x1b[2J", r"found '\\x1b"),
        ("9" * 31 + ":1", "at most 30 digits"),
        ("(" * 33 + "1" + ")" * 33, "limit of 32"),
        ("(" * 20_000, "limit is 10000"),
        ("Sw<3,3,3> o _0 o 8:1", "value_bits="),
        (b"8:1", "not a bytes"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(la.LayoutError, match=message):
        la.from_cute(text)

"""Each operation's law, against brute force. A refusal is checked too: it must be true."""

import random

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import layoutalg as la
from layoutalg.strategies import layouts, restatements
from tests import oracle
from tests.oracle import addresses, table

small = {"max_size": 48}


def cute(text):
    return la.from_cute(text, reverse=True)


def gives(operation, expected):
    """The operation has exactly these offsets, or refuses because no layout has them."""
    try:
        result = operation()
    except la.LayoutError:
        assert not oracle.is_layout(expected)
        return False
    assert np.array_equal(table(result), expected)
    return True


def brute_complement(a, size):
    """Put a copy at each lowest free offset. None if the copies never just fill an interval."""
    offsets = addresses(
        la.assemble([[(e if s else 1, s) for e, s in dim] for dim in a.dims], a.base)
    )
    taken, starts = set(), []
    while len(taken) < size or not taken or max(taken) >= len(taken):
        starts.append(min(set(range(len(taken) + 1)) - taken) - min(offsets))
        taken |= {starts[-1] + offset for offset in offsets}
        if len(taken) < len(starts) * len(offsets) or len(starts) > 2 * (size + max(offsets)) + 2:
            return None
    return starts


@st.composite
def with_gaps(draw, **options):
    """Layouts that have a complement: a contiguous one, less one dim."""
    return draw(layouts(contiguous=True, **options).filter(lambda a: a.ndim > 1))[0]


@given(layouts(), st.data())
def test_coalesce_gives_one_shortest_statement(layout, data):
    short, other = la.coalesce(layout), data.draw(restatements(layout))
    assert np.array_equal(table(short), table(layout))
    assert la.coalesce(other) == short
    assert all(len(s) <= len(o) for s, o in zip(short.dims, other.dims, strict=True))


@given(layouts(**small), layouts(max_size=60))
def test_compose(b, inner):
    a = la.assemble([[(max(addresses(b)) // inner.size + 1, 7)], *inner.dims], inner.base)
    gives(lambda: la.compose(a, b), table(a).ravel()[table(b)])


@pytest.mark.parametrize("count", [1000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_random_compositions_off_powers_of_two(count):
    source, solved = random.Random(count), 0

    def stated(most_stride):
        def fragment():
            return source.choice([1, 2, 3, 3, 5, 6, 7, 10]), source.randint(0, most_stride)

        return la.assemble(
            [[fragment() for _ in range(source.randint(1, 2))] for _ in range(source.randint(1, 2))]
        )

    for _ in range(count):
        while True:
            a, b = stated(40), stated(source.choice([3, 12]))
            if (
                a.size <= 1000
                and 1 < b.size <= 100
                and a.size & a.size - 1
                and max(addresses(b)) < a.size
            ):
                break
        solved += gives(lambda a=a, b=b: la.compose(a, b), table(a).ravel()[table(b)])
    assert 0.3 < solved / count < 0.9


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("(10,2):(16,4)", "(3,4):(1,5)", "(3,(2,2)):(16,(80,4))"),
        ("(2,3):(1,2)", "(2,3):(3,1)", "(2,3):(3,1)"),
        ("(2,2):(2,1)", "2:3", "2:3"),
        ("(2,3,2):(5,1,12)", "3:3", "3:6"),
    ],
    ids=[
        "a fragment splits",
        "spelling does not matter",
        "a stride of two digits",
        "carries cancel",
    ],
)
def test_compositions_that_others_refuse(a, b, expected):
    assert la.compose(cute(a), cute(b)) == cute(expected)


@pytest.mark.parametrize(
    ("a", "b", "offsets"),
    [
        ("(6,2):(1,7)", "(3,2):(2,3)", "0, 2, 4, 3, 5, 8"),
        ("(2,2):(2,1)", "3:1", "0, 2, 1"),
        ("(3,2):(8,2)", "(2,2):(2,1)", "0, 16, 8, 2"),
    ],
)
def test_compositions_that_others_get_wrong(a, b, offsets):
    with pytest.raises(la.LayoutError, match=f"no layout exists.*{offsets}"):
        la.compose(cute(a), cute(b))


def test_composing_at_any_size():
    n = 3**30
    assert la.compose(
        la.Layout.row_major((n, n)).T, la.Layout.row_major((n, n)).T
    ) == la.Layout.row_major((n, n))
    with pytest.raises(la.LayoutError, match=r"found no layout.*too many to list"):
        la.compose(la.Layout.row_major((n, n)).T, la.assemble([[(n + 1, 1)]]))


@given(layouts(**small) | with_gaps(**small), st.integers(0, 100))
def test_complement(a, size):
    expected = brute_complement(a, size)
    if expected is None:
        with pytest.raises(la.LayoutError, match="has no complement"):
            la.complement(a, size)
    else:
        assert addresses(la.complement(a, size)) == expected


@given(layouts() | with_gaps(), st.sampled_from([0, 0, 0, 1, 5]))
def test_right_inverse(a, lowered):
    a = la.assemble(a.dims, a.base - lowered)
    offsets = addresses(a)
    if len(set(offsets)) == len(offsets):
        reach = min(set(range(a.size + 1)) - set(offsets))
        gives(lambda: la.right_inverse(a), np.array([offsets.index(i) for i in range(reach)], int))
    else:
        inverse = addresses(la.right_inverse(a))
        assert [offsets[i] for i in inverse] == list(range(len(inverse)))


@given(layouts(injective=True, max_size=100))
def test_left_inverse_is_right_or_refuses(a):
    try:
        inverse = la.left_inverse(a)
    except la.LayoutError:
        assume(False)
    assert [inverse.offset(offset) for offset in addresses(a)] == list(range(a.size))


@given(layouts(contiguous=True) | with_gaps())
def test_left_inverse_is_found_where_strides_divide(a):
    assert table(la.left_inverse(a))[addresses(a)].tolist() == list(range(a.size))


@pytest.mark.parametrize(
    "text", ["(2,2):(1,3)", "(2,2):(2,3)", "(2,3):(11,4)", "(3,2):(11,7)", "(4,2):(8,6)"]
)
def test_left_inverses_where_strides_do_not_divide(text):
    assert table(la.left_inverse(cute(text)))[addresses(cute(text))].tolist() == list(
        range(cute(text).size)
    )


@given(with_gaps(**small), st.integers(1, 3), st.data())
def test_divide(tiler, repeats, data):
    size = len(brute_complement(tiler, 1)) * tiler.size * repeats
    a, starts = data.draw(layouts([size])), brute_complement(tiler, size)
    gives(lambda: la.divide(a, tiler), table(a)[np.add.outer(starts, addresses(tiler))])


@given(with_gaps(max_size=24), layouts(max_size=12))
def test_product(a, b):
    starts = np.array(brute_complement(a, a.size * (max(addresses(b)) + 1)))
    expected = np.add.outer((starts - starts[0])[addresses(b)], addresses(a))
    if gives(lambda: la.product(a, b), expected) is False:
        return
    assert la.is_injective(la.product(a, b)) == la.is_injective(b)


def test_a_broadcast_layout_has_a_complement_and_products():
    a = cute("(4,2):(1,0)")
    assert la.complement(a, 8) == cute("2:4")
    assert la.product(a, cute("2:1")) == cute("((4,2),2):((1,0),4)")
    assert la.divide(cute("8:3"), a) == cute("((4,2),2):((3,0),12)")


@given(layouts((2, 3), contiguous=True), layouts((4, 5), injective=True))
def test_blocked_and_raked_products(a, b):
    copies = table(la.product(a, b)).reshape(4, 5, 2, 3)
    assert np.array_equal(
        table(la.blocked_product(a, b)), copies.transpose(0, 2, 1, 3).reshape(8, 15)
    )
    assert np.array_equal(
        table(la.raked_product(a, b)), copies.transpose(2, 0, 3, 1).reshape(8, 15)
    )


@given(layouts((12, 6)), st.sampled_from([1, 2, 3, 4, 6]), st.sampled_from([1, 2, 3]))
def test_tile_by(a, p, q):
    gives(lambda: la.tile_by(a, (p, q)), table(a).reshape(12 // p, p, 6 // q, q).swapaxes(1, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: la.compose(cute("12:1"), cute("2:12")), "indices 0 to 12"),
        (lambda: la.compose(cute("12:1"), (3, 4)), "must be a plain Layout, not a tuple"),
        (lambda: la.complement(cute("(2,2):(4,6)"), 24), "stride 6 lies inside the 8 offsets"),
        (lambda: la.complement(cute("(2,2):(1,3)"), 24), "stride 3 is no multiple of 2"),
        (lambda: la.complement(cute("0:1"), 24), "it is empty"),
        (lambda: la.left_inverse(cute("(2,2):(1,1)")), r"\(0, 1\) and \(1, 0\) share an offset"),
        (lambda: la.left_inverse(cute("2:-1")), "offset -1"),
        (lambda: la.divide(cute("10:1"), cute("4:1")), "does not divide 10 elements"),
        (lambda: la.divide(cute("8:1"), (4,)), "use tile_by"),
        (lambda: la.product(cute("2:2"), cute("3:1")), "no layout exists"),
        (
            lambda: la.tile_by(cute("(4,6):(1,4)"), (4, 4)),
            r"\(6, 4\) is not whole tiles of \(4, 4\)",
        ),
        (lambda: la.blocked_product(cute("4:1"), cute("(2,2):(1,2)")), "different ranks"),
    ],
)
def test_refusals_say_why(call, message):
    with pytest.raises(la.LayoutError, match=message):
        call()

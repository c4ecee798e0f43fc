import ast
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutalg as la
from layoutalg.addresses.linear import Linear
from layoutalg.operations.chains import layout_of
from layoutalg.strategies import check, layouts, swizzled
from tests.layoutalg.drawn import fewer
from tests.oracle import is_layout, table

low = layouts(max_size=96).filter(lambda a: a.offsets().max() < 2**12)
any_layout = layouts() | layouts().flatmap(lambda a: swizzled(a, max_swizzles=1))


def count(layout):
    return sum(map(len, la.coalesce(getattr(layout, "layout", layout)).dims))


@given(any_layout)
def test_a_table_gives_its_layout_back_in_the_fewest_fragments(layout):
    found = la.from_offsets(table(layout))
    assert np.array_equal(table(found), table(layout))
    assert isinstance(found, la.Layout) == is_layout(table(layout))
    if isinstance(layout, la.Layout):
        assert found == la.coalesce(layout)
    elif isinstance(found, la.Swizzled):
        assert count(found) <= count(layout)


@fewer(2)
@given(low.flatmap(swizzled))
def test_two_swizzles_in_a_row(layout):
    assert np.array_equal(table(la.from_offsets(table(layout))), table(layout))


@fewer(5)
@given(st.lists(st.integers(0, 2**20), min_size=2, max_size=8))
def test_any_map_on_bits(numbers):
    offsets = table(layout_of(Linear(tuple(numbers[1:]), numbers[0]), [2 ** len(numbers[1:])], 8))
    assert np.array_equal(table(la.from_offsets(offsets)), offsets)


@fewer(2)
@given(any_layout, st.data())
def test_with_two_entries_exchanged_it_is_exact_or_refuses(layout, data):
    offsets = table(layout)
    pair = [data.draw(st.integers(0, offsets.size - 1)) for _ in range(2)]
    offsets.flat[pair] = offsets.flat[pair[::-1]]
    try:
        found = la.from_offsets(offsets)
    except la.LayoutError as error:
        shown = re.findall(r"(\([\d, ]+\)),? (?:which )?has (?:offset )?(\d+)", str(error))
        assert not is_layout(offsets)
        assert len(shown) == 4
        assert all(offsets[ast.literal_eval(at)] == int(value) for at, value in shown)
    else:
        assert np.array_equal(table(found), offsets)


def test_a_refusal_points_at_the_entry_that_is_out_of_place():
    for layout in (
        rows := la.Layout.row_major((24, 64)),
        la.Swizzled(rows, la.atoms.SWIZZLE_128B, value_bits=16),
    ):
        offsets = layout.offsets()
        offsets[19, [41, 50]] = offsets[19, [50, 41]]
        with pytest.raises(la.LayoutError, match=r"\(19, 41\) has offset \d+, but"):
            la.from_offsets(offsets)


def test_the_hardware_swizzle_is_named():
    tile = la.Swizzled(la.Layout.row_major((40, 64)), la.atoms.SWIZZLE_128B, value_bits=16)
    assert la.from_offsets(tile.offsets().astype(np.uint16), value_bits=16) == tile


@pytest.mark.parametrize(
    ("rows", "columns", "pitch"), [(20, 192, 192), (64, 64, 72), (9, 448, -448)]
)
def test_a_column_that_is_flipped_by_its_row_under_any_pitch(rows, columns, pitch):
    row, column = np.indices((rows, columns))
    offsets = row * pitch + (column ^ row % 8 * 8)
    assert np.array_equal(table(la.from_offsets(offsets)), offsets)


def test_a_swizzle_that_comes_before_the_strides():
    rows = la.Swizzled(la.Layout.row_major((24, 64)), la.atoms.SWIZZLE_128B, value_bits=16)
    layout = la.compose(la.Layout.row_major((24, 64)).T, rows)
    assert la.from_offsets(layout.offsets(), value_bits=16) == layout


def test_small_and_strange_tables():
    assert la.from_offsets(5) == la.Layout([], base=5)
    assert la.from_offsets([[-3], [-7]]) == la.Layout([[(2, -4)], [(1, 0)]], base=-3)
    assert la.from_offsets(np.zeros((3, 0))).shape == (3, 0)
    for bad, cause in [
        ([0.0, 1.0], "not float64"),
        ([True, False], "not bool"),
        ([[0, 1], [2]], "array of integers"),
        ([0, 2**70], "up to 64 bits"),
        (np.uint64([0, 2**63]), "int64"),
        (np.broadcast_to(0, (2**20, 2**20)), "at most"),
        (np.arange(-5, 6) ** 3, "found no layout"),
    ]:
        with pytest.raises(la.LayoutError, match=cause):
            la.from_offsets(bad)


@fewer(2)
@given(st.sampled_from([1, 2, 4, 8, 16, 32, 64]), st.booleans(), st.data())
def test_a_packer_gives_its_layout_back(bits, with_swizzle, data):
    layout = data.draw(layouts(injective=True, max_size=300))
    layout = (
        data.draw(swizzled(layout, max_swizzles=1, value_bits=bits)) if with_swizzle else layout
    )
    padding = data.draw(st.sampled_from([0, 1, 2**bits - 1]))

    def packer(values):
        slots = np.full(table(layout).max() // 8 * 8 + 16, padding, values.dtype)
        slots[table(layout)] = values
        if bits >= 8:
            return slots.tobytes()
        return np.bitwise_or.reduce(slots.reshape(-1, 8 // bits) << np.uint8(range(0, 8, bits)), 1)

    found = la.infer(packer, layout.shape, value_bits=bits)
    assert la.same_addresses(found, layout)
    check(found, packer=packer, value_bits=bits)


def test_blackwells_scales_are_recovered_with_their_padding():
    def packer(scales):
        padded = np.pad(scales, [(0, 0), (0, -scales.shape[1] % 4)])
        return padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).copy()

    assert la.infer(packer, (256, 12), value_bits=8) == la.atoms.scales_128x4(256, 12)
    assert la.same_addresses(
        la.infer(packer, (256, 3), value_bits=8), la.atoms.scales_128x4(256, 3)[:, :3]
    )


@pytest.mark.parametrize(
    ("packer", "cause"),
    [
        (lambda v: v.ravel()[:-1].copy(), r"does not hold the value of \(19, 29\)"),
        (lambda v: v * 0, r"does not hold the value of \(0, 0\)"),
        (lambda v: np.concatenate([v, v[7:8]]), r"value of \(7, 0\) more than once"),
        (lambda v: v[v > 0], "bytes for some values"),
        (lambda v: v[np.random.default_rng(0).permutation(20)], "found no layout"),
        (lambda v: v.tolist(), "must return an array"),
    ],
)
def test_what_is_not_a_packer_is_refused(packer, cause):
    with pytest.raises(la.LayoutError, match=cause):
        la.infer(packer, (20, 30), value_bits=8)


@pytest.mark.parametrize(
    "recode",
    [lambda v: v ^ 8, lambda v: 15 - v, lambda v: (v << 1 | v >> 3) & 15],
    ids=["offset binary", "complement", "rotated bits"],
)
def test_a_recoding_is_not_taken_for_a_move(recode):
    """At 16 x 16, each of these maps the digits of a flat index to those of another."""

    def packer(codes):
        return recode(codes[:, 0::2]) | recode(codes[:, 1::2]) << 4

    with pytest.raises(la.LayoutError, match="must move values and not change them"):
        la.infer(packer, (16, 16), value_bits=4)

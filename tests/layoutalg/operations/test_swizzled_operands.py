"""The laws of `test_algebra` again, where either operand is swizzled."""

import random

import numpy as np
import pytest

import layoutalg as la
from layoutalg import witness
from layoutalg.addresses.linear import Linear
from layoutalg.operations.chains import layout_of
from tests.oracle import addresses, is_layout, table

each_depth = pytest.mark.parametrize("count", [120, pytest.param(5000, marks=pytest.mark.slow)])
HARDWARE = la.atoms.SWIZZLE_128B


class Source(random.Random):
    """Seeded operands. Hypothesis would spend longer drawing these than the laws take."""

    def plain(self, extents, gaps):
        parts = [self.choice(extents) for _ in range(self.randint(1, 4))]
        strides, reach = {}, 1
        for i in self.sample(range(len(parts)), len(parts)):
            strides[i] = reach * self.choice(gaps) * self.choice([1, 1, 1, -1])
            reach = max(abs(strides[i]) * parts[i], reach)
        cut = self.randint(0, len(parts) - 1)
        fragments = [(extent, strides[i]) for i, extent in enumerate(parts)]
        dims = [fragments[:cut] or [(1, 0)], fragments[cut:]]
        base = self.choice([0] if gaps == [1] else [0, 0, 0, 1, 8])
        return la.Layout(dims, base=base - min(addresses(la.Layout(dims))))

    def swizzle(self):
        bits = self.randint(1, 2)
        shift = self.randint(bits, 3) * self.choice([1, 1, -1])
        return la.Swizzle(bits, self.randint(0, 1), shift, unit_bits=8)

    def operand(self, most=64, kinds=(0, 1, 1, 2, 3, 4)):
        extents = self.choice([[2, 2, 4], [1, 2, 3, 4, 5, 8]])
        gaps, kind = self.choice([[1], [1, 2], [0, 1, 1, 3]]), self.choice(kinds)
        layout = self.plain(extents, gaps)
        if kind == 4:  # any map on bits
            columns = tuple(self.randrange(16) for _ in range(self.randint(2, 4)))
            layout = layout_of(
                Linear(columns, self.choice([0, 0, 5])), [2, 2 ** len(columns[1:])], 8
            )
        elif kind:
            links = [self.swizzle() for _ in range(1 + (kind == 2))]
            layout = la.Swizzled(layout, links, value_bits=8)
        if kind == 3:
            layout = la.compose(self.covering(layout, extents, gaps), layout)
        return layout if layout.size <= most else self.operand(most, kinds)

    def covering(self, b, extents, gaps):
        tile = self.plain(extents, gaps)
        tiles = (max(addresses(b)) // tile.size + 1, max(addresses(tile)) + 1)
        return la.Layout([[tiles], *tile.dims], base=tile.base)


def cases(count, **options):
    source = Source(count)
    return [(source.operand(**options), source) for _ in range(count)]


def has(layout, expected):
    """By the oracle and by its own arithmetic, and its `repr` states it again."""
    assert np.array_equal(table(layout), expected)
    assert np.array_equal(layout.offsets(), expected)
    assert eval(repr(layout), vars(la)) == layout


def starts_of_copies(a, size):
    """Put a copy at each lowest free offset. None if the copies never just fill an interval."""
    offsets = set(addresses(a))
    taken, starts = set(), []
    while len(taken) < size or not taken or max(taken) >= len(taken):
        starts.append(min(set(range(len(taken) + 1)) - taken) - min(offsets))
        taken |= {starts[-1] + offset for offset in offsets}
        if len(taken) < len(starts) * len(offsets) or len(taken) > 2 * (
            size + 2 * max(offsets) + 1
        ):
            return None
    return np.array(starts)


@each_depth
def test_compose_refuses_only_indices_past_the_end(count):
    for b, source in cases(count, kinds=[1, 2, 3, 4]):
        if isinstance(b, la.Layout):  # its swizzle came to nothing
            continue
        for a in source.covering(b, [2, 3, 4], [0, 1, 2]), source.operand(256):
            if max(addresses(b)) < a.size:
                has(la.compose(a, b), table(a).ravel()[table(b)])
            else:
                with pytest.raises(la.LayoutError, match="cannot compose"):
                    la.compose(a, b)


@each_depth
def test_left_inverse(count):
    refused = 0
    for a, _ in cases(count):
        try:
            inverse = la.left_inverse(a)
        except la.LayoutError as error:
            injective = len(set(addresses(a))) == a.size
            assert ("found no" if injective else "share an offset") in str(error)  # noqa: PT017
            assert not la.is_contiguous(a)
            refused += injective
            continue
        assert table(inverse)[addresses(a)].tolist() == list(range(a.size))
        if isinstance(a, la.Swizzled):
            has(la.compose(inverse, a), np.arange(a.size).reshape(a.shape))
    assert refused < count / 10


@each_depth
def test_right_inverse(count):
    refusals = []
    for a, _ in cases(count):
        try:
            offsets, inverse = addresses(a), addresses(la.right_inverse(a))
        except la.LayoutError as error:
            refusals.append(str(error))
            continue
        assert [offsets[i] for i in inverse] == list(range(len(inverse)))
        assert len(set(offsets)) < len(offsets) or len(inverse) not in offsets
    assert len(refusals) < count / 200
    assert all(refusal.startswith("found no") for refusal in refusals)


@each_depth
def test_complement_products_and_division(count):
    solved = 0
    for a, source in cases(count, most=32):
        size, b = source.randint(0, 80), source.operand(8)
        try:
            filling = la.complement(a, size)
        except la.LayoutError:
            assert not la.is_injective(a) or starts_of_copies(a, size) is None
            continue
        starts = starts_of_copies(a, size)
        has(filling, starts)

        filled = len(starts) * len(set(addresses(a)))
        whole = la.Swizzled(la.Layout([[(filled, 3)]]), source.swizzle(), value_bits=8)
        has(la.divide(whole, a), table(whole)[np.add.outer(starts, addresses(a))])

        starts = starts_of_copies(a, a.size * (max(addresses(b)) + 1))
        shifts = (starts - starts[0])[table(b)]
        copies = np.add.outer(shifts, table(a))
        if isinstance(b, la.Swizzled) or is_layout(shifts):
            shape = np.multiply(a.shape, b.shape)
            has(la.product(a, b), copies.reshape(b.size, a.size))
            has(la.blocked_product(a, b), copies.transpose(0, 2, 1, 3).reshape(shape))
            has(la.raked_product(a, b), copies.transpose(2, 0, 3, 1).reshape(shape))
            solved += 1
    assert solved > count / 4


def test_a_product_whose_swizzles_move_nothing_may_still_need_a_chain():
    idle = la.Swizzle(bits=1, base=1, shift=5, unit_bits=8)
    a = la.Swizzled(la.Layout([[(2, -2)]], base=2), idle, value_bits=8)
    b = la.Swizzled(la.Layout([[(5, 1)]], base=1), idle, value_bits=8)
    has(la.product(a, b), np.array([[3, 1], [6, 4], [7, 5], [10, 8], [11, 9]]))


@each_depth
def test_views_and_proofs(count):
    for a, source in cases(count):
        offsets = table(a)
        has(la.coalesce(a).T, offsets.T)
        has(la.merge(a)[None], offsets.reshape(1, -1))
        has(
            la.recast(a, 8, 4),
            np.stack([2 * offsets, 2 * offsets + 1], -1).reshape(len(offsets), -1),
        )
        assert la.is_injective(a) == (len(set(offsets.flat)) == a.size)
        assert la.is_contiguous(a) == (sorted(offsets.flat) == list(range(a.size)))
        other = la.Swizzled(a, [source.swizzle(), source.swizzle()], value_bits=8)
        differing = np.argwhere(table(other) != offsets).tolist()
        assert witness.difference(a, other) == (tuple(differing[0]) if differing else None)
        runs = [offsets.reshape(-1, w) for w in range(1, a.shape[1] + 1) if a.shape[1] % w == 0]
        whole = [
            r.shape[1]
            for r in runs
            if (r == r[:, :1] // r.shape[1] * r.shape[1] + range(r.shape[1])).all()
        ]
        assert la.widest_vector(a) == max(whole)
        wanted = source.randint(-1, offsets.max() + 1)
        holders = [tuple(at) for at in np.argwhere(offsets == wanted).tolist()]
        if len(holders) < 2:
            assert la.coordinate_at(a, wanted) == (holders[0] if holders else None)
        else:
            with pytest.raises(la.LayoutError, match="more than one"):
                la.coordinate_at(a, wanted)


def test_results_are_as_short_as_the_usual_statement():
    rows = la.Layout.row_major((24, 64))
    tile = la.Swizzled(rows, HARDWARE, value_bits=16)
    assert la.left_inverse(tile) == la.right_inverse(tile) == la.coalesce(la.merge(tile))
    assert la.compose(rows, tile) == tile
    assert la.compose(tile, tile) == la.compose(la.left_inverse(tile), tile) == rows
    assert la.complement(tile, 3072) == la.Layout([[(2, 1536)]])
    assert la.blocked_product(tile[:8], la.Layout.row_major((3, 1))) == tile


@pytest.mark.parametrize(
    "strided",
    [
        la.Layout.row_major((2**25, 2**25)).T,
        la.tile_order.rows_read(14336, 3 * 2**30, (64, 8), 4),
    ],
    ids=["powers of two", "odd extents"],
)
def test_at_sizes_that_cannot_be_listed(strided):
    a = la.Swizzled(strided, HARDWARE, value_bits=16)
    fine = la.Swizzle(1, 0, 1, unit_bits=16)
    one, other = (
        la.Swizzled(strided, s, value_bits=16) for s in ([HARDWARE, fine], [fine, HARDWARE])
    )
    assert la.same_addresses(one, other)
    assert witness.difference(one, a) in ((2, 0), (0, 2))
    assert la.widest_vector(one, dim=0) == la.widest_vector(one, dim=1) == 1
    rows, at = la.Layout.row_major(a.shape), (2**25 - 3, 14001)
    for layout in (a, one):
        left, right = la.left_inverse(layout), la.right_inverse(layout)
        assert left.offset(layout.offset(*at)) == rows.offset(*at)
        assert la.coordinate_at(left, rows.offset(*at)) == (layout.offset(*at),)
        assert la.is_contiguous(left)
        assert la.same_addresses(left, right)
        assert la.compose(left, layout) == rows
        assert la.compose(layout, right) == la.Layout.row_major([a.size])
        assert la.complement(layout, 2 * a.size) == la.Layout([[(2, a.size)]])
    with pytest.raises(la.LayoutError, match="cannot compose"):
        la.compose(la.Layout.row_major([a.size - 1]), a)

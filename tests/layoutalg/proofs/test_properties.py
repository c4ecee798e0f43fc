"""Proofs and their witnesses against enumeration, with and without a swizzle."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutalg as la
from layoutalg import witness
from layoutalg.strategies import layouts, restatements
from tests.layoutalg.drawn import maybe_swizzled
from tests.oracle import table

anything = maybe_swizzled(
    layouts()
    | layouts(contiguous=True)
    | layouts((4, 8), injective=True)
    | layouts((4, 8), contiguous=True)
)


@given(anything)
def test_is_injective(layout):
    offsets, clash = table(layout), witness.collision(layout)
    assert np.array_equal(layout.offsets(), offsets)
    assert la.is_injective(layout) == (clash is None) == (len(np.unique(offsets)) == offsets.size)
    if clash:
        assert clash[0] < clash[1]
        assert offsets[clash[0]] == offsets[clash[1]]


@given(anything)
def test_is_contiguous(layout):
    offsets, shown = table(layout), witness.not_contiguous(layout)
    contiguous = sorted(offsets.flat) == list(range(offsets.size))
    assert la.is_contiguous(layout) == (shown is None) == contiguous
    if shown and len(shown) == 1:
        assert not 0 <= offsets[shown[0]] < offsets.size
    elif shown:
        assert shown[0] != shown[1]
        assert offsets[shown[0]] == offsets[shown[1]]


@given(layouts(), st.data())
def test_same_addresses(layout, data):
    a = data.draw(maybe_swizzled(st.just(layout)))
    near = layouts(layout.shape[:1]).map(
        lambda one: la.assemble(one.dims + layout.dims[1:], max(layout.base, one.base))
    )
    b = data.draw(maybe_swizzled(restatements(layout)) | layouts(layout.shape) | near)
    differing = np.argwhere(table(a) != table(b)).tolist()
    assert la.same_addresses(a, b) == (not differing)
    assert witness.difference(a, b) == (tuple(differing[0]) if differing else None)


@given(anything, st.data())
def test_widest_vector(layout, data):
    dim = data.draw(st.integers(0, layout.ndim - 1))
    offsets, extent = np.moveaxis(table(layout), dim, -1), layout.shape[dim]
    served = []
    for width in range(1, min(extent, 40) + 2):
        places = np.arange(extent) % width
        good = offsets == offsets[..., np.arange(extent) - places] // width * width + places
        good[..., extent - extent % width :] = False
        broken = witness.broken_vector(layout, width, dim=dim)
        assert (broken is None) == good.all()
        assert broken is None or not np.moveaxis(good, -1, dim)[broken]
        served += [width] * (broken is None)
    widest = la.widest_vector(layout, dim=dim)
    assert widest == max(served) or (
        widest > 41 and witness.broken_vector(layout, widest, dim=dim) is None
    )


@given(anything, st.data())
def test_coordinate_at(layout, data):
    offsets = table(layout)
    offset = data.draw(st.sampled_from(offsets.ravel().tolist())) + data.draw(st.integers(-1, 1))
    holders = [tuple(at) for at in np.argwhere(offsets == offset).tolist()]
    if len(holders) > 1:
        with pytest.raises(la.LayoutError, match="more than one coordinate"):
            la.coordinate_at(layout, offset)
    else:
        assert la.coordinate_at(layout, offset) == (holders[0] if holders else None)


def test_shapes_must_match():
    a, b = la.Layout.row_major((4, 8)), la.Layout.row_major((8, 4))
    assert not la.same_addresses(a, b)
    with pytest.raises(la.LayoutError, match="shapes differ"):
        witness.difference(a, b)


def test_proofs_list_nothing():
    a, b = (la.tile_order.rows_read(3 * 2**40, 2**40, (128, 8), words) for words in (4, 64))
    assert la.same_addresses(a, b)
    assert la.is_injective(a)
    assert la.is_contiguous(a)
    assert la.widest_vector(a) == 128
    assert la.coordinate_at(a, a.offset(10**11, 10**12)) == (10**11, 10**12)
    woven = la.assemble([[(10**9, 10**9 + 7)], [(10**9 + 8, 10**9 - 1)]])
    assert witness.collision(woven) == ((0, 10**9 + 7), (10**9 - 1, 0))


def test_past_the_budget_it_does_not_guess():
    source = random.Random(0)
    with pytest.raises(la.LayoutError, match=r"undecided.*200000 steps"):
        la.is_injective(la.assemble([[(2, source.getrandbits(80)) for _ in range(40)]]))

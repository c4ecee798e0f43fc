"""Composition, and what is built on it: cutting a layout into tiles, and repeating a tile."""

from collections.abc import Callable, Sequence
from typing import overload

from layoutalg.addresses.links import hull
from layoutalg.addresses.search import find_stray
from layoutalg.errors import LayoutError, integers
from layoutalg.layout import (
    Dim,
    Layout,
    extent_of,
    flat,
    merge_fragments,
    require_plain,
    wrap_parts,
)
from layoutalg.operations.chains import add_layouts, simplify_links, unswizzle_offsets
from layoutalg.operations.inverses import complement
from layoutalg.operations.views import coalesce, merge, split
from layoutalg.strided.composition import compose_strided
from layoutalg.swizzle import AnyLayout, L, P, Swizzled, change_strided, links_of, split_swizzle


@overload
def compose(a: L, b: Layout) -> L: ...
@overload
def compose(a: AnyLayout, b: AnyLayout) -> AnyLayout: ...
def compose(a: AnyLayout, b: AnyLayout) -> AnyLayout:
    """`a` read through `b`: `compose(a, b).offsets() == a.offsets().ravel()[b.offsets()]`.

    Either may be swizzled. Every other column of a column-major matrix:

    >>> compose(Layout([[(4, 1)], [(6, 4)]]), Layout([[(4, 6)], [(3, 2)]]))
    Layout([[(4, 1)], [(3, 8)]])
    """
    if not isinstance(b, Swizzled):
        if isinstance(a, Swizzled):
            return change_strided(a, lambda inner: compose(inner, b))
        inner = require_plain(b, "compose's second layout")
        return wrap_parts(*compose_strided(require_plain(a), inner))
    if (at := find_stray(*links_of(b), a.size)) is not None:
        raise LayoutError(
            f"cannot compose: {b} gives the index {b.offset(*at)} at {at}, "
            f"and {a} has {a.size} elements"
        )
    return _join_chains(a, b, a.value_bits if isinstance(a, Swizzled) else b.value_bits)


def _join_chains(a: AnyLayout, b: AnyLayout, value_bits: int) -> AnyLayout:
    (outer, after), (inner, before) = links_of(a), links_of(b)
    return simplify_links(inner, [*before, outer, *after], value_bits)


@overload
def divide(a: L, tiler: Layout) -> L: ...
@overload
def divide(a: AnyLayout, tiler: AnyLayout) -> AnyLayout: ...
def divide(a: AnyLayout, tiler: AnyLayout) -> AnyLayout:
    """Cut `a` into copies of `tiler`. The two dims are which tile, and the place in it.

    `divide(a, t)(j, i) == a(t(i) + c(j))`, where `c` is `complement(t, a.size)`. The tiles must
    cover `a` exactly.

    >>> divide(Layout([[(12, 5)]]), Layout([[(3, 2)]]))
    Layout([[(2, 30), (2, 5)], [(3, 10)]])
    """
    if not isinstance(tiler, Swizzled):
        require_plain(tiler, "the tiler (for a shape, use tile_by)")
    size, offsets = split_swizzle(a)[0].size, unswizzle_offsets(tiler)
    starts = complement(offsets, size)
    covered = starts.size * extent_of(f for f in flat(offsets) if f[1])
    if covered != size:
        raise LayoutError(f"{tiler} does not divide {size} elements: its copies cover {covered}")
    return compose(a, add_layouts(starts, merge(tiler)))


def tile_by(layout: L, shape: Sequence[int]) -> L:
    """Tiles of one size for each dim. The dims that count tiles come first, then a tile's own.

    `tile_by(a, (p, q))(I, J, i, j) == a(I * p + i, J * q + j)`.

    >>> tile_by(Layout.row_major((4, 6)), (2, 3))
    Layout([[(2, 12)], [(2, 3)], [(2, 6)], [(3, 1)]])
    """

    def change(inner: Layout) -> Layout:
        sizes, ndim = integers(shape, "a tile's extent", least=1), inner.ndim
        if len(sizes) != ndim or any(e % s for e, s in zip(inner.shape, sizes, strict=True)):
            raise LayoutError(f"shape {inner.shape} is not whole tiles of {sizes}")
        for d in reversed(range(ndim)):
            inner = split(inner, d, (-1, sizes[d]))
        return inner.permute(*range(0, 2 * ndim, 2), *range(1, 2 * ndim, 2))

    return change_strided(layout, change)


def product(a: P, b: P) -> P:
    """Repeat `a` in the places that `b` numbers. The dims are which copy, and the place in it.

    `product(a, b)(j, i) == a(i) + c(b(j)) - c(0)`, where `c` is the complement of `a`.

    >>> product(Layout([[(2, 2)]]), Layout([[(4, 1)]]))
    Layout([[(2, 4), (2, 1)], [(2, 2)]])
    """
    return coalesce(_place_copies(merge(a), merge(b)))


def blocked_product(a: P, b: P) -> P:
    """Copies of `a` side by side, arranged as `b`. Along each dim, `a`'s coordinate is the finer.

    `blocked_product(a, b)(J * a.shape + I) == product(a, b)(J, I)`, for coordinates J and I.

    >>> blocked_product(Layout.row_major((2, 2)), Layout.row_major((1, 2))).offsets()
    array([[0, 1, 4, 5],
           [2, 3, 6, 7]])
    """
    return _join_dims(a, b, lambda own, copies: copies + own)


def raked_product(a: P, b: P) -> P:
    """Copies of `a` interleaved, arranged as `b`. Along each dim, `b`'s coordinate is the finer.

    `raked_product(a, b)(I * b.shape + J) == product(a, b)(J, I)`, for coordinates J and I.

    >>> raked_product(Layout.row_major((2, 2)), Layout.row_major((1, 2))).offsets()
    array([[0, 4, 1, 5],
           [2, 6, 3, 7]])
    """
    return _join_dims(a, b, lambda own, copies: own + copies)


def _place_copies(a: P, b: P) -> P:
    """Copies of `a` arranged as `b`. The dims are `b`'s, which choose a copy, and then `a`'s."""
    places = complement(a, a.size * max(hull(*links_of(b))[1] + 1, 0))
    shifts = compose(Layout(places.dims), b)
    if isinstance(shifts, Layout):
        return add_layouts(shifts, a)
    if isinstance(a, Layout):
        own_first = add_layouts(a, shifts)
    else:  # first work out which copy it is, and then the place in it
        every = add_layouts(Layout(places.dims), a).permute(*range(1, a.ndim + 1), 0)
        indices = Layout(Layout.row_major(every.shape).dims[:-1])
        # Both may have lost their swizzles by now, and `compose` would then allow no chain.
        own_first = _join_chains(every, add_layouts(indices, b), a.value_bits)
    return own_first.permute(*range(a.ndim, own_first.ndim), *range(a.ndim))


def _join_dims(a: P, b: P, join: Callable[[Dim, Dim], Dim]) -> P:
    if split_swizzle(a)[0].ndim != split_swizzle(b)[0].ndim:
        raise LayoutError(
            f"shapes {a.shape} and {b.shape} have different ranks; add a dim with [None]"
        )

    def change(both: Layout) -> Layout:
        dims = map(join, both.dims[b.ndim :], both.dims[: b.ndim])
        return Layout(map(merge_fragments, dims), base=both.base)

    return change_strided(_place_copies(a, b), change)

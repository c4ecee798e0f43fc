"""Cutting a layout into tiles, and building one from copies of a tile."""

from collections.abc import Sequence

from layoutalg.errors import LayoutError, integers
from layoutalg.layout import Dim, Layout, bounds, extent_of, flat, plain
from layoutalg.operations.composition import compose, merged
from layoutalg.operations.inverses import complement
from layoutalg.operations.views import split
from layoutalg.swizzle import L, restated


def divide(a: L, tiler: Layout) -> L:
    """Two dims, (which tile, place in the tile): `divide(a, t)(j, i) == a(t(i) + c(j))`.

    `c` is `complement(t, a.size)`, and the tiles must cover `a` exactly.

    >>> divide(Layout([[(12, 5)]]), Layout([[(3, 2)]]))
    Layout([[(2, 30), (2, 5)], [(3, 10)]])
    """

    def change(inner: Layout) -> Layout:
        starts = complement(plain(tiler, "the tiler (for a shape, use tile_by)"), inner.size)
        covered = starts.size * extent_of(f for f in flat(tiler) if f[1])
        if covered != inner.size:
            raise LayoutError(
                f"{tiler} does not divide {inner.size} elements: its copies cover {covered}"
            )
        return compose(inner, Layout([flat(starts), flat(tiler)], base=starts.base + tiler.base))

    return restated(a, change)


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

    return restated(layout, change)


def product(a: Layout, b: Layout) -> Layout:
    """Two dims, (which copy, place in a): `product(a, b)(j, i) == a(i) + c(b(j)) - c(0)`.

    `c` is the complement of `a`, so `b` numbers places for copies that do not overlap.

    >>> product(Layout([[(2, 2)]]), Layout([[(4, 1)]]))
    Layout([[(2, 4), (2, 1)], [(2, 2)]])
    """
    copies = _copies(a, Layout([flat(plain(b))], base=b.base))
    return Layout([*copies.dims, merged(flat(a))], base=a.base + copies.base)


def blocked_product(a: Layout, b: Layout) -> Layout:
    """Copies of `a` side by side, arranged as `b`. Along each dim, `a`'s coordinate is the finer.

    `blocked_product(a, b)(J * a.shape + I) == product(a, b)(J, I)`, for coordinates J and I.

    >>> blocked_product(Layout.row_major((2, 2)), Layout.row_major((1, 2))).offsets()
    array([[0, 1, 4, 5],
           [2, 3, 6, 7]])
    """
    pairs, base = _paired(a, b)
    return Layout([merged(copies + own) for own, copies in pairs], base=base)


def raked_product(a: Layout, b: Layout) -> Layout:
    """Copies of `a` interleaved, arranged as `b`. Along each dim, `b`'s coordinate is the finer.

    `raked_product(a, b)(I * b.shape + J) == product(a, b)(J, I)`, for coordinates J and I.

    >>> raked_product(Layout.row_major((2, 2)), Layout.row_major((1, 2))).offsets()
    array([[0, 4, 1, 5],
           [2, 6, 3, 7]])
    """
    pairs, base = _paired(a, b)
    return Layout([merged(own + copies) for own, copies in pairs], base=base)


def _copies(a: Layout, b: Layout) -> Layout:
    """How far each copy of `a` lies from `a` itself."""
    places = complement(a, plain(a).size * max(bounds(b)[1] + 1, 0))
    return compose(Layout(places.dims), b)


def _paired(a: Layout, b: Layout) -> tuple[list[tuple[Dim, Dim]], int]:
    if plain(a).ndim != plain(b).ndim:
        raise LayoutError(
            f"shapes {a.shape} and {b.shape} have different ranks; add a dim with [None]"
        )
    copies = _copies(a, b)
    return list(zip(a.dims, copies.dims, strict=True)), a.base + copies.base

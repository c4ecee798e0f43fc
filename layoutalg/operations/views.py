"""Other ways to number the same memory: NumPy's views, and wider or narrower units."""

from collections.abc import Sequence
from math import gcd, prod

from layoutalg import witness
from layoutalg.addresses.links import Swizzle
from layoutalg.errors import LayoutError, integer, integers
from layoutalg.layout import Layout, extent_of, flat, merge_fragments, require_plain, wrap_parts
from layoutalg.proofs.properties import widest_vector
from layoutalg.strided.composition import compose_without_carries
from layoutalg.swizzle import L, Swizzled, change_strided, check_value_bits, links_of


def coalesce(layout: L) -> L:
    """The same shape and addresses, stated with the fewest fragments.

    Dims stay apart. `coalesce(merge(layout))` is the shortest statement of the flat index.

    >>> coalesce(Layout([[(2, 12), (1, 7), (4, 3)], [(3, 1)]]))
    Layout([[(8, 3)], [(3, 1)]])
    """
    if isinstance(layout, Swizzled):
        return change_strided(layout, coalesce)
    return wrap_parts(tuple(map(merge_fragments, require_plain(layout).dims)), layout.base)


def reshape(layout: L, shape: Sequence[int]) -> L:
    """`reshape(layout, shape).offsets() == layout.offsets().reshape(shape)`. One extent may be -1.

    >>> reshape(Layout([[(4, 1)], [(6, 4)]]), (2, -1))
    Layout([[(2, 2)], [(2, 1), (6, 4)]])
    """

    def change(inner: Layout) -> Layout:
        target = _resolve_shape(shape, inner.size)
        if inner.size == 0:
            return Layout.row_major(target)
        outer, rows = merge_fragments(flat(inner)), Layout.row_major(target)
        # Every index is read, so a carry proves that there is no layout.
        if found := compose_without_carries(outer, inner.base, rows.dims, 0):
            return wrap_parts(*found)
        raise LayoutError(
            f"no layout exists for {inner} reshaped to {target}: a dim would cut a fragment of "
            f"{list(outer)} unevenly"
        )

    return change_strided(layout, change)


def split(layout: L, dim: int, extents: Sequence[int]) -> L:
    """A reshape that makes several dims of one. One extent may be -1.

    >>> split(Layout([[(6, 1)], [(2, 6)]]), 0, (2, 3))
    Layout([[(2, 3)], [(3, 1)], [(2, 6)]])
    """

    def change(inner: Layout) -> Layout:
        d = witness.resolve_dim(inner, dim)
        if inner.size == 0:
            parts = Layout.row_major(_resolve_shape(extents, inner.shape[d]))
        else:
            parts = reshape(Layout([inner.dims[d]]), extents)
        return Layout(inner.dims[:d] + parts.dims + inner.dims[d + 1 :], base=inner.base)

    return change_strided(layout, change)


def merge(layout: L, first: int = 0, last: int = -1) -> L:
    """Make one dim of dims `first` to `last`, by default all. This reshape always exists.

    >>> merge(Layout([[(2, 1)], [(3, 2)]]))
    Layout([[(2, 1), (3, 2)]])
    """

    def change(given: Layout) -> Layout:
        inner: Layout = given if given.ndim else given[None]
        start: int = witness.resolve_dim(inner, first)
        end: int = witness.resolve_dim(inner, last)
        if start > end:
            raise LayoutError(f"dim {first} comes after dim {last} in shape {inner.shape}")
        joined = sum(inner.dims[start : end + 1], ())
        return Layout([*inner.dims[:start], joined, *inner.dims[end + 1 :]], base=inner.base)

    return change_strided(layout, change)


def broadcast(layout: L, shape: Sequence[int]) -> L:
    """`broadcast(layout, shape).offsets() == numpy.broadcast_to(layout.offsets(), shape)`.

    >>> broadcast(Layout([[(3, 1)]]), (2, 3))
    Layout([[(2, 0)], [(3, 1)]])
    """

    def change(inner: Layout) -> Layout:
        target = integers(shape, "an extent", least=0)
        added = len(target) - inner.ndim
        if added < 0 or any(
            e not in (1, t) for e, t in zip(inner.shape, target[added:], strict=True)
        ):
            raise LayoutError(f"shape {inner.shape} does not broadcast to {target}")
        dims = [((1, 0),)] * added + list(inner.dims)
        stretched = [
            d if extent_of(d) == t else [(t, 0)] for d, t in zip(dims, target, strict=True)
        ]
        return Layout(stretched, base=inner.base)

    return change_strided(layout, change)


def recast(layout: L, from_bits: int, to_bits: int, *, dim: int = -1) -> L:
    """The same memory counted in other units, which lie along `dim`: values, bytes or words.

    With `f` values in a unit, value `f * j + i` of `dim` is at `f * (offset of unit j) + i`.

    >>> recast(Layout([[(4, 32)], [(16, 1)]]), 4, 32)
    Layout([[(4, 4)], [(2, 1)]])
    """
    old, new = integer(from_bits, "from_bits", least=1), integer(to_bits, "to_bits", least=1)
    check_value_bits(layout, old)
    if isinstance(layout, Swizzled):
        links = [x if isinstance(x, Swizzle) else recast(x, old, new) for x in links_of(layout)[1]]
        return Swizzled(recast(layout.layout, old, new, dim=dim), links, value_bits=new)
    d = witness.resolve_dim(require_plain(layout), dim)
    parts, group = old // gcd(old, new), new // gcd(old, new)
    dims = [[(extent, stride * parts) for extent, stride in stated] for stated in layout.dims]
    dims[d].append((parts, 1))
    fine = Layout(map(merge_fragments, dims), base=layout.base * parts)
    if fine.shape[d] % group or witness.broken_vector(fine, group, dim=d):
        others = [o for o in range(layout.ndim) if widest_vector(layout, dim=o) * old % new == 0]
        raise LayoutError(
            f"dim {d} of {layout} is not whole, aligned runs of {new} bits of {old}-bit values"
            + (f"; dim={others[0]} is" if others else "")
        )
    dims = [[(extent, stride // group) for extent, stride in stated] for stated in fine.dims]
    if group > 1:
        dims[d][-1] = (dims[d][-1][0] // group, 1)
    return Layout(map(merge_fragments, dims), base=fine.base // group)


def resize(layout: Layout, shape: Sequence[int]) -> Layout:
    """Cut or continue each dim's coarsest fragment to reach `shape`, keeping shared addresses."""
    dims = []
    for dim, extent in zip(layout.dims, shape, strict=True):
        (_, stride), *tile = merge_fragments(dim)
        tiles, rest = divmod(extent, extent_of(tile))
        if rest:
            raise LayoutError(f"extent {extent} is not whole tiles of {extent_of(tile)}")
        dims.append([(tiles, stride), *tile])
    return Layout(dims, base=layout.base)


def _resolve_shape(shape: Sequence[int], size: int) -> tuple[int, ...]:
    """A shape of `size` elements, with its -1 filled in."""
    extents = integers(shape, "an extent", least=-1)
    known = prod(extent for extent in extents if extent != -1)
    if extents.count(-1) == 1 and known:
        extents = tuple(size // known if extent == -1 else extent for extent in extents)
    if -1 in extents or prod(extents) != size:
        raise LayoutError(f"{size} elements do not make shape {integers(shape, 'an extent')}")
    return extents

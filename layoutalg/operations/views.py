"""Other ways to number the same memory: NumPy's views, and wider or narrower units."""

from collections.abc import Sequence
from math import gcd, prod
from typing import Any

import numpy as np

from layoutalg import witness
from layoutalg.errors import LayoutError, integer, integers
from layoutalg.layout import Dim, Layout, check_int64, extent_of, flat, plain
from layoutalg.operations.composition import MAX_ENUMERATED, compose, merged
from layoutalg.operations.fitting import fitted
from layoutalg.proofs.properties import widest_vector
from layoutalg.swizzle import L, Swizzle, Swizzled, links_of, restated


def reshape(layout: L, shape: Sequence[int]) -> L:
    """`reshape(layout, shape).offsets() == layout.offsets().reshape(shape)`. One extent may be -1.

    >>> reshape(Layout([[(4, 1)], [(6, 4)]]), (2, -1))
    Layout([[(2, 2)], [(2, 1), (6, 4)]])
    """

    def change(inner: Layout) -> Layout:
        target = _resolved(shape, inner.size)
        if inner.size == 0:
            return Layout.row_major(target)
        # In the shortest statement, a dim can end only between fragments or at a divisor of one.
        left, dims = [f for f in merged(flat(inner)) if f[0] > 1], []
        for extent in reversed(target):
            dim: list[tuple[int, int]] = []
            while (need := extent // extent_of(dim)) > 1:
                count, stride = left.pop()
                if count % need and need % count:
                    raise LayoutError(
                        f"no layout exists for {inner} reshaped to {target}: "
                        f"a dim of {extent} would cut a fragment of {count} unevenly"
                    )
                dim.insert(0, (min(count, need), stride))
                if count > need:
                    left.append((count // need, stride * need))
            dims.append(dim or [(1, 0)])
        return Layout(reversed(dims), base=inner.base)

    return restated(layout, change)


def split(layout: L, dim: int, extents: Sequence[int]) -> L:
    """A reshape that makes several dims of one. One extent may be -1.

    >>> split(Layout([[(6, 1)], [(2, 6)]]), 0, (2, 3))
    Layout([[(2, 3)], [(3, 1)], [(2, 6)]])
    """

    def change(inner: Layout) -> Layout:
        d = witness.checked_dim(inner, dim)
        if inner.size == 0:
            parts = Layout.row_major(_resolved(extents, inner.shape[d]))
        else:
            parts = reshape(Layout([inner.dims[d]]), extents)
        return Layout(inner.dims[:d] + parts.dims + inner.dims[d + 1 :], base=inner.base)

    return restated(layout, change)


def merge(layout: L, first: int = 0, last: int = -1) -> L:
    """A reshape that makes one dim of dims `first` to `last`, by default all. It never fails.

    >>> merge(Layout([[(2, 1)], [(3, 2)]]))
    Layout([[(2, 1), (3, 2)]])
    """

    def change(given: Layout) -> Layout:
        inner: Layout = given if given.ndim else given[None]
        start: int = witness.checked_dim(inner, first)
        end: int = witness.checked_dim(inner, last)
        if start > end:
            raise LayoutError(f"dim {first} comes after dim {last} in shape {inner.shape}")
        joined = sum(inner.dims[start : end + 1], ())
        return Layout([*inner.dims[:start], joined, *inner.dims[end + 1 :]], base=inner.base)

    return restated(layout, change)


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

    return restated(layout, change)


def recast(layout: L, from_bits: int, to_bits: int, *, dim: int = -1) -> L:
    """The same memory counted in other units, which lie along `dim`: values, bytes or words.

    With `f` values in a unit, value `f * j + i` of `dim` is at `f * (offset of unit j) + i`.

    >>> recast(Layout([[(4, 32)], [(16, 1)]]), 4, 32)
    Layout([[(4, 4)], [(2, 1)]])
    """
    old, new = integer(from_bits, "from_bits", least=1), integer(to_bits, "to_bits", least=1)
    if isinstance(layout, Swizzled):
        if layout.value_bits != old:
            raise LayoutError(f"the layout's values have {layout.value_bits} bits, not {old}")
        links = [x if isinstance(x, Swizzle) else recast(x, old, new) for x in links_of(layout)[1]]
        return Swizzled(recast(layout.layout, old, new, dim=dim), links, value_bits=new)
    d = witness.checked_dim(plain(layout), dim)
    parts, group = old // gcd(old, new), new // gcd(old, new)
    dims = [[(extent, stride * parts) for extent, stride in stated] for stated in layout.dims]
    dims[d].append((parts, 1))
    fine = Layout(map(merged, dims), base=layout.base * parts)
    if fine.shape[d] % group or witness.broken_vector(fine, group, dim=d):
        others = [o for o in range(layout.ndim) if widest_vector(layout, dim=o) * old % new == 0]
        raise LayoutError(
            f"dim {d} of {layout} is not whole, aligned runs of {new} bits of {old}-bit values"
            + (f"; dim={others[0]} is" if others else "")
        )
    dims = [[(extent, stride // group) for extent, stride in stated] for stated in fine.dims]
    if group > 1:
        dims[d][-1] = (dims[d][-1][0] // group, 1)
    return Layout(map(merged, dims), base=fine.base // group)


def select(layout: Layout, key: Any) -> Layout:
    """`layout[key]`: integers, slices, None, `...`, and lists of indices or booleans."""
    keys = list(key) if isinstance(key, tuple) else [key]
    lists = [i for i, k in enumerate(keys) if isinstance(k, list | tuple | range) or np.ndim(k)]
    for i in lists:
        keys[i] = _index_array(keys[i])
    if len(lists) > 1 or any(keys[i].dtype == bool and keys[i].ndim > 1 for i in lists):
        return _listed(layout, tuple(keys))
    picks = [i for i, k in enumerate(keys) if not (k is None or k is ... or isinstance(k, slice))]
    dots = [i for i, k in enumerate(keys) if k is ...]
    spare = layout.ndim - sum(k is not None and k is not ... for k in keys)
    if len(dots) > 1 or spare < 0:
        raise LayoutError(f"shape {layout.shape} takes at most {layout.ndim} indices and one `...`")
    # As in NumPy, a list that a slice parts from an integer has its dim moved to the front.
    to_front = bool(lists) and picks[-1] - picks[0] >= len(picks)
    at = dots[0] if dots else len(keys)
    keys[at : at + 1] = [slice(None)] * spare

    def take(stated: Layout) -> Layout:
        dims: list[Dim] = []
        base, source = stated.base, iter(enumerate(stated.dims))
        for k in keys:
            if k is None:
                dims.append(((1, 0),))
                continue
            d, dim = next(source)
            part = _selected(Layout([dim]), k, f"dim {d} of shape {layout.shape}")
            base += part.base
            dims = (
                [*part.dims, *dims]
                if to_front and not isinstance(k, slice)
                else [*dims, *part.dims]
            )
        return Layout(dims, base=base)

    # An empty result is a layout whatever the other dims hold, so find its shape first.
    outline = take(Layout([[(extent, 0)] for extent in layout.shape]))
    return take(layout) if outline.size else outline


def resize(layout: Layout, shape: Sequence[int]) -> Layout:
    """Cut or continue each dim's coarsest fragment to reach `shape`, keeping shared addresses."""
    dims = []
    for dim, extent in zip(layout.dims, shape, strict=True):
        (_, stride), *tile = merged(dim)
        tiles, rest = divmod(extent, extent_of(tile))
        if rest:
            raise LayoutError(f"extent {extent} is not whole tiles of {extent_of(tile)}")
        dims.append([(tiles, stride), *tile])
    return Layout(dims, base=layout.base)


def _index_array(key: Any) -> Any:
    try:
        indices = np.asarray(key) if len(key) <= MAX_ENUMERATED else None
    except (ValueError, OverflowError):
        indices = None
    if (
        indices is None
        or indices.size > MAX_ENUMERATED
        or (indices.size and indices.dtype.kind not in "biu")
    ):
        raise LayoutError(
            f"a list of indices is an array of at most {MAX_ENUMERATED} integers or booleans"
        )
    return indices if indices.size else indices.astype(np.int64)


def _listed(layout: Layout, key: tuple[Any, ...]) -> Layout:
    """Lists that span several dims tie them together, so index the offsets themselves."""
    if layout.size > MAX_ENUMERATED:
        raise LayoutError(f"several lists index a layout of at most {MAX_ENUMERATED} elements")
    try:
        return fitted(layout.offsets()[key], f"those indices of {layout}")
    except IndexError as error:
        raise LayoutError(f"cannot index shape {layout.shape}: {error}") from None


def _selected(line: Layout, key: Any, where: str) -> Layout:
    extent = line.size
    if isinstance(key, slice):
        try:
            start, stop, step = key.indices(extent)
        except (TypeError, ValueError) as error:
            raise LayoutError(f"cannot slice {where}: {error}") from None
        count = max(-((start - stop) // step), 0)
        if (count, step) == (extent, 1):
            return line
        return compose(line, Layout([[(count, step)]], base=start))
    indices = np.asarray(key) if np.ndim(key) else None
    if indices is None:
        if isinstance(key, bool):
            raise LayoutError(f"an index must be an integer, not {key}")
        index = integer(key, "an index")
        if not -extent <= index < extent:
            raise LayoutError(f"index {index} is outside {where}")
        return Layout([], base=line.offset(index % extent))
    check_int64(line)
    if indices.dtype == bool:
        if indices.shape != (extent,):
            raise LayoutError(f"{indices.size} booleans cannot index {where}")
        indices = np.flatnonzero(indices)
    if ((indices < -extent) | (indices >= extent)).any():
        raise LayoutError(f"some of the indices are outside {where}")
    return fitted(
        line.offset(indices.astype(np.int64) % max(extent, 1)), f"those indices of {where}"
    )


def _resolved(shape: Sequence[int], size: int) -> tuple[int, ...]:
    """A shape of `size` elements, with its -1 filled in."""
    extents = integers(shape, "an extent", least=-1)
    known = prod(extent for extent in extents if extent != -1)
    if extents.count(-1) == 1 and known:
        extents = tuple(size // known if extent == -1 else extent for extent in extents)
    if -1 in extents or prod(extents) != size:
        raise LayoutError(f"{size} elements do not make shape {integers(shape, 'an extent')}")
    return extents

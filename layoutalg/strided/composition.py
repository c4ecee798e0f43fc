"""Composing layouts that have no swizzle, and indexing them: a slice is a composition."""

from math import prod
from typing import Any

import numpy as np

from layoutalg.errors import LayoutError, integer
from layoutalg.strided.fragments import (
    MAX_ENUMERATED,
    Dim,
    Parts,
    Strided,
    bounds,
    broadcast_zero,
    check_int64,
    extent_of,
    fit_offsets,
    flat,
    format_layout,
    list_offsets,
    merge_fragments,
    offset_along,
    shape_of,
)


def compose_strided(a: Strided, b: Strided) -> tuple[tuple[Dim, ...], int]:
    """The dims and base of `a` read through `b`, whose offsets are flat indices of `a`."""
    outer, dims = merge_fragments(flat(a)), tuple(map(merge_fragments, b.dims))
    if ((0, 0),) in dims:
        return broadcast_zero(shape_of(b))
    low, high = bounds(b)
    if low < 0 or high >= extent_of(outer):
        raise LayoutError(
            f"cannot compose: {format_layout(b)} gives indices {low} to {high}, "
            f"and {format_layout(a)} has {extent_of(outer)} elements"
        )
    additive = compose_without_carries(outer, a.base, dims, low)
    if additive is not None:
        return additive
    # Carries can cancel, so only the offsets themselves can show that there is no layout.
    both, size = f"{format_layout(a)} composed with {format_layout(b)}", extent_of(flat(b))
    if size > MAX_ENUMERATED:
        raise LayoutError(
            f"found no layout for {both}: its indices carry between fragments, "
            f"and {size} elements are too many to list (the limit is {MAX_ENUMERATED})"
        )
    check_int64(Parts((outer,), a.base))
    return fit_offsets(a.base + offset_along(outer, list_offsets(b)), both)


def compose_without_carries(
    outer: Dim, base: int, dims: tuple[Dim, ...], low: int
) -> tuple[tuple[Dim, ...], int] | None:
    """Read `outer` through `dims`, whose lowest index is `low`. None if a digit of `outer` carries.

    With no carry, the outer layout is additive. The cost does not depend on the number of elements.
    """
    radices = outer[::-1]
    room = []  # how much more each digit can take
    for radix, weight in radices:
        low, digit = divmod(low, radix)
        room.append(radix - 1 - digit)
        base += digit * weight
    composed = []
    for dim in dims:
        pieces = []
        for extent, stride in reversed(dim):
            step = abs(stride)
            while extent > 1:
                # Take as many steps as one digit of the result can without a carry.
                count, moved, rest, digits = extent, 0, step, []
                for j, (radix, weight) in enumerate(radices):
                    rest, digit = divmod(rest, radix)
                    if digit:
                        digits.append((j, digit))
                        moved += digit * weight
                        if (count - 1) * digit >= radix:
                            count = (radix - 1) // digit + 1
                if extent % count:
                    return None
                for j, digit in digits:
                    room[j] -= (count - 1) * digit
                if stride < 0:  # `low` lies at this fragment's last digit: walk back from there
                    base, moved = base + (count - 1) * moved, -moved
                pieces.append((count, moved))
                extent, step = extent // count, step * count
        composed.append(merge_fragments(reversed(pieces)))
    return (tuple(composed), base) if min(room) >= 0 else None


def index_strided(layout: Strided, key: Any) -> Parts:
    """The dims and base of `layout[key]`, by NumPy's rules."""
    shape, keys = shape_of(layout), list(key) if isinstance(key, tuple) else [key]
    lists = [i for i, k in enumerate(keys) if isinstance(k, list | tuple | range) or np.ndim(k)]
    for i in lists:
        keys[i] = _read_index_list(keys[i])
    if len(lists) > 1 or any(keys[i].dtype == bool and keys[i].ndim > 1 for i in lists):
        return _index_offsets(layout, tuple(keys))
    picks = [i for i, k in enumerate(keys) if not (k is None or k is ... or isinstance(k, slice))]
    dots = [i for i, k in enumerate(keys) if k is ...]
    spare = len(shape) - sum(k is not None and k is not ... for k in keys)
    if len(dots) > 1 or spare < 0:
        raise LayoutError(f"shape {shape} takes at most {len(shape)} indices and one `...`")
    # As in NumPy, a list that a slice separates from an integer has its dim moved to the front.
    to_front = bool(lists) and picks[-1] - picks[0] >= len(picks)
    at = dots[0] if dots else len(keys)
    keys[at : at + 1] = [slice(None)] * spare

    def apply_keys(stated: Strided) -> Parts:
        dims: list[Dim] = []
        base, source = stated.base, iter(enumerate(stated.dims))
        for k in keys:
            if k is None:
                dims.append(((1, 0),))
                continue
            d, dim = next(source)
            kept, start = _index_dim(dim, k, f"dim {d} of shape {shape}")
            base += start
            dims = [*kept, *dims] if to_front and not isinstance(k, slice) else [*dims, *kept]
        return Parts(tuple(dims), base)

    # An empty result is a layout whatever the other dims hold, so find its shape first.
    outline = apply_keys(broadcast_zero(shape))
    return outline if 0 in shape_of(outline) else apply_keys(layout)


def _read_index_list(key: Any) -> Any:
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


def _index_offsets(layout: Strided, key: tuple[Any, ...]) -> Parts:
    """Index the offsets themselves, as lists that tie several dims together require."""
    if prod(shape_of(layout)) > MAX_ENUMERATED:
        raise LayoutError(f"several lists index a layout of at most {MAX_ENUMERATED} elements")
    try:
        return fit_offsets(list_offsets(layout)[key], f"those indices of {format_layout(layout)}")
    except IndexError as error:
        raise LayoutError(f"cannot index shape {shape_of(layout)}: {error}") from None


def _index_dim(dim: Dim, key: Any, where: str) -> tuple[tuple[Dim, ...], int]:
    """The dims that one key makes of one dim, and the offset of their first coordinate."""
    extent = extent_of(dim)
    if isinstance(key, slice):
        return _slice_dim(dim, key, where)
    if not np.ndim(key):
        if isinstance(key, bool):
            raise LayoutError(f"an index must be an integer, not {key}")
        index = integer(key, "an index")
        if not -extent <= index < extent:
            raise LayoutError(f"index {index} is outside {where}")
        return (), offset_along(dim, index % extent)
    check_int64(Parts((dim,)))
    indices = np.asarray(key)
    if indices.dtype == bool:
        if indices.shape != (extent,):
            raise LayoutError(f"{indices.size} booleans cannot index {where}")
        indices = np.flatnonzero(indices)
    if ((indices < -extent) | (indices >= extent)).any():
        raise LayoutError(f"some of the indices are outside {where}")
    offsets = offset_along(dim, indices.astype(np.int64) % max(extent, 1))
    return fit_offsets(offsets, f"those indices of {where}")


def _slice_dim(dim: Dim, key: slice, where: str) -> tuple[tuple[Dim, ...], int]:
    extent = extent_of(dim)
    try:
        start, stop, step = key.indices(extent)
    except (TypeError, ValueError) as error:
        raise LayoutError(f"cannot slice {where}: {error}") from None
    count = max(-((start - stop) // step), 0)
    if (count, step) == (extent, 1):
        return (dim,), 0
    try:
        return compose_strided(Parts((dim,)), Parts((((count, step),),), start))
    except LayoutError:
        ends = (key.start, key.stop) if key.step is None else (key.start, key.stop, key.step)
        text = ":".join("" if end is None else str(end) for end in ends)
        first = [offset_along(dim, index) for index in range(start, stop, step)[:12]]
        shown = ", ".join(map(str, first)) + (", ..." if count > 12 else "")
        if count > MAX_ENUMERATED:
            cause = f"it cuts the dim's tiles, and has too many offsets to list ({shown})"
        else:
            cause = f"no strides give its offsets {shown}"
        tile = extent_of(merge_fragments(dim)[1:])
        raise LayoutError(
            f"{'found no layout' if count > MAX_ENUMERATED else 'no layout exists'} for the slice "
            f"{text} of {where}: {cause}; take whole tiles of {tile}, with a step of 1"
        ) from None

"""Coalescing and composition, on which every other operation is built."""

from collections.abc import Iterable
from typing import overload

from layoutalg.errors import LayoutError
from layoutalg.layout import Dim, Fragment, Layout, bounds, extent_of, flat, plain, trusted
from layoutalg.operations.fitting import fitted
from layoutalg.swizzle import AnyLayout, L, Swizzled, restated

MAX_ENUMERATED = 2**20
"""The most elements that are listed to settle a question that the fragments leave open."""


def coalesce(layout: L) -> L:
    """The same shape and addresses, stated with the fewest fragments.

    Dims stay apart. `coalesce(merge(layout))` is the shortest statement of the flat index.

    >>> coalesce(Layout([[(2, 12), (1, 7), (4, 3)], [(3, 1)]]))
    Layout([[(8, 3)], [(3, 1)]])
    """
    if isinstance(layout, Swizzled):
        return restated(layout, coalesce)
    return trusted(tuple(map(merged, plain(layout).dims)), layout.base)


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
    if isinstance(b, Swizzled):
        from layoutalg.operations.chains import composed  # which is built on this module

        return composed(a, b)
    if isinstance(a, Swizzled):
        return restated(a, lambda inner: compose(inner, b))
    outer = merged(flat(plain(a)))
    dims = tuple(map(merged, plain(b, "compose's second layout").dims))
    if ((0, 0),) in dims:
        return Layout([[(extent, 0)] for extent in b.shape])
    low, high = bounds(b)
    if low < 0 or high >= extent_of(outer):
        raise LayoutError(
            f"cannot compose: {b} gives indices {low} to {high}, and {a} has {a.size} elements"
        )
    additive = _without_carries(outer[::-1], a.base, dims, low)
    if additive is not None:
        return additive
    # Carries can cancel, so only the offsets themselves can show that there is no layout.
    if b.size > MAX_ENUMERATED:
        raise LayoutError(
            f"found no layout for {a} composed with {b}: its indices carry between fragments, "
            f"and {b.size} elements are too many to list (the limit is {MAX_ENUMERATED})"
        )
    indices = b.offsets()
    return fitted(trusted((outer,), a.base).offset(indices), f"{a} composed with {b}")


def merged(dim: Iterable[Fragment]) -> Dim:
    """Drop fragments of extent 1, and join neighbours that continue each other."""
    out: list[Fragment] = []
    for extent, stride in dim:
        if extent > 1:
            if out and out[-1][1] == extent * stride:
                extent *= out.pop()[0]
            out.append((extent, stride))
        elif extent == 0:
            return ((0, 0),)
    return tuple(out) or ((1, 0),)


def _without_carries(radices: Dim, base: int, dims: tuple[Dim, ...], low: int) -> Layout | None:
    """Write every index as digits over `radices`. If none carries, the outer layout is additive.

    The cost does not depend on the number of elements.
    """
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
        composed.append(merged(reversed(pieces)))
    return trusted(tuple(composed), base) if min(room) >= 0 else None

"""Operations that make layouts from layouts. Each returns a right answer or raises."""

from collections.abc import Iterable, Sequence
from itertools import chain

from layoutalg.errors import LayoutError
from layoutalg.layout import Dim, Fragment, Layout, bounds, extent_of


def coalesce(layout: Layout) -> Layout:
    """The same shape and addresses, stated with the fewest fragments.

    >>> coalesce(Layout([[(2, 12), (1, 7), (4, 3)], [(3, 1)]]))
    Layout([[(8, 3)], [(3, 1)]])
    """
    return Layout(map(merged, layout.dims), base=layout.base)


def compose(a: Layout, b: Layout) -> Layout:
    """The layout of `b`'s shape whose offset at `c` is `a` at the flat index `b.offset(*c)`.

    A flat index runs over `a`'s shape in row-major order. Every other column of a column-major
    matrix:

    >>> compose(Layout([[(4, 1)], [(6, 4)]]), Layout([[(4, 6)], [(3, 2)]]))
    Layout([[(4, 1)], [(3, 8)]])
    """
    if b.size == 0:
        return Layout([[(extent, 0)] for extent in b.shape])
    low, high = bounds(b)
    if low < 0 or high >= a.size:
        raise LayoutError(
            f"cannot compose: {b} gives indices {low} to {high}, and {a} has {a.size} elements"
        )
    # Write every index as digits over a's fragments. While no digit carries, a is additive.
    radices = merged(chain(*a.dims))[::-1]
    used = _digits(low, radices)
    base = a.base + _weigh(used, radices)
    dims = []
    for dim in b.dims:
        finest_first = []
        for extent, stride in reversed(merged(dim)):
            step = abs(stride)
            while extent > 1:
                digits = _digits(step, radices)
                fits = [(e - 1) // v + 1 for v, (e, _) in zip(digits, radices, strict=True) if v]
                count = min([extent, *fits])
                if extent % count:
                    raise _carries(a, b)
                used = [u + (count - 1) * v for u, v in zip(used, digits, strict=True)]
                moved = _weigh(digits, radices)
                if stride < 0:  # `low` lies at this fragment's last digit: walk back from there
                    base += (count - 1) * moved
                finest_first.append((count, -moved if stride < 0 else moved))
                extent, step = extent // count, step * count
        dims.append(merged(reversed(finest_first)))
    if any(u >= e for u, (e, _) in zip(used, radices, strict=True)):
        raise _carries(a, b)
    return Layout(dims, base=base)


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


def merged(dim: Iterable[Fragment]) -> Dim:
    """Drop fragments of extent 1, and join neighbours that continue each other."""
    out: list[Fragment] = []
    for extent, stride in dim:
        if extent == 0:
            return ((0, 0),)
        if extent == 1:
            continue
        if out and out[-1][1] == extent * stride:
            extent *= out.pop()[0]
        out.append((extent, stride))
    return tuple(out) or ((1, 0),)


def _digits(index: int, radices: Dim) -> list[int]:
    digits = []
    for extent, _ in radices:
        index, digit = divmod(index, extent)
        digits.append(digit)
    return digits


def _weigh(digits: list[int], radices: Dim) -> int:
    return sum(digit * stride for digit, (_, stride) in zip(digits, radices, strict=True))


def _carries(a: Layout, b: Layout) -> LayoutError:
    return LayoutError(
        f"found no layout for {a} composed with {b}: "
        "the second one's indices carry from one fragment of the first into the next"
    )

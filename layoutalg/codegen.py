"""Layouts as C."""

from collections.abc import Sequence

from layoutalg.algebra import merged
from layoutalg.errors import LayoutError
from layoutalg.layout import Layout, bounds, extent_of


def needs_64_bits(layout: Layout) -> bool:
    """Whether an offset can leave the range of a 32-bit `int`."""
    low, high = bounds(layout)
    return max(-low, high) >= 2**31


def c_expression(layout: Layout, coordinates: Sequence[str], *, wide: bool = False) -> str:
    """The offset as a C expression of one unsigned operand for each dim.

    The arithmetic is `long long` if `wide` is set or the offsets need it. Otherwise it is 32-bit,
    and the result is right once converted to `int`.

    >>> c_expression(Layout([[(2, 48), (4, 3)], [(4, 12), (3, 1)]]), ["i", "j"])
    'i / 4 * 48 + i % 4 * 3 + j / 3 * 12 + j % 3'
    """
    if len(coordinates) != layout.ndim:
        raise LayoutError(f"shape {layout.shape} takes {layout.ndim} coordinates: {coordinates}")
    suffix = "ll" if wide or needs_64_bits(layout) else ""
    terms = [f"{layout.base}{suffix}"] if layout.base else []
    for coordinate, stated in zip(coordinates, layout.dims, strict=True):
        dim = merged(stated)
        for level, (extent, stride) in enumerate(dim):
            if stride == 0:
                continue
            finer = extent_of(dim[level + 1 :])
            term = coordinate + (f" / {finer}" if finer > 1 else "")
            term += f" % {extent}" if level > 0 else ""
            terms.append(term if stride == 1 and not suffix else f"{term} * {stride}{suffix}")
    return " + ".join(terms) or "0"

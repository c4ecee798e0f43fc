"""Composition, on which dividing and multiplying layouts are built."""

from typing import overload

from layoutalg.addresses.reach import find_stray
from layoutalg.errors import LayoutError
from layoutalg.layout import Layout, require_plain, wrap_parts
from layoutalg.operations.chains import simplify_links
from layoutalg.strided.composition import compose_strided
from layoutalg.swizzle import AnyLayout, L, Swizzled, change_strided, links_of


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
        return _compose_with_swizzled(a, b)
    if isinstance(a, Swizzled):
        return change_strided(a, lambda inner: compose(inner, b))
    return wrap_parts(
        *compose_strided(require_plain(a), require_plain(b, "compose's second layout"))
    )


def _compose_with_swizzled(a: AnyLayout, b: Swizzled) -> AnyLayout:
    (outer, after), (inner, before) = links_of(a), links_of(b)
    if (at := find_stray(inner, before, a.size)) is not None:
        raise LayoutError(
            f"cannot compose: {b} gives the index {b.offset(*at)} at {at}, "
            f"and {a} has {a.size} elements"
        )
    bits = a.value_bits if isinstance(a, Swizzled) else b.value_bits
    return simplify_links(inner, [*before, outer, *after], bits)

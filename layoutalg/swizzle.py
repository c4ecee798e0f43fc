"""`Swizzled`: a layout with an XOR after its strided sum, which spreads accesses over banks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from layoutalg.addresses.links import Chain as Chain
from layoutalg.addresses.links import Link, hull, moves_nothing
from layoutalg.addresses.links import Swizzle as Swizzle
from layoutalg.addresses.search import find_stray
from layoutalg.display import draw_value
from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Layout, bounds, flat, require_plain, wrap_parts

Swizzle.__module__ = Chain.__module__ = __name__  # the path that pickles store


@dataclass(frozen=True, init=False, repr=False)
class Swizzled:
    """A layout of `value_bits` values, followed by a swizzle. `fragments` refuses one.

    `offset(i, j)` is `swizzle(layout.offset(i, j))`. The swizzle may count any unit, such as bytes.

    >>> rows = Swizzled(Layout.row_major((8, 32)), Swizzle(3, 4, 3, unit_bits=8), value_bits=32)
    >>> rows.offset(1, 0), rows[:4, 0].offsets()
    (36, array([  0,  36,  72, 108]))

    For several swizzles in a row, swizzle a swizzled layout, or give a list. A `Layout` in the list
    takes the address so far as its flat index. Inverses and compositions use that where a swizzle
    cannot come last.

    >>> Swizzled(rows, Swizzle(1, 0, 1, unit_bits=32), value_bits=32).offset(1, 2)
    39
    """

    layout: Layout
    """The strided part, which comes first."""
    swizzle: Swizzle | Chain
    """The map that follows the strided part, as a function of an address that counts values."""

    def __init__(
        self,
        layout: Layout | Swizzled,
        swizzle: Swizzle | Chain | Sequence[Link],
        *,
        value_bits: int,
    ) -> None:
        bits = integer(value_bits, "value_bits", least=1)
        check_value_bits(layout, bits)
        if isinstance(swizzle, Chain) and swizzle.unit_bits != bits:
            raise LayoutError(f"the chain counts values of {swizzle.unit_bits} bits, not {bits}")
        given = _list_links(swizzle) if isinstance(swizzle, Swizzle | Chain) else swizzle
        is_list = isinstance(given, list | tuple) and len(given) > 0
        if not (is_list and all(isinstance(link, Link) for link in given)):
            raise LayoutError(f"expected a Swizzle, not {swizzle!r}")
        strided, before = links_of(layout)
        added = [link.in_units(bits) if isinstance(link, Swizzle) else link for link in given]
        vars(self).update(vars(attach_links(strided, [*before, *added], bits)))
        _check_domains(self, len(before))

    @property
    def value_bits(self) -> int:
        """The bits of one value, which is what an offset counts."""
        return self.swizzle.unit_bits

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical extents."""
        return self.layout.shape

    @property
    def ndim(self) -> int:
        """The number of logical dims."""
        return self.layout.ndim

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return self.layout.size

    @property
    def T(self) -> Swizzled:
        """The same memory with the last two dims swapped."""
        return change_strided(self, lambda inner: inner.T)

    def permute(self, *order: int) -> Swizzled:
        """The same memory, with dim `order[i]` as dim `i`."""
        return change_strided(self, lambda inner: inner.permute(*order))

    def offset(self, *coordinate: Any) -> Any:
        """The offset of one coordinate. Integer arrays broadcast, and give an int64 array."""
        return self.swizzle(self.layout.offset(*coordinate))

    def offsets(self) -> NDArray[np.int64]:
        """Every offset, as an array of the logical shape."""
        return np.asarray(self.swizzle(self.layout.offsets()))

    def __getitem__(self, key: Any) -> Swizzled:
        return change_strided(self, lambda inner: inner[key])

    __iter__ = None

    def _repr_svg_(self) -> str:
        return draw_value("layouts", "grid", self)

    def __repr__(self) -> str:
        return f"Swizzled({self.layout}, {self.swizzle}, value_bits={self.value_bits})"


AnyLayout = Layout | Swizzled
L = TypeVar("L", Layout, Swizzled, AnyLayout)
"""The type of a result that is swizzled exactly when its operand is."""
P = TypeVar("P", Layout, AnyLayout)
"""The type of a result that is plain if its operands are."""


def change_strided(layout: L, change: Callable[[Layout], Layout]) -> L:
    """Apply an operation that only renames coordinates, underneath the swizzle if there is one."""
    if isinstance(layout, Swizzled):
        try:
            return _wrap_swizzled(change(layout.layout), layout.swizzle)
        except LayoutError as error:
            raise LayoutError(f"underneath the swizzle, {error}") from None
    return change(require_plain(layout))


def split_swizzle(layout: AnyLayout) -> tuple[Layout, Swizzle | Chain | None]:
    """The strided part, and the swizzle unless it plainly moves none of these offsets."""
    if not isinstance(layout, Swizzled):
        return require_plain(layout), None
    strided, swizzle = layout.layout, layout.swizzle
    if layout.size == 0:
        return strided, None
    idle = isinstance(swizzle, Swizzle) and moves_nothing(swizzle, bounds(strided)[1])
    return strided, None if idle else swizzle


def links_of(layout: AnyLayout) -> tuple[Layout, tuple[Link, ...]]:
    """The strided part, and the links that follow it."""
    if isinstance(layout, Swizzled):
        return layout.layout, _list_links(layout.swizzle)
    return require_plain(layout), ()


def attach_links(strided: Layout, links: Sequence[Link], value_bits: int) -> AnyLayout:
    """The inverse of `links_of`, with no checks. Each swizzle's unit becomes one value."""
    stated = tuple(
        replace(link, unit_bits=value_bits)
        if isinstance(link, Swizzle)
        else wrap_parts((flat(link),), link.base)
        for link in links
    )
    if len(stated) == 1 and isinstance(stated[0], Swizzle):
        return _wrap_swizzled(strided, stated[0])
    return _wrap_swizzled(strided, Chain(stated, value_bits)) if stated else strided


def check_value_bits(layout: AnyLayout, bits: int) -> None:
    """Refuse a layout whose swizzle counts values of another size."""
    if isinstance(layout, Swizzled) and layout.value_bits != bits:
        raise LayoutError(f"the layout's values have {layout.value_bits} bits, not {bits}")


def _list_links(swizzle: Swizzle | Chain) -> tuple[Link, ...]:
    return swizzle.links if isinstance(swizzle, Chain) else (swizzle,)


def _wrap_swizzled(strided: Layout, swizzle: Swizzle | Chain) -> Swizzled:
    layout = object.__new__(Swizzled)
    vars(layout).update(layout=strided, swizzle=swizzle)
    return layout


def _check_domains(layout: Swizzled, first: int) -> None:
    """Check that each link from `first` on takes every address that reaches it."""
    strided, links = links_of(layout)
    for i, link in enumerate(links[first:], first):
        size = link.size if isinstance(link, Layout) else hull(strided, links[:i])[1] + 1
        if (at := find_stray(strided, links[:i], size)) is not None:
            before = attach_links(strided, links[:i], layout.value_bits)
            raise LayoutError(
                f"a swizzle takes no negative address, and {before} has some"
                if isinstance(link, Swizzle)
                else f"{before} gives index {before.offset(*at)}, and {link} has {size} elements"
            )

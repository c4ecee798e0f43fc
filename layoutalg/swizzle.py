"""Swizzles: an XOR stage after a layout's strided sum, which spreads accesses over banks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from layoutalg.display import drawn
from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Layout, bounds, flat, plain, trusted

_MAX_BIT = 62


@dataclass(frozen=True)
class Swizzle:
    """XORs `bits` bits of an address, from bit `base` up, with those `shift` places higher.

    These are CuTe's `Swizzle<B, M, S>`, negative shifts included. The address counts units of
    `unit_bits`, which must be given: the same numbers on bytes and on elements are two swizzles.

    >>> on_bytes = Swizzle(3, 4, 3, unit_bits=8)
    >>> on_bytes(128), on_bytes.in_units(32), on_bytes.in_units(32)(32)
    (144, Swizzle(bits=3, base=2, shift=3, unit_bits=32), 36)
    """

    bits: int
    base: int
    shift: int
    unit_bits: int = field(kw_only=True)

    def __post_init__(self) -> None:
        for name, least in (("bits", 0), ("base", 0), ("shift", None), ("unit_bits", 1)):
            object.__setattr__(self, name, integer(getattr(self, name), name, least=least))
        if abs(self.shift) < self.bits:
            raise LayoutError(
                f"a shift of {self.shift} makes the two {self.bits}-bit fields overlap"
            )
        if self.bits + self.base + abs(self.shift) > _MAX_BIT:
            raise LayoutError(f"a swizzle works on the lowest {_MAX_BIT} bits, and {self} does not")

    @property
    def period(self) -> int:
        """The swizzle permutes each aligned run of this many units."""
        return 1 << self.bits + self.base + abs(self.shift) if self.bits else 1

    def __call__(self, address: Any) -> Any:
        """The swizzled address, for an integer or an array of them. Swizzling twice undoes it."""
        is_array = isinstance(address, np.ndarray) and address.dtype.kind in "iu"
        at = address.astype(np.int64, copy=False) if is_array else integer(address, "an address")
        if at.min(initial=0) < 0 if isinstance(at, np.ndarray) else at < 0:
            raise LayoutError("a swizzle takes no negative address")
        read = at & mask_of(self)
        return at ^ (read >> self.shift if self.shift >= 0 else read << -self.shift)

    def in_units(self, unit_bits: int) -> Swizzle:
        """The same permutation of memory, on addresses that count other units."""
        if self.bits == 0:
            return Swizzle(0, 0, 0, unit_bits=unit_bits)
        moved = self.unit_bits << self.base
        units, rest = divmod(moved, integer(unit_bits, "unit_bits", least=1))
        if rest or units.bit_count() != 1:
            raise LayoutError(
                f"{self} moves {moved} bits at a time: not a power of two of {unit_bits}-bit units"
            )
        return Swizzle(self.bits, units.bit_length() - 1, self.shift, unit_bits=unit_bits)


Link = Swizzle | Layout
"""One map from addresses to addresses. A layout takes the address as its flat index."""


@dataclass(frozen=True, repr=False)
class Chain:
    """Several links, applied in turn. It stands where one swizzle would, and prints as a list."""

    links: tuple[Link, ...]
    unit_bits: int

    def __call__(self, address: Any) -> Any:
        for link in self.links:
            address = link(address) if isinstance(link, Swizzle) else link.offset(address)
        return address

    def __repr__(self) -> str:
        return repr(list(self.links))


@dataclass(frozen=True, init=False, repr=False)
class Swizzled:
    """A layout of `value_bits` values, followed by a swizzle. It has no fragments of its own.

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
    """All that follows it, as a function of an address that counts values."""

    def __init__(
        self,
        layout: Layout | Swizzled,
        swizzle: Swizzle | Chain | Sequence[Link],
        *,
        value_bits: int,
    ) -> None:
        bits = integer(value_bits, "value_bits", least=1)
        if isinstance(layout, Swizzled) and layout.value_bits != bits:
            raise LayoutError(f"the layout's values have {layout.value_bits} bits, not {bits}")
        if isinstance(swizzle, Chain) and swizzle.unit_bits != bits:
            raise LayoutError(f"the chain counts values of {swizzle.unit_bits} bits, not {bits}")
        given = swizzle if isinstance(swizzle, list | tuple) else _links(swizzle)
        if not given or not all(isinstance(link, Link) for link in given):
            raise LayoutError(f"expected a Swizzle, not {swizzle!r}")
        strided, before = links_of(layout)
        added = [link.in_units(bits) if isinstance(link, Swizzle) else link for link in given]
        vars(self).update(vars(linked(strided, [*before, *added], bits)))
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
        return restated(self, lambda inner: inner.T)

    def permute(self, *order: int) -> Swizzled:
        """The same memory, with dim `order[i]` as dim `i`."""
        return restated(self, lambda inner: inner.permute(*order))

    def offset(self, *coordinate: Any) -> Any:
        """The offset of one coordinate. Integer arrays broadcast, and give an int64 array."""
        return self.swizzle(self.layout.offset(*coordinate))

    def offsets(self) -> NDArray[np.int64]:
        """Every offset, as an array of the logical shape."""
        return np.asarray(self.swizzle(self.layout.offsets()))

    def __getitem__(self, key: Any) -> Swizzled:
        return restated(self, lambda inner: inner[key])

    __iter__ = None

    def _repr_svg_(self) -> str:
        return drawn("layouts", "grid", self)

    def __repr__(self) -> str:
        return f"Swizzled({self.layout}, {self.swizzle}, value_bits={self.value_bits})"


AnyLayout = Layout | Swizzled
L = TypeVar("L", Layout, Swizzled, AnyLayout)


def mask_of(swizzle: Swizzle) -> int:
    """The bits that a swizzle reads."""
    return (1 << swizzle.bits) - 1 << swizzle.base + max(swizzle.shift, 0)


def moves_nothing(swizzle: Swizzle, highest: int) -> bool:
    """Whether every address up to this one lies under the bits that the swizzle reads."""
    mask = mask_of(swizzle)
    return mask == 0 or highest < mask & -mask


def restated(layout: L, change: Callable[[Layout], Layout]) -> L:
    """Apply an operation that only renames coordinates, underneath the swizzle if there is one."""
    if isinstance(layout, Swizzled):
        try:
            return _trusted(change(layout.layout), layout.swizzle)
        except LayoutError as error:
            raise LayoutError(f"underneath the swizzle, {error}") from None
    return change(plain(layout))


def taken_apart(layout: AnyLayout) -> tuple[Layout, Swizzle | Chain | None]:
    """The strided part, and the swizzle unless it plainly moves none of these offsets."""
    if not isinstance(layout, Swizzled):
        return plain(layout), None
    strided, swizzle = layout.layout, layout.swizzle
    if layout.size == 0:
        return strided, None
    idle = isinstance(swizzle, Swizzle) and moves_nothing(swizzle, bounds(strided)[1])
    return strided, None if idle else swizzle


def links_of(layout: AnyLayout) -> tuple[Layout, tuple[Link, ...]]:
    """The strided part, and what follows it."""
    if isinstance(layout, Swizzled):
        return layout.layout, _links(layout.swizzle)
    return plain(layout), ()


def linked(strided: Layout, links: Sequence[Link], value_bits: int) -> AnyLayout:
    """The inverse of `links_of`, with no checks. The swizzles count values, whatever they state."""
    stated = tuple(
        replace(link, unit_bits=value_bits)
        if isinstance(link, Swizzle)
        else trusted((flat(link),), link.base)
        for link in links
    )
    if len(stated) == 1 and isinstance(stated[0], Swizzle):
        return _trusted(strided, stated[0])
    return _trusted(strided, Chain(stated, value_bits)) if stated else strided


def only_swizzles(links: Sequence[Link]) -> bool:
    """Whether no link is a layout. Such links permute each aligned run of `period_of` addresses."""
    return all(isinstance(link, Swizzle) for link in links)


def period_of(links: Sequence[Link]) -> int:
    """The longest period among the swizzles, which the others divide."""
    return max((link.period for link in links if isinstance(link, Swizzle)), default=1)


def hull(strided: Layout, links: Sequence[Link]) -> tuple[int, int]:
    """Two offsets between which all of them lie. With links, neither need be reached."""
    low, high = bounds(strided)
    for link in links:
        if isinstance(link, Layout):
            low, high = bounds(link)
        elif not moves_nothing(link, high):
            changed = 1 << link.base + link.bits + max(-link.shift, 0)
            low, high = low & -changed, high | changed - 1
    return low, high


def _links(swizzle: Any) -> tuple[Link, ...]:
    return (
        swizzle.links if isinstance(swizzle, Chain) else (swizzle,) * isinstance(swizzle, Swizzle)
    )


def _trusted(strided: Layout, swizzle: Swizzle | Chain) -> Swizzled:
    layout = object.__new__(Swizzled)
    vars(layout).update(layout=strided, swizzle=swizzle)
    return layout


def _check_domains(layout: Swizzled, first: int) -> None:
    """Each link from `first` on takes every address that reaches it."""
    from layoutalg.proofs.swizzled import stray  # which is built on this module

    strided, links = links_of(layout)
    for i, link in enumerate(links[first:] if layout.size else (), first):
        low, high = hull(strided, links[:i])
        size = link.size if isinstance(link, Layout) else high + 1
        if low >= 0 and high < size:
            continue
        before = linked(strided, links[:i], layout.value_bits)
        if (at := stray(before, size)) is not None:
            raise LayoutError(
                f"a swizzle takes no negative address, and {before} has some"
                if isinstance(link, Swizzle)
                else f"{before} gives index {before.offset(*at)}, and {link} has {size} elements"
            )

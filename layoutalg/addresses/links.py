"""Links: the maps from addresses to addresses that follow the strided part of a swizzled layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Layout, bounds

MAX_BIT = 62
"""A swizzle works on this many of an address's lowest bits."""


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
        if self.bits + self.base + abs(self.shift) > MAX_BIT:
            raise LayoutError(f"a swizzle works on the lowest {MAX_BIT} bits, and {self} does not")

    @property
    def period(self) -> int:
        """The swizzle permutes each aligned run of this many units."""
        return 1 << self.bits + self.base + abs(self.shift) if self.bits else 1

    def __call__(self, address: Any) -> Any:
        """The swizzled address, for an integer or an array of them. Swizzling twice undoes it."""
        is_array = isinstance(address, np.ndarray) and address.dtype.kind in "iu"
        at = address.astype(np.int64, copy=False) if is_array else integer(address, "an address")
        if (at.min(initial=0) if isinstance(at, np.ndarray) else at) < 0:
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
    """Several links, applied in turn. A chain stands for one swizzle, and prints as a list."""

    links: tuple[Link, ...]
    unit_bits: int

    def __call__(self, address: Any) -> Any:
        return apply_links(self.links, address)

    def __repr__(self) -> str:
        return repr(list(self.links))


def apply_links(links: Sequence[Link], address: Any) -> Any:
    """Pass an address, or an array of them, through each link in turn."""
    for link in links:
        address = link(address) if isinstance(link, Swizzle) else link.offset(address)
    return address


def mask_of(swizzle: Swizzle) -> int:
    """The bits that a swizzle reads."""
    return (1 << swizzle.bits) - 1 << swizzle.base + max(swizzle.shift, 0)


def moves_nothing(swizzle: Swizzle, highest: int) -> bool:
    """Whether every address up to `highest` lies under the bits that the swizzle reads."""
    mask = mask_of(swizzle)
    return mask == 0 or highest < mask & -mask


def only_swizzles(links: Sequence[Link]) -> bool:
    """Whether no link is a layout. Such links permute each aligned run of `period_of` addresses."""
    return all(isinstance(link, Swizzle) for link in links)


def period_of(links: Sequence[Link]) -> int:
    """The longest period among the swizzles, which the others divide."""
    return max((link.period for link in links if isinstance(link, Swizzle)), default=1)


def hull(strided: Layout, links: Sequence[Link]) -> tuple[int, int]:
    """A lower and an upper bound of the offsets. With links, neither need be reached."""
    low, high = bounds(strided)
    for link in links:
        if isinstance(link, Layout):
            low, high = bounds(link)
        elif not moves_nothing(link, high):
            changed = 1 << link.base + link.bits + max(-link.shift, 0)
            low, high = low & -changed, high | changed - 1
    return low, high

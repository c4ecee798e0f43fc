"""Swizzles: an XOR stage after a layout's strided sum, which spreads accesses over banks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from layoutalg.display import drawn
from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Layout, bounds, plain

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
        """It permutes each aligned run of this many units."""
        return 1 << self.bits + self.base + abs(self.shift) if self.bits else 1

    def __call__(self, address: Any) -> Any:
        """The swizzled address, for an integer or an array of them. Swizzling twice undoes it."""
        is_array = isinstance(address, np.ndarray) and address.dtype.kind in "iu"
        at = address.astype(np.int64, copy=False) if is_array else integer(address, "an address")
        if np.any(at < 0):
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


@dataclass(frozen=True, init=False, repr=False)
class Swizzled:
    """A layout of `value_bits` values, followed by a swizzle. It has no fragments of its own.

    Composing, tiling, reshaping and indexing act on `layout` and keep the swizzle.

    >>> rows = Swizzled(Layout.row_major((8, 32)), Swizzle(3, 4, 3, unit_bits=8), value_bits=32)
    >>> rows.offset(1, 0), rows[:4, 0].offsets()
    (36, array([  0,  36,  72, 108]))
    """

    layout: Layout
    swizzle: Swizzle
    """Restated in units of one value."""

    def __init__(self, layout: Layout, swizzle: Swizzle, *, value_bits: int) -> None:
        if plain(layout).size and bounds(layout)[0] < 0:
            raise LayoutError(f"a swizzle takes no negative address, and {layout} has some")
        if not isinstance(swizzle, Swizzle):
            raise LayoutError(f"expected a Swizzle, not {swizzle!r}")
        object.__setattr__(self, "layout", layout)
        object.__setattr__(self, "swizzle", swizzle.in_units(value_bits))

    @property
    def value_bits(self) -> int:
        return self.swizzle.unit_bits

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def T(self) -> Swizzled:
        return restated(self, lambda inner: inner.T)

    def permute(self, *order: int) -> Swizzled:
        return restated(self, lambda inner: inner.permute(*order))

    def offset(self, *coordinate: Any) -> Any:
        return self.swizzle(self.layout.offset(*coordinate))

    def offsets(self) -> NDArray[np.int64]:
        return np.asarray(self.swizzle(self.layout.offsets()))

    def __getitem__(self, key: Any) -> Swizzled:
        return restated(self, lambda inner: inner[key])

    __iter__ = None

    def _repr_svg_(self) -> str:
        return drawn("layouts", "grid", self)

    def __repr__(self) -> str:
        return f"Swizzled({self.layout}, {self.swizzle}, value_bits={self.value_bits})"


AnyLayout = Layout | Swizzled
L = TypeVar("L", Layout, Swizzled)


def mask_of(swizzle: Swizzle) -> int:
    """The bits that a swizzle reads."""
    return (1 << swizzle.bits) - 1 << swizzle.base + max(swizzle.shift, 0)


def restated(layout: L, change: Callable[[Layout], Layout]) -> L:
    """Apply an operation that only renames coordinates, underneath the swizzle if there is one."""
    if isinstance(layout, Swizzled):
        try:
            inner = change(layout.layout)
        except LayoutError as error:
            raise LayoutError(f"underneath the swizzle, {error}") from None
        return Swizzled(inner, layout.swizzle, value_bits=layout.value_bits)
    return change(plain(layout))


def taken_apart(layout: AnyLayout) -> tuple[Layout, Swizzle | None]:
    """The strided part, and the swizzle unless it plainly moves none of these offsets."""
    if not isinstance(layout, Swizzled):
        return plain(layout), None
    mask = mask_of(layout.swizzle)
    idle = mask == 0 or layout.size == 0 or bounds(layout.layout)[1] < mask & -mask
    return layout.layout, None if idle else layout.swizzle

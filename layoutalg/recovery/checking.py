"""Checking somebody's own index function or packer against a layout, at every coordinate."""

import itertools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.data.arrays import span
from layoutalg.errors import LayoutError, integer, integers
from layoutalg.layout import MAX_LISTED, Layout, unravel
from layoutalg.recovery.packers import MAX_PACKED, Packer, find_values, pack_numbers
from layoutalg.recovery.tables import find_difference
from layoutalg.strided.boxes import Box, coordinates
from layoutalg.swizzle import AnyLayout, Swizzled, check_value_bits, split_swizzle

MAX_ONE_BY_ONE = 2**22


class Disagreement(AssertionError):
    """The code under test departs from the layout, first at `coordinate`."""

    __module__ = "layoutalg.strategies"

    def __init__(self, coordinate: tuple[int, ...], detail: str) -> None:
        super().__init__(coordinate, detail)
        self.coordinate = coordinate

    def __str__(self) -> str:
        return f"at {self.coordinate}, {self.args[1]}"


def check(
    layout: AnyLayout,
    *,
    index: Callable[..., Any] | None = None,
    packer: Packer | None = None,
    value_bits: int | None = None,
    vectorized: bool = False,
    shape: Sequence[int] | None = None,
) -> None:
    """Raise `Disagreement` at the smallest coordinate where your code departs from `layout`.

    `index(i, j, ...)` must give the offset. With `vectorized=True` it gets int64 arrays that
    broadcast, which is far faster. `packer(values)` gets an array of the layout's shape, of
    unsigned integers below `2 ** value_bits`, and must return the buffer that stores them. Values
    of under 8 bits lie in its integers with the first in the lowest bits. `value_bits` is 8
    by default, or a swizzled layout's own.

    For code that pads a tensor to whole tiles, give the padded `layout` and the tensor's own
    `shape`. Your code then sees only that shape, and what it stores in the padding is ignored.

    >>> check(Layout.row_major((3, 4)), index=lambda i, j: 3 * i + j)
    Traceback (most recent call last):
    layoutalg.strategies.Disagreement: at (1, 0), the layout has offset 4 and the function gives 3
    """
    size = split_swizzle(layout)[0].size
    if (index is None) == (packer is None):
        raise LayoutError("check takes either index= or packer=")
    used = layout.shape if shape is None else integers(shape, "an extent", least=0)
    if len(used) != layout.ndim or any(map(int.__gt__, used, layout.shape)):
        raise LayoutError(f"shape {used} does not lie within the layout's {layout.shape}")
    limit = MAX_PACKED if packer else MAX_LISTED if vectorized else MAX_ONE_BY_ONE
    if size > limit:
        hint = "check a smaller size" if packer or vectorized else "pass vectorized=True"
        raise LayoutError(f"shape {layout.shape} has more than {limit} elements; {hint}")
    if index is not None:
        _check_index(layout, used, index, vectorized)
    elif packer is not None and 0 not in used:
        own = layout.value_bits if isinstance(layout, Swizzled) else 8
        bits = own if value_bits is None else integer(value_bits, "value_bits")
        _check_packer(layout, used, packer, bits)


def _check_index(
    layout: AnyLayout, shape: tuple[int, ...], index: Callable[..., Any], vectorized: bool
) -> None:
    def call_index(box: Box) -> NDArray[Any]:
        extents = tuple(part.stop - part.start for part in box)
        if not vectorized:
            every = itertools.product(*(range(part.start, part.stop) for part in box))
            return np.fromiter((_call_or_catch(index, at) for at in every), object).reshape(extents)
        given = index(*coordinates(box))
        try:
            return np.broadcast_to(given, extents)
        except ValueError:
            raise LayoutError(
                f"the function gives shape {np.shape(given)}, not {extents}"
            ) from None

    if wrong := find_difference(layout, shape, call_index):
        at, found = wrong
        failure = found if isinstance(found, Exception) else None
        does = f"{'raises' if failure else 'gives'} {found!r}"
        detail = f"the layout has offset {layout.offset(*at)} and the function {does}"
        raise Disagreement(at, detail) from failure


def _call_or_catch(index: Callable[..., Any], at: tuple[int, ...]) -> Any:
    try:
        return index(*at)
    except Exception as error:
        return error


def _check_packer(layout: AnyLayout, shape: tuple[int, ...], packer: Packer, bits: int) -> None:
    """Pack each value's own number, and read back whose number is where."""
    check_value_bits(layout, bits)
    buffers = pack_numbers(packer, shape, bits)
    room = 8 * buffers[0].nbytes // bits
    if span(layout, "the layout") > room:
        at = unravel(int((layout.offsets() >= room).argmax()), layout.shape)
        detail = f"the layout has offset {layout.offset(*at)} and the buffer ends at {room}"
        raise Disagreement(at, detail)
    held = np.full(room, -1, np.int32)
    for places, numbers in find_values(buffers, prod(shape), bits):
        held[places] = numbers
    rows = Layout.row_major(shape)
    if wrong := find_difference(rows, shape, lambda box: held[layout.offset(*coordinates(box))]):
        at, number = wrong
        offset = layout.offset(*at)
        byte, bit = divmod(offset * bits, 8)
        place = f"offset {offset}" + (f" (byte {byte}, from bit {bit})" if bits < 8 else "")
        found = f"the value of {unravel(number, shape)}" if number >= 0 else "something else"
        raise Disagreement(at, f"the layout has {place} and the packer put {found} there")

"""Checks somebody's own index function or packer against a layout, at every coordinate."""

import itertools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from layoutalg.data.arrays import relayout, span
from layoutalg.errors import LayoutError, integer, integers
from layoutalg.layout import MAX_LISTED, Layout, unravel
from layoutalg.recovery.packers import MAX_PACKED, call_packer, value_type
from layoutalg.strided.boxes import boxes, coordinates
from layoutalg.swizzle import AnyLayout, Swizzled, split_swizzle

MAX_ONE_BY_ONE = 2**22
_BOX_VALUES = 2**18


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
    packer: Callable[[Any], Any] | None = None,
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
        _check_packer(
            layout, used, packer, own if value_bits is None else integer(value_bits, "value_bits")
        )


def _check_index(
    layout: AnyLayout, shape: tuple[int, ...], index: Callable[..., Any], vectorized: bool
) -> None:
    for box in boxes(shape, _BOX_VALUES):
        expected = np.asarray(layout.offset(*coordinates(box)))
        if vectorized:
            result = index(*coordinates(box))
            try:
                given = np.broadcast_to(result, expected.shape).ravel()
            except ValueError:
                raise LayoutError(
                    f"the function gives shape {np.shape(result)}, not {expected.shape}"
                ) from None
        else:
            every = itertools.product(*(range(part.start, part.stop) for part in box))
            given = np.fromiter((_attempt(index, at) for at in every), object, expected.size)
        wrong = given != expected.ravel()
        if wrong.any():
            first = int(wrong.argmax())
            inside = unravel(first, expected.shape)
            at = tuple(part.start + i for part, i in zip(box, inside, strict=True))
            (found,) = given[first : first + 1].tolist()
            failure = found if isinstance(found, Exception) else None
            does = f"{'raises' if failure else 'gives'} {found!r}"
            detail = f"the layout has offset {expected.flat[first]} and the function {does}"
            raise Disagreement(at, detail) from failure


def _attempt(index: Callable[..., Any], at: tuple[int, ...]) -> Any:
    try:
        return index(*at)
    except Exception as error:
        return error


def _check_packer(
    layout: AnyLayout, shape: tuple[int, ...], packer: Callable[[Any], Any], bits: int
) -> None:
    """Pack each value's own number, a digit at a time, and read back whose number is where."""
    dtype, top = value_type(bits), (1 << bits) - 1
    numbers = np.arange(1, prod(shape) + 1, dtype=np.uint32)

    def pack_and_read(values: Any) -> Any:
        stored = call_packer(packer, values.reshape(shape).copy())
        highest = span(layout, "the layout") - 1
        if highest >= (held := 8 * stored.nbytes // bits):
            at = unravel(int((layout.offsets() >= held).argmax()), layout.shape)
            raise Disagreement(
                at,
                f"the layout has offset {layout.offset(*at)} and the buffer ends at {held}",
            )
        rows = relayout(stored, layout, Layout.row_major(layout.shape), value_bits=bits)
        if bits < 8:
            rows = rows[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & top
        return rows.ravel()[: layout.size].reshape(layout.shape)[tuple(map(slice, shape))].ravel()

    found = np.zeros_like(numbers)
    for shift in range(0, numbers.size.bit_length(), bits):
        digits = (numbers >> shift).astype(dtype) & top
        found |= pack_and_read(digits).astype(np.uint32) << shift
    # Small numbers leave the high bits clear, so try their complements too.
    inverted = ~numbers.astype(dtype) & top
    wrong = (found != numbers) | (pack_and_read(inverted) != inverted)
    if wrong.any():
        first = int(wrong.argmax())
        at, other = unravel(first, shape), int(found[first]) - 1
        offset = layout.offset(*at)
        byte, bit = divmod(offset * bits, 8)
        place = f"offset {offset}" + (f" (byte {byte}, from bit {bit})" if bits < 8 else "")
        moved = 0 <= other < numbers.size and other != first
        held = f"the value of {unravel(other, shape)}" if moved else "something else"
        raise Disagreement(at, f"the layout has {place} and the packer put {held} there")

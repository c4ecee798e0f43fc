"""`infer`: the layout that a packer follows, found by packing each value's own number."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.data.arrays import check_buffer
from layoutalg.errors import LayoutError, integer, integers
from layoutalg.layout import unravel
from layoutalg.recovery.tables import from_offsets
from layoutalg.swizzle import AnyLayout

MAX_PACKED = 2**26
"""The most values that are sent through a packer."""
_ITEMS_AT_ONCE = 2**15
_NOISE_PERIOD = 4093  # a prime, so that no tile or power of two repeats with it

Packer = Callable[[Any], Any]
"""A function from an array of small integers to the buffer that stores them."""


def infer(packer: Packer, shape: Sequence[int], *, value_bits: int) -> AnyLayout:
    """The layout in which `packer` stores values of this shape, swizzled if need be.

    The packer is called as `strategies.check` calls it: it gets unsigned integers under
    `2 ** value_bits`, and returns the buffer that stores them. Values of under 8 bits lie in its
    integers with the first in the lowest bits. The answer is checked at every coordinate. A packer
    that changes, drops or repeats a value, or that follows no layout, is refused.

    >>> infer(lambda codes: codes[:, 0::2] << 4 | codes[:, 1::2], (4, 32), value_bits=4)
    Layout([[(4, 32)], [(16, 2), (2, -1)]], base=1)
    """
    extents, bits = integers(shape, "an extent", least=0), integer(value_bits, "value_bits")
    size = prod(extents)
    if size > MAX_PACKED:
        raise LayoutError(
            f"shape {extents} has more than {MAX_PACKED} elements; infer a smaller one"
        )
    buffers = pack_numbers(packer, extents, bits)
    table = _read_offsets(buffers, extents, bits) if size else np.zeros(extents, int)
    return from_offsets(table, value_bits=bits)


def pack_numbers(packer: Packer, shape: tuple[int, ...], bits: int) -> list[NDArray[Any]]:
    """Pack each value's flat index, and return the buffers, which `find_values` reads.

    A value has too few bits for its own number, so each call packs one digit of it. The next call
    packs the first digit's complement, which tells values from padding and from constants. The last
    packs noise, since a packer that recodes the digits, as by an XOR, would seem only to move them.
    """
    if bits not in (1, 2, 4, 8, 16, 32, 64):
        raise LayoutError(f"value_bits is a power of two up to 64, not {bits!r}")
    size, dtype = prod(shape), np.dtype(f"u{max(bits // 8, 1)}")
    if size == 0:
        return []
    buffers = []
    digits = [(shift, 0) for shift in range(0, max(size - 1, 1).bit_length(), bits)]
    for shift, flipped in [*digits, (0, (1 << bits) - 1)]:
        values = _list_digits(size, shift, bits, dtype) ^ dtype.type(flipped)
        buffers.append(_call_packer(packer, values.reshape(shape)))
    buffers.append(_call_packer(packer, np.resize(_make_noise(bits, dtype), shape)))
    if len(lengths := {buffer.nbytes for buffer in buffers}) > 1:
        raise LayoutError(
            f"the packer gave {min(lengths)} bytes for some values and {max(lengths)} for others"
        )
    return buffers


def _call_packer(packer: Packer, values: NDArray[Any]) -> NDArray[Any]:
    """Return a copy of the packer's buffer, flat and in the type of the values."""
    buffer = packer(values)
    if isinstance(buffer, np.ndarray):
        check_buffer(buffer, "the packer's result")
        buffer = buffer.tobytes()
    elif not isinstance(buffer, bytes | bytearray):
        raise LayoutError(f"the packer must return an array or bytes, not {buffer!r:.60}")
    return np.frombuffer(bytes(buffer), values.dtype, len(buffer) // values.itemsize)


def _list_digits(size: int, shift: int, bits: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`bits` bits of each number from 0 to `size - 1`, from bit `shift` up."""
    cycle = np.arange(min(1 << bits, (size - 1 >> shift) + 1), dtype=dtype).repeat(1 << shift)
    return np.tile(cycle, -(-size // len(cycle)))[:size]


def _make_noise(bits: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Fixed random values, one for each flat index modulo their count."""
    return np.random.default_rng(0).integers(0, 1 << bits, _NOISE_PERIOD, dtype)


def _read_offsets(buffers: list[NDArray[Any]], shape: tuple[int, ...], bits: int) -> NDArray[Any]:
    """The table of offsets: under each value's number, the place that holds it."""
    size, stored = prod(shape), 0
    table = np.full(size, -1, np.int32 if 8 * buffers[0].nbytes < bits << 31 else np.int64)
    for places, numbers in find_values(buffers, size, bits):
        table[numbers] = places
        stored += len(places)
    if table.min() < 0:
        raise LayoutError(
            f"the packer's buffer does not hold the value of {unravel(int(table.argmin()), shape)} "
            f"as {bits} bits together: it must move values and not change them"
        )
    if stored > size:
        twice = (
            n for at, some in find_values(buffers, size, bits) for n in some[table[some] != at]
        )
        raise LayoutError(
            f"the packer stores the value of {unravel(int(next(twice)), shape)} more than once, "
            "and a layout gives it one offset"
        )
    return table.reshape(shape)


def find_values(
    buffers: list[NDArray[Any]], size: int, bits: int
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yield, in batches, the places that hold a value and the numbers of those values."""
    per_item, top = max(8 // bits, 1), (1 << bits) - 1
    noise = _make_noise(bits, buffers[0].dtype)
    for start, within in product(range(0, len(buffers[0]), _ITEMS_AT_ONCE), range(per_item)):
        items = np.stack([buffer[start : start + _ITEMS_AT_ONCE] for buffer in buffers])
        *digits, inverted, noisy = items >> within * bits & top
        numbers = digits[-1].astype(np.uint64 if bits == 64 else np.uint32)
        for digit in reversed(digits[:-1]):
            numbers <<= bits
            numbers |= digit
        places = np.arange(start * per_item + within, (start + len(numbers)) * per_item, per_item)
        held = (digits[0] ^ inverted == top) & (numbers < size)
        held &= noisy == noise[numbers % _NOISE_PERIOD]
        yield (places, numbers) if held.all() else (places[held], numbers[held])

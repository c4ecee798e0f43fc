"""The cost of threads' accesses to a stored layout: bank conflicts and sectors.

`threads` is a thread-value layout: dims `(thread, value)`, giving row-major indices into `stored`.
With no `threads`, `stored` itself has those dims. Threads form warps of 32. Each instruction moves
the next `access_bytes` of every thread's values, by default as many as the layouts allow, up to 16.
The buffer is taken to start at an aligned address.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import LayoutError, integer
from layoutalg.layout import MAX_ENUMERATED, Layout, require_plain
from layoutalg.operations.views import merge
from layoutalg.swizzle import AnyLayout, Swizzle, Swizzled, check_value_bits

__all__ = ["bank_conflicts", "find_swizzle", "sectors"]

_WARP = 32
_BANK_BYTES = 4
_ROW_BYTES = 128
_SECTOR_BYTES = 32
_WIDTHS = (16, 8, 4, 2, 1)


def bank_conflicts(
    stored: AnyLayout,
    threads: AnyLayout | None = None,
    *,
    value_bits: int,
    access_bytes: int | None = None,
) -> int:
    """The extra passes through shared memory, over all warps and instructions.

    128 bytes' worth of lanes are served together, and lanes that want one word share it.

    >>> down_a_column = Layout([[(32, 32)], [(1, 0)]])
    >>> bank_conflicts(down_a_column, value_bits=32)
    31
    """
    return conflicts_of(*byte_addresses(stored, threads, value_bits, access_bytes))


def sectors(
    stored: AnyLayout,
    threads: AnyLayout | None = None,
    *,
    value_bits: int,
    access_bytes: int | None = None,
) -> int:
    """The 32-byte sectors of global memory touched, counted anew for each warp's instruction.

    >>> sectors(Layout.row_major((32, 4)), value_bits=32)
    16
    """
    addresses, _ = byte_addresses(stored, threads, value_bits, access_bytes)
    return int(_mark_distinct(addresses // _SECTOR_BYTES, _WARP)[1].sum())


def find_swizzle(
    stored: Layout,
    threads: AnyLayout | Sequence[AnyLayout] | None = None,
    *,
    value_bits: int,
    access_bytes: int | None = None,
) -> Swizzle | None:
    """The simplest swizzle of `stored` under which none of `threads` has a bank conflict.

    The swizzle counts bytes, keeps every access whole, and has no bits if there is no conflict.
    None means that no single XOR field removes the conflicts.

    >>> rows = Layout([[(8, 64)], [(8, 1)]])
    >>> find_swizzle(Layout.row_major((8, 64)), rows, value_bits=16)
    Swizzle(bits=3, base=4, shift=3, unit_bits=8)
    """
    patterns = list(threads) if isinstance(threads, Sequence) else [threads]
    accesses = [
        byte_addresses(require_plain(stored), tv, value_bits, access_bytes) for tv in patterns
    ]
    whole = max([_BANK_BYTES, *(width for _, width in accesses)]).bit_length() - 1
    row = _ROW_BYTES.bit_length() - 1
    top = max([int(addresses.max()).bit_length() for addresses, _ in accesses], default=0)
    candidates = [Swizzle(0, 0, 0, unit_bits=8)] + [
        Swizzle(bits, base, shift, unit_bits=8)
        for bits, base in product(range(1, row), reversed(range(whole, row)))
        for shift in range(bits, top - base)
        if base + bits <= row
    ]
    for swizzle in candidates:
        # The first warp and instruction rule out most candidates cheaply.
        parts = [(a[:_WARP, :1], width) for a, width in accesses] + accesses
        if not any(conflicts_of(swizzle(addresses), width) for addresses, width in parts):
            return swizzle
    return None


def byte_addresses(
    stored: AnyLayout, threads: AnyLayout | None, value_bits: int, access_bytes: int | None
) -> tuple[NDArray[np.int64], int]:
    """Byte addresses as `[thread, instruction]`, and the bytes in each access."""
    bits = integer(value_bits, "value_bits", least=1)
    check_value_bits(stored, bits)
    in_one_dim = merge(stored)
    pattern = stored if threads is None else threads
    if not isinstance(pattern, Swizzled):
        require_plain(pattern, "threads")
    if pattern.ndim != 2 or not 0 < pattern.size <= MAX_ENUMERATED:
        raise LayoutError(
            f"a thread-value layout has two dims and 1 to {MAX_ENUMERATED} elements, "
            f"not shape {pattern.shape}"
        )
    offsets = stored.offsets() if threads is None else in_one_dim.offset(threads.offsets())
    if access_bytes is not None and access_bytes not in _WIDTHS:
        raise LayoutError(f"an access has 1, 2, 4, 8 or 16 bytes, not {access_bytes!r}")
    for width in _WIDTHS if access_bytes is None else [int(access_bytes)]:
        count, rest = divmod(8 * width, bits)
        if rest == 0 and offsets.shape[1] % count == 0:
            runs = offsets.reshape(len(offsets), -1, count)
            if (runs == runs[..., :1] // count * count + np.arange(count)).all():
                return runs[..., 0] * bits // 8, width
    raise LayoutError(
        f"a thread's {offsets.shape[1]} values of {bits} bits are not aligned runs of "
        f"{access_bytes or 'whole'} bytes; the first thread's are at {offsets[0, :16].tolist()}"
    )


def _mark_distinct(
    units: NDArray[np.int64], lanes: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each instruction's groups of `lanes` threads as sorted rows, and which entries are new."""
    filled = np.pad(units, [(0, -len(units) % lanes), (0, 0)], mode="edge")
    rows = np.sort(filled.T.reshape(-1, lanes), axis=1)
    return rows, np.diff(rows, axis=1, prepend=rows[:, :1] - 1) != 0


def conflicts_of(addresses: NDArray[np.int64], width: int) -> int:
    unit = max(width, _BANK_BYTES)
    lanes = _ROW_BYTES // unit
    rows, new = _mark_distinct(addresses // unit, lanes)
    banks = np.arange(len(rows))[:, None] * lanes + rows % lanes
    passes = np.bincount(banks[new], minlength=rows.size).reshape(rows.shape).max(axis=1)
    return int((passes - 1).sum())

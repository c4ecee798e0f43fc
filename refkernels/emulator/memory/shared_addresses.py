"""Where a shared-memory access lands: its bounds, its cells and its banks."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import refuse
from refkernels.emulator.memory.addresses import check_alignment

RANK_SHIFT = 24
"""A shared address holds its block's rank in the cluster from this bit up, as on sm_90."""
_BANKS = 32
_MOST_REMEMBERED = 512
"""Loops use the same addresses again, so an access by at most this many threads is cached."""


Span = tuple[int, int]
"""The start and end of some bytes of a block's memory."""


def overlap(a: Span, b: Span) -> bool:
    return a[0] < b[1] and b[0] < a[1]


class Geometry(NamedTuple):
    regions: tuple[Span, ...]
    """The shared arrays."""
    pitch: int
    """The bytes from one block's memory to the next one's."""
    cell: int
    per_block: int
    cluster: int


class Located(NamedTuple):
    places: Array
    """Each thread's first byte, in the memory of all the blocks."""
    cells: Array
    span: Span
    remote: bool
    """Whether any thread reaches into another block."""
    conflicts: int


def locate(
    geometry: Geometry, threads: Array, addresses: Array, width: int, any_block: bool, banked: bool
) -> Located:
    find = _locate if len(threads) <= _MOST_REMEMBERED else _locate.__wrapped__
    return find(geometry, threads.tobytes(), addresses.tobytes(), width, any_block, banked)


@lru_cache(maxsize=2048)
def _locate(
    geometry: Geometry, who: bytes, where: bytes, width: int, any_block: bool, banked: bool
) -> Located:
    regions, pitch, cell, per_block, cluster = geometry
    threads, addresses = np.frombuffer(who, np.int64), np.frombuffer(where, np.int64)
    blocks = threads // per_block
    offsets = addresses - (blocks % cluster << RANK_SHIFT) if cluster > 1 else addresses
    low, high, remote = int(offsets.min()), int(offsets.max()), False
    if not any(start <= low and high + width <= end for start, end in regions):
        hops, offsets = offsets >> RANK_SHIFT, offsets & (1 << RANK_SHIFT) - 1
        inside = np.zeros(len(threads), bool)
        for start, end in regions:
            inside |= (offsets >= start) & (offsets + width <= end)
        inside &= (addresses >= 0) & (addresses < cluster << RANK_SHIFT) if any_block else hops == 0
        spans = ", ".join(f"{start:#x} to {end:#x}" for start, end in regions) or "nothing"
        detail = f"accesses {width} bytes at {{:#x}}, and its shared memory spans {spans}"
        if any(start == end for start, end in regions):
            detail += "; an `extern __shared__` array gets its bytes from shared_mem=, which is 0"
        refuse("out-of-bounds", ~inside, threads, detail, addresses)
        blocks, remote = blocks + hops, bool(hops.any())
        low, high = int(offsets.min()), int(offsets.max())
    check_alignment(threads, addresses, width)
    places = blocks * pitch + offsets
    cells = (places // cell)[:, None]
    cells = cells + np.arange(width // cell) if width > cell else cells
    conflicts = _bank_conflicts(threads, places, width) if banked else 0
    return Located(places, cells, (low, high + width), remote, conflicts)


def _bank_conflicts(threads: Array, places: Array, width: int) -> int:
    """128 bytes' worth of lanes are served at a time, and lanes share a word that they want."""
    unit = max(width, 4)
    lanes = max(_BANKS * 4 // unit, 1)
    wanted = threads // lanes << 32 | places // unit
    wanted.sort()
    banks = (wanted >> 32) * lanes + (wanted & lanes - 1)
    counts = np.bincount(
        banks[1:][wanted[1:] != wanted[:-1]], minlength=(banks[-1] | lanes - 1) + 1
    )
    counts[banks[0]] += 1
    if counts.max() == 1:
        return 0
    return int(np.maximum(counts.reshape(-1, lanes).max(axis=1) - 1, 0).sum())

"""Copying a rectangular region from one buffer into another, with little scratch memory."""

from collections.abc import Sequence
from math import lcm
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg.data.arrays import copy_values
from layoutalg.layout import Layout, extent_of
from layoutalg.strided.boxes import boxes

_BOX_ITEMS = 2**14


class Region(NamedTuple):
    """The items of a flat buffer whose coordinates under `layout` lie in one range for each dim."""

    buffer: NDArray[Any]
    layout: Layout
    ranges: Sequence[range]


def copy_region(source: Region, target: Region) -> None:
    """Copy between regions of one shape.

    The part that is whole tiles of both layouts is one strided copy. The ragged edges around it are
    copied through their offsets, a box at a time.
    """
    shape = [len(part) for part in source.ranges]
    whole = [_count_whole_tiles(d, source, target) for d in range(len(shape))]
    if all(whole):
        src, dst = _slice_layout(source, whole), _slice_layout(target, whole)
        copy_values(source.buffer, target.buffer, src, dst, 8 * source.buffer.itemsize)
    for d in range(len(shape)):
        edge = [*map(range, whole[:d]), range(whole[d], shape[d]), *map(range, shape[d + 1 :])]
        for box in boxes([len(part) for part in edge], _BOX_ITEMS):
            at = [part[inside] for part, inside in zip(edge, box, strict=True)]
            target.buffer[_list_offsets(target, at)] = source.buffer[_list_offsets(source, at)]


def as_slice(part: range) -> slice:
    """The slice that selects a range of indices. A stop of -1 would count from the end."""
    if not part:
        return slice(0, 0)
    return slice(part.start, part.stop if part.stop >= 0 else None, part.step)


def _count_whole_tiles(d: int, *regions: Region) -> int:
    """How many leading coordinates along dim `d` are whole tiles in every region."""
    period = 1
    for region in regions:
        part, tile = region.ranges[d], extent_of(region.layout.dims[d][1:])
        if not part or (tile > 1 and (part.step != 1 or part.start % tile)):
            return 0
        period = lcm(period, tile)
    return len(part) - len(part) % period


def _slice_layout(region: Region, shape: Sequence[int]) -> Layout:
    """The layout of the region's first `shape` coordinates."""
    kept = [part[:count] for part, count in zip(region.ranges, shape, strict=True)]
    return region.layout[tuple(map(as_slice, kept))]


def _list_offsets(region: Region, at: Sequence[range]) -> Any:
    """The offsets of a box whose coordinates count from the region's corner."""
    kept = [part[r.start : r.stop] for part, r in zip(region.ranges, at, strict=True)]
    return region.layout.offset(*np.ix_(*(np.arange(r.start, r.stop, r.step) for r in kept)))

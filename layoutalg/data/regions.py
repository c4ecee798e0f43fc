"""Copying a rectangular region from one buffer into another, with little scratch memory."""

from collections.abc import Sequence
from math import lcm
from typing import Any, NamedTuple

from numpy.typing import NDArray

from layoutalg.data.arrays import copy_values
from layoutalg.layout import Layout, extent_of
from layoutalg.strided.boxes import boxes, coordinates

_BOX_ITEMS = 2**14


class Region(NamedTuple):
    """The items of a flat buffer whose coordinates under `layout` lie in one range for each dim."""

    buffer: NDArray[Any]
    layout: Layout
    ranges: Sequence[range]

    def narrow(self, box: Sequence[slice]) -> "Region":
        """The part of the region in a box, which counts from the region's corner."""
        return self._replace(ranges=[r[part] for r, part in zip(self.ranges, box, strict=True)])

    def slice_layout(self) -> Layout:
        return self.layout[tuple(map(as_slice, self.ranges))]

    def list_offsets(self) -> Any:
        return self.layout.offset(*coordinates(self.ranges))


def copy_region(source: Region, target: Region) -> None:
    """Copy between regions of one shape.

    The part that is whole tiles of both layouts is one strided copy. The ragged edges around it are
    copied through their offsets, a box at a time.
    """
    whole = [slice(_count_whole_tiles(d, source, target)) for d in range(len(source.ranges))]
    if all(part.stop for part in whole):
        src, dst = source.narrow(whole).slice_layout(), target.narrow(whole).slice_layout()
        copy_values(source.buffer, target.buffer, src, dst, 8 * source.buffer.itemsize)
    for d, part in enumerate(whole):
        edge = [*whole[:d], slice(part.stop, None), *(slice(None) for _ in whole[d + 1 :])]
        taken, put = source.narrow(edge), target.narrow(edge)
        for box in boxes([len(kept) for kept in taken.ranges], _BOX_ITEMS):
            items = source.buffer[taken.narrow(box).list_offsets()]
            target.buffer[put.narrow(box).list_offsets()] = items


def as_slice(part: range) -> slice:
    """The slice that selects a range of indices. A stop of -1 would count from the end."""
    if not part:
        return slice(0, 0)
    return slice(part.start, part.stop if part.stop >= 0 else None, part.step)


def _count_whole_tiles(d: int, *regions: Region) -> int:
    """Count the leading coordinates along dim `d` that are whole tiles in every region."""
    period = 1
    for region in regions:
        part, tile = region.ranges[d], extent_of(region.layout.dims[d][1:])
        if not part or (tile > 1 and (part.step != 1 or part.start % tile)):
            return 0
        period = lcm(period, tile)
    return len(part) - len(part) % period

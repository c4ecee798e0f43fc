"""Storages: layouts described over named axes, before the tensor's size is known."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Fragment, Layout, level_major

__all__ = ["Storage", "StorageLevels", "read_back", "serves"]

Piece = tuple[str, int]
Pieces = Iterable[Piece] | Mapping[str, int]

_MAX_FRAGMENTS = 16
_MAX_AXES = 8


@dataclass(frozen=True, init=False)
class Storage:
    """The `(axis, count)` pieces of a tile, finest first, and the grid's axes, fastest first.

    >>> Storage([("N", 16), ("K", 32)], ["K", "N"]).physical({"K": 128, "N": 64})
    Layout([[(4, 512), (32, 16)], [(4, 2048), (16, 1)]])
    """

    pieces: tuple[Piece, ...]
    order: tuple[str, ...]

    def __init__(self, pieces: Pieces, order: Iterable[str]) -> None:
        object.__setattr__(self, "pieces", read_pairs(pieces, "count", least=1))
        object.__setattr__(self, "order", tuple(order))

    def physical(self, extents: Pieces) -> Layout:
        """The dense layout of a tensor with these `(axis, extent)` pairs as its logical dims."""
        sizes = read_pairs(extents, "extent", least=0)
        dims: dict[str, list[Fragment]] = {axis: [] for axis, _ in sizes}
        stride = 1
        for axis, count in self._list_pieces(sizes):
            dims[axis].insert(0, (count, stride))
            stride *= count
        return Layout(dims.values())

    def labels(self, extents: Pieces) -> tuple[str, ...]:
        """The axis of each physical dim of `physical(extents)`."""
        sizes = read_pairs(extents, "extent", least=0)
        return tuple(sizes[d][0] for d, _ in level_major(self.physical(sizes).physical.tiling))

    def windows(self, extents: Pieces) -> list[dict[str, int]]:
        """The boxes that one stride for each axis addresses, smallest first.

        >>> Storage([("N", 16), ("K", 32)], ["K", "N"]).windows({"K": 128, "N": 64})
        [{'N': 16}, {'N': 16, 'K': 32}, {'N': 16, 'K': 128}]
        """
        boxes: list[dict[str, int]] = []
        box: dict[str, int] = {}
        for axis, count in self._list_pieces(read_pairs(extents, "extent", least=0)):
            if count == 1:
                continue
            if axis in box and axis != next(reversed(box)):
                break
            box = {**box, axis: box.get(axis, 1) * count}
            boxes.append(box)
        return boxes

    def _list_pieces(self, sizes: tuple[Piece, ...]) -> list[Piece]:
        """The pieces, then a count of tiles for each axis of the grid."""
        axes = [axis for axis, _ in sizes]
        if len(set(axes)) != len(axes) or sorted(self.order) != sorted(axes):
            raise LayoutError(f"order {list(self.order)} must name each of the axes {axes} once")
        for axis, _ in self.pieces:
            if axis not in axes:
                raise LayoutError(f"a piece lies on axis {axis!r}, which is not one of {axes}")
        counts = {axis: [count for a, count in self.pieces if a == axis] for axis in axes}
        for axis, extent in sizes:
            check_whole_tiles(axis, extent, prod(counts[axis]))
            if len(counts[axis]) >= _MAX_FRAGMENTS:
                raise LayoutError(
                    f"axis {axis!r} would have {len(counts[axis]) + 1} fragments, "
                    f"and a storage records at most {_MAX_FRAGMENTS}"
                )
        if len(axes) > _MAX_AXES:
            raise LayoutError(f"a storage records at most {_MAX_AXES} axes, not {len(axes)}")
        return [*self.pieces, *((a, dict(sizes)[a] // prod(counts[a])) for a in self.order)]


class StorageLevels:
    """Builds a `Storage` from the inside out, a level of pieces at a time.

    >>> StorageLevels({"N": 4}).tile({"N": 8, "K": 32}).grid(["N", "K"])
    Storage(pieces=(('N', 4), ('N', 8), ('K', 32)), order=('N', 'K'))
    """

    def __init__(self, level: Pieces) -> None:
        self._pieces = read_pairs(level, "count", least=1)

    def tile(self, level: Pieces) -> StorageLevels:
        """Add a coarser level around the others."""
        return StorageLevels(self._pieces + StorageLevels(level)._pieces)

    def grid(self, order: Iterable[str]) -> Storage:
        """The storage that repeats this tile along the axes of `order`, fastest first."""
        return Storage(self._pieces, order)


@dataclass(frozen=True)
class Verdict:
    """True when a read is served. `reason` is "ok", or names the first rule that fails."""

    reason: str

    def __bool__(self) -> bool:
        return self.reason == "ok"


def read_back(layout: Layout, axes: Sequence[str]) -> Storage | None:
    """The storage of a layout whose trailing dims are `axes`, or None if it is not in tiles.

    An axis that is one tile long, or broadcast, drops out of the order, and padding goes unseen.

    >>> read_back(Layout([[(4, 512), (32, 16)], [(4, 2048), (16, 1)]]), ["K", "N"])
    Storage(pieces=(('N', 16), ('K', 32)), order=('K', 'N'))
    """
    kept = [
        entry
        for entry in _sort_by_stride(layout, axes)
        if (entry.extent > 1 and entry.stride > 0) or (entry.extent == 1 and entry.level > 0)
    ]
    pieces = [entry for entry in kept if entry.level > 0]
    grid = [entry for entry in kept if entry.level == 0]
    if grid and any(piece.extent > 1 and piece.stride > grid[0].stride for piece in pieces):
        return None
    return Storage([(p.axis, p.extent) for p in pieces], [entry.axis for entry in grid])


def serves(layout: Layout, axes: Sequence[str], read: Pieces) -> Verdict:
    """Whether each `read`, a box of `(axis, count)` with the finest first, is one aligned run.

    A piece of the storage is never cut, so a read must end where a piece ends.

    >>> layout = Storage([("N", 4), ("N", 8), ("K", 32)], "NK").physical({"K": 64, "N": 64})
    >>> bool(serves(layout, "KN", {"N": 32})), serves(layout, "KN", {"N": 8})
    (True, Verdict(reason='overshoots'))
    """
    wanted = read_pairs(read, "count", least=1)
    entries = _sort_by_stride(layout, axes)
    for axis, _ in wanted:
        if axis not in list(axes):
            raise LayoutError(f"the read names axis {axis!r}, which is not one of {list(axes)}")
    values = prod(count for _, count in wanted)
    if values == 1:
        return Verdict("ok")
    if read_back(layout, axes) is None:
        return Verdict("not_partitioned")
    moving = [entry for entry in entries if entry.extent > 1 and entry.stride > 0]
    reason = _find_chain_fault(sorted(moving, key=lambda entry: entry.level == 0), wanted)
    if reason:
        return Verdict(reason)

    run: list[_Entry] = []
    for entry in moving:
        covered = prod(visited.extent for visited in run)
        if covered >= values:
            break
        if entry.stride != covered:
            return Verdict("gap" if run else "innermost_strided")
        run.append(entry)
    outside = [entry for entry in entries if entry.extent > 1 and entry not in run]
    batch = [s for dim in layout.dims[: layout.ndim - len(axes)] for e, s in dim if e > 1]
    if any(stride % values for stride in batch + [entry.stride for entry in outside]):
        return Verdict("stride_inside_read")
    for i, entry in enumerate(run):
        if any(e.axis == entry.axis and e.level > entry.level for e in run[i + 1 :] + outside):
            return Verdict("out_of_order")
    return Verdict("misaligned" if layout.base % values else "ok")


def check_whole_tiles(axis: str, extent: int, tile: int) -> None:
    """Refuse an extent that ends in a partial tile."""
    if extent % tile:
        raise LayoutError(
            f"{axis}={extent} is not whole tiles of {tile}; pad it to {extent + -extent % tile}"
        )


class _Entry(NamedTuple):
    """A fragment, with its axis and its place in that axis. Level 0 is the grid."""

    axis: str
    level: int
    extent: int
    stride: int


def _sort_by_stride(layout: Layout, axes: Sequence[str]) -> list[_Entry]:
    """The fragments of the named dims, in memory order."""
    batch = layout.ndim - len(axes)
    if batch < 0 or len(set(axes)) != len(axes):
        raise LayoutError(f"{list(axes)} are not distinct names for dims of shape {layout.shape}")
    if any(len(dim) > 1 for dim in layout.dims[:batch]):
        raise LayoutError(f"the dims before {list(axes)} are batch dims, and must not be tiled")
    entries = [
        _Entry(axes[d - batch], level, *layout.dims[d][level])
        for d, level in reversed(level_major(layout.physical.tiling))
        if d >= batch
    ]
    return sorted(entries, key=lambda entry: (entry.stride, entry.extent != 1))


def _find_chain_fault(chain: list[_Entry], read: tuple[Piece, ...]) -> str | None:
    """Take the read off the front of the chain. Returns the reason if that cannot be done."""
    for axis, need in read:
        while need > 1:
            if not chain:
                return "runs_out"
            entry = chain.pop(0)
            if entry.axis != axis:
                return "interleaved"
            if need % entry.extent == 0:
                need //= entry.extent
            elif entry.level == 0 and entry.extent % need == 0:
                chain.insert(0, entry._replace(extent=entry.extent // need))
                need = 1
            else:
                return "overshoots"
    return None


def read_pairs(given: Pieces, what: str, *, least: int) -> tuple[Piece, ...]:
    """Check a mapping or a list of `(axis name, number)` pairs, and return the pairs."""
    listed = given.items() if isinstance(given, Mapping) else given
    pairs = list(listed) if isinstance(listed, Iterable) else [listed]
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise LayoutError(f"expected an (axis name, {what}) pair, not {pair!r}")
    return tuple((axis, integer(n, f"the {what} of {axis!r}", least=least)) for axis, n in pairs)

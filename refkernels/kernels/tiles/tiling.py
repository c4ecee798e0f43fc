"""How a block's threads share out tiles over named axes.

Each axis has one order, shared by every tensor that has the axis. The layout of a fragment is the
leaf's atom composed with the orders of its two axes, so any two factors agree by construction.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

from layoutalg import Layout, compose, left_inverse, merge, same_addresses
from refkernels.codegen.digits import Digits, Index, coordinate_of, prove_cover, without_broadcasts
from refkernels.kernels.tiles.leaves import SCALAR_LEAVES, Leaf, leaf_of

_ROLE_DIMS = {"A": (0, 2), "B": (1, 2), "C": (0, 1)}
"""The two of `(m, n, k)` that the left factor, the right factor and the sums have."""


@dataclass(frozen=True)
class Axis:
    name: str
    tile: int
    """A block's part of the axis."""
    workers: int = 1
    """The threads, warps or warpgroups that share out a tile, each of which runs the leaf."""
    grain: int | None = None
    """The most that one step of the leaf may take, if that is less than a worker's share."""
    order: Layout | None = None
    """From a place in the leaf's steps to a coordinate in a worker's share, if they differ."""

    @property
    def share(self) -> int:
        return self.tile // self.workers


NO_AXIS = Axis("NoAxis", 1)


@dataclass(frozen=True)
class Tiling:
    """A leaf and the axes that it works on. Threads count the workers of each axis in turn."""

    leaf: str
    axes: tuple[Axis, ...]
    wide_sums: bool = False
    """Whether sums are float64."""

    @property
    def threads(self) -> int:
        return prod(axis.workers for axis in self.axes) * leaf_of(self.leaf).lanes

    @property
    def uses_tensor_cores(self) -> bool:
        return self.leaf not in SCALAR_LEAVES

    def leaf_for(self, role: str, first: Axis, second: Axis) -> Leaf | None:
        """The leaf whose steps cover these axes in this role, if there is one."""
        grains, dims = [1, 1, 1], _ROLE_DIMS[role]
        for dim, axis in zip(dims, (first, second), strict=True):
            grains[dim] = axis.grain or axis.share
        leaf = leaf_of(self.leaf, tuple(grains), 8 if self.wide_sums else 4)
        fits = not (first.share % leaf.shape[dims[0]] or second.share % leaf.shape[dims[1]])
        return leaf if fits and (role == "C" or second.workers == 1) else None

    def deal(self, atom: Layout, leaf: Leaf, role: str, first: Axis, second: Axis) -> Index:
        """An atom for every worker and step, as flat indices into the tile `[first, second]`.

        The dims are `(thread, line, k, value)`, where the middle two count steps along the axes.
        """
        return _deal(self, atom, tuple(leaf.shape[d] for d in _ROLE_DIMS[role]), first, second)

    def held(self, role: str, first: Axis, second: Axis) -> Index | None:
        """Which thread holds which value of a tile in this role, proved to cover it once."""
        if (leaf := self.leaf_for(role, first, second)) is None:
            return None
        atom = leaf.sums if role == "C" else leaf.operands["AB".index(role)]
        index = self.deal(atom, leaf, role, first, second)
        if (self.leaf, role) != ("wgmma", "B"):  # which no thread holds
            prove_cover("a fragment", index, (first.tile, second.tile))
        return index

    def sums(self, rows: Axis, columns: Axis) -> Layout | None:
        """From `(thread, value)` to a flat index into the sums, or with `NO_AXIS` into `Rows`."""
        if columns != NO_AXIS:
            index = self.held("C", rows, columns)
            return merge(index.layout, 1, 3) if index else None
        one_step = Axis("", leaf_of(self.leaf).shape[1])
        if (sums := self.sums(rows, one_step)) is None:
            return None
        threads, values = coordinate_of(sums, (rows.tile, one_step.tile), 0).dims
        return Layout([threads, without_broadcasts(Layout([values])).dims[0]])

    def can_chain(self, rows: Axis, columns: Axis) -> bool:
        """Whether sums already lie as the leaf takes its left factor."""
        sums, left = self.sums(rows, columns), self.held("A", rows, columns)
        return bool(sums and left and same_addresses(sums, merge(left.layout, 1, 3)))


@lru_cache(maxsize=4096)
def _deal(tiling: Tiling, atom: Layout, step: tuple[int, ...], first: Axis, second: Axis) -> Index:
    def worker(axis: Axis) -> str:
        return f"worker_{axis.name}"

    extents = {worker(axis): axis.workers for axis in (first, second, *tiling.axes)}
    steps = {"line": first.share // step[0], "k": second.share // step[1]}
    digits = Digits(**extents, **steps, in_line=step[0], in_k=step[1])
    idle = " ".join(name for name in extents if name not in (worker(first), worker(second)))
    tile = digits.buffer(f"{worker(first)} line in_line {worker(second)} k in_k", broadcast=idle)
    workers = " ".join(map(worker, tiling.axes))
    whole = tile.index(worker=workers, line="line", k="k", atom="in_line in_k")
    dealt = whole.deal("atom", Index.of(atom, "lane value"))
    places = merge(dealt.only("worker", "lane", "line", "k", "value").layout, 0, 1)
    coordinates = Layout([_in_order(first, second.tile), _in_order(second, 1)])
    return Index.of(compose(coordinates, places), "thread line k value")


def _in_order(axis: Axis, stride: int) -> list[tuple[int, int]]:
    """From a place along a tile's axis to its coordinate, times `stride`."""
    order = axis.order or Layout.row_major([axis.share])
    repeats = axis.tile // order.size
    return [(repeats, order.size * stride), *((e, s * stride) for e, s in order.dims[0])]


def order_for_codes(extent: int, *, contracted: bool) -> Layout:
    """The order of `extent` places under which a lane of mma has one run of coordinates.

    Along k, the eight codes of a word also fall into the registers that `decode_word` fills.
    """
    line, k = Axis("line", 8 if contracted else extent), Axis("k", extent if contracted else 16)
    tiling = Tiling("mma", (line, k))
    leaf = leaf_of("mma", (1, 8, 1))
    held = merge(tiling.deal(leaf.operands[1], leaf, "B", line, k).layout, 1, 3)
    seen = without_broadcasts(coordinate_of(held, (line.tile, k.tile), int(contracted)))
    order = left_inverse(seen)
    if contracted and seen.shape[1] >= 8:
        order = compose(Layout([[(extent // 8, 8), (4, 1), (2, 4)]]), order)
    return merge(order)


def bit_strides(layout: Layout, dim: int) -> list[int]:
    """The stride of each bit of a coordinate, lowest first. The extents are powers of two."""
    fragments = reversed(layout.dims[dim])
    return [stride << bit for extent, stride in fragments for bit in range(extent.bit_length() - 1)]


def from_bits(*dims: list[int]) -> Layout:
    """The layout with these `bit_strides`."""
    return Layout([[(2, stride) for stride in reversed(dim)] or [(1, 0)] for dim in dims])

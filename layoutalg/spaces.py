"""Contraction over named axes: which axes are summed, and how each tensor reads as a matrix."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Layout, require_plain
from layoutalg.storage import Pieces, read_pairs

__all__ = ["Matrix", "Space", "as_matrix", "contracted", "merge", "output_matrix", "shared_depth"]


@dataclass(frozen=True, init=False, repr=False)
class Space:
    """Named axes in order, each with its extent.

    >>> space = Space(M=8, KB=4, KI=16)
    >>> space.axes, space.shape, space["KB"]
    (('M', 'KB', 'KI'), (8, 4, 16), 4)
    """

    axes: tuple[str, ...]
    shape: tuple[int, ...]

    def __init__(self, pairs: Pieces = (), /, **extents: int) -> None:
        given = read_pairs(pairs, "extent", least=0) + read_pairs(extents, "extent", least=0)
        axes = tuple(axis for axis, _ in given)
        if repeated := [axis for axis in axes if axes.count(axis) > 1]:
            raise LayoutError(f"axis {repeated[0]!r} occurs twice in {axes}")
        object.__setattr__(self, "axes", axes)
        object.__setattr__(self, "shape", tuple(extent for _, extent in given))

    @property
    def size(self) -> int:
        """The product of the extents."""
        return prod(self.shape)

    def only(self, axes: Iterable[str]) -> Space:
        """The space of only the given axes, in their given order."""
        return Space((axis, self[axis]) for axis in axes)

    def __getitem__(self, axis: str) -> int:
        if axis not in self:
            raise LayoutError(f"{self} has no axis {axis!r}")
        return self.shape[self.axes.index(axis)]

    def __contains__(self, axis: object) -> bool:
        return axis in self.axes

    __iter__ = None

    def __repr__(self) -> str:
        return f"Space({dict(zip(self.axes, self.shape, strict=True))})"


class Matrix(NamedTuple):
    """A space read as a batch of matrices. The axes of a part run together, row-major."""

    batch: Space
    rows: Space
    columns: Space

    def restate(self, layout: Layout, space: Space) -> Layout:
        """The `[*batch, rows, columns]` statement of a layout whose dims are `space`'s axes.

        The memory is the same. An axis that `space` lacks, or has only 1 of, is broadcast. The
        first axis of a part may be longer in the layout, as padding makes it.

        >>> space = Space(M=8, KB=4, KI=16)
        >>> as_matrix(space, 8, 64).restate(Layout.row_major((4, 8, 16)).permute(1, 0, 2), space)
        Layout([[(8, 16)], [(4, 128), (16, 1)]])
        """
        if require_plain(layout).ndim != len(space.axes) or any(
            map(int.__lt__, layout.shape, space.shape)
        ):
            raise LayoutError(f"a layout of shape {layout.shape} cannot hold {space}")
        whole = merge(*self)
        if lost := [axis for axis in space.axes if axis not in whole and space[axis] != 1]:
            raise LayoutError(f"axis {lost[0]!r} of {space} has no place in the matrix")
        merge(whole, space)

        def fragments(axis: str, first: bool) -> tuple[tuple[int, int], ...]:
            if axis not in space or space[axis] == 1:
                return ((whole[axis], 0),)
            line = Layout([layout.dims[space.axes.index(axis)]])
            return (line if first else line[: space[axis]]).dims[0]

        parts = [*((axis,) for axis in self.batch.axes), self.rows.axes, self.columns.axes]
        dims = [[f for i, a in enumerate(part) for f in fragments(a, i == 0)] for part in parts]
        return Layout([dim or [(1, 0)] for dim in dims], base=layout.base)


def merge(*spaces: Space) -> Space:
    """All the axes, in the order in which they first occur. Extents must agree, or be 1.

    >>> merge(Space(B=1, M=8, K=64), Space(B=3, K=64, N=5))
    Space({'B': 3, 'M': 8, 'K': 64, 'N': 5})
    """
    extents: dict[str, int] = {}
    for space in map(_check_space, spaces):
        for axis, extent in zip(space.axes, space.shape, strict=True):
            known = extents.get(axis, 1)
            if 1 not in (known, extent) and known != extent:
                raise LayoutError(
                    f"axis {axis!r} has extent {known} in one space and {extent} in another"
                )
            extents[axis] = extent if known == 1 else known
    return Space(extents)


def contracted(operand: Space, output: Space) -> tuple[str, ...]:
    """The operand's axes that the output lacks, in the operand's order."""
    return tuple(axis for axis in _check_space(operand).axes if axis not in _check_space(output))


def shared_depth(lhs: Space, rhs: Space, output: Space) -> Space:
    """The contracted axes, which both operands must list in one order. Its size is the depth.

    >>> shared_depth(Space(M=8, R=2, K=2), Space(K=2, R=2, N=5), Space(M=8, N=5))
    Traceback (most recent call last):
    layoutalg.errors.LayoutError: the left operand contracts ('R', 'K') and the right one ('K', 'R'): both must list the same axes in the same order
    """  # noqa: E501
    left, right = contracted(lhs, output), contracted(rhs, output)
    if left != right:
        raise LayoutError(
            f"the left operand contracts {left} and the right one {right}: "
            "both must list the same axes in the same order"
        )
    return merge(lhs, rhs).only(left)


def output_matrix(output: Space, lhs: Space) -> Matrix:
    """Read an output as a matrix, whose rows are the one axis before its columns.

    The columns are the last axis and those just before it that `lhs` lacks, but never the first.

    >>> output_matrix(Space(B=2, M=8, NB=4, NI=16), Space(B=2, M=8, K=64)).columns
    Space({'NB': 4, 'NI': 16})
    """
    axes, lhs = _check_space(output).axes, _check_space(lhs)
    if len(axes) < 2:
        raise LayoutError(f"{output} has no reading as a matrix, which takes two axes")
    first = len(axes) - 1
    while first > 1 and axes[first - 1] not in lhs:
        first -= 1
    return _cut(output, first - 1, first)


def as_matrix(operand: Space, rows: int, columns: int) -> Matrix:
    """The shortest tail of axes that makes `columns`, and the shortest run before it for `rows`.

    >>> as_matrix(Space(M=8, KB=4, KI=16), 8, 64).columns
    Space({'KB': 4, 'KI': 16})
    """
    cuts = [len(_check_space(operand).axes)]
    for size in (integer(columns, "columns", least=1), integer(rows, "rows", least=1)):
        start = end = cuts[0]
        while start > 0 and prod(operand.shape[start:end]) < size:
            start -= 1
        if (reached := prod(operand.shape[start:end])) != size:
            raise LayoutError(
                f"{operand} has no reading as a {rows} x {columns} matrix: "
                f"axes {operand.axes[start:end]} make {reached}, not {size}"
            )
        cuts.insert(0, start)
    return _cut(operand, cuts[0], cuts[1])


def _check_space(space: Space) -> Space:
    if not isinstance(space, Space):
        raise LayoutError(f"expected a Space, not {space!r}")
    return space


def _cut(space: Space, rows: int, columns: int) -> Matrix:
    axes = space.axes
    return Matrix(*map(space.only, (axes[:rows], axes[rows:columns], axes[columns:])))

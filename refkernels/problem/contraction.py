"""Reads a pattern such as "M KB KI, KB KI N -> M N" as a product of matrices."""

import re
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg import Layout, LayoutError, spaces, split
from layoutalg.spaces import Matrix, Space
from refkernels.errors import MatmulError

MAX_AXES = 16
_TENSOR = re.compile(r"(\s*(\w+\b|\([\w\s]+\)))*\s*")
_ROW, _COLUMN = "(row)", "(column)"
"""Axes of extent 1, for a product that has none of that kind. No pattern can name them."""

Groups = tuple[tuple[str, ...], ...]
"""For each dim of a tensor, the axes that it holds."""


@dataclass(frozen=True)
class Reading:
    """How one tensor is a batch of matrices."""

    groups: Groups
    space: Space
    matrix: Matrix

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.only(group).size for group in self.groups)

    def layout(self, stored: Layout) -> Layout:
        """The same memory as `[*batch, rows, columns]`."""
        space, matrix = self.space, self.matrix
        try:
            for d, group in reversed(list(enumerate(self.groups))):
                parts = [part for part in matrix[1:] if _fuse_axes(part, group) != part]
                if parts and all(space[a] == parts[0][a] for a in group):
                    # Its axes stay together, so the dim stays whole, however it is tiled.
                    space = _fuse_axes(space, group)
                    matrix = Matrix(matrix.batch, *(_fuse_axes(part, group) for part in matrix[1:]))
                elif group[1:]:
                    stored = split(stored, d, (-1, *space.only(group[1:]).shape))
            return matrix.restate(stored, space)
        except LayoutError as error:
            raise MatmulError(
                f"the tensor with axes {self.space.axes} cannot be read in place, because its "
                "tiles or its padding do not end where those axes do; store it in the shape of the "
                "matrix, or dequantize it"
            ) from error

    def by_axis(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view with one dim for each axis of the matrices, in their order."""
        axes = spaces.merge(*self.matrix).axes
        added = [axis for axis in axes if axis not in self.space]
        order = [(*self.space.axes, *added).index(axis) for axis in axes]
        return array.reshape(self.space.shape + (1,) * len(added)).transpose(order)

    def array(self, array: NDArray[Any]) -> NDArray[Any]:
        """As `[*batch, rows, columns]`, where NumPy may have to copy."""
        (batch, rows, columns), view = self.matrix, self.by_axis(array)
        own = view.shape[: len(batch.axes)]
        return np.broadcast_to(view, own + rows.shape + columns.shape).reshape(
            *own, rows.size, columns.size
        )


def _fuse_axes(space: Space, group: tuple[str, ...]) -> Space:
    """The space with one axis in place of a group whose axes lie together in order."""
    at = space.axes.index(group[0]) if group[0] in space else 0
    if not group[1:] or space.axes[at : at + len(group)] != group:
        return space
    pairs = list(zip(space.axes, space.shape, strict=True))
    pairs[at : at + len(group)] = [(" ".join(group), space.only(group).size)]
    return Space(pairs)


class Contraction(NamedTuple):
    pattern: str
    a: Reading
    b: Reading
    y: Reading

    @property
    def depth(self) -> int:
        return self.a.matrix.columns.size


def read_pattern(pattern: Any, a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> Contraction:
    left, right, result = _parse_pattern(pattern)
    try:
        known = spaces.merge(
            _find_whole_axes(left, a_shape, "a"), _find_whole_axes(right, b_shape, "b")
        )
        a, b = _find_space(left, a_shape, known), _find_space(right, b_shape, known)
        y = spaces.merge(a, b).only(axis for group in result for axis in group)
        depth = spaces.shared_depth(a, b, y)
    except LayoutError as error:
        raise MatmulError(f"cannot contract {pattern!r}: {error}") from None

    # The output's axes may come in any order, since it is written through its strides.
    shared = [axis for axis in y.axes if axis in a and axis in b]
    rows = [axis for axis in y.axes if axis not in b] or [_ROW]
    columns = [axis for axis in y.axes if axis not in a] or [_COLUMN]
    ordered = spaces.merge(y, Space({_ROW: 1, _COLUMN: 1})).only(shared + rows + columns)
    out = spaces.output_matrix(ordered, spaces.merge(a, Space({_ROW: 1})))
    return Contraction(
        " ".join(pattern.split()),
        Reading(left, a, Matrix(out.batch, out.rows, depth)),
        Reading(right, b, Matrix(out.batch, depth, out.columns)),
        Reading(result, y, out),
    )


def _parse_pattern(pattern: Any) -> list[Groups]:
    form = isinstance(pattern, str) and re.fullmatch(r"([^,>]*),([^,>]*)->([^,>]*)", pattern)
    if not form or not all(map(_TENSOR.fullmatch, form.groups())):
        raise MatmulError(
            f"a pattern names the axes of a, b and the result, as in 'M KB KI, N (KB KI) -> M N', "
            f"not {pattern!r}"
        )
    tensors = [
        tuple(
            tuple((many or one).split())
            for many, one in re.findall(r"\((.*?)\)|(\w+)", part, re.DOTALL)
        )
        for part in form.groups()
    ]
    if any(sum(map(len, groups)) > MAX_AXES or () in groups for groups in tensors):
        raise MatmulError(
            f"in {pattern!r}, a tensor has at most {MAX_AXES} axes, and no empty group"
        )
    return tensors


def _find_whole_axes(groups: Groups, shape: tuple[int, ...], name: str) -> Space:
    """The axes that are whole dims."""
    if len(groups) != len(shape):
        raise LayoutError(
            f"it names {len(groups)} dims of {name}, which has shape {shape}; use spaces"
        )
    return Space((group[0], n) for group, n in zip(groups, shape, strict=True) if not group[1:])


def _find_space(groups: Groups, shape: tuple[int, ...], known: Space) -> Space:
    """All but one axis of a group must have their extents from elsewhere."""
    pairs = []
    for group, extent in zip(groups, shape, strict=True):
        unknown = [axis for axis in group if axis not in known] if group[1:] else list(group)
        given = prod(known[axis] for axis in group if axis not in unknown)
        if len(unknown) > 1:
            raise LayoutError(f"nothing gives the extents of {unknown}")
        if (given == 0 or extent % given) if unknown else extent != given:
            raise LayoutError(
                f"axes {group} do not make a dim of {extent}: the known ones make {given}"
            )
        pairs += [(axis, extent // given if axis in unknown else known[axis]) for axis in group]
    return Space(pairs)

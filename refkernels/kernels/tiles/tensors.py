"""A `TileKernel`'s operands as matrices over its axes, with every size left to run time."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from layoutalg import Layout, is_injective
from layoutalg.layout import extent_of
from layoutalg.notation.c import c_expression
from refkernels.errors import MatmulError
from refkernels.kernels.tiles.header import MAX_OUTER_AXES
from refkernels.kernels.tiles.leaves import SCALAR_LEAVES
from refkernels.kernels.tiles.signature import Signature
from refkernels.kernels.tiles.streams import is_k_major
from refkernels.problem import Factor, Operand
from refkernels.problem.lowering import MAX_EXTENT, factor_of
from refkernels.problem.product import Dense, Quantized, check_floats


class Tensor(NamedTuple):
    """One operand. Its factor's batch has the kernel's batch axes, then those whose tile is 1."""

    name: str
    factor: Factor
    axes: list[str]
    """The one or two axes of its tiles."""
    rows: int | None
    """Its own extent along the first of them, if it is gathered along that axis."""


class Extents(NamedTuple):
    tiled: dict[str, int]
    batch: dict[str, int]


def match_extents(signature: Signature, operands: dict[str, Dense | Quantized]) -> Extents:
    """The extent of each axis, on which all operands must agree. Batch axes broadcast."""
    check_floats(operands)
    shapes = {
        name: dict(zip(_axes_of(signature, name, x), x.shape, strict=True))
        for name, x in operands.items()
    }
    out, target = signature.out, operands[signature.out]
    batch = {axis: extent for axis, extent in shapes[out].items() if axis not in signature.tile}
    first: dict[str, str] = dict.fromkeys(batch, out)
    for name, shape in shapes.items():
        for axis, extent in shape.items():
            if extent > MAX_EXTENT:
                raise MatmulError(f"{name} has {axis} = {extent}, and the most is {MAX_EXTENT}")
            if axis == signature.gathered.get(name) or (axis not in signature.tile and extent == 1):
                continue
            if axis not in signature.tile and axis not in batch:
                raise MatmulError(
                    f"{name} has more batch dims than {out}, whose tiles make the grid"
                )
            other = first.setdefault(axis, name)
            if shapes[other][axis] != extent:
                raise MatmulError(
                    f"{name} has {axis} = {extent}, but {other} has {shapes[other][axis]}"
                )
    if isinstance(target, Dense) and not is_injective(
        Layout.from_physical(target.shape, target.strides)
    ):
        raise MatmulError(f"some elements of {out} share memory, as those of a broadcast array do")
    return Extents({axis: shapes[first[axis]][axis] for axis in signature.tile}, batch)


def _axes_of(signature: Signature, name: str, operand: Dense | Quantized) -> list[str]:
    """Dims before the named ones are batch axes too, which line up from the right as in NumPy."""
    named, rank = signature.operands[name], len(operand.shape)
    if rank < len(named):
        raise MatmulError(f"{name} has shape {operand.shape}, and needs the axes {' '.join(named)}")
    return [*(f"batch dim {-d}" for d in range(rank - len(named), 0, -1)), *named]


def as_tensor(
    signature: Signature, leaf: str, name: str, operand: Dense | Quantized, extents: Extents
) -> Tensor:
    listed, tiled = _axes_of(signature, name, operand), signature.tiled(name)
    axes, gathered = signature.wide(name), signature.gathered.get(name)
    if not axes or (leaf in SCALAR_LEAVES and len(tiled) <= 2):
        axes = tiled[-2:]
    # A tile's rows are what is gathered, and blocks run along them.
    packed = listed[operand.axis] if isinstance(operand, Quantized) else None
    if gathered and gathered == packed:
        raise MatmulError(f"{name}'s blocks run along {packed}, so it cannot be gathered along it")
    axes.sort(key=lambda axis: (axis != gathered, axis == packed))
    indexed = [axis for axis in tiled if axis not in axes]
    outer = (*extents.batch.values(), *(extents.tiled[axis] for axis in indexed))
    if len(outer) > MAX_OUTER_AXES:
        raise MatmulError(
            f"{name} has {len(outer)} axes beside its tile's, and the most is {MAX_OUTER_AXES}"
        )
    wanted = [*extents.batch, *indexed, *[*axes, ""][:2]]
    order = [listed.index(axis) if axis in listed else None for axis in wanted]
    factor = factor_of(f"{name}.", _reorder(operand, order), outer, name)
    return Tensor(name, factor, axes, operand.shape[listed.index(gathered)] if gathered else None)


def _reorder(operand: Dense | Quantized, order: Sequence[int | None]) -> Dense | Quantized:
    """The operand with dim `order[d]` as dim `d`. None stands for a new dim of extent 1."""

    def dense(array: Dense) -> Dense:
        dims = [(1, 0) if d is None else (array.shape[d], array.strides[d]) for d in order]
        return array._replace(shape=tuple(e for e, _ in dims), strides=tuple(s for _, s in dims))

    def layout(stated: Layout) -> Layout:
        return Layout([[(1, 0)] if d is None else stated.dims[d] for d in order], base=stated.base)

    if isinstance(operand, Dense):
        return dense(operand)
    if operand.axis not in order:
        raise MatmulError("a quantized operand's blocks run along a batch dim that `out` lacks")
    scale = operand.tensor_scale
    return operand._replace(
        shape=tuple(1 if d is None else operand.shape[d] for d in order),
        axis=order.index(operand.axis),
        layout=layout(operand.layout),
        scale_layout=layout(operand.scale_layout),
        tensor_scale=dense(scale) if scale.shape else scale,
    )


class Sizes:
    """The strides and counts that a new size changes, which the kernel takes as parameters."""

    def __init__(self) -> None:
        self.values: list[int] = []

    def add(self, value: int) -> str:
        """Add a parameter, and give C that reads it through `Point p`."""
        self.values.append(value)
        return f"p.sizes[{len(self.values) - 1}]"

    def offset(self, factor: Factor, part: Operand) -> str:
        """C for the item of one of a factor's buffers at `Point p`.

        A stored layout's tile is compiled in, as is the step to the next tile where that follows at
        once. Every other stride between tiles grows with the tensor, and becomes a parameter.
        """
        dims = part.batch.dims + part.layout.dims
        coordinates = [*(f"p.outer[{d}]" for d in range(part.batch.ndim)), "p.i", "p.j"]
        if not any(stride for dim in dims for _, stride in dim):
            return str(part.layout.base)
        tiles = Layout([[(2, 0), *dim[1:]] for dim in dims], base=part.layout.base)
        tile_items = prod(extent for dim in dims for extent, stride in dim[1:] if stride)
        major = "p.j" if is_k_major(factor) else "p.i"
        terms = [c_expression(tiles, coordinates, wide=True)]
        for coordinate, ((_, stride), *tile) in zip(coordinates, dims, strict=True):
            follows = (coordinate, stride) == (major, tile_items)
            is_constant = part is factor.tensor_scale and not stride
            step = f"{stride}ll" if follows or is_constant else self.add(stride)
            terms.append(f"{coordinate} / {extent_of(tile)} * {step}")
        return " + ".join(terms)

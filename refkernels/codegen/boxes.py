"""Boxes of an operand's matrices, for TMA to copy. See `windows.cuh` for `Point`."""

from collections.abc import Sequence

from layoutalg import Layout, LayoutError, recast
from layoutalg.notation.c import c_expression
from refkernels.codegen.scope import Scope
from refkernels.codegen.tensor_maps import TensorMap, tensor_map
from refkernels.errors import Declined
from refkernels.problem import VECTOR_BYTES, Operand, varies


def state_boxes(
    out: Scope,
    name: str,
    operand: Operand,
    outer: Sequence[str],
    box: tuple[int, int],
    *,
    transposed: bool = False,
    swizzle: int = 0,
) -> TensorMap:
    """Define `name`, which gives the map's coordinates of the box that starts at `Point p`.

    `outer` is C for its coordinate along each dim of the batch.
    A box lands row-major, or column-major if `transposed`, under the swizzle of that many bytes.
    """
    if operand.alignment < VECTOR_BYTES:
        raise Declined(f"TMA needs an address that is a multiple of 16, not of {operand.alignment}")
    operand, (rows, row) = (operand.T, box[::-1]) if transposed else (operand, box)
    down, along = ("p.j", "p.i") if transposed else ("p.i", "p.j")
    item_bits = min(max(operand.bits, 8), 32)  # codes go as bytes, and float64 as pairs of words
    per_item, items_each = max(item_bits // operand.bits, 1), max(operand.bits // item_bits, 1)

    # A broadcast dim of the batch is left out, since a map has so few.
    by_dim = zip(operand.batch.dims, outer, strict=True)
    stacked = [(dim, coordinate) for dim, coordinate in by_dim if varies(Layout([dim]))]
    whole = Layout([*(dim for dim, _ in stacked), *operand.layout.dims], base=operand.layout.base)
    try:
        items = recast(whole, operand.bits, item_bits)
    except LayoutError as error:
        raise Declined(str(error)) from None
    sides = *(1,) * len(stacked), rows, row * items_each // per_item
    boxes = tensor_map(operand.buffer, items, item_bits // 8, sides, swizzle)
    if swizzle and boxes.box[0] * boxes.item_bytes != swizzle:
        raise Declined(f"TMA swizzles runs of {swizzle} bytes, and those of {items} are shorter")

    coordinates = [*(each for _, each in stacked), down, f"({along} * {items_each} / {per_item})"]
    corner = ", ".join(c_expression(digit, coordinates) for digit in boxes.corner)
    out.define(f"Corner<{len(boxes.box)}>", name, ["const Point& p"], f"{{{{{corner}}}}}")
    return boxes


def parameter_type(*, by_tma: bool) -> str:
    """The type of the kernel parameter for a buffer, or for its tensor map."""
    return "const __grid_constant__ TensorMap" if by_tma else "const char*"

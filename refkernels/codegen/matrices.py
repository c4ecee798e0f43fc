"""Whole operands, described so that a thread can find any element. See `matrix.cuh`."""

from collections.abc import Callable
from math import prod

from layoutalg import Layout
from layoutalg.notation.c import c_expression
from refkernels.codegen.scope import Scope
from refkernels.problem import Factor, Operand


def batch_coordinates(batch: tuple[int, ...], matrix: str) -> list[str]:
    """C for each coordinate of matrix number `matrix`."""
    digits = [
        Layout([[(extent, int(d == dim)) for d, extent in enumerate(batch)]])
        for dim in range(len(batch))
    ]
    return [f"({c_expression(digit, [matrix])})" for digit in digits]


def batch_expression(operand: Operand, batch: tuple[int, ...], matrix: str) -> str:
    """C for where matrix number `matrix` starts, in values. Its own dims may be padded."""
    return c_expression(operand.batch, batch_coordinates(batch, matrix), wide=True)


def offset_at(operand: Operand, batch: tuple[int, ...], matrix: str) -> str:
    """C for the item at `(p.i, p.j)` of matrix number `matrix`, with all strides compiled in."""
    within = c_expression(operand.layout, ["p.i", "p.j"], wide=True)
    return f"{batch_expression(operand, batch, matrix)} + {within}"


def state_buffers(
    struct: Scope, factor: Factor, parameter: str, offset: Callable[[Operand], str]
) -> None:
    """Define what a matrix's bits mean, and an element's offset in each of its buffers."""
    codes, scales = (factor.values.dtype, factor.scales.dtype) if factor.scales else ("e2m1", "f32")
    struct.members("Type", TYPE="float32" if factor.quantized else factor.values.dtype)
    struct.constants(QUANTIZED=factor.quantized, DIVIDES=factor.divides)
    struct.constants(HAS_TENSOR_SCALE=factor.tensor_scale is not None)
    struct.members("Code", CODE=codes)
    struct.members("Scale", SCALE=scales)
    for part in ("values", "scales", "tensor_scale"):
        operand = getattr(factor, part)
        struct.define("long long", f"{part}_at", [parameter], offset(operand) if operand else "0")


def state_matrix(out: Scope, name: str, factor: Factor, batch: tuple[int, ...]) -> None:
    """Define a struct whose functions give an element's offsets, in values."""
    with out.struct(name) as struct:
        state_buffers(struct, factor, "Element p", lambda part: offset_at(part, batch, "p.matrix"))


def state_work(out: Scope, batch: tuple[int, ...], rows: int, columns: int) -> int:
    """Define `Work`, a grid of items whose rows are counted at run time. Gives their number."""
    items = rows * prod(batch) * columns
    count = "unsigned long long" if items >= 2**31 else "unsigned"
    out.text(f"using Work = Grid<{count}, {prod(batch)}, {columns}>;")
    return items

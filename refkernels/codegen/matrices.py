"""Whole operands, described so that a thread can find any element. See `matrix.cuh`."""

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


def state_format(struct: Scope, factor: Factor) -> None:
    """Define the constants that say what a matrix's bits mean."""
    codes, scales = (factor.values.dtype, factor.scales.dtype) if factor.scales else ("e2m1", "f32")
    struct.members("Type", TYPE="float32" if factor.quantized else factor.values.dtype)
    struct.constants(QUANTIZED=factor.quantized, DIVIDES=factor.divides)
    struct.constants(HAS_TENSOR_SCALE=factor.tensor_scale is not None)
    struct.members("Code", CODE=codes)
    struct.members("Scale", SCALE=scales)


def state_matrix(out: Scope, name: str, factor: Factor, batch: tuple[int, ...]) -> None:
    """Define a struct whose functions give an element's offsets, in values."""
    with out.struct(name) as struct:
        state_format(struct, factor)
        for part in ("values", "scales", "tensor_scale"):
            offset = _offset(getattr(factor, part), batch)
            struct.define("long long", f"{part}_at", ["Element e"], offset)


def state_work(out: Scope, batch: tuple[int, ...], rows: int, columns: int) -> int:
    """Define `Work`, a grid of items whose rows are counted at run time. Gives their number."""
    items = rows * prod(batch) * columns
    count = "unsigned long long" if items >= 2**31 else "unsigned"
    out.text(f"using Work = Grid<{count}, {prod(batch)}, {columns}>;")
    return items


def _offset(operand: Operand | None, batch: tuple[int, ...]) -> str:
    if operand is None:
        return "0"
    terms = (
        batch_expression(operand, batch, "e.matrix"),
        c_expression(operand.layout, ["e.i", "e.j"], wide=True),
    )
    return " + ".join(term for term in terms if term != "0") or "0"

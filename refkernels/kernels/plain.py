"""The kernels that only move or convert: each thread finds its own elements through their layouts.

They serve any strides, tiles and batches, on any card from sm_75.
"""

from math import gcd, prod

import numpy as np

from layoutalg.notation.c import c_expression
from layoutalg.scheme import BLOCK
from refkernels.hardware import Hardware
from refkernels.kernels.kernel import Kernel, source_of
from refkernels.kernels.prelude import Prelude, batch_expression, vector_width
from refkernels.problem import VECTOR_BYTES, Factor, Operand, Problem, ceil_div

THREADS = 256
PEAKS = "peaks"
"""The scratch buffer in which each block of the quantizer leaves its largest magnitude."""

_QUANTIZER_BLOCKS_PER_SM = 8


def state_matrix(out: Prelude, name: str, factor: Factor, batch: tuple[int, ...]) -> None:
    """Define a struct that `matrix.cuh` can read. Its functions give offsets in values."""
    dtype = "float32" if factor.quantized else factor.values.dtype
    members = [
        f"static constexpr Type TYPE = Type::{dtype};",
        f"static constexpr bool QUANTIZED = {str(factor.quantized).lower()};",
        f"static constexpr bool DIVIDES = {str(factor.divides).lower()};",
    ]
    codes, scales = (factor.values.dtype, factor.scales.dtype) if factor.scales else ("e2m1", "f32")
    members.append(f"static constexpr Code CODE = Code::{codes};")
    members.append(f"static constexpr Scale SCALE = Scale::{scales};")
    for part in ("values", "scales", "tensor_scale"):
        operand: Operand | None = getattr(factor, part)
        terms = (
            [
                batch_expression(operand, batch, "e.matrix"),
                c_expression(operand.layout, ["e.i", "e.j"], wide=True),
            ]
            if operand
            else []
        )
        body = " + ".join(term for term in terms if term != "0") or "0"
        members.append(f"__device__ static long long {part}_at(Element e) {{ return {body}; }}")
    out.text(f"struct {name} {{\n  " + "\n  ".join(members) + "\n};")


def _spread(out: Prelude, batch: tuple[int, ...], rows: int, columns: int) -> int:
    """State a grid of work items, of which only the rows are counted at run time. Gives blocks."""
    items = rows * prod(batch) * columns
    out.text(
        f"using Work = Grid<unsigned{' long long' * (items >= 2**31)}, {prod(batch)}, {columns}>;"
    )
    return ceil_div(items, THREADS)


def _kernel(
    name: str, out: Prelude, hardware: Hardware, blocks: int, *args: object, file: str = ""
) -> Kernel:
    source = source_of(file or name, out, "matrix.cuh")
    return Kernel(name, hardware.arch, source, (blocks,), (THREADS,), args)


def convert(source: Factor, target: Operand, hardware: Hardware, *, scaled: bool = True) -> Kernel:
    """Decode or copy `source` into `target`. Unless `scaled`, the tensor scale is left out."""
    out, (rows, columns) = Prelude(), target.layout.shape
    width = 1
    if source.block_dim == 1:
        run = min(VECTOR_BYTES * 8 // target.bits, 32 // source.values.bits)
        width = gcd(vector_width(target, run), vector_width(source.values, run))
    state_matrix(out, "Source", source, target.batch.shape)
    state_matrix(out, "Target", Factor(target), target.batch.shape)
    out.constants(WIDTH=width, SCALED=scaled)
    blocks = _spread(out, target.batch.shape, rows, columns // width)
    name = "dequantize" if source.quantized else "convert"
    out.text(f"#define NAME {name}")
    return _kernel(
        name, out, hardware, blocks, *source.buffers, target.buffer, np.uint32(rows), file="convert"
    )


def finish(problem: Problem, sums: Operand, hardware: Hardware, *, scaled: bool) -> Kernel:
    """Write float32 `sums` to y with the bias, and with the tensor scales unless `scaled`."""
    out, bias = Prelude(), problem.bias or problem.y
    x, w = (Factor(sums) if scaled else factor for factor in (problem.x, problem.w))
    matrices = {"Sums": Factor(sums), "X": x, "W": w, "Y": Factor(problem.y), "Bias": Factor(bias)}
    for name, factor in matrices.items():
        state_matrix(out, name, factor, problem.batch)
    out.constants(HAS_BIAS=problem.bias is not None, ACCUMULATE=problem.accumulate)
    blocks = _spread(out, problem.batch, problem.m, problem.n)
    buffers = sums.buffer, x.buffers[2], w.buffers[2], bias.buffer, problem.y.buffer
    return _kernel("finish", out, hardware, blocks, *buffers, np.uint32(problem.m))


def quantize(source: Operand, target: Factor, hardware: Hardware) -> tuple[Kernel, Kernel]:
    """Find the largest magnitude, then encode every block of `target`, its padding included."""
    out, batch = Prelude(), source.batch.shape
    (lines, k), padded = source.layout.shape, target.values.layout.shape
    state_matrix(out, "Source", Factor(source), batch)
    state_matrix(out, "Target", target, batch)
    width = gcd(vector_width(source, BLOCK), VECTOR_BYTES * 8 // source.bits)
    out.constants(K=k, WIDTH=width, THREADS=THREADS)
    needed = _spread(out, batch, padded[0], padded[1] // BLOCK)
    blocks = max(min(needed, _QUANTIZER_BLOCKS_PER_SM * hardware.multiprocessors), 1)
    counts = np.uint32(lines), np.uint32(padded[0])
    return (
        _kernel(
            "find_peaks", out, hardware, blocks, source.buffer, PEAKS, counts[0], file="quantize"
        ),
        _kernel("quantize", out, hardware, blocks, source.buffer, PEAKS, *target.buffers, *counts),
    )

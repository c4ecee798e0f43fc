"""Chooses the type to decode to, and which operands cuBLAS can read where they lie."""

from dataclasses import replace

from layoutalg import Layout, broadcast, coalesce, merge
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.conversion.layouts import convert
from refkernels.kernels.cuda.decode_first.layouts import finish
from refkernels.kernels.routine import Route, Routine, Strategy
from refkernels.kernels.steps import Gemm, Kernel, Strided
from refkernels.problem import HALVES, VECTOR_BYTES, Factor, Operand, Problem, varies

_MAX_INT = 2**31 - 1


class DecodeFirst(Routine[Hardware]):
    name = "decode_first"

    def route(self, problem: Problem, hardware: Hardware, strategy: Strategy) -> Route:
        return _route(problem, hardware)


def _route(problem: Problem, hardware: Hardware) -> Route:
    if not hardware.has_cublas:
        raise Declined("cuBLAS did not load; it comes with pip install '.[cuda]', or '.[cuda12]'")
    factors = problem.x, problem.w
    if "float64" in (problem.y.dtype, *(factor.values.dtype for factor in factors)):
        raise Declined("it sums in float32, and float64 is never narrowed silently")
    dtype = common_type(problem, hardware)
    # Where a code times its block scale is exact in 16 bits, it is not times the tensor scale too.
    # That is applied to the float32 sums.
    scaled = dtype == "float32"
    steps: list[Kernel | Gemm] = []
    scratch = []

    def as_floats(factor: Factor, name: str, lines: int) -> Strided:
        direct = _strided(factor.values) if factor.values.dtype == dtype else None
        if direct:
            return direct
        across = factor.block_dim == 0  # decode along the blocks, whichever way they run
        source, shape = (factor.T, (problem.k, lines)) if across else (factor, (lines, problem.k))
        for batch in (unrepeated(factor, problem.batch), problem.batch):
            copy = Operand.dense(name, batch, shape, dtype)
            seen = replace(copy.T if across else copy, batch=broadcast(copy.batch, problem.batch))
            if strided := _strided(seen):
                scratch.append(copy)
                steps.append(convert(source, copy, hardware, scaled=scaled))
                return strided
        raise Declined(f"cuBLAS cannot address a matrix of {lines} x {problem.k}")

    x, w = (
        as_floats(problem.x, "decoded_x", problem.m),
        as_floats(problem.w, "decoded_w", problem.n),
    )
    sizes = problem.matrices, problem.m, problem.n, problem.k
    y, alpha = _strided(problem.y), None if scaled else problem.w.tensor_scale
    one_factor = alpha is None or (
        not (
            problem.x.quantized or problem.w.divides or varies(alpha.layout) or varies(alpha.batch)
        )
    )
    nothing_to_add = problem.bias is None and not problem.accumulate
    if y and y.strides[1] == 1 and y.dtype in (dtype, "float32") and one_factor and nothing_to_add:
        steps.append(Gemm(x, w, y, alpha.buffer if alpha else None, *sizes))
    else:
        scratch.append(
            sums := Operand.dense("sums", problem.batch, (problem.m, problem.n), "float32")
        )
        rows = Strided(sums.buffer, sums.dtype, (problem.n, 1), problem.m * problem.n)
        steps += [
            Gemm(x, w, rows, None, *sizes),
            finish(problem, sums, hardware, scaled=scaled),
        ]
    copies = any(isinstance(step, Kernel) and step.name == "convert" for step in steps)
    return Route(DecodeFirst.name, tuple(steps), tuple(scratch), copies_floats=copies)


def common_type(problem: Problem, hardware: Hardware) -> str:
    """A 16-bit type if it holds both factors exactly, and otherwise float32."""
    factors = problem.x, problem.w
    if any(factor.tensor_scale_varies_along_k for factor in factors):
        return "float32"  # a tensor scale that changes along k cannot wait for the sums
    usable = HALVES if hardware.capability >= 80 else ("float16",)
    return next((t for t in usable if all(t in f.exact_in for f in factors)), "float32")


def unrepeated(factor: Factor, batch: tuple[int, ...]) -> tuple[int, ...]:
    """The batch, with 1 wherever the factor is broadcast."""
    dims = factor.values.batch.dims
    return tuple(
        extent if varies(Layout([dim])) else 1 for extent, dim in zip(batch, dims, strict=True)
    )


def _strided(operand: Operand) -> Strided | None:
    """The operand as cuBLAS takes it, if it can."""
    dims = coalesce(operand.layout).dims + coalesce(merge(operand.batch)).dims
    if operand.alignment < VECTOR_BYTES or any(len(dim) > 1 for dim in dims):
        return None
    ((rows, down),), ((columns, across),), ((_, batch_stride),) = dims
    if columns == 1 or across == 1:
        strides, least = (down if rows > 1 else columns, 1), columns
    elif rows == 1 or down == 1:
        strides, least = (1, across), max(rows, 2)
    else:
        return None
    fits = least <= max(strides) <= _MAX_INT and min(*strides, batch_stride + 1) > 0
    return Strided(operand.buffer, operand.dtype, strides, batch_stride) if fits else None

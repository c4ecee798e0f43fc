"""Where a block's sums go in y. See `output.cuh`."""

from math import gcd

from layoutalg import Layout, split, widest_vector
from refkernels.codegen.digits import Index
from refkernels.codegen.matrices import state_matrix
from refkernels.codegen.scope import Scope
from refkernels.kernels.cuda.staged.leaves import Workers
from refkernels.kernels.steps import shipped
from refkernels.problem import VECTOR_BYTES, Factor, Problem, vector_width


def in_pieces(index: Index, width: int) -> Index:
    return Index.of(split(index.layout, -1, (-1, width)), "thread i j piece value")


def coordinates(shape: tuple[int, ...]) -> tuple[Layout, Layout]:
    """From a flat index into a matrix to its row, and to its column."""
    return Layout([[(shape[0], 1)], [(shape[1], 0)]]), Layout([[(shape[0], 0)], [(shape[1], 1)]])


def state_output(
    out: Scope,
    problem: Problem,
    workers: Workers,
    *,
    wide_sums: bool = False,
    swapped: bool = False,
) -> None:
    """Define the four matrices, `Sums` and `write_sums`. If `swapped`, the leaf's m is y's n."""
    y, bias = problem.y, problem.bias or problem.y
    matrices = {"XMatrix": problem.x, "WMatrix": problem.w, "Y": Factor(y), "Bias": Factor(bias)}
    for name, factor in matrices.items():
        state_matrix(out, name, factor, problem.batch)
    out.text(shipped("cuda/staged/semirings.cuh") + '#line 1 "prelude"')
    out.text(f"using Sum = {'double' if wide_sums else 'float'};")
    out.text(f"using Semiring = {problem.semiring.title().replace('-', '')}<Sum>;")
    out.constants(**dict(zip(("M_STEPS", "N_STEPS", "K_STEPS"), workers.steps, strict=True)))
    out.constants(N=problem.n, TENSOR_CORES=workers.leaf.uses_tensor_cores)
    out.constants(HAS_BIAS=problem.bias is not None, ACCUMULATE=problem.accumulate)

    outputs = workers.dealt(workers.leaf.sums, "m", "n")
    rows, columns = coordinates(workers.block)[:: -1 if swapped else 1]
    side_by_side = 1 if swapped else widest_vector(outputs.layout)
    width = vector_width(y, gcd(side_by_side, VECTOR_BYTES * 8 // y.bits))
    with out.struct("Output") as struct:
        struct.constants(VALUES=outputs.extent("value"), WIDTH=width)
        struct.constants(IS_RAGGED=problem.n % workers.block[not swapped] > 0)
        struct.function("row", in_pieces(outputs, width).over(rows))
        struct.function("column", in_pieces(outputs, width).over(columns))
    out.text(shipped("cuda/staged/output.cuh") + '#line 1 "prelude"')


def output_buffers(problem: Problem) -> tuple[str, str]:
    """The bias and y. With no bias, y stands in for it and is not read."""
    return (problem.bias or problem.y).buffer, problem.y.buffer

"""The staged kernel's axes, tensors and stages, written as its prelude. See `staged.cu`."""

from functools import partial
from typing import cast

import numpy as np

from refkernels.codegen.boxes import parameter_type
from refkernels.codegen.matrices import batch_coordinates, offset_at, state_work
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.staged.blueprint import by_side
from refkernels.kernels.cuda.staged.design import SIDES, Design
from refkernels.kernels.steps import Kernel, source_of
from refkernels.kernels.tiles.accesses import Access, Memory, plan_access
from refkernels.kernels.tiles.header import INCLUDES, Header
from refkernels.kernels.tiles.leaves import arch_for
from refkernels.kernels.tiles.stages import choose_swizzle, conflicts
from refkernels.problem import Factor, Problem, ceil_div


def state_product(out: Header, problem: Problem) -> tuple[str, str]:
    """Define the axes M, N and K, the four tensors, and the sums over the tiling's first two axes.

    The extent of M is the kernel's first parameter. Gives the buffers of the bias and of y.
    """
    m, n, k = sorted(out.tiling.axes, key=lambda axis: "MNK".index(axis.name))
    out.state_axis(m, "extent_argument<0>()", in_output=True)
    out.state_axis(n, problem.n, in_output=True)
    out.state_axis(k, problem.k, in_output=False)
    y, bias = Factor(problem.y), Factor(problem.bias or problem.y)  # with none, it is never read
    offset = partial(offset_at, batch=problem.batch, matrix="p.outer[0]")
    tensors = ("x", problem.x, m, k), ("w", problem.w, n, k), ("bias", bias, m, n), ("y", y, m, n)
    for name, factor, i, j in tensors:
        stated = out.state_tensor(name, factor, (i, j), offset, (i.name, j.name))
        out.text(f"using {name.title()}Tensor = {stated};")
    rows, columns, _ = out.tiling.axes
    out.state_sums(rows, columns)
    memory = Memory.in_global("y", y, (m, n), out.tiling, j_major=True)
    out.state_access(cast(Access, plan_access(out.tiling, memory, "C", rows, columns)))
    out.text(f"using Semiring = {problem.semiring.title().replace('-', '')};")
    out.constants(HAS_BIAS=problem.bias is not None, ACCUMULATE=problem.accumulate)
    return bias.values.buffer, problem.y.buffer


def _state_operand(out: Header, design: Design, side: int) -> tuple[list[str | TensorMap], str]:
    """Define an operand's streams, and how the leaf reads them. Gives its arguments and a note."""
    problem, tiling, name = design.problem, design.tiling, "xw"[side]
    factor, axes = out.factors[name], (tiling.axes[side], tiling.axes[2])
    values = design.ring.operands[name].values
    access = cast(Access, plan_access(tiling, design.ring.memory(name, axes), "AB"[side], *axes))
    asked, swizzle = design.blueprint.swizzle, None
    if asked and by_side(design.blueprint.loader)[side] != "async_cooperative":
        swizzle = choose_swizzle(SIDES[side], values, [access], asked)
    extents = (problem.m, problem.n)[side], problem.k
    outer = batch_coordinates(problem.batch, "p.outer[0]")
    boxes = out.state_shared(name, [access], swizzle, extents, outer)
    out.text(f"#define {name.upper()}_VALUES {parameter_type(by_tma=boxes is not None)}")
    note = f"{('left', 'right')[side]}: {values.describe(swizzle)}"
    if tiling.leaf != "cmma" and access.how != "in place":
        note += f"; {conflicts(access, values, swizzle)} bank conflicts a read"
    return [boxes or factor.values.buffer, *factor.buffers[1:]], note


def generate(design: Design, hardware: Hardware) -> Kernel:
    problem, tiling, ring = design.problem, design.tiling, design.ring
    out, (rows, columns, depth) = Header("staged", ring), design.block
    output = state_product(out, problem)
    (x, x_note), (w, w_note) = (_state_operand(out, design, side) for side in (0, 1))
    blocks = state_work(out, problem.batch, ceil_div(problem.m, rows), ceil_div(problem.n, columns))
    copied, boxed = ring.moves("async_copy"), ring.moves("tma")
    out.constants(THREADS_COPY=copied > 0, THREADS_STORE=copied + boxed < len(ring.streams))
    # A stage's mbarrier waits for each thread's copies, and for each stream of TMA's.
    out.constants(STAGES=ring.stages, ARRIVALS=(design.threads if copied else 0) + boxed)
    return Kernel(
        name="staged",
        arch=arch_for(tiling.leaf, hardware),
        source=source_of("cuda/staged/staged.cu", out, *INCLUDES),
        grid=(blocks,),
        block=(design.threads,),
        args=(np.uint32(problem.m), *x, *w, *output),
        shared_mem=ring.nbytes,
        notes=(
            f"a block: {rows} x {columns} sums, {depth} k a step, in the {tiling.leaf} leaf",
            x_note,
            w_note,
        ),
    )

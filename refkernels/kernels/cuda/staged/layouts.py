"""The staged kernel's axes, tensors and stages, written as its prelude. See `staged.cu`."""

from typing import cast

import numpy as np

from refkernels.codegen.boxes import parameter_type
from refkernels.codegen.matrices import batch_coordinates
from refkernels.codegen.prelude import Prelude
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.staged.blueprint import by_side
from refkernels.kernels.cuda.staged.design import SIDES, Design
from refkernels.kernels.steps import Kernel, source_of
from refkernels.kernels.tiles import header, stages
from refkernels.kernels.tiles.accesses import Access, plan_access
from refkernels.kernels.tiles.leaves import arch_for
from refkernels.kernels.tiles.tiling import Axis, Tiling
from refkernels.problem import Factor, Problem, ceil_div


def state_product(out: Prelude, problem: Problem, tiling: Tiling, sums: tuple[Axis, Axis]) -> None:
    """Define the axes M, N and K, the four tensors, and the way into y of sums over `sums`.

    The extent of M is the kernel's first parameter.
    """
    axes = {axis.name: axis for axis in tiling.axes}
    m, n, k = map(axes.__getitem__, "MNK")
    for axis, extent in ((m, "extent_argument<0>()"), (n, problem.n), (k, problem.k)):
        header.state_axis(out, tiling, axis, cast(int | str, extent), in_output=axis != k)
    tensors = {
        "X": (problem.x, (m, k)),
        "W": (problem.w, (n, k)),
        "Bias": (Factor(problem.bias or problem.y), (m, n)),
        "Y": (Factor(problem.y), (m, n)),
    }
    for number, (name, (factor, over)) in enumerate(tensors.items(), 1):
        header.state_fixed_tensor(out, name, factor, over, problem.batch, number)
    y = header.in_global("Y", Factor(problem.y), (m, n), tiling, j_major=True)
    header.state_store(out, tiling, y, *sums)
    out.text(f"using Semiring = {problem.semiring.title().replace('-', '')};")
    out.constants(HAS_BIAS=problem.bias is not None, ACCUMULATE=problem.accumulate)


def output_buffers(problem: Problem) -> tuple[str, str]:
    """The bias and y. With no bias, y stands in for it and is not read."""
    return (problem.bias or problem.y).buffer, problem.y.buffer


def _state_operand(
    out: Prelude, design: Design, side: int
) -> tuple[tuple[str | TensorMap, ...], str]:
    """Define an operand's streams, and how the leaf reads them. Gives its arguments and a note."""
    problem, tiling, ring, name = design.problem, design.tiling, design.ring, "XW"[side]
    factor, axes = (problem.x, problem.w)[side], (tiling.axes[side], tiling.axes[2])
    values, scales = ring.operands[name]
    access = cast(Access, plan_access(tiling, ring.memory(name, axes), "AB"[side], *axes))
    asked, swizzle = design.blueprint.swizzle, None
    if asked and by_side(design.blueprint.loader)[side] != "async_cooperative":
        swizzle = stages.choose_swizzle(SIDES[side], values, [access], asked)
    extents, outer = ((problem.m, problem.n)[side], problem.k), "p.outer[0]"
    boxes = stages.state_streams(
        out, ring, name, factor, swizzle, extents, batch_coordinates(problem.batch, outer)
    )
    header.state_access(out, tiling, access, swizzle=swizzle, scales=scales)
    out.text(f"#define {name}_VALUES {parameter_type(by_tma=boxes is not None)}")
    note = f"{('left', 'right')[side]}: {stages.describe_stream(values, swizzle)}"
    if tiling.leaf != "cmma" and access.how != "in place":
        note += f"; {stages.conflicts(access, values, swizzle)} bank conflicts a read"
    return (boxes or factor.values.buffer, *factor.buffers[1:]), note


def generate(design: Design, hardware: Hardware) -> Kernel:
    problem, tiling, ring, out = design.problem, design.tiling, design.ring, Prelude()
    rows, columns, depth = design.block
    across = ceil_div(problem.n, columns)
    header.state_header(
        out, tiling, "staged", scratch=ring.scratch, async_proxy=ring.uses_async_proxy
    )
    state_product(out, problem, tiling, (tiling.axes[0], tiling.axes[1]))
    (x, x_note), (w, w_note) = (_state_operand(out, design, side) for side in (0, 1))
    out.text(f"using Work = Grid<unsigned, {problem.matrices}, {across}>;")
    copied, boxed = ring.moves("async_copy"), ring.moves("tma")
    out.constants(THREADS_COPY=copied > 0, THREADS_STORE=copied + boxed < len(ring.streams))
    # A stage's mbarrier waits for each thread's copies, and for each stream of TMA's.
    out.constants(STAGES=ring.stages, ARRIVALS=(design.threads if copied else 0) + boxed)
    return Kernel(
        name="staged",
        arch=arch_for(tiling.leaf, hardware),
        source=source_of("cuda/staged/staged.cu", out, *header.INCLUDES),
        grid=(ceil_div(problem.m, rows) * problem.matrices * across,),
        block=(design.threads,),
        args=(np.uint32(problem.m), *x, *w, *output_buffers(problem)),
        shared_mem=ring.nbytes,
        notes=(
            f"a block: {rows} x {columns} sums, {depth} k a step, in the {tiling.leaf} leaf",
            x_note,
            w_note,
        ),
    )

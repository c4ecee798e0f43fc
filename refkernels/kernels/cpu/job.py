"""A problem's sizes and stored layouts, as the `Job` that `multiply.c` reads."""

from math import prod
from typing import NamedTuple, cast

from layoutalg import Layout, Scheme
from layoutalg.layout import Dim, bounds, merge_fragments
from refkernels.errors import Declined
from refkernels.kernels.cpu.layouts import MAX_FRAGMENTS, TYPES, Tiling
from refkernels.problem import Operand, Problem


class Job(NamedTuple):
    numbers: tuple[int, ...]
    """The fields of the C struct, which are all 64 bits wide."""
    in_steps: bool
    """Whether the weights are read in place, since one load takes a step of a line."""


def job_for(problem: Problem, tiling: Tiling, *, group_rows: int, few_rows: int) -> Job:
    w, scheme = problem.w, cast(Scheme, problem.w.scheme)
    stored = [(part, scheme.block_size) for part in (w.values, cast(Operand, w.scales))]
    tensor_scale = cast(Operand, w.tensor_scale)
    if any(part.batch.shape != problem.stack for part, _ in stored):
        raise Declined("the weights are padded along a batch dim")
    blocks = tiling.step // scheme.block_size
    in_steps = _in_runs(w.values, scheme.block_size, blocks, scheme.block_size) and _in_runs(
        *stored[1], blocks, 1
    )
    sizes = prod(problem.stack), problem.m, problem.n, problem.k, w.values.layout.shape[1]
    choices = group_rows, few_rows, in_steps, w.divides, problem.accumulate
    operands = (
        _stated(problem.x.values),
        *(_stated(*part) for part in stored),
        _stated(tensor_scale.T),
        _stated(problem.bias or problem.y),  # with no bias, it is never read
        _stated(problem.y),
    )
    return Job((*sizes, *choices, *(number for each in operands for number in each)), in_steps)


def _by_blocks(operand: Operand, block: int) -> Dim:
    """The columns of each block's first value."""
    *outer, (extent, stride) = merge_fragments(operand.layout.dims[1])
    if extent % block:
        raise Declined("the weights' blocks do not lie along k")
    return merge_fragments([*outer, (extent // block, stride * block)])


def _in_runs(operand: Operand, block: int, run: int, stride: int) -> bool:
    """Whether each `run` blocks of a line, and the fewer at its end, lie `stride` apart."""
    *outer, (extent, found) = _by_blocks(operand, block)
    return (found == stride or extent == 1) and (not outer or extent % run == 0)


def _stated(operand: Operand, block: int = 1) -> list[int]:
    """An `Operand` of `operands.h`, in bytes."""
    layout, batch, bits = operand.layout, operand.batch, operand.bits
    furthest = bounds(Layout(batch.dims + layout.dims, base=layout.base))[1]
    kind = TYPES.index(operand.dtype) if operand.dtype in TYPES else -1
    numbers = [kind, layout.base * bits // 8, (furthest + 1) * bits // 8]
    matrices = merge_fragments(fragment for dim in batch.dims for fragment in dim)
    for dim in (matrices, merge_fragments(layout.dims[0]), _by_blocks(operand, block)):
        if len(dim) > MAX_FRAGMENTS:
            raise Declined(f"a dim has {len(dim)} fragments, and the most is {MAX_FRAGMENTS}")
        extents, strides = zip(*reversed(dim), strict=True)
        unused = [0] * (MAX_FRAGMENTS - len(dim))
        numbers += [len(dim), *extents, *unused, *(s * bits // 8 for s in strides), *unused]
    return numbers

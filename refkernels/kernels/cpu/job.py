"""A problem's sizes and stored layouts, as the `Job` that `multiply.c` reads."""

from math import prod
from typing import cast

import numpy as np

from layoutalg import Scheme, same_addresses
from layoutalg.layout import Dim, Layout, merge_fragments
from layoutalg.quant.blocks import in_interleaved_lines
from layoutalg.scheme import WORD
from refkernels.errors import Declined
from refkernels.kernels.cpu.layouts import MAX_FRAGMENTS, ORDERS, TYPES
from refkernels.problem import Factor, Operand, Problem


def write_job(problem: Problem, order: str, most_rows: list[int]) -> np.ndarray:
    """The fields of the C struct, which are all 64 bits wide. `most_rows` is for each kernel."""
    w = problem.w
    if any(part and part.batch.shape != problem.stack for part in (w.values, w.scales)):
        raise Declined("the weights are padded along a batch dim")
    block = w.scheme.block_size if w.scheme else 1
    sizes = prod(problem.stack), problem.m, problem.n, problem.k, w.values.layout.shape[1]
    choices = ORDERS.index(order), w.divides, problem.accumulate, max(most_rows), *most_rows
    unread = problem.y  # stands in for an operand that the product lacks
    operands = (
        _describe(problem.x.values),
        _describe(w.values, block),
        _describe(w.scales or unread, block),
        _describe(w.tensor_scale.T if w.tensor_scale else unread),
        _describe(problem.bias or unread),
        _describe(problem.y),
    )
    return np.array([*sizes, *choices, *(number for each in operands for number in each)], np.int64)


def find_order(w: Factor, lanes: int) -> str:
    """Find the one of `ORDERS` that packed weights are in.

    They are "in_stretches", as rows order and the usual tile order are, if each vector's worth of
    a line's codes lies together, and all of its scales do.
    """
    scheme, scales = Scheme.named(cast(Scheme, w.scheme).name), cast(Operand, w.scales)
    block, stored = scheme.block_size, w.values.layout
    order = in_interleaved_lines(stored.shape, scheme)
    scale_columns = _columns_by_block(scales, block)
    if (
        stored.shape == order.layout.shape
        and same_addresses(Layout(stored.dims), order.layout)
        and same_addresses(Layout([scales.layout.dims[0], scale_columns]), order.scale_layout)
    ):
        return "interleaved"
    *outer, (extent, stride) = _columns_by_block(w.values, block)
    together = stride == block and (not outer or extent * block % (lanes * WORD) == 0)
    in_rows = len(scale_columns) == 1 and scale_columns[0][1] == 1
    return "in_stretches" if together and in_rows else "other_order"


def _columns_by_block(operand: Operand, block: int) -> Dim:
    """The columns of each block's first value."""
    *outer, (extent, stride) = merge_fragments(operand.layout.dims[1])
    if extent % block:
        raise Declined("the weights' blocks do not lie along k")
    return merge_fragments([*outer, (extent // block, stride * block)])


def _describe(operand: Operand, block: int = 1) -> list[int]:
    """An `Operand` of `operands.h`, in bytes."""
    layout, bits = operand.layout, operand.bits
    numbers = [
        TYPES.index(operand.dtype) if operand.dtype in TYPES else -1,
        layout.base * bits // 8,
    ]
    matrices = merge_fragments(fragment for dim in operand.batch.dims for fragment in dim)
    for dim in (matrices, merge_fragments(layout.dims[0]), _columns_by_block(operand, block)):
        if len(dim) > MAX_FRAGMENTS:
            raise Declined(f"a dim has {len(dim)} fragments, and the most is {MAX_FRAGMENTS}")
        extents, strides = zip(*reversed(dim), strict=True)
        unused = [0] * (MAX_FRAGMENTS - len(dim))
        numbers += [len(dim), *extents, *unused, *(s * bits // 8 for s in strides), *unused]
    return numbers

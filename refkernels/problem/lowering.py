"""Restates a product as a `Problem`. No data moves: only the layouts change."""

from collections.abc import Callable
from dataclasses import replace
from math import gcd, prod
from typing import cast

from layoutalg import Layout, broadcast, from_array, merge, widest_vector
from refkernels.errors import MatmulError
from refkernels.problem.contraction import Reading
from refkernels.problem.operands import VECTOR_BYTES, Factor, Operand, Problem, Routing, varies
from refkernels.problem.product import Dense, Grouping, Product, Quantized

MAX_EXTENT = 2**30
UNMIXED = "unmixed"
"""The scratch buffer that holds each pair's product until a token's are added."""


def lower(product: Product) -> tuple[Problem, bool]:
    """The problem, and whether it is the transposed product. Its buffers are "a", "b", "bias", "y".

    The kernels want the quantized operand, or else the longer side, along the output's columns.
    """
    problem, transposed = (_lower_grouped if product.grouping else _lower_batched)(product)
    if max(problem.m, problem.n, problem.k, prod(problem.stack)) > MAX_EXTENT:
        raise MatmulError(
            f"{product} is too large: m, n, k and the batch are each at most {MAX_EXTENT}"
        )
    return replace(problem, activations=product.activations), transposed


def _lower_batched(product: Product) -> tuple[Problem, bool]:
    a, b, contraction = product.a, product.b, product.contraction
    if contraction:
        batch = contraction.y.matrix.batch.shape
        x = factor_of("a", a, batch, product.names[0], contraction.a)
        w = factor_of("b", b, batch, product.names[1], contraction.b).T
    else:
        batch = product.shape[: len(product.shape) - (len(a.shape) > 1) - (len(b.shape) > 1)]
        x = factor_of("a", a, batch, product.names[0])
        w = factor_of("b", b, batch, product.names[1])
        w = w.T if len(b.shape) > 1 else w

    def output(buffer: str, layout: Layout, dtype: str, alignment: int) -> Operand:
        if contraction:
            return _operand(buffer, contraction.y.layout(layout), dtype, alignment, batch)
        layout = layout if len(b.shape) > 1 else layout[..., None]
        layout = layout if len(a.shape) > 1 else layout[..., None, :]
        return _operand(buffer, layout, dtype, alignment, batch)

    out, given = product.out, product.bias
    outputs = strided("out", out) if out else Layout.row_major(product.shape)
    y = output("y", outputs, product.dtype.name, out.alignment if out else VECTOR_BYTES)
    bias = given and output(
        "bias", broadcast(strided("bias", given), product.shape), given.dtype.name, given.alignment
    )

    m, n = y.layout.shape
    transposed = x.quantized if x.quantized != w.quantized else n == 1 and m != 1
    if transposed:
        x, w, y, bias = w, x, y.T, bias and bias.T
    problem = Problem(x, w, y, bias, product.accumulate, product.k, product.semiring)
    one_w = (
        not varies(w.values.batch)
        if contraction
        else prod((a if transposed else b).shape[:-2]) == 1
    )
    rows = *x.values.batch.shape, x.values.layout.shape[0]
    unpadded = x.block_dim == 1 and rows == (*batch, problem.m)
    if prod(batch) == 1 or (one_w and (unpadded or not x.quantized)):
        problem = _batch_as_rows(problem)
    return problem, transposed


def _lower_grouped(product: Product) -> tuple[Problem, bool]:
    """The rows are the (token, slot) pairs. Its other buffers are "ids" and "mix"."""
    x, bias, out = cast(Dense, product.a), product.bias, product.out
    ids, offsets, mix = cast(Grouping, product.grouping)
    (experts, k, n), routed_by = product.b.shape, cast(Dense, ids or offsets)
    tokens, top_k = ids.shape if ids else (x.shape[0], 1)

    def operand(buffer: str, array: Dense, layout: Layout) -> Operand:
        return Operand(buffer, layout, array.dtype.name, array.alignment)

    def by_pair(layout: Layout, last: int) -> Layout:
        """A token's slots share its row, unless they have a dim of their own."""
        rows = layout if layout.ndim == 3 else broadcast(layout[:, None], (tokens, top_k, last))
        return merge(rows, 0, 1)

    outputs = strided("out", out) if out else Layout.row_major(product.shape)
    result = Operand("y", outputs, product.dtype.name, out.alignment if out else VECTOR_BYTES)
    routing = Routing(
        operand("ids", routed_by, merge(strided("experts", routed_by))), not ids, experts, top_k
    )
    if mix:
        routing = replace(routing, mix=operand("mix", mix, strided("mix", mix)), mixed=result)
        wide = "float64" in (x.dtype.name, mix.dtype.name, result.dtype)
        y = Operand.dense(UNMIXED, (), (tokens * top_k, n), "float64" if wide else "float32")
    else:
        y = replace(result, layout=by_pair(outputs, n))
    added = bias and _operand(
        "bias",
        broadcast(strided("bias", bias)[:, None], (experts, tokens * top_k, n)),
        bias.dtype.name,
        bias.alignment,
        (experts,),
    )
    rows = Factor(operand("a", x, by_pair(strided("x", x), k)))
    w = factor_of("b", product.b, (experts,), "q").T
    return Problem(rows, w, y, added, False, k, routing=routing), False


def factor_of(
    buffer: str,
    operand: Dense | Quantized,
    batch: tuple[int, ...],
    name: str,
    reading: Reading | None = None,
) -> Factor:
    """An operand as matrices of this batch. A vector is one row."""

    def matrices(part: str, layout: Layout, dtype: str, array: Dense) -> Operand:
        if reading:
            return _operand(part, reading.layout(layout), dtype, array.alignment, batch)
        return _operand(part, layout, dtype, array.alignment, batch, operand.shape)

    if isinstance(operand, Dense):
        return Factor(matrices(buffer, strided(name, operand), operand.dtype.name, operand))
    q, padded = operand, operand.layout.shape
    by_value = [
        [*dim, (q.scheme.block_size, 0)] if d == q.axis else dim
        for d, dim in enumerate(q.scale_layout.dims)
    ]
    factors = broadcast(
        strided("the tensor scale", q.tensor_scale)[
            (None,) * (len(padded) - len(q.tensor_scale.shape))
        ],
        q.shape,
    )
    scale_type = q.scheme.block_scale or "f32"
    parts = (
        (buffer, q.layout, q.scheme.value, q.packed),
        (f"{buffer}_scales", Layout(by_value, base=q.scale_layout.base), scale_type, q.scales),
        (f"{buffer}_tensor_scale", factors, "float32", q.tensor_scale),
    )
    values, scales, tensor_scale = (matrices(*part) for part in parts)
    along = q.axis - len(q.shape) + 2 if q.axis >= len(q.shape) - 2 else None
    if reading:  # an aligned run of that many codes is a block, whichever axes it spans
        runs = (d for d in (1, 0) if widest_vector(values.layout, dim=d) % q.scheme.block_size == 0)
        along = next(runs, None)
    return Factor(values, scales, tensor_scale, q.divides, along, q.scheme)


def strided(name: str, array: Dense) -> Layout:
    size = array.dtype.itemsize
    moving = [s for extent, s in zip(array.shape, array.strides, strict=True) if extent > 1]
    if gcd(array.alignment, *moving) % size:
        raise MatmulError(f"{name} is not aligned to its {size}-byte elements; pass a copy")
    return from_array(array)


def _operand(
    buffer: str,
    layout: Layout,
    dtype: str,
    alignment: int,
    batch: tuple[int, ...],
    unpadded: tuple[int, ...] | None = None,
) -> Operand:
    """Part a layout's last two dims from those before them, which broadcast to `batch`."""
    missing = len(batch) + 2 - layout.ndim
    dims, own = (((1, 0),),) * missing + layout.dims, (1,) * missing + (unpadded or layout.shape)
    starts = [
        dim if size > 1 else [(extent, 0)]
        for dim, size, extent in zip(dims, own, batch, strict=False)
    ]
    return Operand(buffer, Layout(dims[-2:], base=layout.base), dtype, alignment, Layout(starts))


def _batch_as_rows(problem: Problem) -> Problem:
    """Every matrix of x meets the same w, so they are only more rows."""

    def folded(operand: Operand) -> Operand:
        whole = Layout(operand.batch.dims + operand.layout.dims, base=operand.layout.base)
        return replace(operand, layout=merge(whole, 0, -2), batch=Layout([]))

    def alone(operand: Operand) -> Operand:
        return replace(operand, batch=Layout([]))

    def each_part(change: Callable[[Operand], Operand], factor: Factor) -> Factor:
        scales, tensor_scale = (x and change(x) for x in (factor.scales, factor.tensor_scale))
        values = change(factor.values)
        return replace(factor, values=values, scales=scales, tensor_scale=tensor_scale)

    return replace(
        problem,
        x=each_part(folded if problem.matrices > 1 else alone, problem.x),
        w=each_part(alone, problem.w),
        y=folded(problem.y),
        bias=problem.bias and folded(problem.bias),
    )

"""Restates a product as the one form that the kernels take: float rows times quantized lines."""

from math import gcd

from layoutalg import Layout, from_array, merge
from refkernels.errors import MatmulError
from refkernels.planning.product import Dense, Product, Quantized, contracted_dim
from refkernels.problem import VECTOR_BYTES, Operand, Problem

_MAX_EXTENT = 2**30
_ON_CPU = "NumPy operands with device='cpu' serve it"


def lower(product: Product) -> Problem:
    """No data moves: batch dims become more rows, and a quantized left operand transposes."""
    left = isinstance(product.a, Quantized)
    w, x = (product.a, product.b) if left else (product.b, product.a)
    if not isinstance(w, Quantized) or not isinstance(x, Dense):
        raise MatmulError(
            f"no kernel serves {product}: exactly one operand must be quantized; {_ON_CPU}"
        )
    if len(w.shape) > 2:
        raise MatmulError(
            f"no kernel serves {product}: the quantized operand is a stack; {_ON_CPU}"
        )
    if w.axis != contracted_dim(w, left=left):
        raise MatmulError(
            f"no kernel serves {product}: the blocks run along axis {w.axis}, not along k; "
            f"quantize with axis={1 - w.axis}. As it is, {_ON_CPU}"
        )
    name = product.names[1 if left else 0]
    if x.dtype.name not in ("float16", "bfloat16"):
        raise MatmulError(
            f"the kernel takes float16 or bfloat16 activations, and never narrows {x.dtype} "
            f"silently; cast with {name}.astype(ml_dtypes.bfloat16) or {name}.astype(numpy.float16)"
        )
    if product.dtype.name == "float64":
        raise MatmulError(
            "the kernel sums in float32; ask for that, then use .astype(numpy.float64)"
        )
    if product.bias and product.bias.dtype.name == "float64":
        raise MatmulError("the kernel takes no float64 bias; cast with bias.astype(numpy.float32)")

    inputs = _strided(name, x)
    outputs = _strided("out", product.out) if product.out else Layout.row_major(product.shape)
    if len(w.shape) == 1:
        outputs = outputs[..., None]
    elif left and len(x.shape) > 1:
        outputs = outputs.T

    def by_line(layout: Layout) -> Layout:
        return _as_matrix(layout if left else layout.T)

    lines = outputs.shape[-1]
    factors = (
        by_line(_strided("the tensor scale", w.tensor_scale)).dims[0]
        if w.tensor_scale.shape
        else ()
    )
    factor_stride = next((stride for extent, stride in factors if extent > 1), 0)
    problem = Problem(
        x=Operand(_as_matrix(inputs.T if left else inputs), x.dtype.name, x.alignment),
        weights=Operand(by_line(w.layout), "e2m1", w.packed.alignment),
        scales=Operand(by_line(w.scale_layout), "ue4m3", w.scales.alignment),
        tensor_scale=Operand(
            Layout([[(lines, factor_stride)]]), "float32", w.tensor_scale.alignment
        ),
        divides=w.divides,
        bias=product.bias
        and Operand(
            _strided("bias", product.bias), product.bias.dtype.name, product.bias.alignment
        ),
        y=Operand(
            _as_matrix(outputs),
            product.dtype.name,
            product.out.alignment if product.out else VECTOR_BYTES,
        ),
        accumulate=product.accumulate,
    )
    if max(problem.m, problem.n, problem.k) > _MAX_EXTENT:
        raise MatmulError(f"no kernel serves {product}: m, n and k are each at most {_MAX_EXTENT}")
    return problem


def _as_matrix(layout: Layout) -> Layout:
    """Every dim but the last, as one."""
    return merge(layout[None], 0, -2)


def _strided(name: str, array: Dense) -> Layout:
    size = array.dtype.itemsize
    moving = [s for extent, s in zip(array.shape, array.strides, strict=True) if extent > 1]
    if gcd(array.alignment, *moving) % size:
        raise MatmulError(f"{name} is not aligned to its {size}-byte elements; pass a copy")
    return from_array(array)

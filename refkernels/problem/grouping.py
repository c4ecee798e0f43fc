"""The rules of a grouped product, in which each row of x meets the experts that it is sent to."""

from typing import Any

import numpy as np

from refkernels.errors import MatmulError
from refkernels.problem.product import (
    IDS,
    Dense,
    Grouping,
    Product,
    Quantized,
    check_floats,
    result_type,
)


def check_grouped_product(
    x: Dense | Quantized,
    w: Dense | Quantized,
    bias: Dense | None,
    out: Dense | None,
    out_dtype: np.dtype[Any] | None,
    grouping: Grouping,
) -> Product:
    """`w` is the transposed stack, `[experts, k, n]`."""
    if not (isinstance(x, Dense) and isinstance(w, Quantized) and len(w.shape) == 3):
        raise MatmulError("a grouped product takes a float x and a quantized [experts, n, k] stack")
    check_floats({"x": x, "bias": bias, "mix": grouping.mix, "out": out})
    experts, k, n = w.shape
    if experts == 0 or k == 0:
        raise MatmulError(f"a stack of shape {(experts, n, k)} has no experts, or no k")
    if x.shape[-1:] != (k,):
        raise MatmulError(
            f"x has shape {x.shape}, and a stack of shape {(experts, n, k)} needs k={k}"
        )
    if bias and bias.shape != (experts, n):
        raise MatmulError(f"the bias has shape {bias.shape}, and the stack needs {(experts, n)}")
    shape = (*_rows(x, experts, grouping), n)
    dtype = result_type(x, w, out, out_dtype, shape)
    return Product(x, w, bias, out, False, shape, dtype, ("x", "q"), grouping=grouping)


def _rows(x: Dense, experts: int, grouping: Grouping) -> tuple[int, ...]:
    """The result's shape without n."""
    ids, offsets, mix = grouping
    for name, given in (("experts", ids), ("offsets", offsets)):
        if given and given.dtype != IDS:
            raise MatmulError(
                f"{name} is {given.dtype} of shape {given.shape}, and must be int32; "
                f"cast it, for example with {name}.astype(numpy.int32)"
            )
    if offsets and not ids:
        if offsets.shape != (experts + 1,) or len(x.shape) != 2 or mix:
            raise MatmulError(
                f"rows sorted among {experts} experts take x [rows, k], offsets ({experts + 1},) "
                f"and no mix; x has shape {x.shape} and offsets {offsets.shape}"
            )
        return x.shape[:1]
    if offsets or not ids:
        raise MatmulError("a grouped product takes either experts, or offsets for sorted rows")
    if len(ids.shape) != 2 or ids.shape[1] == 0 or x.shape[:-1] not in (ids.shape[:1], ids.shape):
        raise MatmulError(
            f"experts has shape {ids.shape} and x {x.shape}; they must be [tokens, top_k], with "
            "top_k at least 1, and [tokens, k] or [tokens, top_k, k]"
        )
    if mix and mix.shape != ids.shape:
        raise MatmulError(f"mix has shape {mix.shape}, and must match experts, {ids.shape}")
    return ids.shape[:1] if mix else ids.shape

"""FP8 and int8 layers, which are looked up as float32 values with their scales applied."""

from collections.abc import Iterator, Mapping
from functools import partial
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from layoutalg.checkpoints.config.quantization import Quantization
from layoutalg.checkpoints.files.stored import Entry, Shape, Stored
from layoutalg.quant.quantizer import FLOAT_NAMES

_AFTER_THE_WEIGHT = ("_scale", "_scale_inv", "_weight_scale")
_IN_THE_MODULE = ("scale", "scale_weight", "qscale_weight", "SCB")
"""The names of a scale. All of them multiply, and bitsandbytes' `SCB` is 127 times the scale."""
_PLAIN_INT8 = ("", "compressed-tensors", "bitsandbytes", "torchao")
"""The methods whose int8 weights are never packed or reordered."""


def find_layers(tensors: Mapping[str, Stored], quantization: Quantization) -> Iterator[Entry]:
    """Find the 8-bit weights that have one scale tensor whose meaning is certain."""
    for name, codes in tensors.items():
        if (
            not codes.type_name.startswith(("float8_e4", "float8_e5", "int8"))
            or not codes.shape[1:]
        ):
            continue
        stem = name.removesuffix("_qdata")  # torchao's
        candidates = [stem + end for end in _AFTER_THE_WEIGHT]
        if name.rpartition(".")[2] == "weight":
            candidates += [name.removesuffix("weight") + end for end in _IN_THE_MODULE]
        scales = [tensors[each] for each in candidates if each in tensors]
        if len(scales) != 1 or not (block := _find_block(codes, scales[0], quantization)):
            continue
        zero, order = tensors.get(f"{stem}_zero_point"), tensors.get(f"{stem}_format")
        if (zero and zero.shape != scales[0].shape) or (order and order.array().any()):
            continue
        parts = (codes, scales[0], *filter(None, (zero, order)))
        read = partial(_decode, codes, scales[0], zero, block)
        yield Entry(name, codes.type_name, codes.shape, parts, read, is_quantized=True)


def _find_block(codes: Stored, scale: Stored, quantization: Quantization) -> Shape | None:
    """Find the extents of the values that share a scale, or None if there is any doubt."""
    shape, grid, given = codes.shape, scale.shape, quantization.fp8_block
    if prod(grid) == 1 or grid == shape[:1]:  # one scale, or one for each line or expert
        grid = (prod(grid), *[1] * (len(shape) - 1))
    elif len(shape) == 2 and len(grid) == 4 and grid[1::2] == (1, 1):  # ModelOpt's blocks
        grid, given = grid[::2], [128, 128]
    if len(grid) != len(shape) or not all((*grid, *shape)):
        return None
    if codes.type_name == "int8":  # with a scale for each group, bytes may hold two codes each
        allowed = _PLAIN_INT8 if grid[-1] == 1 else ("compressed-tensors",)
        if quantization.method not in allowed:
            return None
    if scale.type_name in ("uint8", "float8_e8m0fnu"):
        # MXFP8's scales may be swizzled, unless a server's config goes with them.
        is_mx = grid[-2] == shape[-2] and grid[-1] > 1
        if is_mx and not (quantization.in_folder and quantization.method != "torchao"):
            return None
    elif scale.type_name not in FLOAT_NAMES:
        return None
    runs = [*[None] * len(shape), *given][-len(shape) :]
    block = tuple(map(_find_run, shape, grid, runs))
    return block if all(block) else None


def _find_run(extent: int, count: int, given: Any) -> int:
    """Find how many values share a scale along one dim. The last run may be short."""
    if count == 1:
        return extent
    if isinstance(given, int) and given > 0 and -(-extent // given) == count:
        return given
    runs = {2**i for i in range(16) if -(-extent // 2**i) == count}
    if extent % count == 0:
        runs.add(extent // count)
    return runs.pop() if len(runs) == 1 else 0


def _decode(codes: Stored, scale: Stored, zero: Stored | None, block: Shape) -> NDArray[np.float32]:
    def spread(array: NDArray[Any]) -> NDArray[np.float32]:
        grid = [-(-extent // run) for extent, run in zip(codes.shape, block, strict=True)]
        array = array.astype(np.float32).reshape(grid)
        for dim, (extent, run) in enumerate(zip(codes.shape, block, strict=True)):
            if 1 < run < extent:
                array = array.take(np.arange(extent) // run, dim)
        return array

    values, steps = codes.array().astype(np.float32), scale.array()
    if zero:
        values -= spread(zero.array())
    factors = spread(steps.view(ml_dtypes.float8_e8m0fnu) if steps.itemsize == 1 else steps)
    with np.errstate(over="ignore", invalid="ignore"):
        values *= factors / 127 if scale.name.endswith("SCB") else factors
    return values

"""Reading an axis, and the key of `q[key]`: the lines, blocks and tensor scales that it selects."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import QuantizationError, integer


def resolve_axis(axis: int, shape: tuple[int, ...]) -> int:
    """The number of a dim, counted from 0."""
    if not -len(shape) <= integer(axis, "axis") < len(shape):
        raise QuantizationError(f"axis {axis} is not a dim of shape {shape}")
    return int(axis) % len(shape)


def expand_key(key: Any, shape: tuple[int, ...]) -> list[int | slice]:
    """Return a slice or an index that is not negative for each dim."""
    keys = list(key) if isinstance(key, tuple) else [key]
    dots = [i for i, k in enumerate(keys) if k is ...]
    if len(dots) > 1 or len(keys) - len(dots) > len(shape):
        raise IndexError(f"shape {shape} takes at most {len(shape)} indices and one `...`")
    at = dots[0] if dots else len(keys)
    keys[at : at + 1] = [slice(None)] * (len(shape) - len(keys) + len(dots))
    for d, (k, extent) in enumerate(zip(keys, shape, strict=True)):
        if isinstance(k, slice):
            continue
        if isinstance(k, bool) or not isinstance(k, int | np.integer):
            raise QuantizationError(
                f"a quantized tensor takes integers, slices and `...`, not {k!r}; "
                "join several parts with concatenate"
            )
        if not -extent <= k < extent:
            raise IndexError(f"index {k} is outside dim {d} of shape {shape}")
        keys[d] = int(k) % extent
    return keys


def select_blocks(part: range | int, axis: int, k: int, block: int) -> range:
    """The blocks that hold these of the `k` values along `axis`. No block may be cut."""
    if isinstance(part, int):
        raise QuantizationError(
            f"dim {axis} is stored in blocks of {block}, so it takes a slice and not the index "
            f"{part}; for one value, call locate"
        )
    if not part:
        return range(0)
    if part.step != 1 or part.start % block or (part.stop % block and part.stop != k):
        step = "" if part.step == 1 else f":{part.step}"
        raise QuantizationError(
            f"{part.start}:{part.stop}{step} of dim {axis} cuts the {block}-value blocks; "
            f"take a run whose ends are multiples of {block}"
        )
    return range(part.start // block, -(-part.stop // block))


def select_tensor_scale(factor: NDArray[Any], keys: list[int | slice]) -> NDArray[Any]:
    """Index a tensor scale, whose dims of extent 1 broadcast, with the keys of its tensor."""
    if factor.ndim == 0:
        return factor
    picks = [
        k if extent != 1 else slice(None) if isinstance(k, slice) else 0
        for k, extent in zip(keys, factor.shape, strict=True)
    ]
    return factor[tuple(picks)]

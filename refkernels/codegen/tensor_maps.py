"""A tensor map, derived from a layout: each fragment becomes one of the map's dims."""

from dataclasses import dataclass

from layoutalg import Layout, coalesce
from refkernels.errors import Declined
from refkernels.problem import VECTOR_BYTES

_MAX_DIMS = 5
_MAX_SIDE = 256


@dataclass(frozen=True, eq=False)
class TensorMap:
    """What each device encodes in its own way. Dims are innermost first, strides in bytes."""

    buffer: str
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    corner: tuple[Layout, ...]
    """For each dim of the map, its coordinate as a function of the layout's."""
    prefetch: int = 128
    """The aligned bytes that L2 fetches at a miss."""


def tensor_map(
    buffer: str, layout: Layout, item_bytes: int, box: tuple[int, ...], swizzle: int = 0
) -> TensorMap:
    """The map whose copy leaves an aligned `box` of `layout` in shared memory, row-major."""
    stated = coalesce(layout).dims
    extents, strides, sides, corner = [], [], [], []
    for d in reversed(range(layout.ndim)):
        need = box[d]
        for level, (extent, stride) in reversed(list(enumerate(stated[d]))):
            side = min(need, extent) if level else need  # only the grid may overhang the tensor
            if side > _MAX_SIDE or need % side or (level and extent % side):
                raise Declined(f"TMA cannot cut boxes of {box} out of {layout}")
            need //= side
            extents.append(extent)
            strides.append(stride * item_bytes if extent > 1 else VECTOR_BYTES)
            sides.append(side)
            digit = [
                [(e, int((o, i) == (d, level))) for i, (e, _) in enumerate(dim)]
                for o, dim in enumerate(stated)
            ]
            corner.append(Layout(digit))
    whole = [sides[0] * item_bytes, *strides[1:]]
    if layout.base or strides[0] != item_bytes or any(n <= 0 or n % VECTOR_BYTES for n in whole):
        raise Declined(f"TMA needs runs and strides of whole 16 bytes, unlike those of {layout}")
    if len(extents) > _MAX_DIMS:
        raise Declined(
            f"a tensor map has at most {_MAX_DIMS} dims, and {layout} needs {len(extents)}"
        )
    return TensorMap(
        buffer, item_bytes, tuple(extents), tuple(strides[1:]), tuple(sides), swizzle, tuple(corner)
    )

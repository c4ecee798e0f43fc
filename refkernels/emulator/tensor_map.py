"""A tensor map in the emulator's own format. A real one is opaque, and only a driver makes it."""

from dataclasses import dataclass

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import PtxError


@dataclass(frozen=True, kw_only=True, eq=False)
class TensorMap:
    """A kernel argument that stands for a `CUtensorMap` of `array`, under the driver's limits.

    `shape` and `box` count items of `item_bytes`, with the innermost dim first. `strides` are the
    bytes of every dim but that one. `swizzle` is 0, 32, 64 or 128 bytes.
    """

    array: Array
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0

    def __post_init__(self) -> None:
        rank, row = len(self.shape), self.item_bytes * sum(self.box[:1])
        rules = {
            "1 to 5 dims, with a box side for each and a stride for all but the first": (
                1 <= rank <= 5 and len(self.box) == rank and len(self.strides) == rank - 1
            ),
            "items of 1, 2, 4 or 8 bytes": self.item_bytes in (1, 2, 4, 8),
            "an address that is a multiple of 16": self.array.ctypes.data % 16 == 0,
            "extents from 1 to 2^32": all(1 <= extent <= 2**32 for extent in self.shape),
            "strides that are multiples of 16, below 2^40": all(
                0 <= stride < 2**40 and stride % 16 == 0 for stride in self.strides
            ),
            "box sides from 1 to 256": all(1 <= side <= 256 for side in self.box),
            "a swizzle of 0, 32, 64 or 128 bytes": self.swizzle in (0, 32, 64, 128),
            "an innermost box side of whole 16 bytes, within the swizzle": (
                row % 16 == 0 and row <= (self.swizzle or row)
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise PtxError(
                    f"a tensor map needs {rule}: {self.shape=}, {self.strides=}, {self.box=}"
                )

    def chunks(self, start: list[int]) -> tuple[Array, Array]:
        """For each 16 bytes of a box in order, its byte offset and how many are in the tensor."""
        row_bytes = self.shape[0] * self.item_bytes
        offsets = start[0] * self.item_bytes + np.arange(0, self.box[0] * self.item_bytes, 16)
        inside = np.where(offsets < 0, 0, np.clip(row_bytes - offsets, 0, 16))
        for first, side, extent, stride in zip(
            start[1:], self.box[1:], self.shape[1:], self.strides, strict=True
        ):
            index = first + np.arange(side)[:, None]
            offsets = (index * stride + offsets).reshape(-1)
            inside = (((index >= 0) & (index < extent)) * inside).reshape(-1)
        return offsets, inside


def swizzled(addresses: Array, span: int) -> Array:
    """Shared addresses under the swizzle of `span` bytes: 16-byte chunks, XORed by the row."""
    return np.asarray(addresses ^ (addresses >> 7 & max(span // 16 - 1, 0)) << 4)

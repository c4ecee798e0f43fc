"""A tensor map in the emulator's own format. A real one is opaque, and only a driver makes it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import PtxError

MAP_BYTES = 128
_BYTE_FIELDS = "rank elemtype interleave_layout swizzle_mode swizzle_atomicity fill_mode"
FIELDS = np.dtype(
    [
        ("global_address", "u8"),
        *((name, "u8", 5) for name in ("global_dim", "global_stride")),
        *((name, "u2", 5) for name in ("box_dim", "element_stride")),
        *((name, "u1") for name in _BYTE_FIELDS.split()),
        ("unused", "V14"),
    ]
)
"""A map's bytes. The fields have the names and codes that `tensormap.replace` gives them."""
_ITEM_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2)
_SWIZZLES = (0, 32, 64, 128)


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
        self._place_at(self.array.ctypes.data).check_limits()

    def chunks(self, start: list[int]) -> tuple[Array, Array]:
        """For each 16 bytes of a box in order, its byte offset and how many are in the tensor."""
        return self._place_at(0).find_chunks(start)

    def _place_at(self, pointer: int) -> "Tiling":
        return Tiling(pointer, self.item_bytes, self.shape, self.strides, self.box, self.swizzle)


class Tiling(NamedTuple):
    """The contents of a tensor map, whether the host or a kernel built it."""

    pointer: int
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int

    def check_limits(self) -> None:
        rank, row = len(self.shape), self.item_bytes * sum(self.box[:1])
        rules = {
            "1 to 5 dims, with a box side for each and a stride for all but the first": (
                1 <= rank <= 5 and len(self.box) == rank and len(self.strides) == rank - 1
            ),
            "items of 1, 2, 4 or 8 bytes": self.item_bytes in (1, 2, 4, 8),
            "an address that is a multiple of 16": self.pointer % 16 == 0,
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
                given = f"shape={self.shape}, strides={self.strides}, box={self.box}"
                raise PtxError(f"a tensor map needs {rule}: {given}")

    def find_chunks(self, start: list[int]) -> tuple[Array, Array]:
        """For each 16 bytes of a box in order, its address and how many are in the tensor."""
        row_bytes = self.shape[0] * self.item_bytes
        offsets = start[0] * self.item_bytes + np.arange(0, self.box[0] * self.item_bytes, 16)
        inside = np.where(offsets < 0, 0, np.clip(row_bytes - offsets, 0, 16))
        for first, side, extent, stride in zip(
            start[1:], self.box[1:], self.shape[1:], self.strides, strict=True
        ):
            index = first + np.arange(side)[:, None]
            offsets = (index * stride + offsets).reshape(-1)
            inside = np.where((index >= 0) & (index < extent), inside, 0).reshape(-1)
        return self.pointer + offsets, inside


def encode_map(tensor: TensorMap, pointer: int) -> Array:
    fields, rank = np.zeros((), FIELDS), len(tensor.shape)
    fields["global_address"], fields["rank"], fields["element_stride"] = pointer, rank - 1, 1
    fields["global_dim"][:rank], fields["box_dim"][:rank] = tensor.shape, tensor.box
    fields["global_stride"][: rank - 1] = tensor.strides
    fields["elemtype"] = _ITEM_BYTES.index(tensor.item_bytes)
    fields["swizzle_mode"] = _SWIZZLES.index(tensor.swizzle)
    return fields


@lru_cache(maxsize=256)
def decode_map(data: bytes) -> Tiling:
    """Read 128 bytes as a tensor map. Raises `PtxError` if they are none that can be emulated."""
    fields = np.frombuffer(data, FIELDS)[0]
    rank, type_, swizzle = (int(fields[name]) for name in ("rank", "elemtype", "swizzle_mode"))
    shape, box, steps = (
        tuple(fields[name][: rank + 1].tolist())
        for name in ("global_dim", "box_dim", "element_stride")
    )
    unusual = fields["interleave_layout"] or fields["fill_mode"] or fields["swizzle_atomicity"]
    if unusual or {*steps} != {1} or type_ >= len(_ITEM_BYTES) or swizzle >= len(_SWIZZLES):
        raise PtxError(
            "a tensor map needs element strides of 1, no interleaving, a fill of zeros, "
            "a swizzle of 16-byte chunks, and a type that is neither packed nor tf32"
        )
    strides, pointer = tuple(fields["global_stride"][:rank].tolist()), int(fields["global_address"])
    tiling = Tiling(pointer, _ITEM_BYTES[type_], shape, strides, box, _SWIZZLES[swizzle])
    tiling.check_limits()
    return tiling


def apply_swizzle(addresses: Array, span: int) -> Array:
    """Shared addresses under the swizzle of `span` bytes: 16-byte chunks, XORed by the row."""
    return np.asarray(addresses ^ (addresses >> 7 & max(span // 16 - 1, 0)) << 4)

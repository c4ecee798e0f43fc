"""Walks the blocks of a quantized tensor a box at a time, so that scratch memory stays small.

Everything here has the blocked axis last and counts it in blocks. A block's 16 codes are one
uint64, and the layouts say where it and its scale lie.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg import tile_order
from layoutalg.layout import Layout, offsets_at
from layoutalg.quant.codecs import E2M1, E4M3
from layoutalg.scheme import BLOCK

Box = tuple[slice, ...]

BOX_BLOCKS = 2**14
"""Blocks handled at once: 1 MiB of float32, which stays in the processor's cache."""

_WORDS_PER_LOAD = 4  # tile order is stated for 16-byte loads; its addresses do not depend on this
_CODES_OF_BYTE = (np.arange(256)[:, None] >> np.array([0, 4]) & 15).astype(np.uint8)
_VALUES_OF_BYTE = E2M1[_CODES_OF_BYTE]


def boxes(shape: Sequence[int], limit: int = BOX_BLOCKS) -> Iterator[Box]:
    """Cover `shape` in row-major order with boxes of at most `limit` elements."""
    if 0 in shape:
        return
    cut = next(d for d in range(len(shape)) if prod(shape[d + 1 :]) <= limit)
    step = limit // prod(shape[cut + 1 :])
    whole = [slice(0, extent) for extent in shape[cut + 1 :]]
    for outer in np.ndindex(*shape[:cut]):
        for start in range(0, shape[cut], step):
            part = slice(start, min(start + step, shape[cut]))
            yield (*(slice(i, i + 1) for i in outer), part, *whole)


def in_blocks(shape: Sequence[int]) -> tuple[int, ...]:
    """A shape with its last dim counted in blocks, a partial one included."""
    return (*shape[:-1], -(-shape[-1] // BLOCK))


def in_values(box: Box) -> Box:
    """A box with its last dim counted in values."""
    return (*box[:-1], slice(box[-1].start * BLOCK, box[-1].stop * BLOCK))


@dataclass(frozen=True)
class Blocks:
    """The codes and scales of a tensor on the host, with their layouts."""

    packed: NDArray[np.uint8]
    layout: Layout
    scales: NDArray[np.uint8]
    scale_layout: Layout

    def read(self, box: Box) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        """The packed codes and the scale byte of each block in the box."""
        codes_at, scales_at = self._places(box)
        return self._words().take(codes_at), self.scales.take(scales_at)

    def write(self, box: Box, words: NDArray[np.uint64], scales: NDArray[np.uint8]) -> None:
        """The inverse of `read`."""
        codes_at, scales_at = self._places(box)
        self._words()[codes_at] = words
        self.scales.reshape(-1)[scales_at] = scales

    def codes(self, box: Box, out: NDArray[np.uint8]) -> None:
        """Write one code for each value of the box to `out`, which may end in a partial block."""
        words, _ = self.read(box)
        codes = _CODES_OF_BYTE.take(words.view(np.uint8), axis=0)
        out[...] = codes.reshape(*out.shape[:-1], -1)[..., : out.shape[-1]]

    def values(self, box: Box, factor: Any, divides: bool, out: NDArray[np.float32]) -> None:
        """Write `code * (scale * factor)`, or `scale / factor`, for the box to `out` likewise."""
        words, scale_bytes = self.read(box)
        scales = E4M3.take(scale_bytes)
        scales = scales / factor if divides else scales * factor
        direct = out.flags.c_contiguous and out.size == words.size * BLOCK
        values = out if direct else np.empty(words.size * BLOCK, np.float32)
        packed = words.view(np.uint8).reshape(-1)
        _VALUES_OF_BYTE.take(packed, axis=0, out=values.reshape(-1, 2), mode="clip")
        by_block = values.reshape(-1, BLOCK)
        by_block *= scales.reshape(-1, 1)
        if not direct:
            out[...] = values.reshape(*out.shape[:-1], -1)[..., : out.shape[-1]]

    def _words(self) -> NDArray[np.uint64]:
        return self.packed.reshape(-1).view(np.uint64)

    def _places(self, box: Box) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        *lines, blocks = (np.arange(part.start, part.stop) for part in box)
        return (
            offsets_at(self.layout, [*lines, blocks * BLOCK]) // BLOCK,
            offsets_at(self.scale_layout, [*lines, blocks]),
        )


def in_rows(shape: Sequence[int]) -> Blocks:
    """Zeroed buffers in rows order for a tensor of this shape."""
    grid = in_blocks(shape)
    packed = np.zeros((*grid[:-1], grid[-1] * BLOCK // 2), np.uint8)
    layout = Layout.row_major((*grid[:-1], grid[-1] * BLOCK))
    return Blocks(packed, layout, np.zeros(grid, np.uint8), Layout.row_major(grid))


def in_tiles(shape: Sequence[int], tile: tuple[int, int]) -> Blocks:
    """Zeroed buffers in tile order, each matrix padded to whole tiles. Scales stay in rows."""
    *batch, lines, k = shape
    tk, tl = tile
    lines, k = max(-(-lines // tl), 1) * tl, max(-(-k // tk), 1) * tk
    matrix = tile_order.matrix_values(
        tile_order.kernel_values_read(k, lines, tile, _WORDS_PER_LOAD)
    )
    layout = Layout(Layout.row_major((*batch, matrix.size)).dims[:-1] + matrix.T.dims)
    words = np.zeros((*batch, *tile_order.words_in_tiles(k, lines, tile).shape), np.uint32)
    grid = in_blocks(layout.shape)
    return Blocks(words.view(np.uint8), layout, np.zeros(grid, np.uint8), Layout.row_major(grid))

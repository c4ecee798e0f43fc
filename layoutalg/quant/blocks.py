"""The blocks of a quantized tensor: reading a box of them, and storing them in another order.

Everything here has the blocked axis last and counts it in blocks. A block's 16 codes are one
uint64, and the layouts say where it and its scale lie.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg import tile_order
from layoutalg.arrays import relayout
from layoutalg.boxes import Box, coordinates
from layoutalg.layout import Layout
from layoutalg.properties import same_addresses
from layoutalg.quant.codecs import E2M1, E4M3
from layoutalg.scheme import BLOCK
from layoutalg.views import recast

BOX_BLOCKS = 2**15
"""Blocks handled at once: 2 MiB of float32, which stays in the processor's cache."""

_WORDS_PER_LOAD = 4  # tile order is stated for 16-byte loads; its addresses do not depend on this
_CODES_OF_BYTE = (np.arange(256)[:, None] >> np.array([0, 4]) & 15).astype(np.uint8)
_VALUES_OF_BYTE = E2M1[_CODES_OF_BYTE]


def in_blocks(shape: Sequence[int]) -> tuple[int, ...]:
    """A shape with its last dim counted in blocks, a partial one included."""
    return (*shape[:-1], -(-shape[-1] // BLOCK))


def in_values(box: Box) -> Box:
    """A box with its last dim counted in values."""
    return (*box[:-1], slice(box[-1].start * BLOCK, box[-1].stop * BLOCK))


class Order(NamedTuple):
    """A way to store a tensor. Its scales are always in rows."""

    layout: Layout
    packed_shape: tuple[int, ...]

    @property
    def scale_layout(self) -> Layout:
        return Layout.row_major(in_blocks(self.layout.shape))


@dataclass(frozen=True)
class Blocks:
    """The codes and scales of a tensor on the host, with their layouts."""

    packed: NDArray[np.uint8]
    layout: Layout
    scales: NDArray[np.uint8]
    scale_layout: Layout

    def read(self, box: Box) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        """The packed codes and the scale byte of each block in the box."""
        words = self.packed.reshape(-1).view(np.uint64)
        return _gathered(words, self._block_layout, box), _gathered(
            self.scales, self.scale_layout, box
        )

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

    @cached_property
    def _block_layout(self) -> Layout:
        return recast(self.layout, 4, 4 * BLOCK)

    def moved(self, shape: Sequence[int], target: Order) -> "Blocks":
        """The same tensor of `shape` in another order, with zeros in all of its padding."""
        grid = in_blocks(shape)
        codes = _restated(
            self.packed.reshape(-1).view(np.uint64),
            self._block_layout,
            grid,
            recast(target.layout, 4, 4 * BLOCK),
        )
        scales = _restated(self.scales, self.scale_layout, grid, target.scale_layout)
        packed = codes.view(np.uint8).reshape(target.packed_shape)
        return Blocks(
            packed, target.layout, scales.reshape(target.scale_layout.shape), target.scale_layout
        )


def _gathered(buffer: NDArray[Any], layout: Layout, box: Box) -> NDArray[Any]:
    if same_addresses(layout, Layout.row_major(layout.shape)):
        return np.ascontiguousarray(buffer.reshape(layout.shape)[box])
    return np.asarray(buffer.take(layout.offset(*coordinates(box))))


def _restated(
    buffer: NDArray[Any], source: Layout, shape: Sequence[int], target: Layout
) -> NDArray[Any]:
    """`relayout` between layouts that pad `shape` differently."""
    if not source.shape == target.shape == tuple(shape):
        rows = relayout(buffer, source, Layout.row_major(source.shape)).reshape(source.shape)
        buffer, source = np.zeros(target.shape, buffer.dtype), Layout.row_major(target.shape)
        inside = tuple(map(slice, shape))
        buffer[inside] = rows[inside]
    return relayout(buffer, source, target)


def in_rows(shape: Sequence[int]) -> Order:
    """A line after another, each padded to whole blocks."""
    *lines, k = *shape[:-1], in_blocks(shape)[-1] * BLOCK
    return Order(Layout.row_major((*lines, k)), (*lines, k // 2))


def in_tiles(shape: Sequence[int], tile: tuple[int, int]) -> Order:
    """Tile order, with each matrix padded to whole tiles."""
    *batch, lines, k = shape
    tk, tl = tile
    lines, k = max(-(-lines // tl), 1) * tl, max(-(-k // tk), 1) * tk
    matrix = tile_order.matrix_values(
        tile_order.kernel_values_read(k, lines, tile, _WORDS_PER_LOAD)
    )
    layout = Layout(Layout.row_major((*batch, matrix.size)).dims[:-1] + matrix.T.dims)
    return Order(layout, (*batch, *recast(tile_order.words_in_tiles(k, lines, tile), 32, 8).shape))

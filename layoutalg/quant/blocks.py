"""The blocks of a quantized tensor: reading a box of them, and storing them in another order.

Everything here has the blocked axis last and counts it in blocks. A block's codes are one item of
an array, and the layouts say where it and its scale lie.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg import tile_order
from layoutalg.data.arrays import relayout
from layoutalg.data.boxes import Box, boxes, coordinates
from layoutalg.errors import QuantizationError
from layoutalg.layout import Layout
from layoutalg.operations.views import broadcast, recast
from layoutalg.proofs.properties import same_addresses
from layoutalg.quant.codecs import VALUES, scale_values
from layoutalg.scheme import NVFP4, Scheme

BOX_VALUES = 2**19
"""Values handled at once: 2 MiB of float32, which stays in the processor's cache."""

_WORDS_PER_LOAD = 4  # tile order is stated for 16-byte loads; its addresses do not depend on this
_BYTES = np.arange(256, dtype=np.uint8)[:, None]
_CODES_OF_BYTE = {4: _BYTES >> np.array([0, 4], np.uint8) & 15, 8: _BYTES}


def in_blocks(shape: Sequence[int], scheme: Scheme) -> tuple[int, ...]:
    """A shape with its last dim counted in blocks, a partial one included."""
    return (*shape[:-1], -(-shape[-1] // scheme.block_size))


def in_values(box: Box, scheme: Scheme) -> Box:
    """A box with its last dim counted in values."""
    return (*box[:-1], slice(box[-1].start * scheme.block_size, box[-1].stop * scheme.block_size))


def block_boxes(shape: Sequence[int], scheme: Scheme) -> list[Box]:
    """Cover a shape of values with boxes of whole blocks."""
    return list(boxes(in_blocks(shape, scheme), BOX_VALUES // scheme.block_size))


def block_type(scheme: Scheme) -> np.dtype[Any]:
    """The item that holds one block's codes."""
    size = scheme.block_size * scheme.bits // 8
    return np.dtype(np.uint64 if size == 8 else f"V{size}")


def scale_type(scheme: Scheme) -> np.dtype[Any]:
    return np.dtype(np.uint8 if scheme.value == "e2m1" else np.float32)


class Order(NamedTuple):
    """A way to store a tensor. Its scales are always in rows."""

    layout: Layout
    packed_shape: tuple[int, ...]
    scheme: Scheme

    @property
    def scale_layout(self) -> Layout:
        """With no block scales, every block reads one number, which is 1."""
        grid = in_blocks(self.layout.shape, self.scheme)
        return Layout.row_major(grid) if self.scheme.block_scale else broadcast(Layout([]), grid)

    def holding(self, codes: NDArray[Any], scales: NDArray[Any]) -> "Blocks":
        """From contiguous buffers that are in this order already."""
        packed = codes.reshape(-1).view(np.uint8).reshape(self.packed_shape)
        if self.scheme.block_scale:
            scales = scales.reshape(self.scale_layout.shape)
        else:
            scales = np.ones(1, np.float32)
        return Blocks(packed, self.layout, scales, self.scale_layout, self.scheme)


@dataclass(frozen=True)
class Blocks:
    """The codes and scales of a tensor on the host, with their layouts."""

    packed: NDArray[np.uint8]
    layout: Layout
    scales: NDArray[Any]
    scale_layout: Layout
    scheme: Scheme

    def read(self, box: Box) -> tuple[NDArray[Any], NDArray[Any]]:
        """The packed codes and the stored scale of each block in the box. Its slices may step."""
        return (
            _gathered(self._items, self._in_blocks(self.layout), box),
            _gathered(self.scales, self.scale_layout, box),
        )

    def codes(self, box: Box, out: NDArray[np.uint8]) -> None:
        """Write one code for each value of the box to `out`, which may end in a partial block."""
        codes = _CODES_OF_BYTE[self.scheme.bits].take(self.read(box)[0].view(np.uint8), axis=0)
        out[...] = codes.reshape(*out.shape[:-1], -1)[..., : out.shape[-1]]

    def steps(self, stored: NDArray[Any], factor: Any, divides: bool) -> NDArray[np.float32]:
        """What the codes of these blocks are multiplied by: `scale * factor`, or the quotient."""
        scales = scale_values(self.scheme.block_scale, stored)
        return np.asarray(scales / factor if divides else scales * factor)

    def values(self, box: Box, factor: Any, divides: bool, out: NDArray[np.float32]) -> None:
        """Write `code * step` for the box to `out` likewise."""
        items, scales = self.read(box)
        size, table = items.size * self.scheme.block_size, self._values_of_byte
        direct = out.flags.c_contiguous and out.size == size
        values = out if direct else np.empty(size, np.float32)
        packed = items.view(np.uint8).reshape(-1)
        table.take(packed, axis=0, out=values.reshape(-1, table.shape[1]), mode="clip")
        by_block = values.reshape(-1, self.scheme.block_size)
        by_block *= self.steps(scales, factor, divides).reshape(-1, 1)
        if not direct:
            out[...] = values.reshape(*out.shape[:-1], -1)[..., : out.shape[-1]]

    def moved(self, shape: Sequence[int], target: Order) -> "Blocks":
        """The same tensor of `shape` in another order, with zeros in all of its padding."""
        grid, scales = in_blocks(shape, self.scheme), self.scales
        source, wanted = self._in_blocks(self.layout), self._in_blocks(target.layout)
        if self.scheme.block_scale:
            scales = _restated(scales, self.scale_layout, grid, target.scale_layout)
        return target.holding(_restated(self._items, source, grid, wanted), scales)

    @property
    def _items(self) -> NDArray[Any]:
        return self.packed.reshape(-1).view(block_type(self.scheme))

    @cached_property
    def _values_of_byte(self) -> NDArray[np.float32]:
        return np.asarray(VALUES[self.scheme.value][_CODES_OF_BYTE[self.scheme.bits]])

    def _in_blocks(self, layout: Layout) -> Layout:
        return recast(layout, 1, self.scheme.block_size)


def _gathered(buffer: NDArray[Any], layout: Layout, box: Box) -> NDArray[Any]:
    if same_addresses(layout, Layout.row_major(layout.shape)):
        return np.ascontiguousarray(buffer.reshape(layout.shape)[box])
    inside = [slice(*part.indices(extent)) for part, extent in zip(box, layout.shape, strict=True)]
    return np.asarray(buffer.take(layout.offset(*coordinates(tuple(inside)))))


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


def in_rows(shape: Sequence[int], scheme: Scheme = NVFP4) -> Order:
    """A line after another, each padded to whole blocks."""
    *lines, k = *shape[:-1], in_blocks(shape, scheme)[-1] * scheme.block_size
    return Order(Layout.row_major((*lines, k)), (*lines, k * scheme.bits // 8), scheme)


def in_tiles(shape: Sequence[int], tile: tuple[int, int], scheme: Scheme = NVFP4) -> Order:
    """Tile order, with each matrix padded to whole tiles."""
    *batch, lines, k = shape
    tk, tl = tile
    if tk % scheme.block_size:
        raise QuantizationError(
            f"tile ({tk}, {tl}): its k is not a multiple of {scheme}'s "
            f"{scheme.block_size}-value block"
        )
    lines, k = max(-(-lines // tl), 1) * tl, max(-(-k // tk), 1) * tk
    matrix = tile_order.matrix_values(
        tile_order.kernel_values_read(k, lines, tile, _WORDS_PER_LOAD)
    )
    layout = Layout(Layout.row_major((*batch, matrix.size)).dims[:-1] + matrix.T.dims)
    return Order(layout, (*batch, lines // tl, k // tk, tl, tk * scheme.bits // 8), scheme)

"""The blocks of a quantized tensor: reading a box of them, and storing them in another order.

Everything here has the blocked axis last and counts it in blocks. A block's codes are one item of
an array, and the layouts say where it and its scale lie.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg import tile_order
from layoutalg.caching import cached_property
from layoutalg.data.arrays import aligned_zeros
from layoutalg.data.regions import Region, as_slice, copy_region
from layoutalg.errors import QuantizationError
from layoutalg.layout import Layout
from layoutalg.operations.views import broadcast, recast
from layoutalg.proofs.properties import same_addresses
from layoutalg.quant.codecs import SCALES, VALUES, scale_values
from layoutalg.scheme import NVFP4, Scheme
from layoutalg.strided.boxes import Box, boxes, coordinates

BOX_VALUES = 2**19
"""Values handled at once: 2 MiB of float32, which stays in the processor's cache."""

INTERLEAVED_LINES = 16
"""Lines that lie side by side: one for each float32 of a CPU's widest vector."""

_WORDS_PER_LOAD = 4  # tile order is stated for 16-byte loads; its addresses do not depend on this
_BYTES = np.arange(256, dtype=np.uint8)[:, None]
_CODES_OF_BYTE = {4: _BYTES >> np.array([0, 4], np.uint8) & 15, 8: _BYTES}


def in_blocks(shape: Sequence[int], scheme: Scheme) -> tuple[int, ...]:
    """A shape with its last dim counted in blocks, a partial one included."""
    return (*shape[:-1], -(-shape[-1] // scheme.block_size))


def block_ranges(shape: Sequence[int], scheme: Scheme) -> list[range]:
    """The coordinates of all the blocks of a shape of values, as a range for each dim."""
    return [range(extent) for extent in in_blocks(shape, scheme)]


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
    return np.dtype(np.uint8 if scheme.block_scale in SCALES else np.float32)


class Order(NamedTuple):
    """A way to store a tensor."""

    layout: Layout
    packed_shape: tuple[int, ...]
    scheme: Scheme
    scales_follow_codes: bool = False
    """Whether the scales lie in the same order as their blocks. Otherwise they are in rows."""

    @property
    def scale_layout(self) -> Layout:
        """The layout of the scales. In a scheme without block scales, every block reads one 1."""
        grid = in_blocks(self.layout.shape, self.scheme)
        if not self.scheme.block_scale:
            return broadcast(Layout([]), grid)
        if self.scales_follow_codes:
            return recast(self.layout, 1, self.scheme.block_size)
        return Layout.row_major(grid)

    def wrap_buffers(self, codes: NDArray[Any], scales: NDArray[Any]) -> "Blocks":
        """Wrap contiguous buffers that are in this order already."""
        packed = codes.reshape(-1).view(np.uint8).reshape(self.packed_shape)
        grid = self.packed_shape[:-1] if self.scales_follow_codes else self.scale_layout.shape
        scales = scales.reshape(grid) if self.scheme.block_scale else np.ones(1, np.float32)
        return Blocks(packed, self.layout, scales, self.scale_layout, self.scheme)

    def allocate(self) -> "Blocks":
        """New buffers of zeros in this order."""
        count = self.scale_layout.size if self.scheme.block_scale else 0
        codes = aligned_zeros(self.packed_shape, np.dtype(np.uint8))
        return self.wrap_buffers(codes, aligned_zeros((count,), scale_type(self.scheme)))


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
            _gather_box(self._items, self._item_layout, box),
            _gather_box(self.scales, self.scale_layout, box),
        )

    def codes(self, box: Box, out: NDArray[np.uint8]) -> None:
        """Write one code for each value of the box to `out`, which may end in a partial block."""
        codes = _CODES_OF_BYTE[self.scheme.bits].take(self.read(box)[0].view(np.uint8), axis=0)
        out[...] = codes.reshape(*out.shape[:-1], -1)[..., : out.shape[-1]]

    def steps(self, stored: NDArray[Any], factor: Any, divides: bool) -> NDArray[np.float32]:
        """The multiplier of each block's codes: `scale * factor`, or `scale / factor`."""
        scales = scale_values(self.scheme.block_scale, stored)
        return np.asarray(scales / factor if divides else scales * factor)

    def values(self, box: Box, factor: Any, divides: bool, out: NDArray[np.float32]) -> None:
        """Write `code * step` for the box to `out`, which may end in a partial block."""
        items, scales = self.read(box)
        size = items.size * self.scheme.block_size
        table = VALUES[self.scheme.value][_CODES_OF_BYTE[self.scheme.bits]]
        direct = out.flags.c_contiguous and out.size == size
        values = out if direct else np.empty(size, np.float32)
        packed = items.view(np.uint8).reshape(-1)
        table.take(packed, axis=0, out=values.reshape(-1, table.shape[1]), mode="clip")
        by_block = values.reshape(-1, self.scheme.block_size)
        by_block *= self.steps(scales, factor, divides).reshape(-1, 1)
        if not direct:
            out[...] = values.reshape(*out.shape[:-1], -1)[..., : out.shape[-1]]

    def clear_padding(self, k: int) -> NDArray[np.uint8]:
        """The codes with zeros past `k` in each line, which kernels read as part of a product.

        The buffer is copied only if its padding holds something else.
        """
        *lines, padded = self.layout.shape
        bits, block = self.scheme.bits, self.scheme.block_size
        every_line = [slice(0, n) for n in lines]
        last_blocks = self.read((*every_line, slice(k // block, padded // block)))[0]
        in_any_line = np.bitwise_or.reduce(last_blocks.view(np.uint8), tuple(range(len(lines))))
        if not _CODES_OF_BYTE[bits][in_any_line].reshape(-1)[k % block :].any():
            return self.packed
        places = self.layout.offset(*coordinates((*every_line, slice(k, padded))))
        cleared, (byte, shift) = self.packed.copy(), np.divmod(places * bits, 8)
        np.bitwise_and.at(cleared.reshape(-1), byte, (~(2**bits - 1 << shift)).astype(np.uint8))
        return cleared

    def __getitem__(self, key: int | tuple[int | slice, ...]) -> "Blocks":
        """A view of the same buffers without the dims that `key` gives an integer for."""
        return replace(self, layout=self.layout[key], scale_layout=self.scale_layout[key])

    def select(self, kept: Sequence[range | int], order: Order) -> "Blocks":
        """The blocks with these coordinates, in `order`. An integer drops its dim."""
        if not order.layout.is_tiled:  # `read` gives rows order, and shares memory where it can
            ranges = [range(part, part + 1) if isinstance(part, int) else part for part in kept]
            return order.wrap_buffers(*self.read(tuple(map(as_slice, ranges))))
        target = order.allocate()
        source = self[tuple(part if isinstance(part, int) else slice(None) for part in kept)]
        source.copy_to(target, [part for part in kept if isinstance(part, range)])
        return target

    def copy_to(self, target: "Blocks", taken: Sequence[range], corner: Sequence[int] = ()) -> None:
        """Copy the blocks with these coordinates into `target`, starting at its `corner`."""
        starts = corner or [0] * len(taken)
        put = [range(start, start + len(part)) for start, part in zip(starts, taken, strict=True)]
        copy_region(
            Region(self._items, self._item_layout, taken),
            Region(target._items, target._item_layout, put),
        )
        if self.scheme.block_scale:
            copy_region(
                Region(self.scales.reshape(-1), self.scale_layout, taken),
                Region(target.scales.reshape(-1), target.scale_layout, put),
            )

    @property
    def _items(self) -> NDArray[Any]:
        return self.packed.reshape(-1).view(block_type(self.scheme))

    @cached_property
    def _item_layout(self) -> Layout:
        return recast(self.layout, 1, self.scheme.block_size)


def _gather_box(buffer: NDArray[Any], layout: Layout, box: Box) -> NDArray[Any]:
    if buffer.size == layout.size and same_addresses(layout, Layout.row_major(layout.shape)):
        return np.ascontiguousarray(buffer.reshape(layout.shape)[box])
    inside = [slice(*part.indices(extent)) for part, extent in zip(box, layout.shape, strict=True)]
    return np.asarray(buffer.take(layout.offset(*coordinates(tuple(inside)))))


def in_rows(shape: Sequence[int], scheme: Scheme = NVFP4) -> Order:
    """Rows order: one line after another, each padded to whole blocks."""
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


def in_interleaved_lines(shape: Sequence[int], scheme: Scheme = NVFP4) -> Order:
    """Interleaved order: one block of each of 16 lines, and then their next blocks.

    The codes are in tile order with tiles of one block by 16 lines, and the scales lie likewise.

    >>> in_interleaved_lines((32, 48)).scale_layout.offsets()[[0, 1, 16]].tolist()
    [[0, 16, 32], [1, 17, 33], [48, 64, 80]]
    """
    tiles = in_tiles(shape, (scheme.block_size, INTERLEAVED_LINES), scheme)
    return tiles._replace(scales_follow_codes=True)

"""`QuantizedTensor`: NVFP4 buffers, and the layouts that say where each value lies in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutalg import tile_order
from layoutalg.boxes import Box, boxes
from layoutalg.errors import QuantizationError, integer
from layoutalg.layout import Layout
from layoutalg.properties import is_contiguous, widest_vector
from layoutalg.quant import blocks
from layoutalg.quant.blocks import BOX_BLOCKS, Blocks, Order, in_blocks, in_values
from layoutalg.quant.codecs import E2M1, E4M3, E4M3_MAX_BYTE, first_where
from layoutalg.quant.placement import DeviceError, cupy_with_gpu, is_on_gpu
from layoutalg.scheme import BLOCK, WORD, Scheme, nvfp4


class Location(NamedTuple):
    """Where one value is stored, and what is there. Places count through the flattened buffers."""

    word: int
    byte: int
    nibble: int
    """0 for the low half of the byte, 1 for the high half."""
    code: int
    scale_index: int
    scale: float
    """The block's scale, without the tensor scale."""
    value: float


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class QuantizedTensor:
    """An NVFP4 tensor. Make one with `quantize` or `from_packed`.

    `shape`, `codes()` and `dequantize()` are logical. `layout` and `scale_layout` have the padded
    shape in the same dim order, and give a nibble of `packed` and a byte of `scales`.
    """

    shape: tuple[int, ...]
    axis: int
    """The dim along which the blocks run."""
    packed: Any
    layout: Layout
    scales: Any
    scale_layout: Layout
    tensor_scale: Any
    """A float32 array: one number, or one that broadcasts to `shape` and is 1 long on `axis`."""
    divides: bool = False
    """Whether the tensor scale divides the block scales. Otherwise it multiplies them."""

    __array_ufunc__ = None

    def __post_init__(self) -> None:
        _check_buffers(self)
        _check_layouts(self)
        if self.device == "cpu":
            _check_scales(self)

    @classmethod
    def from_packed(
        cls,
        packed: ArrayLike,
        scales: ArrayLike,
        tensor_scale: ArrayLike,
        *,
        divides: bool = False,
    ) -> QuantizedTensor:
        """Wrap buffers in rows order: uint8 `[..., k/2]`, low nibble first, and `[..., k/16]`.

        `tensor_scale` is one number, or has the shape of some leading dims: one for each expert or
        line. Contiguous buffers are not copied.

        >>> codes, scales = np.full((1, 8), 0x72, np.uint8), np.full((1, 1), 0x38, np.uint8)
        >>> QuantizedTensor.from_packed(codes, scales, 2.0).dequantize()[0, :4]
        array([ 2., 12.,  2., 12.], dtype=float32)
        """
        if any(map(is_on_gpu, (packed, scales, tensor_scale))):
            raise DeviceError("from_packed checks NumPy arrays; call .to('cuda') on its result")
        codes, block_scales = np.asarray(packed, order="C"), np.asarray(scales, order="C")
        if block_scales.dtype == ml_dtypes.float8_e4m3fn:
            block_scales = block_scales.view(np.uint8)
        _check_bytes("packed", codes)
        if codes.ndim == 0 or codes.shape[-1] * 2 % BLOCK:
            raise QuantizationError(
                f"packed has shape {codes.shape}, and a line is whole blocks of {BLOCK // 2} bytes"
            )
        shape = (*codes.shape[:-1], codes.shape[-1] * 2)
        if block_scales.shape != in_blocks(shape):
            raise QuantizationError(
                f"values of shape {shape} need scales of shape {in_blocks(shape)}, "
                f"one for every {BLOCK} along k={shape[-1]}, not {block_scales.shape}"
            )
        with np.errstate(over="ignore"):
            factor = np.array(tensor_scale, np.float32)
        padding = (1,) * (len(shape) - factor.ndim)
        return cls(
            shape=shape,
            axis=len(shape) - 1,
            packed=codes,
            layout=Layout.row_major(shape),
            scales=block_scales,
            scale_layout=Layout.row_major(block_scales.shape),
            tensor_scale=factor.reshape(() if factor.size == 1 else factor.shape + padding),
            divides=divides,
        )

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the buffers hold, padding included."""
        return int(self.packed.nbytes + self.scales.nbytes + self.tensor_scale.nbytes)

    @property
    def device(self) -> str:
        """Where the buffers are: "cpu" or "cuda"."""
        return "cuda" if is_on_gpu(self.packed) else "cpu"

    @property
    def scheme(self) -> Scheme:
        """The format, with the direction of its blocks."""
        return nvfp4(packed_dim=self.ndim - 1 - self.axis)

    @cached_property
    def tile(self) -> tuple[int, int] | None:
        """The `(k, lines)` of a tile, read off the layout. None unless it is in tile order."""
        return tile_order.stored_tile(Layout(self.layout.permute(*self._axis_last).dims[-2:]).T)

    @cached_property
    def T(self) -> QuantizedTensor:
        """A view with the last two dims swapped. The blocks' axis moves with its dim."""
        dims = list(range(self.ndim))
        return permuted(self, dims[:-2] + dims[-2:][::-1])

    def to_tile_order(self, tile: Sequence[int] = (128, 8)) -> QuantizedTensor:
        """The same values in tiles of `(k, lines)`, padded inside with zeros to whole tiles."""
        checked = tile_order.checked_tile(tile)
        if self.ndim < 2:
            raise QuantizationError(f"tile order needs two dims, and the shape is {self.shape}")
        if self.tile == checked:
            return self
        return self._moved_to(blocks.in_tiles(self._inner_shape, checked))

    def to_rows(self) -> QuantizedTensor:
        """The same values a line after another, as `from_packed` takes them."""
        rows = blocks.in_rows(self._inner_shape)
        stored = self.layout.permute(*self._axis_last), self.scale_layout.permute(*self._axis_last)
        return self if stored == (rows.layout, rows.scale_layout) else self._moved_to(rows)

    def to(self, device: str) -> QuantizedTensor:
        """The same tensor with its buffers on "cuda" (the current GPU) or "cpu". It waits."""
        if device not in ("cpu", "cuda"):
            raise DeviceError(f"a tensor moves to 'cpu' or 'cuda', not to {device!r}")
        if device == self.device == "cpu":
            return self
        cupy = cupy_with_gpu()
        move = partial(cupy.asarray, blocking=True) if device == "cuda" else cupy.asnumpy
        return replace(
            self,
            packed=move(self.packed),
            scales=move(self.scales),
            tensor_scale=move(self.tensor_scale),
        )

    def dequantize(self) -> NDArray[np.float32]:
        """The float32 values: `code * (scale * tensor_scale)`, each product rounded once."""
        stored, out = self._blocks(), np.empty(self._inner_shape, np.float32)
        for box in boxes(in_blocks(out.shape), BOX_BLOCKS):
            stored.values(box, self._factor(box), self.divides, out[in_values(box)])
        return np.moveaxis(out, -1, self.axis)

    def codes(self) -> NDArray[np.uint8]:
        """The 4-bit code of each value."""
        stored, out = self._blocks(), np.empty(self._inner_shape, np.uint8)
        for box in boxes(in_blocks(out.shape), BOX_BLOCKS):
            stored.codes(box, out[in_values(box)])
        return np.moveaxis(out, -1, self.axis)

    def locate(self, *coordinate: int) -> Location:
        """Where one value and its scale are stored, and what they are."""
        stored = self._blocks()
        Layout.row_major(self.shape).offset(*coordinate)  # refuses the padding too
        *line, position = (integer(coordinate[d], "a coordinate") for d in self._axis_last)
        offset = stored.layout.offset(*line, position)
        scale_index = stored.scale_layout.offset(*line, position // BLOCK)
        byte, nibble = divmod(offset, 2)
        code = int(self.packed.flat[byte]) >> 4 * nibble & 15
        scale = E4M3[self.scales.flat[scale_index]]
        factor = np.broadcast_to(self.tensor_scale, self.shape)[coordinate]
        value = E2M1[code] * (scale / factor if self.divides else scale * factor)
        return Location(offset // WORD, byte, nibble, code, scale_index, float(scale), float(value))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a QuantizedTensor is not an array; call .dequantize() or refkernels.matmul"
        )

    def __repr__(self) -> str:
        return (
            f"<QuantizedTensor {self.scheme} shape={self.shape} axis={self.axis} "
            f"tile={self.tile} device={self.device}>"
        )

    @property
    def _axis_last(self) -> list[int]:
        return [*(d for d in range(self.ndim) if d != self.axis), self.axis]

    @property
    def _inner_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[d] for d in self._axis_last)

    def _blocks(self) -> Blocks:
        if self.device != "cpu":
            raise DeviceError(
                "layoutalg computes on the host, and this tensor is on the GPU; "
                "call .to('cpu') first, or use refkernels.dequantize or refkernels.matmul"
            )
        order = self._axis_last
        return Blocks(
            self.packed, self.layout.permute(*order), self.scales, self.scale_layout.permute(*order)
        )

    def _factor(self, box: Box) -> Any:
        """The tensor scale of each line in the box."""
        if self.tensor_scale.ndim == 0:
            return self.tensor_scale
        by_line = self.tensor_scale.transpose(self._axis_last)
        return np.broadcast_to(by_line, (*self._inner_shape[:-1], 1))[box[:-1]]

    def _moved_to(self, order: Order) -> QuantizedTensor:
        moved = self._blocks().moved(self._inner_shape, order)
        return with_buffers(moved, self.shape, self.axis, self.tensor_scale, self.divides)


def with_buffers(
    stored: Blocks, shape: tuple[int, ...], axis: int, tensor_scale: Any, divides: bool = False
) -> QuantizedTensor:
    """The tensor whose `axis` is the last dim of `stored`."""
    last = len(shape) - 1
    order = [*range(axis), last, *range(axis, last)]
    return QuantizedTensor(
        shape=shape,
        axis=axis,
        packed=stored.packed,
        layout=stored.layout.permute(*order),
        scales=stored.scales,
        scale_layout=stored.scale_layout.permute(*order),
        tensor_scale=tensor_scale,
        divides=divides,
    )


def permuted(q: QuantizedTensor, order: list[int]) -> QuantizedTensor:
    """A view with dim `order[i]` as dim `i`."""
    return replace(
        q,
        shape=tuple(q.shape[d] for d in order),
        axis=order.index(q.axis),
        layout=q.layout.permute(*order),
        scale_layout=q.scale_layout.permute(*order),
        tensor_scale=q.tensor_scale.transpose(order) if q.tensor_scale.ndim else q.tensor_scale,
    )


def strips(
    q: QuantizedTensor, matrix: tuple[int, ...], values: int
) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    """Decode one matrix of a tensor whose axis is last, about `values` at a time in whole lines."""
    stored = q._blocks()
    lines, k = q.shape[-2:]
    for (part,) in boxes((lines,), max(values // max(k, 1), 1)):
        box = (*(slice(i, i + 1) for i in matrix), part, slice(0, in_blocks(q.shape)[-1]))
        strip = np.empty((part.stop - part.start, k), np.float32)
        stored.values(box, q._factor(box), q.divides, strip)
        yield part, strip


def _check_bytes(name: str, buffer: Any) -> None:
    if buffer.dtype != np.uint8:
        raise QuantizationError(f"{name} must be uint8, not {buffer.dtype}")


def _check_buffers(q: QuantizedTensor) -> None:
    buffers = {"packed": q.packed, "scales": q.scales, "tensor_scale": q.tensor_scale}
    for name, buffer in buffers.items():
        if not (is_on_gpu(buffer) or isinstance(buffer, np.ndarray)):
            raise QuantizationError(f"{name} must be an array, not a {type(buffer).__name__}")
        if is_on_gpu(buffer) != is_on_gpu(q.packed):
            raise DeviceError(f"packed and {name} are on different devices")
        if name != "tensor_scale":
            _check_bytes(name, buffer)
            if not buffer.flags.c_contiguous:
                raise QuantizationError(f"{name} must be contiguous")
    if not 0 <= q.axis < q.ndim:
        raise QuantizationError(f"axis {q.axis} is not a dim of shape {q.shape}")
    if q.tensor_scale.dtype != np.float32:
        raise QuantizationError(f"the tensor scale must be float32, not {q.tensor_scale.dtype}")
    lines = tuple(1 if d == q.axis else extent for d, extent in enumerate(q.shape))
    given = q.tensor_scale.shape
    if given and (
        len(given) != q.ndim or any(g not in (1, n) for g, n in zip(given, lines, strict=True))
    ):
        raise QuantizationError(
            f"the tensor scale has shape {given}; "
            f"give one number, or a shape that broadcasts to {lines}"
        )


def _check_layouts(q: QuantizedTensor) -> None:
    padded = q.layout.shape
    if len(padded) != q.ndim or any(p < n for p, n in zip(padded, q.shape, strict=True)):
        raise QuantizationError(f"a layout of shape {padded} cannot hold shape {q.shape}")
    grid = tuple(p // BLOCK if d == q.axis else p for d, p in enumerate(padded))
    if q.scale_layout.shape != grid:
        raise QuantizationError(
            f"values of shape {padded} need scales of shape {grid}, not {q.scale_layout.shape}"
        )
    for what, layout, held in (
        ("codes", q.layout, 2 * q.packed.size),
        ("scales", q.scale_layout, q.scales.size),
    ):
        if layout.size != held or not is_contiguous(layout):
            raise QuantizationError(f"{layout} does not address each of the {held} {what} once")
    if q.layout.size and widest_vector(q.layout.permute(*q._axis_last)) % BLOCK:
        raise QuantizationError(
            f"{q.layout} does not keep a block's {BLOCK} codes together in order"
        )


def _check_scales(q: QuantizedTensor) -> None:
    if q.scales.max(initial=0) > E4M3_MAX_BYTE:
        at = first_where(q.scales > E4M3_MAX_BYTE)
        raise QuantizationError(
            f"scale byte {q.scales[at]:#04x} at {at} is NaN or negative; the largest is 0x7e"
        )
    usable = np.isfinite(q.tensor_scale) & (
        q.tensor_scale > 0 if q.divides else q.tensor_scale >= 0
    )
    if not usable.all():
        raise QuantizationError(
            f"a tensor scale that {'divides' if q.divides else 'multiplies'} "
            f"cannot be {q.tensor_scale[first_where(~usable)]}"
        )

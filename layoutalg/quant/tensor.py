"""`QuantizedTensor`: codes and scales, and the layouts that say where each value lies in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutalg import tile_order
from layoutalg.caching import cached_property
from layoutalg.display import draw_value
from layoutalg.errors import QuantizationError, integer
from layoutalg.layout import Layout
from layoutalg.quant import blocks, invariants, selection
from layoutalg.quant.blocks import Blocks, Order, block_boxes, in_blocks, in_values
from layoutalg.quant.codecs import SCALE_TYPES, VALUES, scale_values
from layoutalg.quant.placement import DeviceError, cupy_with_gpu, is_on_gpu, to_numpy
from layoutalg.scheme import Scheme, along
from layoutalg.strided.boxes import Box, boxes


def _no_matmul(a: Any, b: Any) -> NoReturn:
    raise TypeError(
        "multiplying by a QuantizedTensor needs the kernels: `import refkernels` first, "
        "or multiply by q.dequantize()"
    )


_matmul: Callable[[Any, Any], Any] = _no_matmul


def multiply_with(matmul: Callable[[Any, Any], Any]) -> None:
    """Make `@` call this function whenever an operand is a `QuantizedTensor`."""
    global _matmul
    _matmul = matmul


class Location(NamedTuple):
    """One value's place and contents. Places count through the flattened buffers."""

    word: int
    byte: int
    nibble: int
    """0 for the low half of the byte, 1 for the high half. An 8-bit code has 0."""
    code: int
    scale_index: int
    scale: float
    """The block's scale, without the tensor scale."""
    value: float


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class QuantizedTensor:
    """Codes and their scales. Make one with `quantize`, `load` or `from_packed`.

    `shape`, `codes()` and `dequantize()` are logical. `layout` and `scale_layout` have the padded
    shape in the same dim order, and give a code of `packed` and an item of `scales`.
    """

    shape: tuple[int, ...]
    """The extents of the values, without any padding."""
    axis: int
    """The dim along which the blocks run."""
    packed: Any
    """The uint8 buffer of codes, in NumPy or CuPy."""
    layout: Layout
    """The place of each value's code in the flattened `packed`, counted in codes."""
    scales: Any
    """The buffer of block scales: bytes, or float32 in the integer schemes."""
    scale_layout: Layout
    """The place of each block's scale in the flattened `scales`."""
    tensor_scale: Any
    """A float32 array: one number, or one that broadcasts to `shape` and is 1 long on `axis`."""
    divides: bool = False
    """Whether the tensor scale divides the block scales. Otherwise it multiplies them."""
    scheme_name: str = "nvfp4"
    """The name of the format, which `scheme` describes."""

    __array_ufunc__ = None  # so that NumPy's and CuPy's `@` defer to `__rmatmul__`

    def __post_init__(self) -> None:
        invariants.check_buffers(self.packed, self.scales, self.tensor_scale, self.scheme)
        invariants.check_shapes(self.shape, self.axis, self.tensor_scale)
        stored = Blocks(self.packed, self.layout, self.scales, self.scale_layout, self.scheme)
        invariants.check_layouts(stored, self.shape, self.axis)
        if self.device == "cpu":
            invariants.check_block_scales(self.scales, self.scheme)
            invariants.check_tensor_scale(self.tensor_scale, self.divides, self.scheme)
            if self.layout.size and self.layout.shape[self.axis] > self.shape[self.axis]:
                cleared = self._blocks().clear_padding(self.shape[self.axis])
                object.__setattr__(self, "packed", cleared)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached `T`, whose tensor scale would not be a view in the copy."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_packed(
        cls,
        packed: ArrayLike,
        scales: ArrayLike | None,
        tensor_scale: ArrayLike = 1.0,
        *,
        divides: bool = False,
        scheme: str | Scheme = "nvfp4",
    ) -> QuantizedTensor:
        """Wrap buffers in rows order: uint8 codes, low nibble first, and a scale for each block.

        For NVFP4 they are `[..., k/2]` and `[..., k/16]`. `scales` is None in a scheme without
        blocks. `tensor_scale` is one number, or has the shape of some leading dims: one for each
        expert or line. Contiguous buffers are not copied.

        >>> codes, scales = np.full((1, 8), 0x72, np.uint8), np.full((1, 1), 0x38, np.uint8)
        >>> QuantizedTensor.from_packed(codes, scales, 2.0).dequantize()[0, :4]
        array([ 2., 12.,  2., 12.], dtype=float32)
        """
        if any(map(is_on_gpu, (packed, scales, tensor_scale))):
            raise DeviceError("from_packed checks NumPy arrays; call .to('cuda') on its result")
        scheme, codes = Scheme.named(scheme), np.asarray(to_numpy(packed, "packed"), order="C")
        invariants.check_type("packed", codes, np.uint8)
        block_bytes = blocks.block_type(scheme).itemsize
        if codes.ndim == 0 or codes.shape[-1] % block_bytes:
            raise QuantizationError(
                f"packed has shape {codes.shape}, and a line is whole blocks of {block_bytes} bytes"
            )
        shape = (*codes.shape[:-1], codes.shape[-1] * 8 // scheme.bits)
        block_scales = np.asarray(to_numpy(scales, "scales"), order="C")
        grid = in_blocks(shape, scheme)
        if block_scales.dtype == SCALE_TYPES[scheme.block_scale].number_type:
            block_scales = block_scales.view(blocks.scale_type(scheme))
        if scheme.block_scale is None and scales is not None:
            raise QuantizationError(f"{scheme} has no block scales; pass None for them")
        if scheme.block_scale and block_scales.shape != grid:
            raise QuantizationError(
                f"values of shape {shape} need scales of shape {grid}, one for every "
                f"{scheme.block_size} along k={shape[-1]}, not {block_scales.shape}"
            )
        with np.errstate(over="ignore"):
            factor = np.array(to_numpy(tensor_scale, "tensor_scale"), np.float32)
        padding = (1,) * (len(shape) - factor.ndim)
        factor = factor.reshape(() if factor.size == 1 else factor.shape + padding)
        stored = blocks.in_rows(shape, scheme).wrap_buffers(codes, block_scales)
        return build_tensor(stored, shape, len(shape) - 1, factor, divides)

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
        """The device that holds the buffers: "cpu" or "cuda"."""
        return "cuda" if is_on_gpu(self.packed) else "cpu"

    @cached_property
    def scheme(self) -> Scheme:
        """The format, with the direction of its blocks."""
        return along(Scheme.named(self.scheme_name), packed_dim=self.ndim - 1 - self.axis)

    @cached_property
    def tile(self) -> tuple[int, int] | None:
        """The `(k, lines)` of a tile, read off the layout. None unless it is in tile order."""
        return tile_order.stored_tile(Layout(self.layout.permute(*self._axis_last).dims[-2:]).T)

    @cached_property
    def T(self) -> QuantizedTensor:
        """A view with the last two dims swapped. The blocks' axis moves with its dim."""
        dims = list(range(self.ndim))
        return permute_dims(self, dims[:-2] + dims[-2:][::-1])

    def to_tile_order(self, tile: Sequence[int] = (128, 8)) -> QuantizedTensor:
        """The same values in tiles of `(k, lines)`, padded inside with zeros to whole tiles."""
        checked = tile_order.check_tile(tile)
        if self.ndim < 2:
            raise QuantizationError(f"tile order needs two dims, and the shape is {self.shape}")
        if self.tile == checked and not self._is_interleaved:
            return self
        return self._copy_in_order(blocks.in_tiles(self._inner_shape, checked, self.scheme))

    def to_rows(self) -> QuantizedTensor:
        """The same values one line after another, as `from_packed` takes them."""
        rows = blocks.in_rows(self._inner_shape, self.scheme)
        stored = self.layout.permute(*self._axis_last), self.scale_layout.permute(*self._axis_last)
        return self if stored == (rows.layout, rows.scale_layout) else self._copy_in_order(rows)

    def to(self, device: str) -> QuantizedTensor:
        """The same tensor with its buffers on "cuda" (the current GPU) or "cpu", once copied."""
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
        for box in block_boxes(out.shape, self.scheme):
            stored.values(box, self._factor(box), self.divides, out[in_values(box, self.scheme)])
        return np.moveaxis(out, -1, self.axis)

    def codes(self) -> NDArray[np.uint8]:
        """The bits of each value's code. An integer's are its two's complement."""
        stored, out = self._blocks(), np.empty(self._inner_shape, np.uint8)
        for box in block_boxes(out.shape, self.scheme):
            stored.codes(box, out[in_values(box, self.scheme)])
        return np.moveaxis(out, -1, self.axis)

    def locate(self, *coordinate: int) -> Location:
        """Find one value's code and scale in the buffers."""
        stored = self._blocks()
        Layout.row_major(self.shape).offset(*coordinate)  # refuses the padding too
        *line, position = (integer(coordinate[d], "a coordinate") for d in self._axis_last)
        scheme = self.scheme
        bit = stored.layout.offset(*line, position) * scheme.bits
        scale_index = stored.scale_layout.offset(*line, position // scheme.block_size)
        byte, shift = divmod(bit, 8)
        code = int(self.packed.flat[byte]) >> shift & 2**scheme.bits - 1
        scale = scale_values(scheme.block_scale, self.scales.flat[scale_index])
        factor = np.broadcast_to(self.tensor_scale, self.shape)[coordinate]
        value = VALUES[scheme.value][code] * (scale / factor if self.divides else scale * factor)
        return Location(bit // 32, byte, shift // 4, code, scale_index, float(scale), float(value))

    def __getitem__(self, key: Any) -> QuantizedTensor:
        """Some lines, an expert, or whole blocks. Adjacent lines in rows order are not copied.

        >>> q = QuantizedTensor.from_packed(np.zeros((4, 32), "u1"), np.zeros((4, 4), "u1"))
        >>> q[1:3, 32:]
        <QuantizedTensor nvfp4 shape=(2, 32) axis=1 tile=None device=cpu>
        """
        keys = selection.expand_key(key, self.shape)
        kept = [range(extent)[k] for k, extent in zip(keys, self.shape, strict=True)]
        *line_dims, axis = self._axis_last
        run = selection.select_blocks(kept[axis], axis, self.shape[axis], self.scheme.block_size)
        shape = tuple(len(part) for part in kept if isinstance(part, range))
        new_axis = len([part for part in kept[:axis] if isinstance(part, range)])
        inner_shape = (*shape[:new_axis], *shape[new_axis + 1 :], shape[new_axis])
        order = self._order_for(inner_shape)
        stored = self._blocks().select([*(kept[d] for d in line_dims), run], order)
        factor = copy_tensor_scale(selection.select_tensor_scale(self.tensor_scale, keys))
        return build_tensor(stored, shape, new_axis, factor, self.divides)

    def __matmul__(self, other: Any) -> Any:
        """`refkernels.matmul(self, other)`, once `refkernels` is imported."""
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _matmul(other, self)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a QuantizedTensor is not an array; call .dequantize() or refkernels.matmul"
        )

    def _repr_svg_(self) -> str:
        return draw_value("packing", "tensor", self)

    def __repr__(self) -> str:
        return (
            f"<QuantizedTensor {self.scheme} shape={self.shape} axis={self.axis} "
            f"tile={self.tile}{' interleaved' if self._is_interleaved else ''} "
            f"device={self.device}>"
        )

    @property
    def _axis_last(self) -> list[int]:
        return [*(d for d in range(self.ndim) if d != self.axis), self.axis]

    @property
    def _inner_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[d] for d in self._axis_last)

    @cached_property
    def _is_interleaved(self) -> bool:
        tile = self.scheme.block_size, blocks.INTERLEAVED_LINES
        if not self.scheme.block_scale or self.tile != tile:
            return False
        order = blocks.in_interleaved_lines(self._inner_shape, self.scheme)
        return self.scale_layout.permute(*self._axis_last) == order.scale_layout

    def _order_for(self, inner_shape: Sequence[int]) -> Order:
        """The order of the same kind (rows, tiles or interleaved) for another shape."""
        if not self.tile or len(inner_shape) < 2:
            return blocks.in_rows(inner_shape, self.scheme)
        if self._is_interleaved:
            return blocks.in_interleaved_lines(inner_shape, self.scheme)
        return blocks.in_tiles(inner_shape, self.tile, self.scheme)

    def _blocks(self) -> Blocks:
        if self.device != "cpu":
            raise DeviceError(
                "layoutalg computes on the host, and this tensor is on the GPU; "
                "call .to('cpu') first, or use refkernels.dequantize or refkernels.matmul"
            )
        order = self._axis_last
        layout, scale_layout = self.layout.permute(*order), self.scale_layout.permute(*order)
        return Blocks(self.packed, layout, self.scales, scale_layout, self.scheme)

    def _factor(self, box: Box) -> Any:
        """The tensor scale of each line in the box."""
        if self.tensor_scale.ndim == 0:
            return self.tensor_scale
        by_line = self.tensor_scale.transpose(self._axis_last)
        return np.broadcast_to(by_line, (*self._inner_shape[:-1], 1))[box[:-1]]

    def _copy_in_order(self, order: Order) -> QuantizedTensor:
        source, moved = self._blocks(), order.allocate()
        source.copy_to(moved, blocks.block_ranges(self._inner_shape, self.scheme))
        return build_tensor(moved, self.shape, self.axis, self.tensor_scale, self.divides)


def build_tensor(
    stored: Blocks, shape: tuple[int, ...], axis: int, tensor_scale: Any, divides: bool = False
) -> QuantizedTensor:
    """Make a tensor from stored blocks. Their last dim becomes its `axis`."""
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
        scheme_name=stored.scheme.name,
    )


def interleave_lines(q: QuantizedTensor) -> QuantizedTensor:
    """The same values in interleaved order, which `blocks.in_interleaved_lines` describes."""
    if q._is_interleaved:
        return q
    return q._copy_in_order(blocks.in_interleaved_lines(q._inner_shape, q.scheme))


def copy_tensor_scale(factor: NDArray[np.float32]) -> NDArray[np.float32]:
    """Copy a tensor scale. A single number loses its dims."""
    return np.array(factor.reshape(()) if factor.size == 1 else factor)


def permute_dims(q: QuantizedTensor, order: list[int]) -> QuantizedTensor:
    """A view with dim `order[i]` as dim `i`."""
    return replace(
        q,
        shape=tuple(q.shape[d] for d in order),
        axis=order.index(q.axis),
        layout=q.layout.permute(*order),
        scale_layout=q.scale_layout.permute(*order),
        tensor_scale=q.tensor_scale.transpose(order) if q.tensor_scale.ndim else q.tensor_scale,
    )


def decode_strips(
    q: QuantizedTensor, matrix: tuple[int, ...], values: int
) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    """Decode one matrix of a tensor whose axis is last, about `values` at a time in whole lines."""
    stored = q._blocks()
    (lines, k), whole_line = q.shape[-2:], in_blocks(q.shape, q.scheme)[-1]
    for (part,) in boxes((lines,), max(values // max(k, 1), 1)):
        box = (*(slice(i, i + 1) for i in matrix), part, slice(0, whole_line))
        strip = np.empty((part.stop - part.start, k), np.float32)
        stored.values(box, q._factor(box), q.divides, strip)
        yield part, strip

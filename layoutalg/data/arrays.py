"""Layouts and real arrays: strides in both directions, and moving data between layouts."""

from math import gcd, prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from layoutalg import witness
from layoutalg.addresses.links import hull
from layoutalg.addresses.search import find_stray
from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Layout, bounds, flat, merge_fragments, require_plain
from layoutalg.operations.views import reshape
from layoutalg.strided.boxes import boxes, coordinates
from layoutalg.swizzle import AnyLayout, Swizzled, check_value_bits, links_of, split_swizzle

_BOX_VALUES = 2**15
_CACHE_LINE = 64
_PASS_BYTES = 2**18
_MAX_PASSES = 64
_MAX_ITEM_BYTES = 4096

_Step = tuple[int, int, int]  # an extent, and its strides in the source and the target, in bits
_Starts = tuple[int, int]  # the first value's bit in the source and the target


def from_array(array: Any, *, within: Any = None) -> Layout:
    """The layout of a NumPy or CuPy array, in elements.

    Offsets count from its first element, or from that of `within`, the buffer that it is a view of.

    >>> buffer = np.zeros((4, 6))
    >>> from_array(buffer[::-1, 2:], within=buffer)
    Layout([[(4, -6)], [(4, 1)]], base=20)
    """
    for given in (array, *([] if within is None else [within])):
        if not all(hasattr(given, name) for name in ("shape", "strides", "dtype")):
            raise LayoutError(f"expected a NumPy or CuPy array, not a {type(given).__name__}")
    if within is not None and not (within.flags.c_contiguous or within.flags.f_contiguous):
        raise LayoutError("within= is a buffer, so it must be contiguous")
    size = array.dtype.itemsize
    base = 0 if within is None else _address(array) - _address(within)
    moving = [s for extent, s in zip(array.shape, array.strides, strict=True) if extent > 1]
    if size == 0 or any(stride % size for stride in (base, *moving)):
        raise LayoutError(
            f"strides {array.strides} from byte {base} are not whole {size}-byte elements"
        )
    layout = Layout.from_physical(
        array.shape, [s // size for s in array.strides], base=base // size
    )
    if within is not None and layout.size:
        low, high = bounds(layout)
        if low < 0 or (high + 1) * size > within.nbytes:
            raise LayoutError("the array does not lie within that buffer")
    return layout


def to_strides(layout: Layout, itemsize: int) -> tuple[int, ...]:
    """The strides in bytes that NumPy and CuPy take. The array starts at element `layout.base`.

    >>> to_strides(Layout([[(2, 12), (2, 6)], [(6, 1)]]), 4)
    (24, 4)
    """
    size, strides = integer(itemsize, "itemsize", least=1), []
    for d, stated in enumerate(require_plain(layout).dims):
        dim = stated if len(stated) == 1 else merge_fragments(stated)
        if len(dim) > 1:
            raise LayoutError(
                f"dim {d} is tiled as {list(dim)}, and an array has one stride for it"
            )
        strides.append(dim[0][1] * size)
    return tuple(strides)


def relayout(
    array: NDArray[Any], src: AnyLayout, dst: AnyLayout, *, value_bits: int | None = None
) -> NDArray[Any]:
    """A new flat buffer that holds under `dst` what `array` holds under `src`, with zeros in gaps.

    The array is the buffer, so it must be C-contiguous. With `value_bits` of 1, 2 or 4, values
    are packed in the array's integers, the first in the lowest bits.

    >>> relayout(np.arange(6), Layout.row_major((2, 3)), Layout.row_major((3, 2)).T)
    array([0, 3, 1, 4, 2, 5])
    """
    bits = _check_relayout(array, src, dst, value_bits)
    source = array.reshape(-1)
    needed = span(src, "src", 8 * source.nbytes // bits)
    if needed * bits > 8 * source.nbytes:
        raise LayoutError(
            f"src spans at least {needed} values, and the array has {8 * source.nbytes // bits}"
        )
    items = -(-span(dst, "dst") * bits // (8 * source.itemsize))
    target = aligned_zeros((items,), source.dtype)
    copy_values(source, target, src, dst, bits)
    return target


def copy_values(
    source: NDArray[Any], target: NDArray[Any], src: AnyLayout, dst: AnyLayout, bits: int
) -> None:
    """Copy between flat buffers, whose layouts the caller has checked. `target` starts as zeros."""
    if dst.size and not _copy_strided(source, target, src, dst, bits):
        _copy_by_boxes(source, target, src, dst, bits)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Zeros that start on a cache line, so that no vector load straddles two. NumPy's do not."""
    size = prod(shape) * dtype.itemsize
    room = np.zeros(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, room, -_address(room) % _CACHE_LINE)


def _address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def _check_relayout(
    array: NDArray[Any], src: AnyLayout, dst: AnyLayout, value_bits: int | None
) -> int:
    """Check the arguments of `relayout`, and return the bits of one value."""
    if not isinstance(array, np.ndarray) or array.dtype.hasobject or not array.itemsize:
        raise LayoutError(f"relayout moves a NumPy array of plain values, not {array!r:.60}")
    check_buffer(array, "the array")
    if split_swizzle(src)[0].shape != split_swizzle(dst)[0].shape:
        raise LayoutError(f"src has shape {src.shape} and dst has shape {dst.shape}")
    if clash := witness.collision(dst):
        raise LayoutError(
            f"dst stores {clash[0]} and {clash[1]} at one offset, so one would be lost"
        )
    whole = 8 * array.itemsize
    bits = whole if value_bits is None else integer(value_bits, "value_bits")
    packs = array.dtype.kind in "iu" and array.dtype.isnative
    if bits != whole and not (packs and bits in (1, 2, 4)):
        raise LayoutError(
            f"value_bits={bits} does not suit {array.dtype}: it is {whole}, "
            "or 1, 2 or 4 for values packed in integers"
        )
    check_value_bits(src, bits)
    check_value_bits(dst, bits)
    return bits


def check_buffer(array: Any, name: str) -> None:
    if not array.flags.c_contiguous:
        raise LayoutError(
            f"{name} is not C-contiguous, so offsets could count its memory or its elements; "
            "pass the buffer that it is a view of, or its .ravel()"
        )


def span(layout: AnyLayout, name: str, room: int | None = None) -> int:
    """One more than the highest offset, or a lower bound of that which is already past `room`."""
    strided, swizzle = split_swizzle(layout)
    if layout.size == 0:
        return 0
    low, high = hull(*links_of(layout))
    if low < 0 and (at := find_stray(*links_of(layout), high + 1)) is not None:
        low = layout.offset(*at)
        mend = "" if swizzle else f"; give it a base of {strided.base - low}"
        raise LayoutError(f"{name} reaches offset {low}{mend}")
    if swizzle is None:
        return bounds(strided)[1] + 1
    if room is not None and (at := find_stray(*links_of(layout), room)) is not None:
        return int(layout.offset(*at)) + 1
    if high < layout.size and witness.collision(layout) is None:
        return high + 1
    parts = boxes(layout.shape, _BOX_VALUES)
    return max(int(np.max(layout.offset(*coordinates(box)))) for box in parts) + 1


def _list_steps(src: AnyLayout, dst: AnyLayout, bits: int) -> list[_Step] | None:
    """Both layouts over one list of extents, or None unless both are plain and their tiles nest."""
    if isinstance(src, Swizzled) or isinstance(dst, Swizzled):
        return None
    try:
        taken = flat(reshape(src, [extent for extent, _ in merge_fragments(flat(dst))]))
    except LayoutError:
        return None
    put = flat(reshape(dst, [extent for extent, _ in taken]))
    steps = [(e, f * bits, t * bits) for (e, f), (_, t) in zip(taken, put, strict=True) if e > 1]
    return sorted(steps, key=lambda step: -abs(step[2]))


def _copy_strided(
    source: NDArray[Any], target: NDArray[Any], src: AnyLayout, dst: AnyLayout, bits: int
) -> bool:
    """Copy as one strided assignment whose items are the runs that both layouts keep together."""
    steps, run = _list_steps(src, dst, bits), bits
    if steps is None:
        return False
    while steps and steps[-1][1:] == (run, run):
        run *= steps.pop()[0]
    starts = links_of(src)[0].base * bits, links_of(dst)[0].base * bits
    if any(count % 8 for count in (run, *starts, *(s for step in steps for s in step[1:]))):
        return _copy_inside_bytes(source, target, [*steps, (run // bits, bits, bits)], starts, bits)
    size = run // 8
    item = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}" if size <= _MAX_ITEM_BYTES else "u1"
    taken, put = _view_bytes(source, target, [*steps, (size, 8, 8)], starts)
    put.view(item)[...] = taken.view(item)
    return True


def _copy_inside_bytes(
    source: NDArray[Any], target: NDArray[Any], steps: list[_Step], starts: _Starts, bits: int
) -> bool:
    """Copy values that change their place in a byte: one strided pass for each pair of places."""
    passes, whole = [starts], []
    for extent, from_stride, to_stride in steps:
        period = min(8 // gcd(8, from_stride, to_stride), extent)
        if extent % period or len(passes) * period > _MAX_PASSES:
            return False
        passes = [
            (f + i * from_stride, t + i * to_stride) for f, t in passes for i in range(period)
        ]
        whole.append((extent // period, from_stride * period, to_stride * period))
    for from_bit, to_bit in passes:
        taken, put = _view_bytes(source, target, whole, (from_bit, to_bit))
        for box in boxes(taken.shape, _PASS_BYTES):
            put[box] |= (taken[box] >> from_bit % 8 & (1 << bits) - 1) << to_bit % 8
    return True


def _view_bytes(
    source: NDArray[Any], target: NDArray[Any], steps: list[_Step], starts: _Starts
) -> list[NDArray[Any]]:
    """The bytes of each buffer that the steps go through."""
    shape, *strides = zip(*steps, strict=True)
    return [
        as_strided(buffer.view(np.uint8)[start // 8 :], shape, [stride // 8 for stride in own])
        for buffer, start, own in zip((source, target), starts, strides, strict=True)
    ]


def _copy_by_boxes(
    source: NDArray[Any], target: NDArray[Any], src: AnyLayout, dst: AnyLayout, bits: int
) -> None:
    """Copy through the offsets of one small box at a time."""
    for box in boxes(src.shape, _BOX_VALUES):
        at = coordinates(box)
        taken, put = np.ravel(src.offset(*at)), np.ravel(dst.offset(*at))
        if bits >= 8:
            target[put] = source[taken]
            continue
        taken, put = taken * bits, put * bits
        values = source.view(np.uint8)[taken >> 3] >> (taken & 7) & (1 << bits) - 1
        np.add.at(target.view(np.uint8), put >> 3, (values << (put & 7)).astype(np.uint8))

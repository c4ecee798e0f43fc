"""Triton's linear layouts: the coordinate that each bit of a register, lane or warp adds."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from layoutalg.addresses.linear import Linear, Span, linear_of
from layoutalg.errors import LayoutError, integer, integers
from layoutalg.layout import Layout, unravel
from layoutalg.operations.chains import layout_of
from layoutalg.swizzle import AnyLayout, links_of, split_swizzle

_LANE_BITS = 5
_MAX_BASES = 60
_OF_THREADS = ("lane_bases", "warp_bases", "block_bases")
_FIELDS = ("reg_bases", *_OF_THREADS, "offset_bases", "shape")


def from_triton(
    bases: Any, shape: Sequence[int] | None = None, *, value_bits: int = 8
) -> AnyLayout:
    """Read Triton's lists of bases: one of Gluon's linear layouts, or a dict of its fields.

    `reg_bases`, `lane_bases`, `warp_bases` and `block_bases` give a thread-value layout over a
    tensor of `shape`. `offset_bases` give the layout of a tensor in shared memory. `shape` defaults
    to the one stated with the bases, or else to the least that holds them. If the result needs a
    swizzle, its values have `value_bits`.

    >>> from_triton({"reg_bases": [[0, 1]], "lane_bases": [[0, 2], [1, 0], [2, 0]]})
    Layout([[(8, 2)], [(2, 1)]])
    >>> from_triton({"offset_bases": [[0, 1], [1, 1]]}).offsets()
    array([[0, 1],
           [3, 2]])
    """
    fields = bases if isinstance(bases, Mapping) else getattr(bases, "__dict__", {})
    unknown = isinstance(bases, Mapping) and fields.keys() - {*_FIELDS, "alignment"}
    shared, distributed = "offset_bases" in fields, {"reg_bases", "lane_bases"} & fields.keys()
    if unknown or shared == bool(distributed) or "interval_padding_pairs" in fields:
        raise LayoutError(
            f"expected reg_bases and {', '.join(_OF_THREADS)}, or else offset_bases, as Triton's "
            f"to_linear_layout gives them, not {bases!r:.80}"
        )
    first, *rest = ("offset_bases", "block_bases") if shared else ("reg_bases", *_OF_THREADS)
    listed = [_read_bases(fields, name) for name in (first, *rest)]
    every = [basis for some in listed for basis in some]
    if len(every) > _MAX_BASES:
        raise LayoutError(f"there are {len(every)} bases, and the limit is {_MAX_BASES}")
    stated = fields.get("shape") if shape is None else shape
    if stated is None:
        stated = [1 << max(along).bit_length() for along in zip(*every, strict=False)]
    rows = Layout.row_major(_check_powers_of_two(stated))
    for basis in every:
        if len(basis) != rows.ndim or any(map(int.__ge__, basis, rows.shape)):
            raise LayoutError(f"the basis {list(basis)} is no coordinate of shape {rows.shape}")
    linear = Linear(tuple(rows.offset(*basis) for basis in every))
    if not shared:
        values = len(listed[0])
        return layout_of(linear, [1 << len(every) - values, 1 << values], value_bits)
    if 1 << len(every) != rows.size or Span(linear.columns).kernel:
        raise LayoutError(f"the offset bases do not reach each element of shape {rows.shape} once")
    return layout_of(linear.left_inverse(), rows.shape, value_bits)


def to_triton(
    layout: AnyLayout, shape: Sequence[int] | None = None, *, blocks: int = 1
) -> dict[str, Any]:
    """Write a layout as Triton's lists of bases, which `from_triton` reads back.

    With `shape`, `layout` is a thread-value layout over a tensor of that shape, whose threads are
    those of `blocks` blocks. The result is the arguments of Gluon's `DistributedLinearLayout`.
    Without, `layout` stores a tensor, and the result is the arguments of `SharedLinearLayout`.

    >>> from layoutalg import atoms
    >>> bases = to_triton(atoms.MMA_M16N8_C, (16, 8))
    >>> bases["reg_bases"], bases["lane_bases"]
    ([[0, 1], [8, 0]], [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]])
    """
    _check_powers_of_two(split_swizzle(layout)[0].shape)
    linear = linear_of(*links_of(layout))
    if linear is None or linear.constant:
        raise LayoutError(
            f"{layout} is not linear in bits, as Triton's layouts are: its first offset must be 0, "
            "and its strides must add up with no carry"
        )
    if shape is None:
        if linear.width != len(linear.columns) or Span(linear.columns).kernel:
            raise LayoutError(
                f"{layout} is not contiguous, as a layout of shared memory in Triton is; "
                "for a thread-value layout, give the tensor's shape"
            )
        inverse = linear.left_inverse().columns
        return {"offset_bases": [list(unravel(index, layout.shape)) for index in inverse]}
    extents = _check_powers_of_two(shape)
    if layout.ndim != 2 or 1 << linear.width > prod(extents):
        raise LayoutError(f"{layout} is not a thread-value layout over shape {extents}")
    threads, values = layout.shape
    if integer(blocks, "blocks", least=1) > 1 and threads % (blocks << _LANE_BITS):
        raise LayoutError(f"{threads} threads are not {blocks} blocks of whole warps")
    every = [list(unravel(column, extents)) for column in linear.columns]
    lanes, first_block = values.bit_length() - 1, len(every) - (int(blocks).bit_length() - 1)
    return {
        "reg_bases": every[:lanes],
        "lane_bases": every[lanes : lanes + _LANE_BITS],
        "warp_bases": every[lanes + _LANE_BITS : first_block],
        "block_bases": every[first_block:],
        "shape": list(extents),
    }


def _read_bases(fields: Mapping[str, Any], name: str) -> list[tuple[int, ...]]:
    try:
        return [integers(basis, f"an entry of {name}", least=0) for basis in fields.get(name, ())]
    except TypeError:
        raise LayoutError(f"{name} is a list of coordinates, not {fields[name]!r:.60}") from None


def _check_powers_of_two(shape: Sequence[int]) -> tuple[int, ...]:
    extents = integers(shape, "an extent", least=0)
    if any(extent.bit_count() != 1 for extent in extents):
        raise LayoutError(f"Triton's extents are powers of two, and the shape is {extents}")
    return extents

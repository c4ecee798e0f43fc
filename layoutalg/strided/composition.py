"""Composing two layouts that have no swizzle."""

from layoutalg.errors import LayoutError
from layoutalg.strided.fitting import fit_offsets
from layoutalg.strided.fragments import (
    MAX_ENUMERATED,
    Dim,
    Parts,
    Strided,
    bounds,
    broadcast_zero,
    check_int64,
    extent_of,
    flat,
    format_layout,
    list_offsets,
    merge_fragments,
    offset_along,
    shape_of,
)


def compose_strided(a: Strided, b: Strided) -> tuple[tuple[Dim, ...], int]:
    """The dims and base of `a` read through `b`, whose offsets are flat indices of `a`."""
    outer, dims = merge_fragments(flat(a)), tuple(map(merge_fragments, b.dims))
    if ((0, 0),) in dims:
        return broadcast_zero(shape_of(b))
    low, high = bounds(b)
    if low < 0 or high >= extent_of(outer):
        raise LayoutError(
            f"cannot compose: {format_layout(b)} gives indices {low} to {high}, "
            f"and {format_layout(a)} has {extent_of(outer)} elements"
        )
    additive = _compose_without_carries(outer[::-1], a.base, dims, low)
    if additive is not None:
        return additive
    # Carries can cancel, so only the offsets themselves can show that there is no layout.
    both, size = f"{format_layout(a)} composed with {format_layout(b)}", extent_of(flat(b))
    if size > MAX_ENUMERATED:
        raise LayoutError(
            f"found no layout for {both}: its indices carry between fragments, "
            f"and {size} elements are too many to list (the limit is {MAX_ENUMERATED})"
        )
    check_int64(Parts((outer,), a.base))
    return fit_offsets(a.base + offset_along(outer, list_offsets(b)), both)


def _compose_without_carries(
    radices: Dim, base: int, dims: tuple[Dim, ...], low: int
) -> tuple[tuple[Dim, ...], int] | None:
    """Write every index as digits over `radices`. If none carries, the outer layout is additive.

    The cost does not depend on the number of elements.
    """
    room = []  # how much more each digit can take
    for radix, weight in radices:
        low, digit = divmod(low, radix)
        room.append(radix - 1 - digit)
        base += digit * weight
    composed = []
    for dim in dims:
        pieces = []
        for extent, stride in reversed(dim):
            step = abs(stride)
            while extent > 1:
                # Take as many steps as one digit of the result can without a carry.
                count, moved, rest, digits = extent, 0, step, []
                for j, (radix, weight) in enumerate(radices):
                    rest, digit = divmod(rest, radix)
                    if digit:
                        digits.append((j, digit))
                        moved += digit * weight
                        if (count - 1) * digit >= radix:
                            count = (radix - 1) // digit + 1
                if extent % count:
                    return None
                for j, digit in digits:
                    room[j] -= (count - 1) * digit
                if stride < 0:  # `low` lies at this fragment's last digit: walk back from there
                    base, moved = base + (count - 1) * moved, -moved
                pieces.append((count, moved))
                extent, step = extent // count, step * count
        composed.append(merge_fragments(reversed(pieces)))
    return (tuple(composed), base) if min(room) >= 0 else None

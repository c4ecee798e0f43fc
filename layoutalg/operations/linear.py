"""Writing a linear map on bits as a layout, with the swizzles that it needs."""

from collections.abc import Iterable, Sequence
from itertools import islice

from layoutalg.addresses.linear import Linear
from layoutalg.addresses.links import Link, Swizzle
from layoutalg.layout import Layout, merge_fragments
from layoutalg.swizzle import AnyLayout, attach_links

Flip = tuple[int, int]
"""A `(source, target)` pair of bits: the target is XORed with the source."""


def layout_of(linear: Linear, shape: Sequence[int], value_bits: int) -> AnyLayout:
    """Write the map as a layout of this shape. The result is plain if any plain layout will do."""
    columns, base = list(linear.columns), linear.constant
    links: list[Link] = []
    if not linear.is_additive:
        (*columns, base), flips = _eliminate(linear)
        links += swizzles_of(reversed(flips), value_bits)
        if (spare := Linear(tuple(columns)).width - linear.width) > 0:
            links.append(Layout([[(1 << spare, 0), (1 << linear.width, 1)]]))
    fragments = ((2, (base ^ column) - base) for column in reversed(columns))
    dims = [merge_fragments(islice(fragments, extent.bit_length() - 1)) for extent in shape]
    return attach_links(Layout(dims, base=base), links, value_bits)


def swizzles_of(flips: Iterable[Flip], value_bits: int) -> list[Swizzle]:
    """Swizzles that make these flips in this order. Flips of neighbouring bits share one."""
    groups: list[list[Flip]] = []
    for source, target in flips:
        home = None
        for group in reversed(groups):
            if any(source == t or target == s for s, t in group):
                break  # the order of these two matters
            (first, low), (last, high) = min(group), max(group)
            if (source, target) in ((first - 1, low - 1), (last + 1, high + 1)):
                home = group
                break
        if home is None:
            groups.append(home := [])
        home.append((source, target))
    return [
        Swizzle(len(group), min(min(group)), group[0][0] - group[0][1], unit_bits=value_bits)
        for group in groups
    ]


def _eliminate(linear: Linear) -> tuple[list[int], list[Flip]]:
    """Find flips that leave each column one bit. Returns the flipped columns and constant too.

    A column that is an XOR of others gets a spare bit above the rest, which must then be dropped.
    """
    values, flips, taken, spare = [*linear.columns, linear.constant], [], 0, linear.width
    for j in sorted(range(len(values) - 1), key=lambda j: (values[j].bit_count(), values[j])):
        if values[j] == 0:
            continue
        if values[j] & ~taken == 0:
            values[j], spare = values[j] | 1 << spare, spare + 1
        source = (values[j] & ~taken).bit_length() - 1
        taken |= 1 << source
        targets = values[j] ^ 1 << source
        flips += [(source, bit) for bit in range(targets.bit_length()) if targets >> bit & 1]
        values = [value ^ targets if value >> source & 1 else value for value in values]
    return values, flips

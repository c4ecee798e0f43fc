"""Operations on swizzled layouts that do more than rename coordinates.

A swizzled layout is a strided one and then a chain of links. Composing joins two chains, and
inverting runs one backwards. The result is then shortened as far as it will go, and over
powers of two written afresh from its linear map on bits.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from math import lcm

import numpy as np

from layoutalg import witness
from layoutalg.addresses.linear import Linear, Span, linear_of
from layoutalg.addresses.links import Link, hull, moves_nothing, only_swizzles, period_of
from layoutalg.errors import LayoutError
from layoutalg.layout import (
    MAX_ENUMERATED,
    Layout,
    bounds,
    extent_of,
    flat,
    merge_fragments,
    wrap_parts,
)
from layoutalg.operations.views import coalesce, merge, resize
from layoutalg.proofs.properties import widest_vector
from layoutalg.strided.composition import compose_strided
from layoutalg.strided.fragments import fit_offsets
from layoutalg.swizzle import (
    AnyLayout,
    P,
    Swizzle,
    Swizzled,
    attach_links,
    change_strided,
    links_of,
    split_swizzle,
)

Flip = tuple[int, int]
"""A `(source, target)` pair of bits: the target is XORed with the source."""


def reverse_links(a: Swizzled, invert: Callable[[Layout], Layout]) -> tuple[Layout, list[Link]]:
    """A layout of all the offsets up to `a`'s highest, and links that undo `a`, last link first.

    An offset that `a` does not reach may fall outside the domain of one of those links.
    """
    strided, links = links_of(a)
    offsets, undone = Layout([[(max(hull(strided, links)[1] + 1, 0), 1)]]), list[Link]()
    for link in (*reversed(links), strided):
        if isinstance(link, Layout):
            link = _extend_line(invert(link), hull(offsets, undone)[1] + 1)
        undone.append(link)
    return offsets, undone


def add_layouts(high: Layout, low: P) -> P:
    """The layout with `high`'s dims and then `low`'s, whose offset is the sum of theirs."""
    strided, links = links_of(low)[0], list(links_of(low)[1])
    if isinstance(low, Layout) or not (split_swizzle(low)[1] and high.size):
        return Layout(high.dims + strided.dims, base=high.base + strided.base)
    # Carry high's index past the swizzles, in whole periods above all that they see.
    if isinstance(links[-1], Swizzle):
        links.append(Layout([[(hull(strided, links)[1] + 1, 1)]]))
    above, room, lifted = high, 0, list[Link]()
    for link in reversed(links):
        if isinstance(link, Layout):
            own = _extend_line(link, link.size, multiple_of=period_of(links))
            link, room = Layout([flat(above) + flat(own)], base=above.base + own.base), own.size
            above = Layout([[(high.size, room)]])
        lifted.insert(0, link)
    carried = Layout.row_major((*high.shape, room)).dims[:-1]
    return simplify_links(Layout(carried + strided.dims, base=strided.base), lifted, low.value_bits)


def simplify_links(strided: Layout, links: Sequence[Link], value_bits: int) -> AnyLayout:
    """The same addresses with as few links as can be found. With none, the layout is plain."""
    if strided.size == 0:
        return strided
    kept: list[Link] = []
    for link in links:
        strided = _append_link(strided, kept, link)
    results = [attach_links(coalesce(strided), kept, value_bits)]
    if kept and (found := linear_of(*links_of(results[0]))):
        with suppress(LayoutError):  # past the bits that a swizzle reaches
            results.insert(0, layout_of(found, strided.shape, value_bits))
    return min(results, key=lambda r: (not only_swizzles(links_of(r)[1]), len(links_of(r)[1])))


def unswizzle_offsets(a: AnyLayout) -> Layout:
    """A plain layout with `a`'s offsets in some order, which is all that a complement needs."""
    strided, links = links_of(a)
    if not (links and a.size):
        return strided
    once = change_strided(
        a, lambda x: Layout([[(e if s else 1, s) for e, s in flat(x)]], base=x.base)
    )
    if witness.collision(once):
        raise LayoutError(f"{a} has no complement: it overlaps itself, and not by a stride of 0")
    if found := linear_of(*links_of(once)):
        span = Span(found.columns)
        vectors = [vector for vector, _ in span.basis]
        least = tuple(Span(vectors[i + 1 :]).reduce(v)[0] for i, v in enumerate(vectors))
        if Linear(least).is_additive:
            rising = Linear(least[::-1], span.reduce(found.constant)[0])
            return links_of(layout_of(rising, [once.size], 8))[0]
    low, high = hull(strided, links)
    if high - low + 1 == once.size:
        return Layout([[(once.size, 1)]], base=low)
    if only_swizzles(links) and _fills_whole_periods(links_of(once)[0], period_of(links)):
        return strided
    if once.size > MAX_ENUMERATED:
        raise LayoutError(f"found no complement of {a}, which has too many offsets to list")
    try:
        return wrap_parts(*fit_offsets(np.sort(once.offsets()), "the sorted offsets"))
    except LayoutError:
        raise LayoutError(f"{a} has no complement: no strides give its offsets") from None


def _fills_whole_periods(layout: Layout, period: int) -> bool:
    """Whether the offsets make up whole, aligned runs of `period`, in any order."""
    fragments = sorted(((e, abs(s)) for e, s in flat(layout)), key=lambda f: -f[1])
    return widest_vector(Layout([fragments], base=bounds(layout)[0])) % period == 0


def _append_link(strided: Layout, kept: list[Link], link: Link) -> Layout:
    """Add a link to `kept`, or fold it into what comes before. Returns the new strided part."""
    if isinstance(link, Swizzle):
        last = kept[-1] if kept else None
        if isinstance(last, Swizzle) and replace(last, unit_bits=link.unit_bits) == link:
            kept.pop()
        elif not moves_nothing(link, hull(strided, kept)[1]):
            kept.append(link)
        return strided
    link = coalesce(merge(link))
    if link.base == 0 and link.dims[0][0] in ((link.size, 1), (1, 0)):
        return strided
    with suppress(LayoutError):
        if kept and isinstance(kept[-1], Layout):
            both = wrap_parts(*compose_strided(link, kept[-1]))
            del kept[-1]
            return _append_link(strided, kept, both)
        # A layout that only moves whole periods can act before the swizzles as well as after.
        moves_periods = widest_vector(link) % period_of(kept) == 0 and bounds(link)[0] >= 0
        if not kept or (only_swizzles(kept) and moves_periods):
            return wrap_parts(*compose_strided(link, strided))
    kept.append(link)
    return strided


def _extend_line(line: Layout, size: int, *, multiple_of: int = 1) -> Layout:
    """A 1-D layout with its coarsest fragment continued to at least `size` elements."""
    step = lcm(extent_of(merge_fragments(flat(line))[1:]), multiple_of)
    return resize(line, [-(-max(size, line.size) // step) * step])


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

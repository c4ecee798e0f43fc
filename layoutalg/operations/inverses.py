"""Complements and inverses. Each takes a layout as a function of its row-major flat index."""

from collections.abc import Iterator
from itertools import islice, zip_longest

import numpy as np

from layoutalg import witness
from layoutalg.addresses.linear import linear_of
from layoutalg.addresses.links import Link, apply_links, hull
from layoutalg.addresses.search import find_stray
from layoutalg.errors import LayoutError, integer
from layoutalg.layout import (
    MAX_ENUMERATED,
    Fragment,
    Layout,
    bounds,
    flat,
    merge_fragments,
    require_plain,
    wrap_parts,
)
from layoutalg.operations.chains import layout_of, reverse_links, simplify_links, unswizzle_offsets
from layoutalg.operations.views import merge
from layoutalg.proofs.properties import coordinate_at
from layoutalg.strided.fragments import fit_offsets
from layoutalg.swizzle import AnyLayout, P, Swizzle, Swizzled, links_of, split_swizzle

LEFT_INVERSE_BUDGET = 2000
"""The most lists of extents that `left_inverse` tries."""

_TRIED_AT_ONCE = 2**12


def complement(a: AnyLayout, size: int = 1) -> Layout:
    """The increasing 1-D layout `c` that fills in around `a`.

    The sums `a(i) + c(j)` are the offsets from 0 to N - 1 once each, for the least such N >= size.
    An offset that `a` repeats through a stride of 0 counts once.

    >>> complement(Layout([[(4, 2)]]), 24)
    Layout([[(3, 8), (2, 1)]])
    """
    if isinstance(a, Swizzled):
        a = unswizzle_offsets(a)
    covered, low, finest_first = 1, require_plain(a).base, []
    for stride, extent, signed in sorted(
        [(abs(s), e, s) for e, s in flat(a) if e != 1 and (s or not e)]
    ):
        gap, rest = divmod(stride, covered)
        if rest or not gap or not extent:
            raise LayoutError(
                f"{a} has no complement: {_explain_no_complement(a, stride, covered)}"
            )
        if gap > 1:
            finest_first.append((gap, covered))
        if signed < 0:
            low += (extent - 1) * signed
        covered = stride * extent
    copies = -(-integer(size, "size", least=0) // covered)
    if copies > 1:
        finest_first.append((copies, covered))
    return wrap_parts((tuple(reversed(finest_first)) or ((1, 0),),), -low)


def right_inverse(a: P) -> P:
    """The 1-D layout `r` with `a(r(i)) == i`.

    If `a` is injective, `r.size` is the first offset from 0 that `a` does not reach. Otherwise
    `r` may stop sooner. Where `a` has negative offsets too, no layout may reach that far.

    >>> right_inverse(Layout([[(2, 1)], [(3, 2)]]))
    Layout([[(3, 1), (2, 3)]])
    """
    if isinstance(a, Swizzled) and a.size:
        return _find_swizzled_right_inverse(a)
    a = split_swizzle(a)[0]
    low = bounds(a)[0]
    if a.size == 0 or low > 0:
        return Layout([[(0, 0)]])
    if low < 0:  # offset 0 may lie anywhere
        if a.size > MAX_ENUMERATED:
            raise LayoutError(f"undecided: {a} has negative offsets, and too many to list")
        reached, where = np.unique(a.offsets(), return_index=True)
        reached, where = reached[reached >= 0], where[reached >= 0]
        where = where[reached == np.arange(len(reached))]
        try:
            return wrap_parts(*fit_offsets(where, f"the right inverse of {a}"))
        except LayoutError:
            if witness.collision(a) is None:
                raise
            return Layout([[(1, 0)]], base=int(where[0]))
    rising, first = _list_rising_fragments(a)
    covered, finest_first = 1, []
    for stride, extent, weight in sorted(rising, key=lambda entry: (entry[0], -entry[1])):
        if stride == covered:
            finest_first.append((extent, weight))
            covered *= extent
    return Layout([merge_fragments(reversed(finest_first))], base=first)


def left_inverse(a: P) -> P:
    """A 1-D layout `r` with `r(a(i)) == i`. Its values in the gaps of `a` mean nothing.

    >>> left_inverse(Layout([[(2, 3), (2, 1)]]))
    Layout([[(2, 2), (3, 1)]])
    """
    low, high = hull(*links_of(a))
    if a.size == 0:
        return Layout([[(0, 0)]])
    if low < 0 and (at := find_stray(*links_of(a), high + 1)) is not None:
        raise LayoutError(f"{a} has no left inverse: its offset {a.offset(*at)} cannot be an index")
    if clash := witness.collision(a):
        raise LayoutError(f"{a} has no left inverse: {clash[0]} and {clash[1]} share an offset")
    if isinstance(a, Swizzled):
        return _find_swizzled_left_inverse(a)
    rising, first = _list_rising_fragments(a)
    counts = [extent - 1 for _, extent, _ in rising]
    splits = _find_radices([stride for stride, _, _ in rising], counts, low)
    for radices, digits in islice(splits, LEFT_INVERSE_BUDGET):
        # With no carries `r` is additive, so it only has to send each stride to its weight.
        strides = _solve(digits, [weight for _, _, weight in rising])
        if strides is not None:
            fragments: list[Fragment] = []
            rest = high
            for radix, stride in zip_longest(radices, strides):
                fragments.insert(0, (radix or rest + 1, stride))
                rest //= fragments[0][0]
            from_zero = Layout([merge_fragments(fragments)])
            return Layout(from_zero.dims, base=first - from_zero.offset(low))
    raise LayoutError(
        f"found no left inverse of {a}: under all the extents tried, its strides and base carry "
        "from one digit into the next. coordinate_at inverts one offset at a time"
    )


def _find_swizzled_left_inverse(a: Swizzled) -> AnyLayout:
    if found := linear_of(*links_of(a)):
        inverse = found.left_inverse()
        return layout_of(inverse, [1 << len(inverse.columns)], a.value_bits)
    try:
        undone = Swizzled(*reverse_links(a, left_inverse), value_bits=a.value_bits)
    except LayoutError as error:
        raise LayoutError(
            f"found no left inverse of {a}: underneath the swizzle, {error}"
        ) from None
    return simplify_links(*links_of(undone), a.value_bits)


def _find_swizzled_right_inverse(a: Swizzled) -> AnyLayout:
    if found := linear_of(*links_of(a)):
        inverse = found.right_inverse()
        if inverse is None:
            return Layout([[(0, 0)]])
        return layout_of(inverse, [1 << len(inverse.columns)], a.value_bits)

    def invert_part(part: Layout) -> Layout:
        try:
            return left_inverse(part)  # which also reaches offsets that a swizzle moves into gaps
        except LayoutError:
            some = right_inverse(part)
            return some if some.size else Layout([[(1, 0)]])

    # The inverse is sure to be right for the whole periods that the strides reach. Try the rest.
    strided, links = links_of(a)
    size = right_inverse(strided).size
    for link in links:
        if isinstance(link, Swizzle):
            size -= size % link.period
        else:
            size = right_inverse(link).size if size >= link.size else 0
    offsets, back = reverse_links(a, invert_part)
    size = _find_first_lost([*back, merge(strided), *links], size, offsets.size)
    if witness.collision(a) is None and coordinate_at(a, size) is not None:
        raise LayoutError(f"found no right inverse of {a} that reaches its offset {size}")
    return simplify_links(Layout([[(size, 1)]]), back, a.value_bits)


def _find_first_lost(links: list[Link], start: int, stop: int) -> int:
    """The first address from `start` on that the links do not bring back to itself, or `stop`."""
    for first in range(start, stop, _TRIED_AT_ONCE):
        if first - start >= MAX_ENUMERATED:
            raise LayoutError(f"undecided: a right inverse calls for trying over {first} offsets")
        at = wanted = np.arange(first, min(first + _TRIED_AT_ONCE, stop))
        lost = np.zeros(len(at), bool)
        for link in links:
            lost |= at < 0 if isinstance(link, Swizzle) else at // link.size != 0
            at = apply_links([link], np.where(lost, 0, at))
        if (lost := lost | (at != wanted)).any():
            return first + int(lost.argmax())
    return stop


def _explain_no_complement(a: Layout, stride: int, covered: int) -> str:
    if a.size == 0:
        return "it is empty"
    if stride < covered:
        return f"stride {stride} lies inside the {covered} offsets that the smaller strides span"
    return f"stride {stride} is no multiple of {covered}, so its gaps cannot be filled by copies"


def _list_rising_fragments(a: Layout) -> tuple[list[tuple[int, int, int]], int]:
    """Each `(|stride|, extent, change of the flat index)`, and the lowest offset's flat index."""
    entries, first, weight = [], 0, 1
    for extent, stride in reversed(merge_fragments(flat(a))):
        if extent > 1:
            entries.append((abs(stride), extent, -weight if stride < 0 else weight))
            first += (extent - 1) * weight if stride < 0 else 0
        weight *= extent
    return entries, first


def _find_radices(
    strides: list[int], counts: list[int], low: int
) -> Iterator[tuple[list[int], list[list[int]]]]:
    """Radices in which adding up the strides never carries, with each digit of the strides.

    The last digit is unbounded. The first choice is always a stride itself, which settles strides
    that divide one another at once.
    """
    above = sorted({stride for stride in strides if stride > 1})
    for radix in dict.fromkeys(s // part for part in range(1, 9) for s in above if s // part > 1):
        digits = [stride % radix for stride in strides]
        if low % radix + sum(d * c for d, c in zip(digits, counts, strict=True)) < radix:
            for radices, rest in _find_radices([s // radix for s in strides], counts, low // radix):
                yield [radix, *radices], [digits, *rest]
    yield [], [strides]


def _solve(columns: list[list[int]], wanted: list[int]) -> list[int] | None:
    """Whole multiples of `columns` that add up to `wanted`, by Euclid's algorithm on each row."""
    rows = len(wanted)
    # Below each column stands the combination of the given columns that it has become.
    free = [
        [*column, *(int(i == j) for j in range(len(columns)))] for i, column in enumerate(columns)
    ]
    rest = [*wanted, *[0] * len(columns)]

    def reduce(vector: list[int], pivot: list[int], row: int) -> None:
        times = vector[row] // pivot[row]
        vector[:] = [v - times * p for v, p in zip(vector, pivot, strict=True)]

    for row in range(rows):
        while len(active := [column for column in free if column[row]]) > 1:
            active.sort(key=lambda column: abs(column[row]))
            reduce(active[1], active[0], row)
        if active:
            reduce(rest, active[0], row)
            free.remove(active[0])
        if rest[row]:
            return None
    return [-value for value in rest[rows:]]

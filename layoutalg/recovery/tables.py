"""`from_offsets`: the layout that has a given table of offsets.

Each way of guessing reads only a few entries. A guess counts once all the entries agree with it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutalg.addresses.linear import Linear
from layoutalg.errors import LayoutError, integer
from layoutalg.layout import MAX_LISTED, Fragment, Layout, extent_of, flat, unravel, wrap_parts
from layoutalg.operations.chains import layout_of, simplify_links, swizzles_of
from layoutalg.operations.inverses import left_inverse
from layoutalg.operations.views import reshape
from layoutalg.recovery.sieve import Sieve
from layoutalg.strided.boxes import Box, boxes, coordinates
from layoutalg.strided.fragments import guess_strides
from layoutalg.swizzle import AnyLayout, Swizzled, attach_links, links_of

_BOX_VALUES = 2**18
_MAX_DIMS = 32
_LINEAR_BITS = 34  # with a spare bit for each of the index's, as many as a swizzle reaches


def from_offsets(table: ArrayLike, *, value_bits: int = 8) -> AnyLayout:
    """The layout with these offsets, in the fewest fragments: `layout.offsets() == table`.

    The result is plain if any plain layout has them, and else swizzled with values of `value_bits`.
    The answer is checked at every coordinate, and a table that is no layout is refused with the
    coordinates that show it.

    >>> from_offsets([[7, 8, 4, 5, 1, 2], [17, 18, 14, 15, 11, 12]])
    Layout([[(2, 10)], [(3, -3), (2, 1)]], base=7)
    >>> from_offsets([[0, 1, 2, 3], [5, 4, 7, 6]]).swizzle
    Swizzle(bits=1, base=0, shift=2, unit_bits=8)
    """
    offsets, bits = _check_table(table), integer(value_bits, "value_bits", least=1)
    if offsets.size == 0:
        return Layout([[(extent, 0)] for extent in offsets.shape])
    doubted: list[int] = []
    nearest: tuple[int, AnyLayout] | None = None
    for guess in chain(_guess_layouts(offsets, doubted, bits), _guess_from_inverse(offsets, bits)):
        wrong = _find_mismatch(guess, offsets, doubted)
        if wrong is None:
            return guess
        if wrong not in doubted:
            doubted.append(wrong)
            nearest = (wrong, guess) if nearest is None or wrong > nearest[0] else nearest
    assert nearest is not None
    raise LayoutError(
        f"found no layout, plain or swizzled, for the table: {_explain_mismatch(offsets, *nearest)}"
    )


def _check_table(table: ArrayLike) -> NDArray[Any]:
    try:
        offsets = np.asarray(table)
    except ValueError as error:
        raise LayoutError(f"a table of offsets is an array of integers: {error}") from None
    if offsets.size > MAX_LISTED or offsets.ndim > _MAX_DIMS:
        raise LayoutError(
            f"a table has at most {MAX_LISTED} entries and {_MAX_DIMS} dims, not {offsets.shape}"
        )
    if offsets.size and offsets.dtype.kind not in "iu":
        raise LayoutError(
            f"a table of offsets holds integers of up to 64 bits, not {offsets.dtype}"
        )
    if offsets.size and int(offsets.max()) - min(int(offsets.min()), 0) >= 2**63:
        raise LayoutError(f"offsets from {offsets.min()} to {offsets.max()} do not fit in int64")
    return offsets


def _guess_layouts(offsets: NDArray[Any], doubted: list[int], bits: int) -> Iterator[AnyLayout]:
    """Yield guesses, the simplest first. The caller adds each one's mismatch to `doubted`."""
    yield wrap_parts(*guess_strides(offsets.shape, lambda index: int(offsets.flat[index])))
    sieve = Sieve(offsets, doubted, bits) if offsets.min() >= 0 else None
    if sieve:
        yield from sieve.guess_one_swizzle()
        if offsets.size.bit_count() == 1 and offsets.max() < 2**_LINEAR_BITS:
            first, units = int(offsets.flat[0]), 1 << np.arange(offsets.size.bit_length() - 1)
            columns = tuple(first ^ offset for offset in offsets.flat[units].tolist())
            yield layout_of(Linear(columns, first), offsets.shape, bits)
    yield from _guess_flipped_coordinates(offsets, bits)
    if sieve:
        yield from sieve.guess_two_swizzles()


def _guess_flipped_coordinates(offsets: NDArray[Any], bits: int) -> Iterator[AnyLayout]:
    """Guess strides after an XOR of the coordinates, as in `row * pitch + (col ^ row % 8)`."""
    shape = offsets.shape
    padded = Layout.row_major([1 << (extent - 1).bit_length() for extent in shape])
    steps = [dim[0][1] for dim in padded.dims]
    indices = Layout([[fragment] for fragment in zip(shape, steps, strict=True)])

    def at(index: int) -> int:
        return int(offsets[unravel(index, padded.shape)])

    # Bit t is flipped by bit s if t steps backwards once s is set. It must not leave its dim.
    targets = [
        bit
        for extent, step in zip(shape, steps, strict=True)
        for bit in range(step.bit_length() - 1, (step * (extent & -extent)).bit_length() - 1)
    ]
    flips = [
        (s, t)
        for s in range(padded.size.bit_length() - 1)
        for t in targets
        if s != t
        and all(map(int.__lt__, unravel(1 << s | 1 << t, padded.shape), shape))
        and at(1 << s | 1 << t) - at(1 << s) == at(0) - at(1 << t) != 0
    ]
    if not flips or {s for s, _ in flips} & {t for _, t in flips}:
        return
    flipped = attach_links(indices, swizzles_of(flips, bits), bits)
    stored = guess_strides(shape, lambda index: at(flipped.offset(*unravel(index, shape))))
    dims: list[list[Fragment]] = []
    for ((_, stride), *tile), extent in zip(stored.dims, padded.shape, strict=True):
        if dims and extent % extent_of(tile):
            return
        dims.append([(-(-extent // extent_of(tile)), stride), *tile])
    yield simplify_links(indices, [*links_of(flipped)[1], Layout(dims, base=stored.base)], bits)


def _guess_from_inverse(offsets: NDArray[Any], bits: int) -> Iterator[AnyLayout]:
    """Guess a swizzle before the strides, which comes after them in the table's inverse."""
    if offsets.min() != 0 or offsets.max() != offsets.size - 1:
        return
    inverse = np.zeros(offsets.size, np.int32)
    inverse[offsets.reshape(-1)] = np.arange(offsets.size, dtype=np.int32)
    doubted = [0]
    for guess in Sieve(inverse, doubted, bits).guess_one_swizzle():
        if (wrong := _find_mismatch(guess, inverse, doubted)) is None:
            with suppress(LayoutError):  # the table repeats an offset, or the strides carry
                yield reshape(left_inverse(guess)[: offsets.size], offsets.shape)
        elif wrong not in doubted:
            doubted.append(wrong)


def _find_mismatch(guess: AnyLayout, offsets: NDArray[Any], doubted: list[int]) -> int | None:
    """A flat index at which the guess is wrong: one already in doubt, or else the first."""
    for index in doubted:
        if guess.offset(*unravel(index, offsets.shape)) != int(offsets.flat[index]):
            return index
    wrong = find_difference(guess, offsets.shape, offsets.__getitem__)
    return Layout.row_major(offsets.shape).offset(*wrong[0]) if wrong else None


def find_difference(
    layout: AnyLayout, shape: tuple[int, ...], read: Callable[[Box], Any]
) -> tuple[tuple[int, ...], Any] | None:
    """The first coordinate of `shape` at which `read` misses the offset, and what it gives."""
    for box in boxes(shape, _BOX_VALUES):
        given = np.asarray(read(box))
        if (wrong := given != layout.offset(*coordinates(box))).any():
            inside = unravel(int(wrong.argmax()), given.shape)
            at = tuple(part.start + i for part, i in zip(box, inside, strict=True))
            return at, given.item(inside)
    return None


def _explain_mismatch(offsets: NDArray[Any], index: int, nearest: AnyLayout) -> str:
    """Name the earlier entries that say what belongs at `index`, the first mismatch."""
    at, fragments = unravel(index, offsets.shape), flat(links_of(nearest)[0])
    units = (extent_of(fragments[i + 1 :]) for i in range(len(fragments)))
    unit = next(unit for unit in units if unit < index)
    origin, step, before = (unravel(i, offsets.shape) for i in (0, unit, index - unit))
    under = f" under {nearest.swizzle}" if isinstance(nearest, Swizzled) else ""
    return (
        f"{at} has offset {offsets[at]}, but {origin} has {offsets[origin]} and {step} has "
        f"{offsets[step]}, and the same step from {before}, which has {offsets[before]}, leads to "
        f"{nearest.offset(*at)}{under}. If the last tile is partial, try a shape of whole tiles"
    )

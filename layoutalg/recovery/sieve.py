"""Finding the swizzles that leave a table of offsets plain once they are undone.

A table is plain when its flat index splits into digits of prime extents, each of which always
steps by the same stride. The sieve tests that at a few entries for all the swizzles at once.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.addresses.links import MAX_BIT
from layoutalg.layout import Layout, bounds, flat, wrap_parts
from layoutalg.strided.fragments import divisors, guess_strides
from layoutalg.swizzle import AnyLayout, Swizzle, attach_links

PAIR_BITS = 14
"""Two swizzles in a row are sought among this many of an offset's lowest bits."""

_SAMPLED = 32
_CELLS = 2**14  # swizzles times entries, in one step of the sieve

Indices = NDArray[np.int64]


class Sieve:
    """Guesses layouts for a table with no negative entry.

    `doubted` lists the flat indices at which earlier guesses were wrong, and each guess is tested
    there first. The caller adds to it between guesses.
    """

    def __init__(self, offsets: NDArray[Any], doubted: list[int], value_bits: int) -> None:
        self._offsets, self._doubted, self._bits = offsets, doubted, value_bits
        self._width = int(offsets.max()).bit_length()
        sample = np.random.default_rng(0).choice(offsets.size, min(offsets.size, _SAMPLED), False)
        self._sample = sample.tolist()

    def guess_one_swizzle(self) -> Iterator[AnyLayout]:
        """Yield guesses with one swizzle, those with the fewest fragments first."""
        # A flip far above the highest offset cannot hide a stride.
        each = _list_swizzles(min(2 * self._width + 1, MAX_BIT))
        bits, source, target = each
        each = each[:, (source + bits <= self._width) & (target < self._width + 2)]
        yield from self._yield_guesses([each], np.arange(each.shape[1])[None], batch=each.shape[1])

    def guess_two_swizzles(self) -> Iterator[AnyLayout]:
        inner = _list_swizzles(min(max(self._width + 3, 8), PAIR_BITS))
        outer = inner[:, inner[0] + inner[1] <= self._width]
        pairs = np.indices((outer.shape[1], inner.shape[1])).reshape(2, -1)
        yield from self._yield_guesses([outer, inner], pairs, batch=_SAMPLED)

    def _yield_guesses(
        self, kinds: list[Indices], alive: Indices, batch: int
    ) -> Iterator[AnyLayout]:
        """Yield a layout for each candidate that passes the sieve, the shortest of a batch first.

        `alive` has a column for each candidate: which swizzle of each kind it undoes, in turn.
        """
        doubts = 0
        while alive.size:
            if doubts < len(self._doubted):
                doubts = len(self._doubted)
                alive = self._sift(kinds, alive, self._doubted + self._sample)
            guesses = [self._guess(kinds, candidate) for candidate in alive.T[:batch]]
            for strided, swizzles in sorted(guesses, key=lambda guess: _measure_length(guess[0])):
                low, high = bounds(strided)
                if low >= 0 and high < 2**63:
                    yield attach_links(strided, swizzles, self._bits)
            alive = alive[:, batch:]

    def _guess(self, kinds: list[Indices], candidate: Indices) -> tuple[Layout, list[Swizzle]]:
        swizzles = []
        for kind, which in zip(kinds, candidate, strict=True):
            bits, source, target = kind[:, which].tolist()
            swizzles.append(
                Swizzle(bits, min(source, target), source - target, unit_bits=self._bits)
            )

        def undo_swizzles(index: int) -> int:
            offset = int(self._offsets.flat[index])
            for swizzle in swizzles:
                offset = swizzle(offset)
            return offset

        return wrap_parts(*guess_strides(self._offsets.shape, undo_swizzles)), swizzles[::-1]

    def _sift(self, kinds: list[Indices], alive: Indices, points: list[int]) -> Indices:
        """Keep the candidates for which some order of the prime digits passes at all `points`."""
        shape, at = self._offsets.shape, np.array(points, np.int64)
        passing = np.arange(alive.shape[1])
        for d in reversed(range(len(shape))):
            below, reached = prod(shape[d + 1 :]), {1: passing}
            for done in divisors(shape[d]):
                passing = reached.pop(done, passing[:0])
                for prime in _list_primes(shape[d] // done) if len(passing) else ():
                    unit = below * done
                    digits = at // unit % prime
                    kept = self._keep_even_steps(kinds, alive, passing, at[digits > 0], unit, prime)
                    others = reached.get(done * prime)
                    reached[done * prime] = kept if others is None else np.union1d(others, kept)
        return alive[:, passing]

    def _keep_even_steps(
        self,
        kinds: list[Indices],
        alive: Indices,
        passing: Indices,
        at: Indices,
        unit: int,
        prime: int,
    ) -> Indices:
        """Keep the candidates under which a digit adds the same stride at each of `at` as at 0."""
        while len(at) and len(passing):
            some, at = np.split(at, [max(_CELLS // len(passing), 1)])
            digits = some // unit % prime
            wanted = np.concatenate([[0, unit], some, some - digits * unit])
            offsets = self._offsets.flat[wanted].astype(np.int64)[:, None]
            for kind, which in zip(kinds, alive.take(passing, axis=1), strict=True):
                bits, source, target = kind.take(which, axis=1)
                offsets = offsets ^ (offsets >> source & (1 << bits) - 1) << target
            ends, starts = np.split(offsets[2:], 2)
            passing = passing[(ends - starts == digits[:, None] * (offsets[1] - offsets[0])).all(0)]
        return passing


def _measure_length(layout: Layout) -> tuple[int, int]:
    """A sort key. Among layouts with as few fragments, the shortest span is the likeliest."""
    return len(flat(layout)), bounds(layout)[1]


def _list_swizzles(width: int) -> Indices:
    """Each swizzle within `width` bits, as a column: its `bits`, lowest source and target bit."""
    bits, source, target = each = np.indices((width // 2 + 1, width, width)).reshape(3, -1)
    fits = (
        (bits > 0) & (abs(source - target) >= bits) & (np.maximum(source, target) + bits <= width)
    )
    return each[:, fits][:, np.argsort(source[fits] < target[fits], kind="stable")]


def _list_primes(number: int) -> list[int]:
    return [n for n in divisors(number) if len(divisors(n)) == 2]

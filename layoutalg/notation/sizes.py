"""A layout whose extents, strides and base are formulas of sizes that are known only at run time.

A formula is a sum of products of counts, and a count is a size divided by a tile: `(k + 3) / 4`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from layoutalg import witness
from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Layout, extent_of, flat
from layoutalg.swizzle import AnyLayout, links_of

MAX_SIZES = 6
MAX_EXAMPLE = 2**16
_CHECKED_ONE_BY_ONE = 256
_LARGEST_CHECKED = 2**20
_LARGEST_CHECKED_PRODUCT = 2**28
_MAX_SIZE = 2**31 - 1
_MAX_EVIDENT_TILE = 256  # the longest box of TMA

Sizes = Mapping[str, int]


class Count(NamedTuple):
    """The number `(size + added) // tile`."""

    size: str
    tile: int
    added: int

    def at(self, sizes: Sizes) -> int:
        return (sizes[self.size] + self.added) // self.tile


Formula = dict[tuple[Count, ...], int]
"""The coefficient of each product of counts. The empty product is 1, and no coefficient is 0."""


class SizedLayout(NamedTuple):
    """The fields of a `Layout`, with a formula in place of each number."""

    dims: list[list[tuple[Formula, Formula]]]
    base: Formula

    def at(self, sizes: Sizes) -> Layout:
        def evaluate(formula: Formula) -> int:
            return sum(c * prod(n.at(sizes) for n in counts) for counts, c in formula.items())

        dims = [[(evaluate(e), evaluate(s)) for e, s in dim] for dim in self.dims]
        return Layout(dims, base=evaluate(self.base))


def make_constant(number: int) -> Formula:
    return {(): number} if number else {}


def multiply(a: Formula, b: Formula) -> Formula:
    total = Counter[tuple[Count, ...]]()
    for (counts, c), (other_counts, other) in product(a.items(), b.items()):
        total[tuple(sorted(counts + other_counts))] += c * other
    return {counts: c for counts, c in total.items() if c}


def can_pass_32_bits(formula: Formula) -> bool:
    """Whether the formula can overflow an `unsigned`, at the largest sizes that are allowed."""
    terms = (abs(c) * prod(n.at({n.size: _MAX_SIZE}) for n in key) for key, c in formula.items())
    return sum(terms) >= 2**32


def fit_function(function: Callable[..., AnyLayout], examples: Sizes) -> SizedLayout:
    """Find the formulas that the strided part of `function(**sizes)` follows, and check them."""
    if not 1 <= len(examples) <= MAX_SIZES:
        raise LayoutError(f"a layout follows 1 to {MAX_SIZES} sizes, not {len(examples)}")
    examples = {name: integer(n, f"the example of {name}", least=1) for name, n in examples.items()}
    if max(examples.values()) > MAX_EXAMPLE:
        raise LayoutError(f"an example size is at most {MAX_EXAMPLE}; one tile is enough")
    sized, links = _Fit(function, examples).solve(), links_of(function(**examples))[1]
    for sizes in _list_checked_sizes(examples):
        wanted = _call_if_valid(function, sizes)
        if wanted is None or wanted.size == 0:
            continue
        strided, own_links = links_of(wanted)
        if own_links != links:
            raise LayoutError(f"the swizzle must not change with the sizes, and does at {sizes}")
        try:
            agrees = witness.difference(sized.at(sizes), strided) is None
        except LayoutError:  # the shapes differ
            agrees = False
        if not agrees:
            raise _refuse(f"it is {strided} at {sizes}, unlike at multiples of the examples")
    return sized


class _Fit:
    """Reads the layouts at two and three times the examples, and the sizes just above the first."""

    def __init__(self, function: Callable[..., AnyLayout], examples: Sizes) -> None:
        self._function, self._examples = function, examples
        self._origin = {name: 2 * example for name, example in examples.items()}
        self._first = links_of(function(**self._origin))[0]

    def solve(self) -> SizedLayout:
        names = list(self._examples)
        corners = {}
        for times in product((2, 3), repeat=len(names)):
            sizes = {name: t * self._examples[name] for name, t in zip(names, times, strict=True)}
            corners[times] = self._list_numbers(self._function(**sizes), sizes)
        counts = [self._find_counts(name) for name in names]

        def interpolate(number: int, times: tuple[int, ...]) -> Formula:
            """The formula of one number, with the first sizes held at `times` their examples."""
            if len(times) == len(names):
                return make_constant(corners[times][number])
            low, count = interpolate(number, (*times, 2)), counts[len(times)].get(number)
            if count is None:
                return low
            high, example = interpolate(number, (*times, 3)), self._examples[count.size]
            start, end = (count.at({count.size: t * example}) for t in (2, 3))
            formula = {}
            for others in low.keys() | high.keys():
                slope = (high.get(others, 0) - low.get(others, 0)) // max(end - start, 1)
                formula[others] = low.get(others, 0) - slope * start
                formula[tuple(sorted((count, *others)))] = slope
            return {key: c for key, c in formula.items() if c}

        formulas = (interpolate(i, ()) for i in range(2 * len(flat(self._first)) + 1))
        base = next(formulas)
        dims = [[(next(formulas), next(formulas)) for _ in dim] for dim in self._first.dims]
        return SizedLayout(dims, base)

    def _find_counts(self, name: str) -> dict[int, Count]:
        """For each number that follows this size, find the two next sizes at which it steps."""
        example, last = self._examples[name], self._list_numbers(self._first, self._origin)
        far = {**self._origin, name: 3 * example}
        moved = self._list_numbers(self._function(**far), far)
        steps: dict[int, list[int]] = {i: [] for i, n in enumerate(moved) if n != last[i]}
        for size in range(2 * example + 1, 4 * example + 1):
            sizes = {**self._origin, name: size}
            if (layout := _call_if_valid(self._function, sizes)) is not None:
                numbers = self._list_numbers(layout, sizes)
                for i, found in steps.items():
                    if numbers[i] != last[i]:
                        found.append(size)
                last = numbers
            if all(len(found) >= 2 for found in steps.values()):
                return {i: Count(name, b - a, -a % (b - a)) for i, (a, b, *_) in steps.items()}
        raise _refuse(f"it changes too seldom from {name}={2 * example} to {4 * example}")

    def _list_numbers(self, layout: AnyLayout, sizes: Sizes) -> list[int]:
        """The base, and then each fragment's extent and stride."""
        strided = links_of(layout)[0]
        if list(map(len, strided.dims)) != list(map(len, self._first.dims)):
            raise LayoutError(
                f"the layout must keep its fragments as the sizes grow, and it is {self._first} at "
                f"{self._origin} but {strided} at {sizes}; write it with assemble"
            )
        return [strided.base, *(number for fragment in flat(strided) for number in fragment)]


def _call_if_valid(function: Callable[..., AnyLayout], sizes: Sizes) -> AnyLayout | None:
    """The layout at these sizes, or None if the function refuses them."""
    try:
        return function(**sizes)
    except (ValueError, ArithmeticError, AssertionError):
        return None


def _list_checked_sizes(examples: Sizes) -> Iterator[Sizes]:
    """Vary each size alone, then all together. Code often treats powers of two specially."""
    for name, example in examples.items():
        doubled = [example << i for i in range((_LARGEST_CHECKED // example).bit_length())]
        doubled += [1 << i for i in range(_LARGEST_CHECKED.bit_length())]
        around = [size + step for size in doubled for step in (-1, 0, 1) if size + step]
        for size in sorted({*range(1, _CHECKED_ONE_BY_ONE + 1), *around}):
            yield {**examples, name: size}
    for sizes in product(*((e, 5 * e, 7 * e + 1) for e in examples.values())):
        yield dict(zip(examples, sizes, strict=True))
    while prod(examples.values()) <= _LARGEST_CHECKED_PRODUCT:
        yield examples
        examples = {name: 2 * size for name, size in examples.items()}


def _refuse(cause: str) -> LayoutError:
    return LayoutError(
        f"found no formula for the layout: {cause}. Each example must be at least one tile, and "
        "each extent and stride must grow evenly with each size, or with its number of tiles"
    )


def grow_tiles(layout: Layout, names: Sequence[str | None]) -> SizedLayout:
    """Let one layout stand for all sizes: each named dim keeps its tile, and gains tiles."""
    dims = [[(make_constant(e), make_constant(s)) for e, s in dim] for dim in layout.dims]
    for d, name in enumerate(names):
        if name is None:
            continue
        if doubt := _find_doubt(layout, d):
            raise LayoutError(
                f"cannot tell how {layout} grows with the size of dim {d}: {doubt}; give the "
                "layout as a function of the sizes, with an example of each: sizes={...}"
            )
        (tiles, step), tile = layout.dims[d][0], extent_of(layout.dims[d][1:])
        count: Formula = {(Count(name, tile, tile - 1),): 1}
        for other, level in _find_strides_over(layout, step):
            extent, stride = dims[other][level]
            dims[other][level] = extent, multiply({k: c // tiles for k, c in stride.items()}, count)
        dims[d][0] = count, dims[d][0][1]
    return SizedLayout(dims, make_constant(layout.base))


def _find_doubt(layout: Layout, d: int) -> str | None:
    """A reason why dim `d` may grow otherwise than by gaining tiles, if the layout shows one."""
    (tiles, step), *tile = layout.dims[d]
    if tiles < 2 or step < 0 or layout.size == 0:
        return "the coarsest fragment needs an extent of 2 or more, and a stride of 0 or more"
    if step and not 0 <= layout.base < step:
        return "the base skips tiles, so it may grow too"
    covered = tiles * step
    for other, level in _find_strides_over(layout, step):
        extent, stride = layout.dims[other][level]
        if stride != covered:
            return f"stride {stride} is not the {covered} that the smaller strides span"
        covered *= extent
    # Two halves look like two tiles. A tile is believed only if it is short, and if it spans
    # several dims or runs backwards, as the values in a word do.
    inside = max((abs(s) for dim in layout.dims for e, s in dim[1:] if e > 1), default=0)
    is_grid = all(abs(s) > inside for (e, s), *_ in layout.dims if e > 1 and s)
    spans_dims = sum(extent_of(dim[1:]) > 1 for dim in layout.dims) > 1
    runs_forwards = any(extent > 1 and stride > 0 for extent, stride in tile)
    if (
        extent_of(tile) > _MAX_EVIDENT_TILE
        or any(stride > step > 0 for _, stride in tile)
        or (runs_forwards and not (is_grid and spans_dims))
    ):
        return "a finer fragment may be the one that grows, as in two halves"
    return None


def _find_strides_over(layout: Layout, step: int) -> list[tuple[int, int]]:
    """The `(dim, fragment)` of each stride that is longer than a tile's step, shortest first."""
    above = sorted(
        (abs(stride), d, level)
        for d, dim in enumerate(layout.dims)
        for level, (extent, stride) in enumerate(dim)
        if extent > 1 and abs(stride) > step > 0
    )
    return [(d, level) for _, d, level in above]

"""Layouts as C."""

import re
from collections.abc import Mapping, Sequence
from math import gcd

from layoutalg.addresses.links import Link, mask_of, only_swizzles, period_of
from layoutalg.errors import LayoutError
from layoutalg.layout import Layout, bounds, extent_of, merge_fragments
from layoutalg.strided.fragments import check_int64
from layoutalg.swizzle import AnyLayout, Swizzle, links_of, split_swizzle

_RESERVED = re.compile(
    "__.*|_[A-Z].*|NULL|main|"
    "alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|"
    "char8_t|char16_t|char32_t|class|co_await|co_return|co_yield|compl|concept|const|const_cast|"
    "consteval|constexpr|constinit|continue|decltype|default|delete|do|double|dynamic_cast|else|"
    "enum|explicit|export|extern|false|float|for|friend|goto|if|inline|int|long|mutable|namespace|"
    "new|noexcept|not|not_eq|nullptr|operator|or|or_eq|private|protected|public|register|"
    "reinterpret_cast|requires|restrict|return|short|signed|sizeof|static|static_assert|"
    "static_cast|struct|switch|template|this|thread_local|throw|true|try|typedef|typeid|typename|"
    "typeof|union|unsigned|using|virtual|void|volatile|wchar_t|while|xor|xor_eq"
)


def c_function(
    layout: AnyLayout,
    name: str,
    args: Sequence[str] | None = None,
    *,
    sizes: Sequence[str | None] | None = None,
    device: bool = True,
) -> str:
    """A function that gives `layout.offset` of coordinates in range: CUDA, or plain C.

    `args` names the coordinates. It returns `long long` wherever an offset can pass 2^31, and
    `int` otherwise.

    >>> print(c_function(Layout([[(2, 48), (4, 3)], [(4, 12), (3, 1)]]), "at", ["row", "col"]))
    __device__ inline int at(unsigned row, unsigned col) {
      return row / 4 * 48 + row % 4 * 3 + col / 3 * 12 + col % 3;
    }

    `sizes` names the extents that become further arguments, with None for a dim that stays as it
    is. Such a dim keeps its tile, and has as many tiles as the argument calls for, rounded up. The
    strides that step over those tiles grow with it. `layout` then stands for all sizes: state it
    with two tiles or more along those dims, and with no gaps between tiles.

    >>> tiled = Layout([[(2, 48), (4, 3)], [(4, 12), (3, 1)]])
    >>> print(c_function(tiled, "at", ["row", "col"], sizes=[None, "k"]))
    __device__ inline long long at(unsigned row, unsigned col, unsigned k) {
      return row % 4 * 3ll + col / 3 * 12ll + col % 3 * 1ll + row / 4 * 12ll * ((k + 2) / 3);
    }
    """
    strided, links = links_of(layout)
    check_int64(strided)
    names = [f"i{d}" for d in range(layout.ndim)] if args is None else list(args)
    extents = [size for size in sizes or () if size is not None]
    for given in (name, *names, *extents):
        if not isinstance(given, str) or not (given.isascii() and given.isidentifier()):
            raise LayoutError(f"{given!r} is not a C identifier")
        if _RESERVED.fullmatch(given):
            raise LayoutError(f"{given!r} is reserved in C or C++")
    if len({*names, *extents}) != len(names + extents):
        raise LayoutError(f"the arguments {names + extents} need different names")
    if sizes is not None and (isinstance(sizes, str | Mapping) or len(sizes) != layout.ndim):
        raise LayoutError(
            f"sizes lists a name or None for each dim of shape {layout.shape}, not {sizes!r}"
        )

    if extents and not only_swizzles(links):
        raise LayoutError(f"{layout} has a layout after its swizzle, whose size cannot change")
    if not extents and split_swizzle(layout)[1] is None:
        links = ()
    layouts = [strided, *(link for link in links if isinstance(link, Layout))]
    wide = bool(extents) or any(map(_needs_64_bits, layouts)) or period_of(links) > 2**31
    result = "long long" if wide else "int"
    if sizes and extents:
        offset = _sized_expression(strided, names, sizes)
    else:
        offset = c_expression(strided, names, wide=wide)
    body = _write_links(links, offset, result, names + extents)
    parameters = [
        f"unsigned {'long long ' if extent > 2**32 else ''}{arg}"
        for arg, extent in zip(names, layout.shape, strict=True)
    ]
    parameters += [f"unsigned {size}" for size in extents]
    return c_definition(
        "__device__ inline" if device else "static inline", result, name, parameters, body
    )


def c_definition(
    qualifiers: str, result: str, name: str, parameters: Sequence[str], body: Sequence[str]
) -> str:
    """A function whose `body` is statements, and then the expression that it returns."""
    lines = "".join(f"  {line};\n" for line in (*body[:-1], f"return {body[-1]}"))
    return f"{qualifiers} {result} {name}({', '.join(parameters) or 'void'}) {{\n{lines}}}"


def c_statements(
    layout: Layout,
    swizzle: Swizzle | None,
    coordinates: Sequence[str],
    result: str,
    *,
    wide: bool = False,
) -> list[str]:
    """The body that computes an offset of type `result`, and swizzles it."""
    if not (swizzle and swizzle.bits):
        return [c_expression(layout, coordinates, wide=wide)]
    # Whole periods pass the swizzle by, so a compiler can make them constant offsets.
    inner, outer = (
        c_expression(part, coordinates, wide=wide)
        for part in _split_by_period(layout, swizzle.period)
    )
    statement, flipped = _write_links([swizzle], inner, result, coordinates)
    return [statement, flipped if outer == "0" else f"({flipped}) + {outer}"]


def c_expression(layout: Layout, coordinates: Sequence[str], *, wide: bool = False) -> str:
    """The offset as a C expression of one unsigned operand for each dim.

    The arithmetic is `long long` if `wide` is set or the offsets need it. Otherwise it is 32-bit,
    and the result is right once converted to `int`.

    >>> c_expression(Layout([[(2, 48), (4, 3)], [(4, 12), (3, 1)]]), ["i", "j"])
    'i / 4 * 48 + i % 4 * 3 + j / 3 * 12 + j % 3'
    """
    if len(coordinates) != layout.ndim:
        raise LayoutError(f"shape {layout.shape} takes {layout.ndim} coordinates: {coordinates}")
    suffix = "ll" if wide or _needs_64_bits(layout) else ""
    terms = [f"{layout.base}{suffix}"] if layout.base else []
    for coordinate, stated in zip(coordinates, layout.dims, strict=True):
        dim = merge_fragments(stated)
        for level, (extent, stride) in enumerate(dim):
            if stride == 0:
                continue
            finer = extent_of(dim[level + 1 :])
            term = coordinate + (f" / {finer}" if finer > 1 else "")
            term += f" % {extent}" if level > 0 else ""
            terms.append(term if stride == 1 and not suffix else f"{term} * {stride}{suffix}")
    return " + ".join(terms) or "0"


def _write_links(links: Sequence[Link], value: str, result: str, taken: Sequence[str]) -> list[str]:
    """The body that passes the value of an expression through each link."""
    body = []
    for i, link in enumerate(links):
        at = f"at{i or ''}"
        while at in taken:
            at += "_"
        body.append(f"const {result} {at} = {value}")
        if isinstance(link, Layout):
            wide = result != "int"
            value = c_expression(link, [at if wide else f"(unsigned){at}"], wide=wide)
        else:
            shift = f">> {link.shift}" if link.shift > 0 else f"<< {-link.shift}"
            value = f"{at} ^ (({at} & {mask_of(link):#x}) {shift})"
    return [*body, value]


def _sized_expression(layout: Layout, names: Sequence[str], sizes: Sequence[str | None]) -> str:
    """The offset, where each stride that steps over a dim's tiles is multiplied by their number."""
    places = [(d, i) for d, dim in enumerate(layout.dims) for i in range(len(dim))]
    strides = {(d, i): layout.dims[d][i][1] for d, i in places}
    factors = dict.fromkeys(places, "")
    for d, size in enumerate(sizes):
        if size is not None:
            tile = extent_of(layout.dims[d][1:])
            for place in _stepping_over(layout, d):
                strides[place] //= layout.dims[d][0][0]
                factors[place] += (
                    f" * (({size} + {tile - 1}) / {tile})" if tile > 1 else f" * {size}"
                )
    terms = []
    for factor in sorted({"", *factors.values()}):
        dims = [
            [(e, strides[d, i] * (factors[d, i] == factor)) for i, (e, _) in enumerate(dim)]
            for d, dim in enumerate(layout.dims)
        ]
        term = c_expression(Layout(dims, base=0 if factor else layout.base), names, wide=True)
        terms.append(f"({term}){factor}" if factor and "+" in term else term + factor)
    return " + ".join(term for term in terms if term != "0") or "0"


def _stepping_over(layout: Layout, d: int) -> list[tuple[int, int]]:
    """The `(dim, fragment)` of each stride that follows from the number of tiles along dim `d`."""
    tiles, stride = layout.dims[d][0]
    if tiles < 2 or stride < 0 or layout.size == 0:
        raise LayoutError(
            f"dim {d} of {layout} cannot stand for every size: its coarsest fragment must have "
            "an extent of 2 or more, and a stride that is not negative"
        )
    above = sorted(
        (abs(s), s, e, (o, i))
        for o, dim in enumerate(layout.dims)
        for i, (e, s) in enumerate(dim)
        if e > 1 and abs(s) > stride > 0
    )
    covered = tiles * stride
    for _, signed, extent, _ in above:
        if signed != covered or not 0 <= layout.base < stride:
            raise LayoutError(
                f"cannot tell how stride {signed} and the base of {layout} follow from the size of "
                f"dim {d}; state it with no gaps, so with a stride of {covered} and no tiles "
                "skipped, and pass the padded size"
            )
        covered *= extent
    return [place for *_, place in above]


def _split_by_period(layout: Layout, period: int) -> tuple[Layout, Layout]:
    """Two layouts that add up to this one, the second in multiples of `period`."""
    dims = []
    for dim in layout.dims:
        fragments = []
        for extent, stride in dim:
            low = gcd(extent, period // gcd(period, stride))
            fragments += [(extent // low, stride * low), (low, stride)]
        dims.append(fragments)
    inner = Layout(
        [[(e, s if s % period else 0) for e, s in dim] for dim in dims], base=layout.base
    )
    return inner, Layout([[(e, 0 if s % period else s) for e, s in dim] for dim in dims])


def _needs_64_bits(layout: Layout) -> bool:
    low, high = bounds(layout)
    return max(-low, high) >= 2**31

"""Layouts as C."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from math import gcd

from layoutalg.addresses.links import Link, mask_of, only_swizzles, period_of
from layoutalg.errors import LayoutError
from layoutalg.layout import Layout, bounds, extent_of, merge_fragments
from layoutalg.notation.sizes import (
    Count,
    Formula,
    SizedLayout,
    can_pass_32_bits,
    fit_function,
    grow_tiles,
    make_constant,
    multiply,
)
from layoutalg.strided.fragments import check_int64
from layoutalg.swizzle import AnyLayout, Swizzle, links_of, split_swizzle

_ONE = make_constant(1)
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
    layout: AnyLayout | Callable[..., AnyLayout],
    name: str,
    args: Sequence[str] | None = None,
    *,
    sizes: Mapping[str, int] | Sequence[str | None] | None = None,
    device: bool = True,
) -> str:
    """The text of a function that gives `layout.offset` of coordinates in range: CUDA, or plain C.

    `args` names the coordinates. The function returns `long long` wherever an offset can pass 2^31,
    and `int` otherwise.

    >>> tiled = Layout([[(2, 48), (4, 3)], [(4, 12), (3, 1)]])
    >>> print(c_function(tiled, "at", ["row", "col"]), end="")
    __device__ inline int at(unsigned row, unsigned col) {
      return row / 4 * 48 + row % 4 * 3 + col / 3 * 12 + col % 3;
    }

    For sizes that are known only at run time, give `layout` as a function of them. `sizes` maps
    each of its parameters to an example of at least one tile, and each becomes a further argument.
    One dense layout may replace the function: `sizes` then lists a name or None for each dim, and a
    named dim keeps its tile and gains tiles. Halves can look like tiles, so they need a function.
    """
    size_names = [size for size in sizes or () if size is not None]
    _check_names(name, size_names)
    layout, sized = _read_sizes(layout, sizes)
    strided, links = links_of(layout)
    check_int64(strided)
    names = [f"i{d}" for d in range(layout.ndim)] if args is None else list(args)
    _check_names(name, names + size_names)
    _check_coordinates(strided, names)
    if sized:
        if not only_swizzles(links):
            raise LayoutError(f"{layout} has a layout after its swizzle, whose size cannot change")
        wide, offset = True, _write_sized_offset(sized, names)
        long_dims = [can_pass_32_bits(_multiply_extents(dim)) for dim in sized.dims]
    else:
        links = links if split_swizzle(layout)[1] else ()
        layouts = [strided, *(link for link in links if isinstance(link, Layout))]
        wide = any(map(_needs_64_bits, layouts)) or period_of(links) > 2**31
        offset = c_expression(strided, names, wide=wide)
        long_dims = [extent > 2**32 for extent in layout.shape]
    result = "long long" if wide else "int"
    body = _write_links(links, offset, result, names + size_names)
    parameters = [
        f"unsigned long long {arg}" if is_long else f"unsigned {arg}"
        for arg, is_long in zip(names, long_dims, strict=True)
    ]
    parameters += [f"unsigned {size}" for size in size_names]
    qualifiers = "__device__ inline" if device else "static inline"
    return c_definition(qualifiers, result, name, parameters, body) + "\n"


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
    _check_coordinates(layout, coordinates)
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


def _read_sizes(
    layout: AnyLayout | Callable[..., AnyLayout],
    sizes: Mapping[str, int] | Sequence[str | None] | None,
) -> tuple[AnyLayout, SizedLayout | None]:
    """The layout at one size, and the formulas of its strided part if any size is named."""
    if callable(layout):
        if not isinstance(sizes, Mapping):
            raise LayoutError(
                "a function of the sizes needs an example of each, as in sizes={'k': 128}"
            )
        sized = fit_function(layout, sizes)
        return layout(**sizes), sized
    strided = links_of(layout)[0]
    if sizes is None:
        return layout, None
    if isinstance(sizes, str | Mapping) or len(sizes) != layout.ndim:
        raise LayoutError(
            f"with one layout, sizes lists a name or None for each dim of shape {layout.shape}, "
            f"not {sizes!r}; examples go with a function of the sizes"
        )
    return layout, grow_tiles(strided, sizes) if any(sizes) else None


def _check_coordinates(layout: Layout, coordinates: Sequence[str]) -> None:
    if len(coordinates) != layout.ndim:
        raise LayoutError(f"shape {layout.shape} takes {layout.ndim} coordinates: {coordinates}")


def _check_names(name: str, arguments: Sequence[str]) -> None:
    for given in (name, *arguments):
        if not isinstance(given, str) or not (given.isascii() and given.isidentifier()):
            raise LayoutError(f"{given!r} is not a C identifier")
        if _RESERVED.fullmatch(given):
            raise LayoutError(f"{given!r} is reserved in C or C++")
    if len(set(arguments)) != len(arguments):
        raise LayoutError(f"the arguments {arguments} need different names")


def _write_sized_offset(layout: SizedLayout, coordinates: Sequence[str]) -> str:
    """The offset as a `long long` expression. Terms that share their counts are added first."""
    terms = {counts: [f"{c}ll"] for counts, c in layout.base.items()}
    for coordinate, stated in zip(coordinates, layout.dims, strict=True):
        dim = _merge_sized_fragments(stated)
        for level, (extent, stride) in enumerate(dim):
            finer = _multiply_extents(dim[level + 1 :])
            digit = coordinate if finer == _ONE else f"{coordinate} / {_write_formula(finer)}"
            if level > 0:
                digit += f" % {_write_formula(extent)}"
            for counts, c in stride.items():
                terms.setdefault(counts, []).append(f"{digit} * {c}ll")
    products = []
    for counts, addends in sorted(terms.items()):
        total = " + ".join(addends)
        first = f"({total})" if counts and len(addends) > 1 else total
        products.append(" * ".join([first, *map(_write_count, counts)]))
    return " + ".join(products) or "0"


def _multiply_extents(dim: list[tuple[Formula, Formula]]) -> Formula:
    return reduce(multiply, (extent for extent, _ in dim), _ONE)


def _merge_sized_fragments(dim: list[tuple[Formula, Formula]]) -> list[tuple[Formula, Formula]]:
    """`merge_fragments`, for the neighbours that continue each other at every size."""
    out: list[tuple[Formula, Formula]] = []
    for extent, stride in dim:
        if out and out[-1][1] == multiply(extent, stride):
            extent = multiply(extent, out.pop()[0])
        if extent != _ONE:
            out.append((extent, stride))
    return out


def _write_formula(formula: Formula) -> str:
    """A formula as one operand, which is `long long` only if it may need to be."""
    suffix, products = "ll" if can_pass_32_bits(formula) else "", []
    for counts, c in sorted(formula.items()):
        factors = [_write_count(count) for count in counts]
        if c != 1 or suffix or not factors:
            factors.insert(0, f"{c}{suffix}")
        products.append(factors)
    text = " + ".join(" * ".join(factors) for factors in products) or "0"
    return f"({text})" if sum(map(len, products)) > 1 else text


def _write_count(count: Count) -> str:
    size = f"({count.size} + {count.added})" if count.added else count.size
    return f"({size} / {count.tile})" if count.tile > 1 else size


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

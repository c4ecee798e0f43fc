"""Layouts as C."""

import re
from collections.abc import Sequence
from itertools import count
from math import gcd

from layoutalg.errors import LayoutError
from layoutalg.layout import Layout, bounds, check_int64, extent_of
from layoutalg.operations.composition import merged
from layoutalg.swizzle import AnyLayout, Swizzle, mask_of, taken_apart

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
    layout: AnyLayout, name: str, args: Sequence[str] | None = None, *, device: bool = True
) -> str:
    """A function that gives `layout.offset` of coordinates in range: CUDA, or plain C.

    It returns `long long` wherever an offset can pass 2^31, and `int` otherwise.

    >>> print(c_function(Layout([[(2, 48), (4, 3)], [(4, 12), (3, 1)]]), "at", ["row", "col"]))
    __device__ inline int at(unsigned row, unsigned col) {
      return row / 4 * 48 + row % 4 * 3 + col / 3 * 12 + col % 3;
    }
    """
    strided, swizzle = taken_apart(layout)
    check_int64(strided)
    names = [f"i{d}" for d in range(layout.ndim)] if args is None else list(args)
    for given in (name, *names):
        if not isinstance(given, str) or not (given.isascii() and given.isidentifier()):
            raise LayoutError(f"{given!r} is not a C identifier")
        if _RESERVED.fullmatch(given):
            raise LayoutError(f"{given!r} is reserved in C or C++")
    if len(set(names)) != len(names):
        raise LayoutError(f"the arguments {names} need different names")

    wide = _needs_64_bits(strided) or (swizzle is not None and swizzle.period > 2**31)
    result = "long long" if wide else "int"
    body = c_statements(strided, swizzle, names, result, wide=wide)
    parameters = [
        f"unsigned {'long long ' if extent > 2**32 else ''}{arg}"
        for arg, extent in zip(names, layout.shape, strict=True)
    ]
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
        c_expression(part, coordinates, wide=wide) for part in _parted(layout, swizzle.period)
    )
    at = next(n for n in ("at" + "_" * i for i in count()) if n not in coordinates)
    shift = f">> {swizzle.shift}" if swizzle.shift > 0 else f"<< {-swizzle.shift}"
    flipped = f"{at} ^ (({at} & {mask_of(swizzle):#x}) {shift})"
    return [f"const {result} {at} = {inner}", flipped if outer == "0" else f"({flipped}) + {outer}"]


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
        dim = merged(stated)
        for level, (extent, stride) in enumerate(dim):
            if stride == 0:
                continue
            finer = extent_of(dim[level + 1 :])
            term = coordinate + (f" / {finer}" if finer > 1 else "")
            term += f" % {extent}" if level > 0 else ""
            terms.append(term if stride == 1 and not suffix else f"{term} * {stride}{suffix}")
    return " + ".join(terms) or "0"


def _parted(layout: Layout, period: int) -> tuple[Layout, Layout]:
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

"""CuTe's notation, `shape:stride`, with each mode's finest entry first."""

import re
from typing import Any

from layoutalg.addresses.links import hull
from layoutalg.errors import LayoutError
from layoutalg.layout import Dim, Fragment, Layout
from layoutalg.operations.composition import compose
from layoutalg.swizzle import AnyLayout, Swizzle, Swizzled, links_of

MAX_LENGTH = 10_000
MAX_NESTING = 32

_NUMBER = r"(?:_\s*)?(-?[0-9]{1,30})(?![0-9])"
_SWIZZLE = rf"(?:Sw?\s*<\s*{_NUMBER}\s*,\s*{_NUMBER}\s*,\s*{_NUMBER}\s*>|SW{_NUMBER * 3})\s*o"
_POINTER = r"smem_ptr\s*\[\s*([0-9]{1,4})b\s*]\s*\(\s*unset\s*\)\s*o"
_BASE = rf"(?:counting_iter\s*\(\s*{_NUMBER}\s*\)|{_NUMBER})\s*o"


def from_cute(text: str, *, reverse: bool = False, value_bits: int | None = None) -> AnyLayout:
    """Read a layout as CuTe's Python or C++ prints it. Each top-level mode becomes a dim.

    By default `offset(i, j)` is CuTe's `layout(i, j)`. CuTe's flat index runs over the first mode
    fastest and ours over the last, so `reverse=True` reverses the dims to keep the flat index
    instead. Use that for whatever is composed, divided or inverted. `value_bits` gives a swizzle
    its unit, where the text does not. A swizzle is `Sw<3,3,3>`, `S<3,3,3>` or `SW_3_3_3`.

    >>> from_cute("(4,(2,2)):(2,(1,8))")
    Layout([[(4, 2)], [(2, 8), (2, 1)]])
    >>> from_cute("(_4,_8):(_1,_4)", reverse=True)
    Layout([[(8, 4)], [(4, 1)]])
    """
    if not isinstance(text, str):
        raise LayoutError(f"CuTe's notation is a str, not a {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise LayoutError(f"the text has {len(text)} characters, and the limit is {MAX_LENGTH}")
    reader = _Reader(text)
    # The text is terms joined by "o", the last of which acts first. Each may have a number added.
    terms: list[tuple[int, Layout | list[int]]] = []
    bits = value_bits
    while True:
        (base,) = reader.take_numbers(_BASE) or [0]
        if swizzle := reader.take_numbers(_SWIZZLE):
            pointer = reader.take_numbers(_POINTER)
            if pointer and bits not in (None, *pointer):
                raise LayoutError(f"the text's values have {pointer[0]} bits, not {bits}")
            bits = pointer[0] if pointer else bits
            terms.insert(0, (base, swizzle + pointer))
            continue
        dims = reader.read_dims()
        if not reader.take("o"):
            break
        terms.insert(0, (0, Layout(dims[::-1], base=base)))
    reader.expect("$", "the end")
    layout: AnyLayout = Layout(dims[::-1] if reverse else dims, base=base)
    for base, term in terms:
        if isinstance(term, Layout):
            layout = _follow_with(layout, term)
        elif bits is None:
            raise LayoutError("the swizzle counts values, so pass their size as value_bits=")
        else:  # behind a pointer, CuTe's swizzle acts on byte addresses
            unit = 8 if term[3:] else bits
            layout = Swizzled(layout, Swizzle(*term[:3], unit_bits=unit), value_bits=bits)
        if base:
            layout = _follow_with(
                layout, Layout([[(hull(*links_of(layout))[1] + 1, 1)]], base=base)
            )
    return layout


def to_cute(layout: AnyLayout, *, reverse: bool = False) -> str:
    """The text that `from_cute` reads back, given the same `reverse`. A swizzle counts values.

    >>> to_cute(Layout([[(4, 2)], [(2, 8), (2, 1)]]))
    '(4,(2,2)):(2,(1,8))'
    """
    strided, links = links_of(layout)
    text, base = _format_dims(strided.dims[::-1] if reverse else strided.dims), strided.base
    for link in links:
        if isinstance(link, Swizzle):
            text, base = f"Sw<{link.bits},{link.base},{link.shift}> o {base} o {text}", 0
        else:
            text, base = f"{_format_dims(link.dims)} o {base} o {text}", link.base
    return f"counting_iter({base}) o {text}" if base else text


def _format_dims(dims: tuple[Dim, ...]) -> str:
    def side(which: int) -> str:
        modes = [",".join(str(fragment[which]) for fragment in dim[::-1]) for dim in dims]
        text = ",".join(f"({mode})" if "," in mode else mode for mode in modes)
        return text if len(dims) == 1 and "," not in text else f"({text})"

    return f"{side(0)}:{side(1)}"


def _follow_with(first: AnyLayout, second: Layout) -> AnyLayout:
    if isinstance(first, Swizzled):
        return Swizzled(first, [second], value_bits=first.value_bits)
    return compose(second, first)


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def take(self, pattern: str) -> re.Match[str] | None:
        """Pass over a regular expression, if it comes next."""
        if found := re.compile(rf"\s*+{pattern}").match(self._text, self._at):
            self._at = found.end()
        return found

    def take_numbers(self, pattern: str) -> list[int]:
        found = self.take(pattern)
        return [int(number) for number in found.groups() if number] if found else []

    def expect(self, pattern: str, wanted: str) -> None:
        if not self.take(pattern):
            rest = self._text[self._at :].strip()
            found = repr(rest[:20]) if rest else "the end"
            raise LayoutError(f"expected {wanted} at character {self._at + 1}, and found {found}")

    def read_dims(self) -> list[list[Fragment]]:
        """`shape:stride`, with a dim for each mode."""
        shape = self.read_tree(0)
        self.expect(":", "':'")
        strides = self.read_tree(0)
        if isinstance(shape, int):
            shape, strides = [shape], [strides]
        return [_flatten_mode(*mode)[::-1] or [(1, 0)] for mode in _pair_modes(shape, strides)]

    def read_tree(self, depth: int) -> Any:
        if number := self.take_numbers(_NUMBER):
            return number[0]
        self.expect(r"\(", "'(' or an integer of at most 30 digits")
        if depth == MAX_NESTING:
            raise LayoutError(f"the text nests deeper than the limit of {MAX_NESTING}")
        items = []
        while not self.take(r"\)"):
            items.append(self.read_tree(depth + 1))
            if not self.take(","):
                self.expect(r"\)", "')'")
                break
        return items


def _pair_modes(shape: Any, strides: Any) -> list[tuple[Any, Any]]:
    if isinstance(shape, int) or isinstance(strides, int) or len(shape) != len(strides):
        raise LayoutError(f"shape {shape} and stride {strides} are not nested alike")
    return list(zip(shape, strides, strict=True))


def _flatten_mode(shape: Any, strides: Any) -> list[Fragment]:
    if isinstance(shape, int) and isinstance(strides, int):
        return [(shape, strides)]
    return [fragment for pair in _pair_modes(shape, strides) for fragment in _flatten_mode(*pair)]

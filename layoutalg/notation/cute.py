"""CuTe's notation, `shape:stride`, with each mode's finest entry first."""

import re
from typing import Any

from layoutalg.errors import LayoutError
from layoutalg.layout import Fragment, Layout
from layoutalg.swizzle import AnyLayout, Swizzle, Swizzled, taken_apart

MAX_LENGTH = 10_000
MAX_NESTING = 32

_NUMBER = r"(?:_\s*)?(-?[0-9]{1,30})(?![0-9])"
_TOKEN = re.compile(rf"\s*+(?:{_NUMBER}|([(),:])|$)")
_SWIZZLE = re.compile(rf"\s*Sw\s*<\s*{_NUMBER}\s*,\s*{_NUMBER}\s*,\s*{_NUMBER}\s*>\s*o")
_POINTER = re.compile(r"\s*smem_ptr\s*\[\s*([0-9]{1,4})b\s*]\s*\(\s*unset\s*\)\s*o")
_BASE = re.compile(rf"\s*(?:counting_iter\s*\(\s*{_NUMBER}\s*\)|{_NUMBER})\s*o")


def from_cute(text: str, *, reverse: bool = False, value_bits: int | None = None) -> AnyLayout:
    """Read a layout as CuTe's Python or C++ prints it. Each top-level mode becomes a dim.

    By default `offset(i, j)` is CuTe's `layout(i, j)`. CuTe's flat index runs over the first mode
    fastest and ours over the last, so `reverse=True` reverses the dims to keep the flat index
    instead. Use that for whatever is composed, divided or inverted. `value_bits` gives a swizzle
    its unit, where the text does not.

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
    swizzle = reader.match(_SWIZZLE)
    pointer = swizzle and reader.match(_POINTER)
    (base,) = reader.match(_BASE) or [0]
    shape = reader.tree(0)
    reader.expect(":")
    strides = reader.tree(0)
    reader.expect("")
    if isinstance(shape, int):
        shape, strides = [shape], [strides]
    dims = [_fragments(*mode)[::-1] or [(1, 0)] for mode in _pairs(shape, strides)]
    layout = Layout(dims[::-1] if reverse else dims, base=base)
    if not swizzle:
        return layout
    bits = pointer[0] if pointer else value_bits
    if bits is None or value_bits not in (None, bits):
        raise LayoutError(
            f"the text's values have {bits} bits, not {value_bits}"
            if pointer
            else "the swizzle counts values, so pass their size as value_bits="
        )
    # Behind a pointer, CuTe's swizzle acts on byte addresses.
    return Swizzled(layout, Swizzle(*swizzle, unit_bits=8 if pointer else bits), value_bits=bits)


def to_cute(layout: AnyLayout, *, reverse: bool = False) -> str:
    """The text that `from_cute` reads back, given the same `reverse`. A swizzle counts values.

    >>> to_cute(Layout([[(4, 2)], [(2, 8), (2, 1)]]))
    '(4,(2,2)):(2,(1,8))'
    """
    strided, _ = taken_apart(layout)
    dims = strided.dims[::-1] if reverse else strided.dims

    def side(which: int) -> str:
        modes = [",".join(str(fragment[which]) for fragment in dim[::-1]) for dim in dims]
        text = ",".join(f"({mode})" if "," in mode else mode for mode in modes)
        return text if len(dims) == 1 and "," not in text else f"({text})"

    text = f"{side(0)}:{side(1)}"
    if isinstance(layout, Swizzled):
        swizzle = layout.swizzle
        return f"Sw<{swizzle.bits},{swizzle.base},{swizzle.shift}> o {strided.base} o {text}"
    return f"counting_iter({strided.base}) o {text}" if strided.base else text


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def match(self, pattern: re.Pattern[str]) -> list[int]:
        """The numbers of a prefix, if it is there."""
        found = pattern.match(self._text, self._at)
        if found is None:
            return []
        self._at = found.end()
        return [int(number) for number in found.groups() if number]

    def take(self, symbol: str) -> bool:
        """Pass over a symbol if it comes next. The end of the text is ""."""
        found = _TOKEN.match(self._text, self._at)
        if found is None or found[1] or (found[2] or "") != symbol:
            return False
        self._at = found.end()
        return True

    def expect(self, symbol: str) -> None:
        if not self.take(symbol):
            raise self._error(repr(symbol) if symbol else "the end")

    def tree(self, depth: int) -> Any:
        found = _TOKEN.match(self._text, self._at)
        if found and found[1]:
            self._at = found.end()
            return int(found[1])
        if not self.take("("):
            raise self._error("'(' or an integer of at most 30 digits")
        if depth == MAX_NESTING:
            raise LayoutError(f"the text nests deeper than the limit of {MAX_NESTING}")
        items = []
        while not self.take(")"):
            items.append(self.tree(depth + 1))
            if not self.take(","):
                self.expect(")")
                break
        return items

    def _error(self, wanted: str) -> LayoutError:
        rest = self._text[self._at :].strip()
        found = repr(rest[:20]) if rest else "the end"
        return LayoutError(f"expected {wanted} at character {self._at + 1}, and found {found}")


def _pairs(shape: Any, strides: Any) -> list[tuple[Any, Any]]:
    if isinstance(shape, int) or isinstance(strides, int) or len(shape) != len(strides):
        raise LayoutError(f"shape {shape} and stride {strides} are not nested alike")
    return list(zip(shape, strides, strict=True))


def _fragments(shape: Any, strides: Any) -> list[Fragment]:
    if isinstance(shape, int) and isinstance(strides, int):
        return [(shape, strides)]
    return [fragment for pair in _pairs(shape, strides) for fragment in _fragments(*pair)]

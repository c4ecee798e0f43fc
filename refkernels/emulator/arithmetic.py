"""Instructions that compute each thread's result from that thread's registers."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from refkernels.emulator.operands import TYPES, Action, Array, Form, Mask, elements

if TYPE_CHECKING:
    from refkernels.emulator.machine import Machine


def _bits(a: Array) -> int:
    return 8 * a.itemsize


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _shift_left(a: Array, n: Array) -> Any:
    return a << np.minimum(n, _bits(a)).astype(a.dtype)


def _shift_right(a: Array, n: Array) -> Any:
    return a >> np.minimum(n, _bits(a)).astype(a.dtype)


def _field(a: Array, start: Array, length: Array) -> Any:
    start, length = start & 255, length & 255
    above = _bits(a) - np.minimum(start + length, _bits(a))
    return np.where(length == 0, 0, _shift_right(_shift_left(a, above), above + start))


def _insert(a: Array, b: Array, start: Array, length: Array) -> Any:
    mask = _shift_left(_shift_left(np.ones(1, a.dtype), length & 255) - 1, start & 255)
    return b & ~mask | _shift_left(a, start & 255) & mask


def _joined(low: Array, high: Array) -> Any:
    return high.astype(np.uint64) << 32 | low


def _permute(a: Array, b: Array, selectors: Array) -> Any:
    both, result = _joined(a, b), np.zeros(1, np.uint64)
    for i in range(4):
        selector = selectors >> 4 * i & 15
        byte = both >> 8 * (selector & 7) & 255
        if (selector > 7).any():  # such a selector spreads the byte's sign
            byte = np.where(selector > 7, (byte >> 7) * 255, byte)
        result = result | byte << 8 * i
    return result


def _logic(a: Array, b: Array, c: Array, table: Array) -> Any:
    rows = [i for i in range(8) if int(table[0]) >> i & 1]
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows]
    return reduce(np.bitwise_or, terms, np.zeros(1, a.dtype))


# Opcode: its function, its modifiers, and its inputs' types, where "T" is the instruction's own.
_TABLE: dict[str, tuple[Callable[..., Any], str, str]] = {
    "add": (np.add, "rn ftz", "T T"),
    "sub": (np.subtract, "rn ftz", "T T"),
    "fma": (lambda a, b, c: a.astype(np.float64) * b + c, "rn ftz", "T T T"),
    "div": (_divide, "rn ftz", "T T"),
    "rcp": (np.reciprocal, "rn ftz", "T"),
    "rem": (np.fmod, "", "T T"),
    "neg": (np.negative, "ftz", "T"),
    "abs": (np.abs, "ftz", "T"),
    "and": (np.bitwise_and, "", "T T"),
    "or": (np.bitwise_or, "", "T T"),
    "xor": (np.bitwise_xor, "", "T T"),
    "not": (np.invert, "", "T"),
    "shl": (_shift_left, "", "T u32"),
    "shr": (_shift_right, "", "T u32"),
    "bfe": (_field, "", "T u32 u32"),
    "bfi": (_insert, "", "T T u32 u32"),
    "prmt": (_permute, "", "T T T"),
    "lop3": (_logic, "", "T T T T"),
    "popc": (np.bitwise_count, "", "T"),
    "selp": (lambda a, b, p: np.where(p, a, b), "", "T T pred"),
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "neu": np.not_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
}
_NAN = np.array(0x7FFFFFFF, np.uint32).view(np.float32)


def apply(form: Form, function: Callable[..., Any], result: str, inputs: list[str]) -> Action:
    write = form.writer(form.operands[0], result)
    reads = [form.reader(*pair) for pair in zip(form.operands[1:], inputs, strict=True)]
    if "ftz" not in form.modifiers:
        return lambda m, mask: write(m, mask, function(*[read(m) for read in reads]))

    def flushed(value: Array, type_: str) -> Any:
        smallest = {"f32": 2.0**-126, "f16": 2.0**-14, "f16x2": 2.0**-14}.get(type_)
        flushes = smallest and (type_ == "f32" or form.name != "cvt")
        return np.where(np.abs(value) < smallest, value * 0, value) if flushes else value

    def run(m: Machine, mask: Mask) -> None:
        values = [flushed(read(m), type_) for read, type_ in zip(reads, inputs, strict=True)]
        write(m, mask, flushed(function(*values), result))

    return run


def _from_table(form: Form) -> Action:
    function, modifiers, inputs = _TABLE[form.name]
    form.allow(modifiers)
    (own,) = form.types
    return apply(form, function, own, inputs.replace("T", own).split())


def _multiply(form: Form) -> Action:
    """`mul` and `mad`."""
    (own,) = form.types
    form.allow("lo hi wide" if own[0] in "su" else "rn ftz" if form.name == "mul" else "")
    bits = 8 * TYPES[own].itemsize
    double = f"{own[0]}{2 * bits}"
    result = double if "wide" in form.modifiers else own

    def product(a: Array, b: Array) -> Any:
        if "wide" in form.modifiers:
            return a.astype(TYPES[double]) * b
        if "hi" in form.modifiers:
            return (a.astype(TYPES.get(double, object)) * b >> bits).astype(a.dtype)
        return a * b

    if form.name == "mul":
        return apply(form, product, result, [own, own])
    return apply(form, lambda a, b, c: product(a, b) + c, result, [own, own, result])


def _extreme(form: Form) -> Action:
    """`min` and `max`. -0 is less than +0, and a NaN loses unless the instruction has `.NaN`."""
    form.allow("ftz NaN")
    (own,) = form.types
    beats = np.less if form.name == "min" else np.greater

    def choose(a: Array, b: Array) -> Any:
        if a.dtype.kind != "f":
            return np.where(beats(a, b), a, b)
        wins = beats(a, b) | (a == b) & beats(np.signbit(b), np.signbit(a))
        chosen = np.where(wins | np.isnan(a if "NaN" in form.modifiers else b), a, b)
        return np.where(np.isnan(chosen), _NAN, chosen)

    inputs = [own] * (len(form.operands) - 1)  # from sm_100 on there may be three
    return apply(form, lambda *values: reduce(choose, values), own, inputs)


def _dot(form: Form) -> Action:
    """`dp4a` and `dp2a`, which the compiler finds in sums of small digits times strides."""
    form.allow("lo hi" if form.name == "dp2a" else "")
    terms, first = int(form.name[2]), 2 if "hi" in form.modifiers else 0
    left, right = (TYPES[type_].kind for type_ in form.types)

    def dot(a: Array, b: Array, c: Array) -> Any:
        parts = a.view(f"{left}{4 // terms}").reshape(-1, terms).astype(np.int64)
        return c + (parts * b.view(f"{right}1").reshape(-1, 4)[:, first : first + terms]).sum(1)

    return apply(form, dot, "b32", ["b32"] * 3)


def _funnel_shift(form: Form) -> Action:
    form.allow("l r wrap clamp")

    def shift(low: Array, high: Array, n: Array) -> Any:
        n = n & 31 if "wrap" in form.modifiers else np.minimum(n, 32)
        return _joined(low, high) >> (32 - n if "l" in form.modifiers else n)

    return apply(form, shift, "b32", ["b32"] * 3)


def _compare(form: Form) -> Action:
    form.allow(" ".join([*_COMPARISONS, "ftz"]))
    return apply(form, _COMPARISONS[form.modifiers[0]], "pred", form.types * 2)


def _move(form: Form) -> Action:
    """`mov`, which also packs `{low, high}` into one register and unpacks it."""
    form.allow("")
    (own,) = form.types
    targets, sources = map(elements, form.operands)
    if len(targets) == len(sources) == 1:
        return apply(form, lambda value: value, own, [own])
    bits = 8 * TYPES[own].itemsize
    writes = [form.writer(target, f"b{bits // len(targets)}") for target in targets]
    reads = [form.reader(source, f"b{bits // len(sources)}") for source in sources]

    def run(m: Machine, mask: Mask) -> None:
        packed = np.stack(np.broadcast_arrays(*[read(m) for read in reads]), axis=1)
        for write, part in zip(writes, packed.view(f"u{bits // 8 // len(writes)}").T, strict=True):
            write(m, mask, part)

    return run


DECODERS: dict[str, Callable[[Form], Action]] = {
    **dict.fromkeys(_TABLE, _from_table),
    "min": _extreme,
    "max": _extreme,
    "mul": _multiply,
    "mad": _multiply,
    "dp2a": _dot,
    "dp4a": _dot,
    "shf": _funnel_shift,
    "setp": _compare,
    "mov": _move,
}

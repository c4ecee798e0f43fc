"""Logic, shifts, bit fields and moves."""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.instructions.handlers import Decoder, apply, simple
from refkernels.emulator.machine import Action
from refkernels.emulator.ptx.operands import Form, elements
from refkernels.emulator.ptx.types import TYPES

_REVERSED = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def _bits(a: Array) -> int:
    return 8 * a.itemsize


def _count(a: Array, n: Array) -> Array:
    """A shift's count in the type of what it shifts. NumPy, like PTX, clamps one that is large."""
    return n if n.dtype is a.dtype else np.minimum(n, _bits(a)).astype(a.dtype)


def _shift_left(a: Array, n: Array) -> Any:
    return a << _count(a, n)


def _shift_right(a: Array, n: Array) -> Any:
    return a >> _count(a, n)


def _field(a: Array, start: Array, length: Array) -> Any:
    start, length = start & 255, length & 255
    above = _bits(a) - np.minimum(start + length, _bits(a))
    return np.where(length == 0, 0, _shift_right(_shift_left(a, above), above + start))


def _insert(a: Array, b: Array, start: Array, length: Array) -> Any:
    mask = _shift_left(_shift_left(np.ones(1, a.dtype), length & 255) - 1, start & 255)
    return b & ~mask | _shift_left(a, start & 255) & mask


@cache
def _split_selectors() -> Array:
    """For each 16 bits of `prmt` selectors, a word with one selector in each byte."""
    selectors = np.arange(2**16)[:, None] >> np.arange(0, 16, 4) & 15
    return selectors.astype(np.uint8).view(np.uint32).ravel()


@cache
def _pair_starts(threads: int) -> Array:
    return np.arange(0, 8 * threads, 8).repeat(4)


def _permute(a: Array, b: Array, selectors: Array) -> Any:
    both = np.empty((max(len(a), len(b), len(selectors)), 2), np.uint32)
    both[:, 0], both[:, 1] = a, b
    split = _split_selectors().take(selectors & 0xFFFF)
    places = (split.repeat(len(both) // len(split)) & 0x07070707).view(np.uint8)
    chosen = both.view(np.uint8).take(_pair_starts(len(both)) + places).view(np.uint32)
    if np.count_nonzero(spreads := split >> 3 & 0x01010101):  # from 8 up, a byte's sign fills it
        chosen = chosen & ~(spreads * 255) | (chosen >> 7 & spreads) * 255
    return chosen


@cache
def _products(table: int) -> list[list[int]]:
    """A truth table as the XOR of these ANDs of its inputs."""
    return [
        [i for i in range(3) if term & 4 >> i]
        for term in range(8)
        if sum(table >> row & 1 for row in range(8) if row & ~term == 0) % 2
    ]


def _logic(a: Array, b: Array, c: Array, table: Array) -> Any:
    terms = [
        reduce(np.bitwise_and, [(a, b, c)[i] for i in inputs] or [a | ~a])
        for inputs in _products(int(table[0]))
    ]
    return reduce(np.bitwise_xor, terms or [a ^ a])


def _length(a: Array) -> Any:
    """The bits up to the highest that is set."""
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(a).astype(np.int32)


def _reverse(a: Array) -> Any:
    return _REVERSED[a[:, None].view(np.uint8)].view(a.dtype)[:, 0].byteswap()


def _find(form: Form) -> Action:
    form.allow("shiftamt")

    def find(a: Array) -> Any:
        length = _length(np.where(a < 0, ~a, a))
        return np.where(length > 0, _bits(a) - length, -1) if form.modifiers else length - 1

    return apply(form, find, "u32", form.types)


def _find_nth(mask: Array, base: Array, offset: Array) -> Any:
    """`fns`: the place of the set bit that is `offset` set bits on from `base`."""
    mask, base, offset = (a[:, None] for a in np.broadcast_arrays(mask, base, offset))
    places = base + np.sign(offset) * np.arange(32)
    is_set = (places >= 0) & (mask >> places & 1 == 1)
    hit = is_set & (is_set.cumsum(axis=1) == np.maximum(np.abs(offset), 1))
    return np.where(hit, places, -1).max(axis=1)


def _counted(function: Callable[..., Any], inputs: str, modifiers: str = "") -> Decoder:
    """`simple`, where "N" is a count of bits that `.wrap` or `.clamp` holds to a word's 32."""

    def decode(form: Form) -> Action:
        def limit(n: Array) -> Any:
            return n & 31 if "wrap" in form.modifiers else np.minimum(n, 32)

        def run(*values: Array) -> Any:
            pairs = zip(values, inputs.split(), strict=True)
            return function(*(limit(value) if kind == "N" else value for value, kind in pairs))

        return simple(run, inputs.replace("N", "u32"), f"wrap clamp {modifiers}")(form)

    return decode


def _move(form: Form) -> Action:
    """`mov`, which also packs `{low, high}` into one register and unpacks it."""
    form.allow("v2 v4 v8")
    (own,) = form.types
    targets, sources = map(elements, form.operands)
    if len(targets) == len(sources) == 1:
        write, read = form.writer(targets[0], own), form.reader(sources[0], own)
        return lambda m, mask: write(m, mask, read(m))
    bits = 8 * TYPES[own].itemsize * (len(targets) if form.modifiers else 1)
    part = f"b{bits // len(targets)}"
    write = form.vector_writer(form.operands[0], part)
    read = form.vector_reader(form.operands[1], f"b{bits // len(sources)}")
    return lambda m, mask: write(m, mask, read(m).view(TYPES[part]))


DECODERS: dict[str, Decoder] = {
    "and": simple(np.bitwise_and, "T T"),
    "or": simple(np.bitwise_or, "T T"),
    "xor": simple(np.bitwise_xor, "T T"),
    "not": simple(np.invert, "T"),
    "cnot": simple(np.logical_not, "T"),
    "lop3": simple(_logic, "T T T T"),
    "shl": simple(_shift_left, "T u32"),
    "shr": simple(_shift_right, "T u32"),
    "shf.l": _counted(lambda a, b, n: (b.astype("u8") << 32 | a) >> 32 - n, "T T N", "l"),
    "shf.r": _counted(lambda a, b, n: (b.astype("u8") << 32 | a) >> n, "T T N", "r"),
    "bfe": simple(_field, "T u32 u32"),
    "bfi": simple(_insert, "T T u32 u32"),
    "bmsk": _counted(lambda start, length: (1 << length) - 1 << start, "N N"),
    "szext": _counted(lambda a, n: _field(a, n & 0, n), "T N"),
    "prmt": simple(_permute, "T T T"),
    "brev": simple(_reverse, "T"),
    "popc": simple(np.bitwise_count, "T"),
    "clz": simple(lambda a: _bits(a) - _length(a), "T"),
    "bfind": _find,
    "fns": simple(_find_nth, "T u32 s32"),
    "mov": _move,
}

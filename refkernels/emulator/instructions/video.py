"""The video instructions: arithmetic on the bytes and halves of words."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refkernels.emulator.arrays import Array, Mask
from refkernels.emulator.instructions.atomics import REDUCTIONS
from refkernels.emulator.instructions.handlers import Decoder, apply
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form, Reader
from refkernels.emulator.ptx.types import TYPES

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vmin": np.minimum,
    "vmax": np.maximum,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vavrg": lambda a, b: a + b + (a + b >= 0) >> 1,
}


def _on_each_part(form: Form) -> Action:
    """Arithmetic on each byte or half of a word."""
    form.allow("sat add")
    operation, size = _OPERATIONS[form.name[:-1]], 4 // int(form.name[-1])
    to, left, right = (np.dtype(f"{TYPES[type_].kind}{size}") for type_ in form.types)

    def run(a: Array, b: Array, c: Array) -> Any:
        parts = operation(a[:, None].view(left).astype(np.int64), b[:, None].view(right))
        if "add" in form.modifiers:
            return c + parts.sum(axis=1)
        if "sat" in form.modifiers:
            parts = np.clip(parts, np.iinfo(to).min, np.iinfo(to).max)
        return parts.astype(to).view(np.uint32)[:, 0]

    return apply(form, run, "b32", ["b32"] * 3)


_SHIFTS: dict[str, Callable[..., Any]] = {"vshl": np.left_shift, "vshr": np.right_shift}


def _find_part(operand: str) -> tuple[str, int, int]:
    """The register of an operand such as `r.b1` or `r.h0`, and its part's first bit and width."""
    register, _, part = operand.partition(".")
    bits = {"b": 8, "h": 16, "": 32}[part[:1]]
    return register, bits * int(part[1:] or 0), bits


def _on_one_part(form: Form) -> Action:
    """One operation on a word or a part of it. A third operand is combined or merged with that."""
    form.allow("sat clamp wrap add min max")
    operation, words = (_OPERATIONS | _SHIFTS)[form.name], form.modifiers
    target, start, bits = _find_part(form.operands[0])
    low = -(2 ** (bits - 1)) if form.types[0] == "s32" else 0
    second = next((REDUCTIONS[word] for word in words if word in REDUCTIONS), None)

    def part_reader(operand: str, type_: str) -> Reader:
        register, first, width = _find_part(operand)
        read = form.reader(register, type_)
        return lambda m: (read(m) << 32 - first - width >> 32 - width).astype(np.int64)

    write = form.writer(target, "b32")
    reads = list(map(part_reader, form.operands[1:], [*form.types[1:], form.types[0]]))

    def run(m: Machine, mask: Mask) -> None:
        a, b, *c = (read(m) for read in reads)
        if form.name in _SHIFTS:
            b = b & 31 if "wrap" in words else np.minimum(b, 32)
        result = operation(a, b) << 30 >> 30  # the ISA keeps 34 bits
        if "sat" in words:
            result = np.clip(result, low, low + 2**bits - 1)
        if second:
            result = second(result, *c)
        elif c:
            field = 2**bits - 1 << start
            result = c[0] & ~field | result << start & field
        write(m, mask, result)

    return run


DECODERS: dict[str, Decoder] = {
    **{f"{name}{parts}": _on_each_part for name in _OPERATIONS for parts in (2, 4)},
    **dict.fromkeys([*_OPERATIONS, *_SHIFTS], _on_one_part),
}

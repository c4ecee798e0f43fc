"""Integer arithmetic."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refkernels.emulator.arrays import Array, Mask
from refkernels.emulator.instructions.handlers import Decoder, apply, simple
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form
from refkernels.emulator.ptx.types import TYPES

_CARRY = "%carry"


def _high(a: Array, b: Array) -> Any:
    """The upper half of a product."""
    if a.itemsize < 8:
        return (a.astype(f"{a.dtype.kind}8") * b >> 8 * a.itemsize).astype(a.dtype)
    (a1, a0), (b1, b0) = ((x >> 32, (x & 2**32 - 1)) for x in (a, b))
    low = (a0 * b0).view(np.uint64) >> 32
    middle = a1 * b0 + low.view(a.dtype)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 2**32 - 1) >> 32)


def _with_carry(form: Form, first: Callable[..., Any]) -> Action:
    """`.cc` sets the carry flag, and `addc`, `subc` and `madc` take it in.

    A card subtracts by adding the complement, so after a subtraction the flag means "no borrow".
    """
    (own,) = form.types
    unsigned = f"u{own[1:]}"
    write, last = form.writer(form.operands[0], unsigned), form.reader(form.operands[-1], unsigned)
    reads = [form.reader(operand, own) for operand in form.operands[1:-1]]

    def run(m: Machine, mask: Mask) -> None:
        before = m.registers.get(_CARRY, np.array([False]))
        a, b = first(*(read(m) for read in reads)).view(TYPES[unsigned]), last(m)
        subtracts = form.name.startswith("sub")
        carry = before if form.name.endswith("c") else subtracts
        total = a + (~b if subtracts else b) + carry
        after = (total < a) | (total == a) & carry
        write(m, mask, total)
        if "cc" in form.modifiers:
            m.registers[_CARRY] = after if mask is None else np.where(mask, after, before)

    return run


def _add(form: Form) -> Action:
    operation = np.add if form.name.startswith("add") else np.subtract
    if not form.types:
        return _on_halves(form, operation)
    form.allow("sat cc")
    (own,) = form.types
    if "cc" in form.modifiers or form.name.endswith("c"):
        return _with_carry(form, lambda a: a)
    if "sat" in form.modifiers:
        limits = -(2**31), 2**31 - 1
        return apply(form, lambda *x: operation(*x, dtype=np.int64).clip(*limits), own, [own] * 2)
    return apply(form, operation, own, [own] * 2)


def _multiply(form: Form) -> Action:
    """`mul` and `mad`, and their forms for 24 bits."""
    form.allow("lo hi wide cc")
    (own,) = form.types
    result = f"{own[0]}{2 * int(own[1:])}" if "wide" in form.modifiers else own
    wide = TYPES[result]

    def short(a: Array, b: Array) -> Any:
        whole = (a << 8 >> 8).astype(np.int64) * (b << 8 >> 8)
        return (whole >> 16 if "hi" in form.modifiers else whole).astype(a.dtype)

    products: dict[str, Callable[..., Any]] = {
        "lo": np.multiply,
        "hi": _high,
        "wide": lambda a, b: np.multiply(a, b, dtype=wide),
    }
    product = short if form.name.endswith("24") else products[form.modifiers[0]]
    if "cc" in form.modifiers or form.name == "madc":
        return _with_carry(form, product)
    if form.name.startswith("mul"):
        return apply(form, product, result, [own, own])
    return apply(form, lambda a, b, c: product(a, b) + c, result, [own, own, result])


def _on_halves(form: Form, operation: Callable[..., Any]) -> Action:
    """Arithmetic on pairs of 16-bit integers, or on a word with `.relu`."""
    form.allow("relu s16x2 u16x2")
    (own,) = (TYPES[word.removesuffix("x2")] for word in form.words if word != "relu")

    def on_halves(a: Array, b: Array) -> Any:
        result = operation(a[:, None].view(own), b[:, None].view(own))
        return (np.maximum(result, 0) if "relu" in form.modifiers else result).view(np.uint32)[:, 0]

    return apply(form, on_halves, "b32", ["b32"] * 2)


def _extreme(form: Form) -> Action:
    choose = np.minimum if form.name == "min" else np.maximum
    return _on_halves(form, choose) if form.modifiers else simple(choose, "T T")(form)


def _dot(form: Form) -> Action:
    """`dp4a` and `dp2a`, which the compiler finds in sums of small digits times strides."""
    form.allow("lo hi" if form.name == "dp2a" else "")
    terms, first = int(form.name[2]), 2 if "hi" in form.modifiers else 0
    left, right = (TYPES[type_].kind for type_ in form.types)

    def dot(a: Array, b: Array, c: Array) -> Any:
        parts = a[:, None].view(f"{left}{4 // terms}").astype(np.int64)
        return c + (parts * b[:, None].view(f"{right}1")[:, first : first + terms]).sum(1)

    return apply(form, dot, "b32", ["b32"] * 3)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(["add", "addc", "sub", "subc"], _add),
    **dict.fromkeys(["mul", "mad", "madc", "mul24", "mad24"], _multiply),
    **dict.fromkeys(["min", "max"], _extreme),
    **dict.fromkeys(["dp2a", "dp4a"], _dot),
    "div": simple(lambda a, b: (a - np.fmod(a, b)) // b, "T T"),
    "rem": simple(np.fmod, "T T"),
    "neg": simple(np.negative, "T"),
    "abs": simple(np.abs, "T"),
    "sad": simple(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, "T T T"),
}

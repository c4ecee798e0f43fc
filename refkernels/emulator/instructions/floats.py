"""Float arithmetic. An approximate instruction gives the nearest value, as a card may not."""

from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.instructions.handlers import Decoder, apply, simple
from refkernels.emulator.instructions.rounding import clamp, narrow, to_odd
from refkernels.emulator.machine import Action
from refkernels.emulator.ptx.operands import Form

FLOAT_TYPES = frozenset(["f16", "f16x2", "bf16", "bf16x2", "f32", "f32x2", "f64"])
_NAN = np.array(0x7FFFFFFF, np.uint32).view(np.float32)
_DIRECTED = ("rz", "rm", "rp")


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The nearest sum, and its error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """Dekker's product: each factor is split in halves whose products are exact."""
    a1, b1 = (x * (2**27 + 1) - (x * (2**27 + 1) - x) for x in (a, b))
    product, a0, b0 = a * b, a - a1, b - b1
    return product, a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0


def _fma_f64(a: Array, b: Array, c: Array) -> Array:
    """`fma` with one rounding, by Boldo and Melquiond's method, or by fractions at extremes."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product, lost = _two_product(a, b)
    total, left = _two_sum(c, product)
    rest = to_odd(*_two_sum(left, lost))
    result = np.where(rest == 0, total, total + rest)
    finite = np.isfinite(a) & np.isfinite(b)
    regular = finite & np.isfinite(c) & (a != 0) & (b != 0)
    result = np.where(regular, result, np.where(finite & np.isinf(c), c, product + c))
    for i in np.flatnonzero(regular & ((np.abs(product) < 2.0**-900) | ~np.isfinite(result))):
        exact = Fraction(a[i]) * Fraction(b[i]) + Fraction(c[i])
        fits = abs(exact) < 2**1024 - 2**970
        result[i] = float(exact) if fits else np.inf if exact > 0 else -np.inf
    return result


def _fma(a: Array, b: Array, c: Array) -> Any:
    return np.multiply(a, b, dtype=np.float64) + c


def _in_float64(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    return lambda a: function(a.astype(np.float64))


# Opcode: its nearest result, and a fraction with the sign of the exact result less a candidate.
_ROUNDED: dict[str, tuple[Callable[..., Any], Callable[..., Fraction]]] = {
    "add": (np.add, lambda r, a, b: a + b - r),
    "sub": (np.subtract, lambda r, a, b: a - b - r),
    "mul": (np.multiply, lambda r, a, b: a * b - r),
    "fma": (_fma, lambda r, a, b, c: a * b + c - r),
    "div": (np.divide, lambda r, a, b: a / b - r),
    "rcp": (np.reciprocal, lambda r, a: 1 / a - r),
    "sqrt": (np.sqrt, lambda r, a: a - r * r),
}
_ROUNDED["mad"] = _ROUNDED["fma"]


def _round_toward(
    name: str, nearest: Callable[..., Any], own: str, mode: str
) -> Callable[..., Any]:
    def of_f32(*inputs: Array) -> Array:
        a, *rest = (x.astype(np.float64) for x in inputs)
        if name not in ("add", "sub", "fma", "mad"):  # float64 has the digits to decide these
            return narrow(nearest(a, *rest), own, mode)
        a, b = a * rest[0] if len(rest) == 2 else a, -rest[-1] if name == "sub" else rest[-1]
        return narrow(to_odd(*_two_sum(a, b)), own, mode)

    def of_f64(*inputs: Array) -> Array:
        columns = np.stack(np.broadcast_arrays(nearest(*inputs), *inputs), axis=1)
        result, errors = columns[:, 0], np.zeros(len(columns))
        for i in np.flatnonzero(np.isfinite(columns).all(axis=1)):
            error = _ROUNDED[name][1](*map(Fraction, columns[i]))
            errors[i] = (error > 0) - (error < 0)
        overflows = np.isinf(result) & np.isfinite(columns[:, 1:]).all(axis=1)
        overflows &= (columns[:, -1] != 0) | (name not in ("div", "rcp"))
        errors[overflows] = -np.sign(result[overflows])
        moves = (-result if mode == "rz" else 1 if mode == "rp" else -1) * errors > 0
        return np.where(moves, np.nextafter(result, errors * np.inf), result)

    rounded = of_f32 if own == "f32" else of_f64
    if mode != "rm" or name not in ("add", "sub", "fma", "mad"):
        return rounded

    def down(*inputs: Array) -> Array:
        """A sum that cancels is -0 when rounding down, so round the negated sum up."""
        negated = [x if (i, len(inputs)) == (1, 3) else -x for i, x in enumerate(inputs)]
        return np.asarray(-_round_toward(name, nearest, own, "rp")(*negated))

    return down


def _arithmetic(form: Form) -> Action:
    form.allow("rn rz rm rp ftz sat relu approx full")
    (own,) = form.types
    function = _ROUNDED[form.name][0]
    if function is _fma and own == "f64":
        function = _fma_f64
    for mode in set(_DIRECTED).intersection(form.modifiers):
        function = _round_toward(form.name, function, own.removesuffix("x2"), mode)
    inputs = [own] * (len(form.operands) - 1)
    if "sat" in form.modifiers or "relu" in form.modifiers:
        return apply(form, lambda *x: clamp(function(*x), form.modifiers), own, inputs)
    return apply(form, function, own, inputs)


def _extreme(form: Form) -> Action:
    """`min` and `max`. -0 is less than +0, and a NaN loses unless the instruction has `.NaN`."""
    form.allow("ftz NaN abs xorsign")
    (own,) = form.types
    beats = np.less if form.name == "min" else np.greater

    def choose(a: Array, b: Array) -> Any:
        wins = beats(a, b) | (a == b) & beats(np.signbit(b), np.signbit(a))
        chosen = np.where(wins | np.isnan(a if "NaN" in form.modifiers else b), a, b)
        return np.where(np.isnan(chosen), _NAN, chosen)

    def run(*values: Array) -> Any:
        chosen = reduce(choose, map(np.abs, values) if "abs" in form.modifiers else values)
        if "xorsign" in form.modifiers:
            return np.where(np.signbit(values[0]) ^ np.signbit(values[1]), -chosen, chosen)
        return chosen

    return apply(form, run, own, [own] * (len(form.operands) - 1))  # three, from sm_100 on


_APPROXIMATE: dict[str, Callable[[Array], Any]] = {
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}

ON_FLOATS: dict[str, Decoder] = {
    **dict.fromkeys(_ROUNDED, _arithmetic),
    **{name: simple(_in_float64(f), "T", "approx ftz") for name, f in _APPROXIMATE.items()},
    **dict.fromkeys(["min", "max"], _extreme),
    "neg": simple(np.negative, "T", "ftz"),
    "abs": simple(np.abs, "T", "ftz"),
    "copysign": simple(lambda sign, size: np.copysign(size, sign), "T T"),
}

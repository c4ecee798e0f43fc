"""`cvt`: between integers, floats, and pairs of 16-, 8-, 6- and 4-bit floats."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.instructions.handlers import Decoder, apply
from refkernels.emulator.instructions.rounding import FORMATS, MODES, clamp, narrow, to_odd
from refkernels.emulator.machine import Action
from refkernels.emulator.ptx.operands import Form
from refkernels.emulator.ptx.types import HALVES, TYPES

_TO_WHOLE = {f"{mode}i": function for mode, function in MODES.items()}
_PAIRS = {f"{name}x2": name for name in FORMATS if name not in TYPES and name != "tf32"}
"""The narrow formats, which come two to a register."""
_MODIFIERS = " ".join([*MODES, *_TO_WHOLE, *_PAIRS, "tf32 ftz sat satfinite relu"])


def _code_bits(name: str) -> int:
    return 4 if name == "e2m1" else 8


def _unpack(form: Form, to: str, name: str) -> Action:
    bits = _code_bits(name)
    codes = np.arange(4**bits)[:, None] >> np.array([0, bits]) & 2**bits - 1
    codes &= 63 if name in ("e2m3", "e3m2") else 255
    with np.errstate(invalid="ignore"):
        values = codes.astype(np.uint8).view(FORMATS[name]).astype(np.float32)
        values = np.maximum(values, 0) if "relu" in form.modifiers else values
        table = values.astype(HALVES[to.removesuffix("x2")]).view(np.uint32)[:, 0]
    return apply(form, table.take, "b32", [f"b{2 * bits}"])


def _pack(form: Form, name: str, source: str, rounded: Callable[[Array], Array]) -> Action:
    """The first input goes to the upper half."""
    bits = _code_bits(name)

    def pack(*inputs: Array) -> Any:
        values = inputs[0] if len(inputs) == 1 else np.stack(np.broadcast_arrays(*inputs[::-1]), 1)
        if name in HALVES:
            return rounded(values)
        values = rounded(np.abs(values) if name == "ue8m0" else values)
        if name == "ue8m0":  # it has no zero
            values = np.maximum(values, 2.0**-127)
        codes = values.astype(FORMATS[name]).view(np.uint8).astype(np.uint16)
        # A format with no NaN gives its largest number, and that has the same code.
        codes[np.isnan(values)] = {"e2m1": 7, "e2m3": 31, "e3m2": 31, "ue8m0": 255}.get(name, 127)
        return codes[:, 0] | codes[:, 1] << bits

    result = f"{name}x2" if name in HALVES else f"b{2 * bits}"
    return apply(form, pack, result, [source] * (len(form.operands) - 1))


def _to_integer(form: Form, to: str, source: str) -> Callable[[Array], Any]:
    limits = np.iinfo(TYPES[to])
    if source[0] in "su":
        if "sat" not in form.modifiers:
            return lambda value: value
        own = np.iinfo(TYPES[source])
        return lambda value: np.clip(value, max(limits.min, own.min), min(limits.max, own.max))
    (rounding,) = (_TO_WHOLE[word] for word in form.modifiers if word in _TO_WHOLE)
    wide = "64" in to or "64" in source
    not_a_number = np.array(2 ** (limits.bits - 1) if wide else 0, np.uint64).astype(TYPES[to])

    def convert(value: Array) -> Any:
        whole = rounding(value.astype(np.float64))
        inside = np.maximum(np.nan_to_num(whole), limits.min).astype(TYPES[to])
        inside = np.where(np.isnan(whole), not_a_number, inside)
        return np.where(whole >= limits.max, limits.max, inside)

    return convert


def _to_float(form: Form, name: str, source: str) -> Callable[[Array], Array]:
    words = form.modifiers
    mode = next((word for word in words if word in MODES), "rn")
    whole = next((_TO_WHOLE[word] for word in words if word in _TO_WHOLE), None)
    # NumPy's own conversions round once and to nearest, but bfloat16's goes through float32.
    native = name in TYPES and (name != "bf16" or source == "f32") and mode == "rn"

    def convert(value: Array) -> Array:
        value = clamp(whole(value) if whole else value, words)
        if native and "satfinite" not in words:
            return value
        wide = value.astype(np.float64)
        if source in ("s64", "u64"):
            error = (value >> 32 << 32).astype(np.float64) - wide + (value & 2**32 - 1)
            if name == "f64":
                toward = {"rz": -wide, "rm": -1, "rp": 1}[mode] * error > 0
                return np.where(toward, np.nextafter(wide, error * np.inf), wide)
            wide = to_odd(wide, error)
        return narrow(wide, name, mode, "satfinite" in words)

    return convert


def _pack_integers(form: Form) -> Action:
    """Pack two saturated integers, and above them the low bits of a third."""
    form.allow("pack sat u4 s4 u2 s2")
    to = form.words[2]
    bits = int(to[1:])
    low = -(2 ** (bits - 1)) if to[0] == "s" else 0

    def pack(a: Array, b: Array, *rest: Array) -> Any:
        a, b = (np.clip(x, low, low + 2**bits - 1) & 2**bits - 1 for x in (a, b))
        return sum(rest) << 2 * bits | a << bits | b

    return apply(form, pack, "b32", ["s32"] * (len(form.operands) - 1))


def _convert(form: Form) -> Action:
    if "pack" in form.modifiers:
        return _pack_integers(form)
    form.allow(_MODIFIERS)
    to, source = (word for word in form.words if word in TYPES or word in (*_PAIRS, "tf32"))
    if source in _PAIRS:
        return _unpack(form, to, _PAIRS[source])
    name = to.removesuffix("x2")
    if name not in FORMATS:
        return apply(form, _to_integer(form, to, source), to, [source])
    rounded = _to_float(form, name, source)
    if name != to:
        return _pack(form, name, source, rounded)
    return apply(form, rounded, "f32" if to == "tf32" else to, [source])


DECODERS: dict[str, Decoder] = {"cvt": _convert}

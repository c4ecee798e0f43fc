"""Rounding float64 values to a narrower format, in each of the PTX ISA's modes."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.ptx.types import HALVES

FORMATS: dict[str, Any] = {
    **HALVES,
    "f32": np.float32,
    "f64": np.float64,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
MODES: dict[str, Callable[[Array], Any]] = {
    "rn": np.rint,
    "rna": lambda value: np.trunc(value + np.copysign(0.5, value)),
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
}


def narrow(value: Array, format_: str, mode: str, saturates: bool = False) -> Array:
    """The number of the format that each value rounds to, still as float64."""
    limits = ml_dtypes.finfo(FORMATS[format_])  # type: ignore[no-untyped-call]
    digits = 10 if format_ == "tf32" else limits.nmant
    step = np.maximum(np.frexp(value)[1] - 1, limits.minexp) - digits
    rounded = np.ldexp(MODES[mode](np.ldexp(value, -step)), step)
    largest = float(limits.max) if format_ != "tf32" else (2 - 2.0**-10) * 2.0**127
    held = np.clip(rounded, -largest, largest)
    if saturates:
        return np.asarray(held)
    inward = {"rz": True, "rm": value > 0, "rp": value < 0}.get(mode, False) & np.isfinite(value)
    return np.asarray(np.where((held == rounded) | inward, held, rounded * np.inf))


def clamp(value: Array, modifiers: list[str]) -> Array:
    """Under `.sat` a result lies in 0 to 1, and NaN becomes 0. Under `.relu` it is not negative."""
    if "sat" in modifiers:
        return np.where(value > 0, np.minimum(value, 1), 0)
    return np.where(value <= 0, 0, value) if "relu" in modifiers else value


def to_odd(value: Array, error: Array) -> Array:
    """A float64 that narrows as the exact `value + error` would, in any mode."""
    even = value.view(np.uint64) & 1 == 0
    moves = even & (error != 0) & np.isfinite(error)
    return np.where(moves, np.nextafter(value, np.copysign(np.inf, error)), value)

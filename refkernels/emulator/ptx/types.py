"""PTX's types as NumPy dtypes, and its constants as arrays."""

from functools import cache, lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from refkernels.emulator.arrays import Array

HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
TYPES: dict[str, np.dtype[Any]] = {
    "pred": np.dtype(bool),
    **{
        f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
        for letter, kind in ("bu", "uu", "si")
        for size in (1, 2, 4, 8)
    },
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    "f32x2": np.dtype("u8"),
    **{half: np.dtype("u2") for half in HALVES},
    **{f"{half}x2": np.dtype("u4") for half in HALVES},
}
RAW_TYPES = {1: TYPES["pred"], **{bits: TYPES[f"b{bits}"] for bits in (8, 16, 32, 64)}}


@cache
def half_values(half: str) -> Array:
    """The float64 value of each 16-bit pattern."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.arange(2**16, dtype=np.uint16).view(HALVES[half]), np.float64)


@lru_cache(maxsize=4096)
def immediate(text: str, dtype: np.dtype[Any]) -> Array:
    if text[:2].lower() in ("0f", "0d"):
        size = 4 if text[1] in "fF" else 8
        bits = np.array([int(text[2:], 16)], f"u{size}")
        return (bits.view(f"f{size}") if dtype.kind == "f" else bits).astype(dtype)
    if dtype.kind == "f":
        return np.array([float(text)], dtype)
    if "." in text and dtype.kind == "u":  # stores and moves take a float as its bits
        return np.array([float(text)], f"f{dtype.itemsize}").view(dtype)
    return np.array([int(text.rstrip("U"), 0) % 2**64], np.uint64).astype(dtype)

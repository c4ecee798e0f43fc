"""`mma`, plain and block-scaled. The fragment orders are those of the PTX ISA.

Lane `4 * g + t` holds rows g and g + 8 of A and of the sums, and column g of B. Of each four
registers' worth of k, it holds the t-th.
"""

import re
from collections.abc import Callable
from functools import cache
from math import prod

import ml_dtypes
import numpy as np

from refkernels.emulator.arrays import LANES, Array, Mask
from refkernels.emulator.faults import refuse
from refkernels.emulator.instructions.handlers import Decoder
from refkernels.emulator.instructions.rounding import FORMATS
from refkernels.emulator.instructions.warp import uniform, whole_warps
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form, elements
from refkernels.emulator.ptx.types import HALVES, TYPES, half_values

_Factor = Callable[[Machine, Array], Array]
"""A function that reads some warps' A or B, as `[warp, row of A or column of B, k]`."""

_BYTES = np.arange(256, dtype=np.uint8)
_NIBBLES = np.stack([_BYTES & 15, _BYTES >> 4], 1)
_IN_BYTES = {
    "e2m1": _NIBBLES.view(ml_dtypes.float4_e2m1fn),
    "u4": _NIBBLES,
    "s4": (_NIBBLES ^ 8).view(np.int8) - 8,
    "u8": _BYTES,
    "s8": _BYTES.view(np.int8),
    **{name: _BYTES.view(FORMATS[name]) for name in ("e4m3", "e5m2")},
}
"""The values in each byte, for the types that are no wider."""
FACTORS = (*_IN_BYTES, *HALVES, "tf32", "f64")
_SCALES = {
    # The ISA gives a ue4m3 byte with its top bit set no value.
    "ue4m3": np.minimum(_BYTES, 127).view(ml_dtypes.float8_e4m3fn).astype(np.float64),
    "ue8m0": np.where(_BYTES < 255, 2.0 ** (np.arange(256) - 127), np.nan),
}


@cache
def unpacker(type_: str) -> Callable[[Array], Array]:
    """A function that turns registers or bytes into float64 values, along the last axis."""
    if type_ == "tf32":
        return lambda a: (a.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(np.float64)
    if type_ == "f64":
        return lambda a: a.view(np.float64)
    with np.errstate(invalid="ignore"):
        table = half_values(type_) if type_ in HALVES else _IN_BYTES[type_].astype(np.float64)
    index = np.uint16 if type_ in HALVES else np.uint8
    return lambda a: table.take(a.view(index), axis=0).reshape(*a.shape[:-1], -1)


@cache
def _find_order(shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    return np.arange(prod(shape)).reshape(shape).transpose(axes).ravel()


def _transpose_each_warp(values: Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """NumPy copies short axes slowly, so this gathers by a table."""
    return values.reshape(-1, prod(shape)).take(_find_order(shape, axes), axis=1)


def fragment(values: Array, lines: int, registers: int) -> Array:
    """A's or B's values, `[thread, value]`, as `[warp, row of A or column of B, k]`."""
    shape = 8, 4, registers * 8 // lines, lines // 8, values.shape[1] // registers
    by_line = _transpose_each_warp(values, shape, (3, 0, 2, 1, 4))
    return by_line.reshape(len(by_line), lines, -1)


def types_of(form: Form) -> list[str]:
    """The types of D, A, B and, but for `wgmma`, of C."""
    return [word for word in form.words if word in FACTORS or word in ("f32", "s32")]


def accumulator(form: Form, source: str) -> Callable[[Machine, Mask, Array, Array, Array], None]:
    """A function that multiplies some warps' A and B, and adds `source` where `keeps` is set."""
    type_ = types_of(form)[0]
    bits = "b32" if type_ == "f16" else type_
    read, write = form.vector_reader(source, bits), form.vector_writer(form.operands[0], bits)
    dtype = np.dtype(FORMATS.get(type_, np.int32))

    def accumulate(m: Machine, mask: Mask, a: Array, b: Array, keeps: Array) -> None:
        threads = m.threads(mask)
        products = a @ b.swapaxes(1, 2)
        _, rows, columns = products.shape
        m.report.multiply_adds += a.size * columns
        held = _transpose_each_warp(products, (rows // 8, 8, columns // 8, 4, 2), (1, 3, 2, 0, 4))
        sums = read(m).view(dtype)
        part = slice(None) if len(threads) == m.size else threads
        total = held.reshape(len(threads), -1)
        total += sums[part] if keeps.all() else np.where(keeps[:, None], sums, 0)[part]
        if type_ == "s32":
            total = total.astype(np.int64)
            total = np.clip(total, -(2**31), 2**31 - 1) if "satfinite" in form.modifiers else total
        sums[part] = total
        in_place = source == form.operands[0]  # then the other threads keep their own
        write(m, None if in_place else mask, sums.view(TYPES[bits]))

    return accumulate


def _scale_lanes(lines: int) -> Array:
    """The lane that gives each line's scales when thread-id is 0."""
    line = np.arange(lines)
    return 4 * (line % 8) + line // 8


def _plain(form: Form, operand: str, type_: str, lines: int) -> _Factor:
    read = form.vector_reader(operand, "b64" if type_ == "f64" else "b32")
    unpack, registers = unpacker(type_), len(elements(operand))
    return lambda m, warps: fragment(unpack(m.of(warps.ravel(), read(m))), lines, registers)


def _apply_scales(form: Form, plain: _Factor, blocks: int, scale: str, selectors: str) -> _Factor:
    """Thread-id picks the lanes of each four that give the scales, and byte-id their first byte."""
    words, values = form.reader(scale, "b32"), _SCALES[form.modifiers[-1]]
    byte_id, thread_id = (form.reader(selector, "u16") for selector in elements(selectors))

    def selector(m: Machine, warps: Array, name: str, given: Array, valid: range) -> Array | int:
        if len(given) == 1 and int(given[0]) in valid:
            return int(given[0])
        chosen = uniform(m, warps, given, name)
        detail = f"gives mma the {name} {{}}, which is not one of {list(valid)}"
        refuse("undefined", ~np.isin(chosen, valid), warps[:, 0], detail, chosen)
        return chosen[:, None, None]

    def factor(m: Machine, warps: Array) -> Array:
        matrix = plain(m, warps)
        _, lines, k = matrix.shape
        byte = selector(m, warps, "byte-id", byte_id(m), range(0, 4, blocks)) + np.arange(blocks)
        lane = selector(m, warps, "thread-id", thread_id(m), range(LANES // lines)) * (lines // 8)
        givers = warps[:, :1, None] + lane + _scale_lanes(lines)[:, None]
        scales = values[m.of(givers, words(m)) >> 8 * byte & 255]
        return np.asarray(matrix * scales.repeat(k // blocks, axis=2))

    return factor


def _factors(form: Form) -> list[_Factor]:
    (shape,) = filter(None, (re.fullmatch(r"m(8|16)n8k(\d+)", word) for word in form.modifiers))
    sums, *types, addend = types_of(form)
    known = f"sync aligned row col satfinite rn {shape[0]} {' '.join(FACTORS)}"
    if sums != addend or (shape[0] == "m8n8k4" and sums != "f64"):
        raise form.unknown("it knows neither m8n8k4 on float16, nor a C of another type than D")
    operands = zip(form.operands[1:3], types, (int(shape[1]), 8), strict=True)
    factors = [_plain(form, *each) for each in operands]
    if shape[2] != "64" and "e2m1" in types:
        raise form.unknown("it knows e2m1 only with k = 64")
    if "block_scale" not in form.modifiers:
        form.allow(f"{known} kind::f8f6f4")
        return factors
    scale = form.modifiers[-1]
    if scale not in _SCALES:
        raise form.unknown("it knows ue4m3 and ue8m0 scales")
    blocks = int(shape[2]) // (16 if scale == "ue4m3" else 32)
    kinds = "kind::mxf4nvf4 kind::mxf4 kind::mxf8f6f4"
    form.allow(f"{known} {kinds} block_scale scale_vec::{blocks}X {scale}")
    return [
        _apply_scales(form, factors[i], blocks, *form.operands[4 + 2 * i :][:2]) for i in (0, 1)
    ]


def _mma(form: Form) -> Action:
    if {"sp", "sp::ordered_metadata", "b1"} & {*form.modifiers}:
        raise form.unknown("it knows no sparse or one-bit mma")
    (a, b), accumulate = _factors(form), accumulator(form, form.operands[3])
    always = np.array([True])

    def run(m: Machine, mask: Mask) -> None:
        warps = whole_warps(m, mask)
        accumulate(m, mask, a(m, warps), b(m, warps), always)

    return run


DECODERS: dict[str, Decoder] = {"mma": _mma}

"""An instruction's modifiers, types and operands, as functions of the machine's registers.

A register is an array with one entry for each thread, or a single entry if all threads agree. It
has the type that was last written to it, and is replaced, never changed in place.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, lru_cache
from operator import is_
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from refkernels.emulator.faults import PtxError
from refkernels.emulator.parser import Instruction, Program
from refkernels.emulator.special_registers import CLOCKS, SPECIAL

if TYPE_CHECKING:
    from refkernels.emulator.machine import Machine

Array = NDArray[Any]
Mask = NDArray[np.bool_] | None
"""The threads that run an instruction. None stands for all that are alive."""
Reader = Callable[["Machine"], Array]
Writer = Callable[["Machine", Mask, Array], None]
Action = Callable[["Machine", Mask], None]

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
_RAW = {1: TYPES["pred"], **{bits: TYPES[f"b{bits}"] for bits in (8, 16, 32, 64)}}


@cache
def half_values(half: str) -> Array:
    """The float64 value of each 16-bit pattern."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.arange(2**16, dtype=np.uint16).view(HALVES[half]), np.float64)


@cache
def _split(opcode: str) -> tuple[str, list[str], list[str], list[str]]:
    name, *words = opcode.split(".")
    words = [word for word in words if not word.startswith(("L1::", "L2::"))]  # mere cache hints
    return name, words, [w for w in words if w in TYPES], [w for w in words if w not in TYPES]


class Form:
    """One instruction, taken apart. 16-bit floats are read as float64 and narrowed when written."""

    def __init__(self, instruction: Instruction, program: Program) -> None:
        self.instruction, self.program = instruction, program
        self.name, self.words, self.types, self.modifiers = _split(instruction.opcode)
        has_policy = "L2::cache_hint" in instruction.opcode
        self.operands = instruction.operands[: -1 if has_policy else None]

    def unknown(self, why: str) -> PtxError:
        text = f"{self.instruction.opcode} {', '.join(self.operands)}".strip()
        return PtxError(f"the emulator cannot run `{text}` at {self.instruction.line}: {why}")

    def allow(self, modifiers: str) -> None:
        for modifier in self.modifiers:
            if f" {modifier} " not in f" {modifiers} ":
                raise self.unknown(f"it does not know .{modifier} on {self.name}")

    def label(self, operand: str) -> int:
        target = self.program.labels.get(self.instruction.scope[operand])
        if target is None:
            raise self.unknown(f"there is no label {operand}")
        return target

    def registers(self, text: str) -> list[str]:
        """The registers that some operands name."""
        names = (self.instruction.scope[word] for word in re.findall(r"[%$\w]+", text))
        return [name for name in names if name in self.program.register_bits]

    def is_predicate(self, operand: str) -> bool:
        return self.program.register_bits.get(self.instruction.scope[operand]) == 1

    def reader(self, operand: str, type_: str) -> Reader:
        """The operand's value for each thread. A pair of 16-bit floats gives two columns."""
        dtype, half = TYPES[type_], type_.removesuffix("x2")
        if type_ == "f32x2":
            pair = self.reader(operand, "b64")
            return lambda m: pair(m)[:, None].view(np.float32)
        if half in HALVES:
            bits, table = self.reader(operand, f"b{8 * dtype.itemsize}"), half_values(half)
            if half == type_:
                return lambda m: table.take(bits(m))
            return lambda m: table.take(bits(m)[:, None].view(np.uint16))
        if operand[0] in "-0123456789" or operand == "WARP_SZ":
            constant = immediate(operand.replace("WARP_SZ", "32"), dtype)
            return lambda m: constant
        if operand[0] == "!":
            negated = self.reader(operand[1:], type_)
            return lambda m: ~negated(m)
        if "+" in operand:
            address = self.address(f"[{operand}]")
            return lambda m: address(m).astype(dtype)
        if operand in CLOCKS:
            return lambda m: np.array([m.now]).astype(dtype)
        name, raw = self._register(operand)
        if raw.itemsize != dtype.itemsize:
            sized = _RAW[8 * dtype.itemsize]
            return lambda m: m.registers[name].view(raw).astype(sized).view(dtype)

        def read(m: Machine) -> Array:
            value = m.registers[name]
            return value if value.dtype is dtype else value.view(dtype)

        return read

    def writer(self, operand: str, type_: str) -> Writer:
        """Writes the threads of a mask. A register wider than the type is extended by its sign."""
        if operand == "_":
            return lambda m, mask, value: None
        (name, raw), dtype = self._register(operand), TYPES[type_]
        half = np.float32 if type_ == "f32x2" else HALVES.get(type_.removesuffix("x2"))
        if half:
            bits = self.writer(operand, f"b{8 * dtype.itemsize}")
            return lambda m, mask, v: bits(m, mask, v.astype(half, "C").reshape(-1).view(dtype))
        if raw.itemsize != dtype.itemsize:
            whole = self.writer(operand, f"b{8 * raw.itemsize}")
            narrow = _RAW[8 * dtype.itemsize] if dtype.kind == "f" else dtype
            return lambda m, mask, value: whole(m, mask, value.astype(dtype).view(narrow))

        def write(m: Machine, mask: Mask, value: Array) -> None:
            if value.dtype is not dtype:
                value = value.astype(dtype)
            if mask is not None:
                value = np.where(mask, value, m.registers[name].view(dtype))
            m.registers[name] = value

        return write

    def vector_reader(self, operand: str, type_: str) -> Reader:
        """The registers of `{a, b, ...}`, as a new array `[thread, register]`."""
        reads, dtype = [self.reader(part, type_) for part in elements(operand)], TYPES[type_]
        names = self._vector(operand, type_)

        def read(m: Machine) -> Array:
            kept = m.registers.vectors.get(names)
            if kept and all(map(is_, kept[1], map(m.registers.get, names))):
                return kept[0].copy().view(dtype)
            values = np.empty((m.size, len(reads)), dtype)
            for i, each in enumerate(reads):
                values[:, i] = each(m)
            return values

        return read

    def vector_writer(self, operand: str, type_: str) -> Writer:
        writes, dtype = [self.writer(part, type_) for part in elements(operand)], TYPES[type_]
        names = self._vector(operand, type_)

        def write(m: Machine, mask: Mask, values: Array) -> None:
            if names and mask is None and values.dtype is dtype and len(values) == m.size:
                columns = list(values.T)
                m.registers.update(zip(names, columns, strict=True))
                m.registers.vectors[names] = values, columns
            else:
                for i, each in enumerate(writes):
                    each(m, mask, values[:, i])

        return write

    def _vector(self, operand: str, type_: str) -> tuple[str, ...]:
        """The names of four or more registers of this width, which may be kept as one array."""
        names = tuple(self.instruction.scope[part] for part in elements(operand))
        widths = set(map(self.program.register_bits.get, names))
        return names if len(names) >= 4 and widths == {8 * TYPES[type_].itemsize} else ()

    def address(self, operand: str) -> Reader:
        """`[base + offset]` as int64."""
        base, _, number = operand[1:-1].partition("+")
        if operand[0] != "[":
            raise self.unknown(f"{operand} is not an address")
        narrow = self.program.register_bits.get(self.instruction.scope[base]) == 32
        type_ = "u32" if narrow else "s64"
        read, offset = self.reader(base, type_), immediate(number or "0", TYPES[type_])
        if narrow:
            return lambda m: (read(m) + offset).astype(np.int64)
        return (lambda m: read(m) + offset) if number else read

    def _register(self, operand: str) -> tuple[str, np.dtype[Any]]:
        name = self.instruction.scope[operand]
        bits = self.program.register_bits.get(name) or SPECIAL.get(name)
        if bits not in _RAW:
            raise self.unknown(f"it does not know {operand}")
        return name, _RAW[bits]


def elements(operand: str) -> list[str]:
    """The registers of `{a, b}`, or the one register."""
    return operand.strip("{}").split(",")


def distinct(values: Array) -> list[int]:
    """The different values, in order. There are seldom many, and `np.unique` is slow to start."""
    changes = values[1:][values[1:] != values[:-1]]
    return sorted({*values[:1].tolist(), *changes.tolist()})


def blank_registers(program: Program) -> dict[str, Array]:
    """Registers as they start: a pattern that no kernel would get right by luck."""
    blank = {bits: np.array([0xCDCDCDCDCDCDCDCD], "u8").astype(raw) for bits, raw in _RAW.items()}
    return {name: blank.get(bits, blank[64]) for name, bits in program.register_bits.items()}


@lru_cache(maxsize=4096)
def immediate(text: str, dtype: np.dtype[Any]) -> Array:
    if text[:2].lower() in ("0f", "0d"):
        size = 4 if text[1] in "fF" else 8
        bits = np.array([int(text[2:], 16)], f"u{size}")
        return (bits.view(f"f{size}") if dtype.kind == "f" else bits).astype(dtype)
    if dtype.kind == "f":
        return np.array([float(text)], dtype)
    return np.array([int(text.rstrip("U"), 0) % 2**64], np.uint64).astype(dtype)

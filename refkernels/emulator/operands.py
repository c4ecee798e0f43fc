"""An instruction's modifiers, types and operands, as functions of the machine's registers.

A register is an array of unsigned integers with one entry for each thread, or a single entry if
all threads agree. It is replaced, never changed in place.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from refkernels.emulator.faults import PtxError
from refkernels.emulator.parser import Instruction, Program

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
    **{half: np.dtype("u2") for half in HALVES},
    **{f"{half}x2": np.dtype("u4") for half in HALVES},
}
_INDICES = [
    "tid",
    "ntid",
    "ctaid",
    "nctaid",
    "clusterid",
    "nclusterid",
    "cluster_ctaid",
    "cluster_nctaid",
]
SPECIAL = {
    *(f"%{name}.{axis}" for name in _INDICES for axis in "xyz"),
    *(f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")),
    *["%laneid", "%warpid", "%smid", "%cluster_ctarank", "%cluster_nctarank", "%dynamic_smem_size"],
}


@cache
def half_values(half: str) -> Array:
    """The float64 value of each 16-bit pattern."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.arange(2**16, dtype=np.uint16).view(HALVES[half]), np.float64)


class Form:
    """One instruction, taken apart. 16-bit floats are read as float64 and narrowed when written."""

    def __init__(self, instruction: Instruction, program: Program) -> None:
        self.instruction, self.program = instruction, program
        self.name, *all_words = instruction.opcode.split(".")
        # Cache hints change no result.
        self.words = words = [word for word in all_words if not word.startswith(("L1::", "L2::"))]
        self.types = [word for word in words if word in TYPES]
        self.modifiers = [word for word in words if word not in TYPES]
        self.operands = instruction.operands[: -1 if "L2::cache_hint" in all_words else None]

    def unknown(self, why: str) -> PtxError:
        text = f"{self.instruction.opcode} {', '.join(self.operands)}".strip()
        return PtxError(f"the emulator cannot run `{text}` at {self.instruction.line}: {why}")

    def allow(self, modifiers: str) -> None:
        for modifier in self.modifiers:
            if modifier not in modifiers.split():
                raise self.unknown(f"it does not know .{modifier} on {self.name}")

    def label(self, operand: str) -> int:
        target = self.program.labels.get(self.instruction.scope.get(operand, ""))
        if target is None:
            raise self.unknown(f"there is no label {operand}")
        return target

    def registers(self, text: str) -> list[str]:
        """The registers that some operands name."""
        names = (self.instruction.scope.get(word, "") for word in re.findall(r"[%$\w]+", text))
        return [name for name in names if name in self.program.register_bits]

    def is_predicate(self, operand: str) -> bool:
        return self._bits(operand) == 1

    def reader(self, operand: str, type_: str) -> Reader:
        """The operand's value for each thread. A pair of 16-bit floats gives two columns."""
        half = type_.removesuffix("x2")
        if half in HALVES:
            bits, table = self.reader(operand, f"b{8 * TYPES[type_].itemsize}"), half_values(half)
            columns = (-1,) if half == type_ else (-1, 2)
            return lambda m: table.take(bits(m).view(np.uint16)).reshape(columns)
        dtype = TYPES[type_]
        if operand.startswith("!"):
            negated = self.reader(operand[1:], type_)
            return lambda m: ~negated(m)
        if operand[0] in "-0123456789":
            constant = _immediate(operand, dtype)
            return lambda m: constant
        name = self._register(operand)
        raw = _raw(8 * dtype.itemsize) if type_ != "pred" else dtype
        return lambda m: m.registers[name].astype(raw, copy=False).view(dtype)

    def writer(self, operand: str, type_: str) -> Writer:
        """Writes the threads of a mask. A register wider than the type is extended by its sign."""
        if operand == "_":
            return lambda m, mask, value: None
        name, dtype = self._register(operand), TYPES[type_]
        raw = _raw(self.program.register_bits[name])
        half = HALVES.get(type_.removesuffix("x2"))
        as_bits = _raw(8 * dtype.itemsize) if dtype.kind == "f" or half else dtype

        def write(m: Machine, mask: Mask, value: Array) -> None:
            typed = value.astype(half or dtype, order="C", copy=False).reshape(-1)
            bits = typed.view(as_bits).astype(raw, copy=False)
            m.registers[name] = bits if mask is None else np.where(mask, bits, m.registers[name])

        return write

    def address(self, operand: str) -> Reader:
        """`[base + offset]` as int64."""
        base, offset = self.split_address(operand)
        read = self.reader(base, "s64")
        if self._bits(base) == 32:
            return lambda m: (read(m) + offset) & 0xFFFFFFFF
        return lambda m: read(m) + offset

    def split_address(self, operand: str) -> tuple[str, int]:
        found = re.fullmatch(r"\[([^+\]]+)(?:\+(-?\w+))?\]", operand)
        if found is None:
            raise self.unknown(f"{operand} is not an address")
        return found[1], int(found[2] or "0", 0)

    def _bits(self, operand: str) -> int | None:
        return self.program.register_bits.get(self.instruction.scope.get(operand, ""))

    def _register(self, operand: str) -> str:
        name = self.instruction.scope.get(operand, operand)
        program = self.program
        variables = [v.name for v in program.shared + program.local + program.parameters]
        if name not in self.program.register_bits and name not in SPECIAL and name not in variables:
            raise self.unknown(f"it does not know {operand}")
        return name


def elements(operand: str) -> list[str]:
    """The registers of `{a, b}`, or the one register."""
    return operand.strip("{}").split(",")


def blank_registers(program: Program) -> dict[str, Array]:
    """Registers as they start: a pattern that no kernel would get right by luck."""
    blank = {
        bits: np.array([0xCDCDCDCDCDCDCDCD], "u8").astype(_raw(bits)) for bits in (1, 8, 16, 32, 64)
    }
    return {name: blank.get(bits, blank[64]) for name, bits in program.register_bits.items()}


def _raw(bits: int) -> np.dtype[Any]:
    return np.dtype(bool if bits == 1 else f"u{bits // 8}")


def _immediate(text: str, dtype: np.dtype[Any]) -> Array:
    if text[:2].lower() in ("0f", "0d"):
        size = 4 if text[1] in "fF" else 8
        bits = np.array([int(text[2:], 16)], f"u{size}")
        return (bits.view(f"f{size}") if dtype.kind == "f" else bits).astype(dtype)
    if dtype.kind == "f":
        return np.array([float(text)], dtype)
    return np.array([int(text.rstrip("U"), 0) % 2**64], np.uint64).astype(dtype)

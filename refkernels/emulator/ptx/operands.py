"""An instruction's modifiers, types and operands, as functions of the threads' registers.

A register is an array with one entry for each thread, or a single entry if all threads agree. It
has the type that was last written to it, and is replaced, never changed in place.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from operator import is_

import numpy as np

from refkernels.emulator.arrays import Array, Mask
from refkernels.emulator.faults import PtxError
from refkernels.emulator.ptx.parser import Instruction, Program
from refkernels.emulator.ptx.threads import CLOCKS, SPECIAL, Threads
from refkernels.emulator.ptx.types import HALVES, RAW_TYPES, TYPES, half_values, immediate

Reader = Callable[[Threads], Array]
Writer = Callable[[Threads, Mask, Array], None]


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

    @property
    def is_aligned(self) -> bool:
        """Whether all the living lanes of a warp must run this very instruction."""
        if self.name == "bar":
            return "warp" not in self.modifiers
        return self.name == "wmma" or ("aligned" in self.modifiers and self.name != "tally")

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
        if operand[0] in "-0123456789" or operand in ("WARP_SZ", *CLOCKS):
            return _make_reader(operand.replace("WARP_SZ", "32"), 0, type_)
        if operand[0] == "!":
            negated = self.reader(operand[1:], type_)
            return lambda m: ~negated(m)
        if "+" in operand:
            address = self.address(f"[{operand}]")
            return lambda m: address(m).astype(TYPES[type_])
        return _make_reader(*self._register(operand), type_)

    def writer(self, operand: str, type_: str) -> Writer:
        """Writes the threads of a mask. A register wider than the type is extended by its sign."""
        if operand == "_":
            return lambda m, mask, value: None
        return _make_writer(*self._register(operand), type_)

    def pair_of_writers(self, type_: str) -> tuple[Writer, Writer]:
        """The writers of a first operand `d|p`, whose predicate is optional."""
        target, _, flag = self.operands[0].partition("|")
        return self.writer(target, type_), self.writer(flag or "_", "pred")

    def vector_reader(self, operand: str, type_: str) -> Reader:
        """The registers of `{a, b, ...}`, as a new array `[thread, register]`."""
        reads, dtype = [self.reader(part, type_) for part in elements(operand)], TYPES[type_]
        names = self._vector(operand, type_)

        def read(m: Threads) -> Array:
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

        def write(m: Threads, mask: Mask, values: Array) -> None:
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

    def _register(self, operand: str) -> tuple[str, int]:
        name = self.instruction.scope[operand]
        bits = self.program.register_bits.get(name) or SPECIAL.get(name, 0)
        if bits not in RAW_TYPES:
            raise self.unknown(f"it does not know {operand}")
        return name, bits


# Kernels name the same registers again and again. Sharing these closures spares the decoder, and
# above all the garbage collector.
@lru_cache(maxsize=2**15)
def _make_reader(name: str, bits: int, type_: str) -> Reader:
    """The reader of a register of `bits`, or with 0 bits of a constant or a clock."""
    dtype, half = TYPES[type_], type_.removesuffix("x2")
    width = 1 if type_ == "pred" else 8 * dtype.itemsize
    if type_ == "f32x2":
        pair = _make_reader(name, bits, "b64")
        return lambda m: pair(m)[:, None].view(np.float32)
    if half in HALVES:
        codes, table = _make_reader(name, bits, f"b{width}"), half_values(half)
        if half == type_:
            return lambda m: table.take(codes(m))
        return lambda m: table.take(codes(m)[:, None].view(np.uint16))
    if name in CLOCKS:
        return lambda m: np.array([m.now]).astype(dtype)
    if not bits:
        constant = immediate(name, dtype)
        return lambda m: constant
    if bits != width:
        raw, sized = RAW_TYPES[bits], RAW_TYPES[width]
        return lambda m: m.registers[name].view(raw).astype(sized).view(dtype)

    def read(m: Threads) -> Array:
        value = m.registers[name]
        return value if value.dtype is dtype else value.view(dtype)

    return read


@lru_cache(maxsize=2**15)
def _make_writer(name: str, bits: int, type_: str) -> Writer:
    dtype = TYPES[type_]
    width = 8 * dtype.itemsize
    if half := np.float32 if type_ == "f32x2" else HALVES.get(type_.removesuffix("x2")):
        codes = _make_writer(name, bits, f"b{width}")
        return lambda m, mask, v: codes(m, mask, v.astype(half, "C").reshape(-1).view(dtype))
    if max(bits, 8) != width:
        whole = _make_writer(name, bits, f"b{max(bits, 8)}")
        narrow = RAW_TYPES[width] if dtype.kind == "f" else dtype
        return lambda m, mask, value: whole(m, mask, value.astype(dtype).view(narrow))

    def write(m: Threads, mask: Mask, value: Array) -> None:
        if value.dtype is not dtype:
            value = value.astype(dtype)
        if mask is not None:
            value = np.where(mask, value, m.registers[name].view(dtype))
        m.registers[name] = value

    return write


def elements(operand: str) -> list[str]:
    """The registers of `{a, b}`, or the one register."""
    return operand.strip("{}").split(",")

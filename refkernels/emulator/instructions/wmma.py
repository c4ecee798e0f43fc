"""`wmma`, on 16 x 16 matrices. A GPU's fragments are opaque, so here each kind is shuffled."""

import zlib
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from refkernels.emulator.arrays import LANES, Array, Mask
from refkernels.emulator.faults import Violation, refuse
from refkernels.emulator.instructions import transfers
from refkernels.emulator.instructions.handlers import Decoder
from refkernels.emulator.instructions.warp import uniform, whole_warps
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.memory.addresses import WINDOWS
from refkernels.emulator.ptx.operands import Form, elements
from refkernels.emulator.ptx.types import HALVES, TYPES, half_values

_Reader = Callable[[Machine, Array], Array]
_SIDE, _CHUNK = 16, 16
_REGISTERS = {"f16": 8, "bf16": 4, "f32": 8}
"""The registers of each lane. A float16 fragment holds every element twice."""


class _Fragment(NamedTuple):
    name: str
    """Such as "a.row.f16". Accumulators are all "c.f32", whatever their order in memory."""
    registers: int
    bits: np.dtype[np.unsignedinteger]
    elements: Array
    """The row-major index of the element in each slot, lane after lane."""
    slots: Array
    """A slot that holds each element."""

    def reader(self, form: Form, operand: str) -> _Reader:
        """A function that reads some warps' registers, as `[warp, lane and register]`."""
        if len(elements(operand)) != self.registers:
            raise form.unknown(f"a fragment {self.name} has {self.registers} registers")
        read = form.vector_reader(operand, "b32")
        return lambda m, warps: read(m)[warps].reshape(len(warps), -1)

    def pack(self, matrices: Array) -> Array:
        """Matrices of bits as `[thread, register]`."""
        held = matrices.reshape(len(matrices), -1).take(self.elements, axis=1)
        return held.view(np.uint32).reshape(-1, self.registers)

    def unpack(self, registers: Array) -> Array:
        return registers.view(self.bits).take(self.slots, axis=1).reshape(-1, _SIDE, _SIDE)


@cache
def _fragment(matrix: str, order: str, type_: str) -> _Fragment:
    name = f"{matrix}.{order}.{type_}" if matrix in "ab" else f"c.{type_}"
    count, bits = _REGISTERS[type_], np.dtype(f"u{TYPES[type_].itemsize}")
    slots = LANES * count * 4 // bits.itemsize
    held = np.random.default_rng(zlib.crc32(name.encode())).permutation(slots)
    return _Fragment(name, count, bits, held % _SIDE**2, held.argsort()[: _SIDE**2])


def _check_loaded_as(m: Machine, fragment: _Fragment, warps: Array, registers: Array) -> None:
    for warp, held in zip(warps, registers, strict=True):
        names = m.fragments.get(hash(held.tobytes()), {fragment.name})
        # A constant matrix is the same in every order, and the kernel may have filled it.
        if fragment.name not in names and np.ptp(held):
            detail = f"multiplies as {fragment.name} a fragment that was loaded as {min(names)}"
            raise Violation("undefined", warp[0], detail)


def _passes(type_: str, order: str) -> Array:
    """The 16-byte chunk of the matrix that each lane moves, as `[pass, lane]`.

    Eight lanes are served together, and move what the assembler's own loads and stores do: half
    of each of eight lines of a factor, or of four lines of sums. Which lane moves what is opaque.
    """
    if type_ in HALVES:
        served = np.einsum("glh->ghl", np.arange(32).reshape(2, 8, 2))
    elif order == "row":
        served = np.einsum("glhc->ghlc", np.arange(64).reshape(4, 4, 2, 2))
    else:  # even columns, then odd ones
        served = np.einsum("glphc->gphlc", np.arange(64).reshape(2, 4, 2, 2, 2))
    return np.asarray(served.reshape(-1, 8)[:, [5, 2, 7, 0, 3, 6, 1, 4]].reshape(-1, LANES))


def _chunk_addresses(form: Form, operand: str) -> _Reader:
    """Checks each warp's address and stride, and gives `[warp, chunk]`."""
    (type_,) = form.types
    size, alignment = TYPES[type_].itemsize, 4 * _REGISTERS[type_]
    address = form.address(operand)
    stride = form.reader(form.operands[2] if len(form.operands) > 2 else str(_SIDE), "s32")
    line, along = np.divmod(np.arange(0, _SIDE**2 * size, _CHUNK), _SIDE * size)
    rule = f"which is not a multiple of the fragment's {alignment} bytes"

    def addresses(m: Machine, warps: Array) -> Array:
        start = uniform(m, warps, address(m), "address")
        pitch = uniform(m, warps, stride(m), "stride").astype(np.int64) * size
        for kind, wrong, value, detail in (
            ("undefined", start >> 32 == WINDOWS["local"] >> 32, start, "{:#x}, in local memory"),
            ("undefined", pitch < _SIDE * size, pitch // size, "a stride of {}, less than 16"),
            ("misaligned", start % alignment != 0, start, f"the address {{:#x}}, {rule}"),
            ("misaligned", pitch % alignment != 0, pitch, f"a stride of {{}} bytes, {rule}"),
        ):
            refuse(kind, wrong, warps[:, 0], f"gives wmma {detail}", value)
        return np.asarray(start[:, None] + pitch[:, None] * line + along)

    return addresses


def _orders(form: Form) -> list[str]:
    return [word for word in form.modifiers if word in ("row", "col")]


def _move(form: Form) -> Action:
    form.allow("load store a b c d sync aligned row col m16n16k16 global shared shared::cta")
    (type_,), (order,), (direction, matrix) = form.types, _orders(form), form.modifiers[:2]
    if type_ not in (HALVES if matrix in "ab" else ["f32"]):
        raise form.unknown("it knows float16 and bfloat16 inputs with float32 sums")
    registers, place = form.operands[:2] if direction == "load" else form.operands[1::-1]
    fragment, passes = _fragment(matrix, order, type_), _passes(type_, order)
    read, write = fragment.reader(form, registers), form.vector_writer(registers, "b32")
    locate, space = _chunk_addresses(form, place), transfers.space_of(form)
    to_rows = (0, 1, 2) if order == "row" else (0, 2, 1)

    def load(m: Machine, mask: Mask) -> None:
        warps = whole_warps(m, mask)
        addresses = locate(m, warps)
        data = np.empty(addresses.shape, f"V{_CHUNK}")
        for chunks in passes:
            loaded = transfers.load(m, space, warps.ravel(), addresses[:, chunks].ravel(), _CHUNK)
            data[:, chunks] = loaded.reshape(warps.shape)
        held = fragment.pack(data.view(fragment.bits).reshape(-1, _SIDE, _SIDE).transpose(to_rows))
        for of_warp in np.split(held, len(warps)):
            m.fragments.setdefault(hash(of_warp.tobytes()), set()).add(fragment.name)
        write(m, mask, m.spread(warps.ravel(), held))

    def store(m: Machine, mask: Mask) -> None:
        warps = whole_warps(m, mask)
        addresses = locate(m, warps)
        lines = fragment.unpack(read(m, warps)).transpose(to_rows)
        data = lines.reshape(len(warps), -1).view(f"V{_CHUNK}")
        for chunks in passes:
            at = addresses[:, chunks].ravel()
            transfers.store(m, space, warps.ravel(), at, data[:, chunks].ravel())

    return load if direction == "load" else store


def _multiply(form: Form) -> Action:
    form.allow("mma sync aligned row col m16n16k16")
    if form.types not in (["f32", "f32"], ["f32", "bf16", "bf16", "f32"]):
        raise form.unknown("it knows float16 and bfloat16 inputs with float32 sums")
    half = "bf16" if "bf16" in form.types else "f16"
    a, b = (_fragment(*each, half) for each in zip("ab", _orders(form), strict=True))
    sums, write = _fragment("c", "", "f32"), form.vector_writer(form.operands[0], "b32")
    read_a, read_b = a.reader(form, form.operands[1]), b.reader(form, form.operands[2])
    read_c = sums.reader(form, form.operands[3])

    def factor(m: Machine, warps: Array, fragment: _Fragment, read: _Reader) -> Array:
        registers = read(m, warps)
        _check_loaded_as(m, fragment, warps, registers)
        return half_values(half).take(fragment.unpack(registers))

    def run(m: Machine, mask: Mask) -> None:
        warps = whole_warps(m, mask)
        left, right = factor(m, warps, a, read_a), factor(m, warps, b, read_b)
        m.report.multiply_adds += len(warps) * _SIDE**3
        total = left @ right + sums.unpack(read_c(m, warps)).view(np.float32)
        write(m, mask, m.spread(warps.ravel(), sums.pack(total.astype(np.float32))))

    return run


DECODERS: dict[str, Decoder] = {"wmma.load": _move, "wmma.store": _move, "wmma.mma": _multiply}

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
    bits: np.dtype[np.unsignedinteger]
    elements: Array
    """The row-major index of the element in each slot, lane after lane."""
    slots: Array
    """A slot that holds each element."""

    def registers(self, matrices: Array) -> Array:
        """Matrices of bits as `[warp, lane and register]`."""
        return matrices.reshape(len(matrices), -1).take(self.elements, axis=1).view(np.uint32)

    def matrices(self, registers: Array) -> Array:
        return registers.view(self.bits).take(self.slots, axis=1).reshape(-1, _SIDE, _SIDE)


@cache
def _fragment(matrix: str, order: str, type_: str) -> _Fragment:
    name = f"{matrix}.{order}.{type_}" if matrix in "ab" else f"c.{type_}"
    size = TYPES[type_].itemsize
    slots = LANES * _REGISTERS[type_] * 4 // size
    held = np.random.default_rng(zlib.crc32(name.encode())).permutation(slots)
    return _Fragment(name, np.dtype(f"u{size}"), held % _SIDE**2, held.argsort()[: _SIDE**2])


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


def _check_fragment(form: Form, operand: str, type_: str) -> str:
    if len(elements(operand)) != _REGISTERS[type_]:
        raise form.unknown(f"a fragment of {type_} has {_REGISTERS[type_]} registers")
    return operand


def _reader(form: Form, operand: str, type_: str) -> _Reader:
    read = form.vector_reader(_check_fragment(form, operand, type_), "b32")
    return lambda m, warps: read(m)[warps].reshape(len(warps), -1)


def _writer(form: Form, type_: str) -> Callable[[Machine, Mask, Array, Array], None]:
    write = form.vector_writer(_check_fragment(form, form.operands[0], type_), "b32")

    def deliver(m: Machine, mask: Mask, warps: Array, registers: Array) -> None:
        write(m, mask, m.spread(warps.ravel(), registers.reshape(warps.size, -1)))

    return deliver


def _orders(form: Form) -> list[str]:
    return [word for word in form.modifiers if word in ("row", "col")]


def _in_memory(form: Form) -> tuple[_Fragment, Array, tuple[int, ...]]:
    """A load's or store's fragment, its passes, and the axes that put lines in row-major order."""
    form.allow("load store a b c d sync aligned row col m16n16k16 global shared shared::cta")
    (type_,), (order,), matrix = form.types, _orders(form), form.modifiers[1]
    if type_ not in (HALVES if matrix in "ab" else ["f32"]):
        raise form.unknown("it knows float16 and bfloat16 inputs with float32 sums")
    axes = (0, 1, 2) if order == "row" else (0, 2, 1)
    return _fragment(matrix, order, type_), _passes(type_, order), axes


def _load(form: Form) -> Action:
    fragment, passes, axes = _in_memory(form)
    locate, deliver = _chunk_addresses(form, form.operands[1]), _writer(form, form.types[0])
    space = transfers.space_of(form)

    def run(m: Machine, mask: Mask) -> None:
        warps = whole_warps(m, mask)
        addresses = locate(m, warps)
        data = np.empty(addresses.shape, f"V{_CHUNK}")
        for chunks in passes:
            loaded = transfers.load(m, space, warps.ravel(), addresses[:, chunks].ravel(), _CHUNK)
            data[:, chunks] = loaded.reshape(warps.shape)
        lines = data.view(fragment.bits).reshape(-1, _SIDE, _SIDE)
        registers = fragment.registers(lines.transpose(axes))
        for held in registers:
            m.fragments.setdefault(hash(held.tobytes()), set()).add(fragment.name)
        deliver(m, mask, warps, registers)

    return run


def _store(form: Form) -> Action:
    fragment, passes, axes = _in_memory(form)
    locate, read = _chunk_addresses(form, form.operands[0]), _reader(form, form.operands[1], "f32")
    space = transfers.space_of(form)

    def run(m: Machine, mask: Mask) -> None:
        warps = whole_warps(m, mask)
        addresses = locate(m, warps)
        lines = fragment.matrices(read(m, warps)).transpose(axes)
        data = lines.reshape(len(warps), -1).view(f"V{_CHUNK}")
        for chunks in passes:
            at = addresses[:, chunks].ravel()
            transfers.store(m, space, warps.ravel(), at, data[:, chunks].ravel())

    return run


def _multiply(form: Form) -> Action:
    form.allow("mma sync aligned row col m16n16k16")
    if form.types not in (["f32", "f32"], ["f32", "bf16", "bf16", "f32"]):
        raise form.unknown("it knows float16 and bfloat16 inputs with float32 sums")
    half = "bf16" if "bf16" in form.types else "f16"
    _, a, b, c = form.operands
    factors = [
        (_fragment(matrix, order, half), _reader(form, operand, half))
        for matrix, order, operand in zip("ab", _orders(form), (a, b), strict=True)
    ]
    sums, addend, deliver = _fragment("c", "", "f32"), _reader(form, c, "f32"), _writer(form, "f32")

    def factor(m: Machine, warps: Array, fragment: _Fragment, read: _Reader) -> Array:
        registers = read(m, warps)
        _check_loaded_as(m, fragment, warps, registers)
        return half_values(half).take(fragment.matrices(registers))

    def run(m: Machine, mask: Mask) -> None:
        warps = whole_warps(m, mask)
        left, right = (factor(m, warps, *each) for each in factors)
        m.report.multiply_adds += len(warps) * _SIDE**3
        total = left @ right + sums.matrices(addend(m, warps)).view(np.float32)
        deliver(m, mask, warps, sums.registers(total.astype(np.float32)))

    return run


DECODERS: dict[str, Decoder] = {"wmma.load": _load, "wmma.store": _store, "wmma.mma": _multiply}

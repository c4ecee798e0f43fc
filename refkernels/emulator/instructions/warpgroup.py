"""`wgmma`. Each warp computes its own 16 rows at once, and owns its operands until the wait."""

import re
from functools import lru_cache

import numpy as np

from refkernels.emulator.arrays import LANES, Array, Mask, distinct
from refkernels.emulator.faults import Violation
from refkernels.emulator.instructions import mma
from refkernels.emulator.instructions.handlers import Decoder, fixed
from refkernels.emulator.instructions.warp import uniform, whole_warps
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.memory.shared_addresses import RANK_SHIFT
from refkernels.emulator.ptx.operands import Form
from refkernels.emulator.tensor_map import apply_swizzle

_SPANS = (0, 128, 64, 32)
"""A descriptor's swizzle, in bytes, by its top two bits."""


@lru_cache(maxsize=1024)
def _chunks(descriptor: int, first: int, count: int, transposed: bool) -> Array:
    """The addresses of rows' 16-byte chunks: `[row, 2]`, or `[k, row / 8]` if transposed."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = _SPANS[descriptor >> 62]
    if transposed:
        k, chunk = np.ogrid[:16, first // 8 : (first + count) // 8]
        if span == 0:
            return np.asarray(start + chunk * stride + k % 8 * 16 + k // 8 * leading)
        across = chunk * 16 % span + chunk * 16 // span * leading
        return apply_swizzle(start + across + k % 8 * span + k // 8 * stride, span)
    row, chunk = np.ogrid[first : first + count, :2]
    along = row % 8 * span + chunk * 16 if span else row % 8 * 16 + chunk * leading
    return apply_swizzle(start + row // 8 * stride + along, span)


def _from_shared(
    m: Machine, warps: Array, descriptors: list[int], rows: int, transposed: bool, own_rows: bool
) -> Array:
    """Each warp's operand as bits, `[warp, row, k]`. The checks blame its first lane."""
    leaders, addresses = warps[:, 0], []
    for leader, descriptor in zip(leaders.tolist(), descriptors, strict=True):
        if descriptor >> 49 & 7:
            detail = "gives wgmma a base offset, which is not emulated"
            raise Violation("misaligned", leader, detail)
        first = leader // LANES % 4 * rows if own_rows else 0
        rank = leader // m.per_block % m.cluster
        addresses.append(_chunks(descriptor, first, rows, transposed) | rank << RANK_SHIFT)
    bits = m.wgmmas.read(leaders.repeat(2 * rows), np.ravel(addresses)).view(np.uint16)
    return bits.reshape(-1, 16, rows).swapaxes(1, 2) if transposed else bits.reshape(-1, rows, 16)


def find_operands(form: Form) -> list[str]:
    """If an instruction is a wgmma, the registers of its sums and of A."""
    if "mma_async" not in form.modifiers:
        return []
    return form.registers(" ".join(text for text in form.operands[:2] if text[0] == "{"))


def _multiply(form: Form) -> Action:
    (shape,) = filter(None, (re.fullmatch(r"m64n(\d+)k\d+", word) for word in form.modifiers))
    form.allow(f"mma_async sync aligned satfinite {shape[0]} {' '.join(mma.FACTORS)}")
    n, (unpack_a, unpack_b) = int(shape[1]), map(mma.unpacker, mma.types_of(form)[1:])
    targets, a, b, keep, *flags = form.operands
    in_registers = a.startswith("{")
    sign = int(flags[0]) * int(flags[1]) if flags else 1
    transposes = ["0", "0", *flags[2:]]
    transposed_a, transposed_b = not in_registers and transposes[-2] != "0", transposes[-1] != "0"
    left = form.vector_reader(a, "b32") if in_registers else form.reader(a, "u64")
    right, keeps = form.reader(b, "u64"), form.reader(keep, "pred")
    accumulate = mma.accumulator(form, targets)
    sums, owned = form.registers(targets), find_operands(form)

    def run(m: Machine, mask: Mask) -> None:
        warps, running = whole_warps(m, mask), m.running(mask)
        m.warpgroups.check_fenced(running, owned, shape[0])
        m.warpgroups.note_use(running, sums, shape[0])
        of_b = uniform(m, warps, right(m), "descriptor").tolist()
        of_a = of_b if in_registers else uniform(m, warps, left(m), "descriptor").tolist()
        for warp, *descriptors in zip((warps[:, 0] // LANES).tolist(), of_a, of_b, strict=True):
            m.warpgroups.agree(warp, (m.pc, descriptors))
        if in_registers:
            matrix = mma.fragment(unpack_a(left(m)[warps.ravel()]), 16, 4)
        else:
            matrix = unpack_a(_from_shared(m, warps, of_a, 16, transposed_a, own_rows=True))
        other = unpack_b(_from_shared(m, warps, of_b, n, transposed_b, own_rows=False))
        accumulate(m, mask, sign * matrix, other, keeps(m))
        m.wgmmas.own(owned, running)

    return run


def _wait(form: Form) -> Action:
    pending = int(form.operands[0], 0)

    def wait(m: Machine, mask: Mask) -> None:
        m.wgmmas.wait(m.threads(mask), pending)
        for warp in whole_warps(m, mask):  # so that one lane can release a stage for its warp
            m.clocks.meet(warp)

    return wait


def _set_registers(form: Form) -> Action:
    form.allow("inc dec sync aligned")
    count = int(form.operands[0], 0)
    if count not in range(24, 257, 8):
        raise form.unknown("the count must be a multiple of 8 from 24 to 256")

    def run(m: Machine, mask: Mask) -> None:
        for warp in distinct(m.threads(mask) // LANES):
            m.warpgroups.set_budget(warp, count, "inc" in form.modifiers)

    return run


DECODERS: dict[str, Decoder] = {
    "wgmma.mma_async": _multiply,
    "wgmma.fence": fixed(lambda m, mask: m.warpgroups.fence(m.running(mask))),
    "wgmma.commit_group": fixed(lambda m, mask: m.wgmmas.groups.commit(m.threads(mask))),
    "wgmma.wait_group": _wait,
    "setmaxnreg": _set_registers,
}

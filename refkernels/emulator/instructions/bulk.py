"""TMA: bulk copies between global and shared memory, of a run of bytes or a tensor map's box."""

import re
from collections.abc import Callable

import numpy as np

from refkernels.emulator.arrays import Array, Mask, distinct
from refkernels.emulator.faults import Violation
from refkernels.emulator.instructions import atomics
from refkernels.emulator.instructions.handlers import NO_EFFECT, Decoder, fixed
from refkernels.emulator.instructions.tensor_maps import read_map
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.memory.atomic import Atomic
from refkernels.emulator.memory.shared_addresses import RANK_SHIFT
from refkernels.emulator.ptx.operands import Form, Reader
from refkernels.emulator.ptx.semantics import PLAIN, RELAXED
from refkernels.emulator.tensor_map import apply_swizzle

_Chunks = Callable[[Machine, int], tuple[Array, Array, Array]]
"""For each 16 bytes of a thread's copy: the shared and global address, and the bytes in range."""


def _read_one(m: Machine, thread: int, read: Reader) -> int:
    values = read(m)
    return int(values[thread % len(values)])


def _box(form: Form, shared: Reader, operand: str) -> _Chunks:
    box = re.fullmatch(r"\[([^,]+),\{(.*)\}\]", operand)
    if box is None:
        raise form.unknown(f"{operand} is not a tensor map with coordinates")
    handle = form.reader(box[1], "s64")
    start = [form.reader(coordinate, "s32") for coordinate in box[2].split(",")]

    def chunks(m: Machine, thread: int) -> tuple[Array, Array, Array]:
        tensor = read_map(m, thread, _read_one(m, thread, handle))
        if len(tensor.shape) != len(start):
            raise Violation("out-of-bounds", thread, f"names no tensor map of {len(start)} dims")
        origin = _read_one(m, thread, shared)
        corner = [_read_one(m, thread, read) for read in start]
        if origin % 128 or corner[0] * tensor.item_bytes % 16:
            detail = f"copies a box from {corner} at {origin:#x}; they align to 16 and 128 bytes"
            raise Violation("misaligned", thread, detail)
        if "bulk_group" in form.modifiers and min(corner) < 0:
            raise Violation("out-of-bounds", thread, f"stores a box at {corner}, below zero")
        addresses, sizes = tensor.find_chunks(corner)
        places = apply_swizzle(origin + 16 * np.arange(len(sizes)), tensor.swizzle)
        return places, addresses, sizes

    return chunks


def _run_of_bytes(form: Form, shared: Reader, operand: str) -> _Chunks:
    start, length = form.address(operand), form.reader(form.operands[2], "u32")

    def chunks(m: Machine, thread: int) -> tuple[Array, Array, Array]:
        size = _read_one(m, thread, length)
        if size % 16 or not 0 < size < 1 << RANK_SHIFT:
            raise Violation("misaligned", thread, f"copies {size} bytes in bulk, not 16, 32, ...")
        offsets = np.arange(0, size, 16)
        sizes = np.full(len(offsets), 16)
        return _read_one(m, thread, shared) + offsets, _read_one(m, thread, start) + offsets, sizes

    return chunks


def _load(form: Form, chunks: _Chunks) -> Action:
    multicasts = "multicast::cluster" in form.modifiers
    mbarrier = form.address(form.operands[-2 if multicasts else -1])
    receivers = form.reader(form.operands[-1] if multicasts else "0", "u16")

    def run(m: Machine, mask: Mask) -> None:
        for thread in m.threads(mask).tolist():
            places, sources, sizes = chunks(m, thread)
            threads, address = np.full(len(places), thread), _read_one(m, thread, mbarrier)
            data = m.memory.load_padded(threads, sources, sizes, 16, PLAIN)
            ranks = [rank for rank in range(16) if _read_one(m, thread, receivers) >> rank & 1]
            for rank in ranks if multicasts else [address >> RANK_SHIFT]:
                move = rank - (address >> RANK_SHIFT) << RANK_SHIFT
                for barrier, _ in m.mbarriers.at(threads[:1], np.array([address + move])):
                    m.shared.store_in_bulk(threads, places + move, data, barrier.column)
                    barrier.gathered[barrier.column] = m.now
                    barrier.update(thread, owed_bytes=-data.nbytes)

    return run


def _store(form: Form, chunks: _Chunks) -> Action:
    reduces = "reduce" in form.modifiers
    if reduces and "tensor" in form.modifiers:
        raise form.unknown("a TensorMap has no type of element to reduce by")
    reduction = atomics.find_operation(form) if reduces else None

    def run(m: Machine, mask: Mask) -> None:
        for thread in m.threads(mask).tolist():
            places, targets, sizes = chunks(m, thread)
            threads = np.full(len(places), thread)
            data = m.stores.read(threads, places).view(np.uint8).reshape(-1, 16)
            if reduction:
                atomic = Atomic(reduction[0], [data.view(reduction[1])], RELAXED, returns=False)
                m.memory.update(threads, targets, atomic, bulk=True)
                continue
            for size in distinct(sizes[sizes > 0]):
                part = sizes == size
                items = data[part, :size].copy().view(f"V{size}")[:, 0]
                m.memory.store(threads[part], targets[part], items, PLAIN, bulk=True)

    return run


def _wait(form: Form) -> Action:
    """With `.read`, the wait lasts only until shared memory may be used again."""
    keep = int(form.operands[0], 0)

    def run(m: Machine, mask: Mask) -> None:
        m.stores.wait(m.threads(mask), keep)
        if "read" not in form.modifiers:
            m.memory.wait_for_stores(m.threads(mask), keep)

    return run


def _commit(m: Machine, mask: Mask) -> None:
    m.stores.groups.commit(m.threads(mask))
    m.memory.bulk_stores.commit(m.threads(mask))


def _copy(form: Form) -> Action:
    form.allow(
        "async bulk tensor 1d 2d 3d 4d 5d tile shared::cluster shared::cta global reduce noftz "
        f"mbarrier::complete_tx::bytes multicast::cluster bulk_group {' '.join(atomics.OPERATIONS)}"
    )
    if "global" not in form.modifiers:
        raise form.unknown("it knows only bulk copies to and from global memory")
    stores = "bulk_group" in form.modifiers
    other, shared = form.operands[:2] if stores else form.operands[1::-1]
    find_chunks = _box if "tensor" in form.modifiers else _run_of_bytes
    chunks = find_chunks(form, form.address(shared), other)
    return (_store if stores else _load)(form, chunks)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(["cp.async.bulk", "cp.reduce.async.bulk"], _copy),
    "cp.async.bulk.prefetch": NO_EFFECT,
    "cp.async.bulk.commit_group": fixed(_commit),
    "cp.async.bulk.wait_group": _wait,
}

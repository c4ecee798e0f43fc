"""TMA: copies of a tensor map's boxes between global and shared memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from refkernels.emulator.faults import Violation
from refkernels.emulator.memory import WINDOWS
from refkernels.emulator.operands import Action, Array, Form, Mask
from refkernels.emulator.tensor_map import swizzled

if TYPE_CHECKING:
    from refkernels.emulator.machine import Machine


def bulk_copy(form: Form) -> Action:
    """`cp.async.bulk.tensor`, and the commit and wait of its stores."""
    form.allow(
        "async bulk tensor 1d 2d 3d 4d 5d tile shared::cluster shared::cta global "
        "mbarrier::complete_tx::bytes bulk_group commit_group wait_group read"
    )
    if "commit_group" in form.modifiers:
        return lambda m, mask: m.stores.commit(m.threads(mask))
    if "wait_group" in form.modifiers:
        pending = int(form.operands[0], 0)
        return lambda m, mask: m.stores.wait(m.threads(mask), pending)
    loads = "bulk_group" not in form.modifiers
    box = re.fullmatch(r"\[([^,]+),\{(.*)\}\]", form.operands[1 if loads else 0])
    if box is None:
        raise form.unknown("it knows only the bulk copies that take a tensor map")
    handle = form.reader(box[1], "s64")
    start = [form.reader(coordinate, "s32") for coordinate in box[2].split(",")]
    shared = form.address(form.operands[0 if loads else 1])
    mbarrier = form.address(form.operands[2]) if loads else shared

    def boxes(m: Machine, mask: Mask) -> Iterator[tuple[Array, Array, Array, Array]]:
        """For each 16 bytes: the thread, the shared and global address, and the bytes in range."""
        for thread in m.threads(mask)[:, None]:
            found = m.launch.tensor_maps.get(int(m.of(thread, handle(m))[0]) - WINDOWS["param"])
            if found is None or len(found[0].shape) != len(start):
                raise Violation(
                    "out-of-bounds", thread[0], f"names no tensor map of {len(start)} dims"
                )
            (tensor, pointer), origin = found, int(m.of(thread, shared(m))[0])
            corner = [int(m.of(thread, read(m))[0]) for read in start]
            if origin % 128 or corner[0] * tensor.item_bytes % 16:
                detail = (
                    f"copies a box from {corner} at {origin:#x}; they align to 16 and 128 bytes"
                )
                raise Violation("misaligned", thread[0], detail)
            offsets, sizes = tensor.chunks(corner)
            places = swizzled(origin + 16 * np.arange(len(offsets)), tensor.swizzle)
            yield thread.repeat(len(places)), places, pointer + offsets, sizes

    def load(m: Machine, mask: Mask) -> None:
        for threads, places, sources, sizes in boxes(m, mask):
            data = m.launch.memory.load_padded(threads, sources, sizes, 16, m.report)
            issuer = threads[:1]
            for barrier, _ in m.mbarriers.at(issuer, m.of(issuer, mbarrier(m))):
                m.shared.store_in_bulk(threads, places, data, barrier.column)
                barrier.gathered[barrier.column] = m.now
                barrier.update(issuer[0], owed_bytes=-data.nbytes)

    def store(m: Machine, mask: Mask) -> None:
        for threads, places, targets, sizes in boxes(m, mask):
            data = m.stores.read(threads, places).view(np.uint8).reshape(-1, 16)
            for size in np.unique(sizes[sizes > 0]).tolist():
                part = sizes == size
                items = data[part, :size].copy().view(f"V{size}")[:, 0]
                blocks = m.block_ids[threads[part] // m.per_block]
                m.launch.memory.store(threads[part], targets[part], items, blocks, 16)

    return load if loads else store

"""Global memory: the launch's arrays and variables, with checks of bounds and races."""

import ctypes
from collections.abc import Iterator

import numpy as np
from numpy.lib.array_utils import byte_bounds

from refkernels.emulator.arrays import Array, Part, distinct
from refkernels.emulator.faults import Violation, refuse
from refkernels.emulator.memory.addresses import SLOT_SHIFT, check_alignment, items, slot_start
from refkernels.emulator.memory.atomic import Atomic
from refkernels.emulator.memory.groups import Groups
from refkernels.emulator.memory.history import Access, History
from refkernels.emulator.ptx.semantics import IN_FLIGHT, Semantics
from refkernels.emulator.ptx.threads import Threads
from refkernels.emulator.sync.clocks import Clocks

_SECTOR = 32
"""Global memory is read in units of this many bytes."""


class Buffer:
    """The bytes of an array argument or a variable, alone in their part of the address space."""

    def __init__(self, array: Array, slot: int, name: str, constant: bool = False) -> None:
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        self.array, self.slot, self.name, self.constant = array, slot, name, constant
        self.bytes = np.asarray((ctypes.c_ubyte * (high - low)).from_address(low))
        # An allocation starts on a sector, and a view keeps its misalignment.
        self.start = slot_start(slot) + low % 16
        self.pointer = self.start + array.ctypes.data - low
        self.low, self.high = low, high
        """Where the bytes really lie. Two arguments may be views of the same."""
        self.original: Array | None = None
        self.saved_at = 0
        self.history = History(name, low, high - low)


def reset_buffers(buffers: list[Buffer]) -> None:
    """Restore the arrays' contents from before a run, and forget its accesses."""
    for buffer in sorted(buffers, key=lambda b: -b.saved_at):
        if buffer.original is not None:
            buffer.bytes[:], buffer.original = buffer.original, None
    groups: list[list[Buffer]] = []
    for buffer in sorted(buffers, key=lambda b: b.low):
        if not groups or all(other.high <= buffer.low for other in groups[-1]):
            groups.append([])
        groups[-1].append(buffer)
    for first, *others in groups:
        name = first.name + "".join(f", which {other.name} overlaps" for other in others[:1])
        history = History(name, first.low, max(b.high for b in (first, *others)) - first.low)
        for buffer in (first, *others):
            buffer.history = history


class GlobalMemory:
    """The launch's arrays, as one machine's threads see them. Any other address is a fault."""

    def __init__(self, machine: Threads, clocks: Clocks, buffers: list[Buffer]) -> None:
        self._m, self._clocks = machine, clocks
        self._buffers = {buffer.start >> SLOT_SHIFT: buffer for buffer in buffers}
        self.bulk_stores: Groups[tuple[History, Access]] = Groups(machine.size)
        self._waited_at = np.full(machine.size, IN_FLIGHT) if machine.launch.dependent else None

    def wait_for_kernels(self, threads: Array) -> None:
        """`griddepcontrol.wait`."""
        self._m.progress.has_waited = True
        if self._waited_at is not None:
            self._waited_at[threads] = np.minimum(self._waited_at[threads], self._m.now)

    def load(
        self, threads: Array, addresses: Array, width: int, how: Semantics, alignment: int = 0
    ) -> Array:
        m = self._m
        data = np.empty(len(threads), f"V{width}")
        for buffer, part, at in self._locate(threads, addresses, width, alignment or width):
            some = threads[part]
            buffer.history.read(Access(self._clocks, some, at, width, how))
            if how.scope:
                self._clocks.signal(some, how, at, buffer.history.stored_at(at), writes=False)
            data[part] = items(buffer.bytes, width)[at - buffer.low]
            if buffer.slot < len(m.report.sectors_by_arg):
                sectors = (some >> 5 << SLOT_SHIFT) + (at - (buffer.low & -16)) // _SECTOR
                sectors.sort()
                count = 1 + np.count_nonzero(sectors[1:] != sectors[:-1])
                m.report.sectors_by_arg[buffer.slot] += int(count)
        return data

    def was_written(self, address: int) -> bool:
        """Whether this launch has written to the array that holds an address."""
        buffer = self._buffers.get(address >> SLOT_SHIFT)
        return buffer is not None and buffer.original is not None

    def read_literal(self, address: int) -> bytes | None:
        """The C string at an address, if it lies in an array that nothing has written."""
        buffer = self._buffers.get(address >> SLOT_SHIFT)
        if buffer is None or self.was_written(address) or address < buffer.start:
            return None
        text, ends, _ = buffer.bytes[address - buffer.start :][:4096].tobytes().partition(b"\0")
        return text if ends else None

    def load_padded(
        self, threads: Array, addresses: Array, sizes: Array, width: int, how: Semantics
    ) -> Array:
        """Items of `width` bytes, each read only up to its size and zero after that."""
        if (sizes == width).all():
            return self.load(threads, addresses, width, how)
        refuse("out-of-bounds", sizes > width, threads, f"copies {{}} bytes into {width}", sizes)
        data = np.zeros((len(threads), width), np.uint8)
        for size in filter(None, distinct(sizes)):
            part = sizes == size
            loaded = self.load(threads[part], addresses[part], size, how, width)
            data[part, :size] = loaded.view(np.uint8).reshape(-1, size)
        return data.view(f"V{width}")[:, 0]

    def store(
        self, threads: Array, addresses: Array, data: Array, how: Semantics, bulk: bool = False
    ) -> None:
        time = IN_FLIGHT if bulk else self._m.now
        for buffer, part, access in self._open(threads, addresses, data.itemsize, how, bulk):
            memory, values = items(buffer.bytes, data.itemsize), data[part]
            offsets = access.addresses - buffer.low
            buffer.history.write(access, _are_equal(memory[offsets], values), time)
            memory[offsets] = values
            buffer.history.check_together(access, _are_equal(memory[offsets], values))
            if how.scope:
                self._clocks.signal(access.threads, how, access.addresses, None, writes=True)

    def update(self, threads: Array, addresses: Array, atomic: Atomic, bulk: bool = False) -> Array:
        """Run an atomic, and return the old values."""
        width, how = atomic.width, atomic.how
        old = np.empty(len(threads), f"V{width}")
        for buffer, part, access in self._open(threads, addresses, width, how, bulk):
            at = access.addresses
            buffer.history.write(access, None, IN_FLIGHT if bulk else self._m.now)
            buffer.history.check_together(access, np.zeros(len(at), bool))
            since = buffer.history.stored_at(at) if atomic.returns else None
            self._clocks.signal(access.threads, how, at, since, writes=True)
            old[part] = atomic.select(part).apply(items(buffer.bytes, width), at - buffer.low)
        return old

    def wait_for_stores(self, threads: Array, keep: int) -> None:
        """End all but these threads' last `keep` groups of bulk stores."""
        for store in self.bulk_stores.wait(threads, keep):
            history, access = store.note
            history.land(access._replace(threads=store.threads, addresses=store.places))

    def _open(
        self, threads: Array, addresses: Array, width: int, how: Semantics, bulk: bool
    ) -> Iterator[tuple[Buffer, Part, Access]]:
        """`_locate` for a write. Each buffer is first saved, so that a fault can restore it."""
        for buffer, part, at in self._locate(threads, addresses, width, 16 if bulk else width):
            access = Access(self._clocks, threads[part], at, width, how)
            if buffer.original is None:
                if not buffer.array.flags.writeable:
                    where = f"byte {at[0] - buffer.low} of {buffer.name}"
                    detail = f"writes {where}, an array that is not writeable"
                    raise Violation("read-only", access.threads[0], detail)
                buffer.original, buffer.saved_at = buffer.bytes.copy(), self._m.now
            if bulk:
                self.bulk_stores.add(access.threads, at, (buffer.history, access))
            yield buffer, part, access

    def _locate(
        self, threads: Array, addresses: Array, width: int, alignment: int
    ) -> Iterator[tuple[Buffer, Part, Array]]:
        """Yield each buffer that is accessed, with its threads and their real addresses."""
        low, high = int(addresses.min()), int(addresses.max())
        buffer = self._buffers.get(low >> SLOT_SHIFT)
        if buffer and buffer.start <= low and high + width <= buffer.start + len(buffer.bytes):
            check_alignment(threads, addresses, alignment)
            self._check_waited(threads, buffer)
            yield buffer, slice(None), addresses + (buffer.low - buffer.start)
            return
        for buffer in self._buffers.values():  # a pointer that was stored in memory is a real one
            real = (addresses >= buffer.low) & (addresses < buffer.high)
            addresses = np.where(real, addresses + (buffer.start - buffer.low), addresses)
        slots = addresses >> SLOT_SHIFT
        for slot in distinct(slots):
            part = slots == slot
            if slot not in self._buffers:
                detail = "accesses {:#x}, which is in no argument"
                refuse("out-of-bounds", part, threads, detail, addresses)
            buffer = self._buffers[slot]
            offsets, size = addresses[part] - buffer.start, len(buffer.bytes)
            detail = f"accesses {width} bytes at byte {{}} of {size} in {buffer.name}"
            outside = (offsets < 0) | (offsets + width > size)
            refuse("out-of-bounds", outside, threads[part], detail, offsets)
            check_alignment(threads[part], addresses[part], alignment)
            self._check_waited(threads[part], buffer)
            yield buffer, part, offsets + buffer.low

    def _check_waited(self, threads: Array, buffer: Buffer) -> None:
        """In a dependent kernel, an access must follow its thread's wait or one that it saw."""
        if self._waited_at is None or buffer.constant:
            return
        early = threads[self._waited_at[threads] == IN_FLIGHT]
        early = early[~self._clocks.has_seen_any(early, self._waited_at)]
        if len(early):
            detail = "before griddepcontrol.wait, while an earlier kernel may still use it"
            raise Violation("race", early[0], f"accesses {buffer.name} {detail}")


def _are_equal(a: Array, b: Array) -> Array:
    """Compare items. Integers compare much faster than opaque items do."""
    if a.itemsize in (1, 2, 4, 8):
        return np.asarray(a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}"))
    return np.asarray(a == b)

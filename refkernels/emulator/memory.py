"""Global and local memory. Data moves as arrays of opaque items, one item for each thread."""

import ctypes
from collections.abc import Iterator

import numpy as np
from numpy.lib.array_utils import byte_bounds

from refkernels.emulator.faults import Violation
from refkernels.emulator.operands import Array
from refkernels.emulator.report import Report

SECTOR = 32
WINDOWS = {"shared": 1 << 36, "local": 2 << 36, "param": 3 << 36}
"""Where the other spaces appear among generic addresses."""
_SLOT_SHIFT = 40


def items(memory: Array, width: int) -> Array:
    """A view of bytes whose element `i` is the `width` bytes from byte `i` on."""
    return np.ndarray(max(len(memory) - width + 1, 0), f"V{width}", memory, strides=(1,))


def refuse(kind: str, wrong: Array, threads: Array, addresses: Array, detail: str) -> None:
    """Fault the first thread that is wrong. `detail` is formatted with its address."""
    if wrong.any():
        i = wrong.argmax()
        raise Violation(kind, threads[i], detail.format(addresses[i]))


def check_alignment(threads: Array, addresses: Array, width: int) -> None:
    detail = f"accesses {width} bytes at {{:#x}}, which is not a multiple of {width}"
    refuse("misaligned", addresses % width != 0, threads, addresses, detail)


class Buffer:
    """The bytes that an array argument spans, alone in their part of the address space."""

    def __init__(self, array: Array, argument: int) -> None:
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        self.array, self.argument = array, argument
        self.bytes = np.asarray((ctypes.c_ubyte * (high - low)).from_address(low))
        # An allocation starts on a sector, and a view keeps its misalignment.
        self.start = (2 * argument + 3 << _SLOT_SHIFT - 1) + low % 16
        self.pointer = self.start + array.ctypes.data - low
        self.original: Array | None = None
        self.writers = np.zeros(0, np.int32)


class GlobalMemory:
    """The launch's arrays. Any address outside them is a fault."""

    def __init__(self, buffers: list[Buffer]) -> None:
        self._buffers = {buffer.start >> _SLOT_SHIFT: buffer for buffer in buffers}

    def load(
        self, threads: Array, addresses: Array, width: int, report: Report, alignment: int = 0
    ) -> Array:
        data = np.empty(len(threads), f"V{width}")
        for buffer, part, offsets in self._locate(threads, addresses, width, alignment or width):
            data[part] = items(buffer.bytes, width)[offsets]
            sectors = np.sort(
                threads[part] // 32 << _SLOT_SHIFT | (offsets + buffer.start % SECTOR) // SECTOR
            )
            report.sectors_by_arg[buffer.argument] += 1 + int(np.count_nonzero(np.diff(sectors)))
        return data

    def load_padded(
        self, threads: Array, addresses: Array, sizes: Array, width: int, report: Report
    ) -> Array:
        """Items of `width` bytes, each read only up to its size and zero after that."""
        refuse("out-of-bounds", sizes > width, threads, sizes, f"copies {{}} bytes into {width}")
        data = np.zeros((len(threads), width), np.uint8)
        for size in np.unique(sizes[sizes > 0]).tolist():
            part = sizes == size
            loaded = self.load(threads[part], addresses[part], size, report, width)
            data[part, :size] = loaded.view(np.uint8).reshape(-1, size)
        return data.view(f"V{width}")[:, 0]

    def store(
        self, threads: Array, addresses: Array, data: Array, blocks: Array, alignment: int = 0
    ) -> None:
        for buffer, part, offsets in self._locate(
            threads, addresses, data.itemsize, alignment or data.itemsize
        ):
            where = f"byte {{}} of argument {buffer.argument}"
            if not buffer.array.flags.writeable:
                detail = f"writes {where.format(offsets[0])}, an array that is not writeable"
                raise Violation("read-only", threads[part][0], detail)
            if buffer.original is None:
                buffer.original = buffer.bytes.copy()
                buffer.writers = np.zeros(len(buffer.bytes), np.int32)
            touched, mine = offsets[:, None] + np.arange(data.itemsize), blocks[part, None] + 1
            earlier = buffer.writers[touched]
            buffer.writers[touched] = mine
            shared = ((earlier != 0) & (earlier != mine) | (buffer.writers[touched] != mine)).any(1)
            refuse("race", shared, threads[part], offsets, f"writes {where}, as another block does")
            items(buffer.bytes, data.itemsize)[offsets] = data[part]

    def results(self) -> dict[int, bytes]:
        """The contents of each argument that has been written."""
        return {
            b.argument: b.bytes.tobytes() for b in self._buffers.values() if b.original is not None
        }

    def undo(self) -> None:
        """Put back what the arrays held before the run."""
        for buffer in self._buffers.values():
            if buffer.original is not None:
                buffer.bytes[:], buffer.original = buffer.original, None

    def _locate(
        self, threads: Array, addresses: Array, width: int, alignment: int
    ) -> Iterator[tuple[Buffer, Array, Array]]:
        slots = addresses >> _SLOT_SHIFT
        for slot in np.unique(slots):
            part = slots == slot
            buffer = self._buffers.get(int(slot))
            if buffer is None:
                refuse(
                    "out-of-bounds",
                    part,
                    threads,
                    addresses,
                    "accesses {:#x}, which is in no argument",
                )
                continue
            offsets, size = addresses[part] - buffer.start, len(buffer.bytes)
            detail = f"accesses {width} bytes at byte {{}} of {size} in argument {buffer.argument}"
            refuse(
                "out-of-bounds",
                (offsets < 0) | (offsets + width > size),
                threads[part],
                offsets,
                detail,
            )
            check_alignment(threads[part], addresses[part], alignment)
            yield buffer, part, offsets


class LocalMemory:
    """Each thread's own stack."""

    def __init__(self, threads: int, size: int) -> None:
        self._size = size
        self._bytes = np.full(threads * size, 0xFF, np.uint8)

    def load(self, threads: Array, addresses: Array, width: int) -> Array:
        return items(self._bytes, width)[self._locate(threads, addresses, width)]

    def store(self, threads: Array, addresses: Array, data: Array) -> None:
        items(self._bytes, data.itemsize)[self._locate(threads, addresses, data.itemsize)] = data

    def _locate(self, threads: Array, addresses: Array, width: int) -> Array:
        detail = f"accesses {width} bytes at byte {{}} of its {self._size} bytes of local memory"
        refuse(
            "out-of-bounds",
            (addresses < 0) | (addresses + width > self._size),
            threads,
            addresses,
            detail,
        )
        check_alignment(threads, addresses, width)
        return np.asarray(threads * self._size + addresses)

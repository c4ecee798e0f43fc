"""Where each state space lies among generic addresses, and what all memories share."""

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import refuse

WINDOWS = {"shared": 1 << 36, "local": 2 << 36, "param": 3 << 36}
"""Where the other spaces appear among generic addresses."""
PARAMETER_PITCH = 1 << 16
SLOT_SHIFT = 40


def items(memory: Array, width: int) -> Array:
    """A view of bytes whose element `i` is the `width` bytes from byte `i` on."""
    return np.ndarray(max(len(memory) - width + 1, 0), f"V{width}", memory, strides=(1,))


def check_alignment(threads: Array, addresses: Array, width: int) -> None:
    if np.bitwise_or.reduce(addresses) % width:
        detail = f"accesses {width} bytes at {{:#x}}, which is not a multiple of {width}"
        refuse("misaligned", addresses % width != 0, threads, detail, addresses)


def slot_start(slot: int) -> int:
    """Buffers lie far apart, and above every address of this process."""
    return (1 << 57) + (2 * slot + 1 << SLOT_SHIFT - 1)

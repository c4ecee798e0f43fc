"""The threads of the clusters that run together: their places, program counters and registers."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from refkernels.emulator.arrays import LANES, Array, Mask
from refkernels.emulator.faults import KernelFault, Violation
from refkernels.emulator.ptx.grid import Launch, Progress
from refkernels.emulator.ptx.types import RAW_TYPES

CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
"""The clock registers, which count instructions here."""


class Threads:
    """Every thread is one entry of each array here. Blocks are padded to whole warps."""

    def __init__(self, launch: Launch, progress: Progress, block_ids: Array) -> None:
        self.launch, self.progress, self.report = launch, progress, progress.report
        self.first = len(progress.block_ids) * launch.per_block
        """How many threads of the launch ran before these."""
        progress.block_ids += block_ids.tolist()
        self.blocks, self.cluster = len(block_ids), launch.cluster
        self.per_block = launch.per_block
        self.per_cluster = self.per_block * self.cluster
        self.size = self.blocks * self.per_block
        self.everyone = np.arange(self.size)
        self.in_block, self.lanes = self.everyone % self.per_block, self.everyone % LANES
        self.block_ids = block_ids.repeat(self.per_block)
        self.alive = self.in_block < prod(launch.block)
        self.living = np.flatnonzero(self.alive)
        self.pcs = np.full(self.size, launch.program.kernel.start)
        self.pc = 0
        """The instruction that is running."""
        self.now = progress.now
        """The time: how many instructions the launch has run."""
        self.registers = Registers(self)

    def threads(self, mask: Mask) -> Array:
        """The indices of a mask's threads."""
        return self.living if mask is None else mask.nonzero()[0]

    def running(self, mask: Mask) -> Array:
        """Whether each thread is in a mask."""
        return self.alive if mask is None else mask

    def of(self, threads: Array, register: Array) -> Array:
        """These threads' entries of a register."""
        if len(register) == 1:
            return register.repeat(threads.size).reshape(threads.shape)
        if threads is self.living and len(threads) == self.size:
            return register
        return register.take(threads, axis=0)

    def spread(self, threads: Array, values: Array) -> Array:
        """Some threads' values as an entry for every thread. The others' are zero."""
        if len(threads) == self.size:
            return values
        entries = np.zeros((self.size, *values.shape[1:]), values.dtype)
        entries[threads] = values
        return entries

    def place(self, thread: int) -> tuple[int, int]:
        """A thread's block in the grid, and its index there. Earlier batches' are negative."""
        block, index = divmod(int(thread) + self.first, self.per_block)
        return self.progress.block_ids[block], index

    def describe(self, thread: int) -> str:
        return "thread {1} of block {0}".format(*self.place(thread))

    def fault(self, violation: Violation) -> KernelFault:
        instructions = self.launch.program.instructions
        pc = self.pc if violation.pc is None else violation.pc
        line = instructions[min(pc, len(instructions) - 1)].line
        return KernelFault(violation.kind, violation.detail, *self.place(violation.thread), line)

    def suspect(self, kind: str, thread: int, detail: str) -> Array:
        """Note a read of a value that nothing defines, and give the bytes that stand for it."""
        if kind not in self.progress.suspects:
            self.progress.suspects[kind] = self.fault(Violation(kind, thread, detail))
        return np.frombuffer(self.progress.junk[kind], np.uint8)


_Value = Callable[[Threads], Any]


def _axes(index: str, flat: _Value, count: str, extents: _Value) -> dict[str, _Value]:
    def along(i: int, axis: str) -> dict[str, _Value]:
        return {
            f"%{index}.{axis}": lambda m: flat(m) // prod(extents(m)[:i]) % extents(m)[i],
            f"%{count}.{axis}": lambda m: extents(m)[i],
        }

    return along(0, "x") | along(1, "y") | along(2, "z")


_VALUES: dict[str, _Value] = {
    **_axes("tid", lambda m: m.in_block, "ntid", lambda m: m.launch.block),
    **_axes("ctaid", lambda m: m.block_ids, "nctaid", lambda m: m.launch.grid),
    **_axes("cluster_ctaid", lambda m: m.block_ids, "cluster_nctaid", lambda m: (m.cluster, 1, 1)),
    **_axes(
        "clusterid",
        lambda m: m.block_ids // m.cluster,
        "nclusterid",
        lambda m: (m.launch.grid[0] // m.cluster, *m.launch.grid[1:]),
    ),
    "%cluster_ctarank": lambda m: m.block_ids % m.cluster,
    "%cluster_nctarank": lambda m: m.cluster,
    "%is_explicit_cluster": lambda m: "reqnctapercluster" in m.launch.program.directives,
    "%laneid": lambda m: m.lanes,
    "%lanemask_eq": lambda m: 1 << m.lanes,
    "%lanemask_lt": lambda m: (1 << m.lanes) - 1,
    "%lanemask_le": lambda m: (2 << m.lanes) - 1,
    "%lanemask_gt": lambda m: -(2 << m.lanes),
    "%lanemask_ge": lambda m: -(1 << m.lanes),
    "%warpid": lambda m: m.in_block // LANES,
    "%nwarpid": lambda m: 64,
    "%smid": lambda m: m.block_ids % 132,
    "%nsmid": lambda m: 132,
    "%gridid": lambda m: 1,
    "%dynamic_smem_size": lambda m: m.launch.shared_mem,
    "%total_smem_size": lambda m: m.launch.total_shared,
    # Cooperative groups find the grid's barrier through these two.
    "%envreg1": lambda m: m.launch.grid_barrier >> 32,
    "%envreg2": lambda m: m.launch.grid_barrier,
}
SPECIAL = dict.fromkeys(_VALUES, 32) | {"%is_explicit_cluster": 1}
"""The width of each special register, in bits."""
_BLANKS = {bits: np.array([0xCDCDCDCDCDCDCDCD], "u8").astype(to) for bits, to in RAW_TYPES.items()}
"""A register's first value, by its width: a pattern that no kernel would get right by luck."""


class Registers(dict[str, Array]):
    """The threads' registers. A special one is worked out when it is first read."""

    def __init__(self, m: Threads) -> None:
        super().__init__()
        self._m = m
        self.vectors: dict[tuple[str, ...], tuple[Array, list[Array]]] = {}
        """Registers that were written together, such as sums: the array, and its columns."""

    def __missing__(self, name: str) -> Array:
        if name not in SPECIAL:
            return _BLANKS.get(self._m.launch.program.register_bits[name], _BLANKS[64])
        self[name] = np.atleast_1d(_VALUES[name](self._m)).astype(RAW_TYPES[SPECIAL[name]])
        return self[name]

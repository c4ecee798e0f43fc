"""The threads of the clusters that run together: their places, program counters and registers."""

from math import prod

import numpy as np

from refkernels.emulator.arrays import Array, Mask
from refkernels.emulator.faults import KernelFault, Violation
from refkernels.emulator.ptx.grid import Launch, Progress
from refkernels.emulator.ptx.special_registers import Places, Registers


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
        in_block = self.everyone % self.per_block
        self.alive = in_block < prod(launch.block)
        self.living = np.flatnonzero(self.alive)
        self.pcs = np.full(self.size, launch.program.kernel.start)
        self.pc = 0
        """The instruction that is running."""
        self.now = progress.now
        """The time: how many instructions the launch has run."""
        self.registers = Registers(Places(launch, in_block, block_ids.repeat(self.per_block)))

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

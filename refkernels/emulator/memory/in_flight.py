"""The shared memory and registers that a wgmma or a TMA store owns until its wait."""

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import Violation
from refkernels.emulator.memory.groups import Groups
from refkernels.emulator.memory.shared_memory import SharedMemory


class InFlight:
    """The groups of one kind of instruction. The wait that covers a read counts as that read."""

    def __init__(self, shared: SharedMemory, size: int, name: str) -> None:
        self._shared, self.name = shared, name
        self.groups = shared.async_reads.setdefault(name, Groups(size))
        self._finished = np.zeros(size, np.int32)
        self.registers: dict[str, Array] = {}
        """For each register, and each thread, the first group that does not own it."""

    def read(self, threads: Array, addresses: Array) -> Array:
        data, cells, span = self._shared.load_in_bulk(threads, addresses)
        self.groups.add(threads, cells, span)
        return data

    def own(self, registers: list[str], running: Array) -> None:
        olds = [self.registers.get(name, 0) for name in registers]
        pasts = {id(old): old for old in olds}  # registers with one past share an array
        until = self.groups.committed + 1
        made = {key: np.where(running, until, old) for key, old in pasts.items()}
        self.registers.update(zip(registers, (made[key] for key in map(id, olds)), strict=True))

    def wait(self, threads: Array, keep: int) -> None:
        finished = self.groups.committed[threads] - keep
        self._finished[threads] = np.maximum(self._finished[threads], finished)
        for read in self.groups.wait(threads, keep):
            self._shared.note_read(read.threads, read.places, read.note)
        arrays = {id(until): until for until in self.registers.values()}
        owned = {key for key, until in arrays.items() if (until > self._finished).any()}
        self.registers = {n: until for n, until in self.registers.items() if id(until) in owned}

    def check_free(self, registers: tuple[str, ...], is_move: bool, running: Array) -> None:
        """Fault an instruction that names a register in flight.

        A plain move of one only renames it, since the assembler gives both names one register.
        """
        if is_move and registers[1] in self.registers:
            target, source = registers[0], self.registers[registers[1]]
            moved = running & (source > self._finished)
            self.registers[target] = np.where(moved, source, self.registers.get(target, 0))
            running = running & ~moved
        for name in registers:
            if name in self.registers:
                early = running & (self.registers[name] > self._finished)
                if early.any():
                    detail = f"touches {name.partition('@')[0]} while a {self.name} owns it"
                    raise Violation("async", int(early.argmax()), detail)

"""What an asynchronous reader owns until its wait: wgmma's and a TMA store's sources."""

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import Violation
from refkernels.emulator.memory.shared_memory import AsyncRead, SharedMemory


class InFlight:
    """The groups of one kind of instruction. The wait that covers a read counts as that read."""

    def __init__(self, shared: SharedMemory, size: int, name: str) -> None:
        self._shared, self.name = shared, name
        self._reads = shared.async_reads.setdefault(name, [])
        self.committed = np.zeros(size, np.int32)
        self._finished = np.zeros(size, np.int32)
        self.registers: dict[str, Array] = {}
        """For each register, and each thread, the first group that does not own it."""

    def read(self, threads: Array, addresses: Array) -> Array:
        data, cells, span = self._shared.load_in_bulk(threads, addresses)
        self._reads.append(AsyncRead(threads, cells, self.committed[threads], span))
        return data

    def own(self, registers: list[str], running: Array) -> None:
        olds = [self.registers.get(name, 0) for name in registers]
        pasts = dict(zip(map(id, olds), olds, strict=True))  # those with one past share one array
        made = {key: np.where(running, self.committed + 1, old) for key, old in pasts.items()}
        self.registers.update(zip(registers, (made[key] for key in map(id, olds)), strict=True))

    def commit(self, threads: Array) -> None:
        self.committed[threads] += 1

    def wait(self, threads: Array, pending: int) -> None:
        self._finished[threads] = np.maximum(
            self._finished[threads], self.committed[threads] - pending
        )
        reads = self._reads.copy()
        self._reads.clear()
        for who, cells, groups, span in reads:
            done = groups < self._finished[who]
            count = np.count_nonzero(done)
            if count == len(done):
                self._shared.note_read(who, cells, span)
            elif count == 0:
                self._reads.append(AsyncRead(who, cells, groups, span))
            else:
                self._shared.note_read(who[done], cells[done], span)
                self._reads.append(AsyncRead(who[~done], cells[~done], groups[~done], span))
        arrays = {id(until): until for until in self.registers.values()}
        owned = {key for key, until in arrays.items() if (until > self._finished).any()}
        self.registers = {n: until for n, until in self.registers.items() if id(until) in owned}

    def touch(self, registers: tuple[str, ...], is_move: bool, running: Array) -> None:
        """Fault an instruction that names a register in flight.

        A plain move of one only renames it, since the assembler gives both names one register.
        """
        if is_move and registers[1] in self.registers:
            source = self.registers[registers[1]]
            moved = running & (source > self._finished)
            self.registers[registers[0]] = np.where(
                moved, source, self.registers.get(registers[0], 0)
            )
            running = running & ~moved
        for name in registers:
            if name in self.registers:
                early = running & (self.registers[name] > self._finished)
                if early.any():
                    detail = f"touches {name.partition('@')[0]} while a {self.name} owns it"
                    raise Violation("async", int(early.argmax()), detail)

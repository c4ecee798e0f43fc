"""mbarriers: barriers in shared memory that count arrivals and the bytes of bulk copies."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from refkernels.emulator.arrays import Array, distinct
from refkernels.emulator.faults import Violation
from refkernels.emulator.ptx.threads import Threads
from refkernels.emulator.sync.clocks import AGENTS, Clocks


@dataclass
class Mbarrier:
    column: int
    """Its entry in the clocks, under which the copies that it tracks are stamped."""
    made_by: int
    made_at: int
    count: int
    pending: int
    gathered: Array
    finished: Array
    """What a wait that passes has seen: all that the last complete phase gathered."""
    owed_bytes: int = 0
    parity: int = 0
    published: bool = False
    """Whether a `fence.mbarrier_init` has followed its init."""

    def update(self, thread: int, arrivals: int = 0, owed_bytes: int = 0) -> None:
        self.pending -= arrivals
        self.owed_bytes += owed_bytes
        if self.pending < 0:
            raise Violation(
                "race", thread, f"arrives at an mbarrier whose {self.count} arrivals are all in"
            )
        if self.pending == 0 and self.owed_bytes == 0:
            self.finished, self.pending, self.parity = (
                self.gathered.copy(),
                self.count,
                self.parity ^ 1,
            )


class Mbarriers:
    """Every block's mbarriers, by cluster and address."""

    def __init__(self, machine: Threads, clocks: Clocks) -> None:
        self._m, self._clocks = machine, clocks
        self._live: dict[int, Mbarrier] = {}
        self._made = [0] * machine.blocks
        self._awaited = np.zeros((2, machine.size), np.int64)

    def initialize(self, threads: Array, addresses: Array, counts: Array) -> None:
        m = self._m
        for thread, key, count in zip(
            threads.tolist(), self._keys(threads, addresses).tolist(), counts.tolist(), strict=True
        ):
            cluster = thread // m.per_cluster
            column = m.per_cluster + self._made[cluster] % AGENTS
            self._made[cluster] += 1
            self._live[key] = Mbarrier(
                column, thread, m.now, count, count, self._clocks.blank(), self._clocks.blank()
            )

    def publish(self, threads: Array) -> None:
        for barrier in self._live.values():
            barrier.published |= barrier.made_by in threads

    def invalidate(self, threads: Array, addresses: Array) -> None:
        for key in self._keys(threads, addresses).tolist():
            self._live.pop(key, None)

    def at(self, threads: Array, addresses: Array) -> Iterator[tuple[Mbarrier, Array]]:
        """Each mbarrier that these threads name, with the threads that name it."""
        keys = self._keys(threads, addresses)
        for key in distinct(keys):
            group, barrier = threads[keys == key], self._live.get(key)
            if barrier is None:
                raise Violation(
                    "uninitialized",
                    group[0],
                    f"uses {key & 0xFFFFFFFF:#x} as an mbarrier, with no init",
                )
            knows = self._clocks.has_passed if barrier.published else self._clocks.has_seen
            early = ~knows(group, np.array(barrier.made_by), barrier.made_at)
            if early.any():
                raise Violation(
                    "race", group[early][0], "uses an mbarrier with no barrier after its init"
                )
            yield barrier, group

    def try_wait(self, running: Array, addresses: Array, parities: Array) -> Array:
        """Which of the running threads wait for a phase that is complete."""
        m = self._m
        threads, passing = np.flatnonzero(running), np.zeros(m.size, bool)
        addresses, parities = m.of(threads, addresses), np.broadcast_to(parities & 1, m.size)
        for barrier, group in self.at(threads, addresses):
            ready = group[parities[group] != barrier.parity]
            if len(ready):
                self._clocks.take(ready, barrier.finished)
                passing[ready] = True
        self._awaited[:, threads] = self._keys(threads, addresses), parities[threads]
        return passing

    def have_passed(self, parked: Array) -> Array:
        """The parked threads whose phase is now complete."""
        keys, parities = self._awaited
        passed = np.zeros(self._m.size, bool)
        for key in distinct(keys[parked]):
            if key in self._live:
                passed |= parked & (keys == key) & (parities != self._live[key].parity)
        return passed

    def _keys(self, threads: Array, addresses: Array) -> Array:
        return np.asarray(threads // self._m.per_cluster << 32 | addresses)

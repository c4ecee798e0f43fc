"""mbarriers: barriers in shared memory that count arrivals and the bytes of bulk copies."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from refkernels.emulator.arrays import LANES, Array, distinct
from refkernels.emulator.faults import Violation, refuse
from refkernels.emulator.ptx.threads import Threads
from refkernels.emulator.sync.clocks import MBARRIER_COLUMNS, Clocks

MOST_COUNTED = 2**20 - 1
"""The most arrivals, and the most bytes, that an mbarrier can count."""


@dataclass
class Mbarrier:
    column: int
    """The mbarrier's column in the clocks, under which its copies are stamped."""
    made_by: int
    made_at: int
    count: int
    pending: int
    gathered: Array
    finished: Array
    """The clock that a wait takes when it passes: all that the last phase gathered."""
    waited_at: Array
    """For each warp of the cluster, the time of its last wait that passed."""
    owed_bytes: int = 0
    phase: int = 0
    observed: bool = True
    """Whether a wait has seen the last phase complete."""
    published: bool = False
    """Whether a `fence.mbarrier_init` has followed its init."""

    @property
    def state(self) -> int:
        """The opaque value that an arrival returns. It names the mbarrier and its phase."""
        return self.column << 32 | self.phase

    def update(self, thread: int, arrivals: int = 0, owed_bytes: int = 0) -> None:
        if arrivals and not self.observed:
            detail = "arrives at an mbarrier before any wait has seen its last phase complete"
            raise Violation("undefined", thread, detail)
        self.pending -= arrivals
        self.owed_bytes += owed_bytes
        if self.pending < 0:
            detail = f"arrives at an mbarrier whose {self.count} arrivals are all in"
            raise Violation("race", thread, detail)
        if abs(self.owed_bytes) > MOST_COUNTED:
            detail = f"makes an mbarrier count {self.owed_bytes} bytes, past {MOST_COUNTED}"
            raise Violation("undefined", thread, detail)
        if self.pending == 0 and self.owed_bytes == 0:
            self.finished, self.pending = self.gathered.copy(), self.count
            self.phase, self.observed = self.phase + 1, False


class Mbarriers:
    """Every block's mbarriers, by cluster and address."""

    def __init__(self, machine: Threads, clocks: Clocks) -> None:
        self._m, self._clocks = machine, clocks
        self._live: dict[int, Mbarrier] = {}
        self._made = [0] * machine.blocks
        self._awaited = np.zeros((2, machine.size), np.int64)
        self.expired = np.zeros(machine.size, bool)
        """The threads whose wait gives up, unless its phase is complete after all."""
        self.timeouts = 0
        """How often waits have given up since one last passed."""

    def initialize(self, threads: Array, addresses: Array, counts: Array) -> None:
        m, keys, blank = self._m, self._keys(threads, addresses), self._clocks.blank
        for thread, key, count in np.stack([threads, keys, counts], axis=1).tolist():
            cluster = thread // m.per_cluster
            column = m.per_cluster + self._made[cluster] % MBARRIER_COLUMNS
            self._made[cluster] += 1
            clocks = blank(), blank(), np.zeros(m.per_cluster // LANES, np.int32)
            self._live[key] = Mbarrier(column, thread, m.now, count, count, *clocks)

    def publish(self, threads: Array) -> None:
        for barrier in self._live.values():
            barrier.published |= barrier.made_by in threads

    def invalidate(self, threads: Array, addresses: Array) -> None:
        """Any lane speaks for its warp, as in the destructor of `cuda::pipeline`."""
        for barrier, group in self.at(threads, addresses):
            for warp in np.flatnonzero(barrier.waited_at):
                lanes, time = warp * LANES + np.arange(LANES), barrier.waited_at[warp]
                done = np.asarray(self._clocks.has_passed(group[:, None], lanes, time).any(axis=1))
                detail = "invalidates an mbarrier that another warp may still wait on"
                refuse("race", ~done, group, detail)
        for key in distinct(self._keys(threads, addresses)):
            del self._live[key]

    def at(self, threads: Array, addresses: Array) -> Iterator[tuple[Mbarrier, Array]]:
        """Each mbarrier that these threads name, with the threads that name it."""
        m, keys = self._m, self._keys(threads, addresses)
        for key in distinct(keys):
            group, barrier = threads[keys == key], self._live.get(key)
            if barrier is None:
                detail = f"uses {key & 0xFFFFFFFF:#x} as an mbarrier, with no init"
                raise Violation("uninitialized", group[0], detail)
            block, column = barrier.made_by // m.per_block, barrier.made_by % m.per_cluster
            init = group, np.array(column), barrier.made_at
            seen = self._clocks.has_seen_shared(*init, np.array(block))
            if not seen.all() and not (barrier.published and self._clocks.has_passed(*init).all()):
                detail = "uses an mbarrier with no barrier after its init"
                raise Violation("race", group[seen.argmin()], detail)
            yield barrier, group

    def try_wait(self, active: Array, addresses: Array, awaited: Array, by_parity: bool) -> Array:
        """The active threads that must go on waiting. `awaited` holds parities or states."""
        threads, held = np.flatnonzero(active), active.copy()
        awaited = np.broadcast_to(awaited, len(active))
        for barrier, group in self.at(threads, addresses):
            if by_parity:
                parities = awaited[group]
                refuse("undefined", parities >> 1 != 0, group, "waits for the parity {}", parities)
            else:
                stale = ~np.isin(barrier.state - awaited[group], (0, 1))
                detail = "waits with a state that is not of this mbarrier's current or last phase"
                refuse("undefined", stale, group, detail)
            ready = group[awaited[group] & 1 != barrier.phase & 1]
            if len(ready):
                self._clocks.take(ready, barrier.finished)
                held[ready] = self.expired[ready] = False
                barrier.waited_at[ready % self._m.per_cluster // LANES] = self._m.now
                barrier.observed, self.timeouts = True, 0
        self._awaited[:, threads] = self._keys(threads, addresses), awaited[threads] & 1
        return held & ~self.expired

    def have_passed(self, parked: Array) -> Array:
        """The parked threads whose phase is now complete."""
        keys, parities = self._awaited
        passed = np.zeros(self._m.size, bool)
        for key in distinct(keys[parked]):
            if key in self._live:
                passed |= parked & (keys == key) & (parities != self._live[key].phase & 1)
        return passed

    def _keys(self, threads: Array, addresses: Array) -> Array:
        return np.asarray(threads // self._m.per_cluster << 32 | addresses)

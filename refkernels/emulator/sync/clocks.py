"""The order of accesses, as a vector clock for each thread.

Time is the count of instructions run. Threads are numbered through all the clusters that run
together. A clock has a column for each thread of its own cluster, and one for each mbarrier. It
holds each column once for each of these parts:

- seen: the latest step whose accesses are ordered before;
- fenced: the latest step that a proxy fence had seen;
- own: the latest step whose accesses to the thread's own block's shared memory are ordered before;
- passed: the latest step that is known to have run, though it may order no access.
"""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from refkernels.emulator.arrays import Array, distinct
from refkernels.emulator.ptx.semantics import CLUSTER, IN_FLIGHT, Semantics, thread_of
from refkernels.emulator.ptx.threads import Threads
from refkernels.emulator.sync.signals import Event, Signals

MBARRIER_COLUMNS = 256
"""How many of a clock's columns are for mbarriers."""


class Clocks:
    """For each thread, the latest step of every other thread that it is sure to have seen.

    Threads that leave a barrier together have seen the same, so they share one row.
    """

    def __init__(self, machine: Threads, signals: Signals) -> None:
        self.machine, threads = machine, machine.size
        self._per_block, self._per_cluster = signals.per_block, signals.per_cluster
        self.first, self.signals = machine.first, signals
        self._columns = self._per_cluster + MBARRIER_COLUMNS
        self._fenced, self._own, self._passed = (i * self._columns for i in (1, 2, 3))
        self._rows = np.zeros((64, 4 * self._columns), np.int32)
        self._used = 1
        self._row_of = np.zeros(threads, np.intp)
        self.settled = np.zeros(threads, np.int32)
        """For each thread, the step up to which it has seen all threads of its own block."""
        self._floor: int | None = 0

    def settled_for_all(self, alive: Array) -> int:
        """A step up to which every thread has seen its own block."""
        if self._floor is None:
            self._floor = int(self.settled[alive].min())
        return self._floor

    def blank(self) -> Array:
        return np.zeros(4 * self._columns, np.int32)

    def has_seen(self, threads: Array, columns: Array, times: Array | int) -> Array:
        """Whether what `columns` did at `times` is ordered before the next step of `threads`."""
        seen: Array = self._look_up(threads, columns) >= times
        if seen.all():
            return seen
        seen |= threads % self._per_cluster == columns
        if self.signals.any_read and not seen.all():
            threads, columns, times = np.broadcast_arrays(threads, columns, times)
            clusters = (threads + self.first) // self._per_cluster
            earlier = np.stack([clusters[~seen], columns[~seen], times[~seen]])
            seen[~seen] = self._was_signalled(threads[~seen], earlier)
        return seen

    def has_seen_access(
        self, threads: Array, stamps: Array, addresses: Array, cached: bool
    ) -> Array:
        """`has_seen` for stamped accesses by any threads of the launch."""
        clusters, columns = np.divmod(thread_of(stamps), self._per_cluster)
        times = stamps >> 32
        seen: Array = self._look_up(threads, columns) >= times
        seen &= clusters == (threads + self.first) // self._per_cluster
        if self.signals.any_read and not seen.all():
            i = np.flatnonzero(~seen)
            earlier, atomics = np.stack([clusters, columns, times]), np.stack([addresses, stamps])
            seen[i] = self._was_signalled(threads[i], earlier[:, i], cached, atomics[:, i])
        return np.asarray(seen & (times != IN_FLIGHT))

    def has_seen_any(self, threads: Array, times: Array) -> Array:
        """Whether each of `threads` has seen any thread `t` of its cluster reach `times[t]`."""
        seen = np.zeros(len(threads), bool)
        by_cluster = times.reshape(-1, self._per_cluster)
        for part, clock in self._by_clock(threads):
            wanted = by_cluster[threads[part[0]] // self._per_cluster]
            seen[part] = (clock[: self._per_cluster] >= wanted).any()
        return seen

    def has_seen_shared(
        self, threads: Array, others: Array, times: Array | int, blocks: Array
    ) -> Array:
        """`has_seen` for accesses to the shared memory of `blocks`. `others` are columns."""
        seen = self.has_seen(threads, others, times)
        if not seen.all():
            own = others // self._per_block == blocks % self.machine.cluster
            seen |= own & (self._look_up(threads, self._own + others) >= times)
        return seen

    def has_passed(self, threads: Array, others: Array, times: Array | int) -> Array:
        """Whether `others` are known to have run that far, though their writes may not show yet."""
        columns = others % self._per_cluster
        passed = self._look_up(threads, self._passed + columns) >= times
        return np.asarray(passed | self.has_seen(threads, columns, times))

    def has_fenced(self, threads: Array, columns: Array, times: Array) -> Array:
        """Whether a proxy fence stands between those writes and the next step of `threads`."""
        return np.asarray(self._look_up(threads, self._fenced + columns) >= times)

    def given_by(self, threads: Array, relaxed: bool = False) -> Array:
        """The clock that an arrival gives: all that these threads of one cluster have seen or done.

        A relaxed arrival orders only the accesses that a fence has released.
        """
        rows = (self._rows[i] for i in distinct(self._row_of[threads]))
        row: Array = reduce(np.maximum, rows).copy()
        row[threads % self._per_cluster] = self.machine.now
        if relaxed:
            seen, fenced, own, passed = row.reshape(4, -1)
            cluster = (int(threads[0]) + self.first) // self._per_cluster
            np.maximum(passed, seen, out=passed)
            own[:] = self.signals.find_released(cluster, seen, CLUSTER, own_shared=True)
            seen[:], fenced[:] = self.signals.find_released(cluster, seen, CLUSTER), 0
        return row

    def take(self, threads: Array, row: Array) -> None:
        """Let each of these threads see `row` too."""
        for part, clock in self._by_clock(threads):
            self._assign(threads[part], np.maximum(clock, row, out=clock))

    def meet(self, threads: Array) -> None:
        """A barrier: each of these threads sees all that any of them has."""
        self._assign(threads, self.given_by(threads))

    def fence(self, threads: Array, now: int, how: Semantics) -> None:
        for _, event in self._events(threads, now, how):
            self.signals.fence(event)

    def signal(
        self, threads: Array, how: Semantics, addresses: Array, since: Array | None, writes: bool
    ) -> None:
        """Log an atomic access, as `Signals.access` takes it."""
        for part, event in self._events(threads, self.machine.now, how):
            builds_on = None if since is None else since[part]
            self.signals.access(event, addresses[part], builds_on, writes)

    def proxy_fence(self, threads: Array) -> None:
        for part, clock in self._by_clock(threads):
            fenced = clock[self._fenced : self._own]
            np.maximum(fenced, self.given_by(threads[part])[: self._columns], out=fenced)
            self._assign(threads[part], clock)

    def _events(self, threads: Array, now: int, how: Semantics) -> Iterator[tuple[Array, Event]]:
        for part, clock in self._by_clock(threads):
            yield part, Event(now, threads[part] + self.first, how, clock[: self._columns].copy())

    def _by_clock(self, threads: Array) -> Iterator[tuple[Array, Array]]:
        """Split `threads` by cluster and clock. Yields each part's indices, and its clock."""
        keys = threads // self._per_cluster << 32 | self._row_of[threads]
        for key in distinct(keys):
            part = np.flatnonzero(keys == key)  # `_assign` may have renumbered the rows by now
            yield part, self._rows[self._row_of[threads[part[0]]]].copy()

    def _was_signalled(
        self, threads: Array, earlier: Array, cached: bool = False, atomics: Array | None = None
    ) -> Array:
        """Whether signals order the accesses whose clusters, columns and times are in `earlier`.

        `atomics` holds their addresses and stamps. To read an atomic access is to see it.
        """
        clusters, columns, times = earlier
        seen = np.zeros(len(threads), bool)

        def ask(part: Array, clock: Array, past: int) -> None:
            asker = int(threads[part[0]]) + self.first
            known = self.signals.find_known(asker, clock[: self._columns], past, cached)
            for other in known.clocks.keys() & clusters[part].tolist():
                some = part[clusters[part] == other]
                seen[some] |= known.clocks[other][columns[some]] >= times[some]
            if atomics is not None:
                for i in part[(atomics[1, part] & 3 > 0) & ~seen[part]].tolist():
                    seen[i] = known.observed.get(int(atomics[0, i]), 0) >= atomics[1, i]

        for part, clock in self._by_clock(threads):
            ask(part, clock, 0)
            rest = part[~seen[part]]  # a thread may have received more since its last barrier
            pasts = self.signals.hash_pasts(threads[rest] + self.first)
            for past in set(pasts.tolist()) - {0}:
                ask(rest[pasts == past], clock, past)
        return seen

    def _assign(self, threads: Array, row: Array) -> None:
        if self._used == len(self._rows):
            self._make_room()
        self._rows[self._used] = row
        self._row_of[threads] = self._used
        self._used, self._floor = self._used + 1, None
        by_block = row[: self._per_cluster].reshape(-1, self._per_block).min(axis=1)
        self.settled[threads] = by_block[threads % self._per_cluster // self._per_block]

    def _make_room(self) -> None:
        """Drop the rows that no thread has, and grow if that frees less than half."""
        kept, self._row_of = np.unique(self._row_of, return_inverse=True)
        rows, self._used = self._rows[kept], len(kept)
        if 2 * len(kept) > len(self._rows):
            self._rows = np.empty((2 * len(self._rows), rows.shape[1]), np.int32)
        self._rows[: len(kept)] = rows

    def _look_up(self, threads: Array, columns: Array) -> Array:
        return self._rows.take(self._row_of[threads] * self._rows.shape[1] + columns)

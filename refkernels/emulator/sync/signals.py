"""Order that atomics and fences make, between any two threads of a launch.

A thread sends a signal with a fence and then an atomic write. Another receives it with an atomic
read of that address and then a fence, and has then seen all that the sender had at its fence. A
barrier may stand between a fence and its atomic, so the two can be different threads'. An access
with `.release` or `.acquire` brings its own fence.

These events are only logged as they run. The log is followed back when an access meets an earlier
one that no barrier has ordered, so a kernel that merely counts with atomics pays little.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.ptx.semantics import BLOCK, CLUSTER, GPU, Semantics, stamp


class Event(NamedTuple):
    """Some threads of one cluster run a fence or an atomic access."""

    time: int
    threads: Array
    how: Semantics
    clock: Array
    """The steps that the threads have seen through barriers."""


class _Write(NamedTuple):
    time: int
    thread: int
    event: Event


class _Read(NamedTuple):
    time: int
    thread: int
    scope: int
    address: int
    writes: int
    """How many atomic writes the address had had."""
    since: int
    """The time of the store that the value builds on. Earlier writes left no trace in it."""


class Knowledge(NamedTuple):
    clocks: dict[int, Array]
    """For each cluster, the latest step of each of its threads that has been seen."""
    observed: dict[int, int]
    """For each address, the stamp of the latest atomic read of it that has been seen."""


class Signals:
    """One run's atomics and fences. Threads and time count on from one batch to the next."""

    def __init__(self, per_block: int, per_cluster: int) -> None:
        self.per_block, self.per_cluster = per_block, per_cluster
        self.any_read = self._any_narrow = False
        self._log: list[tuple[Event, Array, Array | None, bool]] = []
        self._fences: dict[int, list[Event]] = defaultdict(list)
        self._reads: dict[int, dict[tuple[int, ...], list[_Read]]] = defaultdict(dict)
        """By cluster, then by thread, address and the store that they build on."""
        self._sent_by: dict[tuple[int, int, int], Array] = {}
        self._writes: dict[int, list[_Write]] = defaultdict(list)
        self._pasts: dict[int, int] = defaultdict(int)
        self._known: dict[tuple[int, bytes, int, bool], Knowledge] = {}

    def distance(self, threads: Array, others: Array) -> Array:
        """The narrowest scope that holds each pair of threads."""
        blocks = threads // self.per_block != others // self.per_block
        clusters = threads // self.per_cluster != others // self.per_cluster
        return np.where(clusters, GPU, np.where(blocks, CLUSTER, BLOCK))

    def fence(self, event: Event) -> None:
        self._fences[int(event.threads[0]) // self.per_cluster].append(event)
        self._any_narrow |= event.how.scope < GPU
        for thread in event.threads.tolist():
            self._pasts[thread] = hash((self._pasts[thread], event.time))

    def access(self, event: Event, addresses: Array, since: Array | None, writes: bool) -> None:
        """Log atomic accesses. A read gives `since`, as `_Read` defines it."""
        self._log.append((event, addresses, since, writes))
        self.any_read |= since is not None
        self._any_narrow |= event.how.scope < GPU

    def find_released(
        self, cluster: int, clock: Array, scope: int, own_shared: bool = False
    ) -> Array:
        """The steps that the fences which a clock has seen release to this scope.

        `own_shared` takes in the fences that order only their own block's shared memory.
        """
        released = np.zeros_like(clock)
        for fence in self._fences[cluster]:
            how = fence.how
            if how.releases and how.scope >= scope and (own_shared or not how.restricted):
                columns = fence.threads % self.per_cluster
                columns = columns[clock[columns] >= fence.time]
                if len(columns):
                    np.maximum(released, fence.clock, out=released)
                    released[columns] = fence.time
        return released

    def hash_pasts(self, threads: Array) -> Array:
        """A number that threads share if they ran the same fences and read the same signals."""
        self._index()
        return np.array([self._pasts.get(thread, 0) for thread in threads.tolist()])

    def find_known(self, thread: int, clock: Array, past: int, cached: bool) -> Knowledge:
        """The steps that a thread knows of by its clock and, unless `past` is 0, its signals.

        Only a load through the L1 cache needs the receiver's fence. Any other access waits for
        the branch on the atomic's value, which the CUDA programming guide's own example relies on.
        """
        key = thread // self.per_cluster, clock.tobytes(), past, cached
        if key not in self._known:
            if len(self._known) > 1024:
                self._known.clear()
            self._index()
            self._known[key] = self._follow(thread, clock, bool(past), cached)
        return self._known[key]

    def _follow(self, asker: int, clock: Array, with_own: bool, cached: bool) -> Knowledge:
        home = asker // self.per_cluster
        clocks, grown = {home: clock}, {home}
        observed: dict[int, int] = {}
        followed: dict[tuple[int, ...], int] = {}
        while grown:
            cluster = grown.pop()
            seen = clocks[cluster].copy()
            if with_own and cluster == home:
                seen[asker % self.per_cluster] = np.iinfo(seen.dtype).max
            for read, reach in self._seen_reads(cluster, seen, cached):
                own = stamp(read.time, read.thread, GPU)
                observed[read.address] = max(observed.get(read.address, 0), own)
                for write in self._new_writes(read, reach, followed):
                    sender = write.thread // self.per_cluster
                    near = write.thread // self.per_block == read.thread // self.per_block
                    scope = BLOCK if near else CLUSTER if sender == cluster else GPU
                    if min(reach, write.event.how.scope) >= scope and self._fences[sender]:
                        sent = self._find_sent(write, scope)
                        clocks[sender] = np.maximum(clocks.get(sender, 0), sent)
                        grown.add(sender)
        return Knowledge(clocks, observed)

    def _seen_reads(self, cluster: int, seen: Array, cached: bool) -> Iterator[tuple[_Read, int]]:
        """The reads that are seen, and the scope of each. A spin's last read stands for all."""
        for reads in self._reads[cluster].values():
            until = int(seen[reads[0].thread % self.per_cluster])
            for i in reversed(range(bisect_left(reads, (until + 1,)))):
                reach = min(reads[i].scope, self._find_acquired(reads[i], seen) if cached else GPU)
                yield reads[i], reach
                if reach == reads[i].scope:
                    break

    def _new_writes(
        self, read: _Read, reach: int, followed: dict[tuple[int, ...], int]
    ) -> Iterable[_Write]:
        """Each thread's last write that a read builds on, unless it is `followed` already."""
        block = read.thread // self.per_block if self._any_narrow else 0
        key = read.address, read.since, reach, block
        writes = self._writes[read.address]
        start = followed.get(key) or bisect_left(writes, (read.since,))
        followed[key] = max(start, read.writes)
        new = writes[start : read.writes] if reach else []
        return {write.thread: write for write in new}.values()

    def _find_sent(self, write: _Write, scope: int) -> Array:
        key = write.time, write.thread, scope
        if key not in self._sent_by:
            cluster, column = divmod(write.thread, self.per_cluster)
            before = write.event.clock.copy()
            before[column] = write.time - 1
            self._sent_by[key] = self.find_released(cluster, before, scope)
        return self._sent_by[key]

    def _find_acquired(self, read: _Read, seen: Array) -> int:
        """The widest scope of the fences that come after a read and have been seen."""
        cluster, column = divmod(read.thread, self.per_cluster)
        scope = 0
        for fence in reversed(self._fences[cluster]):
            if fence.time < read.time or scope == GPU:
                break
            if fence.how.acquires and not fence.how.restricted and fence.how.scope > scope:
                columns = fence.threads % self.per_cluster
                after = columns if fence.clock[column] >= read.time else columns[columns == column]
                if (seen[after] >= fence.time).any():
                    scope = fence.how.scope
        return scope

    def _index(self) -> None:
        for event, addresses, since, writes in self._log:
            accesses = zip(event.threads.tolist(), addresses.tolist(), strict=True)
            for i, (thread, address) in enumerate(accesses):
                history = self._writes[address]
                if since is not None:
                    read = event.how.scope, address, len(history), int(since[i])
                    alike = self._reads[thread // self.per_cluster]
                    reads = alike.setdefault((thread, address, read[3]), [])
                    reads.append(_Read(event.time, thread, *read))
                    self._pasts[thread] = hash((self._pasts[thread], event.time, read))
                if writes:
                    history.append(_Write(event.time, thread, event))
        self._log.clear()

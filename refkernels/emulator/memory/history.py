"""Races in global memory: who last wrote each cell of an array, and who has read it since."""

from math import gcd
from typing import NamedTuple

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import Violation
from refkernels.emulator.ptx.semantics import BLOCK, GPU, IN_FLIGHT, Semantics, stamp, thread_of
from refkernels.emulator.sync.clocks import Clocks

_MOST_UNFILED = 2**21
_WRITE, _STORE, _FIRST_READ, _OTHER_READ, _LAST_READ = range(5)


class Access(NamedTuple):
    """One instruction's access to one array, at the addresses where its bytes really lie."""

    clocks: Clocks
    threads: Array
    addresses: Array
    width: int
    how: Semantics

    def stamp(self, time: int | None = None) -> Array:
        """A column of each thread's stamp, for now or for `time`."""
        threads = self.threads + self.clocks.first
        return stamp(time or self.clocks.machine.now, threads, self.how.scope)[:, None]


class History:
    """The accesses to one array, as stamps. A cell is as wide as the narrowest access so far.

    A cell keeps its last write, its last write that was no read-modify-write, and three of the
    reads since: the first, the last, and the last by another thread than that. Most arrays are
    never written, so reads are only listed until a write needs them filed by cell.
    """

    def __init__(self, name: str, start: int, size: int) -> None:
        self._name, self._start = name, start
        self._origin, self._end = start - start % 16, start + size
        self._cell = 16
        self._stamps: dict[int, Array] = {}
        self._unfiled: list[tuple[Array, Array, int]] = []
        self._unfiled_count = 0

    def read(self, access: Access) -> None:
        if _WRITE in self._stamps:
            cells = self._cells(access.addresses, access.width)
            self._check(access, "reads", self._stamps[_WRITE][cells], "wrote")
        self._unfiled.append((access.stamp(), access.addresses, access.width))
        self._unfiled_count += len(access.threads)
        if self._unfiled_count > _MOST_UNFILED:
            self._file_reads()

    def write(self, access: Access, unchanged: Array | None, time: int) -> None:
        """`unchanged` tells which threads store what is there already. An atomic gives None."""
        self._file_reads()
        cells, written = self._cells(access.addresses, access.width), self._table(_WRITE)
        self._check(access, "writes", written[cells], "wrote", unchanged)
        if _LAST_READ in self._stamps and self._stamps[_LAST_READ][cells].any():
            for kind in (_LAST_READ, _OTHER_READ, _FIRST_READ):
                self._check(access, "writes", self._stamps[kind][cells], "read")
                if not access.how.scope:  # an atomic was not checked against atomic reads
                    self._stamps[kind][cells] = 0
        written[cells] = mine = access.stamp(time)
        if unchanged is None:
            self._table(_STORE)
        elif _STORE in self._stamps or access.how.scope:
            self._table(_STORE)[cells] = mine

    def check_together(self, access: Access, kept: Array) -> None:
        """Check one instruction's writes for races. `kept` marks those whose value stayed."""
        winners = self._stamps[_WRITE][(access.addresses - self._origin) // self._cell]
        if (thread_of(winners) != access.threads + access.clocks.first).any():
            self._check(access, "writes", winners[:, None], "wrote", kept)

    def land(self, access: Access) -> None:
        """Stamp an asynchronous write that a wait has ended."""
        cells = self._cells(access.addresses, access.width)
        self._stamps[_WRITE][cells] = access.stamp()

    def stored_at(self, addresses: Array) -> Array:
        """When each address last had a store that was no read-modify-write."""
        if _STORE not in self._stamps:
            return np.zeros(len(addresses), np.int64)
        return np.asarray(self._stamps[_STORE][(addresses - self._origin) // self._cell] >> 32)

    def _check(
        self, access: Access, does: str, earlier: Array, did: str, unchanged: Array | None = None
    ) -> None:
        """Fault unless each of the `earlier` accesses, `[thread, cell]`, is ordered before."""
        if not earlier.any():
            return
        clocks, threads, addresses, _, how = access
        pending = earlier >> 32 == IN_FLIGHT
        others = thread_of(earlier) != (threads + clocks.first)[:, None]
        i, j = np.nonzero((earlier != 0) & others | pending)
        if len(i) == 0:
            return
        stamps = earlier[i, j]
        distance = clocks.signals.distance(threads[i] + clocks.first, thread_of(stamps))
        suspect = np.minimum(stamps & 3, how.scope) < distance
        if unchanged is not None:  # threads may all store the same value
            allowed = GPU if clocks.machine.launch.repeated_stores else BLOCK
            suspect &= ~unchanged[i] | (distance > allowed)
        i, stamps = i[suspect], stamps[suspect]
        cached = how.cached and did == "wrote"
        seen = clocks.has_seen_access(threads[i], stamps, addresses[i], cached)
        if seen.all():
            return
        at, other = i[seen.argmin()], stamps[seen.argmin() :][:1]
        what = f"{does} byte {addresses[at] - self._start} of {self._name}"
        if other[0] >> 32 == IN_FLIGHT:
            raise Violation("async", threads[at], f"{what} before the bulk store to it has ended")
        if distance[suspect][seen.argmin()] == BLOCK:
            lacks = "no barrier in between"
        elif cached and clocks.has_seen_access(threads[[at]], other, addresses[[at]], False)[0]:
            lacks = "no fence after the atomic that orders the two, so the cache may be stale"
        else:
            if does == "writes" and did == "wrote":
                what += ", as another block does"
            lacks = "no fence and atomic that order the two"
        culprit = clocks.machine.describe(thread_of(other)[0] - clocks.first)
        raise Violation("race", threads[at], f"{what}; {culprit} {did} it, with {lacks}")

    def _file_reads(self) -> None:
        for stamps, addresses, width in self._unfiled:
            cells = self._cells(addresses, width)
            first, other, last = map(self._table, (_FIRST_READ, _OTHER_READ, _LAST_READ))
            mine = np.broadcast_to(stamps, cells.shape)
            before = last[cells]
            last[cells] = mine
            fresh = before == 0
            first[cells[fresh][::-1]] = mine[fresh][::-1]
            winners = thread_of(last[cells])
            for candidates in (before, mine):
                differ = (thread_of(candidates) != winners) & (candidates != 0)
                other[cells[differ]] = candidates[differ]
        self._unfiled, self._unfiled_count = [], 0

    def _cells(self, addresses: Array, width: int) -> Array:
        if width % self._cell:
            parts = self._cell // gcd(self._cell, width)
            self._stamps = {kind: table.repeat(parts) for kind, table in self._stamps.items()}
            self._cell //= parts
        first = (addresses - self._origin) // self._cell
        return np.asarray(first[:, None] + np.arange(width // self._cell))

    def _table(self, kind: int) -> Array:
        if kind not in self._stamps:
            self._stamps[kind] = np.zeros((self._end - self._origin) // self._cell + 1, np.int64)
        return self._stamps[kind]

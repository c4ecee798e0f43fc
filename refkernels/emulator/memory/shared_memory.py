"""Shared memory, with its checks: races, copies in flight and unwritten cells."""

from typing import NamedTuple

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import Violation, refuse
from refkernels.emulator.memory.addresses import items
from refkernels.emulator.memory.atomic import Atomic
from refkernels.emulator.memory.groups import Groups
from refkernels.emulator.memory.shared_addresses import RANK_SHIFT, Geometry, Span, locate, overlap
from refkernels.emulator.ptx.semantics import IN_FLIGHT, Semantics
from refkernels.emulator.ptx.threads import Threads
from refkernels.emulator.sync.clocks import Clocks

_NOTHING, _STORE, _ATOMIC, _COPY, _BULK, _MBARRIER = range(6)  # what wrote a cell


class _Access(NamedTuple):
    """One instruction's access. Only one that has just been located has addresses and places."""

    time: int
    pc: int
    threads: Array
    cells: Array
    span: Span
    remote: bool = False
    atomic: bool = False
    addresses: Array = np.zeros(0)
    places: Array = np.zeros(0)


class SharedMemory:
    """The shared memory of all the blocks that run together.

    A cell is as wide as the kernel's narrowest shared store. It keeps its last write, and a log
    keeps the reads. A read must have seen the write; a write must have seen the write and every
    read. An asynchronous copy lands at once, but its cells stay locked until its wait.
    """

    def __init__(
        self, machine: Threads, clocks: Clocks, regions: tuple[Span, ...], cell: int
    ) -> None:
        self._m, self._clocks, self._cell = machine, clocks, cell
        self._pitch = -(-max([end for _, end in regions], default=0) // 128) * 128
        self._geometry = Geometry(regions, self._pitch, cell, machine.per_block, machine.cluster)
        size, fill = machine.blocks * self._pitch, machine.progress.junk["uninitialized"]
        self._bytes = np.frombuffer(bytearray(fill) * (size // len(fill) + 1), np.uint8, size)
        cells = len(self._bytes) // cell
        self._writer, self._written_at, self._read_at, self._origin = np.zeros((4, cells), np.int32)
        self._scratch = np.full(cells, -1, np.int32)
        self._has_mbarrier_writes = False
        self._reads: dict[bytes, _Access] = {}
        self._trimmed_to = 0
        self._remote: list[_Access] = []
        self._remote_arrivals: list[_Access] = []
        self._mbarrier_span = (self._pitch, 0)
        self.copies: Groups[None] = Groups(machine.size)
        self.async_reads: dict[str, Groups[Span]] = {}
        """By kind of instruction, the reads that own their cells until a wait."""

    def load(
        self, threads: Array, addresses: Array, width: int, any_block: bool, how: Semantics
    ) -> Array:
        access = self._locate(threads, addresses, width, any_block, atomic=bool(how.scope))
        self._check_read(access)
        self._log(access)
        if how.scope:
            self._signal(access, how, reads=True, writes=False)
        return items(self._bytes, width)[access.places]

    def update(self, threads: Array, addresses: Array, atomic: Atomic) -> Array:
        """Run an atomic, and return the old values."""
        access = self._locate(threads, addresses, atomic.width, any_block=True, atomic=True)
        self._check_read(access)
        self._check_earlier_reads(access)
        self._stamp(access, _ATOMIC)
        self._signal(access, atomic.how, reads=atomic.returns, writes=True)
        return atomic.apply(items(self._bytes, atomic.width), access.places)

    def load_in_bulk(self, threads: Array, addresses: Array) -> tuple[Array, Array, Span]:
        """A read of 16-byte chunks by wgmma or TMA, which see a store only past a proxy fence."""
        self._check_read(access := self._locate(threads, addresses, 16, False, banked=False))
        origin = self._origin[access.cells]
        last_exposed = _ATOMIC if self._m.launch.unfenced_copies else _COPY
        exposed = (origin >= _STORE) & (origin <= last_exposed)
        if exposed.any():
            writes = self._writer[access.cells], self._written_at[access.cells]
            exposed &= ~self._clocks.has_fenced(threads[:, None], *writes)
            detail = (
                "reads {:#x} in shared memory with no fence.proxy.async after the store to it; "
                "unfenced_copies=True allows that after cp.async, as Triton needs"
            )
            refuse("async", np.asarray(exposed.any(axis=1)), threads, detail, addresses)
        return items(self._bytes, 16)[access.places], access.cells, access.span

    def note_arrival(self, threads: Array, addresses: Array, any_block: bool) -> None:
        """Check an arrival at a remote mbarrier, whose block must be running."""
        found = locate(self._geometry, threads, addresses, 8, any_block, False)
        m = self._m
        access = _Access(m.now, m.pc, threads, found.cells, found.span, addresses=addresses)
        self._check_started(access)
        self._remote_arrivals.append(access)

    def reserve(self, threads: Array, addresses: Array) -> None:
        """`mbarrier.init`: until `free`, any other access to these 8 bytes is undefined."""
        access = self._locate(threads, addresses, 8, any_block=False)
        self._write(access, np.zeros(len(threads), "V8"), _MBARRIER)
        offsets, (start, end) = addresses % 2**RANK_SHIFT, self._mbarrier_span
        self._mbarrier_span = min(start, int(offsets.min())), max(end, int(offsets.max()) + 8)

    def free(self, threads: Array, addresses: Array) -> None:
        """`mbarrier.inval`."""
        self._origin[locate(self._geometry, threads, addresses, 8, False, False).cells] = _STORE

    def note_read(self, threads: Array, cells: Array, span: Span) -> None:
        """Log an asynchronous read that has just ended."""
        self._log(_Access(self._m.now, self._m.pc, threads, cells, span))

    def store(
        self, threads: Array, addresses: Array, data: Array, any_block: bool, how: Semantics
    ) -> None:
        access = self._locate(threads, addresses, data.itemsize, any_block, atomic=bool(how.scope))
        self._write(access, data, _ATOMIC if how.scope else _STORE)
        if how.scope:
            self._signal(access, how, reads=False, writes=True)

    def store_in_bulk(self, threads: Array, addresses: Array, data: Array, column: int) -> None:
        """A TMA load: checked as its issuer's write, and stamped as its mbarrier's."""
        access = self._locate(threads, addresses, 16, any_block=True, banked=False)
        self._write(access, data, _BULK)
        self._writer[access.cells], self._has_mbarrier_writes = column, True
        if access.remote:
            self._remote.pop()  # the receiver learns of it through its mbarrier

    def start_copy(self, threads: Array, addresses: Array, data: Array) -> None:
        self._write(access := self._locate(threads, addresses, data.itemsize, False), data, _COPY)
        self._written_at[access.cells] = IN_FLIGHT
        self.copies.add(threads, access.cells, None)

    def wait_for_copies(self, threads: Array, keep: int, column: int | None = None) -> None:
        """Finish all but the last `keep` groups, as the threads' writes or an mbarrier's."""
        m = self._m
        for copy in self.copies.wait(threads, keep):
            self._written_at[copy.places] = m.now
            if column is not None:
                self._writer[copy.places], self._has_mbarrier_writes = column, True
        in_flight = np.zeros(m.blocks, np.int64)
        for copy in self.copies.pending:
            counts = np.bincount(copy.threads // m.per_block, minlength=m.blocks)
            in_flight += counts * (copy.places.shape[1] * self._cell)
        m.report.bytes_in_flight = max(m.report.bytes_in_flight, int(in_flight.max()))

    def check_exit(self) -> None:
        """A block must not end before it has seen every other block's access to its memory."""
        block, clocks = np.arange(self._m.per_block), self._clocks
        checks = (self._remote, clocks.has_seen), (self._remote_arrivals, clocks.has_passed)
        for accesses, knows in checks:
            for access in accesses:
                owners, columns = self._owners(access), access.threads % self._m.per_cluster
                seen = knows(owners, columns, access.time)
                if not seen.all():  # the block's first thread may have left early, so ask them all
                    each = knows(owners[:, None] + block, columns[:, None], access.time)
                    seen = np.asarray(each.any(axis=1))
                if not seen.all():
                    detail = "accesses the shared memory of a block that may already have exited"
                    raise Violation("race", access.threads[seen.argmin()], detail, access.pc)

    def _check_read(self, access: _Access) -> None:
        written_at = self._check_last_write(access, "reads")
        if np.count_nonzero(written_at) < written_at.size:
            i = (written_at == 0).any(axis=1).argmax()
            detail = f"reads unwritten shared memory at {access.addresses[i]:#x}"
            self._m.suspect("uninitialized", access.threads[i], f"{detail}, and the result changes")

    def _write(self, access: _Access, data: Array, origin: int) -> None:
        self._check_last_write(access, "writes")
        self._check_earlier_reads(access)
        memory = items(self._bytes, data.itemsize)
        memory[access.places] = data
        if not access.atomic and memory[access.places].tobytes() != data.tobytes():
            clash = "writes {:#x} in shared memory while another thread writes something else there"
            refuse("race", memory[access.places] != data, access.threads, clash, access.addresses)
        self._stamp(access, origin)

    def _stamp(self, write: _Access, origin: int) -> None:
        self._writer[write.cells] = write.threads[:, None] % self._m.per_cluster
        self._written_at[write.cells], self._origin[write.cells] = write.time, origin

    def _signal(self, access: _Access, how: Semantics, reads: bool, writes: bool) -> None:
        m = self._m
        addresses = -2 - access.places - m.first // m.per_block * self._pitch  # unlike any other
        since = np.zeros(len(addresses), np.int64) if reads else None
        self._clocks.signal(access.threads, how, addresses, since, writes)

    def _log(self, read: _Access) -> None:
        settled = self._clocks.settled_for_all(self._m.alive)
        if settled > self._trimmed_to:
            self._reads = {key: r for key, r in self._reads.items() if r.remote or r.time > settled}
            self._trimmed_to = settled
        # A read stands for every earlier one of the same cells by the same threads.
        self._reads[read.threads.tobytes() + read.cells.tobytes()] = read
        # A remote read is not settled by a barrier of this block, so it keeps its cells suspect.
        stamp = IN_FLIGHT if read.remote else read.time
        before = self._read_at[read.cells] if self._remote else 0
        self._read_at[read.cells] = np.maximum(before, stamp)

    def _blocks(self, cells: Array) -> Array:
        return np.asarray(cells // (self._pitch // self._cell))

    def _owners(self, access: _Access) -> Array:
        """The first thread of the block whose memory each thread accesses."""
        return np.asarray(self._blocks(access.cells[:, 0]) * self._m.per_block)

    def _locate(
        self,
        threads: Array,
        at: Array,
        width: int,
        any_block: bool,
        *,
        banked: bool = True,
        atomic: bool = False,
    ) -> _Access:
        m = self._m
        found = locate(self._geometry, threads, at, width, any_block, banked)
        places, cells, span, remote, conflicts = found
        m.report.bank_conflicts += conflicts
        access = _Access(m.now, m.pc, threads, cells, span, remote, atomic, at, places)
        if remote:
            self._remote.append(access)
            self._check_started(access)
        if overlap(found.span, self._mbarrier_span):
            live = np.asarray((self._origin[found.cells] == _MBARRIER).any(axis=1))
            detail = "accesses the mbarrier at {:#x} as memory, or inits it again, before its inval"
            refuse("undefined", live, threads, detail, at)
        return access

    def _check_started(self, access: _Access) -> None:
        """Any one thread shows that its block has started. The first may have left early."""
        threads, owners, per_block = access.threads, self._owners(access), self._m.per_block
        early = owners != threads - threads % per_block
        early &= ~self._clocks.has_passed(threads, owners, 1)
        if early.any():
            everyone = owners[:, None] + np.arange(per_block)
            early &= ~self._clocks.has_passed(threads[:, None], everyone, 1).any(axis=1)
        detail = "accesses {:#x} in a block that may not have started"
        refuse("race", early, threads, detail, access.addresses)

    def _check_last_write(self, access: _Access, verb: str) -> Array:
        written_at: Array = self._written_at[access.cells]
        latest, clocks = written_at.max(), self._clocks
        if not latest or (
            not (access.remote or self._has_mbarrier_writes)
            and (latest <= self._trimmed_to or latest <= clocks.settled[access.threads].min())
        ):
            return written_at
        writers, blocks, times = self._writer[access.cells], self._blocks(access.cells), written_at
        if access.atomic:
            times = np.where(self._origin[access.cells] == _ATOMIC, 0, written_at)
        unseen = ~clocks.has_seen_shared(access.threads[:, None], writers, times, blocks)
        if latest < IN_FLIGHT and not unseen.any():
            return written_at
        locked, addresses = (written_at == IN_FLIGHT).any(axis=1), access.addresses
        detail = verb + " {:#x} in shared memory before the asynchronous copy to it was waited for"
        refuse("async", locked, access.threads, detail, addresses)
        if unseen.any():
            i, j = np.argwhere(unseen)[0]
            thread, per_cluster = access.threads[i], self._m.per_cluster
            if writers[i, j] >= per_cluster:
                raise Violation("async", thread, detail.format(addresses[i]))
            writer = thread // per_cluster * per_cluster + writers[i, j]
            raise self._race(thread, verb, addresses[i], writer, "wrote")
        return written_at

    def _check_earlier_reads(self, write: _Access) -> None:
        settled = 0 if write.remote else self._clocks.settled[write.threads, None]
        owned = [
            (name, read.places)
            for name, groups in self.async_reads.items()
            for read in groups.pending
            if overlap(read.note, write.span)
        ]
        unsettled = self._reads.values() if (self._read_at[write.cells] > settled).any() else ()
        reads = [
            read
            for read in unsettled
            if overlap(read.span, write.span) and not (read.atomic and write.atomic)
        ]
        if not owned and not reads:
            return
        written_by, addresses = self._scratch, write.addresses
        written_by[write.cells] = np.arange(len(write.threads))[:, None]
        for name, cells in owned:
            if (i := written_by[cells].max()) >= 0:
                detail = f"writes {addresses[i]:#x} in shared memory while a {name} reads it"
                raise Violation("async", write.threads[i], detail)
        if reads:
            writers = written_by[np.concatenate([read.cells for read in reads], axis=None)]
            readers = np.concatenate([read.threads.repeat(read.cells.shape[1]) for read in reads])
            times = np.repeat([read.time for read in reads], [read.cells.size for read in reads])
            hit = np.flatnonzero(writers >= 0)
            blocks = self._blocks(write.cells[writers[hit], 0])
            earlier = readers[hit] % self._m.per_cluster, times[hit], blocks
            unseen = hit[~self._clocks.has_seen_shared(write.threads[writers[hit]], *earlier)]
            if len(unseen):
                i, reader = writers[unseen[0]], readers[unseen[0]]
                raise self._race(write.threads[i], "writes", addresses[i], reader, "read")
        written_by[write.cells] = -1

    def _race(self, thread: int, verb: str, address: int, other: int, did: str) -> Violation:
        detail = f"{verb} {address:#x} in shared memory, which {self._m.describe(other)} {did}"
        return Violation("race", thread, f"{detail} with no barrier in between")

"""Where threads wait for one another, and when they go on."""

import numpy as np

from refkernels.emulator.arrays import LANES, Array, ballot, distinct
from refkernels.emulator.ptx.threads import Threads
from refkernels.emulator.sync.clocks import Clocks
from refkernels.emulator.sync.mbarriers import Mbarriers

# What a thread waits for. A block's barrier number b is `AT_BLOCK + b`.
RUNNING, POLLING, _WARP_INSTRUCTION, _MBARRIER, AT_WARP, AT_CLUSTER, AT_BLOCK = range(7)


class Barriers:
    """The parked threads. A thread that has exited counts as having arrived everywhere."""

    def __init__(self, machine: Threads, clocks: Clocks, mbarriers: Mbarriers) -> None:
        self._m, self._clocks, self._mbarriers = machine, clocks, mbarriers
        self.waiting = np.full(machine.size, RUNNING)
        self._needs = np.zeros(machine.size, np.uint32)  # lanes, or a count of threads (0 for all)
        self._arrivals, self._waits = np.zeros((2, machine.size), np.int32)
        self._phases: dict[tuple[int, int], Array] = {}
        self._relaxed_phases: dict[tuple[int, int], Array] = {}
        self._arrived: dict[tuple[int, int], list[Array]] = {}
        """By block and barrier: what each warp gave with a `bar.arrive`."""
        self.votes = np.zeros((3, machine.size), np.int32)
        """For `bar.red`: each thread's vote, then its barrier's votes and threads."""

    def park(self, threads: Array, kind: Array | int, needs: Array | int = 0) -> None:
        self.waiting[threads], self._needs[threads] = kind, needs

    def gather_warps(self, mask: Array, members: Array) -> Array:
        """Those of `mask` whose partners are all here. The others stay at this instruction."""
        early = mask & (members & ~ballot(mask | ~self._m.alive) != 0)
        if not early.any():
            return mask
        threads = np.flatnonzero(early)
        self.park(threads, _WARP_INSTRUCTION, self._m.of(threads, members))
        self._m.pcs[early] = self._m.pc
        return np.asarray(mask & ~early)

    def park_at_mbarrier(self, early: Array) -> None:
        self.waiting[early], self._m.pcs[early] = _MBARRIER, self._m.pc

    def arrive_at_cluster(self, threads: Array, relaxed: bool) -> None:
        m = self._m
        self._arrivals[threads] += 1
        for key, group in self._by_phase(threads, self._arrivals):
            given = self._clocks.given_by(group, m.now)
            if relaxed:
                self._relaxed_phases[key] = np.maximum(self._relaxed_phases.get(key, 0), given)
                given = self._clocks.fenced_by(group, m.now)
            self._phases[key] = np.maximum(self._phases.get(key, given), given)

    def arrive_at_block(self, threads: Array, numbers: Array) -> None:
        m = self._m
        keys = threads // m.per_block << 32 | numbers
        for key in distinct(keys):
            for warp in distinct(threads[keys == key] // LANES):
                given = self._clocks.given_by(threads[threads // LANES == warp], m.now)
                self._arrived.setdefault(divmod(key, 2**32), []).append(given)

    def release(self) -> None:
        """Let every group that is complete go on."""
        m = self._m
        for kind in distinct(self.waiting[m.alive]):
            here = self.waiting == kind
            if kind in (RUNNING, POLLING):
                continue
            if kind == _WARP_INSTRUCTION:
                for pc in distinct(m.pcs[here]):
                    self.waiting[self._with_partners(here & (m.pcs == pc))] = RUNNING
            elif kind == _MBARRIER:
                self.waiting[self._mbarriers.have_passed(here)] = RUNNING
            elif kind == AT_WARP:
                threads = np.flatnonzero(self._with_partners(here))
                groups = threads // LANES << 32 | self._needs[threads]
                for group in distinct(groups):
                    self._clocks.meet(threads[groups == group], m.now)
                self.waiting[threads] = RUNNING
            elif kind == AT_CLUSTER:
                self._release_clusters(here)
            else:
                self._release_blocks(here, kind - AT_BLOCK)

    def has_passed(self, thread: int) -> bool:
        """Whether a parked thread's program counter is already past what it waits at."""
        return bool(self.waiting[thread] > _MBARRIER)

    def describe(self, thread: int) -> str:
        kind = int(self.waiting[thread])
        if kind == _MBARRIER:
            return "waits for a phase of an mbarrier whose arrivals or bytes never all come"
        if kind >= AT_BLOCK:
            return f"waits at barrier {kind - AT_BLOCK} for threads of its block that never come"
        group = "cluster" if kind == AT_CLUSTER else "warp"
        return f"waits for threads of its {group} that never come"

    def _with_partners(self, here: Array) -> Array:
        complete: Array = here & (self._needs & ~ballot(here | ~self._m.alive) == 0)
        return complete

    def _release_blocks(self, here: Array, number: int) -> None:
        m = self._m
        for i, block in enumerate(np.arange(m.size).reshape(m.blocks, -1)):
            parked, gone = block[here[block]], block[~m.alive[block]]
            if len(parked) == 0:
                continue
            count = int(self._needs[parked[0]]) or m.per_block
            arrived = self._arrived.get((i, number), [])
            early = arrived[: max(count - len(parked), 0) // LANES]
            whole = count == m.per_block and not early
            count -= LANES * len(early)
            group = np.concatenate([parked, gone]) if whole else parked[:count]
            if len(group) == count:
                self._clocks.meet(group, m.now)
                for given in early:
                    self._clocks.take(group, given)
                del arrived[: len(early)]
                self.waiting[group] = RUNNING
                voters = parked[:count]
                self.votes[1, voters], self.votes[2, voters] = (
                    self.votes[0, voters].sum(),
                    len(voters),
                )

    def _release_clusters(self, here: Array) -> None:
        m = self._m
        for (cluster, phase), group in self._by_phase(np.flatnonzero(here), self._waits + 1):
            members = slice(cluster * m.per_cluster, (cluster + 1) * m.per_cluster)
            if (self._arrivals[members] >= phase)[m.alive[members]].all():
                self._clocks.take(group, self._phases[cluster, phase])
                if (cluster, phase) in self._relaxed_phases:
                    self._clocks.note_passed(group, self._relaxed_phases[cluster, phase])
                self._waits[group] += 1
                self.waiting[group] = RUNNING

    def _by_phase(self, threads: Array, phases: Array) -> list[tuple[tuple[int, int], Array]]:
        keys = threads // self._m.per_cluster << 32 | phases[threads]
        return [(divmod(key, 2**32), threads[keys == key]) for key in distinct(keys)]

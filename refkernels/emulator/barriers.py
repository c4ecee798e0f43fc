"""Where threads wait for one another, and when they go on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from refkernels.emulator.operands import Action, Array, Form, Mask
from refkernels.emulator.warp import LANES

if TYPE_CHECKING:
    from refkernels.emulator.machine import Machine

# What a thread waits for. A block's barrier number b is `_BLOCK + b`.
RUNNING, _WARP_INSTRUCTION, _MBARRIER, _WARP, _CLUSTER, _BLOCK = range(6)


def _ballot(threads: Array) -> Array:
    """For each thread, the lanes of its warp that are set, as bits."""
    return np.packbits(threads, bitorder="little").view(np.uint32).repeat(LANES)


class Barriers:
    """The parked threads. A thread that has exited counts as having arrived everywhere."""

    def __init__(self, machine: Machine) -> None:
        self._m = machine
        self.waiting = np.full(machine.size, RUNNING)
        self._needs = np.zeros(machine.size, np.uint32)  # lanes, or a count of threads (0 for all)
        self._arrivals, self._waits = np.zeros((2, machine.size), np.int32)
        self._phases: dict[tuple[int, int], Array] = {}

    def park(self, threads: Array, kind: Array | int, needs: Array | int = 0) -> None:
        self.waiting[threads], self._needs[threads] = kind, needs

    def gather_warps(self, mask: Array, members: Array) -> Array:
        """Those of `mask` whose partners are all here. The others stay at this instruction."""
        early = mask & (members & ~_ballot(mask | ~self._m.alive) != 0)
        self.park(np.flatnonzero(early), _WARP_INSTRUCTION, self._m.of(early, members))
        self._m.pcs[early] = self._m.pc
        return np.asarray(mask & ~early)

    def park_at_mbarrier(self, early: Array) -> None:
        self.waiting[early], self._m.pcs[early] = _MBARRIER, self._m.pc

    def arrive_at_cluster(self, threads: Array) -> None:
        m = self._m
        self._arrivals[threads] += 1
        for key, group in self._by_phase(threads, self._arrivals):
            given = m.clocks.given_by(group, m.now)
            self._phases[key] = np.maximum(self._phases.get(key, given), given)

    def release(self) -> None:
        """Let every group that is complete go on."""
        m = self._m
        for kind in np.unique(self.waiting[m.alive]).tolist():
            here = self.waiting == kind
            if kind == _WARP_INSTRUCTION:
                for pc in np.unique(m.pcs[here]):
                    self.waiting[self._with_partners(here & (m.pcs == pc))] = RUNNING
            elif kind == _MBARRIER:
                self.waiting[m.mbarriers.have_passed(here)] = RUNNING
            elif kind == _WARP:
                threads = np.flatnonzero(self._with_partners(here))
                groups = threads // LANES << 32 | self._needs[threads]
                for group in np.unique(groups):
                    m.clocks.meet(threads[groups == group], m.now)
                self.waiting[threads] = RUNNING
            elif kind == _CLUSTER:
                self._release_clusters(here)
            else:
                self._release_blocks(here)

    def has_passed(self, thread: int) -> bool:
        """Whether a parked thread's program counter is already past what it waits at."""
        return bool(self.waiting[thread] > _MBARRIER)

    def describe(self, thread: int) -> str:
        kind = int(self.waiting[thread])
        if kind == _MBARRIER:
            return "waits for a phase of an mbarrier whose arrivals or bytes never all come"
        if kind >= _BLOCK:
            return f"waits at barrier {kind - _BLOCK} for threads of its block that never come"
        return (
            f"waits for threads of its {'cluster' if kind == _CLUSTER else 'warp'} that never come"
        )

    def _with_partners(self, here: Array) -> Array:
        complete: Array = here & (self._needs & ~_ballot(here | ~self._m.alive) == 0)
        return complete

    def _release_blocks(self, here: Array) -> None:
        m = self._m
        for block in np.arange(m.size).reshape(m.blocks, -1):
            parked, gone = block[here[block]], block[~m.alive[block]]
            if len(parked) == 0:
                continue
            count = int(self._needs[parked[0]])
            group = np.concatenate([parked, gone]) if count in (0, m.per_block) else parked[:count]
            if len(group) == (count or m.per_block):
                m.clocks.meet(group, m.now)
                self.waiting[group] = RUNNING

    def _release_clusters(self, here: Array) -> None:
        m = self._m
        for (cluster, phase), group in self._by_phase(np.flatnonzero(here), self._waits + 1):
            members = slice(cluster * m.per_cluster, (cluster + 1) * m.per_cluster)
            if (self._arrivals[members] >= phase)[m.alive[members]].all():
                m.clocks.take(group, self._phases[cluster, phase])
                self._waits[group] += 1
                self.waiting[group] = RUNNING

    def _by_phase(self, threads: Array, phases: Array) -> list[tuple[tuple[int, int], Array]]:
        keys = threads // self._m.per_cluster << 32 | phases[threads]
        return [(divmod(key, 2**32), threads[keys == key]) for key in np.unique(keys).tolist()]


def _barrier(form: Form) -> Action:
    """`bar` and `barrier`, for a warp, a block or a cluster."""
    if "cluster" in form.modifiers:
        form.allow("cluster arrive wait aligned release acquire")
        if "arrive" in form.modifiers:
            return lambda m, mask: m.barriers.arrive_at_cluster(m.threads(mask))
        return lambda m, mask: m.barriers.park(m.threads(mask), _CLUSTER)
    form.allow("sync aligned cta warp")
    first, count = (form.reader(operand, "u32") for operand in (*form.operands, "0")[:2])

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        if "warp" in form.modifiers:
            m.barriers.park(threads, _WARP, m.of(threads, first(m)))
        else:
            m.barriers.park(threads, _BLOCK + m.of(threads, first(m)), m.of(threads, count(m)))

    return run


DECODERS: dict[str, Callable[[Form], Action]] = {"bar": _barrier, "barrier": _barrier}

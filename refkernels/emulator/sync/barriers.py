"""Parked threads: what each one waits for, and when it may go on."""

from typing import NamedTuple

import numpy as np

from refkernels.emulator.arrays import LANES, Array, ballot, distinct
from refkernels.emulator.faults import Violation, refuse
from refkernels.emulator.ptx.threads import Threads
from refkernels.emulator.sync.clocks import Clocks
from refkernels.emulator.sync.mbarriers import Mbarriers

RUNNING, POLLING, AT_WARP, AT_MBARRIER, AT_CLUSTER, AT_BLOCK = range(6)
"""The states of a thread. A wait at its block's barrier b is `AT_BLOCK + b`."""
_BLOCK_BARRIERS = 16


class Arrival(NamedTuple):
    """A warp's arrival at one of its block's barriers."""

    kind: str
    """One of "sync", "arrive" and the reductions."""
    threads: int
    """How many threads the barrier waits for."""
    place: tuple[int, int] | None
    """The instruction and the calls that led there, if the whole block must agree on them."""


class Barriers:
    """A block's and a cluster's barriers. A thread that has exited counts as having arrived."""

    def __init__(self, machine: Threads, clocks: Clocks, mbarriers: Mbarriers) -> None:
        self._m, self._clocks, self._mbarriers = machine, clocks, mbarriers
        self.waiting = np.full(machine.size, RUNNING)
        self.members = np.zeros(machine.size, np.uint32)
        """The lanes that each thread `AT_WARP` waits for."""
        self.votes = np.zeros((3, machine.size), np.int32)
        """For `bar.red`: each thread's vote, then its barrier's votes and threads."""
        self._queues: dict[tuple[int, int], dict[int, Arrival]] = {}
        """By block and barrier, the warps that have arrived, in order."""
        self._given: dict[tuple[int, int], Array] = {}
        """By warp and barrier, the clock that a `bar.arrive` gave."""
        self._resets: dict[tuple[int, int], tuple[int, int]] = {}
        """By warp and barrier, a thread that saw the warp's `bar.arrive` complete, and when."""
        self._arrivals, self._waits = np.zeros((2, machine.size), np.int32)
        self._phases: dict[tuple[int, int], Array] = {}
        """By cluster and phase of its barrier, the clock that the arrivals gave."""

    def hold_for_warp(self, active: Array, members: Array) -> Array:
        """Park the active threads whose partners are not all here, and return them."""
        held: Array = active & ~self.has_partners(members, ballot(active))
        np.copyto(self.members, members, where=held)
        self.waiting[held] = AT_WARP
        return held

    def has_partners(self, members: Array, present: Array) -> Array:
        """Whether each living lane of a thread's member mask is among its `present` lanes."""
        return np.asarray(members & ballot(self._m.alive) & ~present == 0)

    def arrive_at_block(self, warp: int, number: int, arrival: Arrival) -> None:
        m, key = self._m, (warp, number)
        queue = self._queues.setdefault((warp * LANES // m.per_block, number), {})
        problem = _find_misuse(number, arrival, next(iter(queue.values()), arrival))
        if warp in queue or (key in self._resets and not self._has_seen_reset(*key)):
            problem = "again, when its warp's bar.arrive there may not have completed"
        if problem:
            raise Violation("undefined", warp * LANES, f"uses barrier {number} {problem}")
        queue[warp] = arrival
        if arrival.kind == "arrive":
            self._given[key] = self._clocks.given_by(_lanes_of([warp]))

    def arrive_at_cluster(self, threads: Array, relaxed: bool) -> None:
        again = self._arrivals[threads] > self._waits[threads]
        refuse("undefined", again, threads, "arrives twice at its cluster's barrier")
        self._arrivals[threads] += 1
        for key, group in self._by_phase(threads, self._arrivals):
            given = self._clocks.given_by(group, relaxed)
            self._phases[key] = np.maximum(self._phases.get(key, given), given)

    def release(self) -> None:
        """Let every group that is complete go on."""
        m = self._m
        for kind in distinct(self.waiting[m.alive]):
            if kind == AT_WARP:
                for pc in distinct(m.pcs[self.waiting == kind]):
                    here = (self.waiting == kind) & (m.pcs == pc)
                    self.waiting[here & self.has_partners(self.members, ballot(here))] = RUNNING
            elif kind == AT_MBARRIER:
                self.waiting[self._mbarriers.have_passed(self.waiting == kind)] = RUNNING
            elif kind == AT_CLUSTER:
                self._release_clusters(self.waiting == kind)
        for (block, number), queue in self._queues.items():
            while queue and (warps := self._find_arrived(block, queue)):
                self._release_warps(warps, number, queue)

    def describe_wait(self, thread: int) -> str:
        kind = int(self.waiting[thread])
        if kind == AT_MBARRIER:
            return "waits for a phase of an mbarrier whose arrivals or bytes never all come"
        if kind >= AT_BLOCK:
            return f"waits at barrier {kind - AT_BLOCK} for threads of its block that never come"
        group = "cluster" if kind == AT_CLUSTER else "warp"
        return f"waits for threads of its {group} that never come"

    def _has_seen_reset(self, warp: int, number: int) -> bool:
        witness, time = self._resets.pop((warp, number))
        return bool(self._clocks.has_passed(_lanes_of([warp]), np.array(witness), time).any())

    def _find_arrived(self, block: int, queue: dict[int, Arrival]) -> list[int]:
        """The warps that complete a barrier, or none if it is not complete."""
        m, count = self._m, next(iter(queue.values())).threads
        if count != m.per_block:
            return list(queue)[: count // LANES] if len(queue) * LANES >= count else []
        warps = range(block * count // LANES, (block + 1) * count // LANES)
        absent = [warp for warp in warps if warp not in queue]
        return [] if absent and m.alive[_lanes_of(absent)].any() else list(warps)

    def _release_warps(self, warps: list[int], number: int, queue: dict[int, Arrival]) -> None:
        m = self._m
        kinds = {warp: queue.pop(warp).kind for warp in warps if warp in queue}
        gone_on = [warp for warp, kind in kinds.items() if kind == "arrive"]
        given = [self._given.pop((warp, number)) for warp in gone_on]
        if len(gone_on) == len(kinds):
            return
        group = _lanes_of([warp for warp in warps if warp not in gone_on])
        self._clocks.meet(group)
        for warp, clock in zip(gone_on, given, strict=True):
            self._clocks.take(group, clock)
            self._resets[warp, number] = int(group[0]), m.now
        self.waiting[group] = RUNNING
        if "sync" not in kinds.values():
            voters = group[m.alive[group]]
            self.votes[1:, voters] = [[self.votes[0, voters].sum()], [len(voters)]]

    def _release_clusters(self, here: Array) -> None:
        m = self._m
        for (cluster, phase), group in self._by_phase(np.flatnonzero(here), self._waits + 1):
            members = slice(cluster * m.per_cluster, (cluster + 1) * m.per_cluster)
            if (self._arrivals[members] >= phase)[m.alive[members]].all():
                self._clocks.take(group, self._phases[cluster, phase])
                self._waits[group] += 1
                self.waiting[group] = RUNNING

    def _by_phase(self, threads: Array, phases: Array) -> list[tuple[tuple[int, int], Array]]:
        keys = threads // self._m.per_cluster << 32 | phases[threads]
        return [(divmod(key, 2**32), threads[keys == key]) for key in distinct(keys)]


def _lanes_of(warps: list[int]) -> Array:
    return np.ravel(np.array(warps)[:, None] * LANES + np.arange(LANES))


def _find_misuse(number: int, arrival: Arrival, first: Arrival) -> str:
    """Why the PTX ISA leaves an arrival undefined, given the first one there, or else ""."""
    if number >= _BLOCK_BARRIERS:
        return f"of a block that has only the barriers 0 to {_BLOCK_BARRIERS - 1}"
    if arrival.threads % LANES or not arrival.threads:
        return f"for {arrival.threads} threads, which is not a positive multiple of {LANES}"
    if arrival.threads != first.threads:
        return f"for {arrival.threads} threads, while another warp uses it for {first.threads}"
    if arrival.kind != first.kind and {arrival.kind, first.kind} != {"sync", "arrive"}:
        return f"with .{arrival.kind}, while another warp uses it with .{first.kind}"
    if arrival.place and first.place and arrival.place != first.place:
        return "at another instruction than the rest of its block, as in two __syncthreads"
    return ""

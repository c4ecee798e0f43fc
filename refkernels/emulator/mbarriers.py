"""mbarriers: barriers in shared memory that count arrivals and the bytes of bulk copies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from refkernels.emulator.faults import Violation
from refkernels.emulator.memory import WINDOWS
from refkernels.emulator.operands import Action, Array, Form, Mask, Reader, distinct
from refkernels.emulator.ordering import AGENTS
from refkernels.emulator.shared_addresses import RANK_SHIFT

if TYPE_CHECKING:
    from refkernels.emulator.machine import Machine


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

    def __init__(self, machine: Machine) -> None:
        self._m = machine
        self._live: dict[int, Mbarrier] = {}
        self._made = [0] * machine.blocks
        self._awaited = np.zeros((2, machine.size), np.int64)

    def initialize(self, threads: Array, addresses: Array, counts: Array) -> None:
        m = self._m
        m.shared.store(threads, addresses, np.zeros(len(threads), "V8"))
        for thread, key, count in zip(
            threads.tolist(), self._keys(threads, addresses).tolist(), counts.tolist(), strict=True
        ):
            cluster = thread // m.per_cluster
            column = m.per_cluster + self._made[cluster] % AGENTS
            self._made[cluster] += 1
            self._live[key] = Mbarrier(
                column, thread, m.now, count, count, m.clocks.blank(), m.clocks.blank()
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
            knows = self._m.clocks.has_passed if barrier.published else self._m.clocks.has_seen
            early = ~knows(group, np.array(barrier.made_by), barrier.made_at)
            if early.any():
                raise Violation(
                    "race", group[early][0], "uses an mbarrier with no barrier after its init"
                )
            yield barrier, group

    def pass_or_park(self, running: Array, addresses: Array, parities: Array) -> Array:
        """Those whose phase is complete go on. The others park, which stands for their spin."""
        m = self._m
        threads, passing = np.flatnonzero(running), np.zeros(m.size, bool)
        addresses, parities = m.of(threads, addresses), np.broadcast_to(parities & 1, m.size)
        for barrier, group in self.at(threads, addresses):
            ready = group[parities[group] != barrier.parity]
            if len(ready):
                m.clocks.take(ready, barrier.finished)
                passing[ready] = True
        self._awaited[:, threads] = self._keys(threads, addresses), parities[threads]
        m.barriers.park_at_mbarrier(running & ~passing)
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


def _address(form: Form, operand: str) -> Reader:
    read = form.address(operand)
    if any(word.startswith("shared") for word in form.modifiers):
        return read
    return lambda m: read(m) - WINDOWS["shared"]


def gate(form: Form) -> Callable[[Machine, Array], Array] | None:
    """What holds threads back at a wait. An arrival's state is the parity of its phase."""
    if form.name != "mbarrier" or not {"try_wait", "test_wait"} & {*form.modifiers}:
        return None
    address, parity = _address(form, form.operands[1]), form.reader(form.operands[2], "u32")
    return lambda m, running: m.mbarriers.pass_or_park(running, address(m), parity(m))


def _mbarrier(form: Form) -> Action:
    form.allow(
        "init inval arrive expect_tx try_wait test_wait parity shared shared::cta shared::cluster "
        "arrive_drop noComplete relaxed release acquire cta cluster"
    )
    kind, relaxed = form.modifiers[0].removesuffix("_drop"), "relaxed" in form.modifiers
    if kind.endswith("_wait"):
        write = form.writer(form.operands[0], "pred")
        return lambda m, mask: write(m, mask, np.array([True]))
    write_state = form.writer(form.operands[0] if kind == "arrive" else "_", "b64")
    place, *rest = form.operands[1:] if kind == "arrive" else form.operands
    address, number = _address(form, place), form.reader((*rest, "1")[0], "u32")

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        addresses = m.of(threads, address(m))
        if kind == "init":
            m.mbarriers.initialize(threads, addresses, m.of(threads, number(m)))
        elif kind == "inval":
            m.mbarriers.invalidate(threads, addresses)
        else:
            states = np.zeros(m.size, np.uint64)
            if (addresses >> RANK_SHIFT != threads // m.per_block % m.cluster).any():
                m.shared.touch(threads, addresses, "shared::cluster" in form.modifiers)
            for barrier, group in m.mbarriers.at(threads, addresses):
                total, states[group] = int(m.of(group, number(m)).sum()), barrier.parity
                expects = "expect_tx" in form.modifiers
                arrivals = len(group) * (kind == "arrive") if expects else total
                barrier.count -= arrivals * ("arrive_drop" in form.modifiers)
                given = (m.clocks.fenced_by if relaxed else m.clocks.given_by)(group, m.now)
                np.maximum(barrier.gathered, given, out=barrier.gathered)
                barrier.update(group[0], arrivals, total * expects)
            write_state(m, mask, states)

    return run


def arrive_after_copies(form: Form) -> Action:
    """`cp.async.mbarrier.arrive`: the thread's copies so far become the mbarrier's."""
    form.allow("async mbarrier arrive noinc shared shared::cta")
    address = _address(form, form.operands[0])

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        for barrier, group in m.mbarriers.at(threads, m.of(threads, address(m))):
            m.shared.wait(group, -1, column=barrier.column)
            barrier.gathered[barrier.column] = m.now
            barrier.update(group[0], len(group) * ("noinc" in form.modifiers))

    return run


DECODERS: dict[str, Callable[[Form], Action]] = {"mbarrier": _mbarrier}

"""`mbarrier` and `cp.async.mbarrier.arrive`."""

from collections.abc import Callable

import numpy as np

from refkernels.emulator.arrays import Array, Mask
from refkernels.emulator.faults import Violation, refuse
from refkernels.emulator.instructions import transfers
from refkernels.emulator.instructions.handlers import Decoder
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.memory.shared_addresses import RANK_SHIFT
from refkernels.emulator.ptx.operands import Form
from refkernels.emulator.sync.barriers import AT_MBARRIER
from refkernels.emulator.sync.mbarriers import MOST_COUNTED

_SIGNALS = "arrive arrive_drop expect_tx complete_tx"


def _is_remote(m: Machine, threads: Array, addresses: Array) -> Array:
    return np.asarray(addresses >> RANK_SHIFT != threads // m.per_block % m.cluster)


def _own_address(form: Form, operand: str) -> Callable[[Machine, Array], Array]:
    """Reads some threads' addresses, for an instruction that cannot reach another block."""
    address = transfers.shared_address(form, operand)

    def read(m: Machine, threads: Array) -> Array:
        addresses = m.of(threads, address(m))
        detail = "needs an mbarrier in its own block's shared memory"
        refuse("undefined", _is_remote(m, threads, addresses), threads, detail, addresses)
        return addresses

    return read


def _check_counts(threads: Array, counts: Array) -> None:
    detail = f"gives an mbarrier the count {{}}, which is not from 1 to {MOST_COUNTED}"
    refuse("undefined", (counts < 1) | (counts > MOST_COUNTED), threads, detail, counts)


def make_gate(form: Form) -> Callable[[Machine, Array], Array] | None:
    """For a wait, a function that parks and returns the threads whose phase is not complete."""
    if form.name != "mbarrier" or not form.modifiers[0].endswith("_wait"):
        return None
    by_parity, address = "parity" in form.modifiers, _own_address(form, form.operands[1])
    awaited = form.reader(form.operands[2], "s32" if by_parity else "s64")

    def hold(m: Machine, active: Array) -> Array:
        addresses = address(m, np.flatnonzero(active))
        held = m.mbarriers.try_wait(active, addresses, awaited(m), by_parity)
        m.barriers.waiting[held] = AT_MBARRIER
        return held

    return hold


def _wait(form: Form) -> Action:
    """The gate has held back each thread until its phase was complete, or its wait expired."""
    form.allow("try_wait test_wait parity relaxed acquire cta cluster shared shared::cta")
    write = form.writer(form.operands[0], "pred")

    def run(m: Machine, mask: Mask) -> None:
        write(m, mask, ~m.mbarriers.expired)
        m.mbarriers.expired[m.threads(mask)] = False

    return run


def _initialize(form: Form) -> Action:
    form.allow("init shared shared::cta")
    address, count = _own_address(form, form.operands[0]), form.reader(form.operands[1], "u32")

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        addresses, counts = address(m, threads), m.of(threads, count(m))
        _check_counts(threads, counts)
        m.shared.reserve(threads, addresses)
        m.mbarriers.initialize(threads, addresses, counts)

    return run


def _invalidate(form: Form) -> Action:
    address = _own_address(form, form.operands[0])

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        m.mbarriers.invalidate(threads, addresses := address(m, threads))
        m.shared.free(threads, addresses)

    return run


def _signal(form: Form) -> Action:
    """An arrival, a change in the bytes that are owed, or both."""
    words = form.modifiers
    form.allow(f"{_SIGNALS} noComplete relaxed release cta cluster {' '.join(transfers.SPACES)}")
    arrives = words[0].startswith("arrive")
    state, place, *rest = form.operands if arrives else ("_", *form.operands)
    write_state, address = form.writer(state, "b64"), transfers.shared_address(form, place)
    number = form.reader((*rest, "1")[0], "u32")
    bytes_sign = 1 if "expect_tx" in words else -1 if "complete_tx" in words else 0
    any_block = state == "_" and transfers.space_of(form) != "shared"

    def run(m: Machine, mask: Mask) -> None:
        threads, states = m.threads(mask), np.zeros(m.size, np.uint64)
        addresses = m.of(threads, address(m))
        if _is_remote(m, threads, addresses).any():
            m.shared.note_arrival(threads, addresses, any_block)
        for barrier, group in m.mbarriers.at(threads, addresses):
            numbers, phase = m.of(group, number(m)), barrier.phase
            arrivals, states[group] = len(group) if arrives else 0, barrier.state
            if rest and not bytes_sign:
                _check_counts(group, numbers)
                arrivals = int(numbers.sum())
            if "arrive_drop" in words:
                barrier.count -= arrivals
            if arrives:
                given = m.clocks.given_by(group, "relaxed" in words)
                np.maximum(barrier.gathered, given, out=barrier.gathered)
            barrier.update(group[0], arrivals, bytes_sign * int(numbers.sum()))
            if "noComplete" in words and barrier.phase != phase:
                raise Violation("undefined", group[0], "completes a phase with .noComplete")
        write_state(m, mask, states)

    return run


def _arrive_after_copies(form: Form) -> Action:
    """`cp.async.mbarrier.arrive`: the thread's copies so far become the mbarrier's."""
    form.allow("async mbarrier arrive noinc shared shared::cta")
    address = _own_address(form, form.operands[0])

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        for barrier, group in m.mbarriers.at(threads, address(m, threads)):
            m.shared.wait_for_copies(group, -1, column=barrier.column)
            barrier.gathered[barrier.column] = m.now
            barrier.update(group[0], len(group) if "noinc" in form.modifiers else 0)

    return run


DECODERS: dict[str, Decoder] = {
    "mbarrier.init": _initialize,
    "mbarrier.inval": _invalidate,
    **dict.fromkeys(["mbarrier.try_wait", "mbarrier.test_wait"], _wait),
    **{f"mbarrier.{word}": _signal for word in _SIGNALS.split()},
    "cp.async.mbarrier.arrive": _arrive_after_copies,
}

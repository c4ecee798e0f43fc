"""`mbarrier` and `cp.async.mbarrier.arrive`."""

from collections.abc import Callable

import numpy as np

from refkernels.emulator.arrays import Array, Mask
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.memory.addresses import WINDOWS
from refkernels.emulator.memory.shared_addresses import RANK_SHIFT
from refkernels.emulator.ptx.operands import Form, Reader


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

    def pass_or_park(m: Machine, running: Array) -> Array:
        passing = m.mbarriers.try_wait(running, address(m), parity(m))
        m.barriers.park_at_mbarrier(running & ~passing)
        return passing

    return pass_or_park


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
            m.shared.store(threads, addresses, np.zeros(len(threads), "V8"))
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

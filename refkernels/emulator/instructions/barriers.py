"""`bar` and `barrier`, for a warp, a block or a cluster. Each first waits for its own warp."""

import numpy as np

from refkernels.emulator.arrays import LANES, Array, Mask, distinct, lowest_lane
from refkernels.emulator.faults import refuse
from refkernels.emulator.instructions.handlers import Decoder
from refkernels.emulator.instructions.warp import Exchange, make_exchange
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form
from refkernels.emulator.ptx.threads import Threads
from refkernels.emulator.sync.barriers import AT_BLOCK, AT_CLUSTER, Arrival

_KINDS = ("sync", "arrive", "popc", "and", "or")


def _warp_barrier(form: Form) -> Action:
    form.allow("warp sync")

    def meet(m: Machine, mask: Mask, offers: Array, partners: Array) -> None:
        threads = np.flatnonzero(partners)
        groups = threads // LANES << 32 | partners[threads]
        for group in distinct(groups):
            m.clocks.meet(threads[groups == group])

    return make_exchange(form, form.reader("0", "u32"), meet)


def _cluster_barrier(form: Form) -> Action:
    form.allow("cluster arrive wait aligned release acquire relaxed")

    def finish(m: Machine, mask: Mask, offers: Array, partners: Array) -> None:
        if "arrive" in form.modifiers:
            m.barriers.arrive_at_cluster(m.threads(mask), "relaxed" in form.modifiers)
        else:
            m.barriers.waiting[m.threads(mask)] = AT_CLUSTER

    name = f"barrier.cluster.{form.modifiers[1]}"
    return Exchange(name, form.reader("-1", "u32"), form.reader("0", "u32"), finish)


def _block_barrier(form: Form) -> Action:
    form.allow(" ".join([*_KINDS, "aligned cta red"]))
    (kind,) = (word for word in form.modifiers if word in _KINDS)
    operands = form.operands[1:-1] if "red" in form.modifiers else form.operands
    number, count = (form.reader(operand, "u32") for operand in (*operands, "0")[:2])
    vote = form.reader(form.operands[-1], "pred") if "red" in form.modifiers else None
    is_one_instruction = form.is_aligned and len(operands) == 1

    def finish(m: Machine, mask: Mask, offers: Array, partners: Array) -> None:
        threads = m.threads(mask)
        leaders = threads & -LANES | lowest_lane(m.of(threads, partners))
        mine = m.of(threads, offers)
        detail = "gives another barrier or count than the rest of its warp"
        refuse("undefined", mine != m.of(leaders, offers), threads, detail)
        leads = threads == leaders
        for thread, offer in zip(threads[leads].tolist(), mine[leads].tolist(), strict=True):
            wanted = offer >> 32 or (0 if kind == "arrive" else m.per_block)
            place = m.pc, int(m.calls.paths[thread])
            arrival = Arrival(kind, wanted, place if is_one_instruction else None)
            m.barriers.arrive_at_block(thread // LANES, offer % 2**32, arrival)
        if vote:
            m.barriers.votes[0, threads] = m.of(threads, vote(m))
        if kind != "arrive":
            m.barriers.waiting[threads] = AT_BLOCK + mine % 2**32

    def offer(m: Threads) -> Array:
        return np.asarray(count(m).astype(np.uint64) << 32 | number(m))

    return Exchange(f"barrier.{kind}", form.reader("-1", "u32"), offer, finish)


def _tally(form: Form) -> Action:
    """The step after a `bar.red`, which gives the threads its result."""
    write = form.writer(form.operands[0], form.types[0])

    def run(m: Machine, mask: Mask) -> None:
        _, votes, voters = m.barriers.votes
        write(m, mask, votes == voters if "and" in form.modifiers else votes.copy())

    return run


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(["bar", "barrier"], _block_barrier),
    "bar.warp": _warp_barrier,
    "barrier.cluster": _cluster_barrier,
    "tally": _tally,
}

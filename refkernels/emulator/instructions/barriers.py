"""`bar` and `barrier`."""

from collections.abc import Callable

from refkernels.emulator.arrays import Mask
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form
from refkernels.emulator.sync.barriers import AT_BLOCK, AT_CLUSTER, AT_WARP


def _barrier(form: Form) -> Action:
    """`bar` and `barrier`, for a warp, a block or a cluster."""
    if "cluster" in form.modifiers:
        form.allow("cluster arrive wait aligned release acquire relaxed")
        if "arrive" in form.modifiers:
            relaxed = "relaxed" in form.modifiers
            return lambda m, mask: m.barriers.arrive_at_cluster(m.threads(mask), relaxed)
        return lambda m, mask: m.barriers.park(m.threads(mask), AT_CLUSTER)
    form.allow("sync arrive aligned cta warp red popc and or")
    reduces = "red" in form.modifiers
    operands = form.operands[1:-1] if reduces else form.operands
    first, count = (form.reader(operand, "u32") for operand in (*operands, "0")[:2])
    vote = form.reader(form.operands[-1], "pred") if reduces else None

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        if vote:
            m.barriers.votes[0, threads] = m.of(threads, vote(m))
        if "warp" in form.modifiers:
            m.barriers.park(threads, AT_WARP, m.of(threads, first(m)))
        elif "arrive" in form.modifiers:
            m.barriers.arrive_at_block(threads, m.of(threads, first(m)))
        else:
            m.barriers.park(threads, AT_BLOCK + m.of(threads, first(m)), m.of(threads, count(m)))

    return run


def _tally(form: Form) -> Action:
    """The step after a `bar.red`, which gives the threads its result."""
    write = form.writer(form.operands[0], form.types[0])

    def run(m: Machine, mask: Mask) -> None:
        _, votes, voters = m.barriers.votes
        write(m, mask, votes == voters if "and" in form.modifiers else votes.copy())

    return run


DECODERS: dict[str, Callable[[Form], Action]] = {
    "bar": _barrier,
    "barrier": _barrier,
    "tally": _tally,
}

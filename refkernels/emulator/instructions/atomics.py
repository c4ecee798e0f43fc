"""`atom`, `red` and fences. Threads that meet at one address go in the order of their numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refkernels.emulator.arrays import Array, Mask
from refkernels.emulator.faults import Violation
from refkernels.emulator.instructions import transfers
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.memory.addresses import Update
from refkernels.emulator.ptx import semantics
from refkernels.emulator.ptx.operands import Form, elements
from refkernels.emulator.ptx.types import HALVES, TYPES

REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **REDUCTIONS,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def updater(form: Form) -> Callable[[list[Array]], Update]:
    """A function from the operands, as `[thread, bytes]`, to the instruction's update of memory."""
    operation = OPERATIONS[next(word for word in form.modifiers if word in OPERATIONS)]
    (type_,) = form.types
    dtype = np.dtype(HALVES.get(type_.removesuffix("x2"), TYPES[type_]))

    def update(memory: Array, places: Array, operands: list[Array]) -> Array:
        order = places.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(places[order], prepend=-1))
        counts = np.diff(starts, append=len(order))
        targets = places[order[starts]]
        values = memory[targets].view(dtype).reshape(len(targets), -1)
        given = [operand.view(dtype) for operand in operands]
        old = np.empty_like(given[0])
        if isinstance(operation, np.ufunc) and len(starts) < counts.max():
            for value, group in zip(values, np.split(order, starts[1:]), strict=True):
                steps = operation.accumulate(np.vstack([value, given[0][group]]), dtype=dtype)
                old[group], value[:] = steps[:-1], steps[-1]
        else:
            for turn in range(counts.max()):
                busy = np.flatnonzero(counts > turn)
                group = order[starts[busy] + turn]
                old[group] = values[busy]
                values[busy] = operation(old[group], *(operand[group] for operand in given))
        memory[targets] = values.view(memory.dtype)[:, 0]
        return np.asarray(old.view(memory.dtype)[:, 0])

    def make_update(operands: list[Array]) -> Update:
        return lambda memory, places, part: update(memory, places, [o[part] for o in operands])

    return make_update


def _atomic(form: Form) -> Action:
    form.allow(" ".join([*OPERATIONS, *transfers.SPACES, semantics.MODIFIERS, "noftz v2 v4 v8"]))
    returns = form.name == "atom"
    place, *sources = form.operands[1:] if returns else form.operands
    bits = f"b{8 * TYPES[form.types[0]].itemsize}"
    reads = [form.vector_reader(source, bits) for source in sources]
    write = form.vector_writer(form.operands[0] if returns else "_", bits)
    address, space = form.address(place), transfers.space_of(form)
    how = semantics.semantics_of(form)
    make_update, width = updater(form), TYPES[bits].itemsize * len(elements(sources[0]))

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        operands = [read(m)[threads] for read in reads]
        old = np.zeros(m.size, f"V{width}")
        for where, part, at in transfers.by_space(space, m.of(threads, address(m))):
            update = make_update([operand[part] for operand in operands])
            if where in ("local", "param"):
                raise Violation("undefined", threads[part][0], "uses an atomic on its own stack")
            memory = m.memory if where == "global" else m.shared
            old[threads[part]] = memory.update(threads[part], at, width, update, how, returns)
        write(m, mask, old.view(TYPES[bits]).reshape(m.size, -1))

    return transfers.with_fences(run, how)


def _fence(form: Form) -> Action:
    if "mbarrier_init" in form.modifiers:
        form.allow("mbarrier_init release cluster")
        return lambda m, mask: m.mbarriers.publish(m.threads(mask))
    if "proxy" in form.modifiers:
        form.allow("proxy async global shared::cta shared::cluster")
        if "global" in form.modifiers:  # bulk copies see global memory as ordinary accesses do
            return lambda m, mask: None
        return lambda m, mask: m.clocks.proxy_fence(m.threads(mask), m.now)
    form.allow(f"{semantics.MODIFIERS} sync_restrict::shared::cta sync_restrict::shared::cluster")
    how = semantics.semantics_of(form)
    return lambda m, mask: m.clocks.fence(m.threads(mask), m.now, how)


DECODERS: dict[str, Callable[[Form], Action]] = {
    "atom": _atomic,
    "red": _atomic,
    "fence": _fence,
    "membar": _fence,
}

"""`atom`, `red` and fences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refkernels.emulator.arrays import Mask
from refkernels.emulator.faults import Violation
from refkernels.emulator.instructions import transfers
from refkernels.emulator.instructions.handlers import NO_EFFECT, Decoder, fixed
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.memory.atomic import Atomic
from refkernels.emulator.ptx import semantics
from refkernels.emulator.ptx.operands import Form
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


def find_operation(form: Form) -> tuple[Callable[..., Any], np.dtype[Any]]:
    """An atomic's function of the old value and its operands, and the type that it works on."""
    (type_,), (name,) = form.types, OPERATIONS.keys() & form.modifiers
    return OPERATIONS[name], np.dtype(HALVES.get(type_.removesuffix("x2"), TYPES[type_]))


def _atomic(form: Form) -> Action:
    form.allow(" ".join([*OPERATIONS, *transfers.SPACES, semantics.MODIFIERS, "noftz v2 v4 v8"]))
    returns = form.name == "atom"
    place, *sources = form.operands[1:] if returns else form.operands
    bits = f"b{8 * TYPES[form.types[0]].itemsize}"
    reads = [form.vector_reader(source, bits) for source in sources]
    write = form.vector_writer(form.operands[0] if returns else "_", bits)
    address, space = form.address(place), transfers.space_of(form)
    how, (operation, dtype) = semantics.semantics_of(form), find_operation(form)

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        atomic = Atomic(operation, [read(m)[threads].view(dtype) for read in reads], how, returns)
        old = np.zeros(m.size, f"V{atomic.width}")
        for where, part, at in transfers.by_space(space, m.of(threads, address(m))):
            if where in ("local", "param"):
                raise Violation("undefined", threads[part][0], "uses an atomic on its own stack")
            memory = m.memory if where == "global" else m.shared
            old[threads[part]] = memory.update(threads[part], at, atomic.select(part))
        write(m, mask, old.view(TYPES[bits]).reshape(m.size, -1))

    return transfers.with_fences(run, how)


def _fence(form: Form) -> Action:
    form.allow(f"{semantics.MODIFIERS} sync_restrict::shared::cta sync_restrict::shared::cluster")
    how = semantics.semantics_of(form)
    return lambda m, mask: m.clocks.fence(m.threads(mask), m.now, how)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(["atom", "red"], _atomic),
    **dict.fromkeys(["fence", "membar"], _fence),
    "fence.mbarrier_init": fixed(lambda m, mask: m.mbarriers.publish(m.threads(mask))),
    "fence.proxy.async": fixed(lambda m, mask: m.clocks.proxy_fence(m.threads(mask))),
    "fence.proxy.async.global": NO_EFFECT,  # bulk copies see global memory as other accesses do
}

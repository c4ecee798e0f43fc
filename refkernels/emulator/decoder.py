"""Turns a kernel's instructions into steps that the machine can run, once for each PTX text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from refkernels.emulator import (
    arithmetic,
    atomics,
    barriers,
    bulk,
    conversions,
    mbarriers,
    mma,
    transfers,
    warp,
    warpgroup,
    wmma,
)
from refkernels.emulator.faults import PtxError
from refkernels.emulator.operands import Action, Array, Form, Reader
from refkernels.emulator.parser import Program, parse
from refkernels.emulator.semantics import semantics_of

_COLLECTIVE = warp.DECODERS | mma.DECODERS | wmma.DECODERS | warpgroup.DECODERS
_DECODERS = {
    **arithmetic.DECODERS,
    **conversions.DECODERS,
    **transfers.DECODERS,
    **atomics.DECODERS,
    **barriers.DECODERS,
    **mbarriers.DECODERS,
    **_COLLECTIVE,
    "activemask": warp.active_mask,
}
_NAME_THEIR_LANES = ("shfl", "elect", "vote", "match", "redux")


@dataclass(frozen=True, slots=True)
class Step:
    guard: Reader | None = None
    action: Action | None = None
    members: Reader | None = None
    """The lanes that must be here before it runs."""
    gate: Callable[[Any, Array], Array] | None = None
    """Gives those of the threads that may run it now, and parks the others."""
    target: int | None = None
    """Where a branch goes. Leaving the kernel is a branch past its last step."""
    parks: bool = False
    registers: tuple[str, ...] = ()
    """Those that no wgmma may own while it runs."""
    is_move: bool = False


@dataclass(frozen=True)
class Code:
    program: Program
    steps: list[Step]
    joins: frozenset[int]
    """The steps at which threads that took different paths may meet again."""
    polls: frozenset[int]
    """The branches that close a loop in which a thread may wait for another's write."""
    cell: int
    """The bytes of the narrowest store to shared memory."""


@lru_cache(maxsize=64)
def decode(ptx: str, kernel: str | None) -> Code:
    """Every instruction is checked here, so an unknown one is refused before anything runs."""
    program = parse(ptx, kernel)
    forms = [Form(instruction, program) for instruction in program.instructions]
    steps = []
    for form in forms:
        try:
            steps.append(_step(form))
        except PtxError:
            raise
        except (ValueError, LookupError) as error:
            raise form.unknown("its types or operands are not a form that is known") from error
    widths = filter(None, map(transfers.shared_store_width, forms))
    watching = [i for i, form in enumerate(forms) if _may_watch(form)]
    polls = frozenset(
        i
        for i, step in enumerate(steps)
        if step.target is not None and any(step.target <= j < i for j in watching)
    )
    return Code(program, steps, frozenset(program.labels.values()), polls, min([16, *widths]))


def _may_watch(form: Form) -> bool:
    return form.name in ("ld", "atom") and semantics_of(form).scope > 0


def _step(form: Form) -> Step:
    guard = form.reader(form.instruction.guard, "pred") if form.instruction.guard else None
    if form.name in ("bra", "ret", "exit"):
        form.allow("uni")
        end = len(form.program.instructions)
        return Step(guard, target=form.label(form.operands[0]) if form.name == "bra" else end)
    if form.name not in _DECODERS:
        raise form.unknown(f"it does not know the instruction {form.name}")
    in_bulk = form.name == "cp" and "bulk" in form.modifiers
    action, members = (bulk.bulk_copy if in_bulk else _DECODERS[form.name])(form), None
    if form.name in _COLLECTIVE:
        members = form.reader(form.operands[-1] if form.name in _NAME_THEIR_LANES else "-1", "u32")
    registers = () if form.name == "wgmma" else tuple(form.registers(" ".join(form.operands)))
    return Step(
        guard,
        action,
        members,
        mbarriers.gate(form),
        parks=form.name in ("bar", "barrier"),
        registers=registers,
        is_move=form.name == "mov" and len(registers) == 2 and "{" not in "".join(form.operands),
    )

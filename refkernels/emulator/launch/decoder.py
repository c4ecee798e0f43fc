"""Turns a kernel's instructions into steps that the machine can run, once for each PTX text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import PtxError
from refkernels.emulator.instructions import (
    atomics,
    barriers,
    bits,
    bulk,
    comparisons,
    control,
    conversions,
    floats,
    integers,
    mbarriers,
    mma,
    runtime,
    transfers,
    warp,
    warpgroup,
    wmma,
)
from refkernels.emulator.instructions.floats import FLOAT_TYPES
from refkernels.emulator.instructions.handlers import Decoder
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form, Reader
from refkernels.emulator.ptx.parser import Program, parse
from refkernels.emulator.ptx.semantics import semantics_of
from refkernels.emulator.ptx.special_registers import blank_registers

_COLLECTIVE = warp.DECODERS | mma.DECODERS | wmma.DECODERS | warpgroup.DECODERS
_DECODERS: dict[str, Decoder] = {
    **bits.DECODERS,
    **integers.DECODERS,
    **comparisons.DECODERS,
    **conversions.DECODERS,
    **transfers.DECODERS,
    **atomics.DECODERS,
    **barriers.DECODERS,
    **mbarriers.DECODERS,
    **runtime.DECODERS,
    **_COLLECTIVE,
    "activemask": warp.active_mask,
    "call": runtime.external,
}
_NAME_THEIR_LANES = ("shfl", "elect", "vote", "match", "redux")


class Step(NamedTuple):
    guard: Reader | None = None
    action: Action | None = None
    members: Reader | None = None
    """The lanes that must be here before it runs."""
    gate: Callable[[Machine, Array], Array] | None = None
    """Gives those of the threads that may run it now, and parks the others."""
    target: int | None = None
    """Where a branch goes. Leaving the kernel is a branch past its last step."""
    jump: control.Jump | None = None
    parks: bool = False
    registers: tuple[str, ...] = ()
    """Those that no wgmma may own while it runs."""
    is_move: bool = False


@dataclass(frozen=True)
class Code:
    program: Program
    steps: list[Step]
    plain: list[Action | None]
    """The action of each step that needs nothing else done, and None past the last step."""
    joins: frozenset[int]
    """The steps at which threads that took different paths may meet again."""
    polls: frozenset[int]
    """The branches that close a loop in which a thread may wait for another's write."""
    cell: int
    """The bytes of the narrowest store to shared memory."""
    registers: dict[str, Array]


@lru_cache(maxsize=64)
def decode(ptx: str, kernel: str | None) -> Code:
    """Every instruction is checked here, so an unknown one is refused before anything runs."""
    program = parse(ptx, kernel)
    forms = [Form(instruction, program) for instruction in program.instructions]
    _relax_guesses(forms)
    has_wgmma = "wgmma" in ptx
    steps = []
    for form in forms:
        try:
            steps.append(_step(form, has_wgmma))
        except PtxError:
            raise
        except (ValueError, LookupError, TypeError, StopIteration) as error:
            raise form.unknown("its types or operands are not a form that is known") from error
    plain = [None if s.guard or s.members or s.gate or s.parks else s.action for s in steps]
    joins = frozenset(program.labels.values())
    cell = min([16, *filter(None, map(transfers.shared_store_width, forms))])
    polls = _polls(forms, steps)
    return Code(program, steps, [*plain, None], joins, polls, cell, blank_registers(program))


def _relax_guesses(forms: list[Form]) -> None:
    """A plain load of the value that a compare-and-swap expects is only a guess, and no race."""

    def named(form: Form, operand: int) -> set[str]:
        return set(form.registers(form.operands[operand]))

    expected = {name for form in forms if "cas" in form.modifiers for name in named(form, 2)}
    moves = [form for form in forms if form.name in ("mov", "cvt")] if expected else []
    while more := {n for f in moves if named(f, 0) & expected for n in named(f, 1)} - expected:
        expected |= more
    for i, form in enumerate(forms if expected else ()):
        if form.name == "ld" and "param" not in form.modifiers and named(form, 0) & expected:
            opcode = form.instruction.opcode.replace(".volatile", "") + ".gpu"
            forms[i] = Form(form.instruction._replace(opcode=opcode), form.program)


def _polls(forms: list[Form], steps: list[Step]) -> frozenset[int]:
    polls, last_look = set(), -1
    for i, (form, step) in enumerate(zip(forms, steps, strict=True)):
        if form.name == "call" or (form.name in ("ld", "atom") and semantics_of(form).scope):
            last_look = i
        if step.target is not None and step.target <= last_look:
            polls.add(i)
    return frozenset(polls)


def _step(form: Form, has_wgmma: bool) -> Step:
    name, program = form.name, form.program
    guard = form.reader(form.instruction.guard, "pred") if form.instruction.guard else None
    if name in ("bra", "exit") or (
        name == "ret" and form.instruction.function.name == program.name
    ):
        form.allow("uni")
        end = len(program.instructions)
        return Step(guard, target=form.label(form.operands[0]) if name == "bra" else end)
    if name in control.JUMPS and (name != "call" or form.registers(control.call_parts(form)[0])):
        form.allow("uni idx")
        return Step(guard, jump=control.JUMPS[name](form))
    action, members = _decoder(form)(form), None
    if name in _COLLECTIVE:
        members = form.reader(form.operands[-1] if name in _NAME_THEIR_LANES else "-1", "u32")
    watched = has_wgmma and name != "wgmma"
    registers = tuple(form.registers(" ".join(form.operands))) if watched else ()
    return Step(
        guard,
        action,
        members,
        mbarriers.gate(form),
        parks=name in ("bar", "barrier"),
        registers=registers,
        is_move=name == "mov" and len(registers) == 2 and "{" not in "".join(form.operands),
    )


def _decoder(form: Form) -> Decoder:
    if form.name in floats.DECODERS and not FLOAT_TYPES.isdisjoint(form.types):
        return floats.DECODERS[form.name]
    if form.name == "cp" and "bulk" in form.modifiers:
        return bulk.bulk_copy
    if form.name not in _DECODERS:
        raise form.unknown(f"it does not know the instruction {form.name}")
    return _DECODERS[form.name]

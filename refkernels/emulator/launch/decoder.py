"""Turns a kernel's instructions into steps that the machine can run, once for each PTX text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pkgutil import iter_modules
from typing import NamedTuple

from refkernels.emulator import instructions
from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import PtxError
from refkernels.emulator.instructions import control, floats, mbarriers, transfers, warpgroup
from refkernels.emulator.instructions.handlers import Decoder
from refkernels.emulator.instructions.warp import Exchange
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form, Reader
from refkernels.emulator.ptx.parser import Program, parse
from refkernels.emulator.ptx.semantics import semantics_of

_DECODERS: dict[str, Decoder] = {}
"""Every module's handlers, by the words that an opcode starts with. The longest match counts."""
for _module in iter_modules(instructions.__path__, f"{instructions.__name__}."):
    _DECODERS |= getattr(import_module(_module.name), "DECODERS", {})


class Step(NamedTuple):
    guard: Reader | None = None
    action: Action | None = None
    members: Reader | None = None
    """The lanes that must be here before the step runs."""
    gate: Callable[[Machine, Array], Array] | None = None
    """Parks and returns the threads that may not run the step yet."""
    target: int | None = None
    """Where a branch goes. Leaving the kernel is a branch past its last step."""
    jump: control.Jump | None = None
    parks: bool = False
    uniform: bool = False
    """True for `.aligned` and `.uni`, whose guard must be the same in a whole warp."""
    registers: tuple[str, ...] = ()
    """The registers that the step names, which no wgmma may own while it runs."""
    needs_fence: tuple[str, ...] = ()
    """The registers that a wgmma may use only past a `wgmma.fence` after this step."""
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


@lru_cache(maxsize=64)
def decode(ptx: str, kernel: str | None) -> Code:
    """Decode a kernel before anything runs. One error names every instruction that is unknown."""
    program = parse(ptx, kernel)
    forms = [Form(instruction, program) for instruction in program.instructions]
    _relax_guesses(forms)
    of_wgmmas = {name for form in forms for name in warpgroup.find_operands(form)}
    steps: list[Step] = []
    errors: dict[str, PtxError] = {}
    for form in forms:
        try:
            steps.append(_make_step(form, of_wgmmas))
        except (ValueError, LookupError, TypeError, StopIteration) as error:
            vague = form.unknown("its types or operands are not a form that is known")
            refusal = error if isinstance(error, PtxError) else vague
            errors.setdefault(form.instruction.opcode + str(refusal).rpartition(": ")[2], refusal)
    if errors:
        raise PtxError("\n".join(map(str, errors.values())))
    plain = [None if s.guard or s.members or s.gate or s.needs_fence else s.action for s in steps]
    joins = frozenset(program.labels.values())
    cell = min([16, *filter(None, map(transfers.shared_store_width, forms))])
    return Code(program, steps, [*plain, None], joins, _find_polls(forms, steps), cell)


def _relax_guesses(forms: list[Form]) -> None:
    """A plain load of the value that a compare-and-swap expects is only a guess, and no race."""

    def list_names(form: Form, operand: int) -> set[str]:
        return set(form.registers(form.operands[operand]))

    expected = {name for form in forms if "cas" in form.modifiers for name in list_names(form, 2)}
    moves = [form for form in forms if form.name in ("mov", "cvt")] if expected else []
    sources = expected
    while sources:
        into = [form for form in moves if list_names(form, 0) & sources]
        sources = {name for form in into for name in list_names(form, 1)} - expected
        expected |= sources
    for i, form in enumerate(forms if expected else ()):
        if form.name == "ld" and "param" not in form.modifiers and list_names(form, 0) & expected:
            opcode = form.instruction.opcode.replace(".volatile", "") + ".gpu"
            forms[i] = Form(form.instruction._replace(opcode=opcode), form.program)


def _find_polls(forms: list[Form], steps: list[Step]) -> frozenset[int]:
    polls, last_look = set(), -1
    for i, (form, step) in enumerate(zip(forms, steps, strict=True)):
        if form.name == "call" or (form.name in ("ld", "atom") and semantics_of(form).scope):
            last_look = i
        if step.target is not None and step.target <= last_look:
            polls.add(i)
    return frozenset(polls)


def _make_step(form: Form, of_wgmmas: set[str]) -> Step:
    name, program = form.name, form.program
    guard = form.reader(form.instruction.guard, "pred") if form.instruction.guard else None
    uniform = form.is_aligned or (name != "vote" and "uni" in form.modifiers)
    if name in ("bra", "exit") or (
        name == "ret" and form.instruction.function.name == program.name
    ):
        form.allow("uni")
        end = len(program.instructions)
        target = form.label(form.operands[0]) if name == "bra" else end
        return Step(guard, target=target, uniform=uniform)
    if name in control.JUMPS and (name != "call" or form.registers(control.split_call(form)[0])):
        form.allow("uni idx")
        return Step(guard, jump=control.JUMPS[name](form), uniform=uniform)
    action = _find_decoder(form)(form)
    members = form.reader("-1", "u32") if form.is_aligned else None
    watched = of_wgmmas and name != "wgmma"
    registers = tuple(form.registers(" ".join(form.operands))) if watched else ()
    is_move = name == "mov" and len(registers) == 2 and "{" not in "".join(form.operands)
    return Step(
        guard,
        action,
        action.members if isinstance(action, Exchange) else members,
        mbarriers.make_gate(form),
        parks=name in ("bar", "barrier") and "warp" not in form.modifiers,
        uniform=uniform,
        registers=registers,
        needs_fence=() if is_move else tuple(of_wgmmas.intersection(registers)),
        is_move=is_move,
    )


def _find_decoder(form: Form) -> Decoder:
    if form.name in floats.ON_FLOATS and not floats.FLOAT_TYPES.isdisjoint(form.types):
        return floats.ON_FLOATS[form.name]
    start = form.instruction.opcode
    while start and start not in _DECODERS:
        start = start.rpartition(".")[0]
    if not start:
        raise form.unknown("it does not know this instruction")
    return _DECODERS[start]

"""Calls, returns and branches through a table. A `Jump` returns each thread's next step."""

from collections.abc import Callable
from itertools import compress

import numpy as np

from refkernels.emulator.arrays import Array, distinct
from refkernels.emulator.faults import Violation, refuse
from refkernels.emulator.machine import Machine
from refkernels.emulator.memory.arguments import place_symbols
from refkernels.emulator.ptx.operands import Form
from refkernels.emulator.ptx.types import RAW_TYPES

Jump = Callable[[Machine, Array], Array]


def split_call(form: Form) -> tuple[str, list[str]]:
    """A call's callee, and its results followed by its arguments."""
    lists = [operand[1:-1] for operand in form.operands if operand[0] == "("]
    callee = next(operand for operand in form.operands if operand[0] != "(")
    return callee, [name.strip("{}") for names in lists for name in names.split(",") if name]


def _call(form: Form) -> Jump:
    callee, names = split_call(form)
    address, arguments = form.reader(callee, "s64"), [form.reader(name, "s64") for name in names]
    program, scope, caller = form.program, form.instruction.scope, form.instruction.function
    on_stack = {*caller.frame, *compress(caller.parameters, caller.in_memory)}
    in_memory = [scope[name] in on_stack for name in names]
    if callee in program.functions and program.functions[callee].in_memory != in_memory:
        raise form.unknown("it needs a .param for each .param, and a register for each .reg")
    addresses_of = place_symbols(program.symbols)
    functions = {
        addresses_of[function.name]: function
        for function in program.functions.values()
        if function.in_memory == in_memory and function.name != program.name
    }

    def jump(m: Machine, calling: Array) -> Array:
        addresses, given = np.broadcast_to(address(m), m.size), [read(m) for read in arguments]
        targets = np.zeros(m.size, np.int64)
        for each in distinct(addresses[calling]):
            some = calling & (addresses == each)
            if each not in functions:
                detail = f"calls {each:#x}, which is no function of that type"
                raise Violation("out-of-bounds", int(some.argmax()), detail)
            m.calls.enter(functions[each], some, given)
            targets[some] = functions[each].start
        return targets

    return jump


def _return(form: Form) -> Jump:
    function, program = form.instruction.function, form.program

    def jump(m: Machine, leaving: Array) -> Array:
        results = {place: m.registers[name] for place, name in function.results.items()}
        targets = m.calls.leave(function, leaving)
        for target in distinct(targets[leaving]) if results else ():
            call = Form(program.instructions[target - 1], program)
            for place, value in results.items():
                bits = program.register_bits[function.results[place]]
                write = call.writer(split_call(call)[1][place], f"b{bits}" if bits > 1 else "pred")
                write(m, leaving & (targets == target), value.view(RAW_TYPES[bits]))
        return targets

    return jump


def _branch_by_index(form: Form) -> Jump:
    index = form.reader(form.operands[0], "u32")
    labels = form.program.branch_tables[form.instruction.scope[form.operands[1]]]
    targets = np.array([form.label(label) for label in labels])

    def jump(m: Machine, branching: Array) -> Array:
        chosen = np.broadcast_to(index(m), m.size)
        detail = f"branches to entry {{}} of a table of {len(targets)}"
        refuse("out-of-bounds", branching & (chosen >= len(targets)), m.everyone, detail, chosen)
        return targets.take(chosen, mode="clip")

    return jump


JUMPS: dict[str, Callable[[Form], Jump]] = {"call": _call, "ret": _return, "brx": _branch_by_index}

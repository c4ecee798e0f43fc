"""Calls, returns and branches through a table. Each gives every thread's next instruction.

A function has one set of registers. A thread that enters it again keeps the outer call's aside.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from refkernels.emulator.faults import Violation
from refkernels.emulator.memory import WINDOWS, refuse
from refkernels.emulator.operands import Array, Form, distinct
from refkernels.emulator.parser import Function

if TYPE_CHECKING:
    from refkernels.emulator.machine import Machine

Jump = Callable[["Machine", Array], Array]
FUNCTIONS = 4 << 36
"""A function's address is this plus its first instruction."""
_MOST_DEPTH = 256


class Calls:
    """Every thread's stack of calls."""

    def __init__(self, machine: Machine, kernel: Function) -> None:
        self._m = machine
        self._depths: dict[Function, Array] = {}
        self._returns: dict[tuple[Function, int], Array] = {}
        """For each function and depth of its recursion: the instruction after, and the old top."""
        self._kept: dict[tuple[Function, int], dict[str, Array]] = {}
        self._top = np.zeros(machine.size, np.int64)
        if kernel.frame:
            self._push(kernel, np.ones(machine.size, bool), {})

    def enter(self, function: Function, calling: Array, arguments: list[Array]) -> None:
        m = self._m
        depths = self._depths.setdefault(function, np.zeros(m.size, np.int64))
        for depth in distinct(depths[calling]):
            some, key = calling & (depths == depth), (function, depth)
            if depth == _MOST_DEPTH:
                detail = f"overflows its stack, {depth} calls deep in {function.name}"
                raise Violation("out-of-bounds", int(some.argmax()), detail)
            returns = self._returns.setdefault(key, np.zeros((2, m.size), np.int64))
            returns[0, some], returns[1, some] = m.pc + 1, self._top[some]
            if depth:
                current = {name: m.registers[name] for name in function.registers}
                _copy(current, self._kept.setdefault(key, current), some)
        depths += calling
        self._push(function, calling, dict(zip(function.parameters, arguments, strict=True)))

    def leave(self, function: Function, leaving: Array) -> Array:
        depths, targets = self._depths[function], np.zeros(self._m.size, np.int64)
        depths -= leaving
        for depth in distinct(depths[leaving]):
            some = leaving & (depths == depth)
            targets[some], self._top[some] = self._returns[function, depth][:, some]
            if depth:
                _copy(self._kept[function, depth], self._m.registers, some)
        return targets

    def _push(self, function: Function, some: Array, arguments: dict[str, Array]) -> None:
        base = self._top + -self._top % 16
        places = {name: WINDOWS["local"] + base + at for name, at in function.frame.items()}
        _copy(places | arguments, self._m.registers, some)
        self._top = np.where(some, base + function.frame_size, self._top)
        self._m.local.reserve(int(self._top.max()))


def _copy(source: dict[str, Array], target: dict[str, Array], some: Array) -> None:
    for name, value in source.items():
        if value is not target[name]:
            target[name] = np.where(some, value, target[name].view(value.dtype))


def call_parts(form: Form) -> tuple[str, list[str]]:
    """What a call names, and its result and arguments."""
    lists = [operand[1:-1] for operand in form.operands if operand[0] == "("]
    callee = next(operand for operand in form.operands if operand[0] != "(")
    return callee, [name for names in lists for name in names.split(",") if name]


def _call(form: Form) -> Jump:
    callee, names = call_parts(form)
    address, arguments = form.reader(callee, "s64"), [form.reader(name, "s64") for name in names]
    functions = {
        FUNCTIONS + function.start: function
        for function in form.program.functions.values()
        if len(function.parameters) == len(names) and function.name != form.program.name
    }

    def jump(m: Machine, calling: Array) -> Array:
        addresses, given = np.broadcast_to(address(m), m.size), [read(m) for read in arguments]
        for each in distinct(addresses[calling]):
            some = calling & (addresses == each)
            if each not in functions:
                detail = f"calls {each:#x}, which is no function of that type"
                raise Violation("out-of-bounds", int(some.argmax()), detail)
            m.calls.enter(functions[each], some, given)
        return np.asarray(addresses - FUNCTIONS)

    return jump


def _return(form: Form) -> Jump:
    return lambda m, leaving: m.calls.leave(form.instruction.function, leaving)


def _branch_by_index(form: Form) -> Jump:
    index = form.reader(form.operands[0], "u32")
    labels = form.program.branch_tables[form.instruction.scope[form.operands[1]]]
    targets = np.array([form.label(label) for label in labels])

    def jump(m: Machine, branching: Array) -> Array:
        chosen = np.broadcast_to(index(m), m.size)
        detail = f"branches to entry {{}} of a table of {len(targets)}"
        refuse("out-of-bounds", branching & (chosen >= len(targets)), m.everyone, chosen, detail)
        return targets.take(chosen, mode="clip")

    return jump


JUMPS: dict[str, Callable[[Form], Jump]] = {"call": _call, "ret": _return, "brx": _branch_by_index}

"""Each thread's local memory and its stack of calls.

A function has one set of registers. A thread that enters it again saves those of the outer call.
"""

import numpy as np

from refkernels.emulator.arrays import Array, ballot, distinct, find_alike
from refkernels.emulator.faults import Violation, refuse
from refkernels.emulator.memory.addresses import WINDOWS, check_alignment, items
from refkernels.emulator.ptx.parser import Function
from refkernels.emulator.ptx.threads import Threads
from refkernels.emulator.ptx.types import RAW_TYPES

_MOST_DEPTH = 256


class LocalMemory:
    """Each thread's own stack. An address may be generic or local."""

    def __init__(self, threads: int) -> None:
        self._size = 0
        self._stacks = np.zeros((threads, 0), np.uint8)

    def reserve(self, size: int) -> None:
        self._size = max(self._size, size)
        if size > self._stacks.shape[1]:
            more = max(size, 2 * self._stacks.shape[1]) - self._stacks.shape[1]
            self._stacks = np.pad(self._stacks, ((0, 0), (0, more)), constant_values=0xFF)

    def load(self, threads: Array, addresses: Array, width: int) -> Array:
        return items(self._stacks.ravel(), width)[self._locate(threads, addresses, width)]

    def store(self, threads: Array, addresses: Array, data: Array) -> None:
        width = data.itemsize
        items(self._stacks.ravel(), width)[self._locate(threads, addresses, width)] = data

    def _locate(self, threads: Array, addresses: Array, width: int) -> Array:
        offsets = addresses.astype(np.int32)
        if offsets.view(np.uint32).max() > self._size - width:
            outside = (offsets < 0) | (offsets > self._size - width)
            detail = f"accesses {width} bytes at byte {{}} of {self._size} in its local memory"
            refuse("out-of-bounds", outside, threads, detail, offsets)
        check_alignment(threads, offsets, width)
        return np.asarray(threads * self._stacks.shape[1] + offsets)


class Calls:
    """Every thread's stack of calls."""

    def __init__(self, machine: Threads, local: LocalMemory, kernel: Function) -> None:
        self._m, self._local = machine, local
        self._depths: dict[Function, Array] = {}
        self._returns: dict[tuple[Function, int], Array] = {}
        """For each function and depth of its recursion: the next step, the old top and path."""
        self._kept: dict[tuple[Function, int], dict[str, Array]] = {}
        self._top, self.paths = np.zeros((2, machine.size), np.int64)
        """The end of each thread's frames, and a hash of the calls that it is in."""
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
            returns = self._returns.setdefault(key, np.zeros((3, m.size), np.int64))
            returns[0, some], returns[1:, some] = m.pc + 1, (self._top[some], self.paths[some])
            if depth:
                current = {name: m.registers[name] for name in function.registers}
                _copy(current, self._kept.setdefault(key, current), some)
        depths += calling
        self.paths[calling] = self.paths[calling] * 1_000_003 + m.pc + 1
        bits = m.launch.program.register_bits
        given = zip(function.parameters, arguments, strict=True)
        self._push(function, calling, {name: a.astype(RAW_TYPES[bits[name]]) for name, a in given})

    def leave(self, function: Function, leaving: Array) -> Array:
        depths, targets = self._depths[function], np.zeros(self._m.size, np.int64)
        depths -= leaving
        for depth in distinct(depths[leaving]):
            some = leaving & (depths == depth)
            targets[some], self._top[some], self.paths[some] = self._returns[function, depth][
                :, some
            ]
            if depth:
                _copy(self._kept[function, depth], self._m.registers, some)
        return targets

    def check_together(self, active: Array) -> None:
        """The lanes at an aligned instruction must have come there by the same calls."""
        if self._depths:
            apart = active & (ballot(active) & ~find_alike(self.paths) != 0)
            detail = "must run this with its whole warp, but other lanes came by another call"
            refuse("undefined", apart, self._m.everyone, detail)

    def _push(self, function: Function, some: Array, arguments: dict[str, Array]) -> None:
        base = self._top + -self._top % 16
        places = {name: WINDOWS["local"] + base + at for name, at in function.frame.items()}
        _copy(places | arguments, self._m.registers, some)
        self._top = np.where(some, base + function.frame_size, self._top)
        self._local.reserve(int(self._top.max()))


def _copy(source: dict[str, Array], target: dict[str, Array], some: Array) -> None:
    for name, value in source.items():
        if value is not target[name]:
            target[name] = np.where(some, value, target[name].view(value.dtype))

"""The rules that bind the four warps of a warpgroup, for `wgmma` and `setmaxnreg`."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from refkernels.emulator.arrays import LANES, Array
from refkernels.emulator.faults import Violation, refuse
from refkernels.emulator.ptx.threads import Threads
from refkernels.emulator.sync.clocks import Clocks

_WARPS = 4


class _Use(NamedTuple):
    """Some threads' use of registers that a wgmma also names, since their last `wgmma.fence`."""

    threads: Array
    registers: set[str]
    shape: str
    """The shape, if the registers were a wgmma's sums."""


class Warpgroups:
    """No warp waits for the others here. Each is compared with the first to get as far."""

    def __init__(self, machine: Threads, clocks: Clocks) -> None:
        self._m, self._clocks = machine, clocks
        self._logs: dict[int, list[tuple[object, int]]] = {}
        """By a warpgroup's first warp: each instruction that it ran, and where."""
        self._followed = [0] * (machine.size // LANES)
        self._fenced = np.zeros(machine.size, bool)
        self._uses: list[_Use] = []
        self._budgets: dict[int, list[tuple[int, int]]] = {}
        """By warp: each register count that it set, and when."""

    def agree(self, warp: int, instruction: object) -> None:
        """Check that a warp runs the instruction that the others ran at this point."""
        log = self._logs.setdefault(self._find_group(warp).start, [])
        if self._followed[warp] == len(log):
            log.append((instruction, self._m.pc))
        if log[self._followed[warp]][0] != instruction:
            detail = "runs another instruction, or gives another descriptor, than its warpgroup"
            raise Violation("undefined", warp * LANES, detail)
        self._followed[warp] += 1

    def check_exit(self) -> None:
        for first, log in self._logs.items():
            group = self._find_group(first)
            done = min(self._followed[warp] for warp in group) if len(group) == _WARPS else 0
            if done < len(log):
                detail = "is in a warpgroup whose four warps do not all run this instruction"
                raise Violation("undefined", first * LANES, detail, log[done][1])

    def fence(self, running: Array) -> None:
        self._fenced |= running
        uses = (use._replace(threads=use.threads & ~running) for use in self._uses)
        self._uses = [use for use in uses if use.threads.any()]

    def note_use(self, running: Array, registers: Iterable[str], shape: str = "") -> None:
        if not self._uses or self._uses[-1].threads is not running or self._uses[-1].shape != shape:
            self._uses.append(_Use(running, set(), shape))
        self._uses[-1].registers.update(registers)

    def check_fenced(self, running: Array, registers: list[str], shape: str) -> None:
        """A fence must precede the first wgmma, and follow any other use of a wgmma's registers."""
        threads = self._m.everyone
        detail = "runs wgmma with no wgmma.fence"
        refuse("async", running & ~self._fenced, threads, f"{detail} before it")
        for use in self._uses:
            if use.shape != shape and (names := use.registers.intersection(registers)):
                since = f"{detail} since it used {min(names).partition('@')[0]}"
                refuse("async", running & use.threads, threads, since)

    def set_budget(self, warp: int, count: int, grows: bool) -> None:
        """`setmaxnreg`. The count at the start is known only from a `.maxnreg` directive."""
        self.agree(warp, (count, grows))
        m, budgets = self._m, self._budgets.setdefault(warp, [])
        at_start = m.launch.program.directives.get("maxnreg", [count])[0]
        before = budgets[-1][0] if budgets else at_start
        if count != before and grows != (count > before):
            detail = f"asks to {'raise' if grows else 'lower'} its {before} registers to {count}"
            raise Violation("undefined", warp * LANES, detail)
        for other in self._find_group(warp) if budgets else ():
            earlier = self._budgets.get(other, [])[len(budgets) - 1 :]
            leaders = np.array([warp * LANES]), np.array([other * LANES])
            if not earlier or not self._clocks.has_passed(*leaders, earlier[0][1])[0]:
                detail = "runs setmaxnreg again, with no barrier for its warpgroup in between"
                raise Violation("undefined", warp * LANES, detail)
        budgets.append((count, m.now))

    def _find_group(self, warp: int) -> range:
        per_block = self._m.per_block // LANES
        first = warp - warp % per_block % _WARPS
        return range(first, min(first + _WARPS, (warp // per_block + 1) * per_block))

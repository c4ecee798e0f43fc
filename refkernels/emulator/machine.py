"""Runs some clusters of a launch together, with every thread as one entry of an array."""

from dataclasses import dataclass
from math import prod

import numpy as np

from refkernels.emulator.arguments import Bound
from refkernels.emulator.barriers import POLLING, RUNNING, Barriers
from refkernels.emulator.decoder import Code, Step
from refkernels.emulator.faults import KernelFault, Violation
from refkernels.emulator.in_flight import InFlight
from refkernels.emulator.instructions.control import Calls
from refkernels.emulator.instructions.warp import LANES
from refkernels.emulator.instructions.wmma import Fragments
from refkernels.emulator.mbarriers import Mbarriers
from refkernels.emulator.memory import GlobalMemory, LocalMemory
from refkernels.emulator.operands import Array, Mask
from refkernels.emulator.ordering import Clocks
from refkernels.emulator.report import Report
from refkernels.emulator.shared_addresses import RANK_SHIFT
from refkernels.emulator.shared_memory import SharedMemory
from refkernels.emulator.signals import Signals
from refkernels.emulator.special_registers import Registers

_GAP = 1024
"""Shared arrays lie this far from address 0 and one another, so that a stray access shows."""


@dataclass(frozen=True)
class Launch:
    code: Code
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: int
    shared_mem: int
    bound: Bound
    grid_barrier: int
    """The address of a cooperative launch's barrier, or 0."""
    max_steps: int
    one_warp_at_a_time: bool
    unfenced_copies: bool
    repeated_stores: bool

    @property
    def total_shared(self) -> int:
        return self.shared_mem + sum(variable.size for variable in self.code.program.shared)

    @property
    def per_block(self) -> int:
        """A block's threads, in whole warps."""
        return -(-prod(self.block) // LANES) * LANES


class Machine:
    """Each thread has its own program counter. Those at the lowest one that are not parked run."""

    launch: Launch
    everyone: Array
    per_block: int
    cluster: int

    def __init__(
        self,
        launch: Launch,
        block_ids: Array,
        junk: dict[str, bytes],
        signals: Signals,
        report: Report,
    ) -> None:
        self.launch, self.block_ids, self.report = launch, block_ids, report
        self.blocks, self.cluster = len(block_ids), launch.cluster
        self.per_block = launch.per_block
        self.signals, self.first = signals, len(signals.block_ids) * self.per_block
        signals.block_ids += block_ids.tolist()
        self._junk = junk
        self._suspects: dict[str, KernelFault] = {}
        self.per_cluster = self.per_block * self.cluster
        self.size = self.blocks * self.per_block
        self.everyone = np.arange(self.size)
        self.alive = self.everyone % self.per_block < prod(launch.block)
        self._living = np.flatnonzero(self.alive)
        kernel = launch.code.program.functions[launch.code.program.name]
        self.pcs = np.full(self.size, kernel.start)
        self.pc, self.now = 0, signals.now
        self.registers = Registers(self, launch.code.registers)
        self.registers |= {name: np.array([at]) for name, at in launch.bound.symbols.items()}
        self.clocks = Clocks(self.size, self.first, signals)
        self.memory = GlobalMemory(self, launch.bound.buffers)
        self.barriers = Barriers(self)
        self.shared = SharedMemory(
            self, self._place_shared(), launch.code.cell, junk["uninitialized"]
        )
        self.mbarriers = Mbarriers(self)
        self.wgmmas, self.stores = InFlight(self, "wgmma"), InFlight(self, "TMA store")
        self.fragments = Fragments()
        self.local = LocalMemory(self.size)
        self.calls = Calls(self, kernel)

    def threads(self, mask: Mask) -> Array:
        return self._living if mask is None else mask.nonzero()[0]

    def of(self, threads: Array, register: Array) -> Array:
        """These threads' entries of a register."""
        if len(register) == 1:
            return register.repeat(threads.size).reshape(threads.shape)
        return (
            register if threads is self._living and len(threads) == self.size else register[threads]
        )

    def spread(self, threads: Array, values: Array) -> Array:
        """Some threads' values as an entry for every thread. The others' are zero."""
        if len(threads) == self.size:
            return values
        entries = np.zeros((self.size, *values.shape[1:]), values.dtype)
        entries[threads] = values
        return entries

    def place(self, thread: int) -> tuple[int, int]:
        """A thread's block in the grid, and its index in that block."""
        return int(self.block_ids[thread // self.per_block]), int(thread % self.per_block)

    def fault(self, violation: Violation) -> KernelFault:
        instructions = self.launch.code.program.instructions
        pc = self.pc if violation.pc is None else violation.pc
        line = instructions[min(pc, len(instructions) - 1)].line
        return KernelFault(violation.kind, violation.detail, *self.place(violation.thread), line)

    def suspect(self, kind: str, thread: int, detail: str) -> Array:
        """Note a read of a value that nothing defines, and give the bytes that stand for it."""
        if kind not in self._suspects:
            self._suspects[kind] = self.fault(Violation(kind, thread, detail))
        return np.frombuffer(self._junk[kind], np.uint8)

    def run(self) -> dict[str, KernelFault]:
        """Returns the first such read of each kind, which may yet be harmless."""
        try:
            while len(self._living):
                ready = self._ready()
                if self.launch.one_warp_at_a_time:
                    ready[: np.flatnonzero(ready)[-1] // LANES * LANES] = False
                self.pc = int(self.pcs[ready].min())
                self._run_straight(ready & (self.pcs == self.pc))
            self.shared.check_exit()
        except Violation as violation:
            raise self.fault(violation) from None
        self.signals.now = self.now
        return self._suspects

    def _ready(self) -> Array:
        waiting = self.barriers.waiting
        ready: Array = self.alive & (waiting == RUNNING)
        if self.launch.one_warp_at_a_time or not ready.any():
            self.barriers.release()
            if not (waiting[self.alive] == RUNNING).any():
                waiting[waiting == POLLING] = RUNNING
            ready = self.alive & (waiting == RUNNING)
            if not ready.any():
                thread = int(self.alive.argmax())
                pc = int(self.pcs[thread]) - self.barriers.has_passed(thread)
                raise Violation("deadlock", thread, self.barriers.describe(thread), pc)
        if self.now - self.signals.now > self.launch.max_steps:
            thread = int(ready.argmax())
            detail = f"is still running after max_steps={self.launch.max_steps} instructions"
            raise Violation("deadlock", thread, detail, int(self.pcs[thread]))
        return ready

    def _mask(self, running: Array) -> Mask:
        return None if np.count_nonzero(running) == len(self._living) else running

    def _run_straight(self, running: Array) -> None:
        """Run these threads until they part, park, or reach a place where others may join."""
        code, mask, owner = self.launch.code, self._mask(running), self.wgmmas
        while self.pc < len(code.steps):
            self.now += 1
            step = code.steps[self.pc]
            if (action := code.plain[self.pc]) and not owner.registers:
                action(self, mask)
            else:
                if step.members and mask is not None:
                    mask = running = self.barriers.gather_warps(running, step.members(self))
                if step.gate:
                    running = step.gate(self, running)
                    mask = self._mask(running)
                if (step.members or step.gate) and not running.any():
                    return
                active = running & step.guard(self) if step.guard else running
                if step.guard and not np.count_nonzero(active):
                    pass
                elif step.action:
                    if owner.registers:
                        owner.touch(step.registers, step.is_move, active)
                    step.action(self, self._mask(active) if step.guard else mask)
                else:
                    self._branch(step, running, active)
                    return
            self.pc += 1
            if step.parks or (mask is not None and self.pc in code.joins):
                break
        self.pcs[running] = self.pc
        if self.pc == len(code.steps):
            self._retire()

    def _branch(self, step: Step, running: Array, active: Array) -> None:
        code = self.launch.code
        self.pcs[running] = self.pc + 1
        self.pcs[active] = step.jump(self, active)[active] if step.jump else step.target
        if self.pc in code.polls:  # let the threads run that these may be waiting for
            self.barriers.waiting[active] = POLLING
        if len(code.steps) in (step.target, self.pc + 1):
            self._retire()

    def _retire(self) -> None:
        inside = self.pcs < len(self.launch.code.steps)
        self.alive &= inside | (self.barriers.waiting != RUNNING)
        self._living = np.flatnonzero(self.alive)

    def _place_shared(self) -> tuple[tuple[int, int], ...]:
        """Give each shared array its address, and return the `(start, end)` of each."""
        regions: dict[str, tuple[int, int]] = {}
        end = 0
        for variable in self.launch.code.program.shared:
            region = variable.name if variable.size else "dynamic"  # all `extern` arrays are one
            if region not in regions:
                start = (-(-end // _GAP) + 1) * _GAP
                end = start + (variable.size or self.launch.shared_mem)
                regions[region] = start, end
            own = self.registers["%cluster_ctarank"] << RANK_SHIFT
            self.registers[variable.name] = own | regions[region][0]
        return tuple(regions.values())

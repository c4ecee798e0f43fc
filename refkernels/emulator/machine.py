"""Runs some clusters of a launch together, with every thread as one entry of an array."""

from dataclasses import dataclass
from math import prod

import numpy as np

from refkernels.emulator.barriers import POLLING, RUNNING, Barriers
from refkernels.emulator.decoder import Code
from refkernels.emulator.faults import KernelFault, Violation
from refkernels.emulator.in_flight import InFlight
from refkernels.emulator.mbarriers import Mbarriers
from refkernels.emulator.memory import Buffer, GlobalMemory, LocalMemory
from refkernels.emulator.operands import Array, Mask, blank_registers
from refkernels.emulator.ordering import Clocks
from refkernels.emulator.report import Report
from refkernels.emulator.shared_memory import RANK_SHIFT, SharedMemory
from refkernels.emulator.signals import Signals
from refkernels.emulator.tensor_map import TensorMap
from refkernels.emulator.warp import LANES
from refkernels.emulator.wmma import Fragments

PARAMETER_PITCH = 4096
_GAP = 1024
"""Shared arrays lie this far from address 0 and one another, so that a stray access shows."""


@dataclass(frozen=True)
class Launch:
    code: Code
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: int
    shared_mem: int
    parameters: dict[str, bytes]
    buffers: list[Buffer]
    tensor_maps: dict[int, tuple[TensorMap, int]]
    """Each with its array's pointer, by the address of its parameter."""
    max_steps: int
    one_warp_at_a_time: bool
    unfenced_copies: bool

    @property
    def per_block(self) -> int:
        """A block's threads, in whole warps."""
        return -(-prod(self.block) // LANES) * LANES


class Machine:
    """Each thread has its own program counter. Those at the lowest one that are not parked run."""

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
        self.alive = np.arange(self.size) % self.per_block < prod(launch.block)
        self.pcs = np.zeros(self.size, np.intp)
        self.pc, self.now = 0, signals.now
        self.registers = blank_registers(launch.code.program)
        self._set_special_registers()
        self.clocks = Clocks(self.size, self.first, signals)
        self.memory = GlobalMemory(self, launch.buffers)
        self.barriers = Barriers(self)
        self.shared = SharedMemory(
            self, self._place_shared(), launch.code.cell, junk["uninitialized"]
        )
        self.mbarriers = Mbarriers(self)
        self.wgmmas, self.stores = InFlight(self, "wgmma"), InFlight(self, "TMA store")
        self.fragments = Fragments()
        self.local = LocalMemory(self.size, self._place_local())

    def threads(self, mask: Mask) -> Array:
        return np.flatnonzero(self.alive if mask is None else mask)

    def of(self, threads: Array, register: Array) -> Array:
        """These threads' entries of a register."""
        entries: Array = np.broadcast_to(register, self.size)[threads]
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
            while self.alive.any():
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
        if self.launch.one_warp_at_a_time or (self.barriers.waiting[self.alive] != RUNNING).all():
            self.barriers.release()
            if not (self.barriers.waiting[self.alive] == RUNNING).any():
                self.barriers.waiting[self.barriers.waiting == POLLING] = RUNNING
        ready: Array = self.alive & (self.barriers.waiting == RUNNING)
        if not ready.any():
            thread = int(self.alive.argmax())
            pc = int(self.pcs[thread]) - self.barriers.has_passed(thread)
            raise Violation("deadlock", thread, self.barriers.describe(thread), pc)
        if self.now - self.signals.now > self.launch.max_steps:
            thread = int(ready.argmax())
            detail = f"is still running after max_steps={self.launch.max_steps} instructions"
            raise Violation("deadlock", thread, detail, int(self.pcs[thread]))
        return ready

    def _run_straight(self, running: Array) -> None:
        """Run these threads until they branch, park, or reach a place where others may join."""
        code = self.launch.code
        mask: Mask = None if (running == self.alive).all() else running
        while self.pc < len(code.steps):
            step = code.steps[self.pc]
            self.now += 1
            if step.members and mask is not None:
                mask = running = self.barriers.gather_warps(running, step.members(self))
            if step.gate:
                running = step.gate(self, running)
                mask = None if (running == self.alive).all() else running
            if (step.members or step.gate) and not running.any():
                break
            active = running & step.guard(self) if step.guard else running
            if step.target is not None:
                self.pcs[running] = self.pc + 1
                self.pcs[active] = step.target
                if self.pc in code.polls:  # let the threads run that it may be waiting for
                    self.barriers.waiting[active] = POLLING
                break
            if self.wgmmas.registers:
                self.wgmmas.touch(step.registers, step.is_move, active)
            if step.action and ((mask is None and not step.guard) or active.any()):
                step.action(self, active if step.guard else mask)
            self.pc += 1
            if step.parks or (mask is not None and self.pc in code.joins):
                self.pcs[running] = self.pc
                break
        else:
            self.pcs[running] = self.pc
        self.alive &= (self.pcs < len(code.steps)) | (self.barriers.waiting != RUNNING)

    def _set_special_registers(self) -> None:
        threads = np.arange(self.size)
        blocks = self.block_ids[threads // self.per_block]
        lanes, (along, *across) = threads % LANES, self.launch.grid
        values = {
            "%laneid": lanes,
            "%warpid": threads % self.per_block // LANES,
            "%smid": threads // self.per_block,
            "%cluster_ctarank": blocks % self.cluster,
            "%cluster_nctarank": np.array([self.cluster]),
            "%dynamic_smem_size": np.array([self.launch.shared_mem]),
            "%lanemask_eq": 1 << lanes,
            "%lanemask_lt": (1 << lanes) - 1,
            "%lanemask_le": (2 << lanes) - 1,
            "%lanemask_gt": -(2 << lanes),
            "%lanemask_ge": -(1 << lanes),
        }
        for index, count, flat, extents in (
            ("tid", "ntid", threads % self.per_block, self.launch.block),
            ("ctaid", "nctaid", blocks, self.launch.grid),
            ("clusterid", "nclusterid", blocks // self.cluster, (along // self.cluster, *across)),
            ("cluster_ctaid", "cluster_nctaid", blocks, (self.cluster, 1, 1)),
        ):
            for i, axis in enumerate("xyz"):
                values[f"%{index}.{axis}"] = flat // prod(extents[:i]) % extents[i]
                values[f"%{count}.{axis}"] = np.array([extents[i]])
        for i, parameter in enumerate(self.launch.code.program.parameters):
            values[parameter.name] = np.array([PARAMETER_PITCH * i])
        self.registers |= {name: value.astype(np.uint32) for name, value in values.items()}

    def _place_shared(self) -> Array:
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
        return np.array(list(regions.values()), np.int64).reshape(-1, 2)

    def _place_local(self) -> int:
        end = 0
        for variable in self.launch.code.program.local:
            start = end + -end % variable.alignment
            self.registers[variable.name], end = np.array([start], np.uint64), start + variable.size
        return end

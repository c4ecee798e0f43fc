"""A launch: its program, grid and options, and the progress of a run through its blocks."""

from dataclasses import dataclass, field
from math import prod

from refkernels.emulator.arrays import LANES
from refkernels.emulator.faults import KernelFault
from refkernels.emulator.ptx.parser import Program
from refkernels.emulator.report import Report


@dataclass(frozen=True, kw_only=True)
class Launch:
    program: Program
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: int
    shared_mem: int
    cell: int
    """The bytes of the kernel's narrowest store to shared memory."""
    grid_barrier: int
    """The address of a cooperative launch's barrier, or 0."""
    max_steps: int
    one_warp_at_a_time: bool
    unfenced_copies: bool
    repeated_stores: bool
    dependent: bool

    @property
    def total_shared(self) -> int:
        return self.shared_mem + sum(variable.size for variable in self.program.shared)

    @property
    def per_block(self) -> int:
        """A block's threads, in whole warps."""
        return -(-prod(self.block) // LANES) * LANES


@dataclass
class Progress:
    """The state of one run of a launch that lasts from one batch of blocks to the next."""

    report: Report
    junk: dict[str, bytes]
    """By kind of fault, the bytes that stand for a value that nothing defines."""
    suspects: dict[str, KernelFault] = field(default_factory=dict)
    """By kind of fault, the first read of such a value. The read may yet be harmless."""
    block_ids: list[int] = field(default_factory=list)
    """The place in the grid of each block that has started."""
    now: int = 0
    has_waited: bool = False
    """Whether any thread has run `griddepcontrol.wait`."""

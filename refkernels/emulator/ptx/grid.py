"""A launch: the program, the shape of its grid, and the options that it runs under."""

from dataclasses import dataclass
from math import prod

from refkernels.emulator.arrays import LANES
from refkernels.emulator.ptx.parser import Program


@dataclass(frozen=True, kw_only=True)
class Launch:
    program: Program
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: int
    shared_mem: int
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

"""The counts that a launch returns."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Report:
    """Counts over the blocks that ran. None of them is a time."""

    blocks: int
    sectors_by_arg: list[int]
    """For each argument, the 32-byte sectors read, counted anew for each warp's instruction."""
    bank_conflicts: int = 0
    """Extra passes through shared memory, over all of its accesses."""
    bytes_in_flight: int = 0
    """The most bytes of a block's asynchronous copies that stayed in flight past a wait."""
    multiply_adds: int = 0
    """The sum of m * n * k over the tensor-core instructions that ran."""
    printed: str = field(default="", repr=False)
    """The text that `printf` wrote."""

    @property
    def sectors_read(self) -> int:
        """The sectors read from all of global memory."""
        return sum(self.sectors_by_arg)

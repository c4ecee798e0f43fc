"""The state that instructions act on: the threads, with their memories and barriers."""

from collections.abc import Callable

import numpy as np

from refkernels.emulator.arrays import Array, Mask
from refkernels.emulator.memory.arguments import Arguments
from refkernels.emulator.memory.global_memory import GlobalMemory
from refkernels.emulator.memory.in_flight import InFlight
from refkernels.emulator.memory.shared_addresses import RANK_SHIFT, Span
from refkernels.emulator.memory.shared_memory import SharedMemory
from refkernels.emulator.memory.stack import Calls, LocalMemory
from refkernels.emulator.ptx.grid import Launch, Progress
from refkernels.emulator.ptx.threads import Threads
from refkernels.emulator.sync.barriers import Barriers
from refkernels.emulator.sync.clocks import Clocks
from refkernels.emulator.sync.mbarriers import Mbarriers
from refkernels.emulator.sync.signals import Signals
from refkernels.emulator.sync.warpgroups import Warpgroups

_GAP = 1024
"""Shared arrays lie this far from address 0 and one another, so that a stray access shows."""


class Machine(Threads):
    """The state of some clusters of a launch that run together."""

    def __init__(
        self, launch: Launch, progress: Progress, ids: Array, arguments: Arguments, signals: Signals
    ) -> None:
        super().__init__(launch, progress, ids)
        self.arguments = arguments
        self.registers |= {name: np.array([at]) for name, at in arguments.symbols.items()}
        self.clocks = Clocks(self, signals)
        self.mbarriers = Mbarriers(self, self.clocks)
        self.barriers = Barriers(self, self.clocks, self.mbarriers)
        self.warpgroups = Warpgroups(self, self.clocks)
        self.memory = GlobalMemory(self, self.clocks, arguments.buffers)
        self.shared = SharedMemory(self, self.clocks, self._place_shared(), launch.cell)
        self.wgmmas = InFlight(self.shared, self.size, "wgmma")
        self.stores = InFlight(self.shared, self.size, "TMA store")
        self.local = LocalMemory(self.size)
        self.calls = Calls(self, self.local, launch.program.kernel)
        self.acquired_maps: dict[tuple[int, int], bytes] = {}
        """By block and address, the tensor map that a proxy fence last acquired."""
        self.fragments: dict[int, set[str]] = {}
        """The kinds that each `wmma` fragment was loaded as, by a hash of its contents."""

    def _place_shared(self) -> tuple[Span, ...]:
        """Give each shared array its address, and return the `(start, end)` of each."""
        regions: dict[str, Span] = {}
        end = 0
        for variable in self.launch.program.shared:
            region = variable.name if variable.size else "dynamic"  # all `extern` arrays are one
            if region not in regions:
                start = (-(-end // _GAP) + 1) * _GAP
                end = start + (variable.size or self.launch.shared_mem)
                regions[region] = start, end
            own = self.registers["%cluster_ctarank"] << RANK_SHIFT
            self.registers[variable.name] = own | regions[region][0]
        return tuple(regions.values())


Action = Callable[[Machine, Mask], None]
"""Runs one instruction for the threads of a mask."""

"""The threads' registers, with the special ones that tell a thread where it is."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from refkernels.emulator.arrays import LANES, Array
from refkernels.emulator.ptx.grid import Launch
from refkernels.emulator.ptx.types import RAW_TYPES

CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
"""The clock registers, which count instructions here."""


class Places(NamedTuple):
    """Where each of the running threads is."""

    launch: Launch
    threads: Array
    """Each thread's index in its block."""
    blocks: Array
    """Each thread's block's index in the grid."""

    @property
    def lanes(self) -> Array:
        return self.threads % LANES


def _axes(
    index: str, flat: Callable[[Places], Any], count: str, extents: Callable[[Places], Any]
) -> dict[str, Callable[[Places], Any]]:
    def along(i: int, axis: str) -> dict[str, Callable[[Places], Any]]:
        return {
            f"%{index}.{axis}": lambda at: flat(at) // prod(extents(at)[:i]) % extents(at)[i],
            f"%{count}.{axis}": lambda at: extents(at)[i],
        }

    return along(0, "x") | along(1, "y") | along(2, "z")


_VALUES: dict[str, Callable[[Places], Any]] = {
    **_axes("tid", lambda at: at.threads, "ntid", lambda at: at.launch.block),
    **_axes("ctaid", lambda at: at.blocks, "nctaid", lambda at: at.launch.grid),
    **_axes(
        "cluster_ctaid",
        lambda at: at.blocks,
        "cluster_nctaid",
        lambda at: (at.launch.cluster, 1, 1),
    ),
    **_axes(
        "clusterid",
        lambda at: at.blocks // at.launch.cluster,
        "nclusterid",
        lambda at: (at.launch.grid[0] // at.launch.cluster, *at.launch.grid[1:]),
    ),
    "%cluster_ctarank": lambda at: at.blocks % at.launch.cluster,
    "%cluster_nctarank": lambda at: at.launch.cluster,
    "%is_explicit_cluster": lambda at: "reqnctapercluster" in at.launch.program.directives,
    "%laneid": lambda at: at.lanes,
    "%lanemask_eq": lambda at: 1 << at.lanes,
    "%lanemask_lt": lambda at: (1 << at.lanes) - 1,
    "%lanemask_le": lambda at: (2 << at.lanes) - 1,
    "%lanemask_gt": lambda at: -(2 << at.lanes),
    "%lanemask_ge": lambda at: -(1 << at.lanes),
    "%warpid": lambda at: at.threads // 32,
    "%nwarpid": lambda at: 64,
    "%smid": lambda at: at.blocks % 132,
    "%nsmid": lambda at: 132,
    "%gridid": lambda at: 1,
    "%dynamic_smem_size": lambda at: at.launch.shared_mem,
    "%total_smem_size": lambda at: at.launch.total_shared,
    # Cooperative groups find the grid's barrier through these two.
    "%envreg1": lambda at: at.launch.grid_barrier >> 32,
    "%envreg2": lambda at: at.launch.grid_barrier,
}
SPECIAL = dict.fromkeys(_VALUES, 32) | {"%is_explicit_cluster": 1}
"""The width of each special register, in bits."""
_BLANKS = {bits: np.array([0xCDCDCDCDCDCDCDCD], "u8").astype(to) for bits, to in RAW_TYPES.items()}
"""A register's first value, by its width: a pattern that no kernel would get right by luck."""


class Registers(dict[str, Array]):
    """The threads' registers. A special one is worked out when it is first read."""

    def __init__(self, places: Places) -> None:
        super().__init__()
        self._places = places
        self.vectors: dict[tuple[str, ...], tuple[Array, list[Array]]] = {}
        """Registers that were written together, such as sums: the array, and its columns."""

    def __missing__(self, name: str) -> Array:
        if name not in SPECIAL:
            return _BLANKS.get(self._places.launch.program.register_bits[name], _BLANKS[64])
        self[name] = np.atleast_1d(_VALUES[name](self._places)).astype(RAW_TYPES[SPECIAL[name]])
        return self[name]

"""The registers that tell a thread where it is."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from refkernels.emulator.machine import Machine

CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
"""These count instructions."""


def _lanes(m: Machine) -> Any:
    return m.everyone % 32


def _blocks(m: Machine) -> Any:
    return m.block_ids[m.everyone // m.per_block]


def _axes(
    index: str, flat: Callable[[Machine], Any], count: str, extents: Callable[[Machine], Any]
) -> dict[str, Callable[[Machine], Any]]:
    def along(i: int, axis: str) -> dict[str, Callable[[Machine], Any]]:
        return {
            f"%{index}.{axis}": lambda m: flat(m) // prod(extents(m)[:i]) % extents(m)[i],
            f"%{count}.{axis}": lambda m: extents(m)[i],
        }

    return along(0, "x") | along(1, "y") | along(2, "z")


_VALUES: dict[str, Callable[[Machine], Any]] = {
    **_axes("tid", lambda m: m.everyone % m.per_block, "ntid", lambda m: m.launch.block),
    **_axes("ctaid", _blocks, "nctaid", lambda m: m.launch.grid),
    **_axes("cluster_ctaid", _blocks, "cluster_nctaid", lambda m: (m.cluster, 1, 1)),
    **_axes(
        "clusterid",
        lambda m: _blocks(m) // m.cluster,
        "nclusterid",
        lambda m: (m.launch.grid[0] // m.cluster, *m.launch.grid[1:]),
    ),
    "%cluster_ctarank": lambda m: _blocks(m) % m.cluster,
    "%cluster_nctarank": lambda m: m.cluster,
    "%is_explicit_cluster": lambda m: "reqnctapercluster" in m.launch.code.program.directives,
    "%laneid": _lanes,
    "%lanemask_eq": lambda m: 1 << _lanes(m),
    "%lanemask_lt": lambda m: (1 << _lanes(m)) - 1,
    "%lanemask_le": lambda m: (2 << _lanes(m)) - 1,
    "%lanemask_gt": lambda m: -(2 << _lanes(m)),
    "%lanemask_ge": lambda m: -(1 << _lanes(m)),
    "%warpid": lambda m: m.everyone % m.per_block // 32,
    "%nwarpid": lambda m: 64,
    "%smid": lambda m: _blocks(m) % 132,
    "%nsmid": lambda m: 132,
    "%gridid": lambda m: 1,
    "%dynamic_smem_size": lambda m: m.launch.shared_mem,
    "%total_smem_size": lambda m: m.launch.total_shared,
    # Cooperative groups find the grid's barrier through these two.
    "%envreg1": lambda m: m.launch.grid_barrier >> 32,
    "%envreg2": lambda m: m.launch.grid_barrier,
}
SPECIAL = dict.fromkeys(_VALUES, 32) | {"%is_explicit_cluster": 1}
"""The bits of each."""


class Registers(dict[str, NDArray[Any]]):
    """A machine's registers. A special one is worked out when it is first read."""

    def __init__(self, machine: Machine, initial: dict[str, NDArray[Any]]) -> None:
        super().__init__(initial)
        self._m = machine
        self.vectors: dict[tuple[str, ...], tuple[NDArray[Any], list[NDArray[Any]]]] = {}
        """Registers that were written together, such as sums: the array, and its columns."""

    def __missing__(self, name: str) -> NDArray[Any]:
        dtype = bool if SPECIAL[name] == 1 else np.uint32
        self[name] = np.atleast_1d(_VALUES[name](self._m)).astype(dtype)
        return self[name]

"""An atomic's change to memory. Threads that meet at one address go in order of number."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from refkernels.emulator.arrays import Array, Part
from refkernels.emulator.ptx.semantics import Semantics


class Atomic(NamedTuple):
    operation: Callable[..., Any]
    operands: list[Array]
    """Each is `[thread, element]`, in the type that the operation works on."""
    how: Semantics
    returns: bool
    """Only an atomic that returns the old value can receive a signal."""

    @property
    def width(self) -> int:
        return int(self.operands[0][0].nbytes)

    def select(self, part: Part) -> "Atomic":
        return self._replace(operands=[operand[part] for operand in self.operands])

    def apply(self, memory: Array, places: Array) -> Array:
        """Update each thread's item of memory, and return the old items."""
        operation, given, dtype = self.operation, self.operands, self.operands[0].dtype
        order = places.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(places[order], prepend=-1))
        counts = np.diff(starts, append=len(order))
        targets = places[order[starts]]
        values = memory[targets].view(dtype).reshape(len(targets), -1)
        old = np.empty_like(given[0])
        if isinstance(operation, np.ufunc) and len(starts) < counts.max():
            for value, group in zip(values, np.split(order, starts[1:]), strict=True):
                steps = operation.accumulate(np.vstack([value, given[0][group]]), dtype=dtype)
                old[group], value[:] = steps[:-1], steps[-1]
        else:
            for turn in range(counts.max()):
                busy = np.flatnonzero(counts > turn)
                group = order[starts[busy] + turn]
                old[group] = values[busy]
                values[busy] = operation(old[group], *(operand[group] for operand in given))
        memory[targets] = values.view(memory.dtype)[:, 0]
        return np.asarray(old.view(memory.dtype)[:, 0])

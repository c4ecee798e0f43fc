"""Which accesses are ordered before which: a vector clock for each thread.

Time is the count of instructions run. Threads are numbered through all the clusters that run
together, and a clock has one entry for each thread of its own cluster.
"""

import numpy as np

from refkernels.emulator.operands import Array


class Clocks:
    """For each thread, the latest step of every other thread that it is sure to have seen.

    Threads that leave a barrier together have seen the same, so they share one row.
    """

    def __init__(self, threads: int, per_block: int, per_cluster: int) -> None:
        self._per_block, self._per_cluster = per_block, per_cluster
        self._rows = np.zeros((64, per_cluster), np.int32)
        self._used = 1
        self._row_of = np.zeros(threads, np.intp)
        self.settled = np.zeros(threads, np.int32)
        """For each thread, the step up to which it has seen all of its own block."""

    def has_seen(self, threads: Array, others: Array, times: Array | int) -> Array:
        """Whether what `others` did at `times` is ordered before the next step of `threads`."""
        seen = self._rows[self._row_of[threads], others % self._per_cluster]
        ordered: Array = (seen >= times) | (threads == others)
        return ordered

    def given_by(self, threads: Array, now: int) -> Array:
        """All that these threads of one cluster have seen or done."""
        row: Array = self._rows[np.unique(self._row_of[threads])].max(axis=0)
        row[threads % self._per_cluster] = now
        return row

    def take(self, threads: Array, row: Array) -> None:
        """Let each of these threads see `row` too."""
        self._drop_unused_rows()
        before = self._row_of[threads]
        for old in np.unique(before):
            self._assign(threads[before == old], np.maximum(self._rows[old], row))

    def meet(self, threads: Array, now: int) -> None:
        """A barrier: each of these threads sees all that any of them has."""
        self._drop_unused_rows()
        self._assign(threads, self.given_by(threads, now))

    def _assign(self, threads: Array, row: Array) -> None:
        if self._used == len(self._rows):
            self._rows = np.concatenate([self._rows, np.empty_like(self._rows)])
        self._rows[self._used] = row
        self._row_of[threads] = self._used
        self._used += 1
        by_block = row.reshape(-1, self._per_block).min(axis=1)
        self.settled[threads] = by_block[threads % self._per_cluster // self._per_block]

    def _drop_unused_rows(self) -> None:
        if self._used > len(self._row_of):
            kept, self._row_of = np.unique(self._row_of, return_inverse=True)
            self._used = len(kept)
            self._rows[: self._used] = self._rows[kept]

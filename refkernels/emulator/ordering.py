"""Which accesses are ordered before which: a vector clock for each thread.

Time is the count of instructions run. Threads are numbered through all the clusters that run
together. A clock has a column for each thread of its own cluster, and one for each mbarrier. It
holds them twice: what has been seen, and what had been seen by a proxy fence.
"""

import numpy as np

from refkernels.emulator.operands import Array

AGENTS = 256
"""The columns for mbarriers."""


class Clocks:
    """For each thread, the latest step of every other thread that it is sure to have seen.

    Threads that leave a barrier together have seen the same, so they share one row.
    """

    def __init__(self, threads: int, per_block: int, per_cluster: int) -> None:
        self._per_block, self._per_cluster = per_block, per_cluster
        self._fenced = per_cluster + AGENTS
        self._rows = np.zeros((64, 2 * self._fenced), np.int32)
        self._used = 1
        self._row_of = np.zeros(threads, np.intp)
        self.settled = np.zeros(threads, np.int32)
        """For each thread, the step up to which it has seen all threads of its own block."""

    def blank(self) -> Array:
        return np.zeros(2 * self._fenced, np.int32)

    def has_seen(self, threads: Array, others: Array, times: Array | int) -> Array:
        """Whether what `others` did at `times` is ordered before the next step of `threads`."""
        return self.has_seen_column(threads, others % self._per_cluster, times)

    def has_seen_column(self, threads: Array, columns: Array, times: Array | int) -> Array:
        seen = self._rows[self._row_of[threads], columns]
        return np.asarray((seen >= times) | (threads % self._per_cluster == columns))

    def has_fenced(self, threads: Array, columns: Array, times: Array) -> Array:
        """Whether a proxy fence stands between those writes and the next step of `threads`."""
        return np.asarray(self._rows[self._row_of[threads], self._fenced + columns] >= times)

    def given_by(self, threads: Array, now: int) -> Array:
        """All that these threads of one cluster have seen or done."""
        row: Array = self._rows[np.unique(self._row_of[threads])].max(axis=0)
        row[threads % self._per_cluster] = now
        return row

    def take(self, threads: Array, row: Array) -> None:
        """Let each of these threads see `row` too."""
        for group in self._by_row(threads):
            self._assign(group, np.maximum(self._rows[self._row_of[group[0]]], row))

    def meet(self, threads: Array, now: int) -> None:
        """A barrier: each of these threads sees all that any of them has."""
        self._drop_unused_rows()
        self._assign(threads, self.given_by(threads, now))

    def fence(self, threads: Array, now: int) -> None:
        for group in self._by_row(threads):
            row = self._rows[self._row_of[group[0]]].copy()
            row[self._fenced :] = np.maximum(
                row[self._fenced :], self.given_by(group, now)[: self._fenced]
            )
            self._assign(group, row)

    def _by_row(self, threads: Array) -> list[Array]:
        self._drop_unused_rows()
        keys = threads // self._per_cluster << 32 | self._row_of[threads]
        return [threads[keys == key] for key in np.unique(keys)]

    def _assign(self, threads: Array, row: Array) -> None:
        if self._used == len(self._rows):
            self._rows = np.concatenate([self._rows, np.empty_like(self._rows)])
        self._rows[self._used] = row
        self._row_of[threads] = self._used
        self._used += 1
        by_block = row[: self._per_cluster].reshape(-1, self._per_block).min(axis=1)
        self.settled[threads] = by_block[threads % self._per_cluster // self._per_block]

    def _drop_unused_rows(self) -> None:
        if self._used > len(self._row_of) // 4 + 64:
            kept, self._row_of = np.unique(self._row_of, return_inverse=True)
            self._used = len(kept)
            self._rows[: self._used] = self._rows[kept]

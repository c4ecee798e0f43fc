"""Asynchronous accesses, which each thread commits in groups and later waits for."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from refkernels.emulator.arrays import Array

Note = TypeVar("Note")


@dataclass(frozen=True)
class Pending(Generic[Note]):
    """One instruction's accesses that no wait has ended, with an entry for each in every array."""

    threads: Array
    places: Array
    groups: Array
    note: Note

    def select(self, part: Array) -> "Pending[Note]":
        return Pending(self.threads[part], self.places[part], self.groups[part], self.note)


class Groups(Generic[Note]):
    def __init__(self, threads: int) -> None:
        self.committed = np.zeros(threads, np.int32)
        self.pending: list[Pending[Note]] = []

    def add(self, threads: Array, places: Array, note: Note) -> None:
        self.pending.append(Pending(threads, places, self.committed[threads], note))

    def commit(self, threads: Array) -> None:
        self.committed[threads] += 1

    def wait(self, threads: Array, keep: int) -> list[Pending[Note]]:
        """End all but these threads' last `keep` groups, and return what ended."""
        finished = np.zeros_like(self.committed)
        finished[threads] = self.committed[threads] - keep
        before, self.pending, ended = self.pending, [], []
        for access in before:
            done = access.groups < finished[access.threads]
            count = np.count_nonzero(done)
            if count:
                ended.append(access if count == len(done) else access.select(done))
            if count < len(done):
                self.pending.append(access.select(~done) if count else access)
        return ended

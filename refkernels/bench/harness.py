"""One way to time every contender: checked, then replayed from a CUDA graph on cold weights."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from layoutalg.quant.placement import cupy_with_gpu
from refkernels.problem import ceil_div
from refkernels.problem.accuracy import relative_error

COLD_BYTES = 200 * 10**6
"""A graph goes round this much in copies of the weights, so that none stays in the cache."""
LAUNCHES = 48
ROUND_SECONDS = 0.005
_ROUNDS = 5
_CHECKED_ROWS = 16


class Entry(NamedTuple):
    """A contender, set up for one product."""

    result: Callable[[], Any]
    """Runs the product once, and gives the output on the host."""
    expected: Callable[[Any], Any]
    """The right values of the rows with these indices."""
    capture: Callable[[int], Callable[[], Any]]
    """Captures that many laps round the copies of the weights, and gives the graph's replay."""
    copies: int
    tolerance: float = 1e-2


def copies_of(nbytes: int) -> int:
    return max(ceil_div(COLD_BYTES, nbytes), 2)


def time_entry(entry: Entry, floor_seconds: float) -> float:
    """The seconds of one product, once it is checked. Long products get fewer launches."""
    result = entry.result()
    rows = np.unique(np.linspace(0, len(result) - 1, _CHECKED_ROWS).astype(int))
    error = relative_error(result[rows], entry.expected(rows))
    if not error < entry.tolerance:
        raise ValueError(f"a wrong product, with a relative error of {error:.1e}")
    laps = ceil_div(min(LAUNCHES, int(ROUND_SECONDS / floor_seconds) + 1), entry.copies)
    return seconds(entry.capture(laps)) / (laps * entry.copies)


def seconds(replay: Callable[[], Any]) -> float:
    """The median time of one call, with the calls queued back to back."""
    wait = cupy_with_gpu().cuda.Device().synchronize

    def timed(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            replay()
        wait()
        return (time.perf_counter() - start) / calls

    timed(1)
    calls = int(ROUND_SECONDS / timed(1)) + 1
    return float(np.median([timed(calls) for _ in range(_ROUNDS)]))


def cupy_graph(calls: Sequence[Callable[[], Any]], laps: int = 1) -> Callable[[], Any]:
    """The first call runs once beforehand, so that compiling stays out of the capture."""
    cuda = cupy_with_gpu().cuda
    cuda.Device().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        calls[0]()
        stream.synchronize()
        stream.begin_capture()
        results = [call() for _ in range(laps) for call in calls]
        graph = stream.end_capture()

    def replay() -> list[Any]:
        graph.launch(stream)
        return results  # which keeps alive what the graph writes to

    return replay

"""Runs measurements in a process of their own, so that a hang or a CUDA error costs one figure."""

import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from refkernels.compile.nvrtc import compile_source

OUT_OF_TIME = "not run: the time was up"
_PROCESSES: Any = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
_MOST_FAILURES = 6
_HANG_COUNTS_AS = 3
_COMPILE_SECONDS = 120.0

Work = Callable[[], float]


def run_each(works: Sequence[Work], *, limit: float, deadline: float) -> Iterator[float | str]:
    """Yield each work's figure, or why there is none. A work may take `limit` seconds.

    CUDA repeats a fault on every later call, so after any failure a new process goes on with the
    next work. `deadline` is on the clock of `time.monotonic`.
    """
    done = failures = 0
    while done < len(works) and time.monotonic() < deadline and failures < _MOST_FAILURES:
        ours, theirs = _PROCESSES.Pipe(duplex=False)
        process = _PROCESSES.Process(target=_serve, args=(works[done:], theirs))
        process.start()
        theirs.close()
        outcome: float | str = 0.0
        try:
            while done < len(works) and not isinstance(outcome, str):
                left = deadline - time.monotonic()
                if ours.poll(max(min(limit, left), 0)):
                    outcome = _receive(ours, process)
                elif left > limit:
                    outcome = f"it hung, and was stopped after {limit:g} s"
                    failures += _HANG_COUNTS_AS - 1
                else:
                    outcome = OUT_OF_TIME
                done += 1
                yield outcome
            failures += 1
        finally:
            process.kill()
            process.join(limit)
            ours.close()
    cause = OUT_OF_TIME if failures < _MOST_FAILURES else "not run: too many others failed"
    yield from [cause] * (len(works) - done)


def _receive(pipe: Any, process: Any) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        process.join()
        return f"its process died with exit code {process.exitcode}"


def _serve(works: Sequence[Work], pipe: Any) -> None:
    try:
        for work in works:
            pipe.send(work())
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
        raise


def compile_all(sources: Iterable[tuple[str, str]], *, deadline: float) -> None:
    """Fill the binary cache on every core. A failure is left to the measurement that meets it."""
    deadline = min(deadline, time.monotonic() + _COMPILE_SECONDS)
    with _PROCESSES.Pool(min(multiprocessing.cpu_count(), 16)) as pool:
        for job in [pool.apply_async(compile_source, each) for each in dict.fromkeys(sources)]:
            job.wait(max(deadline - time.monotonic(), 0))

"""Runs measurements in a process of their own, so that a hang or a CUDA error costs one figure."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from layoutalg.quant.placement import cupy_with_gpu
from refkernels.compile.nvrtc import compile_source

OUT_OF_TIME = "not run: the time was up"
_PROCESSES: Any = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
_MOST_HANGS = 2
_MOST_PROCESSES = 6
_COMPILE_SECONDS = 120.0

Work = Callable[[], float]


def each(works: Sequence[Work], *, limit: float, deadline: float) -> Iterator[float | str]:
    """Each work's figure as it comes, or why there is none. A work may take `limit` seconds.

    After a hang, a crash or an error that leaves CUDA unusable, a new process goes on with the
    next work. `deadline` is on the clock of `time.monotonic`.
    """
    done = hangs = processes = 0
    while done < len(works) and time.monotonic() < deadline:
        if hangs == _MOST_HANGS or processes == _MOST_PROCESSES:
            cause = f"{hangs} hangs" if hangs == _MOST_HANGS else f"{processes} lost processes"
            yield from [f"not run: given up after {cause}"] * (len(works) - done)
            return
        processes += 1
        ours, theirs = _PROCESSES.Pipe(duplex=False)
        process = _PROCESSES.Process(target=_serve, args=(works[done:], theirs))
        with closing(theirs):
            process.start()
        try:
            usable = True
            while usable and done < len(works):
                left = deadline - time.monotonic()
                if ours.poll(max(min(limit, left), 0)):
                    outcome, usable = _receive(ours, process)
                else:
                    hangs += left > limit
                    hung = f"it hung, and was stopped after {limit:g} s"
                    outcome, usable = hung if left > limit else OUT_OF_TIME, False
                done += 1
                yield outcome
        finally:
            process.kill()
            process.join(limit)
            ours.close()
    yield from [OUT_OF_TIME] * (len(works) - done)


def _receive(pipe: Any, process: Any) -> tuple[float | str, bool]:
    try:
        outcome, usable = pipe.recv()
    except EOFError:
        process.join()
        return f"its process died with exit code {process.exitcode}", False
    return outcome, usable


def _serve(works: Sequence[Work], pipe: Any) -> None:
    card = cupy_with_gpu().cuda.Device()
    for work in works:
        try:
            pipe.send((work(), True))
        except Exception as error:
            traceback.print_exc()
            try:
                card.synchronize()
                usable = True
            except Exception:  # a fault is sticky: every later call of this process repeats it
                usable = False
            pipe.send((f"{type(error).__name__}: {error}", usable))
            if not usable:
                return


def compile_all(sources: Iterable[tuple[str, str]], *, deadline: float) -> None:
    """Fill the binary cache on every core, from pairs of source and architecture.

    A source that does not compile is reported later, by the measurement that needs it.
    """
    deadline = min(deadline, time.monotonic() + _COMPILE_SECONDS)
    with _PROCESSES.Pool(min(multiprocessing.cpu_count(), 16)) as pool:
        for job in [pool.apply_async(compile_source, each) for each in dict.fromkeys(sources)]:
            job.wait(max(deadline - time.monotonic(), 0))

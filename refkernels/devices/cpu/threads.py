"""The threads that the CPU kernels run on, and how many of them to use. See `threads.c`."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_void_p
from math import ceil
from pathlib import Path

from refkernels.compile import cc
from refkernels.kernels.steps import shipped

MAX_THREADS = 256
_FORKED_WITHOUT_EXEC = 0x40
"""Linux's `PF_FORKNOEXEC`, among a process's flags."""


class Pool:
    """The pool is compiled with the first kernel. Its threads start when there is work for them."""

    share: int
    """The address of the function that shares out tasks."""

    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None
        self._parallel: int | None = None
        self._count_threads: Callable[[], int] = _count_processors
        self._process = os.getpid()

    def start(self) -> None:
        if self._library is None:
            library = cc.load(shipped("cpu/threads.c"))
            self.share = ctypes.cast(library.share, c_void_p).value or 0
            self._quota = read_quota()
            self._library = library
            self._borrow()

    def usable_threads(self) -> int:
        return min(self._count_threads(), self._quota)

    def use_threads_of(self, path: str, count_threads: Callable[[], int]) -> None:
        """Run on the OpenMP threads of a loaded library, if it has any, and on as many as it does.

        OpenMP's own count will not do. Each thread has its own, and PyTorch sets a thread's only
        when that thread first calls PyTorch.
        """
        self._count_threads = count_threads
        with suppress(OSError, AttributeError):
            self._parallel = ctypes.cast(ctypes.CDLL(path).GOMP_parallel, c_void_p).value
        self._borrow()

    def _borrow(self) -> None:
        if self._library and self._parallel and not self._is_forked():
            self._library.borrow_threads(c_void_p(self._parallel))

    def _is_forked(self) -> bool:
        """In a forked child, GNU OpenMP waits for ever for the threads that the parent had."""
        with suppress(OSError):
            flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
            return bool(int(flags) & _FORKED_WITHOUT_EXEC)
        return self._process != os.getpid()


def _count_processors() -> int:
    """The processors that the caller may run on, and no more than `OMP_NUM_THREADS`."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(allowed, int(asked) or allowed) if asked.isdecimal() else allowed


def read_quota(root: Path = Path("/")) -> int:
    """The processors' worth of time that this process's cgroups allow, rounded up."""
    quotas = [MAX_THREADS]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:  # version 2
                mount, files = "sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):
                mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):  # a container may see only the last of these
                with suppress(OSError, ValueError):  # no limit reads "max" or -1
                    texts = [(root / mount / folder / name).read_text() for name in files]
                    quota, period = map(int, " ".join(texts).split())
                    if quota > 0:
                        quotas.append(ceil(quota / period))
    return min(quotas)


POOL = Pool()

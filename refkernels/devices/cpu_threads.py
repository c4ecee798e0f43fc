"""The threads that the CPU kernels run on. See `threads.c`."""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int, c_void_p

from refkernels import native
from refkernels.kernels.steps import shipped

_OPENMP = ("GOMP_parallel", "omp_get_max_threads", "omp_get_num_procs")


class Pool:
    """It is compiled with the first kernel, and its threads start when there is work for them."""

    share: int
    """The address of the function that shares out tasks."""
    usable_threads: Callable[[], int]

    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None
        self._openmp: ctypes.Array[c_void_p] | None = None
        self._lender = 0

    def start(self) -> None:
        if self._library is None:
            library = native.load(shipped("cpu/threads.c"))
            self.share = ctypes.cast(library.share, c_void_p).value or 0
            # This one keeps the GIL, so that no thread changes the environment as it is read.
            self.usable_threads = ctypes.PYFUNCTYPE(c_int)(("usable_threads", library))
            self._library = library
            self._borrow()

    def use_threads_of(self, path: str) -> None:
        """Run on the OpenMP threads of a loaded library from now on, if it has any."""
        with suppress(OSError, AttributeError):
            found = (ctypes.cast(getattr(ctypes.CDLL(path), name), c_void_p) for name in _OPENMP)
            self._openmp, self._lender = (c_void_p * len(_OPENMP))(*found), os.getpid()
        self._borrow()

    def _borrow(self) -> None:
        if self._library and self._lender == os.getpid():  # they do not survive a fork
            self._library.borrow_threads(self._openmp)


POOL = Pool()

"""The threads that the CPU kernels run on. See `threads.c`."""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int, c_void_p

from refkernels.compile import cc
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
        self._process = os.getpid()

    def start(self) -> None:
        if self._library is None:
            library = cc.load(shipped("cpu/threads.c"))
            self.share = ctypes.cast(library.share, c_void_p).value or 0
            # This one keeps the GIL, so that no thread changes the environment as it is read.
            self.usable_threads = ctypes.PYFUNCTYPE(c_int)(("usable_threads", library))
            self._library = library
            self._borrow()

    def use_threads_of(self, path: str) -> None:
        """Run on the OpenMP threads of a loaded library from now on, if it has any."""
        with suppress(OSError, AttributeError):
            found = (ctypes.cast(getattr(ctypes.CDLL(path), name), c_void_p) for name in _OPENMP)
            self._openmp = (c_void_p * len(_OPENMP))(*found)
        self._borrow()

    def _borrow(self) -> None:
        if not (self._library and self._openmp):
            return
        if self._process != os.getpid():  # the parent may have started threads that a fork lost
            self._openmp[0] = None
        # This one keeps the GIL too, so that `usable_threads` never sees half of the functions.
        ctypes.PYFUNCTYPE(None, c_void_p)(("borrow_threads", self._library))(self._openmp)


POOL = Pool()

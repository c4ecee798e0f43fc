"""The CPU as a device: it compiles the C kernels at first use, and calls them on its threads."""

import ctypes
import struct
import time
import warnings
from collections.abc import Callable
from ctypes import c_bool, c_int64, c_void_p
from functools import cache, partial
from typing import Any

import numpy as np

from layoutalg import DeviceError
from refkernels.compile import cc
from refkernels.devices.base import Device, Routed, host_address
from refkernels.devices.cpu import floor
from refkernels.devices.cpu.threads import POOL
from refkernels.errors import CompileError
from refkernels.hardware import Processor
from refkernels.kernels.cpu.choices import CpuKernel
from refkernels.planning.plan import Plan

_TIMING_SECONDS = 0.02
_packed = struct.Struct("9Pq").pack
"""The `Arguments` of `multiply.c`. ctypes takes ten times as long to pass them one by one."""


class Cpu(Device):
    """With the best vector instructions that the processor has, or with those named."""

    def __init__(self, instructions: str = "") -> None:
        self.name = f"cpu:{instructions}" if instructions else "cpu"
        usable = filter(cc.can_run, cc.INSTRUCTION_SETS)
        self._instructions = instructions or next(usable, "")
        self._failure = ""
        self._libraries: dict[str, ctypes.CDLL | None] = {}

    @property
    def hardware(self) -> Processor:  # type: ignore[override]
        if not self._instructions:
            return Processor("", "this processor has none of AVX-512, AVX2 and NEON")
        try:
            cc.compiler()
        except CompileError as error:
            return Processor(self._instructions, str(error))
        return Processor(self._instructions, self._failure)

    def seconds(self, work: Callable[[], None]) -> float:
        """The best of at least three runs."""
        times: list[float] = []
        while len(times) < 3 or sum(times) < _TIMING_SECONDS:
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return min(times)

    def multiply(
        self, plan: Plan, a: Any, b: Any, bias: Any, out: Any, routed: Routed = None
    ) -> None:
        kernel: Any = plan.kernels and plan.kernels[0]
        library = kernel and (self._libraries.get(kernel.source) or self.load(kernel))
        if not library:
            floor.multiply(plan._product, a, b, bias, out, routed)
        elif routed:
            _run_grouped(library, kernel, a, b, bias, out, routed)
        elif kernel.transposed:
            _run(library, kernel, b, a, bias, out, None)
        else:
            _run(library, kernel, a, b, bias, out, None)

    def by_address(self, plan: Plan, q: Any) -> Callable[[int, int, int], None] | None:
        """`x @ q + bias` as a function of the addresses of x, the bias and the result.

        The plan and q's memory must outlive it. It is None if no compiled kernel serves.
        """
        kernel: Any = plan.kernels and plan.kernels[0]
        library = kernel and (self._libraries.get(kernel.source) or self.load(kernel))
        if not library or kernel.transposed:
            return None
        arrays = kernel.job, q.packed, q.scales, q.tensor_scale
        job, codes, scales, tensor_scale = map(host_address, arrays)
        return partial(_run_at, library, kernel.threads, job, codes, scales, tensor_scale, 0)

    def load(self, kernel: CpuKernel) -> ctypes.CDLL | None:
        """None if it cannot be compiled. That is said once, and from then on by each new plan."""
        if not cc.can_run(kernel.arch):
            raise DeviceError(f"this processor has no {kernel.arch}; use device='cpu'")
        if self._failure:
            return None
        try:
            POOL.start()
            library = self._libraries[kernel.source] = _library(kernel.source, kernel.arch)
        except CompileError as error:
            self._failure = str(error)
            message = f"products on the CPU fall back to NumPy, which is far slower: {error}"
            warnings.warn(message, stacklevel=5)
            return None
        return library


@cache
def _library(source: str, instructions: str) -> ctypes.CDLL:
    library = cc.load(source, cc.options_for(instructions))
    library.multiply.restype, library.scratch_bytes.restype = c_bool, c_int64
    library.scratch_bytes.argtypes = c_void_p, c_bool, c_int64
    return library


def _run(library: Any, kernel: CpuKernel, x: Any, q: Any, bias: Any, y: Any, ids: Any) -> None:
    _run_at(
        library,
        kernel.threads,
        host_address(kernel.job),
        host_address(q.packed),
        host_address(q.scales),
        host_address(q.tensor_scale),
        0 if ids is None else host_address(ids),
        host_address(x),
        0 if bias is None else host_address(bias),
        host_address(y),
    )


def _run_at(
    library: Any, most_threads: int, job: int, codes: int, scales: int, tensor_scale: int, ids: int,
    x: int, bias: int, y: int,
) -> None:  # fmt: skip
    threads = min(most_threads, POOL.usable_threads()) if most_threads > 1 else 1
    arguments = _packed(job, x, codes, scales, tensor_scale, bias, y, ids, POOL.share, threads)
    if not library.multiply(arguments):
        size = library.scratch_bytes(job, ids != 0, threads)
        raise MemoryError(f"the product needs {size:,} bytes of scratch memory")


def _run_grouped(
    library: Any, kernel: CpuKernel, x: Any, q: Any, bias: Any, out: Any, routed: Any
) -> None:
    # The kernel indexes with the ids after it has checked them, so it gets a copy of its own.
    ids, mix = np.array(floor.ids_of(routed, len(x)), order="C"), routed[2]
    if mix is None:
        _run(library, kernel, x, q, bias, out, ids)
        return
    unmixed = np.empty((*ids.shape, out.shape[-1]), np.float32)
    _run(library, kernel, x, q, bias, unmixed, ids)
    weights = np.where(ids.view(np.uint32) < q.shape[0], mix.astype(np.float32, copy=False), 0)
    out[...] = np.einsum("ts,tsn->tn", weights, unmixed)

"""The CPU as a device: it compiles the C kernels at first use, and calls them on its threads."""

import ctypes
import struct
import time
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from layoutalg import DeviceError, QuantizedTensor
from refkernels.compile import cc
from refkernels.devices.base import Device, Routed, host_address
from refkernels.devices.cpu import floor
from refkernels.devices.cpu.threads import POOL
from refkernels.errors import CompileError, MatmulError
from refkernels.hardware import Processor
from refkernels.kernels.cpu.choices import CpuKernel
from refkernels.kernels.cpu.instructions import INSTRUCTION_SETS
from refkernels.planning.plan import Plan

_TIMING_SECONDS = 0.02
_pack_arguments = struct.Struct("9Pq").pack
"""The `Arguments` of `multiply.c`. ctypes takes ten times as long to pass them one by one."""

Launch = Callable[[int, int, int], None]
"""A product with fixed weights, as a function of the addresses of x, the bias (or 0) and y."""


class Cpu(Device):
    """The CPU with the best vector instructions that it has, or with those named."""

    def __init__(self, instructions: str = "") -> None:
        self.name = f"cpu:{instructions}" if instructions else "cpu"
        usable = (name for name, isa in INSTRUCTION_SETS.items() if isa.runs_here())
        self._instructions = instructions or next(usable, "")
        self._failure = ""
        self._has_warned = False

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
        library = self._library_for(plan)
        if routed:
            _run_grouped(library, plan, a, b, bias, out, routed)
        elif library is None:
            floor.multiply(plan._product, a, b, bias, out)
        elif plan.kernels[0].transposed:
            _run(library, plan.kernels[0], b, a, bias, out, None)
        else:
            _run(library, plan.kernels[0], a, b, bias, out, None)

    def by_address(self, plan: Plan, w: Any) -> Launch | None:
        """`x @ w + bias` with no checks, or None if no compiled kernel serves.

        The plan and w's memory must outlive the function.
        """
        library = self._library_for(plan)
        if library is None or plan.kernels[0].transposed:
            return None
        return _bind(library, plan.kernels[0], w, 0)

    def _library_for(self, plan: Plan) -> ctypes.CDLL | None:
        """The plan's compiled kernel. After a failure to compile, new plans take the floor."""
        if plan.kernels and not self._failure:
            try:
                return load_library(plan.kernels[0].source, plan.kernels[0].arch)
            except CompileError as error:
                self._failure = str(error)
        if (reason := self._failure or plan._refusal) and not self._has_warned:
            self._has_warned = True
            message = f"products on the CPU fall back to NumPy, which is far slower: {reason}"
            warnings.warn(message, stacklevel=2)
        return None


@cache
def load_library(source: str, instructions: str) -> ctypes.CDLL:
    if not INSTRUCTION_SETS[instructions].runs_here():
        raise DeviceError(f"this processor has no {instructions}; use device='cpu'")
    POOL.start()
    library = cc.load(source, INSTRUCTION_SETS[instructions].options)
    library.multiply.restype = ctypes.c_int64
    return library


def _bind(library: Any, kernel: CpuKernel, w: Any, ids: int) -> Launch:
    if type(w) is QuantizedTensor:
        values, scales = host_address(w.packed), host_address(w.scales)
        tensor_scale = host_address(w.tensor_scale)
    else:
        values, scales, tensor_scale = host_address(w), 0, 0
    job, share, most_threads = host_address(kernel.job), POOL.share, kernel.threads

    def launch(x: int, bias: int, y: int) -> None:
        threads = min(most_threads, POOL.usable_threads()) if most_threads > 1 else 1
        given = _pack_arguments(job, values, scales, tensor_scale, ids, share, x, bias, y, threads)
        if missing := library.multiply(given):
            raise MemoryError(f"the product needs {missing:,} bytes of scratch memory")

    return launch


def _run(library: Any, kernel: CpuKernel, x: Any, w: Any, bias: Any, y: Any, ids: Any) -> None:
    launch = _bind(library, kernel, w, 0 if ids is None else host_address(ids))
    launch(host_address(x), 0 if bias is None else host_address(bias), host_address(y))


def _run_grouped(
    library: Any, plan: Plan, x: Any, w: Any, bias: Any, out: Any, routed: Any
) -> None:
    ids, offsets, mix = routed
    if ids is None:
        if (offsets[1:] < offsets[:-1]).any():
            raise MatmulError(f"offsets must not decrease, and these do: {offsets}")
        ids = np.searchsorted(offsets, np.arange(len(x)), "right")[:, None] - 1
    ids = np.array(ids, np.int32, order="C")  # a copy, which cannot change once it is checked
    unmixed = out
    if mix is not None:
        sums = np.float64 if np.float64 in (x.dtype, out.dtype, mix.dtype) else np.float32
        unmixed = np.empty((*ids.shape, out.shape[-1]), sums)
    if library is None:
        floor.multiply_grouped(x, w.T, bias, unmixed, ids)
    else:
        _run(library, plan.kernels[0], x, w, bias, unmixed, ids)
    if mix is not None:
        weights = np.where(ids.view(np.uint32) < w.shape[0], mix.astype(unmixed.dtype), 0)
        out[...] = np.einsum("ts,tsn->tn", weights, unmixed)

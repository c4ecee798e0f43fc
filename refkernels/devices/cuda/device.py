"""A GPU, through CuPy's RawKernel on the current stream. A product never copies or synchronises."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, lru_cache
from statistics import median
from tempfile import NamedTemporaryFile, TemporaryDirectory
from threading import Lock, get_native_id
from types import SimpleNamespace
from typing import Any

import numpy as np

from layoutalg import DeviceError
from layoutalg.caching import cached_property
from layoutalg.quant.placement import cupy_with_gpu
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.compile import nvrtc
from refkernels.devices.base import Buffers, KernelDevice
from refkernels.devices.cuda import cublas, driver
from refkernels.hardware import BY_ARCH, CARDS, Hardware
from refkernels.kernels.steps import Gemm, Kernel

_FLUSH_BYTES = 256 * 2**20
_TIMINGS = 7
_COUNTER_BYTES = 16 * 1024
"""Enough for every schedule on today's cards, so that a stream's counters are made only once."""
LEGACY_STREAM = 1
"""The stream that PyTorch means by the handle 0. To CuPy, 0 may mean each thread's own stream."""
_PER_THREAD_STREAM = 2
"""This one handle names another stream in each thread."""
_BYTE = np.dtype(np.uint8)


class Cuda(KernelDevice):
    name = "cuda"

    def __init__(self, cupy: Any, index: int) -> None:
        self._cupy, self._index, self.hardware = cupy, index, _hardware(cupy, index)
        # RawModule loads a cubin only from a file, and may read it again later.
        self._folder = TemporaryDirectory(prefix="refkernels-")
        self._loaded: dict[tuple[bytes, str], Any] = {}
        self._captured: dict[tuple[int, int, str], list[Any]] = {}
        self._counters: dict[tuple[int | None, int, int], list[Any]] = {}
        self._encoded = lru_cache(maxsize=4096)(self._encode)
        per_thread = int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0"))
        self._default_stream = _PER_THREAD_STREAM if per_thread else LEGACY_STREAM
        """The stream that CuPy launches on when its current one has the handle 0."""
        self._cublas_lock = Lock()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self._cupy.empty(shape, dtype)

    def scratch(self, name: str, size: int) -> Any:
        """CuPy's pool hands freed memory only to later work on the same stream.

        A graph may replay at any time, so its scratch is never freed. The calls that it captures on
        one stream run in order, so they share it.
        """
        stream = self._cupy.cuda.get_current_stream()
        if not stream.is_capturing():
            return self.empty((size,), _BYTE)
        handle = self._handle_of(stream)
        kept = self._captured.setdefault((driver.capture_id(handle), handle, name), [])
        if not kept or kept[-1].size < size:
            with driver.relaxed_capture():
                kept.append(self.empty((size,), _BYTE))
        return kept[-1]

    def counters(self, size: int) -> Any:
        """Kernels on one stream run in order, so they share counters, which are zeroed only once.

        A graph may replay on any stream, beside any other work, so each capture has its own. They
        are zeroed at once on another stream, or the graph would zero them at every replay. A kernel
        that faults may leave a count, but no kernel runs in its context after that.
        """
        stream = self._cupy.cuda.get_current_stream()
        handle = self._handle_of(stream)
        capture = driver.capture_id(handle) if stream.is_capturing() else None
        # Python's own thread ids are reused at once, while the last thread's kernels may still run.
        thread = get_native_id() if handle == _PER_THREAD_STREAM else 0
        kept = self._counters.setdefault((capture, handle, thread), [])
        if kept and kept[-1].size >= size:
            return kept[-1]
        # From the side stream's pool: this one's may hold memory that a graph still writes.
        with nullcontext() if capture is None else driver.relaxed_capture():
            with self._side_stream:
                counters = self.empty((max(size, _COUNTER_BYTES),), _BYTE)
            with stream if capture is None else self._side_stream:
                counters[...] = 0
            if capture is not None:
                self._side_stream.synchronize()
        kept.append(counters)
        return counters

    def is_current(self) -> bool:
        return bool(self._cupy.cuda.runtime.getDevice() == self._index)

    def download(self, array: Any) -> Any:
        return array.get()

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def overlaps(self, out: Any, arrays: Sequence[Any]) -> bool:
        """By addresses alone. CuPy's `shares_memory` synchronises."""
        start, reach = out.data.ptr, _reach(out.shape, out.strides)
        near = [a for a in arrays if abs(a.data.ptr - start) < reach + _reach(a.shape, a.strides)]
        return bool(near) and super().overlaps(_footprint(out), [*map(_footprint, near)])

    def encode(self, boxes: TensorMap, array: Any) -> Any:
        return self._encoded(boxes, array.data.ptr)

    def launch(self, kernel: Kernel, args: tuple[Any, ...]) -> None:
        raw_kernel = self._loaded.get((kernel.cubin, kernel.name)) or self._load(kernel)
        if not kernel.dependent:
            raw_kernel(kernel.grid, kernel.block, args, shared_mem=kernel.shared_mem)
            return
        # RawKernel takes no launch attributes.
        on_gpu, stream = self._cupy.ndarray, self._cupy.cuda.get_current_stream()
        values = [np.asarray(np.uintp(a.data.ptr) if isinstance(a, on_gpu) else a) for a in args]
        self._bind_context()
        driver.launch_dependent(raw_kernel.kernel.ptr, kernel, values, self._handle_of(stream))

    def gemm(self, step: Gemm, buffers: Buffers) -> None:
        addresses = {m.buffer: buffers[m.buffer].data.ptr for m in (step.x, step.w, step.y)}
        stream = self._handle_of(self._cupy.cuda.get_current_stream())
        workspace = self.scratch("cublas", cublas.workspace_bytes(self.hardware.capability))
        with self._cublas_lock:
            handle, zero, one = self._cublas
            alpha = buffers[step.alpha] if step.alpha else one
            handle.use_stream(stream, workspace.data.ptr, workspace.size)
            handle.gemm(step, addresses, alpha.data.ptr, zero.data.ptr)

    def seconds(self, work: Callable[[], None]) -> float:
        """The median, from a cold cache. The flush also occupies the GPU while `work` is queued."""
        cuda, flush = self._cupy.cuda, self.empty((_FLUSH_BYTES,), _BYTE)
        times: list[float] = []
        for _ in range(_TIMINGS):
            start, end = cuda.Event(), cuda.Event()
            flush.data.memset_async(0, _FLUSH_BYTES)
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(cuda.get_elapsed_time(start, end) / 1e3)
        return median(times)

    def _handle_of(self, stream: Any) -> int:
        return int(stream.ptr or self._default_stream)

    def _bind_context(self) -> None:
        """Driver calls need a current context, and a new thread has none until it launches."""
        self._cupy.cuda.runtime.setDevice(self._index)

    def _encode(self, boxes: TensorMap, address: int) -> Any:
        self._bind_context()
        return driver.encode_tensor_map(boxes, address)

    @cached_property
    def _cublas(self) -> tuple[cublas.Handle, Any, Any]:
        zero, one = (
            self._cupy.asarray(np.full(1, value, np.float32), blocking=True) for value in (0, 1)
        )
        return cublas.Handle(), zero, one

    @cached_property
    def _side_stream(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    def _load(self, kernel: Kernel) -> Any:
        check_driver()
        with NamedTemporaryFile(suffix=".cubin", dir=self._folder.name, delete=False) as file:
            file.write(kernel.cubin)
        raw_kernel = self._cupy.RawModule(path=file.name).get_function(kernel.name)
        if kernel.shared_mem:
            raw_kernel.max_dynamic_shared_size_bytes = kernel.shared_mem
            raw_kernel.preferred_shared_memory_carveout = 100  # percent
        self._loaded[kernel.cubin, kernel.name] = raw_kernel
        return raw_kernel


def current(arrays: dict[str, Any]) -> Cuda:
    """The current GPU, which must hold all the arrays."""
    cupy = cupy_with_gpu()
    index = cupy.cuda.runtime.getDevice()
    for name, array in arrays.items():
        if array.device.id != index:
            raise DeviceError(
                f"{name} is on GPU {array.device.id}, and the current GPU is {index}; "
                "copy it over, or call inside `with cupy.cuda.Device(...)`"
            )
    return _device(cupy, index)


_device = cache(Cuda)


def check_driver() -> None:
    """A driver loads the binaries of its own major version of CUDA and earlier."""
    (major, minor), supported = nvrtc.version(), driver.version()
    if supported // 1000 >= major:
        return
    way_out = (
        "use NVRTC 12 in its place: `pip uninstall nvidia-cuda-nvrtc`, "
        "then `pip install '.[cuda12]'` in layoutalg's folder"
        if supported // 1000 == 12
        else "update the driver to one for CUDA 12 or later"
    )
    raise DeviceError(
        f"NVRTC {major}.{minor} is too new for this driver, which supports CUDA "
        f"{supported // 1000}.{supported % 1000 // 10}; {way_out}"
    )


def _hardware(cupy: Any, index: int) -> Hardware:
    """The card's own limits, with the rates of the known card that is most like it."""
    card = cupy.cuda.Device(index)
    name = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
    named = (known for known in CARDS.values() if known.name in name.replace("-", " ").split())
    like = next(named, BY_ARCH.get(f"sm_{card.compute_capability}", CARDS["RTX 4090"]))
    multiprocessors = card.attributes["MultiProcessorCount"]
    return replace(
        like,
        name=name,
        capability=int(card.compute_capability),
        multiprocessors=multiprocessors,
        shared_per_multiprocessor=card.attributes["MaxSharedMemoryPerMultiprocessor"],
        flops=like.flops * multiprocessors / like.multiprocessors,
        has_cublas=cublas.library() is not None,
    )


@lru_cache(maxsize=4096)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """More than the bytes from an array's pointer to any of its own."""
    return 8 + sum(extent * abs(stride) for extent, stride in zip(shape, strides, strict=True))


def _footprint(array: Any) -> Any:
    """A NumPy array at the same addresses, which is never read."""
    interface = {
        "version": 3,
        "data": (array.data.ptr or 1, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))

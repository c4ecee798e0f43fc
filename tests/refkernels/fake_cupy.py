"""A stand-in for the parts of CuPy that the packages use. Its launches go to the emulator.

Like the real thing it keeps host and device arrays apart, and it logs whatever would copy,
synchronise or launch. `test_cuda_device.py` compares its signatures with CuPy's.
`state.mishaps` makes the kernels that it names "hang", "fault", "crash", or "idle" and do nothing.
"""

import ctypes
import os
import re
import threading
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from weakref import WeakValueDictionary

import numpy as np

from refkernels import emulator

log = []
ptx_of_cubin = {}
tensor_maps = []
functions = []
array_at = WeakValueDictionary()
"""The array whose address was last asked for, so that a launch by address can find it."""
state = SimpleNamespace(
    device=0,
    capability="90",
    available=True,
    driver=13000,
    streams=[None],
    thread_mode=0,
    mishaps={},
    faulted=False,
)
thread = threading.local()
"""`thread.has_context` is set once a launch, a load or `setDevice` has bound a context to it."""
contexts = set()
"""The GPUs that `setDevice` has made a context on, which takes memory there."""
_captures = count(1)
GLOBAL, RELAXED = 0, 2


class CUDARuntimeError(RuntimeError):
    pass


def _call(what, stream):
    """A kernel's fault is reported by the next call, and by every call after it."""
    if state.faulted:
        raise CUDARuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")
    log.append((what, stream))


def set_device(device):
    state.device, thread.has_context = device, True
    contexts.add(device)


def _enqueue(what, work):
    stream = state.streams[-1]
    _call(what, stream)
    if stream is not None and stream._captured is not None:
        stream._captured.append(work)
    else:
        work()


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self._array = np.frombuffer((ctypes.c_char * size).from_address(ptr), np.uint8)


class MemoryPointer:
    def __init__(self, mem, offset=None):
        self._array = mem if offset is None else mem._array[offset:]
        self.ptr = self._array.ctypes.data

    device_id = 0

    def memset_async(self, value, size, stream=None):
        _enqueue("memset", lambda: None)  # it only flushes a cache that is not here

    def copy_from_device_async(self, src, size, stream=None):
        _enqueue("copy", lambda: np.copyto(self._array[:size], src._array[:size]))


class ndarray:
    def __init__(self, array, device=None, *, dtype=None, memptr=None, strides=None):
        if memptr:  # as the packages call it, with a shape first
            array = np.ndarray(array, dtype, memptr._array, strides=strides)
        self._array, self.device = array, Device(device)

    def __getattr__(self, name):
        if name in ("shape", "strides", "dtype", "size", "itemsize", "ndim", "nbytes", "flags"):
            return getattr(self._array, name)
        raise AttributeError(name)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, key):
        return ndarray(self._array[key], self.device.id)

    def __setitem__(self, key, value):
        assert not isinstance(value, np.ndarray), "a host array was assigned to a device array"
        _enqueue("assign", lambda: self._array.__setitem__(key, getattr(value, "_array", value)))

    @property
    def data(self):
        pointer = MemoryPointer(self._array)
        pointer.device_id = self.device.id
        array_at[pointer.ptr] = self
        return pointer

    @property
    def T(self):
        return ndarray(self._array.T, self.device.id)

    def transpose(self, *axes):
        return ndarray(self._array.transpose(*axes), self.device.id)

    def view(self, dtype=None):
        return ndarray(self._array.view(dtype), self.device.id)

    def astype(self, dtype):
        return ndarray(self._array.astype(dtype), self.device.id)

    def get(self):
        return asnumpy(self)


def empty(shape, dtype=float):
    stream = state.streams[-1]
    if stream is not None and stream.is_capturing():
        assert RELAXED in (stream._mode, state.thread_mode), "cudaErrorStreamCaptureUnsupported"
    _call("allocate", stream)
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[: 2**24] = 0xFF
    return ndarray(array)


def asarray(a, dtype=None, order=None, *, blocking=False):
    if isinstance(a, ndarray) and a.device.id == state.device:
        return a
    _call("upload", state.streams[-1])
    return ndarray(np.array(getattr(a, "_array", a), dtype, order=order or "K"))


def asnumpy(a):
    _call("download", state.streams[-1])
    return a._array.copy()


def _argument(arg):
    if isinstance(arg, np.ndarray):
        assert (arg.size, arg.nbytes) == (1, 128), "a host array is passed only by value"
        number, flags = arg["opaque"][0, :2].tolist()
        boxes = tensor_maps[number]
        if int(state.capability) >= 100 and flags >> 21 & 1 and boxes.array.size < 2**17:
            state.faulted = True  # Blackwell reads past a small tensor
        return boxes
    assert isinstance(arg, ndarray | np.generic)
    return getattr(arg, "_array", arg)


class RawKernel:
    max_dynamic_shared_size_bytes = 48 * 1024
    preferred_shared_memory_carveout = -1

    def __init__(self, code, name):
        self._ptx, self._name, self._function = code, name, len(functions)
        functions.append(self)

    @property
    def kernel(self):
        return SimpleNamespace(ptr=self._function)

    def __call__(self, grid, block, args, **kwargs):
        shared_mem = kwargs.pop("shared_mem", 0)
        assert not kwargs
        assert {type(grid), type(block), type(args)} == {tuple}
        thread.has_context = True
        self._launch(grid, block, args, shared_mem)

    def _launch(self, grid, block, args, shared_mem, **options):
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        assert re.search(rf"\.target sm_{state.capability}a?\n", self._ptx)
        host = [_argument(arg) for arg in args]
        _enqueue("launch", lambda: self._run(grid, block, host, shared_mem, **options))

    def _run(self, *launch, **options):
        match state.mishaps.get(self._name):
            case None:
                emulator.run(self._ptx, *launch, kernel=self._name, **options)
            case "hang":
                time.sleep(3600)
            case "fault":
                state.faulted = True
            case "crash":
                os._exit(139)


class RawModule:
    def __init__(self, *, path=None):
        assert isinstance(path, str)
        self._ptx = ptx_of_cubin[Path(path).read_bytes()]

    def get_function(self, name):
        log.append(("load", None))
        thread.has_context = True
        return RawKernel(self._ptx, name)


class Device:
    def __init__(self, device=None):
        self.id = state.device if device is None else device

    @property
    def compute_capability(self):
        return state.capability

    @property
    def attributes(self):
        return {"MultiProcessorCount": 132, "MaxSharedMemoryPerMultiprocessor": 228 * 1024}

    def synchronize(self):
        _call("synchronize", None)

    def __enter__(self):
        self._before = state.device
        set_device(self.id)

    def __exit__(self, *args):
        set_device(self._before)


class Event:
    """Its clock counts launches, so the plan with the fewest is the fastest."""

    def __init__(self, block=False):
        self._at = None

    def record(self, stream=None):
        self._at = sum(what in ("launch", "gemm") for what, _ in log)

    def synchronize(self):
        _call("synchronize", None)


class Graph:
    def __init__(self, work):
        self._work = work

    def launch(self, stream=None):
        _enqueue("replay", lambda: [work() for work in self._work])


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self._captured, self.ptr = None, id(self)

    @classmethod
    def from_external(cls, obj):
        stream = cls()
        _, stream.ptr = obj.__cuda_stream__()
        return stream

    def is_capturing(self):
        return self._captured is not None

    def __enter__(self):
        state.streams.append(self)
        return self

    def __exit__(self, *args):
        state.streams.pop()

    def begin_capture(self, mode=None):
        self._captured, self._capture_id = [], next(_captures)
        self._mode = RELAXED if mode is None else mode

    def end_capture(self):
        work, self._captured = self._captured, None
        return Graph(work)

    def synchronize(self):
        _call("synchronize", self)


Stream.null = Stream(null=True)
Stream.null.ptr = 0

cuda = SimpleNamespace(
    Event=Event,
    get_current_stream=lambda: state.streams[-1] or Stream.null,
    get_elapsed_time=lambda start_event, end_event: end_event._at - start_event._at,
    Device=Device,
    Graph=Graph,
    MemoryPointer=MemoryPointer,
    Stream=Stream,
    UnownedMemory=UnownedMemory,
    is_available=lambda: state.available,
    runtime=SimpleNamespace(
        getDevice=lambda: state.device,
        setDevice=set_device,
        getDeviceProperties=lambda device: {"name": b"Stand-in"},
    ),
    set_allocator=lambda allocator=None: None,
)

"""Stand-ins for the driver's and cuBLAS's C functions, written from their documentation.

They take what ctypes would pass, and work on raw addresses.
"""

import ctypes
import sys
from ctypes import c_int, c_longlong, c_void_p

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

from refkernels import emulator
from refkernels.compile import nvrtc
from refkernels.devices.cuda import libraries
from tests.refkernels import fake_cupy

TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}
settings = {}


def install(monkeypatch):
    """Put these in the libraries' place, and the stand-in in CuPy's."""

    def compile_and_remember(*args, original=nvrtc._cached):
        binary = original(*args)
        fake_cupy.ptx_of_cubin[binary.cubin] = binary.ptx
        return binary

    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    monkeypatch.setattr(nvrtc, "_cached", compile_and_remember)
    for name in ("device", "capability", "available", "driver", "mishaps", "faulted"):
        monkeypatch.setattr(fake_cupy.state, name, getattr(fake_cupy.state, name))
    for name in ("driver", "cublas"):
        monkeypatch.setattr(libraries, name, lambda: sys.modules[__name__])


def memory(address, size):
    return np.asarray((ctypes.c_ubyte * size).from_address(address))


def cuTensorMapEncodeTiled(
    out, item, rank, address, shape, strides, box, steps, weave, swizzle, *_
):
    assert out.value % 64 == 0
    assert (list(steps), weave.value) == ([1] * rank.value, 0)
    size, strides = (1, 2, 4)[item.value], tuple(strides[: rank.value - 1])
    span = size * shape[0] + sum((n - 1) * s for n, s in zip(shape[1:], strides, strict=True))
    fake_cupy.tensor_maps.append(
        emulator.TensorMap(
            array=memory(address.value, span),
            item_bytes=size,
            shape=tuple(shape),
            strides=strides,
            box=tuple(box),
            swizzle=(0, 32, 64, 128)[swizzle.value],
        )
    )
    memory(out.value, 8).view(np.uint64)[0] = len(fake_cupy.tensor_maps) - 1
    return 0


def cuGetErrorName(status, text):
    text.contents.value = {1: b"CUDA_ERROR_INVALID_VALUE"}.get(status.value)
    return int(text.contents.value is None)


def cublasGetStatusName(status):
    return {13: b"CUBLAS_STATUS_EXECUTION_FAILED"}[status.value]


def cuStreamGetCaptureInfo_v2(stream, status, number, graph, nodes, count):
    current = fake_cupy.cuda.get_current_stream()
    assert stream.value == current.ptr
    status.contents.value, number.contents.value = 1, current._capture_id
    return 0


def cuThreadExchangeStreamCaptureMode(mode):
    state = fake_cupy.state
    state.thread_mode, mode.contents.value = mode.contents.value, state.thread_mode
    return 0


def cublasCreate_v2(handle):
    handle.contents.value = 1
    return 0


def _setter(name):
    def set_value(handle, value):
        assert handle.value == 1
        settings[name] = value.value or 0
        return 0

    return set_value


cublasSetPointerMode_v2, cublasSetMathMode, cublasSetStream_v2 = map(
    _setter, ("pointers", "math", "stream")
)


def cublasGemmStridedBatchedEx(*args):
    operand = [c_void_p, c_int, c_int, c_longlong]
    declared = [
        c_void_p,
        *[c_int] * 5,
        c_void_p,
        *operand,
        *operand,
        c_void_p,
        *operand,
        *[c_int] * 3,
    ]
    assert list(map(type, args)) == declared
    _, op_a, op_b, m, n, k, alpha, *rest = (arg.value for arg in args)
    a, b, beta, c, (count, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    assert (compute, settings["pointers"], a[1]) == (68, 1, b[1])
    assert c[1] in (0, a[1])
    assert settings["stream"] == fake_cupy.cuda.get_current_stream().ptr

    def column_major(address, type_, leading, stride, rows, columns, transposed=False):
        rows, columns = (columns, rows) if transposed else (rows, columns)
        assert leading >= rows
        dtype = np.dtype(TYPES[type_])
        first = memory(address, dtype.itemsize).view(f"u{dtype.itemsize}")
        view = as_strided(
            first, (count, rows, columns), np.array([stride, 1, leading]) * dtype.itemsize
        )
        return view.view(dtype).swapaxes(1, 2) if transposed else view.view(dtype)

    def work():
        (scale,), (kept,) = (memory(pointer, 4).view(np.float32) for pointer in (alpha, beta))
        assert kept == 0
        left, right = column_major(*a, m, k, op_a), column_major(*b, k, n, op_b)
        column_major(*c, m, n)[...] = left.astype(np.float32) @ right.astype(np.float32) * scale

    fake_cupy._enqueue("gemm", work)
    return 0

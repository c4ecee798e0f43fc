"""The C calls that CuPy does not offer: tensor maps, capture modes, and cuBLAS inside a graph."""

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_longlong, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from refkernels.codegen.tensor_maps import TensorMap
from refkernels.kernels.steps import Gemm, Strided

# From cuda.h.
_ITEM_TYPES = {1: 0, 2: 1, 4: 2}  # CU_TENSOR_MAP_DATA_TYPE_UINT8, _UINT16 and _UINT32
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTIONS = {128: 2, 256: 3}
_MAP = np.dtype([("opaque", np.uint64, (16,))])
_MAP_ALIGNMENT = 128
_CAPTURE_MODE_RELAXED = 2

# From library_types.h and cublas_api.h.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_POINTER_MODE_DEVICE = 1
_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_COMPUTE_32F = 68
_GEMM_DEFAULT = -1


@cache
def driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


@cache
def cublas() -> Any:
    """The library, or None where it is not installed."""
    try:
        found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas")
        return ctypes.CDLL(found.abs_path)
    except (ImportError, OSError, RuntimeError):
        return None


def _check(name: str, status: int) -> None:
    """Raise if a call into the driver or cuBLAS failed, with the library's name for the cause."""
    if not status:
        return
    if name.startswith("cublas"):
        name_of = cublas().cublasGetStatusName
        name_of.restype = c_char_p
        cause = name_of(c_int(status))
    else:
        text = ctypes.pointer(c_char_p())
        driver().cuGetErrorName(c_int(status), text)
        cause = text.contents.value
    raise RuntimeError(f"{name} failed with status {status}, {(cause or b'unknown').decode()}")


def encode_tensor_map(boxes: TensorMap, address: int) -> Any:
    """A `CUtensorMap` as a one-element array, which CuPy passes by value."""
    room = np.zeros(_MAP.itemsize + _MAP_ALIGNMENT, np.uint8)
    encoded = room[-room.ctypes.data % _MAP_ALIGNMENT :][: _MAP.itemsize].view(_MAP)
    rank = len(boxes.shape)
    status = driver().cuTensorMapEncodeTiled(
        c_void_p(encoded.ctypes.data),
        c_int(_ITEM_TYPES[boxes.item_bytes]),
        c_uint32(rank),
        c_void_p(address),
        (c_uint64 * rank)(*boxes.shape),
        (c_uint64 * rank)(*boxes.strides),
        (c_uint32 * rank)(*boxes.box),
        (c_uint32 * rank)(*[1] * rank),
        c_int(0),  # not interleaved
        c_int(_SWIZZLES[boxes.swizzle]),
        c_int(_L2_PROMOTIONS[boxes.prefetch]),
        c_int(0),  # zeros outside the tensor
    )
    _check("cuTensorMapEncodeTiled", status)
    return encoded


def capture_id(stream: int) -> int:
    """A number for the capture under way on a stream, unique in the process.

    The function's third version is missing from drivers before CUDA 12.3.
    """
    state, number = c_int(), c_uint64()
    wanted, unwanted = (ctypes.pointer(state), ctypes.pointer(number)), [None] * 3
    status = driver().cuStreamGetCaptureInfo_v2(c_void_p(stream), *wanted, *unwanted)
    _check("cuStreamGetCaptureInfo", status)
    return number.value


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate during a capture. PyTorch captures in a mode that forbids it."""
    mode = ctypes.pointer(c_int(_CAPTURE_MODE_RELAXED))
    _check("cuThreadExchangeStreamCaptureMode", driver().cuThreadExchangeStreamCaptureMode(mode))
    try:
        yield
    finally:
        driver().cuThreadExchangeStreamCaptureMode(mode)


class Cublas:
    """A handle of our own, on the current GPU. CuPy's refuses to run during graph capture."""

    def __init__(self) -> None:
        self._library, self._handle = cublas(), c_void_p()
        _check("cublasCreate", self._library.cublasCreate_v2(ctypes.pointer(self._handle)))
        # The tensor scale is alpha, and it lives on the device.
        self._call("cublasSetPointerMode_v2", c_int(_POINTER_MODE_DEVICE))
        self._call("cublasSetMathMode", c_int(_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))

    def gemm(
        self, step: Gemm, addresses: dict[str, int], alpha: int, zero: int, stream: int
    ) -> None:
        """cuBLAS is column-major, so it is asked for `y.T = w @ x.T`."""

        def matrix(m: Strided) -> tuple[Any, ...]:
            pointer, type_ = c_void_p(addresses[m.buffer]), c_int(_DATA_TYPES[m.dtype])
            return pointer, type_, c_int(max(m.strides)), c_longlong(m.batch_stride)

        self._call("cublasSetStream_v2", c_void_p(stream))
        self._call(
            "cublasGemmStridedBatchedEx",
            c_int(step.w.strides[1] == 1),  # transposed or not
            c_int(step.x.strides[1] != 1),
            *map(c_int, (step.n, step.m, step.k)),
            c_void_p(alpha),
            *matrix(step.w),
            *matrix(step.x),
            c_void_p(zero),
            *matrix(step.y),
            *map(c_int, (step.matrices, _COMPUTE_32F, _GEMM_DEFAULT)),
        )

    def _call(self, name: str, *args: Any) -> None:
        _check(name, getattr(self._library, name)(self._handle, *args))

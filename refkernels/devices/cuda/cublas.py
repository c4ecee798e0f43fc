"""cuBLAS through ctypes. CuPy's binding fixes alpha at 1, and refuses to run during a capture."""

import ctypes
import importlib
from ctypes import c_char_p, c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any

from refkernels.kernels.steps import Gemm, Strided

# From library_types.h and cublas_api.h.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_POINTER_MODE_DEVICE = 1
_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_COMPUTE_32F = 68
_GEMM_DEFAULT = -1


@cache
def library() -> Any:
    """The library, or None where it is not installed."""
    try:
        found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas")
        return ctypes.CDLL(found.abs_path)
    except (ImportError, OSError, RuntimeError):
        return None


def workspace_bytes(capability: int) -> int:
    """The size that cuBLAS's manual recommends for this architecture."""
    return (32 if capability >= 90 else 4) * 2**20


def _check(name: str, status: int) -> None:
    if status:
        name_of = library().cublasGetStatusName
        name_of.restype = c_char_p
        raise RuntimeError(f"{name} failed with status {status}, {name_of(c_int(status)).decode()}")


class Handle:
    """A handle on the current GPU. Only one thread may use it at a time."""

    def __init__(self) -> None:
        self._library, self._handle = library(), c_void_p()
        _check("cublasCreate", self._library.cublasCreate_v2(ctypes.pointer(self._handle)))
        # The tensor scale is alpha, and it lives on the device.
        self._call("cublasSetPointerMode_v2", c_int(_POINTER_MODE_DEVICE))
        self._call("cublasSetMathMode", c_int(_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))

    def use_stream(self, stream: int, workspace: int, size: int) -> None:
        """cuBLAS repeats its bits only if each stream has a workspace of its own."""
        self._call("cublasSetStream_v2", c_void_p(stream))  # which forgets the last workspace
        self._call("cublasSetWorkspace_v2", c_void_p(workspace), c_size_t(size))

    def gemm(self, step: Gemm, addresses: dict[str, int], alpha: int, zero: int) -> None:
        """cuBLAS is column-major, so it is asked for `y.T = w @ x.T`."""

        def matrix(m: Strided) -> tuple[Any, ...]:
            pointer, type_ = c_void_p(addresses[m.buffer]), c_int(_DATA_TYPES[m.dtype])
            return pointer, type_, c_int(max(m.strides)), c_longlong(m.batch_stride)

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

"""The driver calls that CuPy does not offer: tensor maps, captures, and dependent launches."""

import ctypes
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from refkernels.codegen.tensor_maps import TensorMap
from refkernels.compile import nvrtc
from refkernels.kernels.steps import Kernel

_MAP = np.dtype([("opaque", np.uint64, (16,))])
_LAST_FAULTY_DRIVER = 13010
_SMALL_TENSOR_BYTES = 128 * 1024


@cache
def bindings() -> Any:
    nvrtc.nvrtc()  # one package binds both, and this error says how to install it
    return importlib.import_module("cuda.bindings.driver")


def _call(name: str, *args: Any) -> list[Any]:
    status, *results = getattr(bindings(), name)(*args)
    if status != bindings().CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} failed with status {status.value}, {status.name}")
    return list(results)


def encode_tensor_map(boxes: TensorMap, address: int) -> np.ndarray:
    """A `CUtensorMap` as a one-element array, which CuPy passes by value. It needs a context."""
    api, swizzle = bindings(), f"{boxes.swizzle}B" if boxes.swizzle else "NONE"
    (made,) = _call(
        "cuTensorMapEncodeTiled",
        api.CUtensorMapDataType[f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * boxes.item_bytes}"],
        len(boxes.shape),
        address,
        [api.cuuint64_t(extent) for extent in boxes.shape],
        [api.cuuint64_t(stride) for stride in boxes.strides],
        [api.cuuint32_t(side) for side in boxes.box],
        [api.cuuint32_t(1) for _ in boxes.box],
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle[f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"],
        api.CUtensorMapL2promotion[f"CU_TENSOR_MAP_L2_PROMOTION_L2_{boxes.prefetch}B"],
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    encoded = np.frombuffer(bytearray(ctypes.string_at(made.getPtr(), _MAP.itemsize)), _MAP)

    # These drivers set a bit that lets Blackwell read past a small tensor, and fault. CUTLASS and
    # Triton clear it under the same conditions.
    strides = (boxes.item_bytes, *boxes.strides)
    last_item = sum((n - 1) * stride for n, stride in zip(boxes.shape, strides, strict=True))
    if last_item + 1 < _SMALL_TENSOR_BYTES and version() <= _LAST_FAULTY_DRIVER:
        encoded["opaque"][0, 1] &= ~np.uint64(1 << 21)
    return encoded


def version() -> int:
    """The newest CUDA that the driver supports: 12080 is 12.8."""
    return int(_call("cuDriverGetVersion")[0])


def launch_dependent(
    function: int, kernel: Kernel, values: Sequence[np.ndarray], stream: int
) -> None:
    """Launch a kernel that may start before the one ahead of it ends. `values` hold its args."""
    api = bindings()
    attribute, config = api.CUlaunchAttribute(), api.CUlaunchConfig()
    attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = (*kernel.grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = (*kernel.block, 1, 1)[:3]
    config.sharedMemBytes, config.hStream = kernel.shared_mem, api.CUstream(stream)
    config.attrs, config.numAttrs = [attribute], 1
    addresses = np.array([value.ctypes.data for value in values], np.uintp)
    _call("cuLaunchKernelEx", config, function, addresses.ctypes.data, 0)


def capture_id(stream: int) -> int:
    """A number for the capture under way on a stream, unique in the process."""
    return int(_call("cuStreamGetCaptureInfo", stream)[1])


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate during a capture. PyTorch captures in a mode that forbids it."""
    relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    (before,) = _call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", before)

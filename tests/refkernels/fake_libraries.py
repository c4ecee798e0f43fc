"""Stand-ins for the driver's and cuBLAS's functions, written from their documentation.

The driver's take the real types of `cuda.bindings`, and cuBLAS's take what ctypes would pass.
"""

import ctypes
import os
import re
import sys
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from functools import wraps

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

from refkernels import emulator
from refkernels.compile import nvrtc
from refkernels.devices.cuda import cublas, driver
from tests.refkernels import fake_cupy

TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}
settings = {}


def install(monkeypatch):
    """Put these in the libraries' place, and the stand-in in CuPy's."""

    @wraps(nvrtc._cached)
    def compile_and_remember(*args, original=nvrtc._cached):
        binary = original(*args)
        fake_cupy.ptx_of_cubin[binary.cubin] = binary.ptx
        return binary

    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    monkeypatch.setattr(nvrtc, "_cached", compile_and_remember)
    for name in ("device", "capability", "available", "driver", "mishaps", "faulted"):
        monkeypatch.setattr(fake_cupy.state, name, getattr(fake_cupy.state, name))
    monkeypatch.setattr(cublas, "library", lambda: sys.modules[__name__])
    for name, function in globals().items():
        if re.match("cu[A-Z]", name) and nvrtc.can_compile():
            monkeypatch.setattr(driver.bindings(), name, function)
    if torch := sys.modules.get("torch"):
        monkeypatch.setattr(torch.cuda, "device", TorchDevice)
    fake_cupy.contexts.clear()


class TorchDevice(fake_cupy.Device):
    """`torch.cuda.device`, which makes no context on the GPU that it switches back to."""

    def __init__(self, device):
        super().__init__(device.index)

    def __exit__(self, *args):
        fake_cupy.state.device = self._before


def memory(address, size):
    return np.asarray((ctypes.c_ubyte * size).from_address(address))


def current_handle():
    """The stream that CuPy launches on, which the handle 0 does not name for certain."""
    per_thread = int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0"))
    return fake_cupy.cuda.get_current_stream().ptr or (2 if per_thread else 1)


def succeed(*results):
    return driver.bindings().CUresult.CUDA_SUCCESS, *results


def no_context():
    if not getattr(fake_cupy.thread, "has_context", False):
        return (driver.bindings().CUresult.CUDA_ERROR_INVALID_CONTEXT,)


def cuDriverGetVersion():
    return succeed(fake_cupy.state.driver)


def cuTensorMapEncodeTiled(item, rank, address, shape, strides, box, steps, weave, swizzle, *_):
    api = driver.bindings()
    assert {type(n) for n in shape + strides} == {api.cuuint64_t}
    assert {type(n) for n in box + steps} == {api.cuuint32_t}
    shape, strides, box, steps = (tuple(map(int, each)) for each in (shape, strides, box, steps))
    assert (len(shape), len(strides) + 1, steps, weave.value) == (rank, rank, (1,) * rank, 0)
    size = (1, 2, 4)[item.value]
    span = size * shape[0] + sum((n - 1) * s for n, s in zip(shape[1:], strides, strict=True))
    boxes = emulator.TensorMap(
        array=memory(address, span),
        item_bytes=size,
        shape=shape,
        strides=strides,
        box=box,
        swizzle=(0, 32, 64, 128)[swizzle.value],
    )
    made, sets_bit = api.CUtensorMap(), span >= 2**17 or fake_cupy.state.driver <= 13010
    memory(made.getPtr(), 16).view(np.uint64)[:] = len(fake_cupy.tensor_maps), sets_bit << 21
    fake_cupy.tensor_maps.append(boxes)
    return no_context() or succeed(made)


def cuLaunchKernelEx(config, function, addresses, extra):
    (attribute,), kernel = config.attrs, fake_cupy.functions[function]
    assert attribute.id.name.endswith("PROGRAMMATIC_STREAM_SERIALIZATION")
    assert (config.numAttrs, attribute.value.programmaticStreamSerializationAllowed) == (1, 1)
    assert (int(config.hStream), extra) == (current_handle(), 0)
    declared = re.search(rf"(?s)\.entry {kernel._name}\((.*?)\)", kernel._ptx)[1].split(",")
    places = memory(addresses, 8 * len(declared)).view(np.uintp).tolist()
    args = [read_argument(*each) for each in zip(declared, places, strict=True)]
    grid = config.gridDimX, config.gridDimY, config.gridDimZ
    block = config.blockDimX, config.blockDimY, config.blockDimZ
    kernel._launch(grid, block, args, config.sharedMemBytes, dependent=True)
    return no_context() or succeed()


def read_argument(declaration, address):
    if "[128]" in declaration:
        return memory(address, 128).copy().view([("opaque", np.uint64, (16,))])
    if ".u32" in declaration:
        return memory(address, 4).view(np.uint32)[0]
    pointer = memory(address, 8).view(np.uint64)[0]
    return fake_cupy.array_at[int(pointer)] if pointer else pointer


def cuStreamGetCaptureInfo(stream):
    assert stream == current_handle()
    number = driver.bindings().cuuint64_t(fake_cupy.cuda.get_current_stream()._capture_id)
    return succeed(1, number, None, [], [], 0)


def cuThreadExchangeStreamCaptureMode(mode):
    before, fake_cupy.state.thread_mode = fake_cupy.state.thread_mode, mode.value
    return succeed(type(mode)(before))


def cublasGetStatusName(status):
    return {13: b"CUBLAS_STATUS_EXECUTION_FAILED"}[status.value]


def cublasCreate_v2(handle):
    handle.contents.value = 1
    return 0


def _setter(name):
    def set_value(handle, value):
        assert handle.value == 1
        settings[name] = value.value or 0
        return 0

    return set_value


cublasSetPointerMode_v2, cublasSetMathMode = map(_setter, ("pointers", "math"))


def cublasSetStream_v2(handle, stream):
    settings.update(stream=stream.value, workspace=None)
    return 0


def cublasSetWorkspace_v2(handle, workspace, size):
    assert (type(workspace), type(size)) == (c_void_p, c_size_t)
    settings["workspace"] = fake_cupy.array_at[workspace.value]
    assert settings["workspace"].nbytes >= size.value >= 4 * 2**20
    return 0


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
    assert settings["stream"] == current_handle()
    assert settings["workspace"] is not None, "streams that share a workspace may differ in bits"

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

"""PyTorch tensors as arrays: the same memory, on PyTorch's current stream."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from layoutalg.quant.placement import cupy_with_gpu
from refkernels.devices.cuda.device import LEGACY_STREAM
from refkernels.errors import MatmulError

_DTYPES = {
    np.dtype(item).name: np.dtype(item)
    for item in (ml_dtypes.bfloat16, *np.typecodes["AllInteger"], *"?efd")
}


def is_tensor(*operands: Any) -> bool:
    """Whether any is a tensor. PyTorch 2.11's compiler fails on a look into `sys.modules`."""
    for x in operands:  # noqa: SIM110, since every call pays for a generator
        if hasattr(x, "__torch_dispatch__"):
            return True
    return False


def as_array(x: Any) -> Any:
    """A CuPy or NumPy view of a tensor. Anything else is returned as it is."""
    if not is_tensor(x):
        return x
    if hasattr(x, "__tensor_flatten__"):  # a wrapper has no values behind its pointer
        x = x.clone()
    x = x.resolve_neg()
    return _view(x.data_ptr(), x.shape, x.stride(), x.dtype, x.device, x)


def borrowed(x: Any) -> Any:
    """A view that the tensor must outlive. It serves whichever tensor next has that memory."""
    return _cached_view(x.data_ptr(), x.shape, x.stride(), x.dtype, x.device)


def _view(pointer: int, shape: Any, steps: Any, dtype: Any, device: Any, owner: Any = None) -> Any:
    item = _DTYPES.get(as_dtype(dtype))
    if item is None or device.type not in ("cpu", "cuda"):
        raise MatmulError(f"a {dtype} tensor on {device} cannot be an operand")
    shape, strides = tuple(shape), tuple(step * item.itemsize for step in steps)
    if device.type == "cpu":
        stated = {"shape": shape, "strides": strides, "typestr": f"|V{item.itemsize}"}
        interface = {"version": 3, "data": (pointer or 16, False), **stated}  # 0 if it is empty
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(item)
    cupy = cupy_with_gpu()
    span = item.itemsize + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    memory = cupy.cuda.UnownedMemory(pointer, span if all(shape) else 0, owner, device.index)
    return cupy.ndarray(
        shape, dtype=item, memptr=cupy.cuda.MemoryPointer(memory, 0), strides=strides
    )


_cached_view = lru_cache(maxsize=4096)(_view)


def as_dtype(given: Any) -> Any:
    """A PyTorch dtype as NumPy names it. Anything else is returned as it is."""
    return str(given).removeprefix("torch.") if type(given).__module__ == "torch" else given


@contextmanager
def on_stream_of(tensor: Any) -> Iterator[None]:
    """Make the tensor's GPU, and PyTorch's current stream there, CuPy's current ones."""
    if not tensor.is_cuda:
        yield
        return
    torch = sys.modules["torch"]
    # CuPy follows this switch. Its own would make a context on the GPU that it switches back to.
    with torch.cuda.device(tensor.device):
        handle = torch.cuda.current_stream(tensor.device).cuda_stream or LEGACY_STREAM
        with _wrap_stream(cupy_with_gpu().cuda.Stream, tensor.device.index, handle):
            yield


@lru_cache(maxsize=256)
def _wrap_stream(stream_type: Any, gpu: int, handle: int) -> Any:
    """CuPy ties the stream to the current GPU, so `gpu` is part of the cache's key."""
    return stream_type.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))

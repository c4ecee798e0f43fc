"""PyTorch tensors as operands: shared through DLPack with no copy, on PyTorch's current stream."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from layoutalg.quant.placement import cupy_with_gpu
from refkernels.errors import MatmulError


def is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def as_array(x: Any) -> Any:
    """A CuPy or NumPy view of a tensor. Anything else is returned as it is."""
    if not is_tensor(x):
        return x
    torch = sys.modules["torch"]
    if x.requires_grad and torch.is_grad_enabled():
        raise MatmulError("no gradient flows through this product; call it under torch.no_grad()")
    library = cupy_with_gpu() if x.is_cuda else np
    try:
        if x.dtype == torch.bfloat16:  # which not every importer takes through DLPack
            return library.from_dlpack(x.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
        return library.from_dlpack(x.detach())
    except (BufferError, RuntimeError, TypeError) as error:
        raise MatmulError(f"a {x.dtype} tensor on {x.device} cannot be shared: {error}") from error


def as_dtype(given: Any) -> Any:
    """A PyTorch dtype as NumPy names it. Anything else is returned as it is."""
    return str(given).removeprefix("torch.") if type(given).__module__ == "torch" else given


def empty(like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """PyTorch allocates its own result, so that its allocator knows the stream."""
    return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))


@contextmanager
def on_stream_of(tensor: Any) -> Iterator[None]:
    """Make the tensor's GPU, and PyTorch's current stream there, CuPy's current ones."""
    if not tensor.is_cuda:
        yield
        return
    cuda, pointer = (
        cupy_with_gpu().cuda,
        sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream,
    )
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, pointer))
    with (
        cuda.Device(tensor.device.index),
        cuda.Stream.from_external(stream) if pointer else cuda.Stream.null,
    ):
        yield

"""A GPU, through CuPy's RawKernel on the current stream. Nothing here copies or synchronises."""

from functools import cache
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import numpy as np

from layoutalg import DeviceError
from layoutalg.quant.placement import cupy_with_gpu
from refkernels.devices.base import KernelDevice
from refkernels.kernels.kernel import Kernel
from refkernels.problem import Hardware


class Cuda(KernelDevice):
    name = "cuda"

    def __init__(self, cupy: Any, index: int) -> None:
        self._cupy = cupy
        card = cupy.cuda.Device(index)
        self.hardware = Hardware(
            int(card.compute_capability),
            card.attributes["MultiProcessorCount"],
            card.attributes["MaxSharedMemoryPerMultiprocessor"],
        )
        # RawModule loads a cubin only from a file, and may read it again later.
        self._folder = TemporaryDirectory(prefix="refkernels-")
        self._loaded: dict[bytes, Any] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self._cupy.empty(shape, dtype)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def launch(self, kernel: Kernel, args: tuple[Any, ...]) -> None:
        raw_kernel = self._loaded.get(kernel.cubin) or self._load(kernel)
        raw_kernel(kernel.grid, kernel.block, args, shared_mem=kernel.shared_mem)

    def _load(self, kernel: Kernel) -> Any:
        with NamedTemporaryFile(suffix=".cubin", dir=self._folder.name, delete=False) as file:
            file.write(kernel.cubin)
        raw_kernel = self._cupy.RawModule(path=file.name).get_function(kernel.name)
        raw_kernel.max_dynamic_shared_size_bytes = kernel.shared_mem
        raw_kernel.preferred_shared_memory_carveout = 100  # percent: room for two blocks
        self._loaded[kernel.cubin] = raw_kernel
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

"""The real kernels, run on NumPy arrays by the emulator. NumPy stands in for cuBLAS."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from refkernels import emulator
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.devices.base import Buffers, KernelDevice
from refkernels.hardware import Hardware
from refkernels.kernels.steps import Gemm, Kernel, Strided

_MAX_STEPS = 2**31 - 2
"""All that the emulator's clocks can count: our kernels' loops are bounded, and k may be long."""


class Emulated(KernelDevice):
    has_clock = False

    def __init__(self, hardware: Hardware) -> None:
        self.name, self.hardware = f"emulator:{hardware.arch}", hardware

    def scratch(self, name: str, size: int) -> Any:
        return np.full(size, 0xFF, np.uint8)  # NaN, so that what is left unwritten shows

    def counters(self, size: int) -> Any:
        return np.zeros(size, np.uint8)

    def launch(self, kernel: Kernel, args: tuple[Any, ...]) -> None:
        self.run(kernel, args)

    def run(self, kernel: Kernel, args: tuple[Any, ...], **options: Any) -> emulator.Report:
        launch = kernel.ptx, kernel.grid, kernel.block, args, kernel.shared_mem
        options |= {"kernel": kernel.name, "max_steps": _MAX_STEPS, "dependent": kernel.dependent}
        return emulator.run(*launch, **options)

    def encode(self, boxes: TensorMap, array: Any) -> emulator.TensorMap:
        return emulator.TensorMap(
            array=array,
            item_bytes=boxes.item_bytes,
            shape=boxes.shape,
            strides=boxes.strides,
            box=boxes.box,
            swizzle=boxes.swizzle,
        )

    def gemm(self, step: Gemm, buffers: Buffers) -> None:
        def view(matrix: Strided, *shape: int) -> Any:
            array, item = buffers[matrix.buffer], np.dtype(matrix.dtype)
            bits = array.view(f"u{item.itemsize}")
            strides = [stride * item.itemsize for stride in (matrix.batch_stride, *matrix.strides)]
            return as_strided(bits, (step.matrices, *shape), strides).view(item)

        x, w = view(step.x, step.m, step.k), view(step.w, step.n, step.k)
        alpha = buffers[step.alpha].item() if step.alpha else 1
        with np.errstate(all="ignore"):
            sums = x.astype(np.float32) @ w.astype(np.float32).swapaxes(1, 2)
            view(step.y, step.m, step.n)[...] = sums * np.float32(alpha)

"""What every device does, and the launch code that the GPU and the emulator share."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from layoutalg import QuantizedTensor
from refkernels.kernels.kernel import Kernel
from refkernels.planning.plan import Plan
from refkernels.problem import Hardware


class Device(ABC):
    name: str
    hardware: Hardware | None = None

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return np.empty(shape, dtype)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    @abstractmethod
    def multiply(self, plan: Plan, a: Any, b: Any, bias: Any, out: Any, accumulate: bool) -> None:
        """Write `a @ b + bias` to `out`, or add it."""


class KernelDevice(Device):
    @abstractmethod
    def launch(self, kernel: Kernel, args: tuple[Any, ...]) -> None: ...

    def multiply(self, plan: Plan, a: Any, b: Any, bias: Any, out: Any, accumulate: bool) -> None:
        if plan.kernels:
            self.launch(plan.kernels[0], kernel_arguments(a, b, bias, out))
        elif out.size and not accumulate:  # k = 0
            out[...] = 0 if bias is None else bias.astype(np.float32)


def kernel_arguments(a: Any, b: Any, bias: Any, out: Any) -> tuple[Any, ...]:
    """The few-rows kernel's parameters. Every stride is in its source; only m is not."""
    w, x = (a, b) if isinstance(a, QuantizedTensor) else (b, a)
    rows = np.uint32(x.size // w.shape[w.axis])
    unread = w.tensor_scale
    return x, w.packed, w.scales, w.tensor_scale, unread if bias is None else bias, out, rows

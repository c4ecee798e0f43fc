"""What every device does, and the launch code that the GPU and the emulator share."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import gcd
from typing import Any

import numpy as np

from layoutalg import QuantizedTensor, Scheme
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.hardware import Hardware, Processor
from refkernels.kernels.scheduler import COUNTERS
from refkernels.kernels.steps import Gemm, Kernel
from refkernels.planning.plan import Plan
from refkernels.problem import VECTOR_BYTES
from refkernels.problem.product import Dense, Quantized
from refkernels.problem.semirings import SEMIRINGS

Buffers = dict[str, Any]
Routed = tuple[Any, Any, Any] | None
"""The `experts`, `offsets` and `mix` of a grouped product."""


_pointer_at = ctypes.c_size_t.from_address
_HEADER = object.__basicsize__


def host_address(array: np.ndarray) -> int:
    """`array.ctypes.data` in a fifth of the time. NumPy's ABI keeps it first after the header."""
    return _pointer_at(id(array) + _HEADER).value


class Device(ABC):
    name: str
    hardware: Hardware | Processor
    has_clock = True

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return np.empty(shape, dtype)

    def is_current(self) -> bool:
        return True

    def download(self, array: Any) -> Any:
        return array

    def address(self, array: Any) -> int:
        return host_address(array)

    def overlaps(self, out: Any, arrays: Sequence[Any]) -> bool:
        for array in arrays:  # noqa: SIM110 (a generator costs a microsecond of every warm call)
            if np.shares_memory(out, array):
                return True
        return False

    def seconds(self, work: Callable[[], None]) -> float | None:
        """How long `work` keeps the device busy, if it has a clock."""
        return None

    def describe(self, x: Any) -> Any:
        """An operand without its data."""
        if isinstance(x, Dense | Quantized | None):
            return x
        if not isinstance(x, QuantizedTensor):
            return Dense(x.shape, x.strides, x.dtype, gcd(self.address(x), VECTOR_BYTES))
        buffers = map(self.describe, (x.packed, x.scales, x.tensor_scale))
        packed, scales, tensor_scale = buffers
        stated = x.shape, x.axis, x.layout, x.scale_layout, x.divides
        return Quantized(*stated, packed, scales, tensor_scale, Scheme.named(x.scheme_name))

    @abstractmethod
    def multiply(
        self, plan: Plan, a: Any, b: Any, bias: Any, out: Any, routed: Routed = None
    ) -> None:
        """Write `a @ b + bias` to `out`, or add it."""


class KernelDevice(Device):
    hardware: Hardware

    @abstractmethod
    def launch(self, kernel: Kernel, args: tuple[Any, ...]) -> None: ...

    @abstractmethod
    def gemm(self, step: Gemm, buffers: Buffers) -> None: ...

    @abstractmethod
    def encode(self, boxes: TensorMap, array: Any) -> Any:
        """A tensor map as this device's kernels take it."""

    @abstractmethod
    def counters(self, size: int) -> Any:
        """At least `size` bytes of zeros that no other running kernel uses. They are left zero."""

    def scratch(self, name: str, size: int) -> Any:
        """At least `size` bytes for one call, which gives each of its buffers its own name."""
        return self.empty((size,), np.dtype(np.uint8))

    def multiply(
        self, plan: Plan, a: Any, b: Any, bias: Any, out: Any, routed: Routed = None
    ) -> None:
        route = plan._route
        if route is None:
            if out.size and not plan._product.accumulate:  # k = 0
                identity = SEMIRINGS[plan._product.semiring].identity
                out[...] = identity if bias is None else bias.astype(np.float64)
            return
        buffers = {**named("a", a), **named("b", b), "bias": bias, "y": out}
        if routed:
            experts, offsets, buffers["mix"] = routed
            buffers["ids"] = offsets if experts is None else experts
        for operand in route.scratch:
            name, size = operand.buffer, operand.dense_bytes
            buffers[name] = self.counters(size) if name == COUNTERS else self.scratch(name, size)
        for step in route.steps:
            if isinstance(step, Kernel):
                self.launch(step, self.arguments(step, buffers))
            elif isinstance(step, Gemm):
                self.gemm(step, buffers)

    def arguments(self, kernel: Kernel, buffers: Buffers) -> tuple[Any, ...]:
        return tuple([
            buffers[arg] if type(arg) is str
            else self.encode(arg, buffers[arg.buffer]) if type(arg) is TensorMap
            else arg
            for arg in kernel.args
        ])  # fmt: skip


def named(name: str, x: Any) -> Buffers:
    """An operand's buffers, as a plan's steps name them."""
    if type(x) is QuantizedTensor:
        return {name: x.packed, name + "_scales": x.scales, name + "_tensor_scale": x.tensor_scale}
    return {name: x}

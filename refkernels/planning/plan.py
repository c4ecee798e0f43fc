"""A plan: what will run for a product, and why."""

from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from refkernels.errors import MatmulError
from refkernels.kernels import few_rows
from refkernels.kernels.kernel import Kernel
from refkernels.planning import splitting
from refkernels.planning.lowering import lower
from refkernels.planning.product import Dense, Product, Quantized, checked_product, streamed_operand
from refkernels.planning.splitting import FewRows
from refkernels.problem import Hardware

_MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What `matmul` would do. Print it to see the choice and its reasons."""

    device: str
    strategy: FewRows | None
    """None where no kernel runs."""
    kernels: tuple[Kernel, ...]
    _product: Product = field(repr=False)
    _reasons: tuple[str, ...] = field(repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return self._product.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the result."""
        return self._product.dtype

    def __repr__(self) -> str:
        return "\n  ".join([f"{self._product} on {self.device}", *self._reasons])


@lru_cache(maxsize=1024)
def make_plan(
    a: Dense | Quantized,
    b: Dense | Quantized,
    bias: Dense | None,
    out: Dense | None,
    out_dtype: np.dtype[Any] | None,
    accumulate: bool,
    strategy: FewRows | None,
    device: str,
    hardware: Hardware | None,
    names: tuple[str, str],
) -> Plan:
    """A pure function. `hardware` is None for the CPU, and errors call the operands by `names`."""
    product = checked_product(a, b, bias, out, out_dtype, accumulate, names)
    if hardware is None:
        if strategy is not None:
            raise MatmulError(
                f"{strategy} is a kernel, and the CPU runs none; try device='emulator:sm_90'"
            )
        return Plan(device, None, (), product, _on_cpu(product))
    problem = lower(product)
    if prod(product.shape) == 0 or problem.k == 0:
        return Plan(device, None, (), product, ("a dim is empty, so no kernel runs",))
    if hardware.capability < 80:
        raise MatmulError(
            f"the few-rows kernel needs sm_80 or later, and this card is {hardware.arch}"
        )

    split = strategy or splitting.choose(problem, hardware)
    shape = splitting.shape_for(problem, split, hardware)
    if shape.blocks > _MAX_BLOCKS:
        raise MatmulError(
            f"{product} takes {shape.blocks} blocks, and a launch has at most {_MAX_BLOCKS}"
        )
    kernel = few_rows.generate(problem, shape, hardware)
    why = (
        "as asked"
        if strategy
        else f"the least estimated time on {hardware.multiprocessors} multiprocessors"
    )
    reasons = (
        f"{split}: {why}",
        f"{kernel.name} for {kernel.arch}: mma.m16n8k16 on the weights as stored"
        + (", as the transposed product" if isinstance(a, Quantized) else ""),
        f"a block: {shape.lines} lines, {shape.rows} rows, {shape.steps * few_rows.STEP} k a warp"
        + (f"; m={problem.m} runs in {shape.slices} slices" if shape.slices > 1 else ""),
        f"launch: {shape.blocks} x {kernel.block[0]} threads, {kernel.shared_mem} shared bytes",
        *kernel.notes,
    )
    return Plan(device, split, (kernel,), product, reasons)


def _on_cpu(product: Product) -> tuple[str, ...]:
    streamed = streamed_operand(product.a, product.b)
    decoded = [
        f"{name} is decoded {'a strip at a time' if name == streamed else 'first, whole'}"
        for name, operand in (("a", product.a), ("b", product.b))
        if isinstance(operand, Quantized)
    ]
    return ("numpy.matmul", *decoded)

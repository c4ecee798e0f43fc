"""Counts for sm_120's block-scaled kernel, from its SASS and from the emulator."""

from typing import NamedTuple

import numpy as np

from refkernels.api import plan
from refkernels.bench import random_weights, show
from refkernels.bench.sass import disassemble
from refkernels.devices.base import named
from refkernels.devices.emulated import Emulated
from refkernels.hardware import CARDS
from refkernels.kernels.cuda.block_scaled.choices import BlockScaled
from refkernels.kernels.cuda.block_scaled.layouts import LINES, STEP, Shape
from refkernels.kernels.steps import Kernel
from refkernels.problem.product import placeholder

_DEVICE = Emulated(CARDS["RTX 5090"])
_ROWS = (8, 32, 64, 512)


class Loop(NamedTuple):
    """The consumers' main loop."""

    mmas: int
    others: int
    registers: int
    spills: int


def loop_of(kernel: Kernel) -> Loop:
    sass = disassemble(kernel.cubin)
    mmas = sum("MMA" in text.split()[0] for text in sass.inner_loop)
    return Loop(mmas, len(sass.inner_loop) - mmas, sass.registers, sass.spills)


def one_tile(rows: int) -> tuple[Kernel, int]:
    """The kernel for one tile of two steps, and the bank conflicts that the emulator counts."""
    x, w = random_weights(rows, 2 * STEP), random_weights(LINES, 2 * STEP)
    y = np.empty((rows, LINES), np.float32)
    (kernel,) = plan(x, w.T, out=y, strategy=BlockScaled(rows=rows), device=_DEVICE.name).kernels
    arguments = _DEVICE.arguments(kernel, named("a", x) | named("b", w) | {"y": y})
    return kernel, _DEVICE.run(kernel, arguments).bank_conflicts


def _row(m: int, size: int) -> list[object]:
    x, w = placeholder((m, size), "nvfp4"), placeholder((size, size), "nvfp4", tile=(128, 8))
    chosen = plan(x, w.T, out_dtype="bfloat16", device=_DEVICE.name)
    rows, loop = getattr(chosen.strategy, "rows", LINES), loop_of(chosen.kernels[-1])
    return [
        m,
        chosen.strategy,
        len(chosen.kernels),
        Shape(rows, weights_are_a=rows < LINES).stages(_DEVICE.hardware),
        f"{loop.others / loop.mmas:.2f}",
        loop.registers,
        loop.spills,
        one_tile(rows)[1],
    ]


def report(size: int = 8192) -> None:
    columns = "m, strategy, launches, stages, other SASS an mma, registers, spills, bank conflicts"
    show(
        f"NVFP4 by NVFP4 for {_DEVICE.hardware.arch}, at n = k = {size}:",
        columns.split(", "),
        (_row(m, size) for m in _ROWS),
    )

"""What can be known of the kernels with no GPU: counts from their SASS, and from the emulator."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from layoutalg import QuantizedTensor
from layoutalg.quant.blocks import in_tiles
from refkernels import conversion
from refkernels.api import plan
from refkernels.bench import random_weights, show
from refkernels.bench.sass import disassemble
from refkernels.devices.base import named
from refkernels.devices.emulated import Emulated
from refkernels.emulator import Report
from refkernels.emulator.memory import SECTOR
from refkernels.hardware import CARDS
from refkernels.kernels.few_rows.layouts import BLOCKS_PER_SM
from refkernels.kernels.steps import Kernel
from refkernels.planning.plan import Plan
from refkernels.problem import ceil_div
from refkernels.problem.product import placeholder

_CARD = CARDS["H100"]
_DEVICE = Emulated(_CARD)
_CASES = (
    ("nvfp4", ml_dtypes.bfloat16, (8, 16, 32, 64, 512)),
    ("nvfp4", np.float16, (8, 32, 512)),
    ("mxfp4", ml_dtypes.bfloat16, (8, 512)),
)
_SAMPLED_CLUSTERS = 2
_WEIGHTS_PER_LANE_AND_MMA = 16 * 16 // 32
_REGISTERS_PER_SM = 2**16


class Figures(NamedTuple):
    instructions_per_weight: float
    registers: int
    spills: int
    shared_mem: int
    copy_bytes: int
    """The narrowest `cp.async`."""
    bytes_in_flight_per_sm: int
    """Of `cp.async` only, so it says nothing of the many-rows kernel."""
    bank_conflicts: int
    sectors_per_stored: float
    """Of weights and scales, for each pass over them."""


def emulate(chosen: Plan, x: Any, q: Any, y: Any, **options: Any) -> Report:
    """Run only the last kernel of a plan for `x @ q.T`, on whatever its scratch holds."""
    buffers = named("a", x) | named("b", q) | {"y": y}
    for operand in chosen._route.scratch if chosen._route else ():
        buffers[operand.buffer] = np.zeros(operand.dense_bytes, np.uint8)
    return _DEVICE.run(
        chosen.kernels[-1], _DEVICE.arguments(chosen.kernels[-1], buffers), **options
    )


def figures(q: QuantizedTensor, m: int, dtype: Any) -> tuple[Plan, Figures]:
    """For a power of two from 8 to 512 rows on an H100. The emulator runs two of the clusters."""
    x = np.random.default_rng(1).standard_normal((m, q.shape[1])).astype(dtype)
    y = np.empty((m, q.shape[0]), dtype)
    chosen = plan(x, q.T, out=y, device=_DEVICE.name)
    kernel = chosen.kernels[-1]
    sass, rows = disassemble(kernel.cubin), getattr(chosen.strategy, "rows", m)
    mmas = sum("MMA" in text.split()[0] for text in sass.inner_loop)
    weights = mmas * _WEIGHTS_PER_LANE_AND_MMA / (m // 8 if kernel.name == "few_rows" else 1)
    copies = [text.split()[0] for text in sass.instructions if text.startswith("LDGSTS.")]

    (blocks,), (threads,) = kernel.grid, kernel.block
    report = emulate(
        chosen, x, q, y, blocks=np.linspace(0, blocks - 1, _SAMPLED_CLUSTERS).astype(int).tolist()
    )
    _, codes, scales, *_ = report.sectors_by_arg
    stored = (
        (q.packed.nbytes + q.scales.nbytes) / SECTOR * ceil_div(m, rows) * report.blocks / blocks
    )
    resident = min(
        BLOCKS_PER_SM,
        _CARD.blocks_that_fit(kernel.shared_mem),
        _REGISTERS_PER_SM // (sass.registers * threads),
        ceil_div(blocks, _CARD.multiprocessors),
    )
    return chosen, Figures(
        instructions_per_weight=len(sass.inner_loop) / weights,
        registers=sass.registers,
        spills=sass.spills,
        shared_mem=kernel.shared_mem,
        copy_bytes=min(16 if ".128" in c else 8 if ".64" in c else 4 for c in copies),
        bytes_in_flight_per_sm=report.bytes_in_flight * resident,
        bank_conflicts=report.bank_conflicts,
        sectors_per_stored=(codes + scales) / stored,
    )


def other_kernels(size: int) -> list[Kernel]:
    """Those with no tensor-core loop, for bfloat16."""
    dense, q = (
        placeholder((size, size), ml_dtypes.bfloat16),
        placeholder((size, size), "nvfp4", tile=(128, 8)),
    )

    def kernels(strategy: str, **options: Any) -> tuple[Kernel, ...]:
        return plan(dense, q.T, strategy=strategy, device=_CARD.name, **options).kernels

    return [
        kernels("many_rows")[0],
        *conversion.quantizer_kernels(dense, in_tiles(q.shape, (128, 8)), _CARD),
        *kernels("decode_first", out_dtype=np.float16),
        *kernels("floor"),
    ]


def _staged_row(size: int, weights: str, card: str) -> list[Any]:
    x, w = placeholder((size, size), "bfloat16"), placeholder((size, size), weights)
    chosen = plan(x, w.T, strategy="staged", device=card)
    sass = disassemble(chosen.kernels[0].cubin)
    counts = len(sass.inner_loop), sum(text.startswith("HMMA") for text in sass.inner_loop)
    return [
        weights,
        card,
        getattr(chosen.strategy, "tile", ""),
        *counts,
        sass.registers,
        sass.spills,
    ]


def report(size: int = 8192) -> None:
    rows = []
    for scheme, dtype, ms in _CASES:
        q = random_weights(size, size, scheme)
        for m in ms:
            chosen, f = figures(q, m, dtype)
            in_flight = f.bytes_in_flight_per_sm // 1024 if len(chosen.kernels) == 1 else "-"
            rows.append(
                [
                    scheme,
                    np.dtype(dtype),
                    m,
                    chosen.strategy,
                    f"{f.instructions_per_weight:.2f}",
                    f.registers,
                    f.spills,
                    f.shared_mem // 1024,
                    in_flight,
                    f.bank_conflicts,
                    f"{f.sectors_per_stored:.2f}",
                ]
            )
    show(
        f"No GPU found. Counts, not timings, for {_CARD.arch} at n = k = {size}, tile (128, 8):",
        [
            "weights",
            "x",
            "m",
            "strategy",
            "SASS a weight",
            "registers",
            "spills",
            "shared KB",
            "KB in flight a SM",
            "bank conflicts",
            "sectors read / stored",
        ],
        rows,
    )
    show(
        f"The staged kernel's mma leaf in bfloat16, at m = n = k = {size // 2}:",
        ["weights", "card", "tile", "SASS in the loop", "of them HMMA", "registers", "spills"],
        (_staged_row(size // 2, *each) for each in (("bfloat16", "H100"), ("nvfp4", "A100"))),
    )
    compiled = {
        kernel.name: disassemble(kernel.cubin, kernel.name) for kernel in other_kernels(size)
    }
    show(
        "The other kernels:",
        ["kernel", "instructions", "registers", "spills"],
        (
            [name, len(sass.instructions), sass.registers, sass.spills]
            for name, sass in compiled.items()
        ),
    )

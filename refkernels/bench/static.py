"""What can be known of the kernels with no GPU: counts from their SASS, and from the emulator."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import ml_dtypes
import numpy as np

from layoutalg import QuantizedTensor
from layoutalg.quant.blocks import in_tiles
from refkernels import conversion
from refkernels.api import plan
from refkernels.bench import block_scaled, random_weights, scheduling, show
from refkernels.bench.sass import disassemble
from refkernels.bench.scheduling import CARD, planned
from refkernels.devices.base import named
from refkernels.devices.emulated import Emulated
from refkernels.emulator import Report
from refkernels.emulator.memory import SECTOR
from refkernels.kernels.cuda.many_rows.choices import ManyRows
from refkernels.kernels.routine import Strategy
from refkernels.kernels.scheduler import Schedule
from refkernels.kernels.steps import Kernel
from refkernels.planning.plan import Plan
from refkernels.problem import ceil_div
from refkernels.problem.product import placeholder

_DEVICE = Emulated(CARD)
_COMPILED = (
    ("H100", "nvfp4", "bfloat16", (8, 16, 32, 64, 128, 384, 512)),
    ("H100", "nvfp4", "float16", (8, 512)),
    ("H100", "mxfp4", "bfloat16", (8, 512)),
    ("B200", "nvfp4", "float16", (8,)),
    ("RTX 5090", "nvfp4", "float16", (8,)),
)
_HARD = ((32, 3584, 18944), (128, 4096, 4096))
"""`(m, n, k)` at which few rows need the most registers, and many rows the most instructions."""
_EMULATED = (("nvfp4", 8), ("nvfp4", 32), ("nvfp4", 64), ("nvfp4", 512), ("mxfp4", 64))
_EMULATED_K = 1024
"""For the many-rows kernel, whose blocks would take minutes over a long k."""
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
    """Run only the last kernel of a plan for `x @ q.T`, on scratch that holds zeros."""
    buffers = named("a", x) | named("b", q) | {"y": y}
    for operand in chosen._route.scratch if chosen._route else ():
        buffers[operand.buffer] = np.zeros(operand.dense_bytes, np.uint8)
    return _DEVICE.run(
        chosen.kernels[-1], _DEVICE.arguments(chosen.kernels[-1], buffers), **options
    )


def figures(
    q: QuantizedTensor, m: int, dtype: Any, strategy: Strategy | None = None
) -> tuple[Plan, Figures]:
    """For weights of whole tiles on an H100. The emulator runs the last block, or its cluster."""
    x = np.random.default_rng(1).standard_normal((m, q.shape[1])).astype(dtype)
    y = np.empty((m, q.shape[0]), dtype)
    chosen = plan(x, q.T, out=y, strategy=strategy, device=_DEVICE.name)
    kernel = chosen.kernels[-1]
    sass, schedule = disassemble(kernel.cubin), cast(Schedule, kernel.schedule)
    copies = [text.split()[0] for text in sass.instructions if text.startswith("LDGSTS.")]

    (blocks,), (threads,) = kernel.grid, kernel.block
    report = emulate(chosen, x, q, y, blocks=[blocks - 1])
    _, codes, scales, *_ = report.sectors_by_arg
    k = sum(
        min(piece.end * schedule.depth, q.shape[1]) - piece.begin * schedule.depth
        for piece in schedule.pieces(schedule.workers - 1)
    )
    stored = (q.packed.nbytes + q.scales.nbytes) * schedule.lines * k / np.prod(q.shape) / SECTOR
    resident = min(
        CARD.blocks_that_fit(kernel.shared_mem),
        _REGISTERS_PER_SM // (sass.registers * threads),
        ceil_div(blocks, CARD.multiprocessors),
    )
    return chosen, Figures(
        instructions_per_weight=sass.per_weight(schedule),
        registers=sass.registers,
        spills=sass.spills,
        shared_mem=kernel.shared_mem,
        copy_bytes=min(16 if ".128" in c else 8 if ".64" in c else 4 for c in copies),
        bytes_in_flight_per_sm=report.bytes_in_flight * resident,
        bank_conflicts=report.bank_conflicts,
        sectors_per_stored=float((codes + scales) / stored),
    )


def other_kernels(size: int) -> list[Kernel]:
    """Those with no tensor-core loop, for bfloat16."""
    dense, q = (
        placeholder((size, size), ml_dtypes.bfloat16),
        placeholder((size, size), "nvfp4", tile=(128, 8)),
    )

    def kernels(strategy: str, **options: Any) -> tuple[Kernel, ...]:
        return plan(dense, q.T, strategy=strategy, device=CARD.name, **options).kernels

    return [
        planned(512, size, size).kernels[0],
        *conversion.quantizer_kernels(dense, in_tiles(q.shape, (128, 8)), CARD),
        *kernels("decode_first", out_dtype=np.float16),
        *kernels("floor"),
    ]


def _compiled_row(card: str, scheme: str, dtype: str, m: int, n: int, k: int) -> list[Any]:
    kernel = planned(m, n, k, scheme, dtype, card).kernels[-1]
    sass, schedule = disassemble(kernel.cubin), cast(Schedule, kernel.schedule)
    return [
        *(card, f"{scheme} {n} x {k}", dtype, m, kernel.name),
        f"{schedule.rows} x {schedule.lines}",
        f"{sass.per_weight(schedule):.2f}",
        *(sass.registers, sass.spills, kernel.shared_mem // 1024),
        sass.two_byte_stores,
    ]


def _emulated_row(size: int, scheme: str, m: int) -> list[Any]:
    tiling = planned(m, size, size, scheme).strategy
    k, by_tma = size, isinstance(tiling, ManyRows)
    if isinstance(tiling, ManyRows):
        k, tiling = min(size, _EMULATED_K), replace(tiling, blocks=1, split=False)
    chosen, f = figures(random_weights(size, k, scheme), m, ml_dtypes.bfloat16, tiling)
    in_flight = "-" if by_tma else f.bytes_in_flight_per_sm // 1024
    counts = in_flight, f.bank_conflicts, f"{f.sectors_per_stored:.2f}"
    return [f"{scheme} {size} x {k}", m, chosen.kernels[-1].name, *counts]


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


def _columns(names: str) -> list[str]:
    return names.split(", ")


def report(size: int = 8192) -> None:
    print("No GPU found. Counts, not timings, for weights in tiles of (128, 8).\n")
    scheduling.report()
    cases = [(*case, m, size, size) for *case, ms in _COMPILED for m in ms]
    cases += [(CARD.name, "nvfp4", "bfloat16", *shape) for shape in _HARD]
    show(
        "The machine code of the default plans:",
        _columns(
            "card, weights, x, m, kernel, rows x lines, SASS a weight, registers, spills, "
            "shared KB, two-byte stores"
        ),
        scheduling.side_by_side(_compiled_row, cases),
    )
    show(
        "One block or cluster on the emulator, in bfloat16:",
        _columns("weights, m, kernel, KB in flight a SM, bank conflicts, sectors read / stored"),
        (_emulated_row(size, *case) for case in _EMULATED),
    )
    show(
        f"The staged kernel's mma leaf in bfloat16, at m = n = k = {size // 2}:",
        _columns("weights, card, tile, SASS in the loop, of them HMMA, registers, spills"),
        (_staged_row(size // 2, *each) for each in (("bfloat16", "H100"), ("nvfp4", "A100"))),
    )
    block_scaled.report(size)
    compiled = {
        kernel.name: disassemble(kernel.cubin, kernel.name) for kernel in other_kernels(size)
    }
    show(
        "The other kernels:",
        _columns("kernel, instructions, registers, spills"),
        (
            [name, len(sass.instructions), sass.registers, sass.spills]
            for name, sass in compiled.items()
        ),
    )

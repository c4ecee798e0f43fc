"""What can be known of the kernel with no GPU: counts from its SASS, and from the emulator."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from layoutalg import QuantizedTensor
from refkernels.api import plan
from refkernels.bench import random_weights, show
from refkernels.bench.sass import disassemble
from refkernels.devices.base import kernel_arguments
from refkernels.devices.emulated import emulate
from refkernels.emulator.memory import SECTOR
from refkernels.kernels.few_rows import BLOCKS_PER_SM
from refkernels.problem import CARDS

_CARD = CARDS["sm_90"]
_SAMPLED_CLUSTERS = 4
_WEIGHTS_PER_LANE_AND_MMA = 16 * 16 // 32
_REGISTERS_PER_SM = 2**16


class Figures(NamedTuple):
    instructions_per_weight: float
    registers: int
    spills: int
    copy_bytes: int
    """The narrowest asynchronous copy."""
    bytes_in_flight_per_sm: int
    bank_conflicts: int
    sectors_per_stored: float
    """Of weights and scales."""


def figures(q: QuantizedTensor, m: int, dtype: Any) -> Figures:
    """For m of 8, 16 or 32 on an H100. The emulator runs a few clusters, spread over the grid."""
    x = np.random.default_rng(1).standard_normal((m, q.shape[1])).astype(dtype)
    y = np.empty((m, q.shape[0]), dtype)
    (kernel,) = plan(x, q.T, out=y, device=f"emulator:{_CARD.arch}").kernels
    sass = disassemble(kernel.cubin)
    weights = (
        sum(text.startswith("HMMA") for text in sass.inner_loop) * _WEIGHTS_PER_LANE_AND_MMA * 8 / m
    )
    copies = [text.split()[0] for text in sass.instructions if text.startswith("LDGSTS")]

    (blocks,), (threads,) = kernel.grid, kernel.block
    sample = np.linspace(0, blocks - 1, _SAMPLED_CLUSTERS).astype(int).tolist()
    report = emulate(kernel, kernel_arguments(x, q.T, None, y), sample)
    _, codes, scales, *_ = report.sectors_by_arg
    stored = (q.packed.nbytes + q.scales.nbytes) / SECTOR * report.blocks / blocks
    resident = min(
        BLOCKS_PER_SM,
        _CARD.blocks_that_fit(kernel.shared_mem),
        _REGISTERS_PER_SM // (sass.registers * threads),
        -(-blocks // _CARD.multiprocessors),
    )
    return Figures(
        instructions_per_weight=len(sass.inner_loop) / weights,
        registers=sass.registers,
        spills=sass.spills,
        copy_bytes=min(16 if ".128" in c else 8 if ".64" in c else 4 for c in copies),
        bytes_in_flight_per_sm=report.bytes_in_flight * resident,
        bank_conflicts=report.bank_conflicts,
        sectors_per_stored=(codes + scales) / stored,
    )


def report(size: int = 8192) -> None:
    q = random_weights(size, size)
    rows = []
    for dtype in (ml_dtypes.bfloat16, np.float16):
        for m in (8, 16, 32):
            f = figures(q, m, dtype)
            rows.append([
                np.dtype(dtype), m, f"{f.instructions_per_weight:.2f}", f.registers, f.spills,
                f.copy_bytes, f.bytes_in_flight_per_sm // 1024, f.bank_conflicts,
                f"{f.sectors_per_stored:.2f}",
            ])  # fmt: skip
    show(
        f"No GPU found. Counts, not timings, for {_CARD.arch} at n = k = {size}, tile (128, 8):",
        ["x", "m", "SASS a weight", "registers", "spills", "bytes a copy", "KB in flight a SM",
         "bank conflicts", "sectors read / stored"],
        rows,
    )  # fmt: skip

"""What can be counted with no GPU: how default plans fill an H100, and their machine code."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from refkernels.api import plan
from refkernels.bench import new_picture, show
from refkernels.bench.sass import disassemble
from refkernels.hardware import CARDS
from refkernels.problem.product import placeholder

LAYERS = (
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),  # Llama 3 8B
    *((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),  # Llama 3 70B
    *((24576, 4096), (4096, 12288)),  # Qwen3 8B, whose first two are Llama's
    *((10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)),  # Qwen3 32B
)
"""`(n, k)` of the projections: q, k and v together, out, gate and up together, and down."""
ROWS = range(8, 513, 8)
COMPILED = [
    *(("H100", "nvfp4", "bfloat16", m) for m in (8, 16, 32, 64, 128, 512)),
    *(("H100", "nvfp4", "float16", m) for m in (8, 512)),
    *(("H100", "mxfp4", "bfloat16", m) for m in (8, 512)),
    ("B200", "nvfp4", "float16", 8),
]


def default_kernel(
    m: int, n: int, k: int, scheme: str = "nvfp4", dtype: str = "bfloat16", card: str = "H100"
) -> Any:
    """The last kernel of the default plan, for weights in tile order."""
    x, w = placeholder((m, k), dtype), placeholder((n, k), scheme, tile=(128, 8))
    return plan(x, w.T, device=card).kernels[-1]


def count_fills(sizes: Iterable[int]) -> Any:
    """The fill of an H100, for each m and each layer."""
    count = CARDS["H100"].multiprocessors
    return np.array([
        [default_kernel(m, n, k).schedule.fill(m * n * k, count) for n, k in LAYERS] for m in sizes
    ])  # fmt: skip


def report(size: int = 8192, *, plot_path: Path | None = None) -> None:
    print("No GPU found. These are counts, not timings.\n")
    fills = count_fills(ROWS)
    means = fills.mean(1)
    show(
        f"Mean fill of an H100 on {len(LAYERS)} layers. Over all m it is {fills.mean():.3f}:",
        ["m", *(f"+ {8 * i}" for i in range(8))],
        ([ROWS[i], *(f"{fill:.2f}" for fill in means[i : i + 8])] for i in range(0, len(ROWS), 8)),
    )
    if plot_path:
        axes = new_picture(8, 3).add_subplot(xlabel="m", ylabel="fill of an H100", ylim=(0, 1))
        axes.fill_between(ROWS, fills.min(1), fills.max(1), alpha=0.2, label="all the layers")
        axes.plot(ROWS, means, label="their mean")
        axes.legend(loc="lower right").figure.savefig(plot_path)

    def count_code(case: tuple[str, str, str, int]) -> list[object]:
        card, scheme, dtype, m = case
        kernel = default_kernel(m, size, size, scheme, dtype, card)
        code = disassemble(kernel.cubin)
        per_weight = f"{code.per_weight(kernel.schedule):.2f}"
        return [*case, kernel.name, per_weight, code.registers, code.spills]

    with ThreadPoolExecutor(4) as pool:  # the compiler runs outside Python's lock
        show(
            f"The machine code of the default plans, at n = k = {size}:",
            ["card", "weights", "x", "m", "kernel", "SASS a weight", "registers", "spills"],
            pool.map(count_code, COMPILED),
        )

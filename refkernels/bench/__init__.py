"""What `refkernels bench` measures."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from layoutalg import QuantizedTensor, Scheme


def random_weights(
    n: int, k: int, scheme: str = "nvfp4", *, stack: tuple[int, ...] = ()
) -> QuantizedTensor:
    """Random codes and ordinary scales, in tile order."""
    random = np.random.default_rng(0)
    codes = random.integers(0, 256, (*stack, n, k // 2), np.uint8)
    scales = random.integers(
        0x60, 0x7F, (*stack, n, k // Scheme.named(scheme).block_size), np.uint8
    )
    factor = 1e-4 if scheme == "nvfp4" else 1
    return QuantizedTensor.from_packed(codes, scales, factor, scheme=scheme).to_tile_order()


def median_seconds(
    jobs: Sequence[Callable[[], object]],
    repeats: int,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Each job's median time. They run in turn, so that a busy moment costs them all alike."""
    times = np.zeros((repeats, len(jobs)))
    for repeat in range(repeats):
        for i, job in enumerate(jobs):
            start = clock()
            job()
            times[repeat, i] = clock() - start
    return [float(median) for median in np.median(times, axis=0)]


def show(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table as Markdown."""
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    print(title)
    Console(width=200, markup=False).print(table)


def new_picture(width: float, height: float) -> Any:
    """A matplotlib figure of this many inches."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install '.[plot]'") from None
    return Figure(figsize=(width, height), layout="constrained")

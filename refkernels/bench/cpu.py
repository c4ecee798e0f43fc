"""The quantizer on the CPU, beside a plain copy of its input."""

import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

from layoutalg import quantize
from refkernels.bench import median_seconds, show

_REPEATS = 9


def scratch_bytes(work: Callable[[], Any]) -> int:
    """The most memory that `work` holds at once, beyond its result."""
    tracemalloc.start()
    try:
        result = work()
        return tracemalloc.get_traced_memory()[1] - int(result.nbytes)
    finally:
        tracemalloc.stop()


def report(size: int = 4096) -> None:
    w = np.random.default_rng(0).standard_normal((size, size), np.float32)
    q = quantize(w)
    jobs: dict[str, Callable[[], Any]] = {
        "copy": w.copy,
        "quantize": lambda: quantize(w),
        "dequantize": q.dequantize,
        "dequantize from tile order": q.to_tile_order().dequantize,
    }
    median = dict(zip(jobs, median_seconds(list(jobs.values()), _REPEATS), strict=True))
    show(
        f"On the CPU, {size} x {size} float32, median of {_REPEATS}:",
        ["", "ms", "times the copy", "scratch MB"],
        (
            [
                name,
                f"{1e3 * t:.1f}",
                f"{t / median['copy']:.1f}",
                f"{scratch_bytes(jobs[name]) / 1e6:.1f}",
            ]
            for name, t in median.items()
        ),
    )

"""Drawing a real matrix."""

from collections.abc import Callable

import numpy as np

from layoutalg import quantize, viz
from refkernels.bench import median_seconds, show

_REPEATS = 5


def report(shape: tuple[int, int] = (4096, 14336)) -> None:
    w = np.random.default_rng(0).standard_normal(shape, np.float32)
    q = quantize(w).to_tile_order()
    jobs: dict[str, Callable[[], viz.Picture]] = {
        "tile": lambda: viz.tile(q),
        "grid": lambda: viz.grid(q.layout),
        "error_map": lambda: viz.error_map(w, q),
        "code_use": lambda: viz.code_use(q),
    }
    seconds = median_seconds(list(jobs.values()), _REPEATS)
    show(
        f"Pictures of {shape[0]} x {shape[1]} in tile order, median of {_REPEATS}:",
        ["picture", "ms", "kB"],
        (
            [name, f"{1e3 * took:.0f}", f"{len(draw().svg.encode()) / 1e3:.0f}"]
            for (name, draw), took in zip(jobs.items(), seconds, strict=True)
        ),
    )

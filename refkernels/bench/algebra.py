"""The layout algebra's speed, beside tensor-layouts. Neither library caches anything here."""

import importlib
import random
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import layoutalg as la
from refkernels.bench import median_seconds, show


def random_pair(source: random.Random) -> tuple[la.Layout, la.Layout]:
    """A power-of-two layout with gaps, and another that indexes it."""

    def draw(bits: int, spread: int) -> la.Layout:
        cuts = sorted(source.sample(range(1, bits), source.randint(1, 3)))
        extents = [2 ** (end - start) for start, end in zip([0, *cuts], [*cuts, bits], strict=True)]
        fragments = [
            (extent, prod(extents[:i]) * 2 ** min(i, spread)) for i, extent in enumerate(extents)
        ]
        source.shuffle(fragments)
        half = len(fragments) // 2
        return la.Layout([fragments[:half], fragments[half:]])

    return draw(12, source.randint(0, 2)), draw(8, source.randint(0, 2))


def as_peer(peer: Any, layout: la.Layout) -> Any:
    """The tensor-layouts layout of the same flat index."""
    shape, strides = (
        tuple(tuple(fragment[side] for fragment in dim[::-1]) for dim in layout.dims[::-1])
        for side in (0, 1)
    )
    return peer.Layout(shape, strides)


def report(count: int = 500, side: int = 256) -> None:
    try:
        peer = importlib.import_module("tensor_layouts")
    except ImportError:
        raise ImportError("this benchmark needs its peer: pip install tensor-layouts") from None
    source = random.Random(0)
    ours = [random_pair(source) for _ in range(count)]
    theirs = [(as_peer(peer, a), as_peer(peer, b)) for a, b in ours]
    rows = []

    def compare(name: str, jobs: list[Any], calls: int, repeats: int) -> None:
        us, them = (1e6 * seconds / calls for seconds in median_seconds(jobs, repeats))
        rows.append([name, f"{us:,.1f}", f"{them:,.1f}", f"{them / us:,.1f}"])

    operations: dict[str, Callable[[Any, Any, Any], object]] = {
        "compose": lambda library, a, b: library.compose(a, b),
        "complement": lambda library, a, b: library.complement(a, 2**16),
        "coalesce": lambda library, a, b: library.coalesce(a),
    }
    for name, operation in operations.items():
        both = (la, ours), (peer, theirs)
        compare(name, [partial(_apply_to_each, operation, *each) for each in both], count, 9)
    big = la.tile_order.rows_read(side, side, (128, 8), 4)
    listed = as_peer(peer, big)
    jobs = [big.offsets, lambda: [*map(listed, range(big.size))]]
    compare(f"all {big.size:,} offsets", jobs, 1, 3)
    show(
        f"Beside tensor-layouts {peer.__version__}, on {count} random power-of-two layouts:",
        ["", "us", "tensor-layouts us", "times as fast"],
        rows,
    )


def _apply_to_each(operation: Callable[..., object], library: Any, pairs: list[Any]) -> None:
    for a, b in pairs:
        operation(library, a, b)

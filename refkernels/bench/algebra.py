"""The layout algebra's speed, beside tensor-layouts. Neither library caches anything here."""

import importlib
import random
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import layoutalg as la
from refkernels.bench import median_seconds, random_weights, show


def random_pair(source: random.Random) -> tuple[la.Layout, la.Layout]:
    """A power-of-two layout with gaps, and another that indexes it."""

    def stated(bits: int, spread: int) -> la.Layout:
        cuts = sorted(source.sample(range(1, bits), source.randint(1, 3)))
        extents = [2 ** (end - start) for start, end in zip([0, *cuts], [*cuts, bits], strict=True)]
        fragments = [
            (extent, prod(extents[:i]) * 2 ** min(i, spread)) for i, extent in enumerate(extents)
        ]
        source.shuffle(fragments)
        half = len(fragments) // 2
        return la.Layout([fragments[:half], fragments[half:]])

    return stated(12, source.randint(0, 2)), stated(8, source.randint(0, 2))


def as_peer(peer: Any, layout: la.Layout) -> Any:
    """The tensor-layouts layout of the same flat index."""
    shape, strides = (
        tuple(tuple(fragment[side] for fragment in dim[::-1]) for dim in layout.dims[::-1])
        for side in (0, 1)
    )
    return peer.Layout(shape, strides)


def report(pairs: int = 500, side: int = 1024, lines: int = 4096, k: int = 14336) -> None:
    try:
        peer = importlib.import_module("tensor_layouts")
    except ImportError:
        print("The comparison is skipped: it needs `pip install tensor-layouts`.")
    else:
        _beside_peer(peer, pairs, side)
    _at_real_sizes(lines, k)


def _beside_peer(peer: Any, count: int, side: int) -> None:
    source = random.Random(0)
    ours = [random_pair(source) for _ in range(count)]
    theirs = [(as_peer(peer, a), as_peer(peer, b)) for a, b in ours]
    rows = []

    def compare(
        name: str, mine: Callable[[], object], other: Callable[[], object], calls: int, repeats: int
    ) -> None:
        us, them = (1e6 * t / calls for t in median_seconds([mine, other], repeats))
        rows.append([name, f"{us:,.1f}", f"{them:,.1f}", f"{them / us:,.1f}"])

    operations: dict[str, Callable[[Any, Any, Any], object]] = {
        "compose": lambda library, a, b: library.compose(a, b),
        "complement": lambda library, a, b: library.complement(a, 2**16),
        "coalesce": lambda library, a, b: library.coalesce(a),
    }
    for name, operation in operations.items():
        jobs = [
            partial(_each, operation, library, given)
            for library, given in ((la, ours), (peer, theirs))
        ]
        compare(name, jobs[0], jobs[1], count, 9)
    big = la.tile_order.rows_read(side, side, (128, 8), 4)
    listed = as_peer(peer, big)
    compare(
        f"all {big.size:,} offsets", big.offsets, lambda: [listed(i) for i in range(big.size)], 1, 3
    )
    show(
        f"Beside tensor-layouts {peer.__version__}, on {count} random power-of-two layouts:",
        ["", "us", "tensor-layouts us", "times as fast"],
        rows,
    )


def _each(operation: Callable[[Any, Any, Any], object], library: Any, pairs: list[Any]) -> None:
    for a, b in pairs:
        operation(library, a, b)


def _pack_tiles(codes: Any) -> Any:
    pairs = codes[:, 0::2] | codes[:, 1::2] << 4
    return pairs.reshape(len(codes) // 8, 8, -1, 64).swapaxes(1, 2).copy()


def _at_real_sizes(lines: int, k: int) -> None:
    rows = []
    for n in (lines, 10 * lines):
        a, b = (la.tile_order.rows_read(k, n, (128, 8), words) for words in (4, 64))
        times = median_seconds([partial(la.same_addresses, a, b), partial(la.is_injective, a)], 999)
        rows.append([f"{n} x {k}", *(f"{1e6 * t:.0f}" for t in times)])
    show("Proofs about tile order:", ["", "same_addresses us", "is_injective us"], rows)

    swizzled = la.Swizzled(
        la.tile_order.rows_read(k, lines, (128, 8), 4), la.atoms.SWIZZLE_128B, value_bits=4
    )
    inverse = la.left_inverse(swizzled)
    times = median_seconds(
        [partial(la.left_inverse, swizzled), partial(la.compose, inverse, swizzled)], 99
    )
    (inferred,) = median_seconds([partial(la.infer, _pack_tiles, (lines, k), value_bits=4)], 1)
    show(
        f"Swizzled tile order, and a packer of tiles, {lines} x {k}:",
        ["left_inverse us", "compose with it us", "infer s"],
        [[*(f"{1e6 * t:.0f}" for t in times), f"{inferred:.1f}"]],
    )

    tiled = random_weights(lines, k)
    q = tiled.to_rows()
    jobs: dict[str, Callable[[], object]] = {
        "copy of the codes": q.packed.copy,
        "relayout": lambda: la.relayout(q.packed, q.layout, tiled.layout, value_bits=4),
        "to_tile_order, with the scales": q.to_tile_order,
    }
    times = median_seconds(list(jobs.values()), 15)
    show(
        f"Rows to tile order, {lines} x {k}:",
        ["", "ms", "times the copy"],
        (
            [name, f"{1e3 * t:.1f}", f"{t / times[0]:.1f}"]
            for name, t in zip(jobs, times, strict=True)
        ),
    )

"""How the default plans deal out real layers on an H100, dense and grouped. It needs no GPU."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from statistics import mean
from typing import Any, NamedTuple, cast

import numpy as np

from refkernels.api import plan
from refkernels.bench import show
from refkernels.bench.sass import disassemble
from refkernels.hardware import CARDS
from refkernels.kernels.scheduler import Schedule
from refkernels.planning.plan import Plan
from refkernels.problem import ceil_div
from refkernels.problem.product import placeholder

CARD = CARDS["H100"]
LAYERS = {
    "Llama 3 8B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    "Llama 3 70B": ((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),
    "Qwen3 8B": ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)),
    "Qwen3 32B": ((10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)),
}
"""`(n, k)` of the projections: q, k and v together, out, gate and up together, and down."""
ROWS = (1, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512)
"""Round numbers, for which the planner chooses a weight's tilings."""
_EVERY = tuple(range(8, 513, 8))
_ALL_ROWS = (1, *_EVERY, 1024, 4096)
_FILLED = 0.9


class Experts(NamedTuple):
    name: str
    scheme: str
    experts: int
    top_k: int
    n: int
    k: int
    bias: bool = False


EXPERTS = (
    Experts("Qwen3-30B-A3B", "nvfp4", 128, 8, 1536, 2048),
    Experts("Qwen3-30B-A3B", "nvfp4", 128, 8, 2048, 768),
    Experts("gpt-oss", "mxfp4", 32, 4, 5760, 2880, bias=True),
    Experts("gpt-oss", "mxfp4", 128, 4, 2880, 2880, bias=True),
)
TOKENS = (1, 1024)


def planned(
    m: int, n: int, k: int, scheme: str = "nvfp4", dtype: str = "bfloat16", card: str = CARD.name
) -> Plan:
    x, w = placeholder((m, k), dtype), placeholder((n, k), scheme, tile=(128, 8))
    return plan(x, w.T, device=card)


class Dealt(NamedTuple):
    """How one dense product is dealt out."""

    launches: int
    fill: float
    partials: float
    """The partial sums that go through global memory, as a share of the weights' bytes."""
    decodes: int
    cluster: int


def dealt(chosen: Plan, m: int, n: int, k: int) -> Dealt:
    """Rows count in eights, the fewest that a tensor core takes."""
    schedule = cast(Schedule, chosen.kernels[-1].schedule)
    fill = schedule.fill(ceil_div(m, 8) * 8 * n * k, CARD.multiprocessors)
    partials = schedule.partial_bytes / (n * k * 9 / 16)
    return Dealt(len(chosen.kernels), fill, partials, schedule.decodes(m), schedule.cluster)


def _report_dense() -> None:
    layers = dict.fromkeys(layer for model in LAYERS.values() for layer in model)
    plans = {(m, *layer): planned(m, *layer) for layer in layers for m in _ALL_ROWS}

    def row(m: int) -> list[Any]:
        found = {(n, k): dealt(plans[m, n, k], m, n, k) for n, k in layers}
        launches, fills, partials, decodes, clusters = zip(*found.values(), strict=True)
        low = (f"{n}x{k} {x.fill:.2f}" for (n, k), x in found.items() if x.fill < _FILLED)
        return [
            *(m, max(launches), f"{mean(fills):.2f}", f"{max(partials):.3f}", max(decodes)),
            *(sum(size > 1 for size in clusters), ", ".join(low)),
        ]

    show(
        f"The projections of {', '.join(LAYERS)}, {len(layers)} shapes in all, on an {CARD.name}. "
        "For fill, m is rounded up to a multiple of 8:",
        [
            *("m", "launches", "mean fill", "most partial sums / weights", "decodes"),
            *("layers in clusters", f"layers under {_FILLED}"),
        ],
        map(row, ROWS),
    )
    fills = {m: mean(dealt(plans[m, n, k], m, n, k).fill for n, k in layers) for m in _EVERY}
    worst = min(fills, key=fills.__getitem__)
    print(
        f"Over every multiple of 8 up to {_EVERY[-1]}, mean fill averages "
        f"{mean(fills.values()):.2f}. It is under {_FILLED} at "
        f"{sum(fill < _FILLED for fill in fills.values())} of those {len(fills)}, and least at "
        f"m = {worst}: {fills[worst]:.2f}."
    )
    binaries = (
        {kernel.source for m in _ALL_ROWS for kernel in plans[m, n, k].kernels} for n, k in layers
    )
    print(f"The most binaries for one weight, over all m: {max(map(len, binaries))}\n")


def grouped(experts: Experts, tokens: int, *, mixed: bool = False) -> Plan:
    """The weights are in rows order, as checkpoints store them."""
    _, scheme, count, top_k, n, k, biased = experts
    x, w = placeholder((tokens, k), "bfloat16"), placeholder((count, n, k), scheme)
    return plan(
        x,
        w.T,
        bias=placeholder((count, n), "bfloat16") if biased else None,
        experts=placeholder((tokens, top_k), "int32"),
        mix=placeholder((tokens, top_k), "float32") if mixed else None,
        device=CARD.name,
    )


def _grouped_row(experts: Experts, tokens: int) -> list[Any]:
    name, scheme, count, top_k, n, k, _ = experts
    chosen = grouped(experts, tokens)
    kernel = chosen.kernels[-1]
    sass, schedule = disassemble(kernel.cubin), cast(Schedule, kernel.schedule)
    x, w = placeholder((schedule.rows, k), "bfloat16"), placeholder((n, k), scheme)
    dense = plan(x, w.T, strategy=chosen.strategy, device=CARD.name).kernels[-1]
    ids = np.random.default_rng(0).random((tokens, count)).argsort()[:, :top_k]
    pairs = np.unique(ids, return_counts=True)[1].tolist()
    return [
        *(f"{name}: {count} x {n} x {k}", tokens, kernel.name, schedule.rows),
        f"{len(chosen.kernels)} / {len(grouped(experts, tokens, mixed=True).kernels)}",
        f"{mean(ceil_div(each, schedule.rows) for each in pairs):.2f}",
        f"{sass.per_weight(schedule):.2f} / {disassemble(dense.cubin).per_weight(schedule):.2f}",
        sass.spills,
    ]


def side_by_side(row: Callable[..., list[Any]], cases: Iterable[Sequence[Any]]) -> list[list[Any]]:
    """A row for each case, on every core, since the compiler runs outside Python's lock."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda case: row(*case), cases))


def report() -> None:
    _report_dense()
    show(
        "Grouped products in bfloat16, under uniformly random routing:",
        [
            *("experts", "tokens", "kernel", "rows a slice", "launches / with mixing"),
            *("reads of a busy expert", "SASS a weight / dense", "spills"),
        ],
        side_by_side(_grouped_row, product(EXPERTS, TOKENS)),
    )

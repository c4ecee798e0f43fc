"""The kernels on a GPU, beside their peers and the card's copy rate, all in one run.

This process only plans and keeps the results. Every timing runs in another, in the order of its
worth: the copy rate, our default plans, the peers, and then our other candidates.
"""

import importlib.util
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layoutalg.quant.placement import cupy_with_gpu
from refkernels import conversion
from refkernels.api import plan
from refkernels.bench import contenders, harness, isolation, layers
from refkernels.bench.contenders import OURS
from refkernels.bench.layers import BF16, Layer
from refkernels.bench.results import Results
from refkernels.devices.cuda import device as cuda
from refkernels.errors import MatmulError
from refkernels.kernels.registry import find, strategy_names
from refkernels.planning.plan import Plan, candidates
from refkernels.problem.product import placeholder

COPY_BYTES = 2**30
CONVERTED = (8192, 8192)
OUR_LIMIT = 40.0
"""The seconds after which one figure counts as hung. They include making its weights."""
PEER_LIMIT = 150.0
"""A peer also compiles in that time."""


class Figure(NamedTuple):
    label: str
    work: isolation.Work
    keep: Callable[[float], None]


Planned = tuple[Layer, int, Plan]


def report(
    *,
    quick: bool = False,
    tune: bool = False,
    only: str = "",
    strategies: Sequence[str] = (),
    seconds: float | None = None,
    json_path: Path | None = None,
    plot_path: Path | None = None,
) -> None:
    """Each figure is saved as it comes. A failure of ours is raised once the rest is timed."""
    deadline = time.monotonic() + (seconds or math.inf)
    if unknown := sorted({*strategies} - {*strategy_names()}):
        raise ValueError(f"no strategy is named {unknown[0]!r}; the names are {strategy_names()}")
    card = cuda.current({}).hardware
    products = [(layer, m) for layer in _chosen(only, quick=quick) for m in layer.rows]
    results = Results(card, json_path, plot_path)
    try:
        copy = Figure(
            "the copy rate", partial(_copy_seconds, COPY_BYTES), results.copied(COPY_BYTES)
        )
        _measure([copy], results, deadline)
        defaults = [(layer, m, _plan(layer, m)) for layer, m in products]
        # Float weights have few candidates and no peers, so their candidates are always timed.
        floats = [each for each in defaults if each[0].scheme is None]
        _ours([*defaults, *_others(floats, results, (), tune=True)], results, deadline)
        _measure(_conversions(results), results, deadline)

        later = tune or strategies
        peers_end = deadline - (deadline - time.monotonic()) / 3 if later and seconds else deadline
        _peers([each for each in products if each[0].scheme], results, peers_end)
        if later and time.monotonic() < deadline:
            quantized = [each for each in defaults if each[0].scheme]
            _ours(list(_others(quantized, results, strategies, tune=tune)), results, deadline)
    finally:
        results.finish()
    if results.failures:
        raise ValueError(f"{len(results.failures)} of our figures failed, as listed above")


def _plan(layer: Layer, m: int, strategy: str | None = None) -> Plan:
    shape, tile = (*layer.stack, layer.n, layer.k), (128, 8) if layer.scheme else None
    return plan(
        placeholder(layer.x_shape(m), BF16),
        placeholder(shape, layer.scheme or BF16, tile=tile).T,
        bias=placeholder(shape[:-1], BF16) if layer.has_bias else None,
        experts=placeholder((m, layer.top_k), "int32") if layer.experts else None,
        strategy=strategy,
        device="cuda",
    )


def _chosen(named: str, *, quick: bool) -> list[Layer]:
    every = layers.QUICK + layers.MODELS * (not quick)
    if found := [layer for layer in every if named.lower() in layer.name.lower()]:
        return found
    raise ValueError(f"no layer's name holds {named!r}; they are {[each.name for each in every]}")


def _others(
    defaults: list[Planned], results: Results, names: Sequence[str], *, tune: bool
) -> Iterator[Planned]:
    """The plans beside the default: those of these names, and with `tune` all of autotune's."""
    for layer, m, default in defaults:
        plans = []
        for name in names:
            with suppress(MatmulError):
                plans.append(_plan(layer, m, name))
        if tune and (m in layer.tuned_rows or layer.scheme is None):
            plans += candidates(default._product, "cuda", results.card)
        distinct = {each.strategy: each for each in plans if each.strategy != default.strategy}
        yield from ((layer, m, each) for each in distinct.values())


def _ours(planned: list[Planned], results: Results, deadline: float) -> None:
    """One process for each strategy, so that a fault in one leaves the others' figures whole."""
    kernels = (kernel for *_, each in planned for kernel in each.kernels)
    isolation.compile_all(((kernel.source, kernel.arch) for kernel in kernels), deadline=deadline)
    by_name: dict[str, list[Figure]] = {}
    for layer, m, each in planned:
        strategy, floor = each.strategy, layer.roofline(m, results.card)
        work = partial(contenders.seconds, OURS, layer, m, floor, strategy)
        keep = results.planned(layer, m, str(strategy))
        figure = Figure(f"{strategy}, {layer.name}, m = {m}", work, keep)
        by_name.setdefault(find(strategy)[0].name, []).append(figure)
    for figures in by_name.values():
        _measure(figures, results, deadline)


def _peers(products: list[tuple[Layer, int]], results: Results, deadline: float) -> None:
    for who, peer in contenders.PEERS.items():
        if importlib.util.find_spec(peer.module) is None:
            results.skip(who, f"it is not installed: pip install {peer.package}")
            continue
        figures = [
            Figure(
                f"{who}, {layer.name}, m = {m}",
                partial(contenders.seconds, who, layer, m, layer.roofline(m, results.card)),
                partial(results.peer, who, layer, m),
            )
            for layer, m in products
            if peer.takes_experts or not layer.experts
        ]
        _measure(figures, results, deadline, peer=True)


def _measure(
    figures: list[Figure], results: Results, deadline: float, *, peer: bool = False
) -> None:
    works, limit = [figure.work for figure in figures], PEER_LIMIT if peer else OUR_LIMIT
    outcomes = isolation.each(works, limit=limit, deadline=deadline)
    for figure, outcome in zip(figures, outcomes, strict=True):
        if not isinstance(outcome, str):
            figure.keep(outcome)
            results.note(figure.label, f"{1e6 * outcome:.1f} us")
        elif peer or outcome == isolation.OUT_OF_TIME:
            results.skip(figure.label, outcome)
        else:
            results.fail(figure.label, outcome)


def _copy_seconds(size: int) -> float:
    cupy = cupy_with_gpu()
    source = cupy.asarray(np.frombuffer(np.random.default_rng(2).bytes(size), np.uint8))
    target = cupy.empty(source.shape, np.uint8)
    return harness.seconds(partial(target.data.copy_from_device_async, source.data, size))


def _conversions(results: Results) -> list[Figure]:
    """The quantizer's two reads of its input both count as bytes moved."""
    packed, floats = Layer("", *CONVERTED).nbytes, 2 * math.prod(CONVERTED)
    return [
        Figure(
            f"{name}, bfloat16{list(CONVERTED)}",
            partial(_conversion_seconds, name, CONVERTED),
            partial(results.converted, name, moved),
        )
        for name, moved in (("quantize", 2 * floats + packed), ("dequantize", floats + packed))
    ]


def _conversion_seconds(name: str, shape: tuple[int, int]) -> float:
    w = layers.normal(*shape)
    expected = conversion.quantize(w, tile=(128, 8))
    if name == "quantize":
        there = cupy_with_gpu().asarray(w, blocking=True)
        work = partial(conversion.quantize, there, tile=(128, 8), check_finite=False)
        found = work().to("cpu").dequantize().astype(BF16)
    else:
        work = partial(conversion.dequantize, expected.to("cuda"), dtype=BF16)
        found = cupy_with_gpu().asnumpy(work())
    if found.tobytes() != expected.dequantize().astype(BF16).tobytes():
        raise harness.WrongResult("its result differs from the CPU's")
    return harness.seconds(harness.cupy_graph([work]))

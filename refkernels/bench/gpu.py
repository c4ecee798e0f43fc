"""The kernels on a GPU, beside their peers and the card's copy rate, all in one run.

This process only plans and keeps the results. Every timing runs in another, in the order of its
worth: the copy rate, our default plans, the peers, and then our other candidates.
"""

import importlib.util
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from refkernels.bench import contenders, isolation, layers, results
from refkernels.bench.contenders import OURS, PEERS
from refkernels.bench.layers import Layer
from refkernels.bench.results import CANDIDATE, Figure
from refkernels.devices.cuda import device as cuda
from refkernels.errors import MatmulError
from refkernels.hardware import Hardware
from refkernels.kernels.registry import find, strategy_names
from refkernels.planning.plan import Plan, candidates

OUR_LIMIT = 40.0
"""The seconds after which one figure counts as hung. They include making its weights."""
PEER_LIMIT = 150.0
"""A peer also compiles in that time."""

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
    card = cuda.current({}).hardware
    cuda.check_driver()
    if unknown := sorted({*strategies} - {*strategy_names()}):
        raise ValueError(f"no strategy is named {unknown[0]!r}; the names are {strategy_names()}")
    every = layers.QUICK if quick else layers.QUICK + layers.MODELS
    chosen = [layer for layer in every if only.lower() in layer.name.lower()]
    if not chosen:
        raise ValueError(f"no layer's name holds {only!r}; they are {[x.name for x in every]}")
    run = _Run(card, json_path)
    if plot_path:
        results.plot([], run.card, plot_path)  # a file that cannot be written fails before timing
    try:
        run.time_passes(deadline)
        defaults = [(layer, m, layer.plan(m)) for layer in chosen for m in layer.rows]
        run.time_ours(OURS, defaults, deadline)
        # On float weights the default is cuBLAS, so the candidates are all that is ours to time.
        floats = [each for each in defaults if each[0].scheme is None]
        run.time_ours(CANDIDATE, list(_other_plans(floats, run.card, (), tune=True)), deadline)

        quantized, more = [each for each in defaults if each[0].scheme], tune or strategies
        reserved = (deadline - time.monotonic()) / 3 if more and seconds else 0
        run.time_peers(quantized, deadline - reserved)
        others = list(_other_plans(quantized, run.card, strategies, tune=tune))
        run.time_ours(CANDIDATE, others, deadline)
    finally:
        results.show_figures(run.figures, run.card)
        if plot_path:
            results.plot(run.figures, run.card, plot_path)
    if failures := sum(each.failed for each in run.figures):
        raise ValueError(f"{failures} of our figures failed, as listed above")


def _other_plans(
    defaults: list[Planned], card: Hardware, names: Sequence[str], *, tune: bool
) -> Iterator[Planned]:
    """The plans of these strategy names, and with `tune` all of autotune's, but for the default."""
    for layer, m, default in defaults:
        plans = []
        for name in names:
            with suppress(MatmulError):
                plans.append(layer.plan(m, name))
        if tune and m in layer.tuned_rows:
            plans += candidates(default._product, "cuda", card)
        distinct = {each.strategy: each for each in plans if each.strategy != default.strategy}
        yield from ((layer, m, each) for each in distinct.values())


class _Run:
    def __init__(self, card: Hardware, json_path: Path | None) -> None:
        self.card, self._json_path = card, json_path
        self.figures: list[Figure] = []
        self._save()

    def time_passes(self, deadline: float) -> None:
        """The copy, whose rate the roofline then takes, and the conversions."""
        passes = contenders.passes()
        figures = [Figure(name, moved=moved) for name, moved, _ in passes]
        self._measure(figures, [work for *_, work in passes], OUR_LIMIT, deadline)
        if us := figures[0].us:
            self.card = replace(self.card, bytes_per_second=1e6 * figures[0].moved / us)

    def time_ours(self, who: str, planned: list[Planned], deadline: float) -> None:
        """One process for each kernel, so that giving up on one leaves the others' figures."""
        sources = [(kernel.source, kernel.arch) for *_, plan in planned for kernel in plan.kernels]
        isolation.compile_all(sources, deadline=deadline)
        by_name: dict[str, list[Figure]] = {}
        for layer, m, plan in planned:
            name = find(plan.strategy)[0].name
            by_name.setdefault(name, []).append(Figure(who, layer, m, plan.strategy))
        for figures in by_name.values():
            self._measure(figures, self._products(OURS, figures), OUR_LIMIT, deadline)

    def time_peers(self, planned: list[Planned], deadline: float) -> None:
        for who, peer in PEERS.items():
            if importlib.util.find_spec(peer.module) is None:
                error = f"it is not installed: pip install {peer.package}"
                self.figures.append(Figure(who, error=error))
                continue
            served = [each for each in planned if peer.takes_experts or not each[0].experts]
            figures = [Figure(who, layer, m) for layer, m, _ in served]
            self._measure(figures, self._products(who, figures), PEER_LIMIT, deadline)
        self._save()

    def _products(self, who: str, figures: list[Figure]) -> list[isolation.Work]:
        time_product = partial(contenders.time_product, who, self.card)
        return [partial(time_product, each.layer, each.m, each.strategy) for each in figures]

    def _measure(
        self, figures: list[Figure], works: list[isolation.Work], limit: float, deadline: float
    ) -> None:
        self.figures += figures
        outcomes = isolation.run_each(works, limit=limit, deadline=deadline)
        for figure, outcome in zip(figures, outcomes, strict=True):
            if isinstance(outcome, str):
                figure.error = outcome
            else:
                figure.us, figure.error = 1e6 * outcome, ""
            print(f"{figure}: {figure.error or f'{figure.us:.1f} us'}", file=sys.stderr, flush=True)
            self._save()

    def _save(self) -> None:
        if self._json_path:
            results.save(self.figures, self.card, self._json_path)

"""The GPU benchmark's figures: saved one by one as JSON, and at the end printed and plotted."""

import importlib
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any

from refkernels.bench import show
from refkernels.bench.contenders import OURS, PEERS
from refkernels.bench.layers import Layer
from refkernels.compile import nvrtc
from refkernels.hardware import Hardware

Record = dict[str, Any]


class Results:
    def __init__(self, card: Hardware, json_path: Path | None, plot_path: Path | None) -> None:
        """A file that cannot be written, or a missing matplotlib, is found before any timing."""
        self.card, self._json_path, self._plot_path = card, json_path, plot_path
        self.failures: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        self._copy_rate: float | None = None
        self._conversions: dict[str, float] = {}
        self._layers: dict[Layer, dict[int, Record]] = {}
        if plot_path:
            _figures().Figure().savefig(plot_path)
        self._save()

    def copied(self, size: int) -> Callable[[float], None]:
        """From the copy's time on, the roofline uses its rate."""

        def keep(seconds: float) -> None:
            self._copy_rate = 2 * size / seconds
            self.card = replace(self.card, bytes_per_second=self._copy_rate)

        return keep

    def converted(self, name: str, moved: int, seconds: float) -> None:
        self._conversions[name] = moved / seconds / self.card.bytes_per_second

    def planned(self, layer: Layer, m: int, strategy: str) -> Callable[[float], None]:
        """What keeps this plan's time. The first plan of a product is its default."""
        record = self._layers.setdefault(layer, {}).setdefault(
            m,
            {
                "shape": layer.name,
                "n": layer.n,
                "k": layer.k,
                "m": m,
                **({"experts": layer.experts, "top_k": layer.top_k} if layer.experts else {}),
                "strategy": strategy,
                "roofline_us": 1e6 * layer.roofline(m, self.card),
                "us": {},
                "candidates": {},
            },
        )
        if record["strategy"] == strategy:
            return partial(self.peer, OURS, layer, m)
        return lambda seconds: record["candidates"].update({strategy: 1e6 * seconds})

    def peer(self, who: str, layer: Layer, m: int, seconds: float) -> None:
        self._layers[layer][m]["us"][who] = 1e6 * seconds

    def skip(self, label: str, reason: str) -> None:
        self._skipped[label] = reason
        self.note(label, reason)

    def fail(self, label: str, cause: str) -> None:
        self.failures[label] = cause
        self.note(label, cause)

    def note(self, label: str, outcome: str) -> None:
        self._save()
        print(f"{label}: {outcome}", file=sys.stderr, flush=True)

    def finish(self) -> None:
        rate = self.card.bytes_per_second / 1e12
        source = "read plus written" if self._copy_rate else "an estimate, since the copy failed"
        print(f"{self.card.name}: copy rate {rate:.2f} TB/s, {source}.")
        for name, share in self._conversions.items():
            print(f"{name}: {share:.0%} of the copy rate.")
        for layer, records in self._layers.items():
            _show_layer(layer, list(records.values()))
        _show_causes("Skipped", self._skipped)
        _show_causes("FAILED", self.failures)
        if self._plot_path:
            self._plot(self._plot_path)

    def _save(self) -> None:
        if self._json_path is None:
            return
        saved = {
            "card": self.card.name,
            "nvrtc": ".".join(map(str, nvrtc.version())),
            "copy_rate": self._copy_rate,
            "conversions": self._conversions,
            "products": [r for records in self._layers.values() for r in records.values()],
            "skipped": self._skipped,
            "failures": self.failures,
        }
        draft = self._json_path.with_name(self._json_path.name + ".part")
        draft.write_text(json.dumps(saved, indent=1) + "\n")
        draft.replace(self._json_path)

    def _plot(self, path: Path) -> None:
        curves = {layer: [*rs.values()] for layer, rs in self._layers.items() if len(rs) > 1}
        columns = min(len(curves), 3) or 1
        rows = -(-len(curves) // columns) or 1
        figure = _figures().Figure(figsize=(5 * columns, 3.8 * rows), layout="constrained")
        for i, (layer, records) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(
                rows, columns, i, title=layer.name, xlabel="rows (m)", ylabel="microseconds"
            )
            for color, (who, marker) in enumerate(zip((OURS, *PEERS), "os^v", strict=False)):
                if points := [(r["m"], r["us"][who]) for r in records if who in r["us"]]:
                    axes.loglog(*zip(*points, strict=True), f"C{color}{marker}-", label=who)
            floor = [(r["m"], r["roofline_us"]) for r in records]
            axes.loglog(*zip(*floor, strict=True), "k:", label="roofline")
            axes.set_xscale("log", base=2)
            axes.legend()
        figure.suptitle(self.card.name)
        figure.savefig(path)


def _show_layer(layer: Layer, records: list[Record]) -> None:
    peers = [who for who in PEERS if any(who in r["us"] for r in records)]

    def beside_ours(us: float | None, record: Record) -> str:
        ours = record["us"].get(OURS)
        return "-" if us is None else f"{us:.1f}" + (f" ({us / ours:.2f}x)" if ours else "")

    def row(r: Record) -> list[Any]:
        own = ["-"] * 3
        if us := r["us"].get(OURS):
            tflops = 1e-6 * layer.flops(r["m"]) / us
            own = [f"{us:.1f}", f"{tflops:.0f}", f"{r['roofline_us'] / us:.0%}"]
        return [r["m"], r["strategy"], *own, *(beside_ours(r["us"].get(who), r) for who in peers)]

    columns = ["m", "strategy", "us", "TFLOP/s", "of the roofline"]
    columns += [f"{who} us (over ours)" for who in peers]
    grouped = f", m tokens to {layer.top_k} of {layer.experts} experts" * bool(layer.experts)
    show(f"{layer.name}: n = {layer.n}, k = {layer.k}{grouped}:", columns, map(row, records))
    fastest = [
        [r["m"], shorten(name, 70, placeholder=" ...)"), beside_ours(r["candidates"][name], r)]
        for r in records
        for name in sorted(r["candidates"], key=r["candidates"].get)[:3]
    ]
    if fastest:
        show("Its fastest other candidates:", ["m", "strategy", "us (over the default)"], fastest)


def _show_causes(verdict: str, causes: dict[str, str]) -> None:
    """One line for each cause, which names its first figure."""
    labels: dict[str, list[str]] = {}
    for label, cause in causes.items():
        labels.setdefault(cause, []).append(label)
    for cause, (first, *rest) in labels.items():
        more = f", and {len(rest)} more" if rest else ""
        print(f"{verdict}: {first}{more}: {cause}")


def _figures() -> Any:
    try:
        return importlib.import_module("matplotlib.figure")
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None

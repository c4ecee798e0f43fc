"""The GPU benchmark's figures: saved as JSON as they come, and at the end printed and plotted."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refkernels.bench import new_picture, show
from refkernels.bench.contenders import OURS, PEERS
from refkernels.bench.isolation import OUT_OF_TIME
from refkernels.bench.layers import Layer
from refkernels.compile import nvrtc
from refkernels.hardware import Hardware
from refkernels.problem import ceil_div

CANDIDATE = "candidate"
"""In place of `OURS`, for a plan other than the default."""


@dataclass
class Figure:
    """One timing: of a product of `m` rows by a layer, or of a pass that moves `moved` bytes."""

    who: str
    layer: Layer | None = None
    m: int = 0
    strategy: Any = None
    moved: int = 0
    us: float | None = None
    error: str = OUT_OF_TIME

    def __str__(self) -> str:
        where = f", {self.layer.name}, m = {self.m}" if self.layer else ""
        return f"{self.strategy or self.who}{where}"

    @property
    def failed(self) -> bool:
        """A peer's failure, or a lack of time, only skips a figure."""
        return self.who not in PEERS and self.error not in ("", OUT_OF_TIME)


def save(figures: Sequence[Figure], card: Hardware, path: Path) -> None:
    records = [
        vars(each) | {"layer": each.layer and each.layer.name, "strategy": str(each.strategy or "")}
        for each in figures
    ]
    saved = {"card": card.name, "nvrtc": nvrtc.version(), "figures": records}
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(saved, indent=1) + "\n")
    draft.replace(path)


def show_figures(figures: Sequence[Figure], card: Hardware) -> None:
    print(f"{card.name}: the roofline takes {card.bytes_per_second / 1e12:.2f} TB/s.")
    for each in figures:
        if each.moved and each.us:
            print(f"{each}: {1e6 * each.moved / each.us / card.bytes_per_second:.0%} of that.")
    for layer, timed in _by_layer(figures).items():
        rows = [_row(layer, each, card) for each in sorted(timed, key=lambda f: (f.m, f.us))]
        columns = ["m", "who", "us", "TFLOP/s", "of the roofline", "strategy"]
        show(f"{layer.name}, n = {layer.n}, k = {layer.k}:", columns, rows)
    by_cause: dict[tuple[bool, str], list[Figure]] = {}
    for each in figures:
        if each.error:
            by_cause.setdefault((each.failed, each.error), []).append(each)
    for (failed, cause), (first, *rest) in sorted(by_cause.items()):
        more = f", and {len(rest)} more" if rest else ""
        print(f"{'FAILED' if failed else 'Skipped'}: {first}{more}: {cause}")


def _row(layer: Layer, each: Any, card: Hardware) -> list[object]:
    seconds = each.us / 1e6
    tflops, share = layer.flops(each.m) / seconds / 1e12, layer.roofline(each.m, card) / seconds
    figures = f"{each.us:.1f}", f"{tflops:.0f}", f"{share:.0%}"
    return [each.m, each.who, *figures, each.strategy or ""]


def _by_layer(figures: Sequence[Figure]) -> dict[Layer, list[Figure]]:
    timed: dict[Layer, list[Figure]] = {}
    for each in figures:
        if each.layer and each.us:
            timed.setdefault(each.layer, []).append(each)
    return timed


def plot(figures: Sequence[Figure], card: Hardware, path: Path) -> None:
    curves = {layer: timed for layer, timed in _by_layer(figures).items() if len(layer.rows) > 1}
    rows = ceil_div(len(curves), 3) or 1
    picture = new_picture(15, 3.8 * rows)
    for i, (layer, timed) in enumerate(curves.items(), 1):
        axes = picture.add_subplot(rows, 3, i, title=layer.name, xlabel="m", ylabel="microseconds")
        for color, (who, marker) in enumerate(zip((OURS, *PEERS), "os^", strict=True)):
            if points := sorted((each.m, each.us) for each in timed if each.who == who):
                axes.loglog(*zip(*points, strict=True), f"C{color}{marker}-", label=who)
        floor = [1e6 * layer.roofline(m, card) for m in layer.rows]
        axes.loglog(layer.rows, floor, "k:", label="roofline")
        axes.set_xscale("log", base=2)
        axes.legend()
    picture.suptitle(card.name)
    picture.savefig(path)

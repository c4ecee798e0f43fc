"""The kernels on a GPU, beside their peers and the card's copy rate, all in one run."""

import importlib
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from layoutalg import QuantizedTensor
from layoutalg.quant.placement import cupy_with_gpu
from refkernels import conversion
from refkernels.accuracy import relative_error
from refkernels.api import matmul, plan
from refkernels.bench import contenders, harness, random_weights, show
from refkernels.devices import cuda
from refkernels.hardware import Hardware
from refkernels.planning.plan import candidates, roofline_seconds
from refkernels.problem.product import placeholder

SQUARE = {"8192 x 8192": (8192, 8192), "16384 x 16384": (16384, 16384)}
LLAMA = {
    "Llama 3 8B qkv": (6144, 4096),
    "Llama 3 8B out": (4096, 4096),
    "Llama 3 8B gate and up": (28672, 4096),
    "Llama 3 8B down": (4096, 14336),
    "Llama 3 70B qkv": (10240, 8192),
    "Llama 3 70B gate and up": (57344, 8192),
    "Llama 3 70B down": (8192, 28672),
}
"""Each `(n, k)`. The 70B's output layer is the first square."""
ROWS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
TUNED_ROWS = (8, 16, 32, 64, 128, 1024, 4096)
COPY_BYTES = 2**30
CONVERTED = (8192, 8192)
STAGED_SIDE = 4096

Record = dict[str, Any]


def report(*, quick: bool, tune: bool, json_path: Path | None, plot_path: Path | None) -> None:
    """Each table is printed, and the files rewritten, as soon as a shape is done."""
    if plot_path:
        _figures()
    card = replace(cuda.current({}).hardware, bytes_per_second=_copy_rate())
    print(f"{card.name}: copy rate {card.bytes_per_second / 1e12:.2f} TB/s, read plus written.")
    results: Record = {
        "card": card.name,
        "copy_rate": card.bytes_per_second,
        "products": [],
        "skipped": {},
    }
    results["conversions"] = _conversions(card)
    results["staged_us"] = _staged()
    for name, shape in (SQUARE if quick else SQUARE | LLAMA).items():
        results["products"] += _products(name, random_weights(*shape), card, results["skipped"])
        if json_path:
            json_path.write_text(json.dumps(results, indent=1) + "\n")
        if plot_path:
            _plot(results, plot_path)
    if tune:
        _candidates(random_weights(*next(iter(SQUARE.values()))), card)


def _copy_rate() -> float:
    cupy = cupy_with_gpu()
    source = cupy.asarray(np.frombuffer(np.random.default_rng(2).bytes(COPY_BYTES), np.uint8))
    target = cupy.empty(source.shape, np.uint8)
    return (
        2
        * COPY_BYTES
        / harness.seconds(partial(target.data.copy_from_device_async, source.data, COPY_BYTES))
    )


def _activations(m: int, k: int) -> Any:
    return np.random.default_rng(1).standard_normal((m, k), np.float32).astype(ml_dtypes.bfloat16)


def _reference(q: QuantizedTensor) -> Callable[[Any], Any]:
    w = q.dequantize()
    return lambda x: x.astype(np.float32) @ w.T


def _floor(q: QuantizedTensor, m: int, card: Hardware) -> float:
    n, k = q.shape
    return roofline_seconds(q.nbytes + 2 * m * (n + k), 2 * m * n * k, card)


def _plan(q: QuantizedTensor, m: int) -> Any:
    w = placeholder(q.shape, "nvfp4", tile=q.tile)
    return plan(placeholder((m, q.shape[1]), ml_dtypes.bfloat16), w.T, device="cuda")


def _products(
    name: str, q: QuantizedTensor, card: Hardware, skipped: dict[str, str]
) -> list[Record]:
    (n, k), expected = q.shape, _reference(q)
    x, ours = _activations(max(ROWS), k), contenders.ours(q, expected)
    records: list[Record] = [
        {
            "shape": name,
            "n": n,
            "k": k,
            "m": m,
            "strategy": str(_plan(q, m).strategy),
            "roofline_us": 1e6 * _floor(q, m, card),
            "us": {},
        }
        for m in ROWS
    ]

    def measure(who: str, entry: Callable[..., harness.Entry]) -> None:
        for r in records:
            r["us"][who] = 1e6 * harness.time_entry(
                entry(x[: r["m"]]), x[: r["m"]], r["roofline_us"] / 1e6
            )

    measure("ours", ours)
    for peer, set_up in contenders.PEERS.items():
        try:
            measure(peer, set_up(q, expected))
        except Exception as error:  # a peer's failure must not cost the other figures
            if skipped.get(peer) != repr(error):
                print(f"{peer} is skipped: {error!r}")
            skipped[peer] = repr(error)

    def row(r: Record) -> list[Any]:
        us = r["us"]["ours"]
        peers = [
            f"{r['us'][p]:.1f} ({r['us'][p] / us:.2f}x)" if p in r["us"] else "-"
            for p in contenders.PEERS
        ]
        rates = [f"{2e-6 * r['m'] * n * k / us:.0f}", f"{r['roofline_us'] / us:.0%}"]
        return [r["m"], r["strategy"], f"{us:.1f}", *rates, *peers]

    columns = [
        "m",
        "strategy",
        "us",
        "TFLOP/s",
        "of the roofline",
        *(f"{p} us (over ours)" for p in contenders.PEERS),
    ]
    show(f"{name}: n = {n}, k = {k}, bfloat16, cold weights:", columns, map(row, records))
    return records


def _conversions(card: Hardware) -> Record:
    """Each one's share of the copy rate. The quantizer's two reads of its input both count."""
    w = _activations(*CONVERTED)
    expected, there = (
        conversion.quantize(w, tile=(128, 8)),
        cupy_with_gpu().asarray(w, blocking=True),
    )
    encode = partial(conversion.quantize, there, tile=(128, 8), check_finite=False)
    q = encode()
    decode = partial(conversion.dequantize, q, dtype=w.dtype)
    if decode().get().tobytes() != expected.dequantize().astype(w.dtype).tobytes():
        raise harness.WrongResult("quantizing and dequantizing on the GPU differs from the CPU")
    shares = {}
    for name, work, moved in (("quantize", encode, 2 * w.nbytes), ("dequantize", decode, w.nbytes)):
        seconds = harness.seconds(harness.cupy_graph([work]))
        shares[name] = (moved + q.nbytes) / seconds / card.bytes_per_second
    print(
        f"bfloat16{list(CONVERTED)}, of the copy rate:",
        ", ".join(f"{n} {s:.0%}" for n, s in shares.items()),
    )
    return shares


def _staged() -> Record:
    """The staged mma kernel beside cuBLAS, on two bfloat16 squares."""
    x = _activations(STAGED_SIDE, STAGED_SIDE)
    there, expected = (
        cupy_with_gpu().asarray(x, blocking=True),
        x[:8].astype("f4") @ x.astype("f4").T,
    )
    w, out, us = (
        cupy_with_gpu().asarray(x, blocking=True),
        cupy_with_gpu().empty(x.shape, x.dtype),
        {},
    )
    for strategy in ("staged", "decode_first"):
        work = partial(matmul, there, w.T, out=out, strategy=strategy)
        if not relative_error(work()[:8].get(), expected) < 1e-2:
            raise harness.WrongResult(f"{strategy} is wrong on two float matrices")
        us[strategy] = 1e6 * harness.seconds(harness.cupy_graph([work]))
    print(
        f"The staged mma kernel at m = n = k = {STAGED_SIDE} in bfloat16: {us['staged']:.0f} us, "
        f"{us['decode_first'] / us['staged']:.0%} of cuBLAS's rate"
    )
    return us


def _candidates(q: QuantizedTensor, card: Hardware) -> None:
    ours = contenders.ours(q, _reference(q))
    for m in TUNED_ROWS:
        x, rows = _activations(m, q.shape[1]), []
        for each in candidates(_plan(q, m)._product, "cuda", card):
            try:
                us = (
                    f"{1e6 * harness.time_entry(ours(x, each.strategy), x, _floor(q, m, card)):.1f}"
                )
            except harness.WrongResult as error:
                us = str(error)
            rows.append([each.strategy, us])
        show(f"Our candidates at m = {m}, the default first:", ["strategy", "us"], rows)


def _figures() -> Any:
    try:
        return importlib.import_module("matplotlib.figure")
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None


def _plot(results: Record, path: Path) -> None:
    shapes = list(dict.fromkeys(record["shape"] for record in results["products"]))
    columns = min(len(shapes), 3)
    rows = -(-len(shapes) // columns)
    figure = _figures().Figure(figsize=(5 * columns, 3.8 * rows), layout="constrained")
    for i, shape in enumerate(shapes):
        records = [record for record in results["products"] if record["shape"] == shape]
        axes = figure.add_subplot(
            rows, columns, i + 1, title=shape, xlabel="rows (m)", ylabel="microseconds"
        )
        for who, marker in zip(("ours", *contenders.PEERS), "os^v", strict=True):
            points = [(record["m"], record["us"][who]) for record in records if who in record["us"]]
            if points:
                axes.loglog(*zip(*points, strict=True), marker=marker, label=who)
        axes.loglog(
            [r["m"] for r in records], [r["roofline_us"] for r in records], "k:", label="roofline"
        )
        axes.set_xscale("log", base=2)
        axes.legend()
    figure.suptitle(results["card"])
    figure.savefig(path)

"""Opening, quantizing and converting large checkpoints, and the error of each method on a model."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ml_dtypes
import numpy as np

import layoutalg as la
from refkernels.bench import median_seconds, random_weights, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHAPE = 14336, 4096


class _Repeated(Mapping[str, Any]):
    """One tensor under as many names as fill `size` bytes."""

    def __init__(self, tensor: Any, size: float) -> None:
        self._tensor, self._count = tensor, -int(-size // tensor.nbytes)

    def __getitem__(self, name: str) -> Any:
        return self._tensor

    def __iter__(self) -> Iterator[str]:
        return (f"model.layers.{i}.mlp.up_proj.weight" for i in range(self._count))

    def __len__(self) -> int:
        return self._count


def _run(*arguments: object) -> tuple[float, int]:
    """The seconds that a command takes, and the most heap that Linux counts for it at one time."""
    command = [sys.executable, "-m", "layoutalg", *map(str, arguments)]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, 1024 * int(found[1]) if found else 0)
            time.sleep(0.002)
        if process.returncode:
            raise ValueError(process.communicate()[1].decode())
    return time.perf_counter() - start, peak


def report_sizes(size: float = 4e9, shape: tuple[int, int] = _SHAPE) -> None:
    floats = np.random.default_rng(0).standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)
    jobs: list[tuple[str, Any, tuple[str, ...]]] = [
        ("bfloat16", floats, ("quantize",)),
        ("nvfp4 in tile order", random_weights(*shape), ("convert", "--to", "compressed-tensors")),
    ]
    rows = []
    for kind, tensor, (command, *options) in jobs:
        with TemporaryDirectory() as folder:
            source = Path(folder, "source")
            la.save(source, _Repeated(tensor, size), "layoutalg")
            (opening,) = median_seconds([partial(la.load, source)], 5)
            seconds, heap = _run(command, source, Path(folder, "target"), *options)
            sizes = (f"{n / 1e6:,.0f}" for n in (la.load(source).nbytes, tensor.nbytes, heap))
            rows.append([kind, command, f"{1e3 * opening:.1f}", f"{seconds:.0f}", *sizes])
    show(
        "Checkpoints, with the files in the page cache:",
        ["source", "command", "open ms", "command s", "file MB", "largest MB", "peak heap MB"],
        rows,
    )


def report_methods(model: str = MODEL) -> None:
    weights = [np.array(w) for name, w in la.load(model).items() if name.endswith("_proj.weight")]
    norms = np.array([np.linalg.norm(w.astype(np.float64)) for w in weights])
    methods = [(s, m) for s in ("nvfp4", "mxfp4") for m in ("absmax", "search")]
    methods += [("int4", "absmax"), ("int8", "absmax")]

    def quantized(scheme: str, method: str) -> list[la.QuantizedTensor]:
        return [la.quantize(w, scheme, method) for w in weights]

    seconds = median_seconds([partial(quantized, *each) for each in methods], 3)
    rows = []
    for each, took in zip(methods, seconds, strict=True):
        pairs = zip(weights, quantized(*each), strict=True)
        errors = np.array([la.error_report(w, q).relative_error for w, q in pairs])
        error = np.linalg.norm(errors * norms) / np.linalg.norm(norms)
        rows.append([*each, f"{error:.4f}", f"{took:.2f}", f"{took / seconds[0]:.1f}"])
    show(
        f"The {len(weights)} projection weights of {model}, median of 3:",
        ["scheme", "method", "relative error", "s", "times nvfp4 absmax"],
        rows,
    )

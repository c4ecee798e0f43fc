"""The kernel on a GPU, beside cuBLAS and the card's copy rate.

Every contender is checked first, then captured in a CUDA graph that goes round enough copies of
the weights for none to stay in the cache.
"""

import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from layoutalg import QuantizedTensor
from layoutalg.quant.placement import cupy_with_gpu
from refkernels.accuracy import relative_error
from refkernels.api import linear, plan
from refkernels.bench import random_weights, show
from refkernels.errors import MatmulError
from refkernels.planning.splitting import SPLITS, FewRows

CASES = ((8192, 8192, (1, 8, 16, 32)), (16384, 16384, (8, 16)), (4096, 14336, (8, 32)))
COLD_BYTES = 200 * 10**6
COPY_BYTES = 2**30
LAPS = 8
"""How many times a graph goes round the copies."""
REPLAYS = 10
_ROUNDS = 5
_BFLOAT16_ERROR = 1e-2


def report(*, splits: bool) -> None:
    cupy = cupy_with_gpu()
    name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()
    rate = _copy_rate(cupy)
    torch = _torch()
    print(f"{name}: copy rate {rate / 1e12:.2f} TB/s, read plus written.")
    for n, k, ms in CASES:  # each table is printed as soon as it is known
        q = random_weights(n, k)
        copies = [q.to("cuda") for _ in range(_copies(q.nbytes))]
        x = np.random.default_rng(1).standard_normal((max(ms), k)).astype(ml_dtypes.bfloat16)
        expected = linear(x, q, out_dtype=np.float32)
        cases = [(cupy.asarray(x[:m], blocking=True), expected[:m]) for m in ms]
        ours = [_ours(cupy, copies, *case, None) for case in cases]
        peers = [float("nan")] * len(ms)
        try:
            peers = list(_cublas(torch, q, x, expected, ms)) if torch else peers
        except Exception as error:  # a peer's failure must not cost our own figures
            print(f"cuBLAS is skipped: {error!r}")
        rows = []
        for m, (inputs, _), us, peer in zip(ms, cases, ours, peers, strict=True):
            split, share = plan(inputs, copies[0].T).strategy, q.nbytes / us / rate
            times = [f"{1e6 * us:.1f}", f"{share:.0%}", f"{1e6 * peer:.1f}", f"{peer / us:.2f}"]
            rows.append([m, split, *times])
        columns = ["m", "split", "us", "of the copy rate", "cuBLAS bf16 us", "times as fast"]
        show(f"n = {n}, k = {k}, bfloat16, cold weights:", columns, rows)
        if splits:
            sweeps = [[len(case[1]), *_sweep(cupy, copies, *case)] for case in cases]
            names = [f"{split.warps} x {split.blocks}" for split in SPLITS]
            show("us under each split of k, warps x blocks:", ["m", *names], sweeps)


def _copies(nbytes: int) -> int:
    return max(-(-COLD_BYTES // nbytes), 2)


def _seconds(replay: Callable[[], Any]) -> float:
    """The median time of one call, with the calls queued back to back."""
    wait = cupy_with_gpu().cuda.Device().synchronize
    times = []
    for _ in range(1 + _ROUNDS):
        wait()
        start = time.perf_counter()
        for _ in range(REPLAYS):
            replay()
        wait()
        times.append((time.perf_counter() - start) / REPLAYS)
    return float(np.median(times[1:]))


def _copy_rate(cupy: Any) -> float:
    source = cupy.asarray(np.frombuffer(np.random.default_rng(2).bytes(COPY_BYTES), np.uint8))
    target = cupy.empty(source.shape, np.uint8)
    return (
        2
        * COPY_BYTES
        / _seconds(lambda: target.data.copy_from_device_async(source.data, COPY_BYTES))
    )


def _check(who: str, result: Any, expected: Any) -> None:
    error = relative_error(result, expected)
    if not error < _BFLOAT16_ERROR:
        raise ValueError(f"{who} gives a wrong product, with a relative error of {error:.1e}")


def _ours(
    cupy: Any, copies: list[QuantizedTensor], x: Any, expected: Any, split: FewRows | None
) -> float:
    y = cupy.asarray(np.full(expected.shape, np.nan, x.dtype), blocking=True)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        linear(x, copies[0], out=y, strategy=split)
        _check(f"{split or 'the kernel'} at m={len(expected)}", y.get(), expected)
        stream.begin_capture()
        for q in copies * LAPS:
            linear(x, q, out=y, strategy=split)
        return _seconds(stream.end_capture().launch) / (len(copies) * LAPS)


def _sweep(cupy: Any, copies: list[QuantizedTensor], x: Any, expected: Any) -> Iterator[str]:
    for split in SPLITS:
        try:
            yield f"{1e6 * _ours(cupy, copies, x, expected, split):.1f}"
        except MatmulError:  # this card cannot run it
            yield "-"


def _torch() -> Any:
    """cuBLAS is reached through PyTorch, because CuPy refuses to capture it in a graph."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        torch = None
    if torch and torch.cuda.is_available():
        return torch
    print("cuBLAS is skipped: it needs a CUDA build of PyTorch (pip install torch).")
    return None


def _cublas(
    torch: Any, q: QuantizedTensor, x: Any, expected: Any, ms: Sequence[int]
) -> Iterator[float]:
    w = torch.from_numpy(q.dequantize()).cuda().bfloat16()
    copies = [w.clone() for _ in range(_copies(w.nbytes))]
    for m in ms:
        inputs = torch.from_numpy(x[:m].astype(np.float32)).cuda().bfloat16()
        _check("cuBLAS", torch.nn.functional.linear(inputs, w).float().cpu().numpy(), expected[:m])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for copy in copies * LAPS:
                torch.nn.functional.linear(inputs, copy)
        yield _seconds(graph.replay) / (len(copies) * LAPS)

"""The CPU kernels beside llama.cpp, dense NumPy and PyTorch.

Each table is measured in a new process, because BLAS reads its settings only as it loads.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numpy as np

import layoutalg as la
from refkernels.api import grouped_linear, linear
from refkernels.bench import ggml, median_seconds, random_weights, show
from refkernels.compile import cc
from refkernels.devices.cpu.device import Cpu
from refkernels.devices.cpu.threads import POOL
from refkernels.problem.accuracy import relative_error

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1"}
_AVX2_BLAS = {"OPENBLAS_CORETYPE": "Haswell", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
_REPEATS = {1: 41, 8: 21, 64: 11, 512: 7}
"""For each number of rows."""
_MOST_GGML_ROWS = 64
"""It has no kernel for many rows, and takes seconds past this."""
_SMOLLM2_LAYERS = ((576, 576), (192, 576), (1536, 576), (576, 1536))
_EXPERTS = (
    ("Qwen3-30B-A3B", "nvfp4", 128, 8, 1536, 2048),
    ("gpt-oss-20b", "mxfp4", 32, 4, 5760, 2880),
)

Rows = list[list[str]]


def report(n: int = 14336, k: int = 4096) -> None:
    if refusal := Cpu().hardware.refusal:
        print(f"The CPU kernels are left out: {refusal}.")
        return
    if not ggml.load():
        print(ggml.HOW_TO_GET)
    for name in filter(cc.can_run, cc.INSTRUCTION_SETS):
        held = name == "avx2"
        show(
            f"One core with {name}{', and BLAS held to it' * held}: {n} x {k} NVFP4 in tile order, "
            "float32 x. Median ms of CPU time, and our speed as a multiple of each peer's:",
            ["m", "ours", "llama.cpp", "speed", "dense NumPy", "speed", "share of memory rate"],
            _apart(_ONE_THREAD | (_AVX2_BLAS if held else {}), one_core, f"cpu:{name}", n, k),
        )
    POOL.start()
    threads = POOL.usable_threads()
    show(
        "The same product on more threads. Median ms of wall time:",
        ["m", "one thread", f"{threads} threads", "speed"],
        _apart({"OPENBLAS_NUM_THREADS": "1"}, more_threads, n, k, threads),
    )
    show(
        "One token through its experts on one core, in rows order with biases. Median ms of CPU "
        "time, beside one dense product of as many bytes:",
        ["model", "experts", "n x k", "grouped", "dense", "times as long"],
        _apart(_ONE_THREAD, through_experts, _EXPERTS),
    )
    peers = ["our nn.Linear", "PyTorch's in float32", "in bfloat16"] * bool(find_spec("torch"))
    show(
        f"One row by SmolLM2-135M's layers, on {threads} threads, going round 30 copies of each. "
        "The last is a tiny matrix, which times the call itself. Median us of wall time:",
        ["n x k", "rk.linear", *peers],
        _apart({"OPENBLAS_NUM_THREADS": "1"}, small_layers, (*_SMOLLM2_LAYERS, (16, 64)), 30),
    )


def _apart(variables: dict[str, str], measure: Callable[..., Rows], *arguments: Any) -> Rows:
    spawn = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, variables), ProcessPoolExecutor(1, spawn) as process:
        return process.submit(measure, *arguments).result()


def _rows(*shape: int) -> Any:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _check(name: str, found: Any, expected: Any, allowed: float) -> None:
    if not (error := relative_error(found, expected)) < allowed:
        raise ValueError(f"{name} gave a wrong product, with a relative error of {error:.1e}")


def one_core(device: str, n: int, k: int) -> Rows:
    q, peer, rows = random_weights(n, k), ggml.load(), []
    w, blocks = q.dequantize(), peer and ggml.blocks_of(q)
    stored = np.concatenate([q.packed.ravel(), q.scales.ravel()]).view(np.uint64)
    for m, repeats in _REPEATS.items():
        x = _rows(m, k)
        jobs: dict[str, Callable[[], Any]] = {
            "ours": partial(linear, x, q, device=device),
            "dense": partial(np.matmul, x, w.T),
        }
        expected = jobs["dense"]()
        _check("our kernel", jobs["ours"](), expected, 1e-5)
        with ExitStack() as stack:
            if peer and m <= _MOST_GGML_ROWS:
                jobs["ggml"] = stack.enter_context(ggml.product(peer, blocks, x, repeats + 1))
                _check("llama.cpp", jobs["ggml"]() * q.tensor_scale, expected, 2e-2)
            jobs["read"] = stored.max
            times = median_seconds(list(jobs.values()), repeats, time.process_time)
        ms = {name: 1e3 * seconds for name, seconds in zip(jobs, times, strict=True)}
        row = [str(m), f"{ms['ours']:.1f}"]
        for other in (ms.get("ggml"), ms["dense"]):
            row += [f"{other:.1f}", f"{other / ms['ours']:.2f}"] if other else ["", ""]
        rows.append([*row, f"{ms['read'] / ms['ours']:.0%}"])
    return rows


def more_threads(n: int, k: int, threads: int) -> Rows:
    q, rows = random_weights(n, k), []

    def run(x: Any, count: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(count)
        linear(x, q)

    for m, repeats in _REPEATS.items():
        jobs = [partial(run, _rows(m, k), count) for count in (1, threads)]
        jobs[1]()
        one, many = median_seconds(jobs, repeats)
        rows.append([str(m), f"{1e3 * one:.1f}", f"{1e3 * many:.1f}", f"{one / many:.2f}"])
    return rows


def through_experts(models: Sequence[tuple[str, str, int, int, int, int]]) -> Rows:
    rows = []
    for name, scheme, experts, top_k, n, k in models:
        one = random_weights(n, k, scheme).to_rows()
        grouped, dense = _grouped_and_dense(la.stack([one] * experts), top_k)
        sizes = [name, f"{top_k} of {experts}", f"{n} x {k} {scheme}"]
        rows.append(
            [*sizes, f"{1e3 * grouped:.2f}", f"{1e3 * dense:.2f}", f"{grouped / dense:.2f}"]
        )
    return rows


def _grouped_and_dense(stack: la.QuantizedTensor, top_k: int) -> list[float]:
    """Both take other weights each time, so that neither finds them in a cache."""
    (experts, n, k), random = stack.shape, np.random.default_rng(2)
    x, bias, mix = _rows(1, k), _rows(experts, n), _rows(1, top_k)
    parts = (
        buffer.reshape(experts // top_k, top_k * n, -1) for buffer in (stack.packed, stack.scales)
    )
    same_bytes = [
        la.QuantizedTensor.from_packed(codes, scales, scheme=stack.scheme_name)
        for codes, scales in zip(*parts, strict=True)
    ]
    routes = [random.permutation(experts)[None, :top_k].astype(np.int32) for _ in same_bytes]
    jobs: list[Callable[[], Any]] = [
        lambda: [grouped_linear(x, stack, ids, bias, mix=mix) for ids in routes],
        lambda: [linear(x, q) for q in same_bytes],
    ]
    for job in jobs:
        job()
    return [seconds / len(routes) for seconds in median_seconds(jobs, 9, time.process_time)]


def small_layers(shapes: Sequence[tuple[int, int]], copies: int) -> Rows:
    def round_of(layers: Sequence[Callable[[Any], Any]], x: Any) -> None:
        for layer in layers:
            layer(x)

    rows = []
    for n, k in shapes:
        x, one = _rows(1, k), random_weights(n, k).to_rows()
        qs = [
            replace(one, packed=one.packed.copy(), scales=one.scales.copy()) for _ in range(copies)
        ]
        contenders = [([partial(linear, q=q) for q in qs], x)]
        contenders += _modules(qs, x) if find_spec("torch") else []
        jobs = [partial(round_of, *contender) for contender in contenders]
        for job in jobs:
            job()
        times = median_seconds(jobs, 25)
        rows.append([f"{n} x {k}", *(f"{1e6 * seconds / copies:.1f}" for seconds in times)])
    return rows


def _modules(qs: Sequence[la.QuantizedTensor], x: Any) -> list[tuple[Any, Any]]:
    """Layers and their input: ours, then PyTorch's in float32 and in bfloat16."""
    import torch

    from refkernels import nn

    torch.set_grad_enabled(False)
    n, k = qs[0].shape
    found: list[tuple[Any, Any]] = [([nn.Linear(q) for q in qs], torch.from_numpy(x))]
    for dtype in (torch.float32, torch.bfloat16):
        layers = [torch.nn.Linear(k, n, bias=False, dtype=dtype) for _ in qs]
        found.append((layers, torch.from_numpy(x).to(dtype)))
    return found

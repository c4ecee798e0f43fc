"""The CPU kernels beside llama.cpp's Q4_0, PyTorch's int4 and dense NumPy.

Each table is measured in a new process, because the peers read their settings only as they load.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from math import inf
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np

import layoutalg as la
from refkernels.api import grouped_linear, linear, matmul
from refkernels.bench import ggml, random_weights, show
from refkernels.conversion import repack
from refkernels.devices.cpu.device import Cpu
from refkernels.devices.cpu.threads import POOL
from refkernels.kernels.cpu.instructions import INSTRUCTION_SETS
from refkernels.problem.accuracy import relative_error

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1"}
_HELD_TO_AVX2 = {
    "OPENBLAS_CORETYPE": "Haswell",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
_REPEATS = {1: 21, 4: 13, 8: 11, 32: 7, 256: 4}
"""For each number of rows."""
_PEERS = ("llama.cpp Q4_0", "PyTorch int4", "dense NumPy")
_INT4_GROUP = 64
"""With a 16-bit scale and zero point for each group, that is 4.5 bits a weight too."""
_HEAD = (49152, 2048)
"""SmolLM2-1.7B's."""
_EXPERTS = (
    ("Qwen3-30B-A3B", "nvfp4", 128, 8, 1536, 2048),
    ("gpt-oss-20b", "mxfp4", 32, 4, 5760, 2880),
)

Rows = list[list[str]]
Job = Callable[[], Any]


def report(n: int = 14336, k: int = 4096) -> None:
    best = Cpu().hardware
    if best.refusal:
        print(f"The CPU kernels are left out: {best.refusal}.")
        return
    tables: dict[str, tuple[dict[str, str], str]] = {best.name: ({}, ggml.VARIABLE)}
    if INSTRUCTION_SETS["avx2"].runs_here():
        tables.setdefault("avx2", (_HELD_TO_AVX2, ggml.AVX2_VARIABLE))
    if not all(os.environ.get(variable) for _, variable in tables.values()):
        print(ggml.HOW_TO_GET)
    for name, (held, variable) in tables.items():
        show(
            f"One thread with {name}{', and every peer held to it' if held else ''}: float32 x by "
            f"{n} x {k} repacked NVFP4. Least ms of CPU time, and our speed as a multiple of the "
            "fastest peer's:",
            ["m", *_PEERS, "exact", "speed", "int8", "speed", "exact, not repacked", "reading"],
            _run_apart(_ONE_THREAD | held, time_beside_peers, name, variable, n, k),
        )
    POOL.start()
    threads = POOL.usable_threads()
    show(
        "The same product at 8 rows on more threads. Least ms of wall time:",
        ["product", "one thread", f"{threads} threads", "speed"],
        _run_apart({"OPENBLAS_NUM_THREADS": "1"}, time_threads, n, k, threads),
    )
    show(
        "An output head of {} x {} bfloat16 on one thread. Least ms of CPU time:".format(*_HEAD),
        ["m", "ours", "reading", "times as long"],
        _run_apart(_ONE_THREAD, time_head, *_HEAD),
    )
    show(
        "One token through its experts on one thread, with biases. Least ms of CPU time, beside "
        "one dense product of as many bytes:",
        ["model", "experts", "n x k", "grouped", "dense", "times as long"],
        _run_apart(_ONE_THREAD, time_experts, _EXPERTS),
    )


def _run_apart(variables: dict[str, str], measure: Callable[..., Rows], *arguments: Any) -> Rows:
    spawn = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, variables), ProcessPoolExecutor(1, spawn) as process:
        return process.submit(measure, *arguments).result()


def _time_in_turn(
    jobs: Sequence[Job], repeats: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Each job's least seconds. A machine's neighbours only ever add time, and hit all alike."""
    least = [inf] * len(jobs)
    for _ in range(repeats):
        for i, job in enumerate(jobs):
            start = clock()
            job()
            least[i] = min(least[i], clock() - start)
    return least


def _compare(first: float, second: float) -> list[str]:
    return [f"{1e3 * first:.2f}", f"{1e3 * second:.2f}", f"{first / second:.2f}"]


def _normal(*shape: int) -> Any:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _check(name: str, found: Any, expected: Any, allowed: float) -> None:
    found = found if isinstance(found, np.ndarray) else found.float().numpy()
    if not (error := relative_error(found, expected)) < allowed:
        raise ValueError(f"{name} gave a wrong product, with a relative error of {error:.1e}")


def time_beside_peers(instructions: str, ggml_variable: str, n: int, k: int) -> Rows:
    """Each contender has weights of its own, so that none finds them in a cache."""
    q, device = random_weights(n, k).to_rows(), f"cpu:{instructions}"
    w, for_exact, for_int8 = q.dequantize(), repack(q), repack(q)
    stored = np.concatenate([q.packed.ravel(), q.scales.ravel()]).view(np.uint64)
    # Each is a function from x to a job, with the error that its own rounding explains.
    contenders: dict[str, tuple[Callable[[Any], Job], float]] = {
        "exact": (lambda x: partial(linear, x, for_exact, device=device), 1e-5),
        "int8": (lambda x: partial(linear, x, for_int8, activations="int8", device=device), 2e-2),
        "not repacked": (lambda x: partial(linear, x, q, device=device), 1e-5),
        "dense NumPy": (lambda x: partial(np.matmul, x, w.T), 1e-5),
    }
    if library := ggml.load(ggml_variable, instructions):
        contenders["llama.cpp Q4_0"] = ggml.Q4Weights(library, w).prepare, 0.2
    if find_spec("torch"):
        contenders["PyTorch int4"] = _pack_for_pytorch(w), 0.2
    rows = []
    for m, repeats in _REPEATS.items():
        x = _normal(m, k)
        jobs, expected = {name: prepare(x) for name, (prepare, _) in contenders.items()}, x @ w.T
        for name, job in jobs.items():
            _check(name, job(), expected, contenders[name][1])
        times = _time_in_turn([*jobs.values(), stored.max], repeats, time.process_time)
        seconds = dict(zip([*jobs, "reading"], times, strict=True))
        ms = {name: f"{1e3 * each:.1f}" for name, each in seconds.items()}
        peer = min(seconds[name] for name in _PEERS if name in seconds)
        row = [str(m), *(ms.get(name, "") for name in _PEERS)]
        for name in ("exact", "int8"):
            row += [ms[name], f"{peer / seconds[name]:.2f}"]
        rows.append([*row, ms["not repacked"], ms["reading"]])
    return rows


def _pack_for_pytorch(w: Any) -> Callable[[Any], Job]:
    """Quantize for the operator that torchao's int4 weights call on a CPU.

    That operator gets x as bfloat16, since its path for float32 is 50 times slower.
    """
    import torch

    groups = torch.from_numpy(w).reshape(len(w), -1, _INT4_GROUP)
    steps = (groups.abs().amax(-1, keepdim=True) / 7).clamp(min=1e-30)
    codes = (groups / steps).round_().add_(8).to(torch.int32).reshape(w.shape)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales = torch.cat([steps, torch.zeros_like(steps)], -1).transpose(0, 1).bfloat16().contiguous()

    def prepare(x: Any) -> Job:
        operands = torch.from_numpy(x).bfloat16(), packed, _INT4_GROUP, scales
        return partial(torch.ops.aten._weight_int4pack_mm_for_cpu, *operands)

    return prepare


def time_threads(n: int, k: int, threads: int) -> Rows:
    q, x, rows = repack(random_weights(n, k)), _normal(8, k), []

    def run(activations: str | None, count: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(count)
        linear(x, q, activations=activations)

    for activations in (None, "int8"):
        jobs = [partial(run, activations, count) for count in (1, threads)]
        jobs[1]()
        rows.append([activations or "exact", *_compare(*_time_in_turn(jobs, 301))])
    return rows


def time_head(n: int, k: int) -> Rows:
    w, rows = np.resize(_normal(61, k).astype(ml_dtypes.bfloat16), (n, k)), []
    for m in (1, 4):
        x = _normal(m, k)
        job = partial(matmul, x, w.T)
        _check("the head", job()[:, -16:], x @ w[-16:].astype(np.float32).T, 1e-5)
        times = _time_in_turn([job, w.view(np.uint64).max], 9, time.process_time)
        rows.append([str(m), *_compare(*times)])
    return rows


def time_experts(models: Sequence[tuple[str, str, int, int, int, int]]) -> Rows:
    rows = []
    for name, scheme, experts, top_k, n, k in models:
        one = random_weights(n, k, scheme)
        times = _time_grouped_and_dense(la.stack([repack(one)] * experts), top_k)
        rows.append([name, f"{top_k} of {experts}", f"{n} x {k} {scheme}", *_compare(*times)])
    return rows


def _time_grouped_and_dense(stack: la.QuantizedTensor, top_k: int) -> list[float]:
    """Both take other weights each time, so that neither finds them in a cache."""
    (experts, n, k), random = stack.shape, np.random.default_rng(2)
    x, bias, mix = _normal(1, k), _normal(experts, n), _normal(1, top_k)
    same_bytes = [la.concatenate([stack[0]] * top_k) for _ in range(experts // top_k)]
    routes = [random.permutation(experts)[None, :top_k].astype(np.int32) for _ in same_bytes]
    jobs: list[Job] = [
        lambda: [grouped_linear(x, stack, ids, bias, mix=mix) for ids in routes],
        lambda: [linear(x, q) for q in same_bytes],
    ]
    for job in jobs:
        job()
    return [seconds / len(routes) for seconds in _time_in_turn(jobs, 9, time.process_time)]

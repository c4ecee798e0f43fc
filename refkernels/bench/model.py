"""A whole model on the CPU: our kernels beside transformers' own and llama.cpp's."""

import json
import resource
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

import layoutalg as la
from refkernels.bench import show

_ROUNDS, _PROMPT_TOKENS, _NEW_TOKENS = 5, 128, 16
_loaded: list[Any] = []
"""The model of this process."""


def report(source: str, gguf: Path | None) -> None:
    """Time a model. One of floats is quantized first, and transformers runs it too.

    `gguf` is the same model for `llama-bench`, which must be on the PATH.
    """
    from refkernels import nn  # noqa: F401 (it says what to install)

    with ExitStack() as stack:
        packed, has_floats = source, la.load(source).convention is None
        if has_floats:
            packed = f"{stack.enter_context(TemporaryDirectory())}/nvfp4"
            _run([sys.executable, "-m", "layoutalg", "quantize", "--", source, packed])
        models: dict[str, Any] = {
            "ours": (packed, {}),
            "ours, dtype=float32": (packed, {"dtype": "float32"}),
            "ours, activations=int8": (packed, {"activations": "int8"}),
        }
        if has_floats:
            models["transformers, not quantized"] = source, None
        # Each has a fresh process to itself, and they take turns, so a busy moment costs all alike.
        contenders: dict[str, Callable[[], Any]] = {}
        loads = []
        for name, model in models.items():
            process = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            loads.append(process.submit(_load, *model))
            contenders[name] = partial(lambda process: process.submit(_measure).result(), process)
        threads = min(load.result() for load in loads)
        if gguf:
            contenders[f"llama.cpp, {gguf.name}"] = partial(_measure_llama_cpp, gguf, threads)
        rounds = np.array([[measure() for measure in contenders.values()] for _ in range(_ROUNDS)])
    rows = zip(contenders, np.median(rounds, axis=0), rounds[-1, :, 2], strict=True)
    show(
        f"{source} on {threads} threads, in tokens a second, from the median of {_ROUNDS} rounds",
        ("", f"generating {_NEW_TOKENS}", f"a prompt of {_PROMPT_TOKENS}", "peak MB"),
        (
            (name, f"{r[0]:.1f}", f"{r[1]:.1f}", f"{peak:.0f}" if peak else "")
            for name, r, peak in rows
        ),
    )


def _run(command: list[str]) -> str:
    ran = subprocess.run(command, capture_output=True, text=True)
    if ran.returncode:
        raise ValueError(ran.stderr.removeprefix("error: "))
    return ran.stdout


def _load(source: str, options: dict[str, Any] | None) -> int:
    """Load the model, by transformers if there are no options. Returns the number of threads."""
    import torch
    import transformers

    from refkernels import nn

    transformers.logging.disable_progress_bar()
    if options is None:
        _loaded.append(transformers.AutoModelForCausalLM.from_pretrained(source))
    else:
        _loaded.append(nn.from_pretrained(source, **options))
    _generate(_PROMPT_TOKENS, 2)  # which compiles the kernels
    return int(torch.get_num_threads())


def _generate(prompt_tokens: int, new_tokens: int) -> list[float]:
    """The times of the start and of each new token."""
    import torch

    from refkernels.nn.generation import Clock

    prompt, clock = torch.arange(prompt_tokens)[None] + 10, Clock()
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    with torch.inference_mode():
        start = perf_counter()
        _loaded[0].generate(prompt, **lengths, do_sample=False, streamer=clock)
    return [start, *clock.times[1:]]


def _measure() -> tuple[float, float, float]:
    """The rates of generating and of reading a prompt, and the process's peak memory in MB."""
    (_, first, *_, last), (start, end) = _generate(1, _NEW_TOKENS + 1), _generate(_PROMPT_TOKENS, 1)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 10**6
    return _NEW_TOKENS / (last - first), _PROMPT_TOKENS / (end - start), peak


def _measure_llama_cpp(gguf: Path, threads: int) -> tuple[float, float, float]:
    sizes = f"-p {_PROMPT_TOKENS} -n {_NEW_TOKENS} -t {threads} -r 1 -o json".split()
    prompt, answer = json.loads(_run(["llama-bench", "-m", str(gguf), *sizes]))
    return answer["avg_ts"], prompt["avg_ts"], 0

"""A whole model on the CPU, one token a step: our kernels beside transformers' own."""

import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from refkernels.bench import show

_ROUNDS, _TOKENS = 6, 16
_PROMPT = "Explain what a matrix product is."
_loaded: list[Any] = []
"""The model of this process, and its prompt."""


def report(source: str) -> None:
    """`source` is a model of float weights. Each contender has a fresh process to itself."""
    from refkernels import nn  # noqa: F401 (it says what to install)

    with TemporaryDirectory() as folder:
        packed = f"{folder}/nvfp4"
        command = [sys.executable, "-m", "layoutalg", "quantize", "--", source, packed]
        if (made := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise ValueError(made.stderr.removeprefix("error: "))
        contenders = {
            "ours, NVFP4 with bfloat16": (True, packed, "bfloat16"),
            "ours, NVFP4 with float32": (True, packed, "float32"),
            "transformers, bfloat16": (False, source, "bfloat16"),
            "transformers, float32": (False, source, "float32"),
        }
        if find_spec("compressed_tensors"):
            contenders["transformers, NVFP4 with bfloat16"] = False, packed, "bfloat16"
        else:
            print("For transformers to run the NVFP4 checkpoint: pip install compressed-tensors")
        with ExitStack() as stack:
            processes = [
                stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
                for _ in contenders
            ]
            pairs = zip(processes, contenders.values(), strict=True)
            imports = [job.result() for job in [p.submit(_load, *each) for p, each in pairs]]
            # They take turns, so that a busy moment costs them all alike.
            steps = [[p.submit(_steps).result() for p in processes] for _ in range(_ROUNDS)]
            peaks = [process.submit(_peak_megabytes).result() for process in processes]
    rates = (f"{1 / seconds:.1f}" for seconds in np.median(steps, axis=(0, 2)))
    show(
        f"{source} on the CPU, from the median step of {_ROUNDS} answers of {_TOKENS} tokens",
        ("", "tokens a second", "peak MB", "of which beyond the imports"),
        zip(contenders, rates, peaks, np.subtract(peaks, imports), strict=True),
    )


def _load(ours: bool, source: str, dtype: str) -> int:
    """Gives the peak memory before the model."""
    import transformers

    from refkernels.nn import from_pretrained, generation

    transformers.logging.disable_progress_bar()
    inputs = generation.prompted(transformers.AutoTokenizer.from_pretrained(source), _PROMPT)
    theirs, imports = transformers.AutoModelForCausalLM.from_pretrained, _peak_megabytes()
    _loaded[:] = (from_pretrained if ours else theirs)(source, dtype=dtype), inputs
    return imports


def _steps() -> Any:
    """The seconds of each token after the first."""
    import torch

    from refkernels.nn.generation import Clock

    (model, inputs), clock = _loaded, Clock()
    with torch.inference_mode():
        lengths = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
        model.generate(**inputs, **lengths, do_sample=False, streamer=clock)
    return np.diff(clock.times[1:])


def _peak_megabytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // 10**6

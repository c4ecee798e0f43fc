"""A whole model on the CPU, one token a step: our kernels beside transformers' own."""

import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import numpy as np

from refkernels.bench import show

_TOKENS = 64
_PROMPT = "Explain what a matrix product is."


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
        rows = []
        for name, contender in contenders.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                rows.append((name, *process.submit(_measured, *contender).result()))
    columns = "", "tokens a second", "peak MB", "of which beyond the imports"
    show(f"{source} on the CPU, the median step of {_TOKENS} tokens", columns, rows)


def _measured(ours: bool, source: str, dtype: str) -> tuple[str, int, int]:
    import torch
    import transformers

    from refkernels.nn import from_pretrained, generation

    transformers.logging.disable_progress_bar()
    inputs = generation.prompted(transformers.AutoTokenizer.from_pretrained(source), _PROMPT)
    theirs, imports = transformers.AutoModelForCausalLM.from_pretrained, _peak_megabytes()
    model, clock = (from_pretrained if ours else theirs)(source, dtype=dtype), generation.Clock()
    with torch.inference_mode():
        lengths = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
        model.generate(**inputs, **lengths, do_sample=False, streamer=clock)
    rate = 1 / np.median(np.diff(clock.times[1:]))
    return f"{rate:.1f}", _peak_megabytes(), _peak_megabytes() - imports


def _peak_megabytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // 10**6

"""`refkernels demo`: from a float weight to a checked and timed product."""

import json
import re
import time
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import layoutalg as la
from layoutalg.checkpoints.files import safetensors_file
from layoutalg.quant.placement import cupy_with_gpu, has_gpu
from layoutalg.quant.quantizer import FLOAT_NAMES
from refkernels.api import linear, plan
from refkernels.compile.nvrtc import can_compile
from refkernels.conversion import repack
from refkernels.problem.accuracy import relative_error, tolerance

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EMULATOR = "emulator:sm_90"
_EMULATED_LINES = 512
_EMBEDDING = re.compile("embed|lm_head|wte|wpe|shared")
_TIMING_SECONDS = 0.2


def run(model: str | None, layer: str | None, rows: int) -> None:
    name, w = _choose_weight(model, layer)
    print(f"weight    {name!r}, {w.dtype}{list(w.shape)}")
    on_gpu = has_gpu()
    device = "cuda" if on_gpu else "cpu"
    q = repack(la.quantize(w, pad=True), device)
    print(f"packed    {q}, {8 * q.nbytes / w.size:.2f} bits a weight")
    print(f"layout    {la.coalesce(q.layout)}")
    x = np.random.default_rng(0).standard_normal((rows, w.shape[1])).astype(ml_dtypes.bfloat16)

    print(f"device    {'the GPU' if on_gpu else 'no GPU found, so the CPU'}")
    y, product = _check_product(x, q, device)
    lost = relative_error(y, x.astype(np.float64) @ w.astype(np.float64).T)
    print(f"          {lost:.1e} against that of the original weights: the cost of 4 bits")
    ours = _time_product(
        product, cupy_with_gpu().cuda.Device().synchronize if on_gpu else lambda: None
    )
    dense = _time_product(
        partial(np.matmul, x.astype(np.float32), w.astype(np.float32).T), lambda: None
    )
    print(
        f"time      {1e6 * ours:,.0f} us, and {1e6 * dense:,.0f} us in dense float32 NumPy: "
        f"{dense / ours:.1f} times its speed"
    )

    if on_gpu:
        return
    if can_compile():
        q = repack(q[:_EMULATED_LINES], _EMULATOR)
        print(f"\nThe CUDA kernel, on the emulator and the first {q.shape[0]} lines:")
        _check_product(x, q, _EMULATOR)
    else:
        print("\nTo see the CUDA kernel too, on Linux or Windows: pip install '.[emulator]'")


def _choose_weight(model: str | None, layer: str | None) -> tuple[str, Any]:
    if model is not None:
        return read_layer(model, layer)
    if layer is not None:
        raise ValueError("--layer names a tensor of a model, and no model is given")
    print(f"model     {_DEFAULT_MODEL}, which is 270 MB to download the first time", flush=True)
    try:
        return read_layer(_DEFAULT_MODEL, None)
    except OSError:
        print("          it could not be downloaded, so the weight is random")
        return "random", np.random.default_rng(0).standard_normal((2048, 4096), np.float32) / 64


def _check_product(x: Any, q: la.QuantizedTensor, device: str) -> tuple[Any, Callable[[], Any]]:
    """Print the plan and the error. Return the result and a function that recomputes it."""
    inputs, weights = (cupy_with_gpu().asarray(x), q.to("cuda")) if device == "cuda" else (x, q)
    product = partial(linear, inputs, weights, out_dtype=np.float32, device=device)
    y = product().get() if device == "cuda" else product()
    chosen = plan(inputs, weights.T, out_dtype=np.float32, device=device)
    print("plan     ", str(chosen).replace("\n", "\n" + " " * 8))
    error = relative_error(y, x.astype(np.float64) @ q.dequantize().T)
    print(f"error     {error:.1e} against the float64 product of the dequantized weights")
    if not error <= (allowed := tolerance(q.shape[1], device)):
        raise ValueError(f"the product is wrong: its error should be under {allowed:.1e}")
    return y, product


def _time_product(product: Callable[[], Any], wait: Callable[[], None]) -> float:
    """The median of as many runs as fit in a moment."""
    times: list[float] = []
    end = time.perf_counter() + _TIMING_SECONDS
    while (start := time.perf_counter()) < end or not times:
        product()
        wait()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def read_layer(model: str, layer: str | None) -> tuple[str, Any]:
    """The name and values of one float matrix: `layer`, or the largest that is no embedding."""
    found = {
        name: stored
        for path in _find_files(model, layer)
        for name, stored in safetensors_file.read(path).tensors.items()
        if len(stored.shape) == 2 and stored.nbytes and stored.type_name in FLOAT_NAMES
    }
    if not found:
        raise ValueError(f"{model!r} holds no float matrix to quantize")
    name = layer or max(
        found, key=lambda name: (not _EMBEDDING.search(name), prod(found[name].shape))
    )
    if name not in found:
        raise ValueError(
            f"{model!r} has no float matrix {name!r}; one that it has is {min(found)!r}"
        )
    return name, found[name].array()


def _find_files(model: str, layer: str | None) -> list[Path]:
    path = Path(model)
    if path.is_dir():
        return sorted(path.glob("*.safetensors"))
    if path.exists():
        return [path]
    if path.suffix == ".safetensors" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise FileNotFoundError(f"there is no file or folder {model!r}")

    from huggingface_hub import errors, hf_hub_download

    try:
        try:
            return [Path(hf_hub_download(model, "model.safetensors"))]
        except errors.RemoteEntryNotFoundError:  # a sharded model: one shard is enough
            index = Path(hf_hub_download(model, "model.safetensors.index.json"))
            shards = json.loads(index.read_bytes())["weight_map"]
            shard = shards.get(layer) or next(
                (s for n, s in shards.items() if not _EMBEDDING.search(n)), ""
            )
            return [Path(hf_hub_download(model, shard))]
    except Exception as error:  # the HTTP client's own, such as a proxy's refusal, are no OSErrors
        raise OSError(
            f"{model!r} is no file or folder, and its safetensors weights could not be "
            f"downloaded from Hugging Face ({type(error).__name__})"
        ) from None

"""`refkernels demo`: from a float weight to a checked product."""

import json
import re
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import layoutalg as la
from layoutalg.checkpoints import safetensors_file
from layoutalg.quant.placement import cupy_with_gpu, has_gpu
from layoutalg.quant.quantizer import FLOAT_NAMES
from refkernels.accuracy import relative_error, tolerance
from refkernels.api import linear, plan
from refkernels.compiler import can_compile

_EMULATED_LINES = 512
_EMBEDDING = re.compile("embed|lm_head|wte|wpe|shared")


def run(model: str | None, layer: str | None, rows: int) -> None:
    random = np.random.default_rng(0)
    if model is not None:
        name, w = read_layer(model, layer)
    elif layer is None:
        name, w = "random", random.standard_normal((2048, 4096), np.float32) / 64
    else:
        raise ValueError("--layer names a tensor of a model, and no model is given")
    print(f"weight    {name!r}, {w.dtype}{list(w.shape)}")

    if has_gpu():
        device, why = "cuda", "the GPU"
    elif can_compile():
        w = w[:_EMULATED_LINES]
        device, why = (
            "emulator:sm_90",
            f"no GPU found, so the emulator, on the first {len(w)} lines",
        )
    else:
        device, why = "cpu", "no GPU and no NVRTC found, so the CPU"
    print(f"device    {why}")

    q = la.quantize(w, pad=True).to_tile_order()
    print(f"packed    {q}, {8 * q.nbytes / w.size:.2f} bits a weight")
    print(f"layout    {la.coalesce(q.layout)}")

    x = random.standard_normal((rows, w.shape[1])).astype(ml_dtypes.bfloat16)
    inputs, weights = (cupy_with_gpu().asarray(x), q.to("cuda")) if device == "cuda" else (x, q)
    chosen = plan(inputs, weights.T, out_dtype=np.float32, device=device)
    print("plan     ", str(chosen).replace("\n", "\n" + " " * 8))
    y = linear(inputs, weights, out_dtype=np.float32, device=device)
    y = y.get() if device == "cuda" else y

    exact = x.astype(np.float64)
    error = relative_error(y, exact @ q.dequantize().T)
    print(f"error     {error:.1e} against the float64 product of the dequantized weights")
    lost = relative_error(y, exact @ w.astype(np.float64).T)
    print(f"          {lost:.1e} against that of the original weights: the cost of 4 bits")
    if not error <= tolerance(w.shape[1], device):
        raise ValueError(
            f"the product is wrong: its error should be under {tolerance(w.shape[1], device):.1e}"
        )


def read_layer(model: str, layer: str | None) -> tuple[str, Any]:
    """The name and values of one float matrix: `layer`, or the largest that is no embedding."""
    found = {
        name: stored
        for path in _files(model, layer)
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


def _files(model: str, layer: str | None) -> list[Path]:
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
    except OSError as error:
        raise OSError(
            f"{model!r} is no file or folder, and its safetensors weights could not be "
            f"downloaded from Hugging Face ({type(error).__name__})"
        ) from None

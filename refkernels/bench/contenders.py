"""Who is timed. Each is set up once for a weight, and then gives an `Entry` for each x.

The peers are reached through PyTorch. One that is absent raises, and is skipped with that reason.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from layoutalg import QuantizedTensor
from layoutalg.quant.placement import cupy_with_gpu
from refkernels.api import linear
from refkernels.bench.harness import Entry, copies_of, cupy_graph
from refkernels.kernels.routine import Strategy

_INT4_GROUP = 64
"""With bfloat16 scales and zeros, groups of 64 move the same bytes as NVFP4."""


def ours(q: QuantizedTensor, expected: Callable[[Any], Any]) -> Callable[..., Entry]:
    cupy, copies = cupy_with_gpu(), [q.to("cuda") for _ in range(copies_of(q.nbytes))]

    def entry(x: Any, strategy: Strategy | None = None) -> Entry:
        inputs = cupy.asarray(x, blocking=True)
        y = cupy.asarray(np.full((len(x), q.shape[0]), np.nan, x.dtype), blocking=True)
        calls = [partial(linear, inputs, copy, out=y, strategy=strategy) for copy in copies]
        return Entry(
            lambda: calls[0]().get(),
            expected,
            lambda n: cupy_graph(calls * (n // len(calls))),
            len(calls),
        )

    return entry


def cublas(q: QuantizedTensor, expected: Callable[[Any], Any]) -> Callable[..., Entry]:
    torch = _torch()
    w = torch.from_numpy(q.dequantize()).cuda().bfloat16()
    layers = [
        partial(torch.nn.functional.linear, weight=w.clone()) for _ in range(copies_of(w.nbytes))
    ]
    return partial(_torch_entry, torch, layers, expected)


def humming(q: QuantizedTensor, expected: Callable[[Any], Any]) -> Callable[..., Entry]:
    torch, make = _torch(), importlib.import_module("humming.layer").HummingLayer
    rows, layers = q.to_rows(), []
    for _ in range(copies_of(q.nbytes)):
        config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        layer = make(
            shape_n=q.shape[0], shape_k=q.shape[1], weight_config=config, torch_dtype=torch.bfloat16
        ).cuda()
        layer.load_from_tensors({
            "weight": torch.from_numpy(rows.packed).cuda(),
            "weight_scale": torch.from_numpy(rows.scales).cuda().view(torch.float8_e4m3fn),
            "weight_scale_2": torch.from_numpy(rows.tensor_scale.reshape(1)).cuda(),
        })  # fmt: skip
        layer.transform()
        layers.append(layer)
    # Its stream-k adds partial sums in 16 bits.
    return lambda x: _torch_entry(torch, layers, expected, x)._replace(tolerance=3e-2)


def torch_int4(q: QuantizedTensor, expected: Callable[[Any], Any]) -> Callable[..., Entry]:
    """The same codes read as int4, the first of a pair in the high nibble, under one scale."""
    torch, codes, (n, k) = _torch(), q.codes(), q.shape
    packed = torch._convert_weight_to_int4pack(
        torch.from_numpy(codes[:, ::2] << 4 | codes[:, 1::2]).cuda(), 8
    )
    scales_and_zeros = torch.zeros((k // _INT4_GROUP, n, 2), dtype=torch.bfloat16, device="cuda")
    scales_and_zeros[..., 0] = 2.0**-6
    values = (codes.astype(np.float32) - 8) * 2.0**-6

    def layer(w: Any, s: Any, x: Any) -> Any:
        return torch._weight_int4pack_mm(x, w, _INT4_GROUP, s)

    layers = [
        partial(layer, packed.clone(), scales_and_zeros.clone()) for _ in range(copies_of(q.nbytes))
    ]
    return partial(_torch_entry, torch, layers, lambda x: x.astype(np.float32) @ values.T)


PEERS = {"Humming": humming, "cuBLAS bf16": cublas, "torch int4": torch_int4}


def _torch() -> Any:
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise ImportError("PyTorch here is not a CUDA build")
    return torch


def _torch_entry(torch: Any, layers: list[Any], expected: Callable[[Any], Any], x: Any) -> Entry:
    inputs = torch.from_numpy(x.astype(np.float32)).cuda().bfloat16()

    def result() -> Any:
        with torch.no_grad():
            return [layer(inputs) for layer in layers][0].float().cpu().numpy()  # noqa: RUF015 (warms all)

    def capture(launches: int) -> Callable[[], Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.cuda.graph(graph):
            for layer in layers * (launches // len(layers)):
                layer(inputs)
        return lambda: (inputs, graph.replay())

    return Entry(result, expected, capture, len(layers))

"""Who is timed. Each is set up once for a layer, and then gives an `Entry` for each m.

The peers are reached through PyTorch.
"""

import importlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from layoutalg.quant.placement import cupy_with_gpu
from refkernels.api import matmul
from refkernels.bench.harness import Entry, copies_of, cupy_graph, time_entry
from refkernels.bench.layers import Layer, Operands, operands
from refkernels.kernels.routine import Strategy

OURS = "ours"
_INT4_GROUP = 64
"""With bfloat16 scales and zeros, groups of 64 move the same bytes as NVFP4."""


def seconds(who: str, layer: Layer, m: int, floor: float, *strategy: Strategy | None) -> float:
    """The time of one product, which cannot be under about `floor`. Only ours take a strategy."""
    return time_entry(_set_up(who, layer)(m, *strategy), floor)


@lru_cache(maxsize=1)
def _set_up(who: str, layer: Layer) -> Callable[..., Entry]:
    return (ours if who == OURS else PEERS[who].set_up)(operands(layer))


def ours(data: Operands) -> Callable[..., Entry]:
    layer, put = data.layer, partial(cupy_with_gpu().asarray, blocking=True)
    copies = [
        data.w.to("cuda") if layer.scheme else put(data.w) for _ in range(copies_of(layer.nbytes))
    ]

    def entry(m: int, strategy: Strategy | None = None) -> Entry:
        x, y = put(data.x[:m]), put(np.full((m, layer.n), np.nan, data.x.dtype))
        calls = [partial(matmul, x, w.T, out=y, strategy=strategy) for w in copies]
        return Entry(
            lambda: calls[0]().get(),
            data.expected,
            lambda n: cupy_graph(calls * (n // len(calls))),
            len(calls),
        )

    return entry


def cublas(data: Operands) -> Callable[..., Entry]:
    torch = _torch()
    w = torch.from_numpy(data.decoded).cuda().bfloat16()
    layers = [
        partial(torch.nn.functional.linear, weight=w.clone()) for _ in range(copies_of(w.nbytes))
    ]
    return partial(_torch_entry, layers, data.x, data.expected)


def humming(data: Operands) -> Callable[..., Entry]:
    torch, make = _torch(), importlib.import_module("humming.layer").HummingLayer
    q, rows, layers = data.w, data.w.to_rows(), []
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
    return lambda m: _torch_entry(layers, data.x, data.expected, m)._replace(tolerance=3e-2)


def torch_int4(data: Operands) -> Callable[..., Entry]:
    """The same codes read as int4, the first of a pair in the high nibble, under one scale."""
    torch, codes, (n, k) = _torch(), data.w.codes(), data.w.shape
    packed = torch._convert_weight_to_int4pack(
        torch.from_numpy(codes[:, ::2] << 4 | codes[:, 1::2]).cuda(), 8
    )
    scales_and_zeros = torch.zeros((k // _INT4_GROUP, n, 2), dtype=torch.bfloat16, device="cuda")
    scales_and_zeros[..., 0] = 2.0**-6
    values = (codes.astype(np.float32) - 8) * 2.0**-6

    def layer(w: Any, s: Any, x: Any) -> Any:
        return torch._weight_int4pack_mm(x, w, _INT4_GROUP, s)

    layers = [
        partial(layer, packed.clone(), scales_and_zeros.clone())
        for _ in range(copies_of(data.w.nbytes))
    ]
    return partial(_torch_entry, layers, data.x, lambda rows: data.x[rows].astype("f4") @ values.T)


class Peer(NamedTuple):
    set_up: Callable[[Operands], Callable[..., Entry]]
    module: str
    package: str
    """What installs the module."""


PEERS = {
    "cuBLAS bf16": Peer(cublas, "torch", "torch"),
    "torch int4": Peer(torch_int4, "torch", "torch"),
    "Humming": Peer(humming, "humming", "humming-kernels"),
}
"""Humming comes last, since it spends the longest in its compiler."""


def _torch() -> Any:
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise ImportError("PyTorch here is not a CUDA build")
    return torch


def _torch_entry(layers: list[Any], x: Any, expected: Callable[[Any], Any], m: int) -> Entry:
    torch = _torch()
    inputs = torch.from_numpy(x[:m].astype(np.float32)).cuda().bfloat16()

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

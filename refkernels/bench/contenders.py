"""Who is timed. Each is set up once for a layer, and then gives an `Entry` for each m.

The peers are reached through PyTorch.
"""

import importlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from layoutalg.quant.placement import cupy_with_gpu
from refkernels.api import grouped_linear, matmul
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
        x, y = put(data.x[:m]), put(np.full(layer.y_shape(m), np.nan, data.x.dtype))
        if layer.experts:
            ids, bias = put(data.ids[:m]), None if data.bias is None else put(data.bias)
            products = [partial(grouped_linear, x, w, ids, bias) for w in copies]
        else:
            products = [partial(matmul, x, w.T) for w in copies]
        calls = [partial(product, out=y, strategy=strategy) for product in products]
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
    return partial(_torch_entry, layers, data, data.expected)


def humming(data: Operands) -> Callable[..., Entry]:
    layer, tensors = data.layer, _humming_tensors(data)
    nvfp4 = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    modules = []
    for _ in range(copies_of(layer.nbytes)):
        module = importlib.import_module("humming.layer").HummingLayer(
            shape_n=layer.n,
            shape_k=layer.k,
            weight_config=dict(nvfp4) if layer.scheme == "nvfp4" else {"quant_method": "mxfp4"},
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=layer.experts or None,
            has_bias=layer.has_bias,
            torch_dtype=_torch().bfloat16,
        )
        module.cuda().load_from_tensors(tensors)
        module.transform()
        modules.append(module)

    def entry(m: int) -> Entry:
        routing = _humming_routing(modules[0], data, m) if layer.experts else {}
        calls = [partial(module, **routing) for module in modules]
        # Its stream-k adds partial sums in 16 bits.
        return _torch_entry(calls, data, data.expected, m)._replace(tolerance=3e-2)

    return entry


def _humming_tensors(data: Operands) -> dict[str, Any]:
    torch, rows = _torch(), data.w.to_rows()
    tensors = {"weight": rows.packed, "weight_scale": rows.scales}
    if data.layer.scheme == "nvfp4":
        tensors["weight_scale_2"] = np.full(data.layer.experts or 1, rows.tensor_scale)
    if data.bias is not None:
        tensors["bias"] = data.bias.astype(np.float32)
    there = {name: torch.from_numpy(array).cuda() for name, array in tensors.items()}
    if data.layer.scheme == "nvfp4":
        there["weight_scale"] = there["weight_scale"].view(torch.float8_e4m3fn)
    return there


def _humming_routing(module: Any, data: Operands, m: int) -> dict[str, Any]:
    """Humming takes the tokens sorted by expert. That is done here, and is no part of its time."""
    ids, layer = _torch().from_numpy(data.ids[:m]).cuda(), data.layer
    tuning = importlib.import_module("humming.tune").get_heuristics_config(
        module.humming_config, shape_m=m * layer.top_k, gemm_type="indexed"
    )
    *_, pairs, experts, count = importlib.import_module(
        "humming.testing.data"
    ).generate_moe_tensors(ids, layer.experts, "indexed", tuning["block_shape"][0])
    return {
        "sorted_ids": pairs,
        "expert_ids": experts,
        "num_tokens_padded": count,
        "top_k": 1 if layer.x_by_slot else layer.top_k,
        "compute_config": {"gemm_type": "indexed"},
        "tuning_config": tuning,
    }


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
    return partial(_torch_entry, layers, data, lambda rows: data.x[rows].astype("f4") @ values.T)


class Peer(NamedTuple):
    set_up: Callable[[Operands], Callable[..., Entry]]
    module: str
    package: str
    """What installs the module."""
    takes_experts: bool = False


PEERS = {
    "cuBLAS bf16": Peer(cublas, "torch", "torch"),
    "torch int4": Peer(torch_int4, "torch", "torch"),
    "Humming": Peer(humming, "humming", "humming-kernels", takes_experts=True),
}
"""Humming comes last, since it spends the longest in its compiler."""


def _torch() -> Any:
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise ImportError("PyTorch here is not a CUDA build")
    return torch


def _torch_entry(
    layers: list[Any], data: Operands, expected: Callable[[Any], Any], m: int
) -> Entry:
    torch = _torch()
    inputs = torch.from_numpy(data.x[:m].astype(np.float32)).cuda().bfloat16().flatten(0, -2)

    def result() -> Any:
        with torch.no_grad():
            first, *_ = (layer(inputs) for layer in layers)  # which warms them all
        return first.float().cpu().numpy().reshape(data.layer.y_shape(m))

    def capture(launches: int) -> Callable[[], Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.cuda.graph(graph):
            for layer in layers * (launches // len(layers)):
                layer(inputs)
        return lambda: (inputs, graph.replay())

    return Entry(result, expected, capture, len(layers))

"""What is timed. A contender is set up once for a layer, and then gives an `Entry` for each m."""

import importlib
from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutalg.quant.placement import cupy_with_gpu
from refkernels import conversion
from refkernels.api import grouped_linear, matmul
from refkernels.bench.harness import Entry, copies_of, cupy_graph, seconds, time_entry
from refkernels.bench.layers import BF16, Layer, Operands, normal
from refkernels.hardware import Hardware
from refkernels.kernels.routine import Strategy

OURS = "ours"
COPY_BYTES = 2**30
CONVERTED = (8192, 8192)


def passes() -> list[tuple[str, int, Callable[[], float]]]:
    """The copy and the conversions: a name, the bytes read and written, and what times it."""
    packed, floats = Layer("", *CONVERTED).nbytes, 2 * prod(CONVERTED)
    return [
        ("the copy", 2 * COPY_BYTES, _time_copy),
        ("quantize", 2 * floats + packed, partial(_time_conversion, quantizes=True)),
        ("dequantize", floats + packed, partial(_time_conversion, quantizes=False)),
    ]


def _time_copy() -> float:
    cupy = cupy_with_gpu()
    source = cupy.asarray(np.frombuffer(np.random.default_rng(2).bytes(COPY_BYTES), np.uint8))
    target = cupy.empty(source.shape, np.uint8)
    return seconds(partial(target.data.copy_from_device_async, source.data, COPY_BYTES))


def _time_conversion(*, quantizes: bool) -> float:
    w, cupy = normal(*CONVERTED), cupy_with_gpu()
    expected = conversion.quantize(w, tile=(128, 8))
    if quantizes:
        there = cupy.asarray(w, blocking=True)
        work = partial(conversion.quantize, there, tile=(128, 8), check_finite=False)
        found = work().to("cpu").dequantize().astype(BF16)
    else:
        work = partial(conversion.dequantize, expected.to("cuda"), dtype=BF16)
        found = cupy.asnumpy(work())
    if found.tobytes() != expected.dequantize().astype(BF16).tobytes():
        raise ValueError("its result differs from the CPU's")
    return seconds(cupy_graph([work]))


def time_product(who: str, card: Hardware, layer: Any, m: int, strategy: Strategy | None) -> float:
    make_entry = _set_up(who, layer)
    entry = make_entry(m, strategy) if who == OURS else make_entry(m)
    return time_entry(entry, layer.roofline(m, card))


@lru_cache(maxsize=1)
def _set_up(who: str, layer: Layer) -> Callable[..., Entry]:
    return (ours if who == OURS else PEERS[who].set_up)(Operands(layer))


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
            lambda: calls[0]().get(), data.expected, partial(cupy_graph, calls), len(calls)
        )

    return entry


def cublas(data: Operands) -> Callable[..., Entry]:
    torch = _torch()
    w = torch.from_numpy(data.decoded).cuda().bfloat16()
    layers = [
        partial(torch.nn.functional.linear, weight=w.clone()) for _ in range(copies_of(w.nbytes))
    ]
    return partial(_torch_entry, layers, data)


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
        return _torch_entry(calls, data, m)._replace(tolerance=3e-2)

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


class Peer(NamedTuple):
    set_up: Callable[[Operands], Callable[..., Entry]]
    module: str
    package: str
    """What installs the module."""
    takes_experts: bool = False


PEERS = {
    "cuBLAS bf16": Peer(cublas, "torch", "torch"),
    "Humming": Peer(humming, "humming", "humming-kernels", takes_experts=True),
}
"""Humming comes last, since it spends the longest in its compiler."""


def _torch() -> Any:
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise ImportError("PyTorch here is not a CUDA build")
    return torch


def _torch_entry(layers: list[Any], data: Operands, m: int) -> Entry:
    torch = _torch()
    inputs = torch.from_numpy(data.x[:m].astype(np.float32)).cuda().bfloat16().flatten(0, -2)

    def result() -> Any:
        with torch.no_grad():
            first, *_ = (layer(inputs) for layer in layers)  # which warms them all
        return first.float().cpu().numpy().reshape(data.layer.y_shape(m))

    def capture(laps: int) -> Callable[[], Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.cuda.graph(graph):
            for layer in layers * laps:
                layer(inputs)
        return lambda: (inputs, graph.replay())

    return Entry(result, data.expected, capture, len(layers))

"""The tools whose checkpoints are written: their names for things, and their configs."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from layoutalg.checkpoints.architectures import EMBEDDING, HEAD
from layoutalg.checkpoints.conventions import compressed_tensors, modelopt, native
from layoutalg.checkpoints.patterns import as_regex
from layoutalg.checkpoints.stated import ALGORITHMS, Layer, Stated
from layoutalg.scheme import BLOCK

FP8_BLOCK = 128


class Description(NamedTuple):
    """A model's quantization, in no tool's words."""

    layers: dict[Layer, list[str]]
    """The quantized modules."""
    floats: list[str]
    """The other modules, by names, wildcards, or patterns in the tool's own syntax."""
    cache: str | None


class Tool(NamedTuple):
    name: str
    input_scale: str
    """What it calls the scale of an NVFP4 layer's inputs. The two tools' are reciprocals."""
    scalar: tuple[int, ...]
    """The shape in which it stores one number."""
    layers: Collection[Layer]
    caches: Collection[str]
    config: Callable[[Description], dict[str, Any]]


def _numbers(bits: int, dynamic: bool | str = False, /, **more: Any) -> dict[str, Any]:
    return {"dynamic": dynamic, "num_bits": bits, "type": "float", **more}


_BLOCKS = {"strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]}
_ALGORITHM = {layer: name for name, layer in ALGORITHMS.items() if layer.weights != "mxfp4"}
_MODELOPT_NUMBERS = {
    "nvfp4": _numbers(4, group_size=BLOCK),
    "fp8": _numbers(8),
    "fp8-channel": _numbers(8, strategy="channel"),
    "fp8-token": _numbers(8, True, strategy="token"),
    "fp8-block": _numbers(8, **_BLOCKS),
}


def _modelopt_config(model: Description) -> dict[str, Any]:
    is_mixed = len(model.layers) > 1
    groups = [
        {"weights": _MODELOPT_NUMBERS[layer.weights], "targets": names if is_mixed else ["Linear"]}
        | ({"input_activations": _MODELOPT_NUMBERS[layer.inputs]} if layer.inputs else {})
        for layer, names in model.layers.items()
    ]
    config = {
        "quant_method": modelopt.NAME,
        "quant_algo": "MIXED_PRECISION" if is_mixed else _ALGORITHM[next(iter(model.layers))],
        "group_size": BLOCK,
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": model.floats,
        # Readers take a checkpoint for ModelOpt's by this name.
        "producer": {"name": modelopt.NAME, "version": "0.49.0", "written_by": "layoutalg"},
    }
    if model.cache:
        config["kv_cache_scheme"] = _numbers(8) if model.cache == "FP8" else model.cache
    if is_mixed:
        sizes = {"nvfp4": {"group_size": BLOCK}, "fp8-block": {"group_size": FP8_BLOCK}}
        config["quantized_layers"] = {
            name: {"quant_algo": _ALGORITHM[layer], **sizes.get(layer.weights, {})}
            for layer, names in model.layers.items()
            for name in names
        }
    return config


def modelopt_file(stated: Stated) -> dict[str, Any]:
    """The same facts, as TensorRT-LLM and vLLM read them from hf_quant_config.json."""
    fields = stated.fields
    quantization = {
        "quant_algo": fields.get("quant_algo"),
        "kv_cache_quant_algo": stated.cache,
        "group_size": BLOCK,
        "exclude_modules": stated.ignored,
    }
    by_layer = {key: value for key, value in fields.items() if key.endswith("quantized_layers")}
    return {"producer": fields.get("producer"), "quantization": quantization | by_layer}


_NVFP4 = {"group_size": BLOCK, "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
_MXFP4 = {"group_size": 32, "strategy": "group", "scale_dtype": "torch.uint8"}
_COMPRESSED_WEIGHTS = {
    "nvfp4": ("nvfp4-pack-quantized", _numbers(4, **_NVFP4)),
    "mxfp4": ("mxfp4-pack-quantized", _numbers(4, **_MXFP4)),
    "fp8": ("float-quantized", _numbers(8, strategy="tensor")),
    "fp8-channel": ("float-quantized", _numbers(8, strategy="channel")),
    "fp8-block": ("float-quantized", _numbers(8, **_BLOCKS)),
}
_COMPRESSED_INPUTS = {
    "nvfp4": _numbers(4, "local", **_NVFP4),
    "mxfp4": _numbers(4, True, **_MXFP4),
    "fp8": _numbers(8, strategy="tensor"),
    "fp8-token": _numbers(8, True, strategy="token"),
    "fp8-group": _numbers(8, True, strategy="group", group_size=FP8_BLOCK),
}
_COMPRESSED_LAYERS = {
    *(Layer(weights, inputs) for weights in _COMPRESSED_WEIGHTS for inputs in (None, "fp8")),
    *(Layer(weights, "fp8-token") for weights in ("fp8", "fp8-channel")),
    Layer("fp8-block", "fp8-group"),
    Layer("nvfp4", "nvfp4"),
    Layer("mxfp4", "mxfp4"),
}
_AN_EXPERT = r".*\.experts\.\d+\..*"


def _compressed_config(model: Description) -> dict[str, Any]:
    targets = {layer: list(names) for layer, names in model.layers.items()}
    if len(targets) == 1:
        # SGLang takes a head as quantized only if a target names it, and an embedding is no Linear.
        ((layer, names),) = targets.items()
        targets[layer] = ["Linear", *(n for n in names if HEAD.match(n) or EMBEDDING.fullmatch(n))]
    else:
        # transformers finds the experts' group by a pattern that mentions them.
        holders = [ns for ns in targets.values() if any(re.match(_AN_EXPERT, n) for n in ns)]
        if len(holders) == 1:
            holders[0].append(f"re:{_AN_EXPERT}")
    groups = [_compressed_group(layer, names) for layer, names in targets.items()]
    formats = {group["format"] for group in groups}
    config = {
        "quant_method": compressed_tensors.NAME,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": [as_regex(name) for name in model.floats],
    }
    cache = _COMPRESSED_INPUTS["fp8"] | {"symmetric": True}
    return config | ({"kv_cache_scheme": cache} if model.cache else {})


def _compressed_group(layer: Layer, targets: list[str]) -> dict[str, Any]:
    packing, weights = _COMPRESSED_WEIGHTS[layer.weights]
    symmetric = {"symmetric": True}
    return {
        "format": packing,
        "targets": targets,
        "weights": weights | symmetric,
        "input_activations": _COMPRESSED_INPUTS[layer.inputs] | symmetric if layer.inputs else None,
    }


MODELOPT = Tool(modelopt.NAME, "input_scale", (), _ALGORITHM, ("FP8", "NVFP4"), _modelopt_config)
COMPRESSED = Tool(
    compressed_tensors.NAME,
    "input_global_scale",
    (1,),
    _COMPRESSED_LAYERS,
    ("FP8",),
    _compressed_config,
)
TOOLS = {tool.name: tool for tool in (MODELOPT, COMPRESSED)}
WRITABLE = (*TOOLS, native.NAME)
HOLDS_ALL = f"; the convention {native.NAME!r} holds any tensor"


def fp8_kind(weight: tuple[int, ...], scale: tuple[int, ...]) -> str | None:
    """Which FP8 layer has a weight and a scale of these shapes."""
    if len(weight) != 2:
        return None
    rows, columns = (-(-extent // FP8_BLOCK) for extent in weight)
    if scale in ((weight[0],), (weight[0], 1)) and weight[0] > 1:
        return "fp8-channel"
    if scale in ((rows, columns), (rows, 1, columns, 1)):
        return "fp8-block"
    return "fp8" if set(scale) <= {1} else None

"""compressed-tensors, which llm-compressor writes. The tensor scale divides."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from layoutalg.checkpoints.config import patterns
from layoutalg.checkpoints.config.architectures import EMBEDDING, HEAD, TRANSPOSED_MODELS
from layoutalg.checkpoints.config.quantization import Layer, Quantization
from layoutalg.checkpoints.conventions import forms, in_transformers
from layoutalg.checkpoints.conventions.dialect import (
    FP8_BLOCK,
    Description,
    Dialect,
    Weight,
    describe_numbers,
)
from layoutalg.checkpoints.conventions.forms import Arrangement, Codes, Form
from layoutalg.checkpoints.files.stored import Entry, Shape
from layoutalg.layout import Layout
from layoutalg.scheme import MXFP4, NVFP4

NAME = "compressed-tensors"

_NV = Form(
    convention=NAME,
    scheme=NVFP4,
    codes="{module}{weight}_packed",
    scales="{module}{weight}_scale",
    scale_type="float8_e4m3fn",
    tensor_scale="{module}{weight}_global_scale",
    tensor_scale_shape=(1,),
    divides=True,
)
_MX = Form(convention=NAME, scheme=MXFP4, codes=_NV.codes, scales=_NV.scales, scale_type="uint8")


def _pairs_along_n(shape: Shape) -> Arrangement:
    n, k = shape
    return Arrangement((k, n // 2), Layout([[(n, 1)], [(k, n)]]))


def _transpose(form: Form) -> Form:
    """GPT-2's `[k, n]` weights keep their shape, and their blocks run down the columns."""
    codes = Codes(lambda stored: (2 * stored[1], stored[0]), _pairs_along_n, range(2, 3))
    return replace(
        form, code_order=codes, scale_orders=(forms.transposed,), is_transposed=True, must_fit=True
    )


FORMS = (_NV, _MX, _transpose(_NV), _transpose(_MX))

_NVFP4 = {"group_size": 16, "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
_MXFP4 = {"group_size": 32, "strategy": "group", "scale_dtype": "torch.uint8"}


def _describe_columns(blocks: dict[str, Any]) -> dict[str, Any]:
    shape, dtype = [blocks["group_size"], 1], blocks["scale_dtype"]
    return describe_numbers(4, strategy="block", block_structure=shape, scale_dtype=dtype)


_WEIGHTS = {
    "nvfp4": describe_numbers(4, **_NVFP4),
    "mxfp4": describe_numbers(4, **_MXFP4),
    "nvfp4-transposed": _describe_columns(_NVFP4),
    "mxfp4-transposed": _describe_columns(_MXFP4),
    "fp8": describe_numbers(8, strategy="tensor"),
    "fp8-channel": describe_numbers(8, strategy="channel"),
    "fp8-block": describe_numbers(8, strategy="block", block_structure=[FP8_BLOCK, FP8_BLOCK]),
}
_INPUTS = {
    "nvfp4": describe_numbers(4, "local", **_NVFP4),
    "mxfp4": describe_numbers(4, True, **_MXFP4),
    "fp8": describe_numbers(8, strategy="tensor"),
    "fp8-token": describe_numbers(8, True, strategy="token"),
    "fp8-group": describe_numbers(8, True, strategy="group", group_size=FP8_BLOCK),
}
_SYMMETRIC = {"symmetric": True}


class CompressedTensors(Dialect):
    name = method = NAME
    holds = "nvfp4 and mxfp4 matrices"
    layers = frozenset({
        *(Layer(weights, inputs) for weights in _WEIGHTS for inputs in (None, "fp8")),
        *(Layer(weights, "fp8-token") for weights in ("fp8", "fp8-channel")),
        *(Layer("fp8-block", "fp8-group"), Layer("nvfp4", "nvfp4"), Layer("mxfp4", "mxfp4")),
    })  # fmt: skip
    caches = ("FP8",)
    input_scale = "input_global_scale"
    scalar = (1,)

    def choose_form(self, weight: Weight) -> Form | None:
        if len(weight.shape) != 2:
            return None
        if weight.is_transposed and (weight.shape[1] % 2 or not weight.types & TRANSPOSED_MODELS):
            return None
        wanted = weight.scheme, weight.is_transposed
        return next((f for f in FORMS if (f.scheme.name, f.is_transposed) == wanted), None)

    def split(self, weight: Weight) -> dict[str, Any]:
        return in_transformers.split(weight)

    def translate_exclusion(self, pattern: str) -> str | None:
        return patterns.to_regex(pattern)

    def describe(self, model: Description) -> dict[str, Any]:
        groups = {}
        for layer, names in model.layers.items():
            # SGLang takes a head as quantized only if a target names it.
            not_linear = [name for name in names if HEAD.match(name) or EMBEDDING.fullmatch(name)]
            is_all = len(model.layers) == 1 and not layer.weights.endswith("transposed")
            groups[layer] = _describe_group(layer, ["Linear", *not_linear] if is_all else names)
        formats = {group["format"] for group in groups.values()}
        fields = {
            "quant_method": NAME,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups.values())},
            "ignore": [patterns.to_regex(name) for name in model.floats],
        }
        if model.cache:
            fields["kv_cache_scheme"] = _INPUTS["fp8"] | _SYMMETRIC
        in_transformers.add_ways_round(fields, model, _describe_group(Layer("fp8"), []))
        return fields

    def finish_configs(
        self, config: dict[str, Any], entries: Mapping[str, Entry], kept: Quantization | None
    ) -> tuple[dict[str, dict[str, Any]], list[str]]:
        config, notes = in_transformers.guard_experts(config, entries)
        return {"config.json": config}, notes


def _describe_group(layer: Layer, targets: list[str]) -> dict[str, Any]:
    numbers = layer.weights.partition("-")[0]
    return {
        "format": "float-quantized" if numbers == "fp8" else f"{numbers}-pack-quantized",
        "targets": list(targets),
        "weights": _WEIGHTS[layer.weights] | _SYMMETRIC,
        "input_activations": _INPUTS[layer.inputs] | _SYMMETRIC if layer.inputs else None,
    }

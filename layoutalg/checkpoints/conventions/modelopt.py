"""NVIDIA's ModelOpt. The tensor scale multiplies."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.checkpoints.config import patterns
from layoutalg.checkpoints.config.architectures import STACKS_IN_COLUMNS
from layoutalg.checkpoints.config.quantization import ALGORITHMS, KEY, Quantization
from layoutalg.checkpoints.conventions import forms, quark
from layoutalg.checkpoints.conventions.dialect import (
    FP8_BLOCK,
    Description,
    Dialect,
    Weight,
    describe_numbers,
)
from layoutalg.checkpoints.conventions.forms import Arrangement, Codes, Form
from layoutalg.checkpoints.files.locating import CONFIG, MODELOPT_FILE
from layoutalg.checkpoints.files.stored import Entry, Shape
from layoutalg.layout import Layout
from layoutalg.scheme import BLOCK, NVFP4

NAME = "modelopt"
LAYER_LIST = "_quantization_metadata"


def _pairs_down_columns(shape: Shape) -> Arrangement:
    experts, n, k = shape
    layout = Layout([[(experts, n * k)], [(n, 2)], [(k // 2, 2 * n), (2, 1)]])
    return Arrangement((experts, k // 2, n), layout)


def _pad_lines(grid: Shape) -> Shape:
    """The exporter's "row_col" padding gives a line a multiple of 16 scales."""
    return (*grid[:-1], grid[-1] + -grid[-1] % 16)


def _evidence(quantization: Quantization) -> int:
    return forms.MARKED if quantization.is_by(NAME) else forms.UNMARKED


def _evidence_of_swizzling(quantization: Quantization) -> int:
    """The step that may swizzle leaves these keys in the header, whether it did or not."""
    may_have = KEY in quantization.header or LAYER_LIST in quantization.header
    return min(_evidence(quantization), forms.MARKED if may_have else forms.POSSIBLE)


LINEAR = Form(
    convention=NAME,
    scheme=NVFP4,
    codes="{module}{weight}",
    scales="{module}{weight}_scale",
    scale_type="float8_e4m3fn",
    scale_orders=(forms.in_rows, lambda grid: forms.in_rows(_pad_lines(grid))),
    tensor_scale="{module}{weight}_scale_2",
    evidence=_evidence,
)
_STACK_IN_ROWS = replace(
    LINEAR, scales="{module}{weight}_weight_scale", tensor_scale="{module}{weight}_weight_scale_2"
)
_STACK_IN_COLUMNS = replace(
    _STACK_IN_ROWS,
    code_order=Codes(lambda s: (s[0], s[2], 2 * s[1]), _pairs_down_columns, range(3, 4)),
    scale_orders=(forms.transposed,),
)
_SWIZZLED = replace(
    LINEAR,
    convention="modelopt-swizzled",
    code_order=forms.LOW_NIBBLE_FIRST._replace(ranks=range(2, 3)),
    scale_orders=(forms.swizzled, lambda grid: forms.swizzled(_pad_lines(grid))),
    evidence=_evidence_of_swizzling,
)
_MX = replace(quark.FORM, convention=NAME, evidence=_evidence)
FORMS = (_STACK_IN_COLUMNS, _STACK_IN_ROWS, LINEAR, _SWIZZLED, _MX)  # the longer names first

_ALGORITHM_OF = {layer: name for name, layer in ALGORITHMS.items() if layer.weights != "mxfp4"}
_NUMBERS = {
    "nvfp4": describe_numbers(4, group_size=BLOCK),
    "fp8": describe_numbers(8),
    "fp8-channel": describe_numbers(8, strategy="channel"),
    "fp8-token": describe_numbers(8, True, strategy="token"),
    "fp8-block": describe_numbers(8, strategy="block", block_structure=[FP8_BLOCK, FP8_BLOCK]),
}
_GROUP_SIZES = {"nvfp4": {"group_size": BLOCK}, "fp8-block": {"group_size": FP8_BLOCK}}


class ModelOpt(Dialect):
    name = method = NAME
    holds = "nvfp4 matrices and stacks of experts"
    layers = _ALGORITHM_OF
    caches = ("FP8", "NVFP4")

    def choose_form(self, weight: Weight) -> Form | None:
        if weight.scheme != NVFP4.name or len(weight.shape) not in (2, 3) or weight.is_transposed:
            return None
        if len(weight.shape) == 2 or weight.name.endswith(".weight"):
            return LINEAR
        # A stack is stored in the order of the model's own parameter.
        in_rows = weight.types and not weight.types & STACKS_IN_COLUMNS
        return _STACK_IN_ROWS if in_rows else _STACK_IN_COLUMNS

    def translate_exclusion(self, pattern: str) -> str | None:
        return patterns.to_wildcards(pattern)

    def reshape_fp8_scale(self, scale: NDArray[Any], kind: str) -> NDArray[Any]:
        shape = (*scale.shape[:1], 1, -1, 1) if kind == "fp8-block" else -1
        return scale.astype(np.float32).reshape(() if kind == "fp8" else shape)

    def name_cache_scale(self, attention: str, which: str) -> str:
        return f"{attention}{which}_proj.{which}_scale"

    def describe(self, model: Description) -> dict[str, Any]:
        (first, *others), groups = model.layers, {}
        for i, (layer, names) in enumerate(model.layers.items()):
            group = {"weights": _NUMBERS[layer.weights], "targets": names if others else ["Linear"]}
            if layer.inputs:
                group["input_activations"] = _NUMBERS[layer.inputs]
            groups[f"group_{i}"] = group
        fields = {
            "quant_method": NAME,
            "quant_algo": "MIXED_PRECISION" if others else _ALGORITHM_OF[first],
            "group_size": BLOCK,
            "config_groups": groups,
            "ignore": model.floats,
            # Readers take a checkpoint for ModelOpt's by this name.
            "producer": {"name": NAME, "version": "0.49.0", "written_by": "layoutalg"},
        }
        if model.cache:
            fields["kv_cache_scheme"] = _NUMBERS["fp8"] if model.cache == "FP8" else model.cache
        if others:
            fields["quantized_layers"] = {
                name: {"quant_algo": _ALGORITHM_OF[layer], **_GROUP_SIZES.get(layer.weights, {})}
                for layer, names in model.layers.items()
                for name in names
            }
        return fields

    def finish_configs(
        self, config: dict[str, Any], entries: Mapping[str, Entry], kept: Quantization | None
    ) -> tuple[dict[str, dict[str, Any]], list[str]]:
        """TensorRT-LLM and vLLM read the same facts from a file of their own."""
        said = kept or Quantization(config)
        facts = {
            "quant_algo": said.fields.get("quant_algo"),
            "kv_cache_quant_algo": said.cache,
            "group_size": BLOCK,
            "exclude_modules": said.excluded,
        }
        facts |= {key: value for key, value in said.fields.items() if key == "quantized_layers"}
        own = {"producer": said.fields.get("producer"), "quantization": facts}
        return {CONFIG: config, MODELOPT_FILE: said.modelopt_file or own}, []

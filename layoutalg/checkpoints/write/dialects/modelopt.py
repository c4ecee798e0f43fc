"""Writing for the readers of NVIDIA's ModelOpt."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.checkpoints.config.architectures import STACKS_IN_COLUMNS
from layoutalg.checkpoints.config.quantization import ALGORITHMS, Quantization
from layoutalg.checkpoints.conventions import MODELOPT, MODELOPT_COLUMNS, MODELOPT_STACK
from layoutalg.checkpoints.files.locating import CONFIG, MODELOPT_FILE
from layoutalg.checkpoints.forms import Form
from layoutalg.checkpoints.write.dialects import base
from layoutalg.checkpoints.write.dialects.base import Entries, Json, describe_numbers
from layoutalg.scheme import BLOCK

_ALGORITHM_OF = {layer: name for name, layer in ALGORITHMS.items() if layer.weights != "mxfp4"}
_NUMBERS = {"nvfp4": describe_numbers(4, group_size=BLOCK), "fp8": describe_numbers(8)}
_NUMBERS |= base.FP8_NUMBERS
_GROUP_SIZES = {"nvfp4": {"group_size": BLOCK}, "fp8-block": {"group_size": base.FP8_BLOCK}}


class ModelOpt(base.Dialect):
    name = method = "modelopt"
    holds = "nvfp4 matrices and stacks of experts"
    layers, caches = _ALGORITHM_OF, ("FP8", "NVFP4")
    cache_scale = "{0}_proj.{0}_scale"

    def choose_form(self, weight: base.Weight) -> Form | None:
        if weight.scheme != "nvfp4" or len(weight.shape) not in (2, 3) or weight.is_transposed:
            return None
        if len(weight.shape) == 2 or weight.name.endswith(".weight"):
            return MODELOPT
        # A stack is stored in the order of the model's own parameter.
        in_rows = weight.types and not weight.types & STACKS_IN_COLUMNS
        return MODELOPT_STACK if in_rows else MODELOPT_COLUMNS

    def reshape_fp8_scale(self, scale: NDArray[Any], kind: str) -> NDArray[Any]:
        shape = (*scale.shape[:1], 1, -1, 1) if kind == "fp8-block" else -1
        return scale.astype(np.float32).reshape(() if kind == "fp8" else shape)

    def describe(self, model: base.Description) -> Json:
        (first, *others), groups = model.layers, {}
        for i, (layer, names) in enumerate(model.layers.items()):
            group = {"weights": _NUMBERS[layer.weights], "targets": names if others else ["Linear"]}
            if layer.inputs:
                group["input_activations"] = _NUMBERS[layer.inputs]
            groups[f"group_{i}"] = group
        fields = {
            "quant_method": self.name,
            "quant_algo": "MIXED_PRECISION" if others else _ALGORITHM_OF[first],
            "group_size": BLOCK,
            "config_groups": groups,
            "ignore": model.floats,
            # Readers take a checkpoint for ModelOpt's by this name.
            "producer": {"name": self.name, "version": "0.49.0", "written_by": "layoutalg"},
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
        self, config: Json, entries: Entries, said: Quantization, notes: list[str]
    ) -> dict[str, Json]:
        """TensorRT-LLM and vLLM read the same facts from a file of their own."""
        facts = {
            "quant_algo": said.fields.get("quant_algo"),
            "kv_cache_quant_algo": said.cache,
            "group_size": BLOCK,
            "exclude_modules": said.excluded,
        }
        facts |= {key: value for key, value in said.fields.items() if key == "quantized_layers"}
        own = {"producer": said.fields.get("producer"), "quantization": facts}
        return {CONFIG: config, MODELOPT_FILE: said.modelopt_file or own}

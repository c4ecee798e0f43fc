"""Writing for the readers of compressed-tensors, which llm-compressor writes too."""

from layoutalg.checkpoints.config import patterns
from layoutalg.checkpoints.config.architectures import EMBEDDING, HEAD, TRANSPOSED_MODELS
from layoutalg.checkpoints.config.quantization import Layer, Quantization
from layoutalg.checkpoints.conventions import FORMS
from layoutalg.checkpoints.forms import Form
from layoutalg.checkpoints.write.dialects import base, in_transformers
from layoutalg.checkpoints.write.dialects.base import Entries, Json, describe_numbers

_NV = {"scale_dtype": "torch.float8_e4m3fn"}
_MX = {"scale_dtype": "torch.uint8"}
_NUMBERS = base.FP8_NUMBERS | {
    "nvfp4": describe_numbers(4, strategy="tensor_group", group_size=16, **_NV),
    "mxfp4": describe_numbers(4, strategy="group", group_size=32, **_MX),
    "nvfp4-transposed": describe_numbers(4, strategy="block", block_structure=[16, 1], **_NV),
    "mxfp4-transposed": describe_numbers(4, strategy="block", block_structure=[32, 1], **_MX),
    "fp8": describe_numbers(8, strategy="tensor"),
    "fp8-group": describe_numbers(8, True, strategy="group", group_size=base.FP8_BLOCK),
}
_AS_INPUTS: dict[str, Json] = {"nvfp4": {"dynamic": "local"}, "mxfp4": {"dynamic": True}}
_SYMMETRIC = {"symmetric": True}


class CompressedTensors(base.Dialect):
    name = method = "compressed-tensors"
    holds = "nvfp4 and mxfp4 matrices"
    layers = frozenset({
        *(Layer(weights, inputs) for weights in _NUMBERS for inputs in (None, "fp8")),
        *(Layer(weights, "fp8-token") for weights in ("fp8", "fp8-channel")),
        *(Layer("fp8-block", "fp8-group"), Layer("nvfp4", "nvfp4"), Layer("mxfp4", "mxfp4")),
    })  # fmt: skip
    caches, input_scale, scalar = ("FP8",), "input_global_scale", (1,)
    split = staticmethod(in_transformers.split)
    translate_exclusion = staticmethod(patterns.to_regex)

    def choose_form(self, weight: base.Weight) -> Form | None:
        if len(weight.shape) != 2:
            return None
        if weight.is_transposed and (weight.shape[1] % 2 or not weight.types & TRANSPOSED_MODELS):
            return None
        wanted = self.name, weight.scheme, weight.is_transposed
        return {(f.convention, f.scheme.name, f.is_transposed): f for f in FORMS}.get(wanted)

    def describe(self, model: base.Description) -> Json:
        groups = {}
        for layer, names in model.layers.items():
            # SGLang takes a head as quantized only if a target names it.
            not_linear = [n for n in names if HEAD.fullmatch(n) or EMBEDDING.fullmatch(n)]
            is_all = len(model.layers) == 1 and not layer.weights.endswith("transposed")
            groups[layer] = _describe_group(layer, ["Linear", *not_linear] if is_all else names)
        formats = {group["format"] for group in groups.values()}
        fields = {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups.values())},
            "ignore": [patterns.to_regex(name) for name in model.floats],
        }
        if model.cache:
            fields["kv_cache_scheme"] = _NUMBERS["fp8"] | _SYMMETRIC
        in_transformers.add_ways_round(fields, model, _describe_group(Layer("fp8"), []))
        return fields

    def finish_configs(
        self, config: Json, entries: Entries, said: Quantization, notes: list[str]
    ) -> dict[str, Json]:
        return {"config.json": in_transformers.guard_experts(config, entries, notes)}


def _describe_group(layer: Layer, targets: list[str]) -> Json:
    numbers, inputs = layer.weights.partition("-")[0], layer.inputs
    return {
        "format": "float-quantized" if numbers == "fp8" else f"{numbers}-pack-quantized",
        "targets": list(targets),
        "weights": _NUMBERS[layer.weights] | _SYMMETRIC,
        "input_activations": inputs and _NUMBERS[inputs] | _SYMMETRIC | _AS_INPUTS.get(inputs, {}),
    }

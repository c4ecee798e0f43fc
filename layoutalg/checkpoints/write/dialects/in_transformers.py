"""Makes transformers read a compressed-tensors model rightly, or refuse it.

This follows transformers 5.27 and vLLM 0.33, and `pytest -m peers` checks it. transformers sends
a weight that it must join or split, as it joins experts, down a path made for experts alone. That
path ignores tensor scales, drops floats, and takes one format for all of its weights.
"""

import re
from typing import Any

import numpy as np

from layoutalg.checkpoints.config import architectures
from layoutalg.checkpoints.config.architectures import LLAMA_4, ONE_EXPERT
from layoutalg.checkpoints.config.quantization import KEY
from layoutalg.checkpoints.files.json_file import object_at
from layoutalg.checkpoints.files.stored import Entry
from layoutalg.checkpoints.write.dialects.base import Description, Entries, Json, Weight
from layoutalg.quant.quantizer import FLOAT_NAMES

_QKV = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
_SPLIT_LAYERS = {
    "gte": {"attention.qkv_proj": _QKV, "mlp.up_gate_proj": "mlp.up_proj mlp.gate_proj"},
    "nomic_bert": {"attn.Wqkv": _QKV},
    "jina_embeddings_v3": {"mixer.Wqkv": _QKV},
    "dinov2": {"mlp.weights_in": "mlp.gate_proj mlp.up_proj"},
    "hrm_text": {
        "attn.gqkv_proj": f"self_attn.gate_proj {_QKV}",
        "mlp.gate_up_proj": "mlp.gate_proj mlp.up_proj",
    },
}
"""By model type, the layers that transformers would split, and their equal parts."""
_SPLIT_STACKS = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
_TAKE_SPLIT_STACKS = LLAMA_4 | {
    *("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "qwen4_exp_text"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "olmoe"),
}
_NOT_RENAMED = re.compile(r"model\.layers\.\d+\.(self_attn|mlp)\.[\w.]*_proj\w*|lm_head")

_REFUSAL = {"global_compression_ratio": "transformers would misread this: use vLLM"}
"""transformers wants a number in this informational field, and its error quotes the text.

vLLM and our own loader do not read the field.
"""
_LEAST_NORMAL_SCALE = 0x08


def split(weight: Weight) -> dict[str, Any]:
    """Split beforehand what transformers cannot. A stack is indexed as `[experts, n, k]`."""
    module, _, last = weight.name.rpartition(".")
    is_a_stack = len(weight.shape) == 3 and module.endswith("experts") and last in _SPLIT_STACKS
    # Only Llama 4 is built with separate experts, and so needs its floats split too.
    takers = LLAMA_4 if weight.scheme in FLOAT_NAMES else _TAKE_SPLIT_STACKS
    if is_a_stack and weight.types & takers and not weight.is_transposed:
        experts, n = weight.shape[:2]
        return {
            f"{module}.{expert}.{layer}.weight": (expert, lines)
            for expert in range(experts)
            for layer, lines in _share_lines(n, _SPLIT_STACKS[last]).items()
        }
    for kind in weight.types & _SPLIT_LAYERS.keys():
        for fused, parts in _SPLIT_LAYERS[kind].items():
            if module.endswith(f".{fused}") and last in ("weight", "bias"):
                names = [f"{module.removesuffix(fused)}{part}.{last}" for part in parts.split()]
                return _share_lines(weight.shape[0], names)
    return {}


def _share_lines(n: int, names: list[str]) -> dict[str, slice]:
    size, rest = divmod(n, len(names))
    return {} if rest else {name: slice(i * size, (i + 1) * size) for i, name in enumerate(names)}


def add_ways_round(fields: Json, model: Description, fp8_group: Json) -> None:
    """Add to a new `quantization_config` what transformers needs, or else the refusal."""
    experts = {e.name.removesuffix(".weight") for e in _find_experts(model.entries, model.types)}
    groups = list(zip(model.layers.items(), fields["config_groups"].values(), strict=True))
    of_experts = [group for (_, names), group in groups if not experts.isdisjoint(names)]
    dense = {name: layer.weights for (layer, names), _ in groups for name in names}
    has_float_experts = not experts <= dense.keys()
    dense = {name: weights for name, weights in dense.items() if name not in experts}

    # Decoding as it loads serves every dtype and every kind of module, but takes one format.
    # Otherwise transformers finds layers by their names, after it has renamed some of them.
    fields["dequantize"] = len(set(dense.values())) <= 1
    is_right = fields["dequantize"] or all(map(_NOT_RENAMED.fullmatch, dense))
    # It decodes only what is called `weight`, and renames routers by that very name.
    is_right &= all(e.name.endswith(".weight") for e in model.entries.values() if e.convention)
    is_right &= not any(map(architectures.ROUTER.fullmatch, dense))

    # The path for experts takes its format from the group with a pattern that mentions them.
    if len(of_experts) > 1 or (of_experts and has_float_experts):
        is_right = False
    elif of_experts and len(groups) > 1:
        of_experts[0]["targets"].append(r"re:.*\.experts\.\d+\..*")
    elif not of_experts and (experts or any(".q_conv1d." in name for name in model.entries)):
        # It lets floats through only if that format is FP8. This group matches no layer.
        fields["config_groups"]["no_layer"] = fp8_group | {"targets": ["re:float_experts_pass$"]}
    if not is_right:
        fields |= _REFUSAL


def guard_experts(config: Json, entries: Entries, notes: list[str]) -> Json:
    """Return the config, changed so that NVFP4 experts are not misread, and add to `notes`."""
    types = architectures.list_model_types(config)
    experts = [e.parts for e in _find_experts(entries, types) if e.kind == "nvfp4"]
    if any((tensor_scale.array() != 1).any() for *_, tensor_scale in experts):
        config = config | {KEY: object_at(config, KEY) | _REFUSAL}
    elif halves := [key for key in ("dtype", "torch_dtype") if config.get(key) == "float16"]:
        steps = (scales.array().view(np.uint8) for _, scales, _ in experts)
        if any(((step > 0) & (step < _LEAST_NORMAL_SCALE)).any() for step in steps):
            config = config | dict.fromkeys(halves, "bfloat16")
            notes.append("the dtype is now bfloat16: in float16, vLLM zeroes small block scales")
    if _REFUSAL.items() <= object_at(config, KEY).items():
        notes.append(
            "plain transformers would misread this model, so the config makes it refuse; "
            "load it with vLLM or refkernels.nn"
        )
    return config


def _find_experts(entries: Entries, types: set[str]) -> list[Entry]:
    """Find the matrices that transformers joins into stacks."""
    names = [] if types & LLAMA_4 else filter(ONE_EXPERT.fullmatch, entries)
    return [entries[name] for name in names if name.endswith(".weight")]

"""What servers and transformers assume of a model's layers. A file gives only their names."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

FUSED = (
    "q_proj k_proj v_proj",
    "k_proj v_proj",
    "wq wk wv",
    "attn_q attn_k attn_v",
    "query key value",
    "to_q to_k to_v",
    "add_q_proj add_k_proj add_v_proj",
    "gate_proj up_proj",
    "w1 w3",
    "ffn_gate ffn_up",
    "c_fc_0 c_fc_1",
    # Multi-latent attention, and DeepSeek's later attention, compressor and indexer.
    "kv_a_proj_with_mqa q_a_proj g_proj",
    "wkv_a_with_mqa wq_a",
    "wkv_a wq_a",
    "kv_proj q_a_proj gate_proj",
    "wkv wq_a wgate",
    "weights_proj wk",
    # Linear attention: Qwen3.5's, then Kimi's.
    "in_proj_qkv in_proj_z",
    "in_proj_b in_proj_a",
    "b_proj q_proj k_proj v_proj f_a_proj forget_gate.f_a_proj g_proj",
)
"""Layers of one module that servers run as one matrix, under one tensor scale.

A row applies in a module that has its first layer, to those of its layers that are there.
"""

TIED_HEADS = {
    "proj_out": "whisper moonshine moonshine_streaming canary cohere_asr cohere_asr_v2",
    "output_projection": "biogpt trocr fsmt",
    "embed_out": "gpt_neox gpt_neox_japanese",
    "head": "rwkv",
    "output": "git",
    "decoder": "modernbert modernbert-decoder",
    "generator_lm_head": "electra convbert",
    "lm_loss": "xlnet",
    "pred_layer.proj": "xlm flaubert",
    "lm_head.out_proj": "t5gemma t5gemma2",
    "lm_head.additional_fc": "idefics",
    "ctc_head": "granite_speech5",
    "lm_head": "kosmos-2 speecht5",
    "router": "phimoe",
}
"""Linear layers that may have no weight of their name in a file, and the model types with each.

Most are output heads that share the embedding's weight. The router is stored as `gate`.
"""

_AS_FLOATS = "load it with quantization_config=CompressedTensorsConfig(dequantize=True)"
TRANSFORMERS_FAULTS = {
    f"its code reads a layer's `weight`, which a packed layer lacks; {_AS_FLOATS}": (
        "t5 mt5 umt5 longt5 switch_transformers pop2piano falcon mamba falcon_mamba rwkv nanochat "
        "gpt_bigcode modernbert modernbert-decoder modernvbert ultravbert neomme"
    ),
    f"it renames layers, which the config's names then miss; {_AS_FLOATS}": (
        "granite_speech granite_speech_plus axk2 ergo"
    ),
    f"its forward pass then mixes float32 with the model's own type; {_AS_FLOATS}": "ctrl",
    "it splits fused layers, and cannot split their one tensor scale; use the scheme mxfp4": (
        "gte nomic_bert jina_embeddings_v3 hrm_text"
    ),
}
"""Each with a way round it, and the model types that have it."""

TOWERS = ("vision_tower", "visual", "vision_model", "audio_tower", "multi_modal_projector")
EMBEDDING = re.compile(
    r"(.*\.)?(\w*(embed|embd|emb_|_emb|relative_attention_bias)\w*|wte|wpe|shared)|transformer\.w"
)
HEAD = re.compile(
    r"(.*\.)?(\w*lm_head|score|classifier|qa_outputs|proj_out|head|output_projection|predictions"
    r"|pred_layer|lm_loss|embed_out)(\..*)?|output|decoder|cls\..*|vocab_projector"
)
ROUTER = re.compile(r"(.*\.)?(router(\..*)?|gate|shared_expert_gate|ffn_gate_inp)")

TRANSPOSED_LAYERS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"}
LLAMA_4 = {"llama4", "llama4_text"}
STACKS_IN_COLUMNS = {"gpt_oss", *LLAMA_4}
"""Their stacks of experts are `[experts, k, n]`. Other models' are `[experts, n, k]`."""

_ROWS = [row.split() for row in FUSED]


def model_types(config: Mapping[str, Any]) -> set[str]:
    """The model's own, and those of its parts."""
    parts = [config, *(part for part in config.values() if isinstance(part, Mapping))]
    return {part["model_type"] for part in parts if isinstance(part.get("model_type"), str)}


def fused_groups(names: Collection[str]) -> list[list[str]]:
    """The sets of two or more of these weights that a server runs as one matrix."""
    group_of: dict[str, frozenset[str]] = {}
    for name in names:
        parent, dot, layer = name.removesuffix(".weight").rpartition(".")
        for row in (row for row in _ROWS if row[0] == layer):
            members = [m for m in (f"{parent}{dot}{each}.weight" for each in row) if m in names]
            group = frozenset(members).union(*(group_of.get(m, ()) for m in members))
            group_of |= dict.fromkeys(group, group)
    return sorted(sorted(group) for group in set(group_of.values()) if len(group) > 1)


def tied_heads(names: Collection[str], types: set[str]) -> Iterator[str]:
    """Names and patterns of the linear layers that a reader builds with no weight in a file."""
    yield "lm_head"
    for head, users in TIED_HEADS.items():
        if types.intersection(users.split()):
            yield from (head, f"*.{head}")
    # BERT and its kin store the head's bias, on the head or on the module around it.
    for name in names:
        module = name.removesuffix(".bias")
        if module != name and f"{module}.weight" not in names:
            yield from (module, f"{module}.decoder")

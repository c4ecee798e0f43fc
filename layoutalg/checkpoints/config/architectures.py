"""The assumptions that servers and transformers make about a model's layers, by their names."""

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
"""Fused groups: layers of one module that servers run as one matrix, under one tensor scale.

A row applies in a module that has its first layer, to those of its layers that are there.
"""

TIED_HEADS = {
    "proj_out": "whisper moonshine moonshine_streaming canary cohere_asr cohere_asr_v2",
    "output_projection": "biogpt trocr fsmt",
    "embed_out": "gpt_neox gpt_neox_japanese",
}
"""Output heads that share the embedding's weight and so have none in a file, by model type."""

TOWERS = ("vision_tower", "visual", "vision_model", "audio_tower", "multi_modal_projector")
TOWER = re.compile(rf"(.*\.)?({'|'.join(TOWERS)})\..*")
EMBEDDING = re.compile(
    r"(.*\.)?(\w*(embed|embd|emb_|_emb|relative_attention_bias)\w*|wte|wpe|shared|\w+_tokens?"
    r"|codebook|bias_values|patterns|pe_k|prompt_ctx|quer(y|ies)_(feat\w*|\d+_resolution)|scale|shift"
    r"|recycle_disto|reference_points)|transformer\.w|(model\.)?query"
)
"""The names of transformers' `nn.Embedding` modules, which it would not read as linear layers."""
HEAD = re.compile(
    r"(.*\.)?(\w*lm_head|score|classifier|qa_outputs|proj_out|head|output_projection|predictions"
    r"|pred_layer|lm_loss|embed_out)(\..*)?|output|decoder|cls\..*|vocab_projector"
)
ROUTER = re.compile(r"(.*\.)?(\w*router\w*|gate|shared_expert_gate|ffn_gate_inp)(\..*)?")

ONE_EXPERT = re.compile(r"(?P<experts>(.*\.)?experts)\.\d+\..*")
"""A tensor of one expert."""
STACK = re.compile(
    r"(?P<experts>(.*\.)?(experts|\w*moe|mlp(?=\.\w+_linear)))\."
    r"((gate_up|gate|up|down)_proj|(input|output)_linear|fc[12])(\.weight)?"
)
"""The name of a stack: a 3-D tensor with one matrix of every expert of a layer."""

TRANSPOSED_MODELS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"}
TRANSPOSED_LAYER = re.compile(r"(.*\.)?(c_attn|q_attn|c_proj|c_fc)\.weight")
"""The layers that those models store as `[k, n]`."""

LLAMA_4 = {"llama4", "llama4_text"}
STACKS_IN_COLUMNS = {"gpt_oss", "aria_text", "openai_privacy_filter", *LLAMA_4}
"""Models whose stacks are `[experts, k, n]`. Other models' are `[experts, n, k]`."""

_ROWS = [row.split() for row in FUSED]


def list_model_types(config: Mapping[str, Any]) -> set[str]:
    """List the type of a model, and the types of its parts."""
    parts = [config, *(part for part in config.values() if isinstance(part, Mapping))]
    return {part["model_type"] for part in parts if isinstance(part.get("model_type"), str)}


def find_fused_groups(names: Collection[str]) -> list[list[str]]:
    """Find the sets of two or more of these weights that a server runs as one matrix."""
    group_of: dict[str, frozenset[str]] = {}
    for name in names:
        parent, dot, layer = name.removesuffix(".weight").rpartition(".")
        for row in (row for row in _ROWS if row[0] == layer):
            members = [m for m in (f"{parent}{dot}{each}.weight" for each in row) if m in names]
            group = frozenset(members).union(*(group_of.get(m, ()) for m in members))
            group_of |= dict.fromkeys(group, group)
    return sorted(sorted(group) for group in set(group_of.values()) if len(group) > 1)


def find_experts(shapes: Mapping[str, tuple[int, ...]]) -> list[list[str]]:
    """Find the weights of each layer's experts, whether they are matrices or stacks."""
    groups: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        pattern = {2: ONE_EXPERT, 3: STACK}.get(len(shape))
        if match := pattern and pattern.fullmatch(name):
            groups.setdefault(match["experts"], []).append(name)
    return list(groups.values())


def list_tied_heads(names: Collection[str], types: set[str]) -> Iterator[str]:
    """List the linear layers that a reader builds although no file has their weight."""
    yield "lm_head"
    for head, users in TIED_HEADS.items():
        if types.intersection(users.split()):
            yield head
    # BERT and its kin store the head's bias, on the head or on the module around it.
    for name in names:
        module = name.removesuffix(".bias")
        if module != name and f"{module}.weight" not in names:
            yield from (module, f"{module}.decoder")

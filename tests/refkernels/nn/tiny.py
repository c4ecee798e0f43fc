"""Tiny random models, and their quantized checkpoints."""

import numpy as np
import torch
import transformers
from typer.testing import CliRunner

import layoutalg as la
from layoutalg.cli import app

TOKENS = torch.arange(3, 12)[None]
_SIZES = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1,
}  # fmt: skip
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_OWN = {
    "Llama": {
        "hidden_size": 96,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "Qwen3Moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "Mixtral": _EXPERTS,
    "Mamba": {"time_step_rank": 16},
    "DiffLlama": {"num_attention_heads": 8, "num_key_value_heads": 4},
    "Gemma3nText": {
        "activation_sparsity_pattern": [0.95, 0.0],
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size": 96,
        "num_kv_shared_layers": 0,
        "vocab_size_per_layer_input": 96,
        "hidden_size_per_layer_input": 16,
    },
    "GptOss": _EXPERTS,
    "Llama4Text": _EXPERTS | {"intermediate_size_mlp": 96},
}


def floats(kind, folder):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**_SIZES | _OWN[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("bias", "sinks")):
                parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    return folder


def quantize(source, target, *options):
    result = CliRunner().invoke(app, ["quantize", *map(str, (source, target, *options))])
    assert result.exit_code == 0, (result.output, result.exception)
    return result.output


def packed(kind, folder):
    """gpt-oss as it is published, with MXFP4 stacks. The others by the command."""
    source, target = floats(kind, folder / "floats"), folder / "packed"
    if kind != "GptOss":
        quantize(source, target)
        return target
    tensors = dict(la.load(source))
    for name in [name for name in tensors if name.endswith("_proj")]:
        q = la.quantize(tensors.pop(name).swapaxes(1, 2), "mxfp4")
        grid = *q.shape[:2], -1
        tensors[f"{name}_blocks"] = q.packed.reshape(*grid, 16)
        tensors[f"{name}_scales"] = q.scales.reshape(grid)
    return rewritten(source, target, tensors)


def rewritten(source, target, tensors):
    """Plain tensors under the source's config, with no word of quantization in it."""
    from safetensors.numpy import save_file

    target.mkdir()
    config = transformers.AutoConfig.from_pretrained(source)
    vars(config).pop("quantization_config", None)
    config.save_pretrained(target)
    save_file({n: np.array(t, order="C") for n, t in tensors.items()}, target / "model.safetensors")
    return target


def dequantized(folder):
    """transformers' own float32 model of a checkpoint's values."""
    tensors = {}
    for name, t in la.load(folder).items():
        values = t.dequantize() if isinstance(t, la.QuantizedTensor) else t.astype(np.float32)
        tensors[name] = values.swapaxes(1, 2) if name.endswith("_proj") else values
    if any("feed_forward.experts.0." in name for name in tensors):  # Llama 4 has stacks
        for owner in {
            name.partition(".0.gate_proj")[0] for name in tensors if "experts.0.gate_" in name
        }:
            gate, up, down = (
                np.stack([tensors.pop(f"{owner}.{e}.{part}_proj.weight").T for e in range(3)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{owner}.gate_up_proj": np.dstack([gate, up]), f"{owner}.down_proj": down}
    plain = rewritten(folder, folder.with_name("dequantized"), tensors)
    return transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.float().cpu()


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def add_tokenizer(folder):
    """A token for each printable character."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    vocabulary = {"\x1b": 0} | {chr(32 + i): i + 1 for i in range(95)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=" "))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder

"""Tiny random models, and their quantized checkpoints."""

from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import layoutalg as la
from layoutalg.cli import app
from refkernels.nn.packed import PackedWeight

TOKENS = torch.arange(3, 12)[None]
_SIZES = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1,
}  # fmt: skip
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_SMALL = {"vocab_size": 96, "initializer_range": 0.1}
_BERT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_CONFIGS = {
    "Llama": _SIZES | {
        "hidden_size": 96, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True,
    },
    "Qwen3Moe": _SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "Mixtral": _SIZES | _EXPERTS,
    "GraniteMoe": _SIZES | _EXPERTS | {"hidden_size": 96},
    "GptOss": _SIZES | _EXPERTS | {"intermediate_size": 64},  # so that a stack is square
    "Llama4Text": _SIZES | _EXPERTS | {"intermediate_size_mlp": 96},
    "Mamba": _SIZES | {"time_step_rank": 16},
    "DiffLlama": _SIZES | {"num_attention_heads": 8, "num_key_value_heads": 4},
    "Gemma3nText": _SIZES | {
        "activation_sparsity_pattern": [0.95, 0.0],
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size": 96, "num_kv_shared_layers": 0,
        "vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 16,
    },
    "Qwen3": _SIZES | {"pad_token_id": None},
    "GPT2": _SMALL | {"n_embd": 64, "n_layer": 2, "n_head": 4, "eos_token_id": 2},
    "Rwkv": {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 4, "rescale_every": 2},
    "Zamba2": _SMALL | _BERT | {
        "num_hidden_layers": 2, "num_key_value_heads": 4, "layers_block_type": ["hybrid", "hybrid"],
        "n_mamba_heads": 8, "mamba_d_state": 16, "chunk_size": 16, "adapter_rank": 16,
        "use_mamba_kernels": False,
    },
    "T5": {
        "vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4,
        "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0,
    },
    "Bert": _SMALL | _BERT,
    "Albert": _SMALL | _BERT | {"embedding_size": 32, "num_hidden_layers": 4},
    "Gte": _SMALL | _BERT,
    "ViT": _BERT | {"image_size": 16, "patch_size": 4, "initializer_range": 0.1, "num_labels": 64},
    "Whisper": {
        "vocab_size": 96, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 16,
        "init_std": 0.1, "encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 96,
        "decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 96,
        "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    },
}  # fmt: skip
_TASKS = {
    "T5": "Seq2SeqLM", "Bert": "MaskedLM", "Albert": "MaskedLM", "Gte": "MaskedLM",
    "Qwen3": "SequenceClassification", "ViT": "ImageClassification", "Whisper": "SpeechSeq2Seq",
}  # fmt: skip


def make(kind, dtype=torch.float32):
    if not hasattr(transformers, f"{kind}Config"):
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**_CONFIGS[kind])
    task = getattr(transformers, f"AutoModelFor{_TASKS.get(kind, 'CausalLM')}")
    model = task.from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("bias", "sinks")):
                parameter.normal_(std=0.1)
    return model.eval()


def floats(kind, folder):
    make(kind, torch.bfloat16).save_pretrained(folder)
    return add_tokenizer(folder)


def quantize(source, target, *options):
    result = CliRunner().invoke(app, ["quantize", *map(str, (source, target, *options))])
    assert result.exit_code == 0, (result.output, result.exception)
    return result.output


def packed(kind, folder):
    """The command's output, beside its source "floats". gpt-oss is in MXFP4, as it is published."""
    scheme = "mxfp4" if kind == "GptOss" else "nvfp4"
    quantize(floats(kind, folder / "floats"), folder / "packed", "--scheme", scheme)
    return folder / "packed"


def rewrite(source, target, tensors):
    """Plain tensors under the source's config, with no word of quantization in it."""
    from safetensors.numpy import save_file

    target.mkdir()
    config = transformers.AutoConfig.from_pretrained(source)
    vars(config).pop("quantization_config", None)
    config.save_pretrained(target)
    save_file({n: np.array(t, order="C") for n, t in tensors.items()}, target / "model.safetensors")
    return target


def load_decoded(folder, source):
    """transformers' own float32 model of a checkpoint's values, under its source's names."""
    floats, tensors = la.load(source), {}
    for name, t in la.load(folder).items():
        tensors[name] = (
            t.dequantize() if isinstance(t, la.QuantizedTensor) else t.astype(np.float32)
        )
    for name in floats.keys() - tensors.keys():  # Llama 4's stacks are written expert by expert
        owner, _, stack = name.rpartition(".")
        parts = ["gate", "up"] if stack == "gate_up_proj" else ["down"]
        by_expert = ([tensors.pop(f"{owner}.{e}.{p}_proj.weight") for p in parts] for e in range(3))
        tensors[name] = np.stack([np.vstack(matrices) for matrices in by_expert])
    if floats.config["model_type"] in ("gpt_oss", "llama4_text"):
        tensors |= {name: t.swapaxes(1, 2) for name, t in tensors.items() if name.endswith("_proj")}
    kind = getattr(transformers, floats.config["architectures"][0])
    plain = rewrite(source, Path(mkdtemp(dir=folder.parent), "decoded"), tensors)
    return kind.from_pretrained(plain, dtype=torch.float32)


def make_inputs(model, tokens=TOKENS):
    """A batch of the kind that the model reads."""
    name, shapes = (
        model.main_input_name,
        {"pixel_values": (8, 3, 16, 16), "input_features": (1, 8, 32)},
    )
    seeded = torch.Generator().manual_seed(int(tokens.sum()))
    inputs = {name: torch.randn(shapes[name], generator=seeded) if name in shapes else tokens}
    return inputs | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


def logits(model, tokens=TOKENS):
    device = "cpu" if model.device.type == "meta" else model.device
    inputs = {name: x.to(device) for name, x in make_inputs(model, tokens).items()}
    with torch.no_grad():
        return model(**inputs).logits.float().cpu()


def list_packed(model):
    return {name: w for name, w in model.named_parameters() if isinstance(w, PackedWeight)}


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

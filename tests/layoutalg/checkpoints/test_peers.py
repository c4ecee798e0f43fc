"""The tools themselves load what is saved. Run with `pytest -m peers -s`."""

import copy
import json
import warnings
from pydoc_data.topics import topics

import numpy as np
import pytest
from typer.testing import CliRunner

import layoutalg as la
from layoutalg.cli import app
from tests.layoutalg.checkpoints.files import BF16, E4M3, Weight, f32, write

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW = 16, 512


def quantized(folder, *options, source=MODEL):
    result = CliRunner().invoke(app, ["quantize", str(source), str(folder), *options])
    assert result.exit_code == 0, result.output
    return folder


def measured(source):
    """How the model goes on from a prompt, and its perplexity on Python's language reference."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=10, do_sample=False)[0])
    text = " ".join(" ".join(topics[name] for name in ("specialnames", "compound")).split())
    windows = (
        tokenizer(text, return_tensors="pt").input_ids[0, : WINDOWS * WINDOW].view(-1, 1, WINDOW)
    )
    with torch.no_grad():
        losses = [model(window, labels=window).loss.item() for window in windows]
    return answer, float(np.exp(np.mean(losses)))


def test_transformers_runs_the_quantized_model(tmp_path):
    sources = {"bf16": MODEL} | {
        f"{scheme} {method}": quantized(
            tmp_path / (scheme + method), "--scheme", scheme, "--method", method
        )
        for scheme, method in [("nvfp4", "absmax"), ("nvfp4", "search"), ("mxfp4", "absmax")]
    }
    found = {name: measured(source) for name, source in sources.items()}
    for name, (answer, perplexity) in found.items():
        print(f"{name}: perplexity {perplexity:.2f}; {answer!r}")
    for name in ("nvfp4 absmax", "nvfp4 search"):
        assert "Paris" in found[name][0]
        assert found[name][1] < 1.4 * found["bf16"][1]
    assert found["mxfp4 absmax"][1] < 2 * found["bf16"][1]


SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 4}
TEXT = SMALL | {"vocab_size": 128, "num_key_value_heads": 4, "head_dim": 16, "pad_token_id": 0}
EXPERTS = TEXT | {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 64}
TIED = TEXT | {"tie_word_embeddings": True}
LATENT = {key: value for key, value in TEXT.items() if key != "head_dim"}
LATENT |= {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
SEEING = {"text_config": TEXT, "vision_config": SMALL | {"image_size": 28, "patch_size": 14}}
SEEING |= {"mm_tokens_per_image": 4}
BART = {"d_model": 64, "vocab_size": 128, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 128}.items()
}
LLAMA_4 = EXPERTS | {"num_experts_per_tok": 1, "intermediate_size_mlp": 128}
ARCHITECTURES = {
    "CausalLM": {
        **dict.fromkeys(("llama", "qwen2", "qwen3", "mistral", "gemma2", "phi3", "olmo2"), TEXT),
        **dict.fromkeys(("gpt_neox", "phi", "granite"), TEXT),
        **dict.fromkeys(("gemma", "cohere", "biogpt", "bloom", "gpt_bigcode"), TIED),
        **dict.fromkeys(("gpt_oss", "mixtral", "qwen3_moe"), EXPERTS),
        "opt": TIED | {"ffn_dim": 128, "word_embed_proj_dim": 64},
        "deepseek_v3": LATENT | {"v_head_dim": 16},
        "llama4_text": LLAMA_4,
        "trocr": BART,
        "rwkv": TIED | {"num_hidden_layers": 2},
        "phimoe": EXPERTS,
        "ctrl": SMALL | {"vocab_size": 128, "dff": 128},
        "falcon": SMALL | {"vocab_size": 128},
        "mamba": SMALL | {"vocab_size": 128, "time_step_rank": 16},
    },
    "MaskedLM": {
        **dict.fromkeys(("bert", "roberta", "albert", "electra", "modernbert", "gte"), TIED),
        "distilbert": TIED | {"hidden_dim": 128},
    },
    "Seq2SeqLM": {"bart": BART, "t5": TIED | {"d_ff": 128}},
    "SpeechSeq2Seq": {"whisper": BART | {"max_source_positions": 8, "num_mel_bins": 8}},
    "ImageTextToText": {"llava": SEEING, "gemma3": SEEING},
}
NEEDS_MXFP4 = ("mixtral", "qwen3_moe", "phimoe", "gte")
NEEDS_FLOATS = ("falcon", "mamba", "t5", "rwkv", "gpt_bigcode", "modernbert", "ctrl")


def dequantized(source, quantized_folder, folder):
    """The source with the values of the quantized weights, as floats."""
    floats, found = dict(la.load(source)), la.load(quantized_folder)
    values = {
        name: q.dequantize().astype(BF16)
        for name, q in found.items()
        if isinstance(q, la.QuantizedTensor)
    }
    for name in floats.keys() - found.keys():  # Llama 4's stacks
        module, _, layers = name.removesuffix("_proj").rpartition(".")
        floats[name] = np.stack([
            np.concatenate([values[f"{module}.{e}.{n}_proj.weight"] for n in layers.split("_")]).T
            for e in range(len(floats[name]))
        ])  # fmt: skip
    la.save(folder, {n: values.get(n, w) for n, w in floats.items()}, config=la.load(source).config)
    return folder


def assert_same_logits(auto, folder, reference, within=0.01, **options):
    """By default to bfloat16's rounding, which is a tenth of what quantizing changes."""
    import torch

    loaded, info = auto.from_pretrained(
        folder, output_loading_info=True, dtype=torch.bfloat16, **options
    )
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    ids = torch.arange(3, 20)[None]
    inputs = {"input_ids": ids}
    if loaded.config.model_type == "whisper":
        inputs = {"input_features": torch.randn(1, 8, 16).bfloat16()}
    if loaded.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    with torch.no_grad():
        exact = auto.from_pretrained(reference, dtype=torch.bfloat16)(**inputs).logits.float()
        found = loaded(**inputs).logits.float()
    assert (found - exact).norm() <= within * exact.norm()


def float_model(folder, task, kind):
    import torch
    import transformers as tf

    auto = getattr(tf, f"AutoModelFor{task}")
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(kind, **copy.deepcopy(ARCHITECTURES[task][kind]))
    auto.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    return auto, folder


@pytest.mark.parametrize(
    ("task", "kind"), [(task, kind) for task, kinds in ARCHITECTURES.items() for kind in kinds]
)
def test_transformers_gives_the_logits_of_the_dequantized_weights(tmp_path, task, kind):
    import transformers as tf

    auto, source = float_model(tmp_path / "floats", task, kind)
    scheme = "mxfp4" if kind in NEEDS_MXFP4 else "nvfp4"
    folder, warned = tmp_path / "out", kind in NEEDS_FLOATS
    with warnings.catch_warnings(action="default"):
        result = CliRunner().invoke(app, ["quantize", str(source), str(folder), "--scheme", scheme])
    assert (result.exit_code, "warning" in result.stderr) == (0, warned), result.output
    reference = dequantized(source, folder, tmp_path / "reference")
    options = {"quantization_config": tf.CompressedTensorsConfig(dequantize=True)} if warned else {}
    assert_same_logits(auto, folder, reference, **options)


def test_transformers_reads_fp8_layers_and_a_cache_that_came_from_modelopt(tmp_path):
    import transformers as tf

    auto, source = float_model(tmp_path / "floats", "CausalLM", "llama")
    tensors = dict(la.load(quantized(tmp_path / "mlp", "--only", "mlp", source=source)))
    floats = dict(la.load(dequantized(source, tmp_path / "mlp", tmp_path / "reference")))
    for name in [name for name in tensors if "self_attn" in name]:
        tensors[name] = (tensors[name].astype("f4") * 256).astype(E4M3)
        tensors[f"{name}_scale"] = np.full(len(tensors[name]), 1 / 256, "f4")
        floats[name] = (tensors[name].astype("f4") / 256).astype(BF16)
    layers = {name[:-13]: {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"} for name in tensors}
    layers = {name: layer for name, layer in layers.items() if "self_attn" in name}
    stated = {"quant_method": "modelopt", "quantized_layers": layers, "kv_cache_scheme": "FP8"}
    tensors |= {f"model.layers.0.self_attn.{c}_proj.{c}_scale": f32(0.01) for c in "kv"}
    config = la.load(source).config | {"quantization_config": stated}
    la.save(tmp_path / "modelopt", tensors, config=config)
    assert_modelopt_derives_the_same_config(tmp_path / "modelopt")
    la.save(tmp_path / "out", la.load(tmp_path / "modelopt"), "compressed-tensors")
    la.save(tmp_path / "reference", floats)
    # Its activations and cache are FP8 too, which the reference does not round to.
    assert_same_logits(auto, tmp_path / "out", tmp_path / "reference", within=0.06)
    assert tf.AutoConfig.from_pretrained(tmp_path / "out").quantization_config["kv_cache_scheme"]


def assert_modelopt_derives_the_same_config(folder):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    own = json.loads((folder / "hf_quant_config.json").read_text())
    assert convert_hf_quant_config_format(own) == la.load(folder).config["quantization_config"]


def test_modelopts_swizzled_export_is_read(tmp_path):
    from modelopt.torch.export.diffusers_utils import pad_nvfp4_weights, swizzle_nvfp4_scales
    from safetensors.torch import load_file, save_file

    w = Weight(144, 96)
    plain = write(tmp_path / "plain.safetensors", w.modelopt("a"))
    for i, padding in enumerate(("row", "row_col")):
        tensors = swizzle_nvfp4_scales(pad_nvfp4_weights(load_file(plain), padding))
        path = tmp_path / f"{i}.safetensors"
        save_file(tensors, path, {"quantization_config": '{"quant_method": "modelopt"}'})
        assert (la.load(path)["a.weight"].dequantize() == w.values(0.3)).all()


def test_modelopt_decodes_what_is_saved(tmp_path):
    import torch
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from safetensors.torch import load_file

    q = la.quantize(np.random.default_rng(0).standard_normal((24, 64)), method="search")
    la.save(tmp_path, {"a.weight": q})
    found = load_file(tmp_path / "model.safetensors")
    decoded = NVFP4QTensor(torch.Size(q.shape), torch.float32, found["a.weight"]).dequantize(
        scale=found["a.weight_scale"], double_scale=found["a.weight_scale_2"], block_sizes={-1: 16}
    )
    assert (decoded.numpy() == q.dequantize()).all()
    assert_modelopt_derives_the_same_config(tmp_path)

"""The tools themselves load what is saved. Run with `pytest -m peers -s`."""

import copy
import json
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
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {f"linear_{x}_head_dim": 16 for x in ("key", "value")}
HYBRID |= {f"linear_num_{x}_heads": 4 for x in ("key", "value")}
OTHERS = {
    "granitemoe": EXPERTS,
    "olmoe": EXPERTS | {"initializer_range": 0.003},  # too small for a tensor scale of 1
    "qwen2_moe": EXPERTS | {"num_hidden_layers": 2, "shared_expert_intermediate_size": 64},
}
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
        "hunyuan_v1_moe": EXPERTS | {"moe_topk": 2},
        "qwen3_5_moe_text": EXPERTS | HYBRID | {"shared_expert_intermediate_size": 64},
        "olmo_hybrid": TEXT | HYBRID | {"eos_token_id": 1},
        "gpt2": {"n_embd": 64, "n_layer": 1, "n_head": 4, "vocab_size": 128},
        "ctrl": SMALL | {"vocab_size": 128, "dff": 128},
        "falcon": SMALL | {"vocab_size": 128},
        "mamba": SMALL | {"vocab_size": 128, "time_step_rank": 16},
    },
    "MaskedLM": {
        **dict.fromkeys(("bert", "roberta", "albert", "electra", "modernbert"), TIED),
        **dict.fromkeys(("gte", "nomic_bert"), TIED),
        "distilbert": TIED | {"hidden_dim": 128},
    },
    "Seq2SeqLM": {"bart": BART, "t5": TIED | {"d_ff": 128}},
    "SpeechSeq2Seq": {"whisper": BART | {"max_source_positions": 8, "num_mel_bins": 8}},
    "ImageTextToText": {"llava": SEEING, "gemma3": SEEING},
}
DTYPES = ("bfloat16", "float16", "float32")


def write_decoded(source, quantized_folder, folder):
    """Write the source's model with the values of the quantized weights, as floats."""
    floats, found = la.load(source), la.load(quantized_folder)
    values = {
        name: t.dequantize() if isinstance(t, la.QuantizedTensor) else t
        for name, t in found.items()
    }
    if floats.config["model_type"] == "gpt_oss":
        values |= {
            name: values[name].mT
            for name in found
            if name.endswith("_proj") and found._entries[name].convention
        }
    if floats.config["model_type"] == "llama4_text":
        for name in floats.keys() - found.keys():
            module, _, layers = name.removesuffix("_proj").rpartition(".")
            experts = [
                [values.pop(f"{module}.{e}.{n}_proj.weight") for n in layers.split("_")]
                for e in range(len(floats[name]))
            ]
            values[name] = np.stack([np.concatenate(matrices).T for matrices in experts])
    la.save(folder, values, config=floats.config, overwrite=True)
    return folder


def run_model(model):
    import torch

    ids = torch.arange(3, 20)[None]
    inputs = {"input_ids": ids}
    if model.config.model_type == "whisper":
        inputs = {"input_features": torch.linspace(-1, 1, 128).view(1, 8, 16).to(model.dtype)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    with torch.no_grad():
        return model(**inputs).logits.float()


def assert_same_logits(auto, folder, reference, within=0.02):
    """transformers decodes to bfloat16, whose rounding is a tenth of what quantizing changes."""
    loaded, info = auto.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    exact = auto.from_pretrained(reference, dtype=loaded.dtype)
    assert (run_model(loaded) - run_model(exact)).norm() <= within * run_model(exact).norm()
    return exact


def assert_our_loader_agrees(auto, folder, reference):
    import torch

    from refkernels import nn

    exact = run_model(auto.from_pretrained(reference, dtype=torch.float32))
    assert (
        run_model(nn.from_pretrained(folder, dtype="float32")) - exact
    ).norm() < 1e-3 * exact.norm()


def save_floats(folder, task, kind, dtype="bfloat16", **options):
    import torch
    import transformers as tf

    auto = getattr(tf, f"AutoModelFor{task}")
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(kind, **copy.deepcopy((ARCHITECTURES[task] | OTHERS)[kind]))
    auto.from_config(config).to(getattr(torch, dtype)).save_pretrained(folder, **options)
    return auto, folder


def check_both_loaders(tmp_path, auto, source, *options):
    folder = quantized(tmp_path / "out", *options, source=source)
    reference = write_decoded(source, folder, tmp_path / "reference")
    decoded = assert_same_logits(auto, folder, reference).state_dict()
    for name, exact in auto.from_pretrained(source).state_dict().items():  # nothing changed places
        assert (decoded[name].float() - exact.float()).norm() <= 0.2 * exact.float().norm(), name
    assert_our_loader_agrees(auto, folder, reference)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("task", "kind"), [(task, kind) for task, kinds in ARCHITECTURES.items() for kind in kinds]
)
def test_the_defaults_give_the_logits_of_the_decoded_weights(tmp_path, task, kind, dtype):
    stacked = {"save_original_format": False} if kind == "qwen3_5_moe_text" else {}
    auto, source = save_floats(tmp_path / "floats", task, kind, dtype, **stacked)
    check_both_loaders(tmp_path, auto, source)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", "--only embed_tokens --only lm_head"),
        ("gemma", "--only embed_tokens"),
        ("llama", "--skip v_proj --scheme mxfp4"),
        ("gpt2", "--scheme mxfp4"),
        ("mixtral", "--scheme mxfp4"),
        ("qwen3_moe", "--skip down_proj"),
        ("gpt_oss", "--to compressed-tensors"),
        ("granitemoe", "--to compressed-tensors"),
    ],
)
def test_other_options_that_transformers_reads(tmp_path, kind, options):
    auto, source = save_floats(tmp_path / "floats", "CausalLM", kind)
    check_both_loaders(tmp_path, auto, source, *options.split())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", "--scheme int8"),
        ("llama", "--scheme int4"),
        ("llama", "--to modelopt"),
        ("llama", "--to layoutalg"),
        ("mixtral", "--to modelopt"),
        ("olmoe", ""),
        ("qwen2_moe", "--skip layers.0.mlp.experts.1."),
        ("gpt_oss", "--scheme nvfp4"),
        ("granitemoe", ""),
        ("gpt2", "--only c_fc --only wpe"),
    ],
)
def test_transformers_refuses_what_it_would_misread(tmp_path, kind, options):
    auto, source = save_floats(tmp_path / "floats", "CausalLM", kind)
    folder = quantized(tmp_path / "out", *options.split(), source=source)
    with pytest.raises((ValueError, RuntimeError)):
        auto.from_pretrained(folder)
    assert_our_loader_agrees(auto, folder, write_decoded(source, folder, tmp_path / "reference"))


def test_transformers_reads_fp8_layers_and_a_cache_that_came_from_modelopt(tmp_path):
    import transformers as tf

    auto, source = save_floats(tmp_path / "floats", "CausalLM", "llama")
    tensors = dict(la.load(quantized(tmp_path / "mlp", "--only", "mlp", source=source)))
    floats = dict(la.load(write_decoded(source, tmp_path / "mlp", tmp_path / "reference")))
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
    la.save(tmp_path / "reference", floats, overwrite=True)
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


def test_pytorchs_tensors_and_repacked_weights_are_saved(tmp_path):
    import torch

    import refkernels as rk

    q = la.quantize(np.random.default_rng(0).standard_normal((24, 64)), tensor_scale=0.25)
    norm = torch.nn.Parameter(torch.arange(6).bfloat16().view(2, 3).T)
    for convention in ("modelopt", "compressed-tensors", "layoutalg"):
        la.save(tmp_path / convention, {"a.weight": rk.repack(q, "cpu"), "norm": norm}, convention)
        found = la.load(tmp_path / convention)
        assert (found["a.weight"].dequantize() == q.dequantize()).all()
        assert (found["norm"].dtype, found["norm"].tolist()) == (BF16, norm.tolist())


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_a_mixture_in_bfloat16_has_the_same_logits_in_both_loaders(tmp_path, kind):
    from refkernels import nn

    auto, source = save_floats(tmp_path / "floats", "CausalLM", kind)
    folder = quantized(tmp_path / "out", source=source)
    theirs, ours = run_model(auto.from_pretrained(folder)), run_model(nn.from_pretrained(folder))
    assert (theirs - ours).norm() <= 1e-3 * ours.norm()

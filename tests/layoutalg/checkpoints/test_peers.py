"""The tools themselves load what is saved. Run with `pytest -m peers -s`."""

import json
from pydoc_data.topics import topics

import numpy as np
import pytest
from typer.testing import CliRunner

import layoutalg as la
from layoutalg.cli import app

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


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [(kind, "nvfp4") for kind in ("GPTNeoX", "GptOss", "Llava", "Gemma3", "Bert")]
    + [("Mixtral", "mxfp4")],
)
def test_transformers_loads_other_architectures(tmp_path, kind, scheme):
    import torch
    import transformers as tf

    small = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    text = small | {"vocab_size": 128, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
    auto, options = tf.AutoModelForCausalLM, text | {"num_local_experts": 4}
    if kind in ("Llava", "Gemma3"):
        vision = small | {"image_size": 28, "patch_size": 14}
        auto, options = (
            tf.AutoModelForImageTextToText,
            {"text_config": text, "vision_config": vision},
        )
        options |= {"mm_tokens_per_image": 4}
    auto = tf.AutoModelForMaskedLM if kind == "Bert" else auto
    torch.manual_seed(0)
    model = auto.from_config(getattr(tf, f"{kind}Config")(**options)).to(torch.bfloat16).eval()
    model.save_pretrained(tmp_path / "floats")
    folder = quantized(tmp_path / "out", "--scheme", scheme, source=tmp_path / "floats")
    loaded, info = auto.from_pretrained(folder, output_loading_info=True, dtype=torch.bfloat16)
    assert not info["missing_keys"]
    with torch.no_grad():
        exact, found = (
            m(input_ids=torch.arange(3, 20)[None]).logits.float() for m in (model, loaded)
        )
    assert (found - exact).norm() < 0.25 * exact.norm()


def test_modelopt_decodes_what_is_saved(tmp_path):
    import torch
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from safetensors.torch import load_file

    q = la.quantize(np.random.default_rng(0).standard_normal((24, 64)), method="search")
    la.save(tmp_path, {"a.weight": q})
    found = load_file(tmp_path / "model.safetensors")
    decoded = NVFP4QTensor(torch.Size(q.shape), torch.float32, found["a.weight"]).dequantize(
        scale=found["a.weight_scale"], double_scale=found["a.weight_scale_2"], block_sizes={-1: 16}
    )
    assert (decoded.numpy() == q.dequantize()).all()
    own = json.loads((tmp_path / "hf_quant_config.json").read_text())
    assert convert_hf_quant_config_format(own) == la.load(tmp_path).config["quantization_config"]

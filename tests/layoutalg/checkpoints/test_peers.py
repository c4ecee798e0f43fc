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


def quantized(folder, *options):
    result = CliRunner().invoke(app, ["quantize", MODEL, str(folder), *options])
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

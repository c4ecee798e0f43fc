"""Whole models: loading, splitting over ranks, generating, and calibrating with GPTQ."""

import json
import pickle
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import layoutalg as la
from layoutalg.cli import app as layoutalg_app
from refkernels import nn
from refkernels.cli import app
from tests.refkernels.nn import tiny, two_ranks
from tests.refkernels.nn.tiny import distance, logits
from tests.refkernels.support import weights

KINDS = ["Llama", "Qwen3Moe", "GptOss"]
DENSE = ["Llama", "Mamba"]
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return cache(lambda kind: tiny.packed(kind, tmp_path_factory.mktemp(kind)))


@pytest.mark.parametrize("kind", [*KINDS, "Mixtral", "Llama4Text", "Mamba"])
def test_a_model_gives_the_logits_of_its_dequantized_weights(device, packed, kind):
    model = nn.from_pretrained(packed(kind), dtype=torch.float32, device=device)
    assert distance(logits(model), logits(tiny.dequantized(packed(kind)))) < 1e-4
    stored = [t for t in la.load(packed(kind)).values() if isinstance(t, la.QuantizedTensor)]
    held = [b for name, b in model.named_buffers() if name.endswith("packed")]
    assert sum(b.nbytes for b in held) == sum(q.packed.nbytes for q in stored) > 0
    assert any(isinstance(m, nn.Experts) for m in model.modules()) == (kind not in DENSE)


def test_a_model_is_in_its_configs_dtype_and_keeps_its_state(device, packed):
    model, other = (nn.from_pretrained(packed("GptOss"), device=device) for _ in range(2))
    assert model.dtype == torch.bfloat16
    for buffer in other.model.layers.buffers():
        buffer.zero_()
    other.load_state_dict(model.state_dict())
    model.model.layers[0].mlp = pickle.loads(pickle.dumps(model.model.layers[0].mlp))
    assert torch.equal(logits(other), logits(model))


def test_a_config_with_no_architectures_gives_the_model_that_generates(tmp_path):
    config = transformers.T5Config(vocab_size=8, d_model=16, d_kv=2, d_ff=16, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stated | {"architectures": None}))
    assert type(nn.from_pretrained(tmp_path)) is transformers.T5ForConditionalGeneration


def test_a_scale_that_is_the_models_own_parameter_is_not_applied(packed, tmp_path, monkeypatch):
    def with_a_scale(model):
        model.lm_head.weight_scale = torch.nn.Parameter(torch.ones(()))
        transformers.PreTrainedModel.post_init(model)

    source = packed("Qwen3Moe").with_name("floats")
    tensors = dict(la.load(source)) | {"lm_head.weight_scale": np.float32(2)}
    monkeypatch.setattr(transformers.Qwen3MoeForCausalLM, "post_init", with_a_scale)
    head = nn.from_pretrained(
        tiny.rewritten(source, tmp_path / "m", tensors), dtype="float32"
    ).lm_head
    assert np.array_equal(head.weight.detach(), tensors["lm_head.weight"].astype(np.float32))
    assert head.weight_scale == 2


def test_a_tied_head_is_shared_and_a_quantized_one_is_its_own(packed, tmp_path):
    assert nn.from_pretrained(packed("Llama")).get_submodule(UP).dtype == torch.bfloat16
    model = nn.from_pretrained(packed("Llama"), dtype="float32")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tensors = dict(la.load(packed("Llama")))
    q = tensors["lm_head.weight"] = la.quantize(tensors["model.embed_tokens.weight"])
    la.save(tmp_path, tensors, "layoutalg", config=la.load(packed("Llama")).config)
    model.lm_head.weight = torch.nn.Parameter(torch.from_numpy(q.dequantize()))
    assert distance(logits(nn.from_pretrained(tmp_path, dtype="float32")), logits(model)) < 1e-4


@pytest.mark.parametrize("kind", ["Qwen3Moe", "GptOss"])
def test_experts_from_float(packed, kind):
    theirs = nn.from_pretrained(packed(kind).with_name("floats"), dtype="float32")
    theirs = theirs.model.layers[0].mlp.experts
    inputs = torch.randn(2, 64), torch.tensor([[0, 2], [1, 0]]), torch.rand(2, 2)
    with torch.no_grad():
        assert (
            distance(nn.Experts.from_float(theirs, scheme="int8")(*inputs), theirs(*inputs)) < 0.03
        )


def test_an_fp8_layer_gets_its_scale(packed, tmp_path):
    source = packed("Llama").with_name("floats")
    tensors = dict(la.load(source))
    codes = (tensors[UP].astype(np.float32) * 64).astype(ml_dtypes.float8_e4m3fn)
    scale = np.linspace(1, 2, 96, dtype=np.float32)[:, None] / 64
    folder = tiny.rewritten(source, tmp_path / "m", tensors | {UP: codes, f"{UP}_scale": scale})
    found = nn.from_pretrained(folder, dtype="float32").get_parameter(UP)
    assert np.array_equal(found.detach(), codes.astype(np.float32) * scale)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.extra.weight": weights(8, 16)}, "'model.extra.weight' fits no module"),
        ({"model.embed_tokens.weight": weights(96, 96)}, "embed_tokens.weight' fits no module"),
        ({UP: weights(96, 64)}, rf"{UP}' the shape \(96, 64\), and config.json \(96, 96\)"),
        ({UP: None}, f"lacks '{UP}'"),
        ({UP.replace("weight", "bias"): None}, "lacks 'model.layers.0.mlp.up_proj.bias'"),
        ({UP: np.ones((96, 96), np.int8)}, f"'{UP}' is quantized as int8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(packed, tmp_path, changes, message):
    model = la.load(packed("Llama"))
    tensors = {name: t for name, t in (dict(model) | changes).items() if t is not None}
    la.save(tmp_path, tensors, "layoutalg", config=model.config)
    with pytest.raises(la.CheckpointError, match=message):
        nn.from_pretrained(tmp_path)


def test_two_ranks_give_one_ranks_logits_and_gradients(device, packed, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    folders = [str(packed(kind)) for kind in KINDS]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        *torchrun,
        *loopback,
        "-m",
        "tests.refkernels.nn.two_ranks",
        device,
        tmp_path,
        *folders,
    ]
    ran = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]
    for folder in folders:
        whole = nn.from_pretrained(folder, dtype=torch.float32)
        for rank in ranks:
            for found, expected in zip(
                rank[folder], two_ranks.logits_and_gradient(whole), strict=False
            ):
                assert distance(found, expected) < 1e-5
        total = sum(b.nbytes for name, b in whole.named_buffers() if name.endswith("packed"))
        assert ranks[0][folder][2] + ranks[1][folder][2] == total
    up, down = (nn.Linear(*layer) for layer in two_ranks.layers())
    for rank, part in zip(ranks, [(0, 16), (16, 40)], strict=True):
        assert distance(rank["layers"][0], down(up(torch.ones(48)))) < 1e-5
        assert distance(rank["layers"][1], down(torch.ones(40))) < 1e-5
        assert rank["layers"][2] == part


def first_of(ranks):
    return SimpleNamespace(
        ndim=1, device_type="cpu", get_group=list, get_local_rank=int, size=lambda: ranks
    )


@pytest.mark.parametrize(
    ("kind", "whole", "split"),
    [
        ("Gemma3nText", "0.mlp.up_proj", "1.mlp.up_proj"),
        ("DiffLlama", "0.self_attn.q_proj", "0.mlp.up_proj"),
    ],
)
def test_a_layer_that_mixes_its_lines_stays_whole(packed, kind, whole, split):
    layers = nn.from_pretrained(packed(kind), mesh=first_of(2)).model.layers
    assert isinstance(layers.get_submodule(whole), nn.Linear)
    assert layers.get_submodule(split).part == slice(0, 48)


def test_more_ranks_than_key_value_groups(packed):
    with pytest.raises(ValueError, match=r"o_proj over 4 ranks.* only 3 whole pieces of 32"):
        nn.from_pretrained(packed("Llama"), mesh=first_of(4))


def test_generate_streams_the_greedy_answer_and_its_rate(packed):
    folder = tiny.add_tokenizer(packed("Llama"))
    options = ["--max-tokens", "6", "--dtype", "float32", "--device", "cpu"]
    result = CliRunner().invoke(app, ["generate", str(folder), "Hi", *options])
    prompt = torch.tensor([[ord(c) - 31 for c in "Hi"]])
    answer = nn.from_pretrained(folder, dtype="float32").generate(prompt, max_new_tokens=6)[0, 2:]
    assert result.stdout == "".join(chr(31 + t) if t else "\\x1b" for t in answer.tolist()) + "\n"
    assert re.search(r"6 tokens on cpu: .* then [\d.]+ tokens a second", result.stderr)


@pytest.mark.parametrize("kind", ["Llama", "Qwen3Moe"])
def test_gptq_keeps_a_models_logits_closer_than_search(packed, tmp_path, kind):
    source, text = tiny.add_tokenizer(packed(kind).with_name("floats")), tmp_path / "text.txt"
    text.write_text(topics["specialnames"], "utf-8")
    unseen = torch.tensor([[ord(c) - 31 for c in " ".join(topics["compound"].split())[:256]]])
    gptq = "--method", "gptq", "--calibration", text, "--tokens", 2048
    assert "by gptq" in tiny.quantize(source, tmp_path / "gptq", *gptq)
    tiny.quantize(source, tmp_path / "search", "--method", "search")
    with torch.no_grad():
        exact, *found = (
            nn.from_pretrained(folder, dtype="float32")(unseen.clamp(0, 95)).logits
            for folder in (source, tmp_path / "gptq", tmp_path / "search")
        )
    assert distance(found[0], exact) < 0.85 * distance(found[1], exact)
    q, k = (la.load(tmp_path / "gptq")[f"model.layers.1.self_attn.{x}_proj.weight"] for x in "qk")
    assert q.tensor_scale == k.tensor_scale


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (b"", [], "calibration text is empty"),
        (b"caf\xe9 au lait", [], "is not UTF-8 text"),
        (b"text", ["--method", "search"], "go together"),
        (b"text", ["--calibration", "absent.txt"], "no calibration file 'absent.txt'"),
        (b"text", None, r"needs the torch extra.*pip install '.\[torch\]'"),
    ],
)
def test_gptqs_mistakes_are_named(packed, tmp_path, monkeypatch, text, options, message):
    source = tiny.add_tokenizer(packed("Llama").with_name("floats"))
    (tmp_path / "text").write_bytes(text)
    if options is None:
        monkeypatch.setattr("layoutalg.cli.calibrating.find_spec", lambda name: None)
    command = [
        "quantize",
        source,
        tmp_path / "out",
        "--method",
        "gptq",
        "--calibration",
        tmp_path / "text",
    ]
    result = CliRunner().invoke(layoutalg_app, [*map(str, command), *(options or ())])
    assert result.exit_code == 1
    assert re.search(message, result.stderr)
    assert not (tmp_path / "out").exists()

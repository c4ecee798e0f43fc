"""Quantizing a loaded model, GPTQ in memory and by the command, and what it all costs."""

import copy
import re
import shlex
import threading
from pydoc_data.topics import topics
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import layoutalg as la
from layoutalg.cli import app as layoutalg_app
from refkernels import nn
from refkernels.cli import app
from tests.refkernels.nn import tiny
from tests.refkernels.nn.tiny import distance, list_packed, logits


def encode(topic, count):
    """By `tiny`'s tokenizer."""
    characters = " ".join(topics[topic].split())[:count]
    return torch.tensor([[ord(c) - 31 for c in characters]]).clamp(0, 95)


UNSEEN = encode("compound", 200)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(topics["specialnames"], "utf-8")
    return tmp_path / "text.txt"


@pytest.mark.filterwarnings("ignore:kept .* gpt-oss holds only")
@pytest.mark.parametrize(
    "kind", ["Llama", "Qwen3Moe", "GptOss", "GPT2", "T5", "Bert", "Whisper", "ViT", "Gte"]
)
def test_a_model_is_quantized_saved_and_loaded(device, packed, tmp_path, kind):
    model, decoded = tiny.make(kind).to(device), tiny.make(kind)
    modules = list(model.modules())
    assert nn.quantize(model, "mxfp4" if kind == "GptOss" else "nvfp4") is model
    assert list(model.modules()) == modules
    for name, weight in list_packed(model).items():
        decoded.get_parameter(name).data = torch.from_numpy(weight.quantized().dequantize())
    assert distance(logits(model), logits(decoded)) < 1e-4
    model.save_pretrained(tmp_path)
    loaded = nn.from_pretrained(tmp_path, device=device)
    assert distance(logits(loaded), logits(model)) < 1e-6
    by_the_command = nn.from_pretrained(packed(kind))
    assert (
        list_packed(model).keys()
        == list_packed(loaded).keys()
        == list_packed(by_the_command).keys()
    )


def test_any_module_is_quantized_and_skip_extends_to_a_fused_group():
    layers = [
        torch.nn.Embedding(8, 32),
        torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True),
    ]
    model, ids = torch.nn.Sequential(*layers).eval(), torch.arange(8)[None]
    with torch.no_grad():
        expected = model(ids)
        assert 0 < distance(nn.quantize(model, "mxfp4", method="search")(ids), expected) < 0.1
    assert len(list_packed(model)) == 3
    assert list_packed(nn.quantize(torch.nn.Linear(32, 8))).keys() == {"weight"}
    with pytest.warns(UserWarning, match="extended --skip to .*k_proj"):
        model = nn.quantize(tiny.make("Llama"), skip="0.self_attn.q_proj")
    assert len(list_packed(model)) == 11


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["GptOss", "Llama4Text", "GPT2", "T5", "Albert", "Whisper", "ViT"])
def test_gptq_in_memory_beats_search(kind):
    original, threads = tiny.make(kind), threading.active_count()
    parts = encode("specialnames", 1200).tensor_split([100, 250, 450, 600, 800, 1000], dim=1)
    batches = [tiny.make_inputs(original, part) for part in parts]
    if kind == "Whisper":  # whose batches are short
        batches += [{"input_features": torch.randn(32, 8, 32)}]
    gptq = nn.quantize(copy.deepcopy(original).train(), calibration=iter(batches))
    search = nn.quantize(copy.deepcopy(original), method="search")
    assert gptq.training
    assert threading.active_count() <= threads + 1  # tqdm has one
    assert list_packed(gptq).keys() == list_packed(search).keys()
    errors = [distance(logits(m.eval(), UNSEEN), logits(original, UNSEEN)) for m in (gptq, search)]
    assert errors[0] < 0.92 * errors[1]


def test_a_shared_layer_learns_from_all_its_uses():
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(64, 32, bias=False)

        def forward(self, x, y):
            return self.layer(x), self.layer(y)

    model, (x, y) = Twice(), torch.randn(2, 256, 8) @ torch.randn(2, 8, 64)
    floats = model.layer.weight.detach().clone()
    nn.quantize(model, calibration=[(x, y)])
    assert max(distance(model.layer(each), each @ floats.T) for each in (x, y)) < 0.04


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["Qwen3Moe", "Llama4Text", "T5", "Albert"])
def test_gptq_learns_nothing_from_padding(kind):
    text = encode("specialnames", 256).view(4, 64)
    mask = torch.arange(64) < torch.tensor([64, 40, 50, 9])[:, None]
    models = [tiny.make(kind) for _ in range(2)]
    for model, filler in zip(models, (0, 7), strict=True):
        batch = {"input_ids": text.where(mask, filler), "attention_mask": mask.long()}
        nn.quantize(model, calibration=batch)
    assert distance(*(logits(model, UNSEEN) for model in models)) < 1e-3


def test_a_layer_that_unexpectedly_stays_in_floats_is_named():
    layers = torch.nn.Linear(32, 20), torch.nn.Linear(20, 32), torch.nn.Linear(32, 8)
    model = torch.nn.Sequential(*layers, torch.nn.Conv1d(8, 8, 1))
    with pytest.warns(UserWarning, match="kept '1.weight' in floats: not whole blocks") as seen:
        nn.quantize(model, skip="2")
    assert len(seen) == 1


def test_a_weight_that_calibration_misses_is_named():
    with pytest.warns(UserWarning, match="no inputs to 2 weights.*dt_proj"):
        nn.quantize(tiny.make("Mamba"), calibration=UNSEEN[:, :16])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "gptq"}, ValueError, "calibration batches for 'gptq'"),
        ({"method": "search", "calibration": [UNSEEN]}, ValueError, "method='search'"),
        ({"calibration": []}, ValueError, "no batches"),
        ({"calibration": "a text"}, ValueError, "not a str"),
        ({"calibration": [UNSEEN, UNSEEN + 1000]}, IndexError, "out of range"),
        ({"skip": ["absent"]}, ValueError, "'absent' matches no"),
        ({"activations": "fp8"}, ValueError, "or 'int8'"),
    ],
)
def test_a_mistake_leaves_the_model_as_it_was(options, error, message):
    model = tiny.make("Llama")
    with pytest.raises(error, match=message):
        nn.quantize(model, **options)
    assert not list_packed(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    "kind", ["Llama", "Qwen3Moe", "GptOss", "GPT2", "T5", "Qwen3", "Zamba2", "Gte"]
)
def test_the_commands_gptq_beats_search(packed, tmp_path, text, kind):
    source, tokens = packed(kind).with_name("floats"), 512 if kind == "Zamba2" else 1536
    gptq = "--method", "gptq", "--calibration", text, "--tokens", tokens
    output = tiny.quantize(source, tmp_path / "gptq", *gptq)
    assert "by gptq" in output
    assert "by search" not in output
    tiny.quantize(source, tmp_path / "search", "--method", "search")
    exact, *found = (
        torch.cat([logits(model, part) for part in UNSEEN.split(20, dim=1)])
        for folder in (source, tmp_path / "gptq", tmp_path / "search")
        for model in [nn.from_pretrained(folder, dtype="float32")]
    )
    assert distance(found[0], exact) < 0.9 * distance(found[1], exact)
    if kind == "Llama":
        q, k = (
            la.load(tmp_path / "gptq")[f"model.layers.1.self_attn.{x}_proj.weight"] for x in "qk"
        )
        assert q.tensor_scale == k.tensor_scale


def test_gptq_says_when_the_text_is_short(packed, tmp_path, text):
    text.write_text("a short text")
    options = "--method", "gptq", "--calibration", text
    output = tiny.quantize(packed("Llama").with_name("floats"), tmp_path / "out", *options)
    assert "only 12 of the 32,768 tokens" in output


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
    source = packed("Llama").with_name("floats")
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


def test_compare_gives_the_figures_of_their_definitions_and_finds_a_spoiled_layer(device):
    original, name = tiny.make("Mixtral").to(device), "model.layers.1.self_attn.o_proj"
    model = nn.quantize(copy.deepcopy(original))
    model.get_submodule(name).weight.mul_(2)
    found = nn.compare(model, original, UNSEEN)
    ours, theirs = (logits(m, UNSEEN)[0, :-1].log_softmax(-1) for m in (model, original))
    expected = [(-each[range(199), UNSEEN[0, 1:]].mean()).exp() for each in (ours, theirs)]
    expected += [(theirs.exp() * (theirs - ours)).sum(-1).mean()]
    expected += [(ours.argmax(-1) == theirs.argmax(-1)).float().mean()]
    figures = found.perplexity, found.original_perplexity, found.kl, found.agreement
    assert np.allclose(figures, expected, rtol=1e-3)
    assert next(iter(found.layers.items())) == (name, pytest.approx(1, abs=0.1))
    assert len(found.layers) == 10
    assert name in "".join(ElementTree.fromstring(found._repr_svg_()).itertext())
    with pytest.raises(ValueError, match="a quantized model, and then"):
        nn.compare(original, model, UNSEEN)
    with pytest.raises(ValueError, match="BertForMaskedLM does not predict"):
        nn.compare(tiny.make("Bert"), original, UNSEEN)


def test_the_flags_that_compare_prints_keep_the_worst_layers(packed, tmp_path, text):
    source = packed("Mixtral").with_name("floats")
    arguments = ["compare", packed("Mixtral"), source, "--text", text, "--tokens", 600]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    worst = re.findall(r"^  [\d.]+  (\S+)$", result.stdout, re.MULTILINE)[:3]
    assert any(name.endswith("experts") for name in worst)
    tiny.quantize(source, tmp_path / "q", *shlex.split(result.stdout.partition("floats: ")[2]))
    left = list_packed(nn.from_pretrained(tmp_path / "q"))
    assert left
    assert not any(name.startswith(tuple(worst)) for name in left)

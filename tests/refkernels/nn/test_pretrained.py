"""Whole models: loading and saving them, and what PyTorch's ecosystem does with them."""

import copy
import gc
import io
import json
import pickle
import re
import weakref

import accelerate
import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import layoutalg as la
from refkernels import nn
from refkernels.cli import app
from refkernels.nn import PackedWeight
from refkernels.operators import eager
from tests.refkernels.nn import tiny
from tests.refkernels.nn.tiny import TOKENS, distance, list_packed, logits
from tests.refkernels.support import weights

UP = "model.layers.0.mlp.up_proj.weight"
KINDS = "Llama Qwen3Moe GptOss Mixtral GraniteMoe Llama4Text Mamba GPT2 Zamba2 Rwkv"


@pytest.mark.parametrize("kind", KINDS.split())
def test_a_model_gives_the_logits_of_its_decoded_weights(device, packed, kind, monkeypatch):
    monkeypatch.setattr(PackedWeight, "decode", None)
    model = nn.from_pretrained(packed(kind), dtype=torch.float32, device=device)
    theirs = tiny.load_decoded(packed(kind), packed(kind).with_name("floats"))
    assert distance(logits(model), logits(theirs)) < 1e-4
    assert list(map(type, model.modules())) == list(map(type, theirs.modules()))
    assert model.num_parameters() == theirs.num_parameters()
    stored = [t for t in la.load(packed(kind)).values() if isinstance(t, la.QuantizedTensor)]
    held = sum(weight.numel() for weight in list_packed(model).values())
    assert held == sum(np.prod(q.shape) for q in stored) > 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Llama", ["--only", "_proj", "--only", "embed_tokens"]),
        ("Qwen3Moe", ["--scheme", "int4"]),
        ("GptOss", ["--scheme", "nvfp4"]),
    ],
)
def test_the_commands_other_outputs_load_and_save(packed, tmp_path, kind, options):
    source = packed(kind).with_name("floats")
    tiny.quantize(source, tmp_path / "q", *options)
    model = nn.from_pretrained(tmp_path / "q", dtype="float32")
    assert distance(logits(model), logits(tiny.load_decoded(tmp_path / "q", source))) < 1e-4
    if kind == "Llama":
        assert model.lm_head.weight is list_packed(model)["model.embed_tokens.weight"]
    model.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    assert distance(logits(nn.from_pretrained(tmp_path / "saved")), logits(model)) < 1e-6


def test_a_layer_that_transformers_cuts_stays_packed(packed):
    model, source = (
        nn.from_pretrained(packed("Gte"), dtype="float32"),
        packed("Gte").with_name("floats"),
    )
    theirs = nn.quantize(nn.from_pretrained(source, dtype="float32"))
    assert list_packed(model).keys() == list_packed(theirs).keys()
    assert distance(logits(model), logits(theirs)) < 0.2


@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_plain_transformers_loads_what_is_saved(packed, tmp_path, kind):
    model = nn.from_pretrained(packed(kind))
    for _ in range(2):
        model.save_pretrained(tmp_path)
    assert la.load(tmp_path).convention == "compressed-tensors"
    assert la.load(tmp_path).keys() == la.load(packed(kind)).keys()
    assert torch.equal(logits(nn.from_pretrained(tmp_path)), logits(model))
    pytest.importorskip("compressed_tensors")
    assert distance(logits(type(model).from_pretrained(tmp_path)), logits(model)) < 0.05


def test_a_state_that_is_passed_to_save_pretrained_is_the_one_saved(packed, tmp_path):
    model, other = (nn.from_pretrained(packed("Llama")) for _ in range(2))
    other.model.norm.weight.data.neg_()
    other.model.layers[0].mlp.down_proj.weight.zero_()
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert torch.equal(logits(nn.from_pretrained(tmp_path)), logits(other))


def test_saving_leaves_a_shared_config_alone(tmp_path):
    model = tiny.make("Qwen3Moe")
    floats, before = type(model)(model.config).eval(), model.config.to_dict()
    nn.quantize(model).save_pretrained(tmp_path / "packed")
    assert model.config.to_dict() == before
    floats.save_pretrained(tmp_path / "floats")
    assert "refkernels" not in (tmp_path / "floats" / "config.json").read_text()
    assert distance(logits(type(model).from_pretrained(tmp_path / "floats")), logits(floats)) < 1e-6
    with pytest.raises(la.CheckpointError, match="its own save_pretrained"):
        type(model).save_pretrained.__wrapped__(model, tmp_path / "unwrapped")


def test_a_model_counts_the_bytes_that_it_holds_and_frees_them_at_once(packed, request):
    nn.from_pretrained(packed("Qwen3Moe"))  # a first import can keep its caller's frames
    gc.disable()
    request.addfinalizer(gc.enable)
    model = nn.from_pretrained(packed("Qwen3Moe"))
    stored = (packed("Qwen3Moe") / "model.safetensors").stat().st_size
    assert 0.8 * stored < model.get_memory_footprint() < stored
    floats = copy.deepcopy(model).dequantize()
    assert floats.get_memory_footprint(return_buffers=False) == 2 * model.num_parameters()
    codes = weakref.ref(model.model.layers[0].self_attn.o_proj.weight.packed)
    del model
    assert codes() is None


def test_a_model_whose_layers_were_swapped_by_hand_loads_here_and_is_refused_elsewhere(tmp_path):
    model = tiny.make("Qwen3Moe")
    for name, layer in list(model.named_modules()):
        if name.endswith(("_proj", "experts")):
            kind = nn.Experts if name.endswith("experts") else nn.Linear
            model.set_submodule(name, kind.from_float(layer))
    model.save_pretrained(tmp_path)
    assert distance(logits(nn.from_pretrained(tmp_path)), logits(model)) < 1e-6
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)


def test_a_model_is_in_its_configs_dtype_and_keeps_its_state(device, packed):
    model, other = (nn.from_pretrained(packed("GptOss"), device=device) for _ in range(2))
    assert model.dtype == torch.bfloat16
    for weight in list_packed(other).values():
        weight.zero_()
    torch.save(model.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(logits(other), logits(pickle.loads(pickle.dumps(model))))
    assert {weight.dtype for weight in list_packed(other.half()).values()} == {torch.float16}


def test_a_layer_that_transformers_keeps_in_float32_does_not_overflow(tmp_path):
    model = tiny.make("T5")
    for name, weight in model.named_parameters():
        weight.data *= 1e5 if name.endswith(".wo.weight") else 1
    nn.quantize(model).save_pretrained(tmp_path)
    assert distance(logits(nn.from_pretrained(tmp_path, dtype="float16")), logits(model)) < 0.02


@pytest.mark.parametrize("kind", ["Llama", "Qwen3Moe"])
def test_an_offloaded_model_gives_the_same_logits(packed, tmp_path, kind):
    def load(**options):
        return nn.from_pretrained(packed(kind), dtype="float32", **options)

    parts = ["embed_tokens", "layers.0", "norm", "rotary_emb"]
    places = dict.fromkeys(["lm_head", *(f"model.{part}" for part in parts)], "cpu")
    for model in (
        accelerate.disk_offload(load(), tmp_path / "a", "cpu", offload_buffers=True),
        accelerate.cpu_offload(load(), "cpu"),
        load(device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "b"),
    ):
        assert distance(logits(model), logits(load())) < 1e-4


def test_transformers_own_options_apply(packed):
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "device_map": "auto"}
    model, report = nn.from_pretrained(packed("Llama"), output_loading_info=True, **options)
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    assert not report["missing_keys"]
    assert nn.from_pretrained(packed("Llama").parent, subfolder="packed").config.rms_norm_eps < 0.5
    with pytest.raises(TypeError, match="unheard_of"):
        nn.from_pretrained(packed("Llama"), unheard_of=1)


def test_a_models_custom_code_is_never_run(packed, tmp_path):
    model = la.load(packed("Llama"))
    custom = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    la.save(tmp_path, dict(model), "compressed-tensors", config=model.config | custom)
    (tmp_path / "own.py").write_text("raise SystemExit")
    assert type(nn.from_pretrained(tmp_path, trust_remote_code=True)).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_small_adapter_is_trained_and_merged(packed, tmp_path, safe_merge):
    """Its change is a tenth of a step between codes, which rounding to nearest would undo."""
    peft = pytest.importorskip("peft")
    model = nn.from_pretrained(packed("Llama"), dtype="float32")
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["o_proj", "v_proj"]))
    learned = [weight for weight in model.parameters() if weight.requires_grad]
    before = model(TOKENS, labels=TOKENS).loss
    before.backward()
    torch.optim.Adam(learned, lr=0.015).step()
    adapted = model(TOKENS, labels=TOKENS).loss
    model.merge_and_unload(safe_merge=safe_merge).save_pretrained(tmp_path)
    merged = nn.from_pretrained(tmp_path)
    assert (len(list_packed(merged)), la.load(tmp_path).convention) == (14, "compressed-tensors")
    assert before - merged(TOKENS, labels=TOKENS).loss > 0.7 * (before - adapted) > 0.3


def test_pefts_modules_to_save_are_trained_and_reloaded(packed, tmp_path, recwarn):
    peft = pytest.importorskip("peft")
    model, base = (nn.from_pretrained(packed("Llama"), dtype="float32") for _ in range(2))
    assert not [each for each in recwarn if "packed weight" in str(each.message)]
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["down_proj"])
    model = peft.get_peft_model(model, config)
    learned, before = [w for n, w in model.named_parameters() if "to_save" in n], logits(model)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.Adam(learned).step()
    assert distance(logits(model), before) > 0.01
    assert len(list_packed(model)) == 14
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


@pytest.mark.filterwarnings("ignore:packed weights that need gradients")
@pytest.mark.parametrize("kind", ["Qwen3Moe", "GptOss"])
def test_a_whole_model_that_is_asked_for_gradients_is_trained_and_saved(packed, tmp_path, kind):
    model = nn.from_pretrained(packed(kind), dtype="float32")
    before = logits(model)
    assert distance(logits(model.requires_grad_()), before) < 1e-4
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.ndim > 1)
    model.save_pretrained(tmp_path)
    assert distance(logits(type(model).from_pretrained(tmp_path)), before) < 1e-4


def test_an_adapter_on_a_stack_of_experts_is_trained(packed):
    peft = pytest.importorskip("peft")
    model = nn.from_pretrained(packed("Qwen3Moe"), dtype="float32")
    stacks = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    gradients = []
    for each in (copy.deepcopy(model).dequantize(), model):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(each, peft.LoraConfig(init_lora_weights=False, **stacks))
        learned = [weight for name, weight in adapted.named_parameters() if "lora" in name]
        gradients.append(torch.autograd.grad(adapted(TOKENS, labels=TOKENS).loss, learned))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_fused_group_with_several_tensor_scales_is_saved_in_our_own_convention(packed, tmp_path):
    model = nn.from_pretrained(packed("Llama"))
    model.get_parameter(UP).mul_(3)
    with pytest.warns(UserWarning, match="only refkernels loads"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(nn.from_pretrained(tmp_path)), logits(model))


def test_dequantize_gives_a_model_of_floats(packed, tmp_path):
    model = nn.from_pretrained(packed("Qwen3Moe"), dtype="float32")
    expected = logits(model)
    model.dequantize().save_pretrained(tmp_path)
    assert not list_packed(model)
    assert distance(logits(model), expected) < 1e-4
    assert distance(logits(type(model).from_pretrained(tmp_path)), expected) < 1e-4


def test_int8_activations_and_the_16_bit_head_run_on_our_kernels(packed, monkeypatch):
    exact, rounded = (
        logits(nn.from_pretrained(packed("Qwen3Moe"), dtype="float32", activations=each))
        for each in (None, "int8")
    )
    assert 1e-4 < distance(rounded, exact) < 0.1
    head, x = nn.from_pretrained(packed("Llama")).lm_head, torch.randn(2, 96).bfloat16()
    expected = torch.nn.functional.linear(x, head.weight)
    assert head(x).requires_grad
    monkeypatch.setattr(torch.nn.functional, "linear", None)
    with torch.no_grad():
        torch.testing.assert_close(head(x), expected)
    assert any(
        head.weight.data_ptr() in key[0] for key in eager.calls.shortcuts if type(key[0]) is tuple
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["Qwen3Moe", "GPT2"])
def test_a_whole_model_compiles_and_exports(device, packed, kind):
    model = nn.from_pretrained(packed(kind), dtype="float32", device=device)
    tokens, options = TOKENS.to(device), {"use_cache": False}
    backend = "inductor" if device == "cuda" else "aot_eager"
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend=backend)
        exported = torch.export.export(model, (tokens,), options).module()
        for each in (compiled, exported):
            assert distance(each(tokens, **options).logits.cpu(), logits(model)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("kind", ["Llama", "Qwen3Moe"])
def test_a_moved_model_runs_in_a_cuda_graph(device, packed, kind):
    on_cpu = nn.from_pretrained(packed(kind), dtype="float32")
    model = copy.deepcopy(on_cpu).to(device, torch.bfloat16)
    assert {weight.quantized().tile for weight in list_packed(model).values()} == {(128, 8)}
    assert distance(logits(model), logits(on_cpu)) < 0.2
    tokens, graph = TOKENS.to(device), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(tokens, use_cache=False)
        with torch.cuda.graph(graph):
            found = model(tokens, use_cache=False).logits
    tokens += 20
    graph.replay()
    # While a graph is captured, transformers passes a mask, and so gets another attention kernel.
    assert distance(found.float().cpu(), logits(model, TOKENS + 20)) < 0.2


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
        tiny.rewrite(source, tmp_path / "m", tensors), dtype="float32"
    ).lm_head
    assert np.array_equal(head.weight.detach(), tensors["lm_head.weight"].astype(np.float32))
    assert head.weight_scale == 2


def test_a_tied_head_is_shared_and_a_quantized_one_is_its_own(packed, tmp_path):
    assert nn.from_pretrained(packed("Llama")).get_parameter(UP).dtype == torch.bfloat16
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


def test_experts_on_the_cpu_round_as_transformers_own_do():
    """MXFP4's values are exact in bfloat16, so only the order of a sum differs."""
    model = nn.quantize(tiny.make("Mixtral", torch.bfloat16), "mxfp4")
    decoded = tiny.make("Mixtral", torch.bfloat16)
    decoded.load_state_dict(model.state_dict())
    x = torch.randn(1, 32, 64).bfloat16()
    with torch.no_grad():
        ours, theirs = (each.model.layers[0].mlp(x) for each in (model, decoded))
    assert (ours == theirs).float().mean() > 0.9


def test_an_fp8_layer_gets_its_scale(packed, tmp_path):
    source = packed("Llama").with_name("floats")
    tensors = dict(la.load(source))
    codes = (tensors[UP].astype(np.float32) * 64).astype(ml_dtypes.float8_e4m3fn)
    scale = np.linspace(1, 2, 96, dtype=np.float32)[:, None] / 64
    folder = tiny.rewrite(source, tmp_path / "m", tensors | {UP: codes, f"{UP}_scale": scale})
    found = nn.from_pretrained(folder, dtype="float32").get_parameter(UP)
    assert np.array_equal(found.detach(), codes.astype(np.float32) * scale)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.extra.weight": weights(8, 16)}, "'model.extra.weight' fits no module"),
        ({"model.norm.weight": np.ones(5, np.float32)}, r"norm.weight' the shape \(5,\)"),
        ({UP: weights(96, 64)}, rf"{UP}' the shape \(96, 64\), and config.json \(96, 96\)"),
        ({UP: None}, f"lacks '{UP}'"),
        ({UP.replace("weight", "bias"): None}, "lacks 'model.layers.0.mlp.up_proj.bias'"),
        ({UP: np.ones((96, 96), np.int8)}, f"'{UP}'.*int8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(packed, tmp_path, changes, message):
    model = la.load(packed("Llama"))
    tensors = {name: t for name, t in (dict(model) | changes).items() if t is not None}
    la.save(tmp_path, tensors, "layoutalg", config=model.config)
    with pytest.raises(la.CheckpointError, match=message):
        nn.from_pretrained(tmp_path)


def test_generate_streams_the_greedy_answer_and_its_rate(packed):
    folder = packed("Llama")
    options = ["--max-tokens", "6", "--dtype", "float32", "--device", "cpu"]
    result = CliRunner().invoke(app, ["generate", str(folder), "Hi", *options])
    prompt = torch.tensor([[ord(c) - 31 for c in "Hi"]])
    answer = nn.from_pretrained(folder, dtype="float32").generate(prompt, max_new_tokens=6)[0, 2:]
    assert result.stdout == "".join(chr(31 + t) if t else "\\x1b" for t in answer.tolist()) + "\n"
    assert re.search(r"6 tokens on cpu: .* then [\d.]+ tokens a second", result.stderr)

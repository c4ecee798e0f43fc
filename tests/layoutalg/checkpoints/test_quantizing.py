"""The layers that `quantize` chooses, and the form in which readers get them."""

import numpy as np
import pytest

import layoutalg as la
from layoutalg.checkpoints.config.architectures import FUSED
from layoutalg.checkpoints.quantizing.layers import choose_layers
from tests.layoutalg.checkpoints.files import BF16, Weight, f32, floats, succeed, write_model

CT = "compressed-tensors"
ATTENTION = [f"h.0.attn.{x}_proj.weight" for x in "qkvo"]
EXPERTS = [f"h.0.experts.{e}.{x}_proj.weight" for e in "01" for x in ("gate", "up", "down")]
STACKS = {"h.experts.gate_up_proj": (2, 128, 32), "h.experts.down_proj": (2, 32, 64)}


def choose(shapes, **options):
    return choose_layers(shapes, {}, la.Scheme.named("nvfp4"), **options)


def quantize(tmp_path, tensors, *options, **config):
    source = write_model(tmp_path / "m", tensors, config)
    result = succeed("quantize", source, tmp_path / "out", "--overwrite", *options)
    assert not result.stderr
    return la.load(tmp_path / "out"), result.stdout


def is_refused_by_transformers(found):
    fields = found.config["quantization_config"]
    return "quant_method" not in fields or "global_compression_ratio" in fields


def assert_close(q, exact):
    assert la.error_report(exact, q).relative_error < 0.13


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({"skip": ["v_proj"]}, [ATTENTION[3], *EXPERTS]),
        ({"skip": ["down_proj"]}, ATTENTION),
        ({"skip": ["experts.1."]}, ATTENTION),
        ({"only": ["k_proj"]}, ATTENTION[:3]),
        ({"only": ["experts.1.up"]}, EXPERTS),
        ({"only": ["attn"], "skip": ["q_proj"]}, ATTENTION[3:]),
    ],
)
def test_patterns_extend_to_fused_groups_and_to_all_of_a_layers_experts(options, chosen):
    choice = choose(dict.fromkeys(ATTENTION + EXPERTS, (16, 32)), **options)
    assert list(choice.axes) == chosen
    assert [note.startswith("extended --") for note in choice.notes] == [True]


def test_experts_stay_whole_if_one_matrix_cannot_be_quantized():
    shapes = dict.fromkeys(ATTENTION + EXPERTS, (16, 32)) | {EXPERTS[2]: (32, 24)}
    assert list(choose(shapes).axes) == ATTENTION
    assert list(choose(STACKS | {"a.weight": (4, 16)}, skip=["down"]).axes) == ["a.weight"]


@pytest.mark.parametrize("name", ["gate", "gate.wg", "router", "router.layer", "moe_router.fc"])
def test_a_router_stays_floats_unless_it_is_named(name):
    shapes = dict.fromkeys((f"mlp.{name}.weight", "mlp.gate_proj.weight"), (16, 32))
    for options in ({}, {"only": ["mlp"]}):
        assert choose(shapes, **options).kept == {f"mlp.{name}.weight": "a router"}
    assert not choose(shapes, only=[name, "gate_proj"]).kept


@pytest.mark.parametrize("name", ["decoder.mask_tokens", "m.queries_features", "model.query"])
def test_an_embedding_under_an_unusual_name_stays_floats(name):
    shapes = dict.fromkeys((f"{name}.weight", "attention.query.weight"), (16, 32))
    assert choose(shapes).kept == {f"{name}.weight": "an embedding"}


def test_a_weight_is_kept_if_it_could_not_be_read_back(tmp_path):
    tensors = {"a.weight": floats(4, 16), "a.scale": f32(2), "b.weight": floats(4, 16)}
    found, said = quantize(tmp_path, tensors)
    assert "kept a.weight: beside a tensor" in said
    assert dict(found).keys() == tensors.keys()


def test_every_fused_group_shares_a_tensor_scale(tmp_path):
    groups = [[f"h.{i}.{n}.weight" for n in (*row.split(), "out")] for i, row in enumerate(FUSED)]
    tensors = {name: floats(4, 16, size=j + 1) for g in groups for j, name in enumerate(g)}
    found, _ = quantize(tmp_path, tensors)
    for group in groups:
        *fused, alone = (found[name].tensor_scale.item() for name in group)
        assert len(set(fused)) == 1
        assert alone not in fused


@pytest.mark.parametrize(
    ("size", "is_one"), [(0.1, True), (0.02, True), (0.005, False), (1e4, False)]
)
def test_experts_take_a_tensor_scale_of_one_or_transformers_refuses_them(tmp_path, size, is_one):
    tensors = dict.fromkeys(EXPERTS, floats(128, 128, size=size))
    found, said = quantize(tmp_path, tensors)
    assert {found[name].tensor_scale.item() == 1 for name in EXPERTS} == {is_one}
    assert is_refused_by_transformers(found) != is_one
    assert ("%" in said, "makes it refuse" in said) == (True, not is_one)
    weight = tensors[EXPERTS[0]]
    own, taken = (la.error_report(weight, q) for q in (la.quantize(weight), found[EXPERTS[0]]))
    assert taken.relative_error <= 1.1 * own.relative_error


def test_a_mixture_decodes_to_bfloat16_exactly_and_at_no_cost(tmp_path):
    weight = floats(128, 128, size=0.02)
    found, _ = quantize(tmp_path, dict.fromkeys(ATTENTION + EXPERTS, weight))
    own = la.error_report(weight, la.quantize(weight)).relative_error
    for name in ATTENTION:
        values = found[name].dequantize()
        assert (values.astype(BF16) == values).all()
        assert la.error_report(weight, found[name]).relative_error < 1.02 * own


def test_small_block_scales_are_not_left_to_float16(tmp_path):
    tensors = dict.fromkeys(EXPERTS, floats(128, 128, size=0.02))
    found, said = quantize(tmp_path, tensors, dtype="float16")
    assert (found.config["dtype"], "vLLM zeroes" in said) == ("bfloat16", True)
    assert (
        quantize(tmp_path, tensors, "--to", "modelopt", dtype="float16")[0].config["dtype"]
        == "float16"
    )


def test_converted_experts_with_tensor_scales_are_refused_by_transformers(tmp_path):
    source = write_model(tmp_path / "m", Weight(4, 32).modelopt("h.experts.0.w2", 2))
    with pytest.warns(UserWarning, match="makes it refuse"):
        la.save(tmp_path / "out", la.load(source), CT)
    assert is_refused_by_transformers(la.load(tmp_path / "out"))


def test_the_config_for_transformers(tmp_path):
    tensors = dict.fromkeys(ATTENTION, floats(4, 32))
    found, _ = quantize(tmp_path, tensors)
    assert found.config["quantization_config"]["dequantize"] is True
    assert not is_refused_by_transformers(found)
    for scheme in ("int4", "int8"):
        assert is_refused_by_transformers(quantize(tmp_path, tensors, "--scheme", scheme)[0])


@pytest.mark.parametrize(
    ("kind", "options", "scheme", "convention"),
    [
        ("gpt_oss", [], "mxfp4", "gpt-oss"),
        ("gpt_oss", ["--scheme", "nvfp4"], "nvfp4", "modelopt"),
        ("gpt_oss", ["--scheme", "int4"], "int4", "layoutalg"),
        ("unknown", [], "nvfp4", "modelopt"),
        ("unknown", ["--scheme", "mxfp4"], "mxfp4", "layoutalg"),
    ],
)
def test_stacks_of_experts_are_quantized(tmp_path, kind, options, scheme, convention):
    stacks = {name: floats(*shape) for name, shape in STACKS.items()}
    tensors = {name: w.mT if kind == "gpt_oss" else w for name, w in stacks.items()}
    others = {"h.experts.down_proj_bias": floats(2, 32), "h.o_proj.weight": floats(4, 32)}
    found, _ = quantize(tmp_path, tensors | others, *options, model_type=kind)
    assert found.convention == convention
    for name, exact in stacks.items():
        assert (found[name].scheme.name, found[name].axis) == (scheme, 2)
        assert_close(found[name], exact)


def test_a_stack_stays_floats_in_a_named_convention_that_cannot_hold_it(tmp_path):
    tensors = {
        "h.block_sparse_moe.input_linear.weight": floats(2, 4, 32),
        "a.weight": floats(4, 32),
    }
    assert "2 of 2" in quantize(tmp_path, tensors, model_type="granitemoe")[1]
    assert (
        "input_linear.weight: compressed-tensors holds only"
        in quantize(tmp_path, tensors, "--to", CT)[1]
    )


@pytest.mark.parametrize("kind", ["llama4_text", "qwen3_5_moe_text"])
def test_stacks_are_split_for_the_models_that_take_them_so(tmp_path, kind):
    stacks = {name: floats(*shape) for name, shape in STACKS.items()}
    tensors = {name: w.mT if kind == "llama4_text" else w for name, w in stacks.items()}
    tensors["a.weight"], up = floats(4, 32), stacks["h.experts.gate_up_proj"][1, 64:]
    found, _ = quantize(tmp_path, tensors, text_config={"model_type": kind})
    assert (len(found), found.convention, is_refused_by_transformers(found)) == (7, CT, False)
    assert_close(found["h.experts.1.up_proj.weight"], up)
    found, _ = quantize(tmp_path, tensors, "--skip", "experts", model_type=kind)
    if kind == "llama4_text":
        np.testing.assert_array_equal(found["h.experts.1.up_proj.weight"], up, strict=True)
    else:
        assert {*found} == {*tensors}


def test_layers_that_transformers_would_split_are_split(tmp_path):
    tensors = {
        "h.attention.qkv_proj.weight": floats(12, 32),
        "h.attention.qkv_proj.bias": floats(12),
    }
    found, _ = quantize(tmp_path, tensors, model_type="gte")
    assert_close(found["h.self_attn.k_proj.weight"], floats(12, 32)[4:8])
    assert (len(found), found["h.self_attn.v_proj.bias"].tolist()) == (6, floats(12)[8:].tolist())


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "int4"])
def test_gpt_2s_layers_keep_their_shape_and_are_quantized_along_k(tmp_path, scheme):
    tensors = {"h.0.attn.c_attn.weight": floats(32, 96), "h.0.attn.c_proj.weight": floats(32, 32)}
    found, _ = quantize(tmp_path, tensors, "--scheme", scheme, model_type="gpt2")
    for name, exact in tensors.items():
        expected = la.quantize(exact, scheme, axis=0)
        assert (found[name].axis, found[name].shape) == (0, exact.shape)
        np.testing.assert_allclose(found[name].dequantize(), expected.dequantize(), rtol=3e-7)

"""No convention is guessed, and no scale is passed over in silence."""

import json
import warnings

import numpy as np
import pytest

import layoutalg as la
from layoutalg.checkpoints.inspection import inspect
from tests.layoutalg.checkpoints.files import (
    BF16,
    E4M3,
    E8M0,
    Weight,
    f32,
    floats,
    run,
    write,
    write_model,
    write_shards,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
SIGNS = {
    "config": {"config": {"quantization_config": MODELOPT}},
    "own file": {"hf_quant_config__json": {"quantization": {"quant_algo": "NVFP4"}}},
    "header": {"metadata": {"quantization_config": json.dumps(MODELOPT)}},
    "list": {"metadata": {"_quantization_metadata": "{}"}},
}
SIGNS["header and list"] = {"metadata": SIGNS["header"]["metadata"] | SIGNS["list"]["metadata"]}
SIGNS["config and list"] = SIGNS["config"] | SIGNS["list"]


def stored_as(convention, w):
    tensors = w.modelopt("a")
    if convention != "modelopt":
        tensors["a.weight_scale"] = w.swizzled().reshape(-1, -(-w.bytes.shape[1] // 4) * 4)
    if convention == "comfy-kitchen":
        tensors["a.weight"] = w.packed << 4 | w.packed >> 4
    return tensors


@pytest.mark.parametrize(
    ("convention", "n", "signs", "choices"),
    [
        ("modelopt", 128, "config", None),
        ("modelopt", 128, "own file", None),
        ("modelopt", 48, "header and list", None),
        ("modelopt", 48, "config and list", None),
        ("modelopt", 128, "header and list", "'modelopt' or 'modelopt-swizzled'"),
        ("modelopt", 48, "list", "marked as comfy-kitchen.*'modelopt'"),
        ("modelopt-swizzled", 48, "header", None),
        ("modelopt-swizzled", 48, "own file", None),
        ("modelopt-swizzled", 128, "header", "'modelopt' or 'modelopt-swizzled'"),
        ("comfy-kitchen", 128, "list", None),
        ("comfy-kitchen", 128, "config and list", "'comfy-kitchen' or 'modelopt' or 'modelopt-sw"),
    ],
)
def test_look_alikes_are_right_or_refused(tmp_path, convention, n, signs, choices):
    w = Weight(n, 64)
    write_model(tmp_path, stored_as(convention, w), **SIGNS[signs])
    if choices:
        with pytest.raises(la.CheckpointError, match=choices):
            la.load(tmp_path)
    found = la.load(tmp_path, convention if choices else None)
    assert found.convention == convention
    assert (found["a.weight"].dequantize() == w.values(0.3)).all()


def test_one_layers_shape_decides_for_the_file(tmp_path):
    w = Weight(128, 64)
    write_model(tmp_path, w.modelopt("a") | Weight(8, 32).modelopt("b"), **SIGNS["header"])
    assert (la.load(tmp_path)["a.weight"].dequantize() == w.values(0.3)).all()


def test_what_is_saved_needs_no_naming(tmp_path):
    w, path = Weight(128, 64), tmp_path / "a.safetensors"
    header = SIGNS["header and list"]["metadata"] | {"config": "the model's own"}
    write(path, stored_as("modelopt-swizzled", w), header)
    la.save(path, la.load(path, "modelopt-swizzled"))
    assert (la.load(path)["a.weight"].dequantize() == w.values(0.3)).all()
    assert b"the model's own" in path.read_bytes()


def anomalies(path):
    return str([row["anomalies"] for row in inspect(la.load(path))["tensors"]])


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, 1) for name in ("weight_scale_3", "global_scale", "scale", "weight.scales", "sf")),
        ("weight_quantizer._double_scale", 1),
        *((name, 1) for name in ("quant.scale", "scales.0", "weight_factor", "exponent_bias")),
        ("input_scale", 32),
        ("act_scales", 32),
        ("biases", 4),
    ],
)
def test_a_weight_with_one_more_scale_is_not_handed_out(tmp_path, name, size):
    tensors = Weight(4, 32).modelopt("a") | Weight(4, 16).modelopt("b")
    folder = write_model(tmp_path / "m", tensors | {f"a.{name}": np.ones(size, "f4")})
    found = la.load(folder)
    assert found["b.weight"].shape == (4, 16)
    with pytest.raises(la.CheckpointError, match=f"'a.{name}' beside it may be a scale"):
        found["a.weight"]
    assert f"a.{name}" in anomalies(folder)
    for convention in ("compressed-tensors", "layoutalg"):
        assert f"a.{name}" in run("convert", folder, tmp_path / "out", "--to", convention).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        ({"a.weight": np.ones((4, 16), E4M3)}, "a.alpha"),
        ({"a.weight": np.ones((4, 16), E4M3)}, "a_scale"),
        ({"a.weight": np.ones((4, 16), "u1")}, "a.gs"),
        ({"a.weight": floats(4, 16)}, "a.weight_fake_quant.scale"),
        ({"a.qweight": np.ones(32, "i8")}, "a.scales"),
    ],
)
def test_a_scale_is_named_wherever_it_lies(tmp_path, layer, name):
    write_model(tmp_path, layer | {name: f32(2)})
    with pytest.raises((UserWarning, la.CheckpointError), match=f"'{name}'"):
        la.load(tmp_path)[min(layer)]


@pytest.mark.parametrize(
    "name",
    [
        *("scales.h.up", "scales.h.up.weight", "weight_scale_inv/h/up", "quant.amax.h.up"),
        *("state.dequant_scales.h.up", "h.scale_table.up"),
        *("h.scales.up", "h.scale_up", "global_scale_h_up", "h.up_scale", "h.up.gs"),
        *("h.up.alpha", "h.up_alpha", "alpha.h.up", "h.up.inner.scale", "h.up.c"),
    ],
)
def test_a_scale_is_named_however_it_is_spelt(tmp_path, name):
    layers = Weight(4, 32).modelopt("h.up"), {"h.up.weight": np.ones((4, 32), E4M3)}
    for layer in layers:
        write_model(tmp_path, layer | {name: f32([[2]]), "up.weight": floats(4, 32)})
        with pytest.raises((UserWarning, la.CheckpointError), match=f"'{name}'"):
            la.load(tmp_path)["h.up.weight"]
        assert la.load(tmp_path)["up.weight"].shape == (4, 32)
    write_model(tmp_path, {"h.up.weight": floats(4, 32), name: f32(2)})
    rows = {row["name"]: row["anomalies"] for row in inspect(la.load(tmp_path))["tensors"]}
    assert [f"'{name}' beside it" in said for said in rows["h.up.weight"]] == [True]


def test_scales_that_are_filed_apart(tmp_path):
    tensors = Weight(4, 32).modelopt("a") | {"b.weight": floats(4, 32), "up": floats(2, 4, 32)}
    names = "input_scale.a", "scales.b", "scales.gone", "up_alpha"
    found = la.load(write_model(tmp_path, tensors | dict.fromkeys(names, f32(2))))
    assert found["a.weight"].shape == (4, 32)
    with pytest.warns(UserWarning, match="'scales.b' beside it"):
        found["b.weight"]
    assert "no weight is beside it" in anomalies(tmp_path)
    assert "'up_alpha' beside it" in anomalies(tmp_path)


def test_a_float_models_own_parameters_load_in_silence(tmp_path):
    matrices = "q.weight q.lora_A q.lora_B.weight head.weight scale_head.weight mixer.A_log "
    matrices += "conv.weight s1.conv.weight multi_scale.conv.weight att.w1 att.r_k gate.weight"
    matrices += " scale.conv.weight"
    vectors = "q.bias q.alpha q_norm.weight q_norm.alpha ls1.gamma layer_scale_1 sinks mixer.D "
    vectors += "mixer.dt_bias att.time_decay gate.e_score_correction_bias gate_scale scale_q"
    tensors = dict.fromkeys(matrices.split(), floats(4, 16))
    tensors |= dict.fromkeys(vectors.split(), floats(4))
    assert dict(la.load(write_model(tmp_path, tensors))).keys() == tensors.keys()


def test_mxfp4_with_a_tensor_scale(tmp_path):
    w = Weight(4, 32, block=32)
    write_model(tmp_path, w.compressed("a") | {"a.weight_scale": w.bytes})
    with pytest.raises(la.CheckpointError, match="weight_global_scale' beside it"):
        la.load(tmp_path)["a.weight"]


def test_the_scales_of_activations_and_of_norms_raise_no_doubt(tmp_path):
    names = "a.input_scale a.k_scale a.bias a.input_quantizer._amax norm.scale logit_scale"
    tensors = dict.fromkeys(names.split(), f32(1)) | {"projection": floats(4, 4)}
    tensors |= {"head.weight": floats(4, 4), "head.logit_scale": floats(4), "a.norm.scale": f32(1)}
    tensors |= {"position_ids": np.ones((1, 8), "i4"), "mask": np.ones((8, 8), "u1")}
    write_model(tmp_path, Weight(4, 32).modelopt("a") | tensors)
    assert len(dict(la.load(tmp_path))) == len(tensors) + 1
    assert "'" not in anomalies(tmp_path)


@pytest.mark.parametrize(
    "layer",
    [
        {"weight": ("u4", 8), "scales": (BF16, 1), "biases": (BF16, 1)},  # MLX's integers
        {"weight": ("u4", 16), "scales": ("u1", 2)},  # MLX's MXFP8
        {"weight": ("u1", 48), "weight_scale": ("u1", 2)},  # Quark's MXFP6
        {"weight": ("u1", 1), "weight.absmax": ("f4", 1)},  # bitsandbytes
        {"weight": ("i1", 32), "weight_scale_inv": ("f4", 2)},  # int4 in signed bytes
        {"weight": (E4M3, 64), "dequant_scaling": ("f4", 1)},
    ],
)
def test_codes_in_a_format_that_is_not_read(tmp_path, layer):
    tensors = {f"a.{name}": np.ones((4, k), kind) for name, (kind, k) in layer.items()}
    found = la.load(write_model(tmp_path / "m", tensors))
    with pytest.raises(la.CheckpointError, match="in a format that is not read"):
        found["a.weight"]
    assert found.stored("a.weight").shape == tensors["a.weight"].shape
    assert all(name in anomalies(tmp_path / "m") for name in list(tensors)[1:])
    assert "quantized already" in run("quantize", tmp_path / "m", tmp_path / "out").stderr


@pytest.mark.parametrize(
    ("kind", "name", "scale"),
    [(E4M3, "scale", E8M0), (E4M3, "weight_scale_inv", "f4"), ("i1", "weight_scale", BF16)],
)
def test_an_8_bit_layer_is_known_and_says_that_it_is_not_decoded(tmp_path, kind, name, scale):
    write_model(tmp_path, {"a.weight": np.ones((4, 64), kind), f"a.{name}": np.ones((1, 1), scale)})
    row = next(row for row in inspect(la.load(tmp_path))["tensors"] if row["quantized"])
    assert (row["name"], row["unapplied"], row["anomalies"]) == ("a.weight", [f"a.{name}"], [])
    assert f"not decoded, such as a.weight with a.{name}" in run("inspect", tmp_path).stdout
    with pytest.warns(UserWarning, match=f"'a.{name}' is not applied"):
        assert la.load(tmp_path)["a.weight"].dtype == kind


def test_floats_with_a_scale_and_parts_on_their_own_are_reported(tmp_path):
    tensors = {"a.weight": floats(4, 16), "a.scale": f32(2), "b.weight": floats(4, 16)}
    tensors |= {"codes": np.ones((4, 8), "u1"), "lost.weight_scale": f32(2)}
    folder = write_model(tmp_path / "m", tensors)
    for said in ("'a.scale' beside it", "may be packed codes", "no weight is beside it"):
        assert said in anomalies(folder)
    with pytest.warns(UserWarning, match="may not be the weight's values"):
        la.load(folder)["a.weight"]
    with warnings.catch_warnings(action="default"):
        assert "kept a.weight: beside a scale" in run("quantize", folder, tmp_path / "out").stdout


def test_a_lone_shard_says_that_a_scale_is_in_another(tmp_path):
    write_shards(tmp_path, {"a.weight": np.ones((4, 16), E4M3)}, {"a.weight_scale_inv": f32(2)})
    with pytest.warns(UserWarning, match="'a.weight_scale_inv' is in another shard"):
        la.load(tmp_path / "model-00001-of-00002.safetensors")["a.weight"]

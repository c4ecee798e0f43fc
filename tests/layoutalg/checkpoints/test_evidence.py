"""No convention is guessed, and no scale is passed over in silence."""

import json

import numpy as np
import pytest

import layoutalg as la
from layoutalg.checkpoints.read.inspection import inspect
from tests.layoutalg.checkpoints.files import (
    BF16,
    E4M3,
    E8M0,
    Weight,
    f32,
    floats,
    run,
    succeed,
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
    with pytest.warns(UserWarning, match="left behind the header's quantization_config"):
        la.save(path, la.load(path, "modelopt-swizzled"), overwrite=True)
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
        ({"norm1.linear.weight": np.ones((4, 16), E4M3)}, "norm1.linear.step"),
        ({"a_proj.weight": np.ones((4, 16), E4M3)}, "scales.a_proj.weight"),
        ({"a.weight": np.ones((4, 16), "u1")}, "a.gs"),
        ({"a.weight": floats(4, 16)}, "a.weight_scale_inv"),
        ({"a.qweight": np.ones(32, "i8")}, "a.scales"),
    ],
)
def test_a_scale_is_named_wherever_it_lies(tmp_path, layer, name):
    write_model(tmp_path, layer | {name: f32(2)})
    with pytest.raises(la.CheckpointError, match=f"'{name}'"):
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
        with pytest.raises(la.CheckpointError, match=f"'{name}'"):
            la.load(tmp_path)["h.up.weight"]
        assert la.load(tmp_path)["up.weight"].shape == (4, 32)
    write_model(tmp_path, {"h.up.weight": floats(4, 32), name: f32(2)})
    assert (la.load(tmp_path)["h.up.weight"] == floats(4, 32)).all()  # floats need no scale


def test_a_scale_of_activations_that_is_filed_apart(tmp_path):
    found = la.load(write_model(tmp_path, Weight(4, 32).modelopt("a") | {"input_scale.a": f32(2)}))
    assert found["a.weight"].shape == (4, 32)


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
        {"weight": (E4M3, 64), "weight_scale": (E8M0, 2)},  # MXFP8, which may be swizzled
        {"weight": (E4M3, 96), "weight_scale": ("f4", 2)},  # blocks of 48, or of 64
        {"weight": (E4M3, 64), "weight_scale": ("f4", 1), "scale": ("f4", 1)},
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
    assert run("inspect", tmp_path / "m").exit_code == 1
    assert "cannot read 'a.weight'" in run("quantize", tmp_path / "m", tmp_path / "out").stderr


@pytest.mark.parametrize(
    ("kind", "shape", "name", "scale", "grid", "block", "method"),
    [
        (E4M3, (4, 64), "weight_scale", "f4", (), (4, 64), None),
        (E4M3, (4, 4), "weight_scale", "f4", (4,), (1, 4), None),
        (E4M3, (4, 64), "scale_weight", "f4", (1,), (4, 64), None),
        (E4M3, (576, 256), "weight_scale_inv", "f4", (5, 2), (128, 128), None),
        (E4M3, (192, 128), "weight_scale_inv", "f4", (2, 1), (128, 128), "fp8"),
        (E4M3, (192, 128), "weight_scale", "f4", (2, 1, 1, 1), (128, 128), None),
        (E4M3, (256, 128), "scale", E8M0, (2, 1), (128, 128), None),
        (E4M3, (4, 64), "weight_scale", E8M0, (4, 2), (1, 32), "compressed-tensors"),
        (E4M3, (3, 4, 8), "weight_scale", BF16, (3,), (1, 4, 8), None),
        ("i1", (4, 64), "weight_scale", BF16, (4, 1), (1, 64), None),
        ("i1", (4, 64), "weight_scale", BF16, (4, 2), (1, 32), "compressed-tensors"),
    ],
)
def test_an_8_bit_layer_is_decoded(tmp_path, kind, shape, name, scale, grid, block, method):
    codes = floats(*shape, size=20).astype(kind)
    steps = (2.0 ** (np.arange(np.prod(grid)) % 7 - 3)).reshape(grid).astype(scale)
    fields = {"quant_method": method} | ({"weight_block_size": block} if method == "fp8" else {})
    config = {"quantization_config": fields} if method else {}
    folder = write_model(tmp_path / "m", {"a.weight": codes, f"a.{name}": steps}, config)
    by_block = steps.astype("f4").reshape(-(-np.array(shape) // block))
    at = tuple(index // run for index, run in zip(np.indices(shape), block, strict=True))
    la.save(tmp_path / "copy", la.load(folder), "layoutalg")
    for found in map(la.load, (folder, tmp_path / "copy")):
        assert list(found) == ["a.weight"]
        np.testing.assert_array_equal(
            found["a.weight"], codes.astype("f4") * by_block[at], strict=True
        )
        assert found.stored("a.weight").tobytes() == codes.tobytes()
    assert "1 quantized" in succeed("inspect", folder).stdout


def test_int8_with_a_zero_point_and_bitsandbytes_scale(tmp_path):
    codes = np.int8([[1, 127], [3, -4]])
    tensors = {"a.weight": codes, "a.weight_scale": f32([[2], [3]])}
    tensors |= {"a.weight_zero_point": np.int8([[1], [-1]])}
    tensors |= {"b.weight": codes, "b.SCB": f32([127, 254]), "b.weight_format": np.uint8(0)}
    found = la.load(write_model(tmp_path, tensors))
    assert found["a.weight"].tolist() == [[0, 252], [12, -9]]
    assert found["b.weight"].tolist() == [[1, 127], [6, -8]]


def test_integers_need_a_scale_and_plain_fp8_does_not(tmp_path):
    tensors = {"a.weight": np.ones((4, 16), "i1"), "b.weight": np.ones((4, 16), E4M3)}
    found = la.load(write_model(tmp_path, tensors))
    assert (found["b.weight"] == 1).all()
    with pytest.raises(la.CheckpointError, match="no scale is beside it"):
        found["a.weight"]


def test_a_lone_shard_says_that_a_scale_is_in_another(tmp_path):
    write_shards(tmp_path, {"a.weight": np.ones((4, 16), E4M3)}, {"a.weight_scale_inv": f32(2)})
    with pytest.raises(la.CheckpointError, match=r"'a\.weight_scale_inv' is in another shard"):
        la.load(tmp_path / "model-00001-of-00002.safetensors")["a.weight"]


def test_a_lost_fp8_scale_is_missed(tmp_path):
    tensors = dict.fromkeys(("a.weight", "b.weight"), np.ones((4, 16), E4M3))
    found = la.load(write_model(tmp_path, tensors | {"a.weight_scale": f32(2)}, **SIGNS["config"]))
    assert (found["a.weight"] == 2).all()
    with pytest.raises(la.CheckpointError, match="no scale is beside it"):
        found["b.weight"]


def test_a_saved_or_named_weight_may_have_neighbours_that_are_no_scales(tmp_path):
    w, gain = Weight(4, 32), {"a.gain": f32([1, 2, 3, 4])}
    source = write_model(tmp_path / "m", w.modelopt("a") | gain, **SIGNS["config"])
    with pytest.raises(la.CheckpointError, match=r"'a\.gain' beside it"):
        la.save(tmp_path / "out", la.load(source))  # which would vouch for it
    la.save(tmp_path / "out", la.load(source, "modelopt"))
    assert (la.load(tmp_path / "out")["a.weight"].dequantize() == w.values(0.3)).all()
    write_model(source, w.modelopt("a") | {"a.gain_scale": f32(2)})
    with pytest.raises(la.CheckpointError, match=r"'a\.gain_scale' beside it"):
        la.load(source, "modelopt")["a.weight"]

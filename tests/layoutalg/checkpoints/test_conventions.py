"""Each tool's files decode to what that tool means by them."""

import json

import gguf
import numpy as np
import pytest

import layoutalg as la
from tests.layoutalg.checkpoints.files import (
    BF16,
    E4M3,
    E8M0,
    NORM,
    Weight,
    f32,
    write,
    write_gguf,
    write_shards,
)


@pytest.fixture
def load(tmp_path):
    def load(tensors, convention=None, metadata=None):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        return la.load(write(path, tensors, metadata), convention)

    return load


def assert_decodes(q, expected):
    assert isinstance(q, la.QuantizedTensor)
    np.testing.assert_array_equal(q.dequantize(), expected, strict=True)


def test_modelopt_needs_no_config_and_other_tensors_pass_through(load):
    w = Weight(64, 96)
    found = load(w.modelopt("down_proj") | {"norm.weight": NORM, "down_proj.input_scale": f32(2)})
    assert list(found) == ["down_proj.input_scale", "down_proj.weight", "norm.weight"]
    assert_decodes(found["down_proj.weight"], w.values(0.3))
    np.testing.assert_array_equal(found["norm.weight"], NORM, strict=True)
    assert (found.convention, found.config) == ("modelopt", {})
    assert "1 nvfp4" in repr(found)


def test_values_are_views_of_the_file(load):
    found = load(Weight(8, 32).modelopt("a") | {"norm": NORM})
    for take in (lambda: found["norm"], lambda: found["a.weight"].packed):
        assert np.shares_memory(take(), take())
        assert not take().flags.writeable


def test_a_divisor_is_not_used_as_a_multiplier(load):
    w = Weight(1, 16)
    w.packed[:], w.bytes[:] = 0x22, 0x38
    assert (load(w.modelopt("a", 4))["a.weight"].dequantize() == 4).all()
    assert (load(w.compressed("a", 4))["a.weight"].dequantize() == 0.25).all()


def test_modelopt_experts(load):
    w, name = Weight(2, 24, 32), "mlp.experts.down_proj"
    found = load({
        name: w.packed.swapaxes(1, 2),
        f"{name}_weight_scale": w.scales.swapaxes(1, 2),
        f"{name}_weight_scale_2": f32(0.3),
    })  # fmt: skip
    assert list(found) == [name]
    assert_decodes(found[name], w.values(0.3))


def test_modelopt_experts_in_rows(load):
    w, name = Weight(2, 64, 32), "mlp.experts.down_proj"
    tensors = {name: w.packed, f"{name}_weight_scale": w.scales}
    found = load(tensors | {f"{name}_weight_scale_2": f32([0.5, 0.25])})
    assert_decodes(found[name], w.values([[[0.5]], [[0.25]]]))


@pytest.mark.parametrize(
    ("convention", "block", "codes", "name", "scales"),
    [
        ("deepseek", 32, "i1", "scale", E8M0),
        ("deepseek", 32, "i1", "weight_scale_inv", E8M0),
        ("mlx", 16, "<u4", "scales", "u1"),
        ("mlx", 32, "<u4", "scales", "u1"),
        ("quark", 32, "u1", "weight_scale", "u1"),
        ("quark", 32, "u1", "weight_scale", E8M0),
    ],
)
@pytest.mark.parametrize("experts", [(), (3,)])
def test_codes_in_other_types(load, convention, block, codes, name, scales, experts):
    w = Weight(*experts, 8, 64, block=block)
    found = load({"a.weight": w.packed.view(codes), f"a.{name}": w.bytes.view(scales)})
    assert (list(found), found.convention) == (["a.weight"], convention)
    assert_decodes(found["a.weight"], w.values())
    assert np.shares_memory(found["a.weight"].packed, found.stored("a.weight"))


def test_compressed_tensors_beside_fp8_and_integer_layers(load):
    nv, mx = Weight(8, 48), Weight(8, 64, block=32)
    others = {
        "fp8.weight": np.ones((4, 16), E4M3),
        "fp8.weight_scale": np.ones((4, 1), BF16),
        "int.weight_packed": np.ones((4, 2), np.int32),
        "int.weight_scale": np.ones((4, 1), BF16),
        "nv.input_global_scale": f32([3]),
        "mask_packed": np.ones(8, np.uint8),
    }
    scales = {"mx.weight_packed": mx.packed, "mx.weight_scale": mx.bytes}
    found = load(nv.compressed("nv") | scales | others)
    assert {*found} == {"nv.weight", "mx.weight", *others} - {"fp8.weight_scale"}
    assert_decodes(found["nv.weight"], nv.values(over=3.3))
    assert_decodes(found["mx.weight"], mx.values())
    assert (found["fp8.weight"].dtype, found["mask_packed"].dtype) == (np.float32, np.uint8)
    with pytest.raises(la.CheckpointError, match=r"'int\.weight_scale' beside it"):
        found["int.weight_packed"]


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize(
    ("shape", "block", "factor", "tiles"),
    [
        ((130, 80), 16, 0.3, (64, 32)),
        ((5, 32), 16, None, (32, 16)),
        ((2, 128, 32), 16, [[[2]], [[0.3]]], (2, 32, 16)),
        ((20, 96), 32, None, (32, 16)),
    ],
)
def test_torchao(load, swizzled, shape, block, factor, tiles):
    w = Weight(*shape, block=block)
    scales = w.swizzled().reshape(tiles) if swizzled else w.scales
    tensors = {"a.b._weight_qdata": w.packed, "a.b._weight_scale": scales}
    if factor:
        tensors["a.b._weight_per_tensor_scale"] = f32(factor)
    assert_decodes(load(tensors)["a.b.weight"], w.values(factor or 1))


def test_torchaos_metadata_shows_other_types_and_a_lost_tensor_scale(load):
    w = Weight(4, 32)
    tensors = {"a._weight_qdata": w.packed, "a._weight_scale": w.scales}

    def said(kind, *names):
        return {"a.weight": json.dumps({"_type": kind, "_tensor_data_names": names})}

    assert {*load(tensors, metadata=said("Int4Tensor", "qdata", "scale"))} == {*tensors}
    with pytest.raises(la.CheckpointError, match=r"'a\._weight_per_tensor_scale' is missing"):
        load(tensors, metadata=said("NVFP4Tensor", "qdata", "scale", "per_tensor_scale"))


def comfy(w, padded):
    high_first = w.codes[:, 0::2] << 4 | w.codes[:, 1::2]
    return w.modelopt("a") | {
        "a.weight": high_first,
        "a.weight_scale": w.swizzled().reshape(padded),
    }


def test_comfy_kitchen_is_right_when_named_or_marked(load):
    w = Weight(128, 64)
    tensors = comfy(w, (128, 4))
    assert_decodes(load(tensors, "comfy-kitchen")["a.weight"], w.values(0.3))
    assert_decodes(load(tensors | {"a.comfy_quant": np.uint8([1])})["a.weight"], w.values(0.3))
    with pytest.raises(la.CheckpointError, match=r"'comfy-kitchen' or 'modelopt' .* convention="):
        load(tensors)


def test_swizzled_scales_are_padded(load):
    w = Weight(130, 80)
    flat = w.swizzled().view(np.uint8)
    assert (flat.size, flat[22], flat[1552]) == (2048, w.bytes[33, 2], w.bytes[129, 4])
    assert_decodes(load(comfy(w, (256, 8)), "comfy-kitchen")["a.weight"], w.values(0.3))
    with pytest.raises(la.CheckpointError, match="name the convention 'comfy-kitchen'"):
        load(comfy(w, (256, 8)))


@pytest.mark.parametrize("joint", ["_", "."])
def test_gpt_oss(load, joint):
    w = Weight(2, 6, 96, block=32)
    tensors = {f"e.up{joint}blocks": w.packed.reshape(2, 6, 3, 16), f"e.up{joint}scales": w.bytes}
    assert_decodes(load(tensors)["e.up"], w.values())


def test_gguf_agrees_with_its_own_package(tmp_path):
    mx, nv, experts = Weight(2, 3, 96, block=32), Weight(5, 128), Weight(2, 4, 64)
    other = gguf.quantize(np.ones((2, 32), np.float32), gguf.GGMLQuantizationType.Q8_0)
    tensors = {
        "mx.weight": (mx.ggml(1), "MXFP4"),
        "nv.weight": (nv.ggml(4), "NVFP4"),
        "experts.weight": (experts.ggml(4), "NVFP4"),
        "experts.scale": f32([0.3, 2]),
        "embd.weight": (other, "Q8_0"),
        "norm.weight": (NORM.view(np.uint8), "BF16"),
    }
    found = la.load(write_gguf(tmp_path / "a.gguf", tensors))
    for name in ("mx.weight", "nv.weight"):
        raw, kind = tensors[name]
        assert_decodes(found[name], gguf.dequantize(raw, gguf.GGMLQuantizationType[kind]))
    assert_decodes(found["nv.weight"], nv.values())
    assert_decodes(found["experts.weight"], experts.values([[[0.3]], [[2]]]))
    np.testing.assert_array_equal(found.stored("embd.weight"), other)
    assert found["embd.weight"] == pytest.approx(np.ones((2, 32)), rel=1e-3)
    np.testing.assert_array_equal(found["norm.weight"], NORM, strict=True)
    assert len(found) == 5

    la.save(tmp_path / "out", found, "layoutalg")
    assert la.load(tmp_path / "out")["embd.weight"] == pytest.approx(np.ones((2, 32)), rel=1e-3)


def test_a_split_gguf_opens_whole(tmp_path):
    first = write_gguf(tmp_path / "m-00001-of-00002.gguf", {"a": f32([1])})
    with pytest.raises(la.CheckpointError, match=r"'m-00002-of-00002\.gguf' is missing"):
        la.load(first)
    write_gguf(tmp_path / "m-00002-of-00002.gguf", {"b": f32([2])})
    assert list(la.load(first)) == list(la.load(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize("index", [True, False])
def test_a_layer_spans_two_shards(tmp_path, index):
    w = Weight(96, 64)
    first, *rest = w.compressed("up_proj").items()
    write_shards(tmp_path, dict([first]), dict(rest))
    if not index:
        (tmp_path / "model.safetensors.index.json").unlink()
    assert_decodes(la.load(tmp_path)["up_proj.weight"], w.values(over=3.3))
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(la.CheckpointError, match=r"shard 'model-00002-of-00002\.safetensors'"):
        la.load(tmp_path)


def test_an_experts_tensor_scale_is_left_out(load):
    tensors = Weight(4, 16).compressed("experts.0.up", 2) | Weight(4, 16).compressed(
        "experts.1.up", 8
    )
    del tensors["experts.1.up.weight_global_scale"]
    with pytest.raises(
        la.CheckpointError, match=r"'experts\.1\.up\.weight_global_scale' is missing"
    ):
        load(tensors)


@pytest.mark.parametrize("tool", ["modelopt", "compressed"])
@pytest.mark.parametrize("lost", range(3))
def test_any_lost_part_is_named(load, tool, lost):
    tensors = getattr(Weight(4, 16), tool)("a")
    name = list(tensors)[lost]
    del tensors[name]
    with pytest.raises(la.CheckpointError, match=f"{name!r} is missing"):
        load(tensors)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"a.weight_scale": np.ones((4, 3), E4M3)}, r"shape \(4, 3\), .* need \(4, 2\)"),
        ({"a.weight_scale": np.ones((2, 4), E4M3)}, r"shape \(2, 4\), .* need \(4, 2\)"),
        ({"a.weight_scale": np.ones((4, 2), "f4")}, "are float32, not float8_e4m3fn"),
        ({"a.weight_scale_2": f32([1, 2, 3])}, r"tensor scale is float32 of shape \(3,\)"),
        ({"a.weight": np.ones((4, 12), "u1")}, "not lines of whole 16-value blocks"),
        ({"a.weight": np.ones((), "u1")}, "not lines of whole 16-value blocks"),
        ({"a.pre_quant_scale": np.ones(32, BF16)}, r"'a.pre_quant_scale' is a pre-scale"),
        ({"a.svdquant_lora_a": np.ones((2, 32), BF16)}, r"'a.svdquant_lora_a' is a low-rank"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(load, change, cause):
    with pytest.raises(la.CheckpointError, match=cause):
        load(Weight(4, 32).modelopt("a") | change)


def test_rotations_at_run_time_are_refused(tmp_path):
    write(tmp_path / "model.safetensors", Weight(4, 32).compressed("a"))
    rotation = {"config_groups": {"v": {"apply": [{"location": "input"}]}}}
    config = {"quantization_config": {"transform_config": rotation}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(la.CheckpointError, match="'transform_config' rotates"):
        la.load(tmp_path)


def test_a_nan_scale_is_refused_when_its_weight_is_read(load):
    w = Weight(4, 32)
    w.bytes[2, 1] = 0x7F
    found = load(w.modelopt("a") | Weight(4, 16).modelopt("b"))
    assert "a.weight" in found
    assert found["b.weight"].shape == (4, 16)
    with pytest.raises(la.CheckpointError, match=r"'a\.weight'.* 0x7f at \(2, 1\) is NaN"):
        found["a.weight"]


def test_a_wrong_name_for_the_convention(load):
    with pytest.raises(la.CheckpointError, match="as modelopt does it, not torchao"):
        load(Weight(4, 32).modelopt("a"), "torchao")
    with pytest.raises(la.CheckpointError, match="unknown convention 'awq'"):
        load({}, "awq")

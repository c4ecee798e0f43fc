import json
import tracemalloc
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors

import layoutalg as la
from layoutalg.checkpoints.files import safetensors_file
from layoutalg.checkpoints.write import shards
from tests.layoutalg.checkpoints.files import (
    BF16,
    E4M3,
    NORM,
    Weight,
    contents,
    f32,
    write,
    write_shards,
)

W = np.random.default_rng(0).standard_normal((2, 20, 96)).astype(np.float32)
Q = la.quantize(W[0])


def raw(path):
    return dict(safetensors.deserialize(path.read_bytes()))


def stated(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("tool", "convention"), [("modelopt",) * 2, ("compressed", "compressed-tensors")]
)
def test_a_tools_file_is_written_back_to_the_byte(tmp_path, tool, convention):
    source = write(tmp_path / "a.safetensors", getattr(Weight(20, 48), tool)("a") | {"n": NORM})
    tensors = dict(la.load(source))
    tensors["a.weight"] = tensors["a.weight"].to_tile_order()
    la.save(tmp_path / "b.safetensors", tensors, convention)
    assert raw(tmp_path / "b.safetensors") == raw(source)


def test_modelopt_stores_experts_transposed(tmp_path):
    w = Weight(2, 6, 32)
    la.save(
        tmp_path / "a.safetensors", {"up": la.QuantizedTensor.from_packed(w.packed, w.bytes, 2)}
    )
    found = raw(tmp_path / "a.safetensors")
    assert (found["up"]["shape"], found["up"]["data"]) == ([2, 16, 6], w.packed.mT.tobytes())
    assert found["up_weight_scale"]["data"] == w.bytes.mT.tobytes()


def test_only_an_inexact_conversion_warns(tmp_path):
    w, path = Weight(20, 48), tmp_path / "a.safetensors"
    la.save(path, {"w": la.QuantizedTensor.from_packed(w.packed, w.bytes, 4)}, "compressed-tensors")
    assert (la.load(path)["w"].dequantize() == w.values(4)).all()
    q = la.QuantizedTensor.from_packed(w.packed, w.bytes, Q.tensor_scale)
    with pytest.warns(UserWarning, match="not exact.* 'w' and 1 more") as caught:
        la.save(path, {"w": q, "v": q}, "compressed-tensors", overwrite=True)
    assert [warning.filename for warning in caught] == [__file__]
    np.testing.assert_allclose(la.load(path)["w"].dequantize(), q.dequantize(), rtol=3e-7)


def test_the_configs(tmp_path):
    tensors = {"a.weight": Q, "embed.weight": W[1], "norm.weight": NORM}
    la.save(tmp_path, tensors, config={"model_type": "llama"})
    assert (stated(tmp_path)["quant_method"], stated(tmp_path)["ignore"]) == (
        "modelopt",
        ["embed", "lm_head"],
    )
    own = json.loads((tmp_path / "hf_quant_config.json").read_text())
    assert own["quantization"]["quant_algo"] == "W4A16_NVFP4"

    tensors |= {"a.weight": replace(Q, divides=True), "b.weight": la.quantize(W[1], "mxfp4")}
    la.save(tmp_path, tensors, "compressed-tensors", overwrite=True)
    assert sorted(contents(tmp_path)) == ["config.json", "model.safetensors"]
    assert la.load(tmp_path).config["model_type"] == "llama"
    groups = stated(tmp_path)["config_groups"].values()
    assert stated(tmp_path)["format"] == "mixed-precision"
    assert [(g["format"], g["targets"], g["weights"]["group_size"]) for g in groups] == [
        ("nvfp4-pack-quantized", ["a"], 16),
        ("mxfp4-pack-quantized", ["b"], 32),
    ]


def test_the_scales_of_activations_are_converted_too(tmp_path):
    write(
        tmp_path / "a" / "model.safetensors",
        Weight(4, 16).modelopt("p", 2) | {"p.input_scale": f32(4)},
    )
    la.save(tmp_path / "b", la.load(tmp_path / "a"), "compressed-tensors")
    assert la.load(tmp_path / "b")["p.input_global_scale"].tolist() == [0.25]
    assert (
        stated(tmp_path / "b")["config_groups"]["group_0"]["input_activations"]["dynamic"]
        == "local"
    )
    la.save(tmp_path / "c", la.load(tmp_path / "b"))
    assert raw(tmp_path / "c" / "model.safetensors") == raw(tmp_path / "a" / "model.safetensors")
    assert stated(tmp_path / "c")["quant_algo"] == "NVFP4"


def test_fp8_layers_keep_their_config_or_are_refused(tmp_path):
    fp8 = {"f.weight": np.ones((4, 16), E4M3), "f.weight_scale": np.ones((4, 1), BF16)}
    write(tmp_path / "a" / "model.safetensors", Weight(4, 16).compressed("p", 2) | fp8)
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    (tmp_path / "a" / "config.json").write_text(json.dumps({"quantization_config": config}))
    la.save(tmp_path / "b", la.load(tmp_path / "a"), "layoutalg")
    la.save(tmp_path / "c", la.load(tmp_path / "b"), "compressed-tensors")
    assert stated(tmp_path / "c") == config
    with pytest.raises(la.CheckpointError, match=r"cannot describe 'f\.weight'"):
        la.save(tmp_path / "d", la.load(tmp_path / "a"), "modelopt")


def test_a_quantized_cache_survives_our_own_convention(tmp_path):
    write(tmp_path / "a" / "model.safetensors", Weight(4, 16).modelopt("k") | {"k.k_scale": f32(1)})
    config = {"quant_method": "modelopt", "kv_cache_scheme": {"num_bits": 8}}
    (tmp_path / "a" / "config.json").write_text(json.dumps({"quantization_config": config}))
    la.save(tmp_path / "b", la.load(tmp_path / "a"), "layoutalg")
    with warnings.catch_warnings(action="error"):
        la.save(tmp_path / "c", la.load(tmp_path / "b"))
    assert '"kv_cache_quant_algo": "FP8"' in (tmp_path / "c" / "hf_quant_config.json").read_text()


def test_towers_and_tied_heads_are_ignored_under_any_prefix(tmp_path):
    floats = {"vision_tower.fc.weight": W[0], "cls.predictions.bias": NORM}
    la.save(tmp_path, floats | {"a.weight": replace(Q, divides=True)}, "compressed-tensors")
    assert {"re:.*vision_tower.*", "cls.predictions.decoder"} <= {*stated(tmp_path)["ignore"]}


def test_comfys_mark_does_not_outlive_its_order(tmp_path):
    la.save(tmp_path, {"a.weight": Q, "a.comfy_quant": np.uint8([1])})
    assert (la.load(tmp_path)["a.weight"].dequantize() == Q.dequantize()).all()


def test_one_shard_is_not_saved_over_its_fellows(tmp_path):
    before = contents(write_shards(tmp_path, {"a": NORM}, {"b": NORM}))
    with pytest.raises(la.CheckpointError, match=r"00002-of-00002\.safetensors' was not loaded"):
        la.save(tmp_path, la.load(tmp_path / "model-00001-of-00002.safetensors"), overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("tensor", "convention", "cause"),
    [
        (la.quantize(W[0], "mxfp4"), "modelopt", "2-D mxfp4"),
        (la.quantize(W[0], "int4"), "compressed-tensors", "2-D int4"),
        (la.quantize(W), "compressed-tensors", "3-D nvfp4"),
        (Q.T, "modelopt", "save its transpose"),
        (la.quantize(W[0, :, :24], pad=True), "modelopt", "k=24 is not whole blocks"),
        (la.concatenate([Q, la.quantize(W[1])]), "modelopt", "2 different tensor scales"),
        (replace(Q, tensor_scale=f32(0)), "compressed-tensors", "no float32 reciprocal"),
        ([1.0], "layoutalg", "it is a list"),
        (np.array(["text"]), "layoutalg", "no type for <U4"),
        (Q, "gguf", "cannot write the convention 'gguf'"),
    ],
)
def test_what_a_convention_cannot_hold(tmp_path, tensor, convention, cause):
    with pytest.raises(la.CheckpointError, match=cause):
        la.save(tmp_path / "new" / "model", {"a.weight": tensor}, convention)
    assert not contents(tmp_path)


def test_names_that_would_collide(tmp_path):
    with pytest.raises(la.CheckpointError, match=r"another tensor is stored as 'a\.weight_scale'"):
        la.save(tmp_path, {"a.weight": Q, "a.weight_scale": NORM})


def test_views_are_saved_as_their_values(tmp_path):
    views = {"a": W[:, ::2], "b": W.T, "c": W[::-1].astype(">f4"), "d": np.float32(3), "e": W[:0]}
    la.save(tmp_path, views)
    for name, array in la.load(tmp_path).items():
        assert array.shape == views[name].shape
        assert (array == views[name]).all()


def every_kind():
    """Exact in any release: the codes and scales are arithmetic, and no quantizer runs."""
    codes = (np.arange(2 * 3 * 32) * 37 % 256).astype(np.uint8).reshape(2, 3, 32)
    nv = (0x30 + np.arange(24, dtype=np.uint8)).reshape(2, 3, 4)
    make = la.QuantizedTensor.from_packed
    return {
        "rows": make(codes[0], nv[0], 0.3),
        "tiled.T": make(codes[1], nv[1], 3.3, divides=True).to_tile_order((32, 2)).T,
        "experts": make(codes, nv, [0.5, 3]),
        "ragged": replace(make(codes[0], nv[0], [1, 2, 3]), shape=(3, 50)),
        "mx": make(codes[0], nv[0, :, :2] + 70, scheme="mxfp4"),
        "int4": make(codes[0], f32(nv[0, :, :2]), scheme="int4"),
        "int8": make(codes[0], None, 0.25, scheme="int8-tensor").to_tile_order((16, 2)),
        "norm": NORM,
    }


def assert_same(found, expected):
    assert {*found} == {*expected}
    for name, q in expected.items():
        if isinstance(q, np.ndarray):
            np.testing.assert_array_equal(found[name], q, strict=True)
            continue
        for field in ("scheme", "shape", "axis", "tile", "layout", "scale_layout", "divides"):
            assert getattr(found[name], field) == getattr(q, field)
        np.testing.assert_array_equal(found[name].dequantize(), q.dequantize(), strict=True)


def test_our_convention_keeps_any_scheme_and_layout(tmp_path):
    la.save(tmp_path, every_kind(), "layoutalg")
    assert_same(la.load(tmp_path), every_kind())


def test_a_version_1_file_opens():
    found = la.load(Path(__file__).with_name("version_1.safetensors"))
    assert_same(found, every_kind())
    assert found["experts"].dequantize()[1, 0, :4].tolist() == [0, -18, 13.5, 0]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m: m.update(version=2), "format version 2, and this release reads version 1"),
        (lambda m: m["tensors"]["w"].pop("axis"), "description is damaged"),
        (lambda m: m["tensors"]["w"].update(scheme="fp3"), "unknown scheme"),
        (lambda m: m["tensors"]["w"]["layout"].update(base=8), "does not address each"),
        (lambda m: m["tensors"]["w"]["layout"].update(dims=[[[2, 1]] * 99]), "at most 64"),
        (lambda m: m["tensors"]["w"].update(shape=[10**30, 96]), "cannot hold shape"),
    ],
)
def test_damaged_metadata(tmp_path, damage, cause):
    la.save(tmp_path, {"w": Q}, "layoutalg")
    file = safetensors_file.read(tmp_path / "model.safetensors")
    damage(metadata := json.loads(file.metadata["layoutalg"]))
    arrays = {name: stored.array() for name, stored in file.tensors.items()}
    with pytest.raises(la.CheckpointError, match=cause):
        la.load(write(tmp_path / "b.safetensors", arrays, {"layoutalg": json.dumps(metadata)}))["w"]


def test_shards_and_what_they_replace(tmp_path, monkeypatch):
    la.save(tmp_path, {"old": NORM})
    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.setattr(shards, "SHARD_BYTES", 400)
    monkeypatch.setattr(shards, "_HELD_BYTES", 100)
    la.save(tmp_path, every_kind(), "layoutalg", overwrite=True)
    assert len(la.load(tmp_path).files) > 2
    assert_same(la.load(tmp_path), every_kind())
    monkeypatch.undo()
    la.save(
        tmp_path, la.load(tmp_path), "layoutalg", overwrite=True
    )  # over the files that it reads
    assert sorted(contents(tmp_path)) == ["config.json", "model.safetensors", "notes.txt"]
    assert_same(la.load(tmp_path), every_kind())


def test_a_save_holds_few_tensors_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_HELD_BYTES", 0)
    # Large enough to outweigh what Python allocates once, as for a first import.
    q = la.quantize(np.ones((2048, 4096), np.float16)).to_tile_order()
    tracemalloc.start()
    la.save(tmp_path, {f"{i}.weight": q for i in range(8)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * q.nbytes


def test_a_failed_save_leaves_the_old_file(tmp_path):
    la.save(tmp_path / "a.safetensors", {"old": Q})
    before = contents(tmp_path)
    with pytest.raises(la.CheckpointError):
        la.save(tmp_path / "a.safetensors", {"fine": Q, "bad": Q.T}, overwrite=True)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        la.save(tmp_path / "a.safetensors", {"w": Q}, "compressed-tensors", overwrite=True)
    assert contents(tmp_path) == before


def test_a_saved_file_is_as_readable_as_any_other(tmp_path):
    la.save(tmp_path, {"a": NORM})
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_our_convention_survives_being_split_into_other_shards(tmp_path):
    la.save(tmp_path / "a.safetensors", every_kind(), "layoutalg")
    file = safetensors_file.read(tmp_path / "a.safetensors")
    for i in range(2):
        arrays = {name: part.array() for name, part in list(file.tensors.items())[i::2]}
        write(tmp_path / "m" / f"model-0000{i + 1}-of-00002.safetensors", arrays, file.metadata)
    found = la.load(tmp_path / "m")
    held = dict(found)
    found._release()
    assert_same(held, every_kind())

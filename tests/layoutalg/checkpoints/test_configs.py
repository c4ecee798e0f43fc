"""A config says what was written, layer by layer, in words that servers read rightly."""

import json
import re
from fnmatch import fnmatchcase

import numpy as np
import pytest

import layoutalg as la
from tests.layoutalg.checkpoints.files import (
    BF16,
    E4M3,
    E8M0,
    Weight,
    contents,
    f32,
    floats,
    run,
    succeed,
    write_model,
    write_shards,
)

CT = "compressed-tensors"
W = Weight(4, 32)


def converted(source, convention):
    target = source.with_name(f"{source.name}-{convention}")
    said = succeed("convert", source, target, "--to", convention).output
    return target, la.load(target).config.get("quantization_config"), said


def modelopt_file(folder):
    return json.loads((folder / "hf_quant_config.json").read_text())["quantization"]


def stating(method, **fields):
    return {"quantization_config": {"quant_method": method, **fields}}


def test_a_quantized_head_is_named(tmp_path):
    source = write_model(tmp_path / "m", W.modelopt("h.up", 2) | W.modelopt("lm_head", 2))
    _, config, _ = converted(source, CT)
    assert (config["config_groups"]["group_0"]["targets"], config["ignore"]) == (
        ["Linear", "lm_head"],
        [],
    )


def test_float_experts_stay_excluded(tmp_path):
    tensors = W.compressed("h.0.experts.0.up", 2) | {"h.1.experts.0.up.weight": floats(4, 32)}
    tensors |= {"h.2.experts.down_proj": floats(2, 4, 32)}
    ignore = ["re:^mtp.*", r"re:.*\.gate$", "re:h.*"]  # the last is false
    source = write_model(tmp_path / "m", tensors, stating(CT, ignore=ignore))
    target, _, _ = converted(source, "modelopt")
    excluded = modelopt_file(target)["exclude_modules"]
    back = [name.removeprefix("re:") for name in converted(target, CT)[1]["ignore"]]
    for name, is_float in {
        **dict.fromkeys(("h.1.experts", "h.2.experts", "h.2.experts.0.down_proj"), True),
        **dict.fromkeys(("mtp.fc", "h.0.gate"), True),
        **dict.fromkeys(("h.0.experts", "h.0.experts.0.up"), False),
    }.items():
        assert any(fnmatchcase(name, pattern) for pattern in excluded) == is_float
        assert any(re.fullmatch(pattern, name) for pattern in back) == is_float


def test_the_same_convention_changes_nothing(tmp_path):
    stack = Weight(2, 4, 32)
    tensors = W.modelopt("k_proj") | {"k_proj.input_scale": f32([0.5]), "k_proj.k_scale": f32(2)}
    source = write_shards(tmp_path / "m", tensors, stack.modelopt("moe.up"))
    (source / "config.json").write_text('{ "model_type":"step" }')
    own = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "new": 1}}
    (source / "hf_quant_config.json").write_text(json.dumps(own))
    target, _, said = converted(source, "modelopt")
    assert "left" not in said
    assert (modelopt_file(target), la.load(target).config) == (
        own["quantization"],
        {"model_type": "step"},
    )
    for name, array in (tensors | stack.modelopt("moe.up")).items():
        np.testing.assert_array_equal(la.load(target).stored(name), array, strict=True)

    back, config, _ = converted(converted(source, "layoutalg")[0], "modelopt")
    assert (modelopt_file(back), config) == (own["quantization"], None)
    assert la.load(back).stored("moe.up.weight_scale").shape == stack.bytes.shape


@pytest.mark.parametrize(("kind", "stored"), [("gpt_oss", (2, 16, 4)), ("qwen3_5_moe", (2, 4, 16))])
def test_a_stack_is_stored_in_its_models_order(tmp_path, kind, stored):
    q = la.quantize(floats(2, 4, 32))
    la.save(tmp_path, {"experts.down_proj": q}, config={"model_type": kind})
    assert la.load(tmp_path).stored("experts.down_proj").shape == stored
    assert (la.load(tmp_path)["experts.down_proj"].dequantize() == q.dequantize()).all()


def test_each_expert_keeps_its_tensor_scale(tmp_path):
    q = la.stack([la.quantize(floats(4, 32, size=size)) for size in (1, 3)])
    la.save(tmp_path, {"moe.up.weight": q})
    assert (la.load(tmp_path)["moe.up.weight"].dequantize() == q.dequantize()).all()


@pytest.mark.parametrize("scale", [np.inf, 0, -1, np.nan])
def test_an_unusable_scale_of_activations(tmp_path, scale):
    source = write_model(tmp_path / "m", W.compressed("a") | {"a.input_global_scale": f32([scale])})
    for convention in ("modelopt", CT):
        result = run("convert", source, tmp_path / "out", "--to", convention)
        assert (result.exit_code, "'a.input_global_scale'" in result.stderr) == (1, True)
    assert not (tmp_path / "out").exists()
    converted(source, "layoutalg")
    assert "this scale of the activations gives NaN" in run("inspect", source).stdout


@pytest.mark.parametrize("place", ["hf_quant_config.json", "config.json", "text_config", "header"])
def test_mixed_layers_and_the_cache_cross_from_wherever_they_are_stated(tmp_path, place):
    algorithms = {"a": "NVFP4", "b": "W4A16_NVFP4", "c": "W4A8_NVFP4_FP8", "d": "FP8"}
    algorithms |= {"e": "FP8_PER_CHANNEL_PER_TOKEN", "h.k_proj": "FP8_PB_WO"}
    tensors = W.modelopt("a", 2) | W.modelopt("b", 2) | W.modelopt("c", 2)
    tensors |= {f"{name}.input_scale": f32(4) for name in "acd"} | {"h.k_proj.k_scale": f32(3)}
    for name, shape in {"d": (), "e": (256,), "h.k_proj": (2, 1, 1, 1)}.items():
        tensors[f"{name}.weight"] = np.ones((256, 32), E4M3)
        tensors[f"{name}.weight_scale"] = np.full(shape, 5, "f4")
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    fields = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8"}
    fields |= {"quantized_layers": layers}
    where = {
        "hf_quant_config.json": {"hf_quant_config__json": {"quantization": fields}},
        "config.json": {"config": stating("modelopt", **fields)},
        "text_config": {"config": {"text_config": stating("modelopt", **fields)}},
        "header": {"metadata": {"quantization_config": json.dumps(fields)}},
    }
    target, config, said = converted(write_model(tmp_path / "m", tensors, **where[place]), CT)
    assert "leaves behind" not in said
    assert "modelopt" not in str(contents(target))
    assert {
        group["targets"][0]: (group["weights"]["strategy"], inputs and inputs["strategy"])
        for group in config["config_groups"].values()
        for inputs in [group["input_activations"]]
    } == {
        "a": ("tensor_group", "tensor_group"),
        "b": ("tensor_group", None),
        "c": ("tensor_group", "tensor"),
        "d": ("tensor", "tensor"),
        "e": ("channel", "token"),
        "h.k_proj": ("block", None),
    }
    assert config["kv_cache_scheme"]["num_bits"] == 8
    found = la.load(target)
    scales = "a.input_global_scale", "c.input_scale", "d.input_scale", "h.k_scale"
    assert [found[name].tolist() for name in scales] == [[0.25], [4], [4], [3]]
    assert [found.stored(f"{n}.weight_scale").shape for n in ("e", "h.k_proj")] == [
        (256, 1),
        (2, 1),
    ]

    back = converted(target, "modelopt")[0]
    assert modelopt_file(back)["kv_cache_quant_algo"] == "FP8"
    again = modelopt_file(back)["quantized_layers"]
    assert {name: layer["quant_algo"] for name, layer in again.items()} == algorithms
    for name, array in tensors.items():
        np.testing.assert_array_equal(la.load(back).stored(name), array, strict=True)


def inputs_by_target(config):
    return {
        target: (group.get("input_activations") or {}).get("num_bits")
        for group in config["config_groups"].values()
        for target in group["targets"]
    }


@pytest.mark.parametrize("is_mixed", [False, True])
def test_float_activations_stand_beside_a_stray_scale(tmp_path, is_mixed):
    tensors = W.modelopt("a", 2) | W.modelopt("b", 2)
    tensors |= {"a.input_scale": f32(0), "b.input_scale": f32(4)}
    layers = {"a": {"quant_algo": "W4A16_NVFP4"}, "b": {"quant_algo": "NVFP4"}}
    fields = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    folder = write_model(
        tmp_path / "m", tensors, stating("modelopt", **fields if is_mixed else layers["a"])
    )
    for convention in (CT, "modelopt"):
        folder, config, _ = converted(folder, convention)
        assert inputs_by_target(config) == ({"a": None, "b": 4} if is_mixed else {"Linear": None})
    assert {name: la.load(folder).stored(name).tobytes() for name in tensors} == {
        name: array.tobytes() for name, array in tensors.items()
    }


def test_fp8_activations_stand_and_float_ones_are_never_narrowed(tmp_path):
    tensors = W.compressed("a", 2)
    for name in "bc":
        tensors |= {f"{name}.weight": np.ones((4, 32), E4M3), f"{name}.input_scale": f32([3])}
    tensors |= {"b.weight_scale": np.ones((4, 1), "f4"), "c.weight_scale": f32([2])}
    fp8 = {"num_bits": 8, "type": "float"}
    groups = {name: {"targets": [name], "weights": fp8} for name in "bc"}
    groups["b"]["input_activations"] = fp8 | {"dynamic": True}
    source = write_model(tmp_path / "m", tensors, stating(CT, config_groups=groups))
    said = run("convert", source, tmp_path / "out", "--to", "modelopt").stderr
    assert "cannot describe 'c.weight', which has fp8 weights and float inputs" in said
    groups["c"]["input_activations"] = fp8
    source = write_model(tmp_path / "m", tensors, stating(CT, config_groups=groups))
    layers = converted(source, "modelopt")[1]["quantized_layers"]
    assert [layers[name]["quant_algo"] for name in "bc"] == ["FP8_PER_CHANNEL_PER_TOKEN", "FP8"]


PROBES = [
    f"{top}.{layer}.{last}"
    for top in ("mtp", "draft", "x.mtp")
    for layer in (3, 7, 61, 128)
    for last in ("q_proj", "k_proj", "gate", "gate_proj")
]


@pytest.mark.parametrize(
    "regex",
    [
        r"^mtp.*",
        r".*\.gate$",
        r".*mtp\.61\..*_proj$",
        "draft.7.gate",
    ],
)
def test_a_regular_expression_crosses_as_wildcards_and_returns(tmp_path, regex):
    source = write_model(tmp_path / "m", W.compressed("a", 2), stating(CT, ignore=[f"re:{regex}"]))
    target, _, said = converted(source, "modelopt")
    wildcards, back = modelopt_file(target)["exclude_modules"], converted(target, CT)[1]["ignore"]
    meant = [name for name in PROBES if re.match(regex, name)]
    assert (bool(meant), "leaves behind" in said) == (True, False)
    assert [name for name in PROBES if any(fnmatchcase(name, w) for w in wildcards)] == meant
    assert [name for name in PROBES if is_ignored(name, back)] == meant


def is_ignored(name, ignore):
    return any(re.match(p[3:], name) if p.startswith("re:") else p == name for p in ignore)


def test_wildcards_and_whole_modules_cross(tmp_path):
    stated = stating("modelopt", exclude_modules=["mtp.[!3].?_proj", "draft.61"])
    ignore = converted(write_model(tmp_path / "m", W.modelopt("a", 2), stated), CT)[1]["ignore"]
    assert [name for name in PROBES if is_ignored(name, ignore)] == [
        *("mtp.7.q_proj", "mtp.7.k_proj"),
        *(name for name in PROBES if name.startswith("draft.61.")),
    ]


def test_an_exclusion_that_cannot_cross_is_reported(tmp_path):
    ignore = ["re:(?!a).*", r"re:\w+\.fc", "re:(", "re:" + "(x|y)" * 40, "MoEGate", "re:a"]
    source = write_model(tmp_path / "m", W.compressed("a", 2), stating(CT, ignore=ignore))
    _, config, said = converted(source, "modelopt")
    assert "leaves behind the exclusion 're:(?!a).*' and 4 more" in said
    assert config["ignore"] == ["MoEGate", "lm_head"]


def test_deepseeks_experts_and_fp8_layers(tmp_path):
    w = Weight(4, 64, block=32)
    tensors = {"h.experts.0.w2.weight": w.packed.view("i1"), "h.experts.0.w2.scale": w.scales}
    tensors |= {"h.wo.weight": np.ones((256, 128), E4M3), "h.wo.scale": np.full((2, 1), 4, E8M0)}
    stated = stating("fp8", weight_block_size=[128, 128])
    target, config, said = converted(write_model(tmp_path / "m", tensors, stated), CT)
    experts, dense = config["config_groups"].values()
    assert (experts["format"], experts["input_activations"]) == ("mxfp4-pack-quantized", None)
    assert "activations of 'h.experts.0.w2.weight'" in said
    assert dense["input_activations"]["group_size"] == 128
    assert (la.load(target)["h.wo.weight"] == 4).all()


def test_a_setting_that_cannot_cross_is_reported(tmp_path):
    stated = stating(CT, kv_cache_scheme={"num_bits": 8, "strategy": "attn_head"})
    _, config, said = converted(
        write_model(tmp_path / "m", W.compressed("a", 2), stated), "modelopt"
    )
    assert "kv_cache_scheme" not in config
    assert "leaves behind the source's setting 'kv_cache_scheme'" in said


@pytest.mark.parametrize("convention", ["modelopt", CT])
def test_a_fused_group_that_a_server_would_misread_is_refused(tmp_path, convention):
    apart = W.modelopt("h.q_a_proj", 2) | W.modelopt("h.kv_a_proj_with_mqa", 4)
    unlike = W.modelopt("h.w1", 2) | {"h.w3.weight": floats(4, 32)}
    for tensors, cause in ((apart, "different tensor scales"), (unlike, "not quantized alike")):
        source = la.load(write_model(tmp_path / "m", tensors))
        for target in ("out", "out.safetensors"):
            with pytest.raises(la.CheckpointError, match=f"as one matrix, and they .*{cause}"):
                la.save(tmp_path / target, source, convention)
            assert not (tmp_path / target).exists()


@pytest.mark.parametrize(
    ("kind", "bias", "head"),
    [("whisper", "a", "proj_out"), ("roberta", "lm_head", "lm_head.decoder")],
)
def test_a_tied_head_under_another_name_is_ignored(tmp_path, kind, bias, head):
    tensors = {"a.weight": floats(4, 16), f"{bias}.bias": np.ones(4, BF16)}
    succeed(
        "quantize", write_model(tmp_path / "m", tensors, {"model_type": kind}), tmp_path / "out"
    )
    assert head in la.load(tmp_path / "out").config["quantization_config"]["ignore"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("head", ["language_model.lm_head", "embed_out"])
def test_a_quantized_head_is_targeted_and_not_excluded(tmp_path, head):
    la.save(tmp_path, {f"{head}.weight": la.quantize(floats(4, 32), "mxfp4")}, "compressed-tensors")
    stated = la.load(tmp_path).config["quantization_config"]
    assert head in stated["config_groups"]["group_0"]["targets"]
    assert not any(name in head for name in stated["ignore"])

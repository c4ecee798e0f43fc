import json

import numpy as np
import pytest

import layoutalg as la
from tests.layoutalg.checkpoints.files import (
    BF16,
    NORM,
    Weight,
    contents,
    f32,
    run,
    succeed,
    write,
    write_gguf,
)

ODD = "[red]\x1b[2J:smile:\n<b>"


@pytest.fixture
def model(tmp_path):
    random = np.random.default_rng(0)
    modules = ["embed_tokens", "lm_head", "h.0.mlp.gate", "h.0.mlp.down_proj"]
    modules += [f"h.0.attn.{part}_proj" for part in "qkv"]
    tensors = {
        f"{name}.weight": ((i + 1) * random.standard_normal((8, 64))).astype(BF16)
        for i, name in enumerate(modules)
    }
    odd = {"h.0.odd.weight": np.ones((4, 24), BF16), "norm.weight": NORM}
    folder = write(tmp_path / "model" / "model.safetensors", tensors | odd).parent
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "tokenizer.json").write_text("{}")
    (folder / "diary.txt").write_text("private")
    return folder


def quantized_in(path):
    return {n: t for n, t in la.load(path).items() if isinstance(t, la.QuantizedTensor)}


@pytest.mark.parametrize(
    ("options", "scheme", "convention"),
    [
        ([], "nvfp4", "compressed-tensors"),
        (["--method", "search", "--to", "modelopt"], "nvfp4", "modelopt"),
        (["--scheme", "mxfp4"], "mxfp4", "compressed-tensors"),
        (["--scheme", "int4"], "int4", "layoutalg"),
    ],
)
def test_quantize(model, options, scheme, convention):
    target = model.with_name("out")
    result = succeed("quantize", model, target, *options)
    assert not result.stderr
    for said in (
        "quantized 4 of 9",
        "an embedding",
        "a router",
        "an output head",
        "not whole blocks",
    ):
        assert said in result.stdout
    source, found = la.load(model), la.load(target)
    assert (list(found), found.convention) == (list(source), convention)
    assert found.config["model_type"] == "llama"
    assert {"tokenizer.json", "diary.txt"} & {*contents(target)} == {"tokenizer.json"}
    for name, q in quantized_in(target).items():
        assert (name.endswith("_proj.weight"), q.scheme.name) == (True, scheme)
        assert la.error_report(source[name], q).relative_error < 0.13


def test_q_k_and_v_share_a_tensor_scale(model):
    succeed("quantize", model, model.with_name("out.safetensors"))
    found = quantized_in(model.with_name("out.safetensors"))
    assert len({float(q.tensor_scale) for name, q in found.items() if "attn" in name}) == 1
    assert len({float(q.tensor_scale) for q in found.values()}) == 2


def test_choosing_layers_and_their_importance(model):
    target, name = model.with_name("out"), "h.0.mlp.down_proj.weight"
    succeed("quantize", model, target, "--only", "lm_head", "--only", "_proj", "--skip", "down")
    assert len(quantized_in(target)) == 4
    assert "lm_head" not in la.load(target).config["quantization_config"]["ignore"]
    weights = f32(np.arange(64) % 16 == 0)
    file = write(model.with_name("i.safetensors"), {name: weights})
    succeed("quantize", model, target, "--method", "search", "--importance", file, "--overwrite")
    expected = la.quantize(la.load(model)[name], method="search", importance=weights)
    assert (la.load(target)[name].scales == expected.scales).all()


def test_overwriting_leaves_nothing_of_the_other_model(model):
    target, bare = model.with_name("out"), model.with_name("bare")
    succeed("quantize", model, target)
    write(bare / "model.safetensors", {"a.weight": np.ones((4, 16), BF16)})
    succeed("quantize", bare, target, "--overwrite")
    assert sorted(contents(target)) == ["config.json", "model.safetensors"]
    assert list(la.load(target).config) == ["quantization_config"]


def test_convert(model):
    first, second = model.with_name("first"), model.with_name("second")
    succeed("quantize", model, first)
    result = succeed("convert", first, second, "--to", "modelopt")
    assert result.stderr.startswith("warning: the conversion is not exact")
    assert result.stderr.count("\n") == 1
    assert {"tokenizer.json", "hf_quant_config.json"} <= {*contents(second)}
    for name, q in quantized_in(first).items():
        assert (la.load(second)[name].packed == q.packed).all()


def test_inspect_lists_anomalies_and_keeps_names_as_text(tmp_path):
    bad = Weight(4, 32)
    bad.bytes[1, 1] = 0x7F
    tensors = Weight(4, 32).modelopt(ODD) | bad.modelopt("nan") | Weight(4, 32).modelopt("zero", 0)
    tensors |= Weight(4, 32).modelopt("awq") | {
        "awq.pre_quant_scale": NORM,
        "inf": f32([np.inf, 1]),
    }
    path = write(tmp_path / "a.safetensors", tensors)

    result = run("inspect", path)
    table = result.stdout
    assert result.exit_code == 1
    assert "\x1b" not in table
    (line,) = (line for line in table.splitlines() if "[red]" in line)
    assert line.split() == [
        r"[red]\x1b[2J:smile:\n<b>.weight",
        "nvfp4",
        "4",
        "x",
        "32",
        "76",
        "bytes",
        "4.75",
    ]
    assert "4 anomalies" in table

    rows = {
        row["name"]: row for row in json.loads(run("inspect", path, "--json").stdout)["tensors"]
    }
    assert (rows[f"{ODD}.weight"]["shape"], rows[f"{ODD}.weight"]["anomalies"]) == ([4, 32], [])
    causes = {
        "nan.weight": "is NaN",
        "zero.weight": "is zero",
        "awq.weight": "AWQ",
        "inf": "infinite",
    }
    assert all(cause in rows[name]["anomalies"][0] for name, cause in causes.items())


def test_a_mistake_gets_one_line_and_changes_nothing(model):
    out, done = model.with_name("out"), model.with_name("done")
    succeed("quantize", model, done)
    nan = write(model.with_name("nan.safetensors"), {f"{ODD}.weight": np.full((2, 16), np.nan)})
    shard = write(model.with_name("m-00001-of-00002.safetensors"), {"a.weight": NORM})
    gguf = write_gguf(model.with_name("m.gguf"), {"a.weight": np.ones((4, 16), "f4")})
    before = contents(model.parent)
    for arguments, cause in [
        (["inspect", model / "gone"], "there is no file"),
        (["inspect", model / "config.json"], "name the model's folder"),
        (["quantize", shard, out], "only one shard"),
        (["quantize", model, done], "pass --overwrite"),
        (["quantize", model, model, "--overwrite"], "is the source"),
        (["quantize", model, model / "model.safetensors", "--overwrite"], "is the source"),
        (["quantize", done, out], "quantized already"),
        (["quantize", model, out, "--scheme", "fp3"], "unknown scheme 'fp3'"),
        (["quantize", model, out, "--method", "best"], "unknown method 'best'"),
        (
            ["quantize", model, out, "--scheme", "mxfp4", "--to", "modelopt"],
            "modelopt holds only nvfp4",
        ),
        (["quantize", model, out, "--skip", "typo"], "'typo' matches no tensor"),
        (["quantize", model, out, "--skip", "*"], "no layer to quantize"),
        (["quantize", model, out.with_suffix(".gguf")], "out.gguf': give a .safetensors file"),
        (["quantize", nan, out], "cannot quantize nan at position (0, 0)"),
        (["quantize", gguf, out], "no reader would load a folder"),
        (["convert", model, out, "--to", "modelopt"], "no 4-bit weights"),
        (["convert", done, out, "--to", "awq"], "cannot write the convention 'awq'"),
    ]:
        result = run(*arguments)
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
        assert cause in result.stderr
        assert "\x1b" not in result.output
    assert contents(model.parent) == before


@pytest.mark.parametrize(
    ("tensors", "status"),
    [
        (Weight(4, 32).modelopt("a") | {"mask": f32([-np.inf])}, 0),
        (Weight(4, 32).modelopt("a", 0), 0),
        (Weight(4, 32).modelopt("a", 3e38), 1),
        (Weight(4, 32).compressed("a", 0), 1),
        (Weight(128, 64).modelopt("a"), 1),
        ({"a.weight": f32([[1, np.nan]])}, 1),
    ],
)
def test_inspect_fails_if_a_weight_is_unreadable_or_not_finite(tmp_path, tensors, status):
    assert run("inspect", write(tmp_path / "a.safetensors", tensors)).exit_code == status

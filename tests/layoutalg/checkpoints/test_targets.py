"""The commands lose no file of the target's, and none of the source's."""

import json

import pytest

import layoutalg as la
from tests.layoutalg.checkpoints.files import (
    NORM,
    Weight,
    contents,
    floats,
    run,
    succeed,
    write,
    write_model,
    write_shards,
)

FLOATS = {"a.weight": floats(4, 16)}
MINE = ("LICENSE", "vocabulary.ipynb", "tokenizer_notes.md", "processing_data.py", "w2v.model")


def refused(root, cause, *arguments):
    before = contents(root)
    result = run(*arguments, "--overwrite")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert cause in result.stderr
    assert contents(root) == before


def test_a_folder_that_is_no_model_is_refused(tmp_path):
    source, target = write_model(tmp_path / "source", FLOATS), tmp_path / "project"
    write(target / "my_adapter.safetensors", FLOATS)
    (target / "config.json").write_text('{"my": "app"}')
    refused(tmp_path, "no model to replace", "quantize", source, target)
    with pytest.raises(la.CheckpointError, match="no model's config"):
        la.save(target, la.load(source), overwrite=True)


def test_only_the_earlier_models_files_go(tmp_path):
    source = write_model(tmp_path / "source", FLOATS, LICENSE="new", vocab__json="{}")
    target = write_shards(tmp_path / "target", {"old": NORM}, {"older": NORM})
    (target / "config.json").write_text('{"auto_map": {"AutoModel": "old_code.Model"}}')
    (target / "old_code.py").write_text("from .helper import x\nimport processing_data")
    for name in ("helper.py", "tokenizer.json", "vocab.json", *MINE):
        (target / name).write_text("mine")
    write(target / "model-00009-of-00009.safetensors", FLOATS)
    result = succeed("quantize", source, target, "--overwrite")
    found = contents(target)
    new = {"config.json", "model.safetensors", "model.safetensors.index.json", "vocab.json"}
    assert {*found} == {*new, *MINE, "helper.py", "model-00009-of-00009.safetensors"}
    assert {found[name] for name in MINE} == {b"mine"}
    assert found["vocab.json"] == b"{}"
    assert "left behind LICENSE: the target has a file of its own" in result.stdout
    assert b"00009" not in found["model.safetensors.index.json"]  # so no server loads it


def test_only_the_models_own_configs_condemn_code(tmp_path):
    files = {"remote__py": "mine", "app__py": "mine", "my_config__json": {"auto_map": ["app.A"]}}
    target = write_model(tmp_path / "target", FLOATS, {"auto_map": ["a/b--remote.A"]}, **files)
    write(target / "old_mtp.safetensors", {"mtp": NORM})
    succeed("quantize", write_model(tmp_path / "source", FLOATS), target, "--overwrite")
    assert {"remote.py", "app.py", "old_mtp.safetensors"} < {*contents(target)}
    source = write_model(tmp_path / "source", FLOATS, {"auto_map": ["app.B"]}, app__py="new")
    refused(tmp_path, "is in the way of 'app.py'", "quantize", source, target)


@pytest.mark.filterwarnings("error")
def test_saving_in_place_leaves_nothing_behind(tmp_path):
    write(write_model(tmp_path, FLOATS) / "copy.safetensors", FLOATS)
    la.save(tmp_path, la.load(tmp_path), overwrite=True)
    assert {*contents(tmp_path)} == {
        "config.json",
        "copy.safetensors",
        "model.safetensors",
        "model.safetensors.index.json",
    }


@pytest.mark.parametrize("target", ["out", "out.safetensors"])
@pytest.mark.parametrize("has_a_config", [True, False])
def test_save_lists_each_file_that_it_leaves_behind(tmp_path, target, has_a_config):
    files = dict.fromkeys(("README__md", "a__bin", "b__bin", "tokenizer__json"), "{}")
    source = write_model(tmp_path / "m", FLOATS, **files)
    write(source / "vae" / "more.safetensors", FLOATS)
    if not has_a_config:
        (source / "config.json").unlink()
    with pytest.warns(UserWarning, match="left behind") as caught:
        la.save(tmp_path / target, la.load(source))
    said = " ".join(str(warning.message) for warning in caught)
    for name in contents(source).keys() - {"model.safetensors", "vae"}:
        assert (name in said.replace("no config.json", "")) != (tmp_path / target / name).exists()


def test_floats_beside_an_old_statement_are_quantized(tmp_path):
    old = {"quantization": {"quant_algo": "NVFP4"}}
    source, target = write_model(tmp_path / "m", FLOATS, hf_quant_config__json=old), tmp_path / "o"
    result = succeed("quantize", source, target, "--to", "modelopt")
    assert "left behind an old quantization config" in result.stdout
    assert la.load(target).config["quantization_config"]["quant_algo"] == "W4A16_NVFP4"


def test_an_index_cannot_condemn_other_files(tmp_path):
    target = write_model(tmp_path / "target", FLOATS, notes__txt="mine")
    index = {"weight_map": {"a.weight": "model.safetensors", "b": "notes.txt"}}
    (target / "model.safetensors.index.json").write_text(json.dumps(index))
    succeed("quantize", write_model(tmp_path / "source", FLOATS), target, "--overwrite")
    assert (target / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("command", [["quantize"], ["convert", "--to", "layoutalg"]])
def test_a_target_that_is_holds_or_hides_the_source(tmp_path, command):
    real = write_model(tmp_path / "real", FLOATS | Weight(4, 16).modelopt("b"))
    inner = write_shards(real / "inner", FLOATS, {"b": NORM})
    named = write(tmp_path / "named" / "weights.safetensors", FLOATS).parent
    for name, link in (("soft", "symlink_to"), ("hard", "hardlink_to")):
        (tmp_path / name).mkdir()
        getattr(tmp_path / name / "model.safetensors", link)(real / "model.safetensors")
    (tmp_path / "alias").symlink_to(real)
    borrower = write(tmp_path / "borrower" / "model.safetensors", FLOATS).parent
    (borrower / "config.json").symlink_to(real / "config.json")
    nested = write_model(tmp_path / "nested", FLOATS)
    (nested / "tokenizer").symlink_to(real)
    write(real / "mtp.safetensors", {"mtp": NORM})
    for source, target, cause in [
        (nested, real, "holds the source"),
        (real, real / "mtp.safetensors", "is part of the source"),
        (real, real, "is the source"),
        (real, tmp_path / "alias", "is the source"),
        (real, tmp_path / "soft", "is the source"),
        (tmp_path / "soft", real, "is the source"),
        (tmp_path / "soft", real / "model.safetensors", "is the source"),
        (tmp_path / "hard", real, "is the source"),
        (inner, real, "holds the source"),
        (borrower, real, "holds the source"),
        (inner, inner / "model.safetensors", "would hide the"),
        (named, named / "small.safetensors", "be loaded with it"),
    ]:
        refused(tmp_path, cause, *command, source, target)


def test_one_file_does_not_hide_another_models_shards(tmp_path):
    with pytest.raises(la.CheckpointError, match="would hide the model"):
        la.save(write_shards(tmp_path, FLOATS, {"b": NORM}) / "model.safetensors", FLOATS)


def test_one_file_never_leaves_its_folders_config_wrong(tmp_path):
    source, quantized = write_model(tmp_path / "source", FLOATS), tmp_path / "quantized"
    succeed("quantize", source, quantized)
    plain, sharded = write_model(tmp_path / "plain", FLOATS), tmp_path / "sharded"
    (write_shards(sharded, FLOATS, {"b": NORM}) / "config.json").write_text('{"model_type": "a"}')
    file, new = quantized / "model.safetensors", {"a.weight": la.quantize(FLOATS["a.weight"])}
    for target in (file, plain / "model.safetensors", la.load(sharded).files[0]):
        refused(tmp_path, "save the whole model to", "quantize", source, target, "--to", "modelopt")
    before = contents(tmp_path)
    for tensors in (FLOATS, new):
        with pytest.raises(la.CheckpointError, match="would not describe it"):
            la.save(file, tensors, overwrite=True)
    assert contents(tmp_path) == before
    la.save(plain / "model.safetensors", {"b": NORM}, overwrite=True)
    la.save(quantized / "other.safetensors", new)
    la.save(quantized, new, overwrite=True)
    assert la.load(quantized).config["quantization_config"]["quant_method"] == "modelopt"


def test_a_target_inside_the_source(tmp_path):
    write_model(tmp_path, FLOATS)
    write(tmp_path / "mtp.safetensors", {"mtp": NORM})
    for _ in range(2):
        result = succeed("quantize", tmp_path, tmp_path / "out", "--overwrite")
        assert ("left" in result.stdout, result.stderr) == (False, "")
    assert ".layoutalg-" not in succeed("quantize", tmp_path, tmp_path / "one.safetensors").stdout


def test_a_shard_that_the_index_adds_is_read(tmp_path):
    write_model(tmp_path, FLOATS)
    write(tmp_path / "model_mtp.safetensors", {"mtp": NORM})
    index = {"weight_map": {"a.weight": "model.safetensors", "mtp": "model_mtp.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert list(la.load(tmp_path)) == ["a.weight", "mtp"]


def test_weights_that_the_index_omits_are_carried_or_warned_of(tmp_path):
    source, target = write_shards(tmp_path / "source", FLOATS, {"b": NORM}), tmp_path / "out"
    write(source / "mtp.safetensors", {"mtp.fc.weight": floats(4, 16)})
    write(source / "model.fp16.safetensors", FLOATS)
    assert "'mtp.safetensors' holds weights" in succeed("inspect", source).stdout
    result = succeed("quantize", source, target)
    assert contents(target)["mtp.safetensors"] == contents(source)["mtp.safetensors"]
    assert b"mtp" not in contents(target)["model.safetensors.index.json"]
    assert "mtp.fc" in la.load(target).config["quantization_config"]["ignore"]
    assert "left behind model.fp16.safetensors" in result.stdout


def test_a_models_own_code_is_carried_and_the_rest_is_listed(tmp_path):
    source = write_model(
        tmp_path / "source",
        FLOATS,
        preprocessor_config__json={"auto_map": {"AutoProcessor": ["owner/name--vision.P", None]}},
        vision__py="from .parts.resize import resize",
        other__py="",
        README__md="",
    )
    for name in ("parts/resize.py", "runs/log.txt", ".git/HEAD"):
        (source / name).parent.mkdir()
        (source / name).write_text("")
    package = {"__init__": "", "crop": "", "resize": "from . import (\n    crop,\n)"}
    for name, code in package.items():
        (source / "parts" / f"{name}.py").write_text(code)
    said = succeed("quantize", source, tmp_path / "out").stdout
    carried = {"vision.py", "other.py", *(f"parts/{name}.py" for name in package)}
    assert carried < {*contents(tmp_path / "out")}
    assert "left behind .git/, README.md, runs/log.txt: not known" in said
    said = succeed("quantize", source, tmp_path / "out.safetensors").stdout
    assert "README.md, config.json, other.py" in said


def test_save_replaces_nothing_unasked(tmp_path):
    model, file = write_model(tmp_path / "m", FLOATS), write(tmp_path / "a.safetensors", FLOATS)
    pickled = tmp_path / "pickled"
    pickled.mkdir()
    (pickled / "config.json").write_text('{"model_type": "bert"}')
    (pickled / "pytorch_model.bin").write_text("")
    before, new = contents(tmp_path), {"b.weight": la.quantize(FLOATS["a.weight"])}
    for target in (model, model / "model.safetensors", file, pickled):
        with pytest.raises(FileExistsError, match=f"{target.name}' exists; .* overwrite=True"):
            la.save(target, new)
    assert contents(tmp_path) == before
    la.save(model, new, overwrite=True)
    assert (list(la.load(model)), la.load(model).config["model_type"]) == (["b.weight"], "llama")


def test_a_config_with_no_weights_is_completed_and_not_lost(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert", "hidden_size": 8}')
    with pytest.raises(FileExistsError, match=r"config\.json' exists"):
        la.save(tmp_path, FLOATS, config={"model_type": "bert"})
    la.save(tmp_path, FLOATS)
    assert la.load(tmp_path).config["hidden_size"] == 8


def test_the_later_modules_of_a_sentence_transformer_are_copied(tmp_path):
    source = write_model(tmp_path / "m", FLOATS, modules__json="[]")
    write_model(source / "2_Dense", {"linear.weight": floats(4, 16)})
    assert "left" not in succeed("quantize", source, tmp_path / "out").stdout
    assert contents(tmp_path / "out" / "2_Dense") == contents(source / "2_Dense")

"""Folders as users have them, and damaged files."""

import json
import pickle
import struct
from argparse import Namespace
from functools import reduce

import gguf
import numpy as np
import pytest
from gguf.scripts.gguf_convert_endian import convert_byteorder

import layoutalg as la
from tests.layoutalg.checkpoints.files import (
    BF16,
    NORM,
    Weight,
    f32,
    write,
    write_gguf,
    write_shards,
)

INDEX = "model.safetensors.index.json"


def refused(path, cause):
    with pytest.raises(la.CheckpointError, match=cause):
        la.load(path)


@pytest.mark.parametrize("keep", [0, 5, 40, -1])
def test_a_truncated_file(tmp_path, keep):
    path = write(tmp_path / "a.safetensors", Weight(4, 32).modelopt("a"))
    path.write_bytes(path.read_bytes()[:keep])
    refused(path, r"a\.safetensors.*truncated")


def test_a_gguf_file_cut_anywhere(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"a": np.ones(8, np.float32)})
    whole = path.read_bytes()
    for keep in range(1, len(whole)):
        path.write_bytes(whole[:keep])
        refused(path, "is truncated")


def test_a_gguf_header_with_absurd_counts(tmp_path):
    def with_array(item, count):
        header = struct.pack("<4sIQQQ1sIIQ", b"GGUF", 3, 1, 1, 1, b"k", 9, item, count)
        (tmp_path / "a.gguf").write_bytes(header + bytes(64))
        return tmp_path / "a.gguf"

    refused(with_array(0, 2**60), "is truncated")
    refused(with_array(8, 2**60), "the limit is")
    refused(with_array(99, 1), "not a readable GGUF")


def test_an_oversized_header(tmp_path):
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", 2**40) + b"{}")
    refused(tmp_path, "header of at most 100 MB.*too large")


def test_a_git_lfs_pointer(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(tmp_path, "git lfs pull")


@pytest.mark.parametrize("escape", ["../x.safetensors", "a/../../x.safetensors", "..\\x", None])
def test_an_index_that_points_outside_its_folder(tmp_path, escape):
    outside = write(tmp_path / "x.safetensors", {"a": NORM})
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / INDEX).write_text(
        json.dumps({"weight_map": {"a": escape or str(outside)}})
    )
    refused(tmp_path / "model", "points outside its folder")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"weight_map": {"a": 1}}', "no 'weight_map'"),
        ("[" * 100_000, "nested too deeply"),
        ('{"weight_map": {"z": "model-00001-of-00001.safetensors"}}', "puts 'z' in .* lacks it"),
    ],
    ids=range(5),
)
def test_a_damaged_index(tmp_path, text, cause):
    (write_shards(tmp_path, {"a": NORM}) / INDEX).write_text(text)
    refused(tmp_path, cause)


def test_links_hidden_twins_and_a_config_from_windows(tmp_path):
    blob, folder = write(tmp_path / "blob", {"a": NORM}), tmp_path / "snapshot é"
    folder.mkdir()
    (folder / "weights.safetensors").symlink_to(blob)
    (folder / "._weights.safetensors").write_bytes(b"\0\5\26\7")
    (folder / "config.json").write_text('{"name": "é"}\r\n', encoding="utf-8-sig")
    found = la.load(str(folder))
    assert (list(found), found.config) == (["a"], {"name": "é"})


def test_one_name_in_two_files(tmp_path):
    for name in "xy":
        write(tmp_path / f"{name}.safetensors", {"a": NORM})
    refused(tmp_path, r"'a' is in both 'x\.safetensors' and 'y\.safetensors'")


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    refused(tmp_path, "pickles are never opened")
    refused(tmp_path / "pytorch_model.bin", "is a pickle")
    refused(
        (tmp_path / "pytorch_model.bin").rename(tmp_path / "a.safetensors"), "not a safetensors"
    )
    assert not (tmp_path / "sprung").exists()


def test_names_come_in_the_order_of_their_numbers(tmp_path):
    names = ["h.2.w", "h.10.w", "norm"]
    assert list(la.load(write(tmp_path / "a.safetensors", dict.fromkeys(names, f32(1))))) == names


def test_a_big_endian_gguf(tmp_path, monkeypatch):
    w = Weight(4, 64)
    tensors = {
        "bf16": (f32([1, 2, 3]).astype(BF16).view("u1"), "BF16"),
        "f16": np.float16([1, 2, 3]),
        "a.weight": (w.ggml(4), "NVFP4"),
        "a.scale": f32([2]),
        "q8": (gguf.quantize(np.ones((1, 32), "f4"), gguf.GGMLQuantizationType.Q8_0), "Q8_0"),
    }
    path = write_gguf(tmp_path / "a.gguf", tensors)
    monkeypatch.setattr("builtins.input", lambda _: "YES")
    convert_byteorder(gguf.GGUFReader(path, "r+"), Namespace(order="big", dry_run=False))
    found = la.load(path)
    assert found["bf16"].tolist() == found["f16"].tolist() == [1, 2, 3]
    assert (found["a.weight"].dequantize() == w.values(2)).all()
    with pytest.raises(la.CheckpointError, match="big-endian Q8_0"):
        found["q8"]


def test_a_renamed_part_of_a_split_gguf(tmp_path):
    w = Weight(4, 64)

    def write_part(name, number, tensors):
        def add_keys(writer):
            writer.add_uint16("split.no", number)
            writer.add_uint16("split.count", 2)

        return write_gguf(tmp_path / name, tensors, add_keys)

    first = write_part("model.gguf", 0, {"a.weight": (w.ggml(4), "NVFP4")})
    refused(first, "part 2 is missing.*-00002-of-00002.gguf")
    refused(write_part("rest.gguf", 1, {"a.scale": f32([2])}), "part 1 is missing")
    assert (la.load(tmp_path)["a.weight"].dequantize() == w.values(2)).all()


def test_nested_arrays_in_a_gguf_header(tmp_path):
    def holding(value):
        return write_gguf(tmp_path / "a.gguf", {"a": f32([7])}, lambda w: w.add_array("k", value))

    assert la.load(holding([[1, 2], [3]]))["a"] == la.load(holding([[["x"], ["yz"]]]))["a"] == 7
    refused(holding(reduce(lambda inner, _: [inner], range(40), [1])), "the limit is 32")


def test_second_copies_of_the_weights_are_not_read(tmp_path):
    for name in ("unet", "unet.fp16", "consolidated"):
        write(tmp_path / f"{name}.safetensors", {"a": NORM})
    assert [file.name for file in la.load(tmp_path).files] == ["unet.safetensors"]


def test_weights_in_subfolders_are_listed(tmp_path):
    for name in ("unet", "vae"):
        write(tmp_path / name / "model.safetensors", {"a": NORM})
    refused(tmp_path, "only in subfolders: unet, vae; name one")


def test_only_a_model_id_is_looked_for_on_the_hub(tmp_path):
    for path in ("out/model.safetensors", "./out/model", "model", tmp_path / "gone"):
        with pytest.raises(FileNotFoundError, match=r"there is no file or folder '[^']*'$"):
            la.load(path)

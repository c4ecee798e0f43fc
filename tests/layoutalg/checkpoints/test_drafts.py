"""A save that fails or is killed, at any step, loses nothing and can be run again."""

import itertools
import os
import shutil

import numpy as np
import pytest

import layoutalg as la
from layoutalg.checkpoints.files import drafts
from layoutalg.checkpoints.write import shards
from tests.layoutalg.checkpoints.files import NORM, contents, floats, succeed, write_model

Q = la.quantize(floats(4, 32))
OLD, NEW = {"old.weight": Q}, {"a.weight": Q, "b.weight": Q}


def record_each_step(monkeypatch, folder, save):
    """Copy the folder before each rename and removal. A copy is what a kill then would leave."""
    copies = []

    def copy_first(real):
        def step(*arguments, **options):
            copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))
            real(*arguments, **options)

        return step

    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 100)
        patch.setattr(os, "replace", copy_first(os.replace))
        patch.setattr(shutil, "rmtree", copy_first(shutil.rmtree))
        save()
    assert len(copies) > 5
    return copies


def test_a_killed_save_leaves_one_whole_model_and_can_be_run_again(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    la.save(folder, OLD, config={"is": "old"})
    options = {"config": {"is": "new"}, "overwrite": True}
    for killed in record_each_step(monkeypatch, folder, lambda: la.save(folder, NEW, **options)):
        if (killed / "config.json").exists():  # other loaders start from it
            assert len([*killed.glob("*.safetensors")]) in (1, 2)
            assert len([*killed.glob("[!.]*")]) in (3, 5)
        found = la.load(shutil.copytree(killed, f"{killed}-read"))
        assert {*found} == {*(OLD if found.config["is"] == "old" else NEW)}
        la.save(killed, NEW, **options)
        assert sorted(contents(killed)) == [
            "config.json",
            "hf_quant_config.json",
            "model.safetensors",
        ]


def test_a_killed_command_needs_no_overwrite_to_run_again(tmp_path, monkeypatch):
    tensors = {f"{name}.weight": floats(4, 32) for name in "ab"}
    source, target = write_model(tmp_path / "m", tensors, tokenizer__json="{}"), tmp_path / "out"
    *unfinished, _ = record_each_step(
        monkeypatch, target, lambda: succeed("quantize", source, target)
    )
    for killed in unfinished:
        with pytest.raises(la.CheckpointError, match="holds no"):
            la.load(shutil.copytree(killed, f"{killed}-read"))
        succeed("quantize", source, killed)
        assert sorted(contents(killed)) == ["config.json", "model.safetensors", "tokenizer.json"]


def test_the_only_copy_of_an_old_model_is_never_removed(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    la.save(folder, OLD)
    weights = (folder / "model.safetensors").read_bytes()
    copies = record_each_step(monkeypatch, folder, lambda: la.save(folder, NEW, overwrite=True))
    killed = next(copy for copy in copies if not (copy / "model.safetensors").exists())
    write_model(killed, {"theirs": NORM})  # so the old model cannot be put back
    with pytest.warns(UserWarning, match="may be the only copy"):
        la.save(killed, NEW, overwrite=True)
    assert [file.read_bytes() for file in killed.glob(".*/old/model.safetensors")] == [weights]
    assert not [*killed.glob(".*/new")]


def test_the_draft_of_a_running_save_is_left_alone(tmp_path):
    with drafts.open_draft(tmp_path) as draft:
        (draft / "first.txt").write_text("1")
        la.save(tmp_path / "second.safetensors", NEW)
    assert sorted(contents(tmp_path)) == ["first.txt", "second.safetensors"]


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_an_interrupted_save_leaves_the_old_files(tmp_path, monkeypatch, name):
    la.save(tmp_path / name, OLD)
    before, real = contents(tmp_path), os.replace
    for failing in itertools.count():

        def interrupt(*paths, calls=itertools.count(-failing)):  # noqa: B008
            if next(calls) == 0:
                raise KeyboardInterrupt
            real(*paths)

        monkeypatch.setattr(os, "replace", interrupt)
        try:
            la.save(tmp_path / name, NEW, overwrite=True)
            break
        except KeyboardInterrupt:
            assert contents(tmp_path) == before
    assert (failing, {*la.load(tmp_path / name)}) == (1 if "." in name else 7, {*NEW})


def test_a_full_disk_is_reported_under_the_users_path(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not write '.*my-model'") as caught:
            la.save(tmp_path / "my-model", {"a": np.ones(10_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert drafts.PREFIX not in str(caught.value)
    assert not contents(tmp_path)

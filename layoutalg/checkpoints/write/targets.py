"""The files that a save may replace. A file that is not provably a model's is never removed."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from layoutalg.checkpoints.config.quantization import KEY, Quantization, without_quantization
from layoutalg.checkpoints.files import drafts, locating, side_files
from layoutalg.checkpoints.files.json_file import read_object
from layoutalg.checkpoints.files.locating import CONFIG, INDEX, MODELOPT_FILE, WEIGHTS
from layoutalg.checkpoints.files.stored import Entry
from layoutalg.checkpoints.read.checkpoint import Checkpoint, open_checkpoint
from layoutalg.errors import CheckpointError

OUR_NAMES = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_OF_A_MODELS_CONFIG = {"model_type", "architectures", "_class_name", KEY}
_ELSEWHERE = "choose another folder"


class Exists(CheckpointError, FileExistsError):
    """A save would replace something, and was not told to."""

    def __str__(self) -> str:
        return f"{str(self.args[0])!r} exists; pass --overwrite or overwrite=True to replace it"


def is_one_file(path: Path) -> bool:
    if path.suffix in (".gguf", ".bin", ".pt", ".pth", ".npz", ".json", ".safetensor"):
        raise CheckpointError(f"cannot write {str(path)!r}: give a .safetensors file or a folder")
    return path.suffix == ".safetensors"


def list_weights(folder: Path) -> set[str]:
    """List the weights files that a loader would open here, under the names that models have."""
    names = {path.name for path in folder.glob("*.safetensors") if not path.is_dir()}
    listed = {WEIGHTS, *locating.read_index_if_any(folder / INDEX).values()}
    return names & listed or set(filter(OUR_NAMES.fullmatch, names))


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse to replace a file or a model unasked."""
    if is_one_file(path):
        is_taken = os.path.lexists(path)
        if path.name == WEIGHTS and not is_taken and (shards := list_weights(path.parent)):
            raise CheckpointError(
                f"{str(path)!r} would hide the model in {min(shards)!r} and the other shards; "
                "choose another name or folder"
            )
    elif os.path.lexists(path) and not path.is_dir():
        raise CheckpointError(f"{str(path)!r} is a file; give a .safetensors file or a folder")
    else:
        has_weights = any(side_files.is_weights(file.name) for file in path.glob("*"))
        is_taken = bool(list_weights(path)) or (has_weights and (path / CONFIG).exists())
    if is_taken and not overwrite:
        raise Exists(path)


def check_fits_config(path: Path, is_quantized: bool) -> None:
    """Refuse one file that a folder would load under a config that was not written for it."""
    folder, config = path.parent, {}
    with suppress(CheckpointError):  # a file of that name may be no model's
        config = read_object(folder / CONFIG)
    if not (is_one_file(path) and config.keys() & _OF_A_MODELS_CONFIG):
        return
    says_quantized = Quantization(config, read_object(folder / MODELOPT_FILE)).in_folder
    _, loaded = locating.choose_weights({*os.listdir(folder), path.name}, folder.joinpath)
    if (is_quantized or says_quantized) and path.name in loaded:
        raise CheckpointError(
            f"{str(path)!r} would be read under the {CONFIG} beside it, which would not describe "
            f"it; save the whole model to {str(folder)!r}, which updates both, or {_ELSEWHERE}"
        )


def list_stale(
    folder: Path,
    config: dict[str, Any],
    overwrite: bool,
    source: Checkpoint | None,
    model: Checkpoint | None,
) -> set[str]:
    """List the files that a save removes. `model` is the source, if it brings its side files."""
    weights = list_weights(folder)
    theirs = {} if weights else read_object(folder / CONFIG)
    if any(config.get(key) != value for key, value in without_quantization(theirs).items()):
        if not theirs.keys() & _OF_A_MODELS_CONFIG:
            raise CheckpointError(f"{str(folder / CONFIG)!r} is no model's config; {_ELSEWHERE}")
        if not overwrite:
            raise Exists(folder / CONFIG)
    files = [] if source is None else source.files
    loaded = {name for name in weights if any(is_same(folder / name, file) for file in files)}
    is_in_place = loaded or (source is not None and is_same(folder, source.folder))
    if is_in_place and (lost := weights - loaded):
        raise CheckpointError(f"{str(folder / min(lost))!r} was not loaded, and would be removed")
    if weights and model is not None and not is_in_place:
        weights |= side_files.list_own_files(folder)  # another model's tokenizer must not stay
    return {*weights, CONFIG, INDEX, MODELOPT_FILE}


def check_only_replaces(folder: Path, names: list[str], stale: set[str]) -> None:
    for name in {*names} - stale:
        if os.path.lexists(folder / name):
            raise CheckpointError(f"{str(folder / name)!r} is no part of its model; {_ELSEWHERE}")


def read_addition(source: Checkpoint, name: str) -> dict[str, Entry]:
    """Read the entries of a file that the index omits, if they are floats that the model lacks.

    Such a file holds a part that servers load apart, such as multi-token prediction.
    """
    is_a_copy = name.startswith((".", "consolidated")) or OUR_NAMES.fullmatch(name)
    if name.endswith(".safetensors") and source._found.is_whole and not (is_a_copy or "/" in name):
        with suppress(CheckpointError):
            entries = open_checkpoint(source.folder / name)._entries
            is_plain = not any(entry.is_quantized for entry in entries.values())
            return entries if is_plain and not entries.keys() & {*source, *source._tensors} else {}
    return {}


def check_no_other_files(target: Path) -> None:
    """The commands write into a folder only if it is empty or holds a model."""
    drafts.undo_killed_swaps(target)
    held = sorted(path.name for path in target.glob("[!.]*"))
    if held and not list_weights(target):
        raise CheckpointError(
            f"{str(target)!r} holds {held[0]!r} and no model to replace ({WEIGHTS} or its "
            "shards), so it is left alone even with --overwrite; choose a new or an empty folder"
        )


def check_apart(target: Path, source: Checkpoint) -> None:
    """The commands never change what their source loads as, by any route or link."""
    replaced = [target, *(target / name for name in list_weights(target))]
    if any(is_same(a, b) for a in replaced for b in (source.folder, *source.files)):
        raise CheckpointError(f"{str(target)!r} is the source, which would be lost; choose another")
    # A target may lie in the source's folder, and its files are then not the source's.
    beside = [source.folder.resolve() / name for name in side_files.list_others(source._found)]
    beside = [file for file in beside if not file.is_relative_to(target.resolve())]
    places = {hop.parent for file in (*source.files, *beside) for hop in _follow_links(file)}
    if any(is_same(target, holder) for place in places for holder in (place, *place.parents)):
        raise CheckpointError(f"{str(target)!r} holds the source's files; {_ELSEWHERE}")
    if is_one_file(target) and is_same(target.parent, source.folder) and _hides(target, source):
        raise CheckpointError(f"{str(target)!r} would hide the source, or be loaded with it")
    if is_same(target, source.folder / target.name) and read_addition(source, target.name):
        raise CheckpointError(f"{str(target)!r} is part of the source, and would be lost")


def _hides(file: Path, source: Checkpoint) -> bool:
    """Say whether the source's folder would load otherwise with this file in it."""
    if not source._found.is_whole:
        return file.name == WEIGHTS and not file.exists()
    names, fetch = os.listdir(source.folder), source.folder.joinpath
    before = locating.choose_weights(names, fetch)
    return locating.choose_weights([*names, file.name], fetch) != before


def _follow_links(path: Path) -> Iterator[Path]:
    """Yield a file, and each link on the way to it, under the real name of its folder."""
    for _ in range(40):  # as many as Linux follows
        path = path.parent.resolve() / path.name
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


def is_same(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and a.samefile(b)

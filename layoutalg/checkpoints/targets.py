"""What writing to a path may replace. A file that is not provably a model's is never removed."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from layoutalg.checkpoints import companions, finding
from layoutalg.checkpoints.checkpoint import Checkpoint
from layoutalg.checkpoints.finding import CONFIG, INDEX, WEIGHTS
from layoutalg.checkpoints.json_file import read_object
from layoutalg.checkpoints.stated import KEY, MODELOPT_FILE
from layoutalg.errors import CheckpointError

OUR_NAMES = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_OF_A_MODELS_CONFIG = {"model_type", "architectures", "_class_name", KEY}


def is_one_file(path: Path) -> bool:
    if path.suffix in (".gguf", ".bin", ".pt", ".pth", ".npz", ".json", ".safetensor"):
        raise CheckpointError(f"cannot write {path.name!r}: give a .safetensors file or a folder")
    return path.suffix == ".safetensors"


def earlier_weights(folder: Path) -> set[str]:
    """The weights files that a loader would open here, under the names that models have."""
    if not folder.is_dir():
        return set()
    names = {path.name for path in folder.glob("*.safetensors") if not path.is_dir()}
    listed = finding.listed_by_index(folder) | {WEIGHTS}
    return names & listed or set(filter(OUR_NAMES.fullmatch, names))


def check_folder(folder: Path, source: Checkpoint | None, *, brings_a_config: bool) -> bool:
    """Refuses what `save` would lose. Says whether the folder's model is the source itself."""
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{str(folder)!r} is a file; give a .safetensors file or a folder")
    earlier = earlier_weights(folder)
    if not earlier and brings_a_config:
        theirs = read_object(folder / CONFIG)
        if theirs and not theirs.keys() & _OF_A_MODELS_CONFIG:
            raise CheckpointError(
                f"{str(folder / CONFIG)!r} is no model's config, and would be replaced; "
                "choose another folder"
            )
    if source is None:
        return False
    loaded = {name for name in earlier if any(_same(folder / name, f) for f in source.files)}
    is_in_place = bool(loaded) or _same(folder, source.folder)
    if is_in_place and (lost := earlier - loaded):
        raise CheckpointError(
            f"{min(lost)!r} was not loaded, and saving to its folder would remove it"
        )
    return is_in_place


def check_hides_no_shards(file: Path) -> None:
    """Loaders open a model.safetensors in place of the shards beside it."""
    if file.name == WEIGHTS and not file.exists() and (shards := earlier_weights(file.parent)):
        raise CheckpointError(
            f"{str(file)!r} would hide the model whose weights are in {min(shards)!r}; "
            "choose another name or folder"
        )


def check_free(target: Path, overwrite: bool) -> None:
    """The command replaces only a model, and only when told to."""
    is_file = is_one_file(target)
    held = sorted(os.listdir(target)) if target.is_dir() else []
    visible = [name for name in held if not name.startswith(".")]
    if visible and not is_file and not earlier_weights(target):
        raise CheckpointError(
            f"{str(target)!r} holds {visible[0]!r} and no model to replace ({WEIGHTS} or its "
            "shards), so it is left alone even with --overwrite; choose a new or an empty folder"
        )
    if (held or (os.path.lexists(target) and not target.is_dir())) and not overwrite:
        raise CheckpointError(f"{str(target)!r} exists; pass --overwrite to replace it")


def check_apart(target: Path, source: Checkpoint) -> None:
    """The command never changes what its source loads as, by any route or link."""
    replaced = [target, *(target / name for name in earlier_weights(target))]
    if any(_same(a, b) for a in replaced for b in (source.folder, *source.files)):
        raise CheckpointError(f"{str(target)!r} is the source, which would be lost; choose another")
    names = companions.listing(source.folder) if source._found.is_whole or source.config else []
    # A target may lie in the source's folder, and its files are then not the source's.
    own = source.folder.resolve()
    beside = [own / name for name in names if not (own / name).is_relative_to(target.resolve())]
    places = {hop.parent for file in (*source.files, *beside) for hop in _hops(file)}
    if any(_same(target, holder) for place in places for holder in (place, *place.parents)):
        raise CheckpointError(f"{str(target)!r} holds the source's files; choose another folder")
    if is_one_file(target) and _same(target.parent, source.folder) and _changes(target, source):
        raise CheckpointError(
            f"{str(target)!r} would hide the source, or be loaded with it; choose another folder"
        )


def stale_files(folder: Path, *, is_replaced: bool) -> set[str]:
    """What goes when a model is written here. Another's tokenizer must not stay beside it."""
    earlier = earlier_weights(folder)
    its_own = companions.provably_its_own(folder) if earlier and is_replaced else ()
    return {*earlier, *its_own, CONFIG, INDEX, MODELOPT_FILE}


def _changes(file: Path, source: Checkpoint) -> bool:
    """Whether the source's folder would load otherwise with this file in it."""
    if not source._found.is_whole:
        return file.name == WEIGHTS and not file.exists()
    names = os.listdir(source.folder)
    before, after = (
        finding.chosen(n, source.folder.joinpath) for n in (names, [*names, file.name])
    )
    return before != after


def _hops(path: Path) -> Iterator[Path]:
    """A file, and each link on the way to it, under the real name of its folder."""
    for _ in range(40):  # as many as Linux follows
        path = path.parent.resolve() / path.name
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


def _same(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and a.samefile(b)

"""Each file of the source's folder is copied to the target, or is left behind with a reason."""

import filecmp
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from layoutalg.checkpoints import companions, staging
from layoutalg.checkpoints.checkpoint import Checkpoint, opened
from layoutalg.checkpoints.finding import CONFIG, PICKLES, READABLE
from layoutalg.checkpoints.stated import MODELOPT_FILE
from layoutalg.checkpoints.stored import Entry
from layoutalg.checkpoints.targets import OUR_NAMES
from layoutalg.errors import CheckpointError

NOT_READ = "weights that are no part of the model as it loads"
IN_THE_WAY = "the target has a file of its own under that name, which stays"
_NOT_NEEDED = "not known to be part of a model"
_NO_CONFIG = f"the source has no {CONFIG}, so only its tensors are saved"
_NO_PLACE = "one file holds only tensors; give a folder as the target"


def other_files(source: Checkpoint) -> list[str]:
    """Those of the model's folder, but its weights. A lone file's neighbours are not its own."""
    if not (source._found.is_whole or source.config):
        return []
    read = {file.relative_to(source.folder).as_posix() for file in source.files}
    names = [*companions.listing(source.folder), *source._found.elsewhere]
    is_indexed = bool(source._found.promised)
    return [
        name
        for name in sorted(set(names))
        if name not in read and not (is_indexed and name.endswith("safetensors.index.json"))
    ]


def left_by_one_file(source: Checkpoint, target: Path) -> dict[str, str]:
    is_in_place = target.exists() and any(map(target.samefile, source.files))
    return {} if is_in_place else _left(source, target, _NO_PLACE)


def left_without_a_config(source: Checkpoint, target: Path) -> dict[str, str]:
    return _left(source, target, _NO_CONFIG, but=(CONFIG, MODELOPT_FILE))


def _left(source: Checkpoint, target: Path, why: str, but: Collection[str] = ()) -> dict[str, str]:
    names = _outside(target, source, other_files(source))
    return {name: NOT_READ if is_weights(name) else why for name in names if name not in but}


def carry(
    source: Checkpoint, stage: Path, target: Path, stale: Collection[str]
) -> tuple[dict[str, str], dict[str, Entry]]:
    """Returns what is left behind and why, and the tensors of the weights files that it copied.

    `stale` are the files of `target` that may be replaced.
    """
    left = _left(source, target, _NOT_NEEDED, but=(CONFIG, MODELOPT_FILE))
    names = list(left)
    additions = {name: found for name in names if (found := _addition(source, name))}
    for name in (*companions.to_carry(source.folder, names), *additions):
        left.pop(name, None)
        top = name.partition("/")[0]
        if top in stale or not os.path.lexists(target / top):
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.folder / name, stage / name)
        elif not ((target / name).is_file() and _equal(source.folder / name, target / name)):
            left[name] = IN_THE_WAY
    return left, {key: entry for entries in additions.values() for key, entry in entries.items()}


def check_is_no_part(source: Checkpoint, target: Path) -> None:
    """A weights file that is carried with the model is the source too, though it is not loaded."""
    for name in other_files(source) if target.is_file() else ():
        file = source.folder / name
        if file.is_file() and file.samefile(target) and _addition(source, name):
            raise CheckpointError(f"{str(target)!r} is part of the source, and would be lost")


def is_weights(name: str) -> bool:
    return name.endswith((*READABLE, *PICKLES)) and not name.startswith(".")


def _addition(source: Checkpoint, name: str) -> dict[str, Entry]:
    """The tensors of a file that the index omits, if they are floats that the model lacks.

    Such a file holds a part that servers load apart, such as multi-token prediction.
    """
    is_a_copy = name.startswith((".", "consolidated")) or OUR_NAMES.fullmatch(name)
    if is_a_copy or "/" in name or not name.endswith(".safetensors") or not source._found.is_whole:
        return {}
    try:
        entries = opened(source.folder / name)._entries
    except CheckpointError:
        return {}
    is_plain = not any(e.convention or e.is_foreign or e.doubt for e in entries.values())
    return entries if is_plain and not entries.keys() & {*source, *source._tensors} else {}


def _outside(target: Path, source: Checkpoint, names: list[str]) -> list[str]:
    """The target may lie in the source's folder."""
    inside = Path(os.path.relpath(target.resolve(), source.folder.resolve()))
    names = [name for name in names if staging.PREFIX not in name]
    return [name for name in names if not inside.parts or not Path(name).is_relative_to(inside)]


def _equal(a: Path, b: Path) -> bool:
    return a.samefile(b) or filecmp.cmp(a, b, shallow=False)

"""Each file of the source's folder is copied to the target, or is left behind with a reason."""

import filecmp
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from layoutalg.checkpoints.files import side_files
from layoutalg.checkpoints.files.locating import CONFIG, MODELOPT_FILE
from layoutalg.checkpoints.files.stored import Entry
from layoutalg.checkpoints.read.checkpoint import Checkpoint, open_checkpoint
from layoutalg.checkpoints.write.targets import OUR_NAMES
from layoutalg.errors import CheckpointError


def list_left(source: Checkpoint, target: Path, why: str) -> dict[str, str]:
    """Give each of the source's other files a reason to stay. The target may lie among them."""
    inside = Path(os.path.relpath(target.resolve(), source.folder.resolve()))
    return {
        name: side_files.NOT_READ if side_files.is_weights(name) else why
        for name in side_files.list_others(source._found)
        if not (inside.parts and Path(name).is_relative_to(inside))
        and (target.suffix == ".safetensors" or name not in (CONFIG, MODELOPT_FILE))
    }


def copy_side_files(
    source: Checkpoint, draft: Path, target: Path, stale: Collection[str]
) -> tuple[dict[str, str], dict[str, Entry]]:
    """Return what is left behind and why, and the tensors of the weights files that were copied.

    `stale` are the files of `target` that may be replaced.
    """
    left = list_left(source, target, "not known to be part of a model")
    additions = {name: found for name in left if (found := read_addition(source, name))}
    for name in (*side_files.choose_to_copy(source.folder, list(left)), *additions):
        del left[name]
        top, theirs = name.partition("/")[0], target / name
        if top in stale or not os.path.lexists(target / top):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.folder / name, draft / name)
        elif not (theirs.is_file() and filecmp.cmp(source.folder / name, theirs, shallow=False)):
            if name.endswith((".py", ".safetensors")) or top != name:  # the model would use it
                raise CheckpointError(f"{str(target / top)!r} is in the way of {name!r}; move it")
            left[name] = "the target has a file of its own under that name, which stays"
    return left, {key: entry for entries in additions.values() for key, entry in entries.items()}


def read_addition(source: Checkpoint, name: str) -> dict[str, Entry]:
    """Read the entries of a file that the index omits, if they are floats that the model lacks.

    Such a file holds a part that servers load apart, such as multi-token prediction.
    """
    is_a_copy = name.startswith((".", "consolidated")) or OUR_NAMES.fullmatch(name)
    if is_a_copy or "/" in name or not name.endswith(".safetensors") or not source._found.is_whole:
        return {}
    try:
        entries = open_checkpoint(source.folder / name)._entries
    except CheckpointError:
        return {}
    is_plain = not any(entry.is_quantized for entry in entries.values())
    return entries if is_plain and not entries.keys() & {*source, *source._tensors} else {}

"""`save`: a file or a model's folder, written a tensor at a time."""

import filecmp
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from layoutalg.checkpoints.config.architectures import list_model_types
from layoutalg.checkpoints.config.quantization import KEY, Quantization
from layoutalg.checkpoints.files import drafts, locating, side_files
from layoutalg.checkpoints.files.json_file import read_object, write_json
from layoutalg.checkpoints.files.locating import CONFIG, INDEX, MODELOPT_FILE, WEIGHTS
from layoutalg.checkpoints.files.stored import Entry, sort_by_reason
from layoutalg.checkpoints.read.checkpoint import Checkpoint
from layoutalg.checkpoints.write import configs, shards, targets
from layoutalg.checkpoints.write.encoding import Encoder
from layoutalg.errors import CheckpointError

_ONE_FILE = "one file holds only tensors; give a folder as the target"


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    convention: str = "modelopt",
    *,
    config: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Write arrays, PyTorch tensors and `QuantizedTensor`s in a convention.

    The conventions are "modelopt", "compressed-tensors", "gpt-oss" and "layoutalg". A path that
    ends in .safetensors is one file. Any other is a model's folder, and gets `config` as its
    config.json, with the quantization described in it. A loaded checkpoint brings its own config
    and tokenizer, and a warning lists the files of its folder that stay behind. A file or a model
    at `path` is replaced only with `overwrite=True`, and only once all is written.
    """
    for value in (tensors, {} if config is None else config):
        if not isinstance(value, Mapping):
            raise CheckpointError(f"tensors and config are mappings, not a {type(value).__name__}")
    given = None if config is None else dict(config)
    write(Path(path).expanduser(), tensors, convention, given, overwrite, tensors)


def write(
    path: Path,
    tensors: Mapping[str, Any],
    convention: str,
    config: dict[str, Any] | None,
    overwrite: bool,
    names: Iterable[str],
    *,
    is_a_command: bool = False,
) -> tuple[int, list[str]]:
    """Write the tensors, check them, and only then put them in place. Return the bytes and notes.

    A command replaces the target's config and tokenizer even if its source has none. It prints what
    is left behind, where the library warns.
    """
    is_one_file = targets.is_one_file(path)
    if is_one_file and config is not None:
        raise CheckpointError(f"{str(path)!r} has no place for a config; save to a folder")
    folder = path.parent if is_one_file else path
    drafts.remove_killed_drafts(folder)
    source = tensors if isinstance(tensors, Checkpoint) else None
    # The source counts as a model if its config and side files go with its tensors.
    model = source if source is not None and (is_a_command or source.config) else None
    old = Quantization(config or {}).undo_conversion() if source is None else source._quantization
    if config is None:
        config = read_object(path / CONFIG) if model is None else model.config
    encoder = Encoder(tensors, convention, old, list_model_types(config))
    targets.check_free(path, overwrite)
    stale = set() if is_one_file else targets.list_stale(path, config, overwrite, source, model)
    if source is not None:  # whose headers show a fault before anything is written
        configs.check_entries(source._entries, encoder)
    try:
        with drafts.open_draft(folder, stale) as draft:
            shards.write_shards(draft, names, encoder, split=not is_one_file)
            written = Checkpoint(locating.find(draft), convention)
            configs.check_entries(written._entries, encoder)
            targets.check_fits_config(path, any(e.is_quantized for e in written._entries.values()))
            left, losses = _list_left(source, path, model is not None), list[str]()
            if not is_one_file:
                added = {} if model is None else _copy_side_files(model, draft, path, stale, left)
                has_others = {file.name for file in path.glob("[!.]*.safetensors")} - stale
                if has_others or (model is not None and model._found.promised and added):
                    _add_index(draft, written)
                files = configs.make_configs(config, added | written._entries, encoder, losses)
                for name, content in files.items():
                    write_json(draft / name, content)
                targets.check_only_replaces(path, os.listdir(draft), stale)
                if source is not None and targets.is_same(path, source.folder):
                    left = {}
            elif source is not None and old.in_header and source.convention != convention:
                left[f"the header's {KEY}"] = _ONE_FILE
            nbytes = written.nbytes
            del written  # Windows renames no file that is mapped
            if is_one_file:
                (draft / WEIGHTS).rename(draft / path.name)
            losses += [f"left behind {', '.join(n)}: {why}" for why, n in sort_by_reason(left)]
            inexact, notes = encoder.list_changes()
            # A warning that is made an error stops the save before anything is replaced.
            for message in inexact if is_a_command else inexact + losses:
                warnings.warn(message, stacklevel=3)
    except OSError as error:
        if error.filename and drafts.PREFIX not in str(error):  # it names the user's path
            raise
        cause = error.strerror or re.sub(r"\S*\.layoutalg-\S*", "", str(error))
        raise OSError(f"could not write {str(path)!r}: {cause}") from error
    return nbytes, notes + losses


def _add_index(draft: Path, written: Checkpoint) -> None:
    """Without an index, a server would load every weights file of the folder as a shard."""
    if not (draft / INDEX).exists():
        shards.write_index(draft, dict.fromkeys(written._tensors, WEIGHTS), written.nbytes)


def _list_left(source: Checkpoint | None, target: Path, is_a_model: bool) -> dict[str, str]:
    """Give each of the source's other files a reason to stay. The target may lie among them."""
    if source is None or any(targets.is_same(target, own) for own in source.files):
        return {}
    why = "not known to be part of a model" if is_a_model else f"the source has no {CONFIG}"
    rewritten = {CONFIG, MODELOPT_FILE}
    if targets.is_one_file(target):
        why, rewritten = _ONE_FILE, set()
    inside = Path(os.path.relpath(target.resolve(), source.folder.resolve()))
    return {
        name: side_files.NOT_READ if side_files.is_weights(name) else why
        for name in side_files.list_others(source._found)
        if not (name in rewritten or (inside.parts and Path(name).is_relative_to(inside)))
    }


def _copy_side_files(
    model: Checkpoint, draft: Path, target: Path, stale: set[str], left: dict[str, str]
) -> dict[str, Entry]:
    """Copy files, and take them off `left`. Return the tensors of the weights files among them."""
    additions = {name: found for name in left if (found := targets.read_addition(model, name))}
    for name in (*side_files.choose_to_copy(model.folder, list(left)), *additions):
        del left[name]
        top, ours, theirs = name.partition("/")[0], model.folder / name, target / name
        if top in stale or not os.path.lexists(target / top):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ours, draft / name)
        elif not (theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False)):
            if name.endswith((".py", ".safetensors")) or top != name:  # the model would use it
                raise CheckpointError(f"{str(target / top)!r} is in the way of {name!r}; move it")
            left[name] = "the target has a file of its own under that name, which stays"
    return {key: entry for entries in additions.values() for key, entry in entries.items()}

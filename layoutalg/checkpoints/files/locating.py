"""From a path to the files that hold its tensors."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from layoutalg.checkpoints.files import drafts
from layoutalg.checkpoints.files.json_file import read_object
from layoutalg.errors import CheckpointError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
MODELOPT_FILE = "hf_quant_config.json"

READABLE = (".safetensors", ".gguf")
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.safetensors|\.gguf)")
_VARIANT = re.compile(r"\.(fp16|bf16|fp32|fp8|ema|non_ema)(?=[.-])")
_MOST_LISTED = 20


class NotFound(CheckpointError, FileNotFoundError):
    """A checkpoint, or one of its files, is not there."""


class Found(NamedTuple):
    folder: Path
    files: list[Path]
    promised: dict[str, str]
    """The file in which an index puts each tensor."""
    is_whole: bool = True
    """Whether a model's folder was named, and not one of its files."""
    elsewhere: tuple[str, ...] = ()
    """The files of its repository that were not downloaded."""
    on_the_hub: str | None = None
    """The folder's `hf://` address, with a last slash."""


def find(path: Path) -> Found:
    if path.is_dir():
        drafts.undo_killed_swaps(path)
        promised, names = choose_weights(os.listdir(path), lambda index: path / index)
        if not names:
            below = (p for depth in ("*", "*/*", "*/*/*") for p in path.glob(depth))
            held = (p.relative_to(path).as_posix() for p in below)
            raise explain_no_weights(f"{path}{os.sep}", held)
        return Found(path, check_present(path, names), promised)
    if path.suffix in PICKLES:
        raise CheckpointError(f"{str(path)!r} is a pickle, which is never opened; use safetensors")
    if not path.is_file():
        raise CheckpointError(f"{str(path)!r} is not a regular file, so it cannot be mapped")
    if path.name.endswith(".index.json"):
        promised = read_index(path)
        return Found(path.parent, check_present(path.parent, promised.values()), promised)
    if path.suffix == ".json":
        raise CheckpointError(f"{str(path)!r} holds no tensors; name the model's folder")
    names = list_shards(path.name) if path.suffix == ".gguf" else [path.name]
    return Found(path.parent, check_present(path.parent, names), {}, is_whole=False)


def choose_weights(
    listing: Collection[str], fetch: Callable[[str], Path]
) -> tuple[dict[str, str], list[str]]:
    """Return a folder's index, and the names of the files that are the model's weights.

    The folder may be on disk or on the Hub, so an index is read through `fetch`.
    """
    # macOS leaves a hidden twin of each file in archives and on shared disks.
    names = sorted(name for name in listing if not name.startswith("."))
    if WEIGHTS in names:
        # Loaders prefer it to an index of shards. An index that lists it adds files to it.
        promised = read_index_if_any(fetch(INDEX)) if INDEX in names else {}
        is_listed = WEIGHTS in promised.values()
        return (promised, sorted(set(promised.values()))) if is_listed else ({}, [WEIGHTS])
    # Mistral's consolidated files, and a variant such as x.fp16.safetensors, are second copies.
    plain = {_drop_shard_number(name) for name in names if not _VARIANT.search(name)}
    firsts = [
        n
        for n in names
        if not (_VARIANT.search(n) and _drop_shard_number(_VARIANT.sub("", n)) in plain)
    ]
    if any(n.endswith(".safetensors") and not n.startswith("consolidated") for n in firsts):
        firsts = [name for name in firsts if not name.startswith("consolidated")]
    indexes = [name for name in firsts if name.endswith(".safetensors.index.json")]
    if INDEX in indexes or len(indexes) == 1:
        promised = read_index(fetch(INDEX if INDEX in indexes else indexes[0]))
        return promised, sorted(set(promised.values()))
    for suffix in READABLE:
        if files := [name for name in firsts if name.endswith(suffix)]:
            return {}, sorted({shard for name in files for shard in list_shards(name)})
    return {}, []


def _drop_shard_number(name: str) -> str:
    """Two copies of a model may be cut into different numbers of shards."""
    return _SHARD.sub(r"\1\4", name)


def explain_no_weights(prefix: str, held: Iterable[str]) -> NotFound:
    """Make the error for a folder with no weights. `prefix` and a held name make a path."""
    names = [name for name in held if not name.startswith(".") and "/." not in name]
    if folders := sorted({n.rpartition("/")[0] for n in names if n.endswith(READABLE)} - {""}):
        return offer_choices(prefix, "has weights only in subfolders", folders)
    return NotFound(
        f"{prefix[:-1]!r} holds no .safetensors or .gguf file, and pickles are never opened"
    )


def offer_choices(prefix: str, cause: str, names: list[str]) -> NotFound:
    more = f" and {len(names) - _MOST_LISTED} more" if names[_MOST_LISTED:] else ""
    return NotFound(
        f"{prefix[:-1]!r} {cause}: {', '.join(names[:_MOST_LISTED])}{more}; "
        f"name one, as in {prefix + names[0]!r}"
    )


def list_shards(name: str) -> list[str]:
    """List a file, and the others that a name such as x-00001-of-00003 promises."""
    match = _SHARD.fullmatch(name)
    if not match:
        return [name]
    stem, _, count, suffix = match.groups()
    return sorted({name, *(f"{stem}-{i:05}-of-{count}{suffix}" for i in range(1, int(count) + 1))})


def read_index(index: Path) -> dict[str, str]:
    promised = read_object(index).get("weight_map")
    if not isinstance(promised, dict) or not all(isinstance(s, str) for s in promised.values()):
        raise CheckpointError(f"{str(index)!r} has no 'weight_map' from tensors to file names")
    for name in set(promised.values()):
        # By the name alone, because the files of a Hugging Face cache are links that lead out.
        spelled = PureWindowsPath(name)
        if spelled.anchor or ".." in spelled.parts:
            raise CheckpointError(f"{str(index)!r} points outside its folder, to {name!r}")
    return {tensor: name.removeprefix("./") for tensor, name in promised.items()}


def read_index_if_any(index: Path) -> dict[str, str]:
    """A damaged index beside whole weights is a file like any other."""
    try:
        return read_index(index)
    except CheckpointError:
        return {}


def check_present(folder: Path, names: Iterable[str]) -> list[Path]:
    for name in (ordered := sorted(set(names))):
        if not os.path.isfile(folder / name):
            raise NotFound(f"the shard {name!r} is missing from {str(folder)!r}")
    return [folder / name for name in ordered]

"""From a path to the files that hold its tensors."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from layoutalg.checkpoints.json_file import read_object
from layoutalg.errors import CheckpointError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"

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
        promised, names = chosen(os.listdir(path), lambda index: path / index)
        if not names:
            below = (p for depth in ("*", "*/*", "*/*/*") for p in path.glob(depth))
            held = (p.relative_to(path).as_posix() for p in below)
            raise nothing_to_open(f"{path}{os.sep}", held)
        return Found(path, present(path, names), promised)
    if path.suffix in PICKLES:
        raise CheckpointError(f"{str(path)!r} is a pickle, which is never opened; use safetensors")
    if not path.is_file():
        raise CheckpointError(f"{str(path)!r} is not a regular file, so it cannot be mapped")
    if path.name.endswith(".index.json"):
        promised = weight_map(path)
        return Found(path.parent, present(path.parent, promised.values()), promised)
    if path.suffix == ".json":
        raise CheckpointError(f"{str(path)!r} holds no tensors; name the model's folder")
    names = whole_set(path.name) if path.suffix == ".gguf" else [path.name]
    return Found(path.parent, present(path.parent, names), {}, is_whole=False)


def chosen(
    listing: Collection[str], fetch: Callable[[str], Path]
) -> tuple[dict[str, str], list[str]]:
    """Of the names in a folder, what its index promises and which files are the model's weights.

    The folder may be on disk or on the Hub, so an index is read through `fetch`.
    """
    # macOS leaves a hidden twin of each file in archives and on shared disks.
    names = sorted(name for name in listing if not name.startswith("."))
    if WEIGHTS in names:
        # Loaders prefer it to an index of shards. An index that lists it adds files to it.
        promised = weight_map_if_any(fetch(INDEX)) if INDEX in names else {}
        is_listed = WEIGHTS in promised.values()
        return (promised, sorted(set(promised.values()))) if is_listed else ({}, [WEIGHTS])
    # Mistral's consolidated files, and a variant such as x.fp16.safetensors, are second copies.
    plain = {_unnumbered(name) for name in names if not _VARIANT.search(name)}
    firsts = [
        n for n in names if not (_VARIANT.search(n) and _unnumbered(_VARIANT.sub("", n)) in plain)
    ]
    if any(n.endswith(".safetensors") and not n.startswith("consolidated") for n in firsts):
        firsts = [name for name in firsts if not name.startswith("consolidated")]
    indexes = [name for name in firsts if name.endswith(".safetensors.index.json")]
    if INDEX in indexes or len(indexes) == 1:
        promised = weight_map(fetch(INDEX if INDEX in indexes else indexes[0]))
        return promised, sorted(set(promised.values()))
    for suffix in READABLE:
        if files := [name for name in firsts if name.endswith(suffix)]:
            return {}, sorted({shard for name in files for shard in whole_set(name)})
    return {}, []


def _unnumbered(name: str) -> str:
    """Two copies of a model may be cut into different numbers of shards."""
    return _SHARD.sub(r"\1\4", name)


def nothing_to_open(prefix: str, held: Iterable[str]) -> NotFound:
    """For a folder with no weights of its own. `prefix` and a name that it holds make a path."""
    names = [name for name in held if not name.startswith(".") and "/." not in name]
    if folders := sorted({n.rpartition("/")[0] for n in names if n.endswith(READABLE)} - {""}):
        return one_of(prefix, "has weights only in subfolders", folders)
    pickles = any(name.endswith(PICKLES) for name in names)
    return NotFound(
        f"{prefix[:-1]!r} holds no .safetensors or .gguf file"
        + ", and its pickles are never opened" * pickles
    )


def one_of(prefix: str, cause: str, names: list[str]) -> NotFound:
    more = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    return NotFound(
        f"{prefix[:-1]!r} {cause}: {', '.join(names[:_MOST_LISTED])}{more}; "
        f"name one, as in {prefix + names[0]!r}"
    )


def whole_set(name: str) -> list[str]:
    """A file, and the others that a name such as x-00001-of-00003 promises."""
    match = _SHARD.fullmatch(name)
    if not match:
        return [name]
    stem, _, count, suffix = match.groups()
    return sorted({name, *(f"{stem}-{i:05}-of-{count}{suffix}" for i in range(1, int(count) + 1))})


def weight_map(index: Path) -> dict[str, str]:
    promised = read_object(index).get("weight_map")
    if not isinstance(promised, dict) or not all(isinstance(s, str) for s in promised.values()):
        raise CheckpointError(f"{str(index)!r} has no 'weight_map' from tensors to file names")
    for name in set(promised.values()):
        # By the name alone, because the files of a Hugging Face cache are links that lead out.
        spelled = PureWindowsPath(name)
        if spelled.anchor or ".." in spelled.parts:
            raise CheckpointError(f"{str(index)!r} points outside its folder, to {name!r}")
    return {tensor: name.removeprefix("./") for tensor, name in promised.items()}


def weight_map_if_any(index: Path) -> dict[str, str]:
    """A damaged index beside whole weights is a file like any other."""
    try:
        return weight_map(index)
    except CheckpointError:
        return {}


def listed_by_index(folder: Path) -> set[str]:
    return set(weight_map_if_any(folder / INDEX).values())


def present(folder: Path, names: Iterable[str]) -> list[Path]:
    for name in (ordered := sorted(set(names))):
        if not os.path.isfile(folder / name):
            raise NotFound(f"the shard {name!r} is missing from {str(folder)!r}")
    return [folder / name for name in ordered]

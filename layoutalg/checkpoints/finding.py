"""From what the user named to the files that hold its tensors."""

import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from layoutalg.errors import CheckpointError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
MAX_JSON_BYTES = 100_000_000

COMPANIONS = (
    "tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "special_tokens_map.json",
    "added_tokens.json", "chat_template*", "generation_config.json", "*processor_config.json",
    "modeling_*.py", "configuration_*.py", "tokenization_*.py", "processing_*.py",
    "LICENSE*", "NOTICE*",
)  # fmt: skip
"""The files that a model needs beside its weights and its config."""

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.safetensors|\.gguf)")
_MODEL_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


class NotFound(CheckpointError, FileNotFoundError):
    """A checkpoint, or one of its files, is not there."""


class Found(NamedTuple):
    folder: Path
    files: list[Path]
    promised: dict[str, str]
    """The file in which an index puts each tensor."""


def find(source: str | os.PathLike[str], revision: str | None = None) -> Found:
    path = Path(source).expanduser()
    if not path.exists():
        path = _downloaded(source, revision)
    elif revision is not None:
        raise CheckpointError(f"{str(path)!r} is on disk, and only a model id has a revision")
    if path.is_dir():
        return _in_folder(path)
    if path.suffix in _PICKLES:
        raise CheckpointError(f"{str(path)!r} is a pickle, which is never opened; use safetensors")
    if not path.is_file():
        raise CheckpointError(f"{str(path)!r} is not a regular file, so it cannot be mapped")
    if path.name.endswith(".index.json"):
        return _indexed(path)
    if path.suffix == ".json":
        raise CheckpointError(f"{str(path)!r} holds no tensors; name the model's folder")
    return Found(path.parent, _whole_set(path) if path.suffix == ".gguf" else [path], {})


def read_object(path: Path) -> dict[str, Any]:
    """A JSON file that holds an object."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{str(path)!r} is over the limit of 100 MB for a JSON file")
    return parse_object(path.read_bytes(), repr(str(path)))


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except ValueError as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}") from None
    except RecursionError:
        raise CheckpointError(f"{what} is nested too deeply") from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{what} must hold a JSON object, not a {type(found).__name__}")
    return found


def _visible(folder: Path, pattern: str) -> list[Path]:
    """macOS leaves a hidden twin of each file in archives and on shared disks."""
    return sorted(p for p in folder.glob(pattern) if p.is_file() and not p.name.startswith("."))


def _in_folder(folder: Path) -> Found:
    if (folder / WEIGHTS).is_file():
        return Found(folder, [folder / WEIGHTS], {})
    indexes = _visible(folder, INDEX) or _visible(folder, "*.safetensors.index.json")
    if len(indexes) == 1:
        return _indexed(indexes[0])
    files = _visible(folder, "*.safetensors") or _visible(folder, "*.gguf")
    if not files:
        pickles = any(path.suffix in _PICKLES for path in folder.iterdir())
        raise NotFound(
            f"{str(folder)!r} holds no .safetensors or .gguf file"
            + ", and its pickles are never opened" * pickles
        )
    return Found(folder, sorted({shard for path in files for shard in _whole_set(path)}), {})


def is_lone_shard(files: list[Path]) -> bool:
    match = _SHARD.fullmatch(files[0].name) if len(files) == 1 else None
    return match is not None and int(match[3]) > 1


def _whole_set(path: Path) -> list[Path]:
    """A file, and the others that a name such as x-00001-of-00003 promises."""
    match = _SHARD.fullmatch(path.name)
    if not match:
        return [path]
    stem, _, count, suffix = match.groups()
    names = (f"{stem}-{i:05}-of-{count}{suffix}" for i in range(1, int(count) + 1))
    return sorted({path, *(_shard(path.parent, name) for name in names)})


def _indexed(index: Path) -> Found:
    promised = read_object(index).get("weight_map")
    if not isinstance(promised, dict) or not all(isinstance(s, str) for s in promised.values()):
        raise CheckpointError(f"{str(index)!r} has no 'weight_map' from tensors to file names")
    names = sorted(set(promised.values()))
    for name in names:
        # By the name alone, because the files of a Hugging Face cache are links that lead out.
        spelled = PureWindowsPath(name)
        if spelled.anchor or ".." in spelled.parts:
            raise CheckpointError(f"{str(index)!r} points outside its folder, to {name!r}")
    return Found(index.parent, sorted({_shard(index.parent, name) for name in names}), promised)


def _shard(folder: Path, name: str) -> Path:
    if not os.path.isfile(folder / name):
        raise NotFound(f"the shard {name!r} is missing from {str(folder)!r}")
    return folder / name


def _downloaded(source: str | os.PathLike[str], revision: str | None) -> Path:
    """Only a string `owner/name` is a model id, unless it looks like a mistyped path."""
    path, missing = Path(source), f"there is no file or folder {os.fspath(source)!r}"
    if (
        not isinstance(source, str)
        or not _MODEL_ID.fullmatch(source)
        or path.suffix in (".safetensors", ".gguf", ".json", *_PICKLES)
    ):
        raise NotFound(missing)

    from huggingface_hub import snapshot_download

    wanted = ["*.safetensors", "*.safetensors.index.json", CONFIG, *COMPANIONS]
    try:
        return Path(
            snapshot_download(
                source,
                revision=revision,
                allow_patterns=wanted,
                ignore_patterns=["*/*", "consolidated*"],  # other copies of the same weights
            )
        )
    except (OSError, ValueError) as error:
        raise NotFound(
            f"{missing}, and no such model could be downloaded from Hugging Face "
            f"({type(error).__name__})"
        ) from error

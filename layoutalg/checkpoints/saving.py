"""`save`: a file or a model's folder, written a tensor at a time."""

import os
import re
import shutil
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from layoutalg.checkpoints.checkpoint import Checkpoint, quantization_config
from layoutalg.checkpoints.conventions import modelopt
from layoutalg.checkpoints.encoding import Encoder
from layoutalg.checkpoints.finding import COMPANIONS, CONFIG, INDEX, WEIGHTS, read_object
from layoutalg.checkpoints.shards import write_json, write_shards
from layoutalg.checkpoints.staging import staged
from layoutalg.errors import CheckpointError

_EARLIER_SAVE = re.compile(
    rf"model(-\d+-of-\d+)?\.safetensors|{re.escape(INDEX)}|{re.escape(modelopt.OWN_CONFIG)}"
)


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    convention: str = "modelopt",
    *,
    config: Mapping[str, Any] | None = None,
) -> None:
    """Write arrays and `QuantizedTensor`s as "modelopt", "compressed-tensors" or "layoutalg".

    A path that ends in .safetensors is one file. Any other is a model's folder, and gets `config`
    as its config.json, with the quantization described in it. A loaded checkpoint brings its own
    config and tokenizer. What is at `path` is replaced only once all is written.
    """
    if not isinstance(tensors, Mapping):
        raise CheckpointError(
            f"save takes a mapping of names to tensors, not a {type(tensors).__name__}"
        )
    if not isinstance(config, Mapping | None):
        raise CheckpointError(f"config is a mapping, as json.load gives it, not {config!r:.60}")
    source = tensors if isinstance(tensors, Checkpoint) else None
    encoder = Encoder(convention, partial(is_nvfp4, tensors))
    write(Path(path).expanduser(), tensors.items(), encoder, config, source, unchanged=True)


def is_nvfp4(tensors: Mapping[str, Any], name: str) -> bool:
    if isinstance(tensors, Checkpoint):
        return name in tensors and tensors._entries[name].kind == "nvfp4"
    return str(getattr(tensors.get(name), "scheme", None)) == "nvfp4"


def is_one_file(path: Path) -> bool:
    if path.suffix in (".gguf", ".bin", ".pt", ".pth", ".npz", ".json", ".safetensor"):
        raise CheckpointError(f"cannot write {path.name!r}: give a .safetensors file or a folder")
    return path.suffix == ".safetensors"


def write(
    path: Path,
    tensors: Iterable[tuple[str, Any]],
    encoder: Encoder,
    config: Mapping[str, Any] | None,
    source: Checkpoint | None,
    *,
    unchanged: bool,
    replace_all: bool = False,
) -> None:
    """`unchanged` says that the tensors are the source's own, so that its config still holds.

    With `replace_all`, the target's config and tokenizer go even if the source has none.
    """
    if is_one_file(path):
        if config is not None:
            raise CheckpointError(f"{path.name!r} has no place for a config; save to a folder")
        with staged(path.parent) as stage:
            write_shards(stage, tensors, encoder, split=False)
            (stage / WEIGHTS).rename(stage / path.name)
            _warn(encoder)
        return
    if path.exists() and not path.is_dir():
        raise CheckpointError(f"{str(path)!r} is a file; give a .safetensors file or a folder")
    in_place = source is not None and path.exists() and path.samefile(source.folder)
    if source is not None and in_place:
        unread = {file.name for file in path.glob("*.safetensors")} - {f.name for f in source.files}
        if lost := sorted(filter(_EARLIER_SAVE.fullmatch, unread)):
            raise CheckpointError(
                f"{lost[0]!r} was not loaded, and saving to its folder would remove it"
            )
    had_a_model = (path / CONFIG).is_file()
    brought = source.config if source is not None else {}
    replaced = had_a_model and not in_place and (replace_all or bool(brought))
    if config is None:
        config = (
            read_object(path / CONFIG) if had_a_model and not (replaced or brought) else brought
        )

    def is_stale(name: str) -> bool:
        """Another model's tokenizer must not stay beside this one's weights."""
        return bool(_EARLIER_SAVE.fullmatch(name)) or (replaced and _is_companion(path / name))

    with staged(path, is_stale) as stage:
        write_shards(stage, tensors, encoder, split=True)
        _write_configs(stage, dict(config), encoder, source if unchanged else None)
        if source is not None and source.config:
            for file in filter(_is_companion, source.folder.iterdir()):
                shutil.copyfile(file, stage / file.name)
        _warn(encoder)


def _is_companion(file: Path) -> bool:
    is_weights = file.suffix in (".safetensors", ".gguf")
    return any(map(file.match, COMPANIONS)) and file.is_file() and not is_weights


def _write_configs(
    stage: Path, config: dict[str, Any], encoder: Encoder, source: Checkpoint | None
) -> None:
    """`source` is the checkpoint whose own tensors these are."""
    before = quantization_config(source.config if source is not None else config)
    stated = encoder.config(before, unchanged=source is not None)
    config.pop("quantization_config", None)
    write_json(stage / CONFIG, config | ({"quantization_config": stated} if stated else {}))
    if not stated:
        return
    own = source.folder / modelopt.OWN_CONFIG if source is not None else None
    if stated is before and own and own.is_file():
        shutil.copyfile(own, stage / own.name)
    elif stated.get("quant_method") == modelopt.NAME:
        write_json(stage / modelopt.OWN_CONFIG, modelopt.own_config(stated))


def _warn(encoder: Encoder) -> None:
    """Before anything is replaced, so that a warning that is made an error stops the save."""
    for message in encoder.warnings():
        warnings.warn(message, stacklevel=4)

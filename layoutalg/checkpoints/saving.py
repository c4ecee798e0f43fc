"""`save`: a file or a model's folder, written a tensor at a time."""

import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layoutalg.checkpoints import carrying, describing, finding, targets, tools
from layoutalg.checkpoints.architectures import model_types
from layoutalg.checkpoints.checkpoint import Checkpoint
from layoutalg.checkpoints.conventions import native
from layoutalg.checkpoints.encoding import Encoder, some
from layoutalg.checkpoints.finding import CONFIG, INDEX, WEIGHTS
from layoutalg.checkpoints.json_file import object_at, read_object, write_json
from layoutalg.checkpoints.shards import write_index, write_shards
from layoutalg.checkpoints.staging import staged
from layoutalg.checkpoints.stated import (
    KEY,
    MODELOPT_FILE,
    Stated,
    with_statement,
    without_statements,
)
from layoutalg.errors import CheckpointError


@dataclass
class Outcome:
    """What a user should hear of a save."""

    nbytes: int
    warnings: list[str]
    notes: list[str]
    left_behind: dict[str, str] = field(default_factory=dict)
    """The source's files that are not in the target, and why."""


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
    config and tokenizer, and a warning lists the files of its folder that stay behind. What is at
    `path` is replaced only once all is written.
    """
    if not isinstance(tensors, Mapping):
        raise CheckpointError(
            f"save takes a mapping of names to tensors, not a {type(tensors).__name__}"
        )
    if not isinstance(config, Mapping | None):
        raise CheckpointError(f"config is a mapping, as json.load gives it, not {config!r:.60}")
    write(Path(path).expanduser(), tensors, convention, None if config is None else dict(config))


def write(
    path: Path,
    tensors: Mapping[str, Any],
    convention: str,
    config: dict[str, Any] | None = None,
    *,
    as_a_whole: bool = False,
    progress: Callable[[Iterable[str]], Iterable[str]] = iter,
) -> Outcome:
    """With `as_a_whole`, the source's folder takes the place of the model at `path`.

    That model's config and tokenizer then go even if the source has none. The caller lists the
    files that are left behind, so only those that may be missed get a warning.
    """
    source = tensors if isinstance(tensors, Checkpoint) else None
    brought = config if config is not None or source is None else source.config
    stated = Stated(config or {}).before_conversion() if source is None else source._stated
    encoder = Encoder(tensors, convention, stated, model_types(brought or {}))
    if targets.is_one_file(path):
        if config is not None:
            raise CheckpointError(f"{path.name!r} has no place for a config; save to a folder")
        return _to_file(path, progress(tensors), encoder, source, as_a_whole)
    if config is None and not as_a_whole:
        brought = brought or None
    return _to_folder(path, progress(tensors), encoder, source, brought, as_a_whole)


def _to_file(
    path: Path, names: Iterable[str], encoder: Encoder, source: Checkpoint | None, as_a_whole: bool
) -> Outcome:
    targets.check_hides_no_shards(path)
    with staged(path.parent) as stage:
        write_shards(stage, names, encoder, split=False)
        outcome = _outcome(_read_back(stage, encoder), encoder)
        if source is not None:
            outcome.left_behind = carrying.left_by_one_file(source, path)
            outcome.warnings += _about_what_is_left(outcome.left_behind, in_full=not as_a_whole)
        if encoder.stated.in_header and not encoder.is_as_stored:
            outcome.notes.append(f"left behind the header's {KEY}: only a folder has a config")
        (stage / WEIGHTS).rename(stage / path.name)
        _warn(outcome)
    return outcome


def _to_folder(
    path: Path,
    names: Iterable[str],
    encoder: Encoder,
    source: Checkpoint | None,
    config: dict[str, Any] | None,
    as_a_whole: bool,
) -> Outcome:
    """With no config, the folder's own is updated."""
    is_in_place = targets.check_folder(path, source, brings_a_config=bool(config))
    has_companions = source is not None and (as_a_whole or bool(source.config))
    stale = targets.stale_files(path, is_replaced=has_companions and not is_in_place)
    config = read_object(path / CONFIG) if config is None else config
    with staged(path, stale) as stage:
        if not (as_a_whole and _copied(stage, source, encoder)):
            write_shards(stage, names, encoder, split=True)
        written = _read_back(stage, encoder)
        outcome = _outcome(written, encoder)
        left: dict[str, str] = {}
        if source is not None and has_companions:
            left, more = carrying.carry(source, stage, path, stale)
            if more and source._found.promised and not (stage / INDEX).exists():
                # Without an index, a server would load the added files as shards.
                write_index(stage, dict.fromkeys(written._tensors, WEIGHTS), written.nbytes)
            written = written._with(more | written._entries)
        elif source is not None:
            left = carrying.left_without_a_config(source, path)
        outcome.left_behind = {} if source is None or path.samefile(source.folder) else left
        outcome.warnings += _write_configs(stage, config, written, encoder, source)
        _check_replaces_no_other(stage, path, stale)
        outcome.warnings += _about_what_is_left(outcome.left_behind, in_full=not as_a_whole)
        outcome.warnings += _strays(stage, path, stale, source if as_a_whole else None)
        del written  # Windows renames no file that is mapped
        _warn(outcome)
    return outcome


def _read_back(stage: Path, encoder: Encoder) -> Checkpoint:
    """The config and the warnings go by what a reader finds, and not by what was meant."""
    return Checkpoint(finding.find(stage), encoder.convention)


def _outcome(written: Checkpoint, encoder: Encoder) -> Outcome:
    said = [*encoder.warnings(), *describing.doubts(written)]
    return Outcome(written.nbytes, said, list(encoder.notes()))


def _warn(outcome: Outcome) -> None:
    """Before anything is replaced, so that a warning that is made an error stops the save."""
    for message in outcome.warnings:
        warnings.warn(message, stacklevel=5)


def _copied(stage: Path, source: Checkpoint | None, encoder: Encoder) -> bool:
    """A model that is in the convention already keeps its very files."""
    if (
        source is None
        or not encoder.is_as_stored
        or not all(e.parts for e in source._entries.values())
    ):
        return False
    names = {file.name for file in source.files if file.parent == source.folder}
    if len(names) < len(source.files) or names != targets.earlier_weights(source.folder):
        return False
    for name in names | ({INDEX} if finding.listed_by_index(source.folder) == names else set()):
        shutil.copyfile(source.folder / name, stage / name)
    return True


def _write_configs(
    stage: Path,
    config: dict[str, Any],
    written: Checkpoint,
    encoder: Encoder,
    source: Checkpoint | None,
) -> list[str]:
    """Returns the warnings."""
    stated, cautions = encoder.stated, list[str]()
    statement, own = object_at(stated.config, KEY), stated.modelopt_file
    if not (encoder.encoded or encoder.is_as_stored):
        if any(entry.is_foreign or entry.convention for entry in written._entries.values()):
            config = with_statement(config, statement or object_at(config, KEY))
        else:
            config, own = without_statements(config), {}
    elif encoder.tool is None:
        kept = {"converted_from": statement or ({} if stated.in_folder else stated.in_header)}
        kept |= {MODELOPT_FILE: own} if own else {}
        config, own = with_statement(config, {"quant_method": native.NAME} | kept), {}
    elif encoder.keeps_statement:
        config = with_statement(config, statement)
        if encoder.tool is tools.MODELOPT and not own and not encoder.is_as_stored:
            own = tools.modelopt_file(stated)
    else:
        statement, cautions = describing.described(
            written, encoder.tool, stated, model_types(config)
        )
        config = with_statement(without_statements(config), statement)
        own = tools.modelopt_file(Stated(config)) if encoder.tool is tools.MODELOPT else {}
    for name, content in {CONFIG: config, **({MODELOPT_FILE: own} if own else {})}.items():
        if source is not None and content and content == read_object(source.folder / name):
            shutil.copyfile(source.folder / name, stage / name)
        else:
            write_json(stage / name, content)
    return cautions


def _check_replaces_no_other(stage: Path, folder: Path, stale: set[str]) -> None:
    for name in os.listdir(stage):
        if name not in stale and os.path.lexists(folder / name):
            raise CheckpointError(
                f"{str(folder / name)!r} is no part of the model there, and would be replaced; "
                "move it, or choose another folder"
            )


def _about_what_is_left(left: dict[str, str], *, in_full: bool) -> list[str]:
    names = defaultdict(list)
    for name, why in left.items():
        is_unread = why == carrying.NOT_READ and "/" not in name and name.endswith(finding.READABLE)
        if in_full or is_unread or why == carrying.IN_THE_WAY:
            names[why].append(repr(name))
    return [
        f"{', '.join(each)} {'are' if each[1:] else 'is'} left behind: {why}"
        for why, each in names.items()
    ]


def _strays(stage: Path, folder: Path, stale: set[str], whole: Checkpoint | None) -> list[str]:
    """With no index, a server loads every weights file. `whole` is a model that took the folder."""
    staying = sorted({file.name for file in folder.glob("[!.]*.safetensors")} - stale)
    if whole is None or (stage / INDEX).exists():
        names = list(filter(targets.OUR_NAMES.fullmatch, staying))
    else:
        names = sorted({*staying} - {*carrying.other_files(whole)})
    if not names:
        return []
    return [f"{some(names)} stays in the target, and a server may load it with the model"]

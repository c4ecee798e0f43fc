"""`save`: a file or a model's folder, written a tensor at a time."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from layoutalg.checkpoints.config.architectures import list_model_types
from layoutalg.checkpoints.config.quantization import KEY, Quantization
from layoutalg.checkpoints.files import drafts, locating, side_files
from layoutalg.checkpoints.files.json_file import read_object, write_json
from layoutalg.checkpoints.files.locating import CONFIG, INDEX, MODELOPT_FILE, WEIGHTS
from layoutalg.checkpoints.files.stored import Entry
from layoutalg.checkpoints.read.checkpoint import Checkpoint
from layoutalg.checkpoints.write import configs, copying, shards, targets
from layoutalg.checkpoints.write.encoding import Encoder
from layoutalg.errors import CheckpointError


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
    if not isinstance(tensors, Mapping):
        raise CheckpointError(
            f"save takes a mapping of names to tensors, not a {type(tensors).__name__}"
        )
    if not isinstance(config, Mapping | None):
        raise CheckpointError(f"config is a mapping, as json.load gives it, not {config!r:.60}")
    given = None if config is None else dict(config)
    Saving(Path(path).expanduser(), tensors, convention, given).run(overwrite, tensors)


class Saving:
    """One save. A command's differs from the library's in two ways.

    It replaces the target's config and tokenizer even if its source has none. And it puts what it
    leaves behind or changes in `notes`, where the library warns.
    """

    def __init__(
        self,
        path: Path,
        tensors: Mapping[str, Any],
        convention: str,
        config: dict[str, Any] | None,
        *,
        is_a_command: bool = False,
    ) -> None:
        self.nbytes, self.notes = 0, list[str]()
        self._path, self._is_one_file = path, targets.is_one_file(path)
        self._is_a_command = is_a_command
        self._source = tensors if isinstance(tensors, Checkpoint) else None
        if self._is_one_file and config is not None:
            raise CheckpointError(f"{str(path)!r} has no place for a config; save to a folder")
        drafts.remove_killed_drafts(path.parent if self._is_one_file else path)
        old = Quantization(config or {}).undo_conversion()
        self._model = None
        """The source, if its config and side files go with its tensors."""
        if self._source is not None:
            old = self._source._quantization
            if is_a_command or self._source.config:
                self._model = self._source
                config = self._source.config if config is None else config
        self._config = read_object(path / CONFIG) if config is None else config
        self._encoder = Encoder(tensors, convention, old, list_model_types(self._config))

    def run(self, overwrite: bool, names: Iterable[str]) -> None:
        """Write the tensors of these names, check them, and only then put them in place."""
        path, encoder = self._path, self._encoder
        targets.check_free(path, overwrite)
        stale = set() if self._is_one_file else self._list_stale_files(overwrite)
        if self._source is not None:  # whose headers show a fault before anything is written
            configs.check_for_servers(self._source._entries, encoder)
        try:
            with drafts.open_draft(path.parent if self._is_one_file else path, stale) as draft:
                shards.write_shards(draft, names, encoder, split=not self._is_one_file)
                written = Checkpoint(locating.find(draft), encoder.convention)
                configs.check_written(written._entries, encoder)
                configs.check_for_servers(written._entries, encoder)
                if self._is_one_file:
                    losses = self._finish_file(draft)
                else:
                    losses = self._finish_folder(draft, written, stale)
                self.nbytes = written.nbytes
                del written  # Windows renames no file that is mapped
                inexact, notes = encoder.list_changes()
                self.notes += notes + losses
                # A warning that is made an error stops the save before anything is replaced.
                for message in inexact if self._is_a_command else inexact + losses:
                    warnings.warn(message, stacklevel=3)
        except OSError as error:
            if error.filename and drafts.PREFIX not in str(error):  # it names the user's path
                raise
            cause = error.strerror or re.sub(r"\S*\.layoutalg-\S*", "", str(error))
            raise OSError(f"could not write {str(path)!r}: {cause}") from error

    def _list_stale_files(self, overwrite: bool) -> set[str]:
        """List the files that go. Another model's tokenizer must not stay beside this one."""
        targets.check_config(self._path, self._config, overwrite)
        weights = targets.list_weights(self._path)
        is_in_place = self._source is not None and targets.is_in_place(self._path, self._source)
        is_replaced = weights and self._model is not None and not is_in_place
        own = side_files.list_own_files(self._path) if is_replaced else ()
        return {*weights, *own, CONFIG, INDEX, MODELOPT_FILE}

    def _finish_file(self, draft: Path) -> list[str]:
        (draft / WEIGHTS).rename(draft / self._path.name)
        if self._source is None:
            return []
        is_in_place = any(targets.is_same(self._path, file) for file in self._source.files)
        why = "one file holds only tensors; give a folder as the target"
        left = {} if is_in_place else copying.list_left(self._source, self._path, why)
        if self._encoder.old.in_header and self._source.convention != self._encoder.convention:
            left[f"the header's {KEY}"] = why
        return _list_left_behind(left)

    def _finish_folder(self, draft: Path, written: Checkpoint, stale: set[str]) -> list[str]:
        """Add the side files and the configs. Return what is left behind or changed."""
        path, source = self._path, self._source
        left, added = dict[str, str](), dict[str, Entry]()
        if self._model is not None:
            left, added = copying.copy_side_files(self._model, draft, path, stale)
        elif source is not None:
            left = copying.list_left(source, path, f"the source has no {CONFIG}")
        if source is not None and targets.is_same(path, source.folder):
            left = {}
        staying = sorted({file.name for file in path.glob("[!.]*.safetensors")} - stale)
        is_indexed = source is not None and bool(source._found.promised)
        if (staying or (added and is_indexed)) and not (draft / INDEX).exists():
            # Without an index, a server would load every weights file as a shard.
            shards.write_index(draft, dict.fromkeys(written._tensors, WEIGHTS), written.nbytes)
        files, losses = configs.make_configs(self._config, added | written._entries, self._encoder)
        for name, content in files.items():
            write_json(draft / name, content)
        for name in {*os.listdir(draft)} - stale:
            if os.path.lexists(path / name):
                raise CheckpointError(
                    f"{str(path / name)!r} is no part of the model there, and would be replaced; "
                    "move it, or choose another folder"
                )
        return losses + _list_left_behind(left)


def _list_left_behind(reasons: dict[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, why in reasons.items():
        names[why].append(name)
    return [f"left behind {', '.join(each)}: {why}" for why, each in names.items()]

"""`load`, and the lazy mapping that it returns."""

import mmap
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.checkpoints import conventions
from layoutalg.checkpoints.config.quantization import SIGNATURE, Quantization
from layoutalg.checkpoints.files import hub, locating, safetensors_file
from layoutalg.checkpoints.files.json_file import read_object
from layoutalg.checkpoints.files.locating import Found, NotFound
from layoutalg.checkpoints.files.stored import Entry, File, Stored
from layoutalg.checkpoints.read import matching, unclaimed
from layoutalg.display import draw_value
from layoutalg.errors import CheckpointError


class Checkpoint(Mapping[str, Any]):
    """Maps each weight's unquantized name to its true values, and any other name to its array.

    Values are read when they are asked for, and are read-only views of the files where they can be.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping's would read every value

    def __init__(self, found: Found, convention: str | None) -> None:
        self._found, self.folder, self.files = found, found.folder, found.files
        files = [_read_file(path) for path in found.files]
        self._tensors = _merge_files(files, found)
        self._maps: list[Any] = [p.file for file in files for p in [*file.tensors.values()][:1]]
        self.config = read_object(found.folder / locating.CONFIG)
        """The model's config.json. It is empty if there is none."""
        header = {key: value for file in files for key, value in file.metadata.items()}
        own = read_object(found.folder / locating.MODELOPT_FILE)
        self._quantization = Quantization(self.config, own, header, self._tensors).undo_conversion()
        named, unopened = convention or header.get(SIGNATURE), _list_unopened(found)
        matched = matching.match_tensors(files, self._tensors, self._quantization, named)
        entries = unclaimed.refuse_doubtful_weights(matched, self._quantization, unopened, named)
        self._entries = {e.name: e for e in sorted(entries, key=_pad_numbers)}

    @property
    def convention(self) -> str | None:
        """The convention of the quantized weights, or None if there are none."""
        found = {entry.convention for entry in self._entries.values()}
        return " and ".join(sorted(filter(None, found))) or None

    @property
    def nbytes(self) -> int:
        """The bytes that the tensors take in the files."""
        return sum(part.nbytes for part in self._tensors.values())

    def stored(self, name: str) -> NDArray[Any]:
        """A tensor under its name in the files, just as it lies there: codes, scales or floats."""
        return self._tensors[name].array()

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        entry.check()
        try:
            return entry.read()
        except ValueError as error:
            if not entry.parts:  # it is being made, and not read from a file
                raise
            raise CheckpointError(f"cannot read {name!r}: {error}") from None

    def _release(self) -> None:
        """Drop the pages that have been read from this process's memory. Views stay valid."""
        for owner in self._maps if hasattr(mmap, "MADV_DONTNEED") else ():
            while isinstance(owner, np.ndarray):
                owner = owner.base
            owner.madvise(mmap.MADV_DONTNEED)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _repr_html_(self) -> str:
        return draw_value("tables", "checkpoint", self)

    def __repr__(self) -> str:
        from rich.filesize import decimal

        kinds = Counter(entry.kind for entry in self._entries.values()).most_common()
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds) or "no"
        size = decimal(self.nbytes)
        return f"<Checkpoint of {counts} tensors, {size}, convention={self.convention}>"


def load(
    path: str | os.PathLike[str], convention: str | None = None, *, revision: str | None = None
) -> Checkpoint:
    """Open a .safetensors or .gguf file, a model's folder, or a Hugging Face model id.

    Only the headers are read. A lookup gives a weight's true values, or raises. The convention is
    recognised from the tensors and the configs. Where those cannot tell "modelopt",
    "modelopt-swizzled" and "comfy-kitchen" apart, an error asks for it.
    """
    checkpoint = open_checkpoint(path, convention, revision)
    for entry in checkpoint._entries.values():
        if entry.is_damaged:
            entry.check()
    return checkpoint


def open_checkpoint(
    path: str | os.PathLike[str], convention: str | None = None, revision: str | None = None
) -> Checkpoint:
    """Open as `load` does, but refuse a damaged weight only when it is looked up."""
    if convention not in (None, *(names := conventions.list_readable())):
        raise CheckpointError(
            f"unknown convention {convention!r}; the conventions are: {', '.join(names)}"
        )
    checkpoint = Checkpoint(_locate(path, revision), convention)
    for entry in checkpoint._entries.values():
        if convention and entry.convention not in (None, convention):
            raise CheckpointError(
                f"{entry.name!r} is stored as {entry.convention} does it, not {convention}"
            )
    return checkpoint


def _locate(source: str | os.PathLike[str], revision: str | None) -> Found:
    path = Path(source).expanduser()
    if path.exists():
        if revision is not None:
            raise CheckpointError(f"{str(path)!r} is on disk, and only a model id has a revision")
        return locating.find(path)
    if address := hub.parse_address(source, revision):
        return hub.download(address)
    may_be_remote = len(path.parts) > 2 and not Path(path.parts[0]).exists()
    hint = f"; on the Hub, it would be 'hf://{path.as_posix()}'" if may_be_remote else ""
    raise NotFound(f"there is no file or folder {os.fspath(source)!r}{hint}")


def _read_file(path: Path) -> File:
    if path.suffix.lower() != ".gguf":
        return safetensors_file.read(path)
    from layoutalg.checkpoints.files import gguf_file  # which imports the gguf package

    return gguf_file.read(path)


def _merge_files(files: list[File], found: Found) -> dict[str, Stored]:
    """Refuse files that hold a name twice, or less than an index or a header promises."""
    tensors: dict[str, Stored] = {}
    for file in files:
        if twice := tensors.keys() & file.tensors.keys():
            other = next(f for f in files if min(twice) in f.tensors).path.name
            prefix = found.on_the_hub or f"{found.folder}{os.sep}"
            raise CheckpointError(
                f"{min(twice)!r} is in both {other!r} and {file.path.name!r}; "
                f"name the one file to open, as in {prefix + other!r}"
            )
        tensors |= file.tensors
    lost = min(found.promised.keys() - tensors.keys(), default=None)
    if lost and {*found.promised.values()} != {locating.WEIGHTS}:  # which loaders open unindexed
        raise CheckpointError(
            f"the index puts {lost!r} in {found.promised[lost]!r}, which lacks it"
        )
    parts = {file.part for file in files}
    for count, name in {file.part[1]: file.path.name for file in files}.items():
        if missing := next((i + 1 for i in range(count) if (i, count) not in parts), None):
            raise NotFound(
                f"{name!r} is one of {count} parts, and part {missing} is missing: its name ends "
                f"in -{missing:05}-of-{count:05}.gguf; put the parts in a folder, and name that"
            )
    return tensors


def _list_unopened(found: Found) -> list[str]:
    """List the tensors in the other shards of a model, when only one shard was named."""
    promised = {} if found.is_whole else locating.read_index_if_any(found.folder / locating.INDEX)
    here = {file.name for file in found.files}
    is_a_shard = here <= set(promised.values())
    return [name for name, file in promised.items() if is_a_shard and file not in here]


def _pad_numbers(entry: Entry) -> str:
    """Make layer 2 sort before layer 10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(8), entry.name)

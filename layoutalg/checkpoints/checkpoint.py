"""`load`, and the lazy mapping that it returns."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import copy
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from layoutalg.checkpoints import conventions, finding, grouping, hub, leftovers, safetensors_file
from layoutalg.checkpoints.json_file import read_object
from layoutalg.checkpoints.stated import MODELOPT_FILE, Stated
from layoutalg.checkpoints.stored import Entry, File, Tensor
from layoutalg.display import drawn
from layoutalg.errors import CheckpointError

_DIGITS = re.compile("([0-9]+)")


class Checkpoint(Mapping[str, Any]):
    """A weight's unquantized name to a `QuantizedTensor`, and any other name to its array.

    Values are read when they are asked for, and are read-only views of the files where they can be.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping's would read every value

    def __init__(self, found: finding.Found, convention: str | None) -> None:
        self._found, self.folder, self.files = found, found.folder, found.files
        files = _whole([read_file(path) for path in found.files], found)
        self._tensors = grouping.merged(files, found.on_the_hub or f"{found.folder}{os.sep}")
        self.config = read_object(found.folder / finding.CONFIG)
        """The model's config.json. It is empty if there is none."""
        header = {key: value for file in files for key, value in file.metadata.items()}
        modelopt_file = read_object(found.folder / MODELOPT_FILE)
        self._stated = Stated(self.config, modelopt_file, header, self._tensors).before_conversion()
        entries, self._assumptions = grouping.grouped(
            files, self._tensors, self._stated, convention
        )
        self._entries = _in_order(leftovers.accounted(entries, self._stated, _apart(found)))

    @property
    def convention(self) -> str | None:
        """That of the quantized weights, or None if there are none."""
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
        tensor = self._read(name)
        if entry.unapplied and not entry.doubt:
            scales = " and ".join(map(repr, entry.unapplied))
            warnings.warn(f"{name!r} is given as stored: {scales} is not applied", stacklevel=2)
        elif entry.is_a_doubtful_weight:
            warnings.warn(f"{name!r} may not be the weight's values: {entry.doubt}", stacklevel=2)
        return tensor

    def _read(self, name: str) -> Tensor:
        entry = self._entries[name]
        if entry.is_withheld:
            raise CheckpointError(f"cannot read {name!r}: {entry.doubt}")
        try:
            return entry.read()
        except ValueError as error:
            if not (entry.parts or entry.problem):  # it is being made, not read from a file
                raise
            raise CheckpointError(f"cannot read {name!r}: {error}") from None

    def _with(self, entries: dict[str, Entry]) -> "Checkpoint":
        """The same model, with other tensors."""
        changed = copy(self)
        changed._entries = _in_order(entries)
        return changed

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _repr_html_(self) -> str:
        return drawn("tables", "checkpoint", self)

    def __repr__(self) -> str:
        kinds = Counter(entry.kind for entry in self._entries.values()).most_common()
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds) or "no"
        return (
            f"<Checkpoint of {counts} tensors, {readable_size(self.nbytes)}, "
            f"convention={self.convention}>"
        )


def load(
    path: str | os.PathLike[str], convention: str | None = None, *, revision: str | None = None
) -> Checkpoint:
    """Open a .safetensors or .gguf file, a model's folder, or a Hugging Face model id.

    Only the headers are read. The convention is recognised from the tensors and the configs. Name
    it where they cannot tell: "modelopt", "modelopt-swizzled" and "comfy-kitchen" can look alike.
    """
    checkpoint = opened(path, convention, revision)
    for entry in checkpoint._entries.values():
        if entry.problem:
            raise CheckpointError(f"cannot read {entry.name!r}: {entry.problem}")
    if problem := config_problem(checkpoint):
        raise CheckpointError(problem)
    for assumption in checkpoint._assumptions:
        warnings.warn(assumption, stacklevel=2)
    return checkpoint


def opened(
    path: str | os.PathLike[str], convention: str | None = None, revision: str | None = None
) -> Checkpoint:
    """`load`, but a faulty weight is refused only when it is read."""
    if convention not in (None, *conventions.names()):
        raise CheckpointError(
            f"unknown convention {convention!r}; the conventions are: "
            + ", ".join(conventions.names())
        )
    checkpoint = Checkpoint(_found(path, revision), convention)
    for entry in checkpoint._entries.values():
        if convention and entry.convention not in (None, convention):
            raise CheckpointError(
                f"{entry.name!r} is stored as {entry.convention} does it, not {convention}"
            )
    return checkpoint


def config_problem(checkpoint: Checkpoint) -> str | None:
    if checkpoint._stated.rotates_activations:
        return "the config's 'transform_config' rotates activations, which layoutalg cannot apply"
    return None


def readable_size(size: float) -> str:
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000 or unit == "GB":
            break
    return f"{size:,.1f} {unit}"


def read_file(path: Path) -> File:
    if path.suffix.lower() != ".gguf":
        return safetensors_file.read(path)
    from layoutalg.checkpoints import gguf_file  # which imports the gguf package

    return gguf_file.read(path)


def _found(source: str | os.PathLike[str], revision: str | None) -> finding.Found:
    path = Path(source).expanduser()
    if path.exists():
        if revision is not None:
            raise CheckpointError(f"{str(path)!r} is on disk, and only a model id has a revision")
        return finding.find(path)
    if address := hub.address(source, revision):
        return hub.download(address)
    may_be_remote = len(path.parts) > 2 and not Path(path.parts[0]).exists()
    hint = f"; on the Hub, it would be 'hf://{path.as_posix()}'" * may_be_remote
    raise finding.NotFound(f"there is no file or folder {os.fspath(source)!r}{hint}")


def _whole(files: list[File], found: finding.Found) -> list[File]:
    """Refuses them if an index or a header promises more."""
    absent = found.promised.keys() - {name for file in files for name in file.tensors}
    if absent and {*found.promised.values()} != {finding.WEIGHTS}:  # which loaders open unindexed
        name = min(absent)
        raise CheckpointError(
            f"the index puts {name!r} in {found.promised[name]!r}, which lacks it"
        )
    parts = {file.part for file in files}
    for count, name in {file.part[1]: file.path.name for file in files}.items():
        if missing := next((i + 1 for i in range(count) if (i, count) not in parts), None):
            raise finding.NotFound(
                f"{name!r} is one of {count} parts, and part {missing} is missing: its name ends "
                f"in -{missing:05}-of-{count:05}.gguf; put the parts in a folder, and name that"
            )
    return files


def _apart(found: finding.Found) -> list[str]:
    """The tensors in the other shards of a model, when only one was named."""
    promised = {} if found.is_whole else finding.weight_map_if_any(found.folder / finding.INDEX)
    here = {file.name for file in found.files}
    is_a_shard = here <= set(promised.values())
    return [name for name, file in promised.items() if is_a_shard and file not in here]


def _in_order(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Layer 2 before layer 10."""

    def padded(name: str) -> str:
        parts = _DIGITS.split(name)
        parts[1::2] = [digits.zfill(8) for digits in parts[1::2]]
        return "".join(parts)

    return {name: entries[name] for name in sorted(entries, key=padded)}

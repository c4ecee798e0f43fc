"""`load`, and the lazy mapping that it returns."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from layoutalg.checkpoints import finding, grouping, safetensors_file
from layoutalg.checkpoints.stored import Entry, File, Tensor
from layoutalg.display import drawn
from layoutalg.errors import CheckpointError


class Checkpoint(Mapping[str, Any]):
    """A weight's unquantized name to a `QuantizedTensor`, and any other name to its array.

    Values are read when they are asked for, and are read-only views of the files where they can be.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping's would read every value

    def __init__(
        self, found: finding.Found, entries: dict[str, Entry], config: dict[str, Any]
    ) -> None:
        self.folder, self.files = found.folder, found.files
        self.config = config
        """The model's config.json. It is empty if there is none."""
        self._entries = {name: entries[name] for name in sorted(entries, key=_numbers_in_order)}

    @property
    def convention(self) -> str | None:
        """That of the quantized weights, or None if there are none."""
        found = {entry.convention for entry in self._entries.values()}
        return " and ".join(sorted(filter(None, found))) or None

    @property
    def nbytes(self) -> int:
        """The bytes that the tensors take in the files."""
        return sum(entry.nbytes for entry in self._entries.values())

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        try:
            tensor: Tensor = entry.read()
        except ValueError as error:
            raise CheckpointError(f"cannot read {name!r}: {error}") from None
        return tensor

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

    Only the headers are read. The convention is recognised from the tensors, except
    "comfy-kitchen", whose files can look exactly like ModelOpt's and must be named.
    """
    checkpoint = opened(path, convention, revision)
    for entry in checkpoint._entries.values():
        if entry.problem:
            raise CheckpointError(f"cannot read {entry.name!r}: {entry.problem}")
    if problem := config_problem(checkpoint):
        raise CheckpointError(problem)
    return checkpoint


def opened(
    path: str | os.PathLike[str], convention: str | None = None, revision: str | None = None
) -> Checkpoint:
    """`load`, but a faulty weight is refused only when it is read."""
    if convention not in (None, *grouping.CONVENTIONS):
        raise CheckpointError(
            f"unknown convention {convention!r}; the conventions are: "
            + ", ".join(grouping.CONVENTIONS)
        )
    found = finding.find(path, revision)
    files = [_read(file) for file in found.files]
    held = {name for file in files for name in file.tensors}
    if absent := found.promised.keys() - held:
        name = min(absent)
        raise CheckpointError(
            f"the index puts {name!r} in {found.promised[name]!r}, which lacks it"
        )
    stated = found.folder / finding.CONFIG
    config = finding.read_object(stated) if stated.is_file() else {}
    return Checkpoint(found, grouping.entries(files, convention), config)


def quantization_config(config: Mapping[str, Any]) -> dict[str, Any]:
    stated = config.get("quantization_config")
    return stated if isinstance(stated, dict) else {}


def config_problem(checkpoint: Checkpoint) -> str | None:
    """compressed-tensors' rotations: those that are not folded into weights apply at run time."""
    transforms = quantization_config(checkpoint.config).get("transform_config")
    if re.search(r"'location': '(input|output)'", repr(transforms)):
        return "the config's 'transform_config' rotates activations, which layoutalg cannot apply"
    return None


def readable_size(size: float) -> str:
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000 or unit == "GB":
            break
    return f"{size:,.1f} {unit}"


def _read(path: Path) -> File:
    if path.suffix.lower() != ".gguf":
        return safetensors_file.read(path)
    from layoutalg.checkpoints import gguf_file  # which imports the gguf package

    return gguf_file.read(path)


def _numbers_in_order(name: str) -> str:
    """Layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), name)

"""Tensors as a file holds them, and the entries that a checkpoint makes of them."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import CheckpointError
from layoutalg.layout import Layout
from layoutalg.quant.tensor import QuantizedTensor

Shape = tuple[int, ...]
Tensor = QuantizedTensor | NDArray[Any]


class Stored(NamedTuple):
    """One tensor of a mapped file."""

    name: str
    type_name: str
    """NumPy's name for its type, or else the file's."""
    dtype: np.dtype[Any] | None
    """None if NumPy has no such type."""
    shape: Shape
    file: NDArray[np.uint8]
    start: int
    nbytes: int
    is_big_endian: bool = False

    def array(self) -> NDArray[Any]:
        """Return a read-only view, or a copy if the bytes must be swapped."""
        if self.dtype is None:
            raise CheckpointError(f"NumPy has no type for {self.type_name}")
        held = self.file[self.start : self.start + self.nbytes]
        if self.is_big_endian:
            held = held.view(f"u{self.dtype.itemsize}").byteswap()
        return held.view(self.dtype).reshape(self.shape)


class Entry(NamedTuple):
    """One name of a checkpoint, as the files' headers describe it."""

    name: str
    kind: str
    """A scheme's name, or the type of the stored numbers."""
    shape: Shape
    parts: tuple[Stored, ...]
    read: Callable[[], Tensor]
    convention: str | None = None
    """Set if `read` gives a `QuantizedTensor`."""
    is_quantized: bool = False
    """Whether it is stored as codes, in any format."""
    layouts: Callable[[], tuple[Layout, Layout]] | None = None
    """Gives the file's layouts of the codes and scales. None if `read` keeps those layouts."""
    is_transposed: bool = False
    """Whether it is a `[k, n]` weight, with blocks along k."""
    problem: str | None = None
    is_damaged: bool = False
    """Why a lookup raises, and whether `load` itself does."""

    @classmethod
    def for_damage(cls, name: str, parts: tuple[Stored, ...], problem: str) -> "Entry":
        nothing = partial(np.empty, 0)
        return cls(name, "?", (), parts, nothing, None, True, problem=problem, is_damaged=True)

    def check(self) -> None:
        if self.problem:
            raise CheckpointError(f"cannot read {self.name!r}: {self.problem}")

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class File(NamedTuple):
    path: Path
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    part: tuple[int, int] = (0, 1)
    """Its number, from 0, among how many parts. A split GGUF records that in its header."""
    decoders: Mapping[str, Entry] = {}
    """The entries of the tensors whose types the file format itself decodes."""


def list_some(names: list[str]) -> str:
    """Name the first of these tensors in a message, and count the rest."""
    return f"{names[0]!r} and {len(names) - 1} more" if names[1:] else repr(names[0])


def sort_by_reason(reasons: Mapping[str, str]) -> Iterable[tuple[str, list[str]]]:
    return [
        (why, [n for n in reasons if reasons[n] == why]) for why in dict.fromkeys(reasons.values())
    ]

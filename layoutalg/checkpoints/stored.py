"""Tensors as a file holds them, and the weights that a convention makes of them."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import CheckpointError
from layoutalg.layout import Layout
from layoutalg.quant.tensor import QuantizedTensor

Tensor = QuantizedTensor | NDArray[Any]


class Stored(NamedTuple):
    """One tensor of a mapped file."""

    name: str
    type_name: str
    """As the file calls it."""
    dtype: np.dtype[Any] | None
    """None if NumPy has no such type."""
    shape: tuple[int, ...]
    file: NDArray[np.uint8]
    start: int
    nbytes: int
    is_big_endian: bool = False

    def array(self) -> NDArray[Any]:
        """A read-only view, unless its bytes must be swapped."""
        if self.dtype is None:
            raise CheckpointError(f"NumPy has no type for {self.type_name}")
        held = self.file[self.start : self.start + self.nbytes]
        if self.is_big_endian:
            held = held.view(f"u{self.dtype.itemsize}").byteswap()
        return held.view(self.dtype).reshape(self.shape)


class File(NamedTuple):
    path: Path
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    part: tuple[int, int] = (0, 1)
    """Its number, from 0, among how many parts. A split GGUF records that in its header."""


@dataclass(frozen=True)
class Entry:
    """What a checkpoint knows of one name before it reads any value."""

    name: str
    kind: str
    """A scheme's name, or an array's type."""
    shape: tuple[int, ...]
    parts: tuple[Stored, ...]
    read: Callable[[], Tensor]
    convention: str | None = None
    """None for a tensor that passes through."""
    problem: str | None = None
    """Why it cannot be read, if its header shows that already."""
    unapplied: tuple[str, ...] = ()
    """The scales that lie beside it, which `read` does not apply."""
    is_foreign: bool = False
    """Whether it is the weight of a quantized layer in a format that is not decoded here."""
    doubt: str | None = None
    """Why what `read` gives may not be the weight's values. A layer of a known format has none."""
    is_withheld: bool = False
    """Whether the doubt is so strong that a lookup raises."""
    remark: str | None = None
    """What is unusual about it, but may be a float model's own way. A lookup says nothing of it."""
    layouts: Callable[[], tuple[Layout, Layout]] | None = None
    """Gives those of its codes and scales in the file. None if it is read with the file's own."""

    @classmethod
    def passed_through(cls, part: Stored) -> "Entry":
        return cls(part.name, part.type_name, part.shape, (part,), part.array)

    @classmethod
    def broken(cls, name: str, parts: tuple[Stored, ...], convention: str, problem: str) -> "Entry":
        def refuse() -> Tensor:
            raise CheckpointError(problem)

        return cls(name, "?", (), parts, refuse, convention, problem)

    @property
    def is_a_doubtful_weight(self) -> bool:
        """A table of integers that merely looks like codes is left to `inspect`."""
        return bool(self.doubt and (self.convention or self.unapplied or "weight" in self.name))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

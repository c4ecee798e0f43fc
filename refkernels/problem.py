"""A product and a card, described with no data. Plans and sources are functions of these."""

from dataclasses import dataclass

from layoutalg import Layout

BITS = {"e2m1": 4, "ue4m3": 8, "float16": 16, "bfloat16": 16, "float32": 32}
VECTOR_BYTES = 16
"""The widest access that a thread can make."""


@dataclass(frozen=True)
class Operand:
    """A matrix in device memory. Its layout counts values from the pointer that the kernel gets."""

    layout: Layout
    dtype: str
    alignment: int
    """The largest power of two, up to `VECTOR_BYTES`, that divides that pointer."""

    @property
    def bits(self) -> int:
        return BITS[self.dtype]


@dataclass(frozen=True)
class Problem:
    """`y[m, n] = x[m, k] @ (weights * scales)[n, k].T * tensor_scale[n] + bias[n]`.

    The layouts of `weights` and `scales` include their padding.
    """

    x: Operand
    weights: Operand
    scales: Operand
    tensor_scale: Operand
    divides: bool
    bias: Operand | None
    y: Operand
    accumulate: bool

    @property
    def m(self) -> int:
        return self.y.layout.shape[0]

    @property
    def n(self) -> int:
        return self.y.layout.shape[1]

    @property
    def k(self) -> int:
        return self.x.layout.shape[1]


@dataclass(frozen=True)
class Hardware:
    """What planning needs to know of a card."""

    capability: int
    """90 for sm_90."""
    multiprocessors: int
    shared_per_multiprocessor: int

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_clusters(self) -> bool:
        return self.capability >= 90

    @property
    def shared_per_block(self) -> int:
        return self.shared_per_multiprocessor - _RESERVED_PER_BLOCK

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """How many blocks one multiprocessor has shared memory for."""
        return self.shared_per_multiprocessor // (shared_bytes + _RESERVED_PER_BLOCK)


_RESERVED_PER_BLOCK = 1024

CARDS = {
    card.arch: card
    for card in (
        Hardware(80, 108, 164 * 1024),  # A100
        Hardware(86, 82, 100 * 1024),  # RTX 3090
        Hardware(89, 128, 100 * 1024),  # RTX 4090
        Hardware(90, 132, 228 * 1024),  # H100 SXM, H200
        Hardware(100, 148, 228 * 1024),  # B200
        Hardware(120, 170, 100 * 1024),  # RTX 5090
    )
}
"""The card that the emulator stands for, by architecture."""

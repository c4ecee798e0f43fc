"""What planning needs to know of a card, or of the CPU."""

from dataclasses import dataclass

_RESERVED_PER_BLOCK = 1024


@dataclass(frozen=True)
class Hardware:
    name: str
    capability: int
    """90 for sm_90."""
    multiprocessors: int
    shared_per_multiprocessor: int
    bytes_per_second: float
    flops: float
    """Of dense 16-bit tensor-core products with float32 sums."""
    has_cublas: bool = True

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    @property
    def shared_per_block(self) -> int:
        return self.shared_per_multiprocessor - _RESERVED_PER_BLOCK

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """How many blocks one multiprocessor has shared memory for."""
        return self.shared_per_multiprocessor // (shared_bytes + _RESERVED_PER_BLOCK)

    def usable(self, cluster: int) -> tuple[int, int]:
        """The fewest and the most multiprocessors that clusters of this size may get.

        A cluster stays inside one group of them, so on some cards large ones leave a few unused:
        an H100 has been seen to give them 120 of its 132.
        """
        unused = self.multiprocessors // 11 if cluster > 2 else 0
        return self.multiprocessors - unused, self.multiprocessors


@dataclass(frozen=True)
class Processor:
    name: str
    """Its vector instructions: "avx512", "avx2" or "neon"."""
    refusal: str = ""
    """Why compiled kernels cannot serve here, if they cannot."""


# The rates are rough, and only scale estimates and the roofline.
CARDS = {
    card.name: card
    for card in (
        Hardware("T4", 75, 40, 64 * 1024, 0.3e12, 65e12),
        Hardware("A100", 80, 108, 164 * 1024, 1.8e12, 280e12),
        Hardware("RTX 3090", 86, 82, 100 * 1024, 0.85e12, 70e12),
        Hardware("RTX 4090", 89, 128, 100 * 1024, 0.9e12, 165e12),
        Hardware("H100", 90, 132, 228 * 1024, 3.0e12, 798e12),
        Hardware("H200", 90, 132, 228 * 1024, 4.3e12, 798e12),
        Hardware("B200", 100, 148, 228 * 1024, 7e12, 1600e12),
        Hardware("RTX 5090", 120, 170, 100 * 1024, 1.6e12, 210e12),
    )
}

BY_ARCH = {card.arch: card for card in reversed(CARDS.values())}
"""The card that stands for each architecture: the first one above."""

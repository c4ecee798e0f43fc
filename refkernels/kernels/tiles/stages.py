"""Shared memory as a ring of stages: where each stream lies, and the swizzle that it takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product

from layoutalg import LayoutError, Swizzle, widest_vector
from layoutalg.caching import cached_property
from refkernels.codegen.digits import LANES, count_conflicts
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.tiles.accesses import Access, Memory
from refkernels.kernels.tiles.streams import BANK_ROW_BYTES, SWIZZLES_BY_ROW, Stream, Streams
from refkernels.kernels.tiles.tiling import Axis, Tiling
from refkernels.problem import VECTOR_BYTES, ceil_div

_SCRATCH_BYTES = 16 * 16 * 4
"""Each warp's tile for wmma, which takes and gives values only through memory."""
_MBARRIER_BYTES = 8
_SWIZZLE_PERIOD = 1024
_SWIZZLES = [
    Swizzle(bits, base, shift, unit_bits=8)
    for base, bits, shift in product((4, 5, 6), (1, 2, 3), range(1, 11))
    if bits <= shift and 1 << base + bits <= BANK_ROW_BYTES
]
"""Those that move whole vectors within a row of banks."""


@dataclass(frozen=True)
class Ring:
    """The block's shared memory: `stages` stages, then cmma's scratch, and then the mbarriers."""

    tiling: Tiling
    operands: Mapping[str, Streams]
    stages: int
    mbarriers_each: int = 1
    """The mbarriers of one stage, if any stream is asynchronous."""

    @cached_property
    def streams(self) -> dict[tuple[str, str], Stream]:
        """By the operand's name, and "values" or "scales"."""
        parts = ((name, *part) for name, s in self.operands.items() for part in s._asdict().items())
        return {(name, part): stream for name, part, stream in parts if stream}

    def moves(self, move: str) -> int:
        """How many streams move so."""
        return sum(stream.move == move for stream in self.streams.values())

    @property
    def uses_async_proxy(self) -> bool:
        """Whether TMA or wgmma reaches the stages."""
        return self.tiling.leaf == "wgmma" or self.moves("tma") > 0

    @cached_property
    def starts(self) -> list[int]:
        """The byte of a stage at which each stream starts, and then its end.

        TMA and wgmma swizzle whole addresses, so for them a stream starts where the pattern does.
        """
        unit = _SWIZZLE_PERIOD if self.uses_async_proxy else BANK_ROW_BYTES
        sizes = (ceil_div(stream.nbytes, unit) * unit for stream in self.streams.values())
        return [0, *accumulate(sizes)]

    @property
    def scratch(self) -> int:
        return self.stages * self.starts[-1]

    def mbarriers_of(self, name: str) -> int:
        """The byte at which an operand's mbarriers start."""
        return self.mbarriers(list(self.operands).index(name) % self.mbarriers_each)

    def mbarriers(self, number: int = 0) -> int:
        """The byte at which a set of mbarriers starts, one for each stage."""
        warps = self.tiling.threads // LANES if self.tiling.leaf == "cmma" else 0
        return self.scratch + warps * _SCRATCH_BYTES + number * self.stages * _MBARRIER_BYTES

    @property
    def nbytes(self) -> int:
        is_async = any(stream.is_async for stream in self.streams.values())
        return self.mbarriers(self.mbarriers_each if is_async else 0)

    def check_size(self, hardware: Hardware, stage: str) -> None:
        """Decline a ring that the card has no room for. `stage` says what one stage holds."""
        if self.nbytes > (most := hardware.shared_per_block):
            needed = self.mbarriers() if self.mbarriers() > most else self.nbytes
            raise Declined(
                f"{self.stages} stages of {stage} need {needed} bytes of shared memory, "
                f"and a block of {hardware.arch} has {most}"
            )

    def memory(self, name: str, axes: tuple[Axis, Axis]) -> Memory:
        """An operand's tile in a stage."""
        stream, scales = streams = self.operands[name]
        rows = stream.stored if stream.k_major else stream.stored.T
        run = min(widest_vector(rows), VECTOR_BYTES * 8 // stream.bits)
        in_words = self.tiling.leaf == "mma" and scales is not None and scales.bits == 8
        return Memory(name, *axes, stream.k_major, run, in_words, streams)


def conflicts(access: Access, stream: Stream, swizzle: Swizzle | None) -> int:
    """The bank conflicts of one warp's instruction. All the others lie a constant away."""
    items = access.over(stream.stored).only("thread", "value").layout[:LANES, : access.width]
    return count_conflicts(items, stream.bits, swizzle)


def choose_swizzle(
    name: str, stream: Stream, accesses: Sequence[Access], asked: bool | Swizzle = True
) -> Swizzle | None:
    """The swizzle with the fewest bank conflicts, in the earlier accesses above all.

    Given one, check that it can serve. Either way the result counts bytes.
    """
    options: list[Swizzle | None] = [None, *_SWIZZLES]
    by_wgmma = any(access.how == "in place" for access in accesses)
    user = "wgmma" if by_wgmma else "TMA" if stream.move == "tma" else None
    if user:  # it knows one swizzle for each length of row, and needs whole periods of it
        known = SWIZZLES_BY_ROW.get(stream.row_bytes)
        if known and stream.digits.size("line k") * stream.bits % (8 * known.period):
            known = None
        if by_wgmma and not known:
            raise Declined(
                f"wgmma reads rows of 32, 64 or 128 bytes, and a tile's rows of {name} "
                f"have {stream.row_bytes}"
            )
        options = [known] if by_wgmma else [None, known]
    if isinstance(asked, bool):
        for access in (access for access in accesses if access.how != "in place"):
            counts = [conflicts(access, stream, option) for option in options]
            options = [
                option for option, n in zip(options, counts, strict=True) if n == min(counts)
            ]
        return options[0]
    if asked.shift < 0 or (asked.bits and asked.unit_bits << asked.base < 8 * VECTOR_BYTES):
        raise Declined(f"{asked} must move whole runs of 16 bytes, and have a positive shift")
    try:
        in_bytes = asked.in_units(8) if asked.bits else None
    except LayoutError as error:
        raise Declined(str(error)) from None
    if user and in_bytes not in options:
        raise Declined(
            f"for {name}'s tiles, with rows of {stream.row_bytes} bytes, {user} knows "
            f"{options[-1] or 'no swizzle'}, and not {asked}"
        )
    return in_bytes

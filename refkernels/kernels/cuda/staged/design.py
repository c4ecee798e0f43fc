"""What a finished blueprint of the staged kernel comes to: its block, streams and resources."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import cast

from refkernels.codegen.digits import LANES
from refkernels.kernels.cuda.staged import loaders
from refkernels.kernels.cuda.staged.blueprint import Staged, by_side
from refkernels.kernels.cuda.staged.leaves import Leaf, Workers, leaf_of
from refkernels.kernels.cuda.staged.loaders import Stream
from refkernels.problem import VECTOR_BYTES, Problem, ceil_div

_SCRATCH_BYTES = 16 * 16 * 4
"""Each warp's tile for wmma, which takes and gives values only through memory."""
_OTHER_REGISTERS = 32
_MBARRIER_BYTES = 8
_SWIZZLE_PERIOD = 1024


@dataclass(frozen=True)
class Design:
    """A blueprint with every choice made, and what follows from it for one problem."""

    blueprint: Staged
    problem: Problem
    dtype: str
    """What the leaf multiplies: a 16-bit type on tensor cores, or else the type of the sums."""

    @cached_property
    def sizes(self) -> tuple[tuple[int, ...], ...]:
        """The tile, the partition, and the stage with a 1 for k."""
        tile, partition, stage = self.blueprint.tile, self.blueprint.partition, self.blueprint.stage
        return cast(tuple[tuple[int, ...], ...], (tile, partition, (*(stage or ()), 1)))

    @cached_property
    def leaf(self) -> Leaf:
        return leaf_of(self.blueprint.leaf, self.sizes[0], 4 * self.sum_words)

    @property
    def sum_words(self) -> int:
        return 2 if self.dtype == "float64" else 1

    @cached_property
    def workers(self) -> Workers:
        tile, partition, stage = self.sizes
        by_dim = zip(tile, partition, self.leaf.shape, strict=True)
        return Workers(self.leaf, stage, tuple(t * p // step for t, p, step in by_dim))

    @property
    def block(self) -> tuple[int, ...]:
        """The `(m, n, k)` that a block multiplies in one step."""
        return self.workers.block

    @property
    def threads(self) -> int:
        return self.workers.threads

    @cached_property
    def streams(self) -> dict[str, Stream]:
        """By the name of the struct that describes each."""
        blueprint, tile, streams = self.blueprint, self.sizes[0], {}
        for side, (name, factor) in enumerate((("X", self.problem.x), ("W", self.problem.w))):
            shape, packed = (self.block[side], self.block[2]), factor.quantized
            decodes = packed and blueprint.decode == "stage"
            order = by_side(blueprint.tiling_order)[side] or "row_major"
            streams[name] = loaders.values_stream(
                ("the left operand", "the right operand")[side],
                factor,
                shape=shape,
                tile=(tile[side], tile[2]),
                lines_first=(order == "row_major") == (side == 0),  # w is [k, n] to the user
                loader=by_side(blueprint.loader)[side],
                threads=self.threads,
                decoded_to=self.dtype.replace("64", "32") if decodes else None,
                row_alignment=32 if blueprint.leaf == "cmma" else VECTOR_BYTES,
            )
            if packed and not decodes:
                raw = self.leaf.scales is not None
                streams[f"{name}Scales"] = loaders.scales_stream(
                    factor, shape, self.threads, raw=raw
                )
        return streams

    def moves(self, move: str) -> int:
        """How many streams move so."""
        return sum(stream.move == move for stream in self.streams.values())

    @property
    def arrivals(self) -> int:
        """What a stage's mbarrier waits for: each thread's copies, and each stream of TMA's."""
        return self.threads * bool(self.moves("async_copy")) + self.moves("tma")

    @property
    def uses_async_proxy(self) -> bool:
        """Whether TMA or wgmma reaches the stages."""
        return self.blueprint.leaf == "wgmma" or self.moves("tma") > 0

    @cached_property
    def starts(self) -> list[int]:
        """The byte of a stage at which each stream starts, and then its end.

        TMA and wgmma swizzle whole addresses, so for them a stream starts where the pattern does.
        """
        unit = _SWIZZLE_PERIOD if self.uses_async_proxy else loaders.BANK_ROW_BYTES
        sizes = (ceil_div(stream.nbytes, unit) * unit for stream in self.streams.values())
        return [0, *accumulate(sizes)]

    @property
    def buffer_bytes(self) -> int:
        """The stages, and what the leaf needs beside them. The mbarriers come next."""
        scratch = _SCRATCH_BYTES * self.threads // LANES * (self.blueprint.leaf == "cmma")
        return (self.blueprint.stages or 1) * self.starts[-1] + scratch

    @property
    def shared_bytes(self) -> int:
        mbarriers = (self.blueprint.stages or 1) if self.arrivals else 0
        return self.buffer_bytes + mbarriers * _MBARRIER_BYTES

    @property
    def sum_registers(self) -> int:
        return prod(self.workers.steps[:2]) * self.leaf.sums.shape[1] * self.sum_words

    @property
    def registers(self) -> int:
        """An estimate for one thread: its sums, fragments, loads in flight and addresses."""
        leaf = self.leaf
        fragment = leaf.operands[0].shape[1] * self.sum_words
        fragment = fragment if not leaf.uses_tensor_cores or self.blueprint.leaf == "cmma" else 4
        held = sum(stream.registers for stream in self.streams.values())
        return self.sum_registers + (self.workers.steps[0] + 1) * fragment + held + _OTHER_REGISTERS

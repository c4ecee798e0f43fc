"""What a finished blueprint of the staged kernel comes to: its block, streams and resources."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import cast

from refkernels.codegen.digits import LANES
from refkernels.kernels.staged import loaders
from refkernels.kernels.staged.blueprint import Staged
from refkernels.kernels.staged.leaves import Leaf, leaf_of
from refkernels.kernels.staged.loaders import Stream
from refkernels.problem import VECTOR_BYTES, Problem

_SCRATCH_BYTES = 16 * 16 * 4
"""Each warp's tile for wmma, which takes and gives values only through memory."""
_OTHER_REGISTERS = 32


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
        return leaf_of(self.blueprint.leaf, self.sizes[0][2], 4 * self.sum_words)

    @property
    def sum_words(self) -> int:
        return 2 if self.dtype == "float64" else 1

    @property
    def block(self) -> tuple[int, ...]:
        """The `(m, n, k)` that a block multiplies in one step."""
        return tuple(map(prod, zip(*self.sizes, strict=True)))

    @property
    def fragments(self) -> tuple[int, ...]:
        """The `(m, n, k)` steps of the leaf that a worker takes in that time."""
        tile, partition, _ = self.sizes
        return tuple(
            t * p // step for t, p, step in zip(tile, partition, self.leaf.shape, strict=True)
        )

    @property
    def threads(self) -> int:
        return prod(self.sizes[2]) * self.leaf.lanes

    @cached_property
    def streams(self) -> dict[str, Stream]:
        """By the name of the struct that describes each."""
        blueprint, tile, streams = self.blueprint, self.sizes[0], {}
        for side, (name, factor) in enumerate((("X", self.problem.x), ("W", self.problem.w))):
            shape, packed = (self.block[side], self.block[2]), factor.quantized
            decodes = packed and blueprint.decode == "stage"
            order = blueprint.tiling_order[side] if blueprint.tiling_order else "row_major"
            streams[name] = loaders.values_stream(
                ("the left operand", "the right operand")[side],
                factor,
                shape=shape,
                tile=(tile[side], tile[2]),
                lines_first=(order == "row_major") == (side == 0),  # w is [k, n] to the user
                loader=blueprint.loader,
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

    @property
    def stage_bytes(self) -> int:
        return sum(stream.nbytes for stream in self.streams.values())

    @property
    def shared_bytes(self) -> int:
        scratch = _SCRATCH_BYTES * self.threads // LANES * (self.blueprint.leaf == "cmma")
        return (self.blueprint.stages or 1) * self.stage_bytes + scratch

    @property
    def sum_registers(self) -> int:
        return prod(self.fragments[:2]) * self.leaf.sums.shape[1] * self.sum_words

    @property
    def registers(self) -> int:
        """An estimate for one thread: its sums, fragments, loads in flight and addresses."""
        leaf = self.leaf
        fragment = leaf.operands[0].shape[1] * self.sum_words
        fragment = fragment if not leaf.uses_tensor_cores or self.blueprint.leaf == "cmma" else 4
        held = sum(stream.registers for stream in self.streams.values())
        return self.sum_registers + (self.fragments[0] + 1) * fragment + held + _OTHER_REGISTERS

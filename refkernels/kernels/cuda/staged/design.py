"""What a finished blueprint of the staged kernel comes to: its block, streams and resources."""

from dataclasses import dataclass
from math import prod
from typing import cast

from layoutalg.caching import cached_property
from refkernels.kernels.cuda.staged.blueprint import Staged, by_side
from refkernels.kernels.tiles.leaves import SCALAR_LEAVES, Leaf, leaf_of
from refkernels.kernels.tiles.stages import Ring
from refkernels.kernels.tiles.streams import Streams, plan_streams
from refkernels.kernels.tiles.tiling import Axis, Tiling
from refkernels.problem import Problem

SIDES = "the left operand", "the right operand"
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
        return leaf_of(self.blueprint.leaf, self.sizes[0], 4 * self.sum_words)

    @property
    def sum_words(self) -> int:
        return 2 if self.dtype == "float64" else 1

    @cached_property
    def tiling(self) -> Tiling:
        """Over the axes M, N and K."""
        by_axis = zip("MNK", *self.sizes, strict=True)
        axes = (Axis(name, t * p * workers, workers, grain=t) for name, t, p, workers in by_axis)
        return Tiling(self.blueprint.leaf, tuple(axes), wide_sums=self.sum_words == 2)

    @property
    def block(self) -> tuple[int, ...]:
        """The `(m, n, k)` that a block multiplies in one step."""
        return tuple(axis.tile for axis in self.tiling.axes)

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @cached_property
    def ring(self) -> Ring:
        operands = {name: self._streams(side) for side, name in enumerate("xw")}
        return Ring(self.tiling, operands, self.blueprint.stages or 1)

    @property
    def sum_registers(self) -> int:
        return prod(self._steps[:2]) * self.leaf.sums.shape[1] * self.sum_words

    @property
    def registers(self) -> int:
        """An estimate for one thread: its sums, fragments, loads in flight and addresses."""
        fragment = 4
        if self.blueprint.leaf in (*SCALAR_LEAVES, "cmma"):
            fragment = self.leaf.operands[0].shape[1] * self.sum_words
        held = sum(stream.registers for stream in self.ring.streams.values())
        return self.sum_registers + (self._steps[0] + 1) * fragment + held + _OTHER_REGISTERS

    @property
    def _steps(self) -> list[int]:
        """A worker's steps of the leaf along m, n and k."""
        by_axis = zip(self.tiling.axes, self.leaf.shape, strict=True)
        return [axis.share // step for axis, step in by_axis]

    def _streams(self, side: int) -> Streams:
        blueprint, tile, axes = self.blueprint, self.sizes[0], self.tiling.axes
        factor = (self.problem.x, self.problem.w)[side]
        decodes = factor.quantized and blueprint.decode == "stage"
        order = by_side(blueprint.tiling_order)[side] or "row_major"
        return plan_streams(
            SIDES[side],
            factor,
            self.tiling,
            (axes[side], axes[2]),
            tile=(tile[side], tile[2]),
            loader=by_side(blueprint.loader)[side],
            decoded_to=self.dtype.replace("64", "32") if decodes else None,
            lines_first=(order == "row_major") == (side == 0),  # w is [k, n] to the user
        )

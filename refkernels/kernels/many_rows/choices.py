"""Chooses the many-rows kernel's tile and its split of k."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.as_stored import STEP, as_stored
from refkernels.kernels.many_rows import layouts
from refkernels.kernels.many_rows.layouts import Shape
from refkernels.kernels.routine import Enumerated, Route, Routine, Strategy
from refkernels.problem import Problem, ceil_div

_L2_PER_DRAM = 2
_TILE_SECONDS = 1.5e-6
_CLUSTER_SECONDS = 1e-6


@dataclass(frozen=True, kw_only=True)
class ManyRows(Enumerated):
    """Hopper's many-rows kernel, on tiles of `rows` (64 or 128) by `lines` (128 or 256).

    `blocks` (1, 2 or 4) are the blocks of a cluster that split each sum over k.
    """

    name = "many_rows"
    _CHOICES: ClassVar = {"blocks": (1, 2, 4), "lines": (256, 128), "rows": (128, 64)}
    rows: int = 128
    lines: int = 256
    blocks: int = 1


TILINGS = ManyRows._every()


class ManyRowsRoutine(Routine):
    name, blueprint = ManyRows.name, ManyRows

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterable[Strategy]:
        return TILINGS if problem.m > 8 else ()

    def route(self, problem: Problem, hardware: Hardware, strategy: Strategy) -> Route:
        if hardware.capability != 90:
            raise Declined(f"wgmma needs sm_90, and this card is {hardware.arch}")
        stored = as_stored(problem)
        if problem.batch:
            raise Declined("it takes one matrix of weights, not a stack")
        if not isinstance(strategy, ManyRows):
            strategy = min(TILINGS, key=lambda each: _estimate(_shape(problem, each), hardware))
        kernels = layouts.generate(stored, _shape(problem, strategy), hardware)
        return Route(strategy, kernels, (layouts.arranged_x(stored),))


def _shape(problem: Problem, tiling: ManyRows) -> Shape:
    return Shape(
        rows=tiling.rows,
        lines=tiling.lines,
        cluster=tiling.blocks,
        steps=ceil_div(problem.k, STEP * tiling.blocks),
        slices=ceil_div(problem.m, tiling.rows),
        groups=ceil_div(problem.n, tiling.lines),
    )


def _estimate(shape: Shape, hardware: Hardware) -> float:
    """The busiest multiprocessor's seconds. The constants are reasoned, not measured."""
    x_bytes, *weight_bytes = shape.stage_bytes
    step = hardware.multiprocessors * max(
        2 * shape.rows * shape.lines * STEP / hardware.flops,
        sum(weight_bytes) / shape.slices / hardware.bytes_per_second,
        (x_bytes + sum(weight_bytes)) / (_L2_PER_DRAM * hardware.bytes_per_second),
    )
    tile = shape.steps * step + _TILE_SECONDS + _CLUSTER_SECONDS * (shape.cluster > 1)
    waves = [
        ceil_div(shape.tiles, max(usable // shape.cluster, 1))
        for usable in hardware.usable(shape.cluster)
    ]
    return tile * sum(waves) / len(waves)

"""Chooses the many-rows kernel's tile and its split of k."""

from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels import many_rows
from refkernels.kernels.as_stored import STEP, as_stored
from refkernels.kernels.many_rows import Shape
from refkernels.planning.route import Route
from refkernels.planning.strategies import TILINGS, ManyRows
from refkernels.problem import Problem, ceil_div

_L2_PER_DRAM = 2
_TILE_SECONDS = 1.5e-6
_CLUSTER_SECONDS = 1e-6


def route(problem: Problem, hardware: Hardware, tiling: ManyRows | None = None) -> Route:
    if hardware.capability != 90:
        raise Declined(f"wgmma needs sm_90, and this card is {hardware.arch}")
    stored = as_stored(problem)
    if problem.batch:
        raise Declined("it takes one matrix of weights, not a stack")
    tiling = tiling or min(TILINGS, key=lambda each: _estimate(_shape(problem, each), hardware))
    kernels = many_rows.generate(stored, _shape(problem, tiling), hardware)
    return Route(tiling, kernels, (many_rows.arranged_x(stored),))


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

"""Chooses how the few-rows kernel splits k."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from math import log2
from typing import ClassVar

from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.as_stored import STEP, as_stored
from refkernels.kernels.few_rows import layouts
from refkernels.kernels.few_rows.layouts import SECTOR_STEPS, WARP_LINES, WARPS, Shape
from refkernels.kernels.routine import Enumerated, Route, Routine, Strategy
from refkernels.problem import Problem, ceil_div

_TUNED_ROWS = 128
"""With more rows the grid is large, so no split of k is worth timing."""


@dataclass(frozen=True, kw_only=True)
class FewRows(Enumerated):
    """The few-rows kernel, with each sum over k split `warps * blocks` ways.

    `warps` (1, 2, 4 or 8) are warps of one block. `blocks` (1, 2 or 4) are the blocks of a cluster,
    and more than one needs sm_90 or later.
    """

    name = "few_rows"
    _CHOICES: ClassVar = {"blocks": (1, 2, 4), "warps": (1, 2, 4, 8)}
    warps: int = 1
    blocks: int = 1


SPLITS = FewRows._every()


class FewRowsRoutine(Routine):
    name, blueprint = FewRows.name, FewRows

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterable[Strategy]:
        return SPLITS if problem.m <= _TUNED_ROWS else (self.name,)

    def route(self, problem: Problem, hardware: Hardware, strategy: Strategy) -> Route:
        if hardware.capability < 80:
            raise Declined(f"it needs sm_80 or later, and this card is {hardware.arch}")
        stored = as_stored(problem)
        split = strategy if isinstance(strategy, FewRows) else _fastest(problem, hardware)
        shape = shape_for(problem, split, hardware)
        return Route(split, (layouts.generate(stored, shape, hardware),))


def _fastest(problem: Problem, hardware: Hardware) -> FewRows:
    times = {}
    for each in SPLITS:
        with suppress(Declined):
            times[each] = _estimate(shape_for(problem, each, hardware), problem, hardware)
    return min(times, key=times.__getitem__, default=FewRows())


def shape_for(problem: Problem, split: FewRows, hardware: Hardware) -> Shape:
    """The kernel's shape under this split, or an error that says why the card cannot run it."""
    if split.blocks > 1 and not hardware.has_clusters:
        raise Declined(f"it needs clusters, and {hardware.arch} has none")
    steps = ceil_div(problem.k, STEP * split.warps * split.blocks)
    # Scales come a sector at a time if the steps allow it, which is worth a few idle steps.
    steps += next(-steps % n for n in (SECTOR_STEPS, 2, 1) if -steps % n <= steps / 8)
    groups = ceil_div(problem.n, WARPS // split.warps * WARP_LINES)
    # Each warp copies two to eight rows of x at a step: whole lanes, and at most 16 registers.
    options = [rows for rows in (8, 16, 32) if 2 <= rows * split.warps // WARPS <= 8]
    shapes = [
        Shape(rows, split.warps, split.blocks, steps, ceil_div(problem.m, rows), groups)
        for rows in options
    ]
    fitting = [
        shape for shape in shapes if layouts.shared_bytes(shape) <= hardware.shared_per_block
    ]
    if not fitting:
        raise Declined(
            f"it needs {layouts.shared_bytes(shapes[0])} bytes of shared memory, "
            f"and a block of {hardware.arch} has {hardware.shared_per_block}"
        )
    return next((shape for shape in fitting if shape.slices == 1), fitting[-1])


def _resident_blocks(shape: Shape, hardware: Hardware) -> int:
    """The blocks that one multiprocessor runs at once."""
    return min(hardware.blocks_that_fit(layouts.shared_bytes(shape)), layouts.BLOCKS_PER_SM)


def _estimate(shape: Shape, problem: Problem, hardware: Hardware) -> float:
    """The busiest multiprocessor's time in block steps. The weights are reasoned, not measured."""
    x_per_weight_byte = 2 * min(problem.m, shape.rows) / (shape.lines * 9 / 16)
    step = 1 + x_per_weight_byte / 4 + shape.rows / 64 + (SECTOR_STEPS / shape.scale_steps - 1) / 32
    start_and_finish = 2 + log2(shape.cluster) / 2

    def time_on(multiprocessors: int) -> float:
        blocks = ceil_div(shape.blocks * problem.matrices, multiprocessors)
        alone = 1.2 if blocks == 1 else 1  # with no second block, nothing hides a barrier
        waves = ceil_div(blocks, _resident_blocks(shape, hardware))
        return blocks * shape.steps * step * alone + waves * start_and_finish

    return sum(map(time_on, hardware.usable(shape.cluster))) / 2

"""Chooses the block-scaled kernel's tile and its split of k."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.block_scaled import layouts
from refkernels.kernels.cuda.block_scaled.layouts import LINES, STEP, Shape
from refkernels.kernels.cuda.staged.choices import block_scaled_leaf
from refkernels.kernels.cuda.staged.inference import leaf_type
from refkernels.kernels.routine import Enumerated, Route, Routine, Strategy
from refkernels.kernels.scheduler import PARTIAL_SHARE, Schedule
from refkernels.problem import Problem, ceil_div

_BYTES_A_VALUE = 9 / 16
_SPEEDUP = 8
"""How much faster than 16-bit floats with float32 sums a GeForce multiplies 4-bit ones."""
_L2_PER_DRAM = 4
_PIECE_SECONDS = 1e-6


@dataclass(frozen=True, kw_only=True)
class BlockScaled(Enumerated):
    """sm_120's kernel for two NVFP4 operands. A tile takes 128 lines of the larger one.

    It takes `rows` (16, 32, 64 or 128) of the smaller. Tiles that would leave multiprocessors
    idle have k split up to `ways` (1, 2, 4, 8 or 16) ways.
    """

    name = "block_scaled"
    _CHOICES: ClassVar = {"ways": (1, 2, 4, 8, 16), "rows": (128, 64, 32, 16)}
    rows: int = 128
    ways: int = 1


class BlockScaledRoutine(Routine[Hardware]):
    name, blueprint = BlockScaled.name, BlockScaled

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterable[Strategy]:
        return _useful(problem, hardware) if problem.x.quantized else ()

    def route(self, problem: Problem, hardware: Hardware, strategy: Strategy) -> Route:
        leaf_type(self.name, problem, hardware)
        if isinstance(strategy, BlockScaled):
            return _route(problem, hardware, strategy)
        best = min(_useful(problem, hardware), key=lambda each: _estimate(problem, each, hardware))
        try:
            return _route(problem, hardware, best)
        except Declined as reason:  # the staged kernel gives the same instruction any layout
            route = block_scaled_leaf(problem, hardware)
            return route._replace(title=f"{route.title} ({reason})", speedup=_SPEEDUP)


def _route(problem: Problem, hardware: Hardware, blueprint: BlockScaled) -> Route:
    shape, schedule = _shape(problem, blueprint), _schedule(problem, blueprint, hardware)
    kernel = layouts.generate(problem, shape, schedule, hardware)
    return Route(blueprint, (kernel,), schedule.scratch(shape.consumers), speedup=_SPEEDUP)


def _shape(problem: Problem, blueprint: BlockScaled) -> Shape:
    """The larger operand is A. On a square tile x is, so that a lane's sums lie side by side."""
    return Shape(blueprint.rows, weights_are_a=blueprint.rows < LINES and problem.m <= problem.n)


def _schedule(problem: Problem, blueprint: BlockScaled, hardware: Hardware) -> Schedule:
    rows, lines = _shape(problem, blueprint).tile
    tiles = problem.matrices * ceil_div(problem.m, rows) * ceil_div(problem.n, lines)
    return Schedule(
        rows=rows,
        lines=lines,
        depth=STEP,
        tiles=tiles,
        steps=ceil_div(problem.k, STEP),
        workers=min(hardware.multiprocessors, tiles * blueprint.ways),
        ways=blueprint.ways,
    )


def _useful(problem: Problem, hardware: Hardware) -> list[BlockScaled]:
    """Those that split no finer than a step, and whose partial sums are little traffic."""
    larger = problem.matrices * max(problem.m, problem.n) * problem.k * _BYTES_A_VALUE
    return [
        each
        for each in BlockScaled._every()
        if each.ways <= ceil_div(problem.k, STEP)
        and each.rows < max(2 * min(problem.m, problem.n), 32)
        and _schedule(problem, each, hardware).partial_bytes <= PARTIAL_SHARE * larger
    ]


def _estimate(problem: Problem, blueprint: BlockScaled, hardware: Hardware) -> float:
    """The busiest multiprocessor's seconds. The constants are reasoned, not measured."""
    schedule, rows = _schedule(problem, blueprint, hardware), blueprint.rows
    passes = ceil_div(min(problem.m, problem.n), rows)
    seconds_a_line = STEP * _BYTES_A_VALUE / hardware.bytes_per_second
    step = hardware.multiprocessors * max(
        2 * rows * LINES * STEP / (_SPEEDUP * hardware.flops),
        (LINES / passes + (LINES + rows) / _L2_PER_DRAM) * seconds_a_line,
    )
    return schedule.longest_run * step + schedule.most_pieces * _PIECE_SECONDS

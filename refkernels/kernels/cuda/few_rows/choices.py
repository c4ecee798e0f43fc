"""Chooses the few-rows kernel's tile and its split of k, and states its launch."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product
from math import log2
from statistics import mean
from typing import Any, ClassVar

import numpy as np

from refkernels.codegen.digits import LANES
from refkernels.codegen.prelude import Prelude
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.as_stored import SECTOR, STEP, Stored, as_stored
from refkernels.kernels.cuda.few_rows import layouts
from refkernels.kernels.cuda.few_rows.layouts import BLOCKS_PER_SM, STAGES, WARP_LINES, WARPS, Shape
from refkernels.kernels.cuda.grouped import passes
from refkernels.kernels.routine import Enumerated, Route, Routine, Strategy
from refkernels.kernels.scheduler import COUNTERS, L2_PER_DRAM, PARTIAL_SHARE, PARTIALS, Schedule
from refkernels.kernels.steps import Kernel, source_of
from refkernels.problem import Problem, ceil_div, vector_width

_TUNED_ROWS = 128
"""With more rows the grid is large, so no split of k is worth timing."""
_TUNED_SPLITS = 8
_HELD_VECTORS = 4
"""The most vectors of x that a thread has registers for."""
_STEP_BYTES = WARPS * WARP_LINES * STEP * 9 // 16


@dataclass(frozen=True, kw_only=True)
class FewRows(Enumerated):
    """The few-rows kernel, and how it splits each sum over k.

    `warps` (1, 2, 4 or 8) of one block share a sum, and so do the `blocks` (1, 2 or 4) of a
    cluster, which needs sm_90 or later. The scheduler splits the tiles that do not fill a wave up
    to `ways` times more, through scratch. `resident` (1 or 2) is the most blocks that a
    multiprocessor is given. x is loaded `ahead` (1 or 2) steps before its use. With `prefetch`,
    the weights' loads ask L2 for 256 bytes at a time. With `dependent`, which needs sm_90 or
    later, each launch may start up while the kernel before it still runs.
    """

    name = "few_rows"
    _CHOICES: ClassVar = {
        "blocks": (1, 2, 4),
        "warps": (1, 2, 4, 8),
        "ways": (1, 2, 3, 4, 6, 8, 12, 16),
        "resident": (2, 1),
        "ahead": (1, 2),
        "prefetch": (False, True),
        "dependent": (False, True),
    }
    warps: int = 1
    blocks: int = 1
    ways: int = 1
    resident: int = 2
    ahead: int = 1
    prefetch: bool = False
    dependent: bool = False


SPLITS = tuple(
    FewRows(warps=warps, blocks=blocks)
    for blocks, warps in product(FewRows._CHOICES["blocks"], FewRows._CHOICES["warps"])
)
"""Every split within a cluster."""


class FewRowsRoutine(Routine[Hardware]):
    name, blueprint = FewRows.name, FewRows
    takes_routing = weight_only = True

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterable[Strategy]:
        """The most promising splits, and the best one with each choice that only a card settles."""
        if passes.usual_rows(problem) > _TUNED_ROWS:
            return (self.name,)
        try:
            ranked = list(_rank_splits(as_stored(problem), hardware))
        except Declined:
            return ()
        best_of_kind: dict[tuple[object, ...], FewRows] = {}
        for each in ranked:  # with and without clusters, and with and without scratch
            best_of_kind.setdefault((each.blocks > 1, each.ways > 1), each)
        for each in ranked:
            best_of_kind.setdefault((each.warps, each.blocks, each.ways > 1, each.resident), each)
        changes: list[dict[str, Any]] = [{"ahead": 2}, {"prefetch": True}, {"dependent": True}]
        varied = (replace(best, **change) for best in ranked[:1] for change in changes)
        return [*islice(dict.fromkeys(best_of_kind.values()), _TUNED_SPLITS), *varied]

    def route(self, problem: Problem, hardware: Hardware, strategy: Strategy) -> Route:
        if hardware.capability < 80:
            raise Declined(f"it needs sm_80 or later, and this card is {hardware.arch}")
        stored = as_stored(problem)
        if not isinstance(strategy, FewRows):
            strategy = next(_rank_splits(stored, hardware), FewRows())
        shape = _shape(stored, strategy, hardware)
        schedule = _schedule(problem, shape, strategy, _room(stored, shape, hardware), hardware)
        kernel = _kernel(stored, shape, schedule, strategy, hardware)
        route = Route(strategy, (kernel,), schedule.scratch(shape.adding_warps))
        return passes.add_routing(route, problem, hardware, shape.rows, dependent=kernel.dependent)


def _shape(stored: Stored, choice: FewRows, hardware: Hardware) -> Shape:
    """The kernel's shape under this choice, or an error that says why the card cannot run it."""
    if choice.blocks > 1 and hardware.capability < 90:
        raise Declined(f"it needs clusters, and {hardware.arch} has none")
    if choice.dependent and hardware.capability < 90:
        raise Declined(f"dependent launch needs sm_90 or later, and this card is {hardware.arch}")
    problem = stored.problem
    steps = ceil_div(problem.k, STEP * choice.warps * choice.blocks)
    # Scales come a sector at a time if the steps allow it, which is worth a few idle steps.
    step_bytes = choice.warps * stored.step_scales
    wanted = SECTOR // step_bytes if vector_width(stored.scales, 4) == 4 else 1
    batch = next(n for n in (STAGES, 2, 1) if n == 1 or (n <= wanted and -steps % n <= steps / 16))
    shape = Shape(8, choice.warps, batch, stored.lane_scales, choice.blocks, steps + -steps % batch)
    shape = replace(shape, groups=ceil_div(problem.n, shape.lines))

    if shape.x_copies * choice.ahead > _HELD_VECTORS:
        raise Declined(f"with {choice.warps} warps along k it has no registers to load x further")
    if shape.shared_bytes > hardware.shared_per_block:
        raise Declined(
            f"it needs {shape.shared_bytes} bytes of shared memory, "
            f"and a block of {hardware.arch} has {hardware.shared_per_block}"
        )
    # The fewest slices, and then the fewest rows in each.
    fitting = [
        each
        for each in (replace(shape, rows=rows) for rows in (8, 16, 24, 32))
        if each.x_copies * choice.ahead <= _HELD_VECTORS
        and each.shared_bytes <= hardware.shared_per_block
    ]
    return min(fitting, key=lambda each: ceil_div(passes.usual_rows(problem), each.rows))


def _room(stored: Stored, shape: Shape, hardware: Hardware) -> int:
    """The blocks that one multiprocessor can run at once.

    Two leave a thread 128 registers. The largest slices need them all, with none to spare for
    bounds checks or narrow loads, and on Blackwell not even for a fourth vector of x.
    """
    problem = stored.problem
    ragged = problem.n % shape.lines or problem.k != shape.steps * shape.depth
    narrow = vector_width(stored.x, 8) < 8 or vector_width(stored.weights, 32) < 32
    plain = not (ragged or narrow or problem.routing) and vector_width(stored.scales, 16) == 16
    plain &= hardware.capability < 100 or shape.x_copies < _HELD_VECTORS
    crowded = (shape.rows == 32 and not plain) or (shape.rows > 8 and narrow)
    return min(hardware.blocks_that_fit(shape.shared_bytes), 1 if crowded else BLOCKS_PER_SM)


def _schedule(
    problem: Problem, shape: Shape, choice: FewRows, room: int, hardware: Hardware
) -> Schedule:
    """No more blocks than surely run at once: one that had to wait would double the time."""
    slices, steps = passes.most_slices(problem, shape.rows), shape.steps // shape.batch
    tiles, ways = slices * shape.groups * problem.matrices, min(choice.ways, steps)
    sure = room * min(hardware.usable(shape.cluster))
    blocks = min(choice.resident * hardware.multiprocessors, sure)
    return Schedule(
        rows=shape.rows,
        lines=shape.lines,
        depth=shape.depth * shape.batch,
        tiles=tiles,
        steps=steps,
        workers=max(min(blocks // shape.cluster, tiles * ways), 1),
        ways=ways,
        cluster=shape.cluster,
    )


def _likely_schedules(problem: Problem, shape: Shape, schedule: Schedule) -> list[Schedule]:
    """The schedule as it will run. Routing gives about so many slices, if it is even."""
    if not problem.routing:
        return [schedule]
    experts, top_k = problem.routing.experts, problem.routing.top_k
    busy = experts * (1 - max(1 - top_k / experts, 0) ** (problem.m / top_k))
    slices = problem.m / shape.rows
    if passes.usual_rows(problem) > shape.rows:  # an expert's last slice is then half empty
        slices += busy / 2
    slices = max(slices, busy)
    counts = (max(round(slices * factor), 1) * shape.groups for factor in (0.95, 1, 1.05))
    return [replace(schedule, tiles=min(tiles, schedule.tiles)) for tiles in counts]


def _rank_splits(stored: Stored, hardware: Hardware) -> Iterator[FewRows]:
    """The splits, fastest first, but for those that buy their fill with traffic."""
    problem, shapes = stored.problem, {}
    for split in SPLITS:
        with suppress(Declined):
            shapes[split] = _shape(stored, split, hardware)
    decodes = {
        split: ceil_div(passes.usual_rows(problem), shape.rows) for split, shape in shapes.items()
    }
    options = []
    for split, shape in shapes.items():
        if decodes[split] > min(decodes.values()):
            continue
        room = _room(stored, shape, hardware)
        for ways, resident in product(FewRows._CHOICES["ways"], range(room, 0, -1)):
            if ways > shape.steps // shape.batch:
                break
            with suppress(Declined):
                choice = replace(split, ways=ways, resident=resident)
                runs = _likely_schedules(
                    problem, shape, _schedule(problem, shape, choice, room, hardware)
                )
                options.append(
                    (mean(_estimate(shape, run, hardware) for run in runs), choice, runs)
                )
    weight_bytes = problem.n * problem.k * (1 / 2 + stored.step_scales / STEP)
    for _, choice, runs in sorted(options, key=lambda option: option[0]):
        groups = ceil_div(problem.n, runs[0].lines)
        matrices = runs[0].tiles / groups if problem.routing else problem.matrices
        if all(run.partial_bytes < PARTIAL_SHARE * weight_bytes * matrices for run in runs):
            yield choice


def _estimate(shape: Shape, schedule: Schedule, hardware: Hardware) -> float:
    """The busiest multiprocessor's time in block steps. The costs are reasoned, not measured."""
    x_per_weight_byte = 2 * shape.rows / (shape.lines * 9 / 16)
    part_sectors = max(STAGES / (shape.batch * shape.warps_k) - 1, 0)
    step = 1 + x_per_weight_byte / 8 + shape.rows / 64 + part_sectors / 32
    start_and_finish = 1 + log2(shape.cluster) / 2
    partials = 2 * schedule.sharers * shape.rows * shape.lines * 4 / (_STEP_BYTES * L2_PER_DRAM)
    through_scratch = 1 + partials / hardware.multiprocessors if schedule.sharers else 0

    def time_on(multiprocessors: int) -> float:
        blocks = ceil_div(schedule.grid[0], multiprocessors)
        alone = 1.1 if blocks == 1 else 1  # with no second block, nothing hides a barrier
        pieces = 1 + (schedule.most_pieces - 1) / blocks**2  # nor the gap between two pieces
        steps = schedule.busiest(multiprocessors) * shape.batch
        return steps * step * alone + pieces * start_and_finish + through_scratch

    return sum(map(time_on, hardware.usable(shape.cluster))) / 2


def _kernel(
    stored: Stored, shape: Shape, schedule: Schedule, choice: FewRows, hardware: Hardware
) -> Kernel:
    problem, out = stored.problem, Prelude()
    splits, routed, x_scale = schedule.ways > 1, bool(problem.routing), problem.x.tensor_scale
    native = hardware.capability >= 100 and stored.x.dtype == "float16"
    proved = layouts.state(out, stored, shape)
    out.constants(BLOCKS_PER_SM=_room(stored, shape, hardware), MATRICES=problem.matrices)
    out.constants(ROUTED=routed, NATIVE=native)
    out.constants(AHEAD=choice.ahead, PREFETCH=choice.prefetch, DEPENDENT=choice.dependent)
    slices = 1 if routed else ceil_div(problem.m, shape.rows)

    unused = problem.y.buffer
    extras: tuple[Any, ...] = ()
    if splits or routed or x_scale:
        extras = (
            np.uint32(schedule.ways),
            *((PARTIALS, COUNTERS) if splits else (unused,) * 2),
            *((passes.SORTED, passes.SLICE_COUNT, passes.SLICES) if routed else (unused,) * 3),
            x_scale.buffer if x_scale else unused,
        )
    out.text(f"#define HAS_EXTRAS {int(bool(extras))}")
    inputs = stored.x.buffer, stored.weights.buffer, stored.scales.buffer
    headers = (f"include/{name}.cuh" for name in ("scheduler", "cluster", "dependent"))
    return Kernel(
        name="few_rows",
        arch=f"{hardware.arch}a" if native else hardware.arch,
        source=source_of("cuda/few_rows/few_rows.cu", out, *headers),
        grid=schedule.grid,
        block=(WARPS * LANES,),
        args=(*inputs, *stored.output_buffers, np.uint32(problem.m), *extras),
        shared_mem=shape.shared_bytes,
        notes=(
            "mma.m16n8k16 on the weights as stored" + (", decoded by cvt" if native else ""),
            f"a tile: {shape.lines} lines, {shape.rows} rows, {schedule.depth} k a step"
            + (f"; m={problem.m} runs in {slices} slices" if slices > 1 else ""),
            f"at most {schedule}" if routed else str(schedule),
            *proved,
        ),
        schedule=schedule,
        weight_path=layouts.path(shape),
        dependent=choice.dependent,
    )

"""Chooses the many-rows kernel's tile and its split of k."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, NamedTuple

from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.as_stored import STEP, Stored, as_stored
from refkernels.kernels.cuda.grouped import passes
from refkernels.kernels.cuda.many_rows import layouts
from refkernels.kernels.cuda.many_rows.shape import CONSUMER_WARPS, Shape
from refkernels.kernels.routine import Enumerated, Route, Routine, Strategy
from refkernels.kernels.scheduler import L2_PER_DRAM, PARTIAL_SHARE, Schedule
from refkernels.problem import Problem, ceil_div, vector_width

_ROWS = (16, 32, 48, 64, 80, 96, 112, 128)
_ONE_LAUNCH_ROWS = 256
"""Above this, arranging x once costs less than reordering it in every block."""
_MOST_TILINGS = 8
"""For one weight, over all m. Each is a binary to compile."""
_TYPICAL_ROWS = (*range(40, 129, 8), *range(136, 257, 24), *range(264, 513, 40), 1024, 2**15)

# The estimates are reasoned, and no measurement has checked them.
_PIECE_SECONDS = 1e-6
_SUM_SECONDS = 0.5e-6
_FLOPS_A_CLOCK = 4096
_FILLED = 0.95
_UNSERVED = 1e9


@dataclass(frozen=True, kw_only=True)
class ManyRows(Enumerated):
    """Hopper's many-rows kernel. A tile has up to `rows` (16, 32, ... 128) by 128 or 256 `lines`.

    `blocks` (1 to 4) are the blocks of a cluster, which split each sum over k. With `split`, tiles
    that do not fill a wave are also split over k, through scratch. With `arrange`, a launch of its
    own reorders x. None leaves either to the planner. `resident` (1 or 2) blocks share a
    multiprocessor, and the cache fetches weights `prefetch` (128 or 256) bytes at a time. With
    `dependent`, each launch may start up while the kernel before it still runs.
    """

    name = "many_rows"
    _CHOICES: ClassVar = {
        "rows": _ROWS,
        "lines": (128, 256),
        "blocks": (1, 2, 3, 4),
        "split": (None, False, True),
        "arrange": (None, False, True),
        "resident": (1, 2),
        "prefetch": (128, 256),
        "dependent": (False, True),
    }
    rows: int = 128
    lines: int = 256
    blocks: int = 1
    split: bool | None = None
    arrange: bool | None = None
    resident: int = 1
    prefetch: int = 128
    dependent: bool = False


class _Weight(NamedTuple):
    """What the choices depend on, beside the rows."""

    n: int
    k: int
    step_scales: int
    hardware: Hardware
    routed: bool

    @property
    def bytes(self) -> float:
        return self.n * self.k * (1 / 2 + self.step_scales / STEP)


class ManyRowsRoutine(Routine[Hardware]):
    name, blueprint = ManyRows.name, ManyRows
    takes_routing = weight_only = True

    def candidates(self, problem: Problem, hardware: Hardware) -> Iterable[Strategy]:
        """The default, and its neighbours that differ in one choice."""
        with suppress(Declined):
            stored = _check_served(problem, hardware)
            if passes.usual_rows(problem) > 16:
                return _neighbours(_default(stored, hardware), stored, hardware)
        return ()

    def route(self, problem: Problem, hardware: Hardware, strategy: Strategy) -> Route:
        stored = _check_served(problem, hardware)
        tiling = strategy if isinstance(strategy, ManyRows) else _default(stored, hardware)
        weight = _weight(stored, hardware)
        shape = _shape(weight, tiling, _arranges(stored, tiling))
        if problem.routing:
            schedule = _grouped_schedule(problem, weight, shape, tiling.split)
        else:
            schedule = _dense_schedule(weight, shape, problem.m, tiling.split)
        kernel = layouts.generate(
            stored, shape, schedule, prefetch=tiling.prefetch, dependent=tiling.dependent
        )
        roomy = replace(schedule, rows=shape.rows)  # a piece's place in scratch is compiled in
        scratch = roomy.scratch(CONSUMER_WARPS // shape.cluster)
        if shape.arranged:
            first = layouts.arrange(stored, hardware.arch, dependent=tiling.dependent)
            return Route(tiling, (first, kernel), (*scratch, layouts.arranged_x(stored)))
        route = Route(tiling, (kernel,), scratch)
        return passes.add_routing(route, problem, hardware, shape.rows, dependent=tiling.dependent)


def _check_served(problem: Problem, hardware: Hardware) -> Stored:
    if hardware.capability != 90:
        raise Declined(f"wgmma needs sm_90, and this card is {hardware.arch}")
    stored = as_stored(problem)
    if problem.batch:
        raise Declined("it takes one matrix of weights, or routed experts, not a stack")
    return stored


def _weight(stored: Stored, hardware: Hardware) -> _Weight:
    problem = stored.problem
    return _Weight(problem.n, problem.k, stored.step_scales, hardware, bool(problem.routing))


def _fit_rows(m: int) -> int:
    """The smallest tile that covers `m` rows in the fewest slices."""
    return ceil_div(m, 16 * ceil_div(m, _ROWS[-1])) * 16


def _arranges(stored: Stored, tiling: ManyRows) -> bool:
    if stored.problem.routing:
        if tiling.arrange or tiling.blocks > 1:
            raise Declined("for routed experts it takes neither arrange=True nor clusters")
        return False
    if tiling.arrange is not None:
        return tiling.arrange
    # The producer reads any x, but one whose k is strided only two bytes at a time.
    strided = vector_width(stored.x, 2) == 1 and stored.x.layout.dims[1][-1][1] != 1
    return strided or stored.problem.m > _ONE_LAUNCH_ROWS


def _shape(weight: _Weight, tiling: ManyRows, arranged: bool) -> Shape:
    if tiling.resident > 1 and (tiling.rows > 64 or tiling.lines > 128):
        raise Declined("two resident blocks have registers for at most 64 rows by 128 lines")
    hardware = weight.hardware
    reserved = hardware.shared_per_multiprocessor - hardware.shared_per_block
    return Shape(
        rows=tiling.rows,
        routed=weight.routed,
        lines=tiling.lines,
        cluster=tiling.blocks,
        arranged=arranged,
        resident=tiling.resident,
        step_scales=weight.step_scales,
        shared_limit=hardware.shared_per_multiprocessor // tiling.resident - reserved,
    )


def _whole_tiles(weight: _Weight, shape: Shape, slices: int) -> Schedule:
    """Whole tiles, on as many workers as run at once. A cluster's step is 128 k for each block."""
    blocks = weight.hardware.usable(shape.cluster)[0] * shape.resident
    return Schedule(
        rows=shape.rows,
        lines=shape.lines,
        depth=STEP * shape.cluster,
        tiles=slices * ceil_div(weight.n, shape.lines),
        steps=ceil_div(weight.k, STEP * shape.cluster),
        workers=max(blocks // shape.cluster, 1),
        cluster=shape.cluster,
    )


def _dense_schedule(weight: _Weight, shape: Shape, m: int, split: bool | None) -> Schedule:
    slices = ceil_div(m, shape.rows)
    rows = max(ceil_div(m, 8 * slices) * 8, shape.narrowest)
    whole = replace(_whole_tiles(weight, shape, slices), rows=rows)
    if shape.cluster == 1:
        options = list(whole.splits())
    else:  # each cluster takes exactly one piece, and its blocks complete equally many warps
        even = CONSUMER_WARPS % shape.cluster == 0
        most = max(min(whole.workers // whole.tiles, whole.steps), 1) if even else 1
        options = [replace(whole, ways=n, workers=whole.tiles * n) for n in range(1, most + 1)]
    if split is not None:
        return options[-1 if split else 0]
    light = (each for each in options if each.partial_bytes < PARTIAL_SHARE * weight.bytes)
    return min(light, key=lambda each: _cost(weight, shape, each, m))


def _grouped_schedule(
    problem: Problem, weight: _Weight, shape: Shape, split: bool | None
) -> Schedule:
    """The host does not know how full the last wave is, so it allows for the most partial sums."""
    whole = _whole_tiles(weight, shape, passes.most_slices(problem, shape.rows))
    if split is None:
        most = 2 * whole.workers * shape.rows * shape.lines * 4
        split = most < PARTIAL_SHARE * weight.bytes * min(problem.m, problem.stack[0])
    ways = min(whole.steps, 4) if split else 1
    return replace(whole, ways=ways, workers=min(whole.workers, whole.tiles * ways))


def _step_seconds(weight: _Weight, shape: Shape, rows: int, slices: int) -> float:
    """A multiprocessor's time for one step: that of its slowest unit, and a little for decoding."""
    hardware, x_bytes, codes = weight.hardware, 2 * rows * STEP, shape.stage_bytes[1]
    weight_bytes = codes + shape.lines * shape.step_scales
    clocks = 2.3 * shape.lines + 96 + (0 if shape.arranged else rows)  # counted in the SASS
    issuing = clocks * _FLOPS_A_CLOCK / hardware.flops
    slowest = max(
        issuing,
        2 * rows * shape.lines * STEP / hardware.flops,
        weight_bytes / slices / hardware.bytes_per_second,
        (x_bytes + weight_bytes) / (L2_PER_DRAM * hardware.bytes_per_second),
    )
    return hardware.multiprocessors * (slowest + issuing / 16)


def _cost(weight: _Weight, shape: Shape, schedule: Schedule, m: int) -> float:
    """The busiest multiprocessor's estimated seconds, with a penalty for a card left partly idle.

    Fill is counted and the rest is only reasoned, so where they disagree, fill has the say.
    """
    hardware = weight.hardware
    step = _step_seconds(weight, shape, schedule.rows, ceil_div(m, schedule.rows))
    sums = [shape.cluster > 1, schedule.ways > 1].count(True)
    seconds = (
        schedule.busiest(hardware.multiprocessors) * step
        + schedule.most_pieces * _PIECE_SECONDS
        + sums * _SUM_SECONDS
        + 2 * schedule.partial_bytes / (L2_PER_DRAM * hardware.bytes_per_second)
    )
    fill = schedule.fill(m * weight.n * weight.k, hardware.multiprocessors)
    return seconds * max(_FILLED / fill, 1) ** 2


def _estimates(weight: _Weight, m: int, tilings: Iterable[ManyRows]) -> dict[ManyRows, float]:
    """The cost of each tiling that takes the fewest slices, and no clusters in several waves."""
    times = {}
    for tiling in tilings:
        shape = _shape(weight, tiling, m > _ONE_LAUNCH_ROWS)
        whole = _whole_tiles(weight, shape, ceil_div(m, shape.rows))
        if tiling.rows >= _fit_rows(m) and (shape.cluster == 1 or whole.tiles <= whole.workers):
            times[tiling] = _cost(weight, shape, _dense_schedule(weight, shape, m, None), m)
    return times


def _tilings_of(rows: int) -> Iterator[ManyRows]:
    for lines in (256, 128):
        yield from (ManyRows(rows=rows, lines=lines, blocks=blocks) for blocks in (1, 2, 3, 4))


@lru_cache(maxsize=256)
def _menu(weight: _Weight) -> tuple[tuple[ManyRows, bool], ...]:
    """The few tilings, each with whether it arranges x, that serve a weight best over all m.

    It starts from the tilings that can serve any m, and adds whichever would save the most.
    """
    slowdowns = []
    for m in _TYPICAL_ROWS:
        near = (
            tiling for rows in _ROWS if rows < _fit_rows(m) + 32 for tiling in _tilings_of(rows)
        )
        times = _estimates(weight, m, [*near, *_tilings_of(128)])
        best, arranged = min(times.values()), m > _ONE_LAUNCH_ROWS
        slowdowns.append({(tiling, arranged): time / best for tiling, time in times.items()})

    def loss(menu: list[tuple[ManyRows, bool]]) -> float:
        return sum(min(each.get(entry, _UNSERVED) for entry in menu) for each in slowdowns)

    entries = list(dict.fromkeys(entry for each in slowdowns for entry in each))
    menu: list[tuple[ManyRows, bool]] = []
    while len(menu) < _MOST_TILINGS:
        menu.append(min(entries, key=lambda entry: loss([*menu, entry])))
    for i in range(len(menu)):  # an early choice may no longer be the best beside the later ones
        menu[i] = min(entries, key=lambda entry: loss([*menu[:i], entry, *menu[i + 1 :]]))
    return tuple(menu)


def _menu_for(menu: Iterable[tuple[ManyRows, bool]], m: int) -> list[ManyRows]:
    return [tiling for tiling, arranged in menu if arranged == (m > _ONE_LAUNCH_ROWS)]


def _default(stored: Stored, hardware: Hardware) -> ManyRows:
    problem, weight = stored.problem, _weight(stored, hardware)
    m = passes.usual_rows(problem)
    if problem.routing:

        def seconds(tiling: ManyRows) -> float:
            shape = _shape(weight, tiling, False)
            step = _step_seconds(weight, shape, tiling.rows, ceil_div(m, tiling.rows))
            return ceil_div(weight.n, tiling.lines) * step

        return min((ManyRows(rows=_fit_rows(m), lines=lines) for lines in (256, 128)), key=seconds)
    # Fewer rows than the menu serves come here only when this kernel is asked for.
    offered = _menu_for(_menu(weight), m) if m > 32 else _tilings_of(_fit_rows(m))
    times = _estimates(weight, m, offered)
    return min(times, key=times.__getitem__)


def _neighbours(default: ManyRows, stored: Stored, hardware: Hardware) -> list[ManyRows]:
    problem, rows = stored.problem, _fit_rows(passes.usual_rows(stored.problem))
    others = [
        replace(default, prefetch=256),
        replace(default, dependent=True),
        replace(default, split=False),
        replace(default, split=True),
        ManyRows(rows=rows, lines=128, split=False),
        *(ManyRows(rows=rows, lines=lines) for lines in (128, 256)),
        ManyRows(rows=rows, lines=128, resident=2),  # which is declined above 64 rows
    ]
    if problem.routing:
        return [default, *others, replace(default, rows=min(2 * rows, _ROWS[-1]))]
    # Clusters of four fit in one wave on some cards of a kind and not on others.
    slices = ceil_div(problem.m, rows)
    for lines in (128, 256):
        blocks = min(hardware.multiprocessors // (slices * ceil_div(problem.n, lines)), 4)
        if blocks > 1:
            others.append(ManyRows(rows=rows, lines=lines, blocks=blocks, split=False))
    # The fence that shows reordered x to wgmma may wait for later copies, which arranging avoids.
    return [default, *others, replace(default, arrange=not _arranges(stored, default))]

"""Every routine. Strategy names, dispatch and autotune all come from this list."""

from typing import Any

from refkernels.errors import Declined, MatmulError
from refkernels.hardware import Hardware, Processor
from refkernels.kernels.cpu.choices import CpuFloor, CpuKernels
from refkernels.kernels.cuda.block_scaled.choices import BlockScaledRoutine
from refkernels.kernels.cuda.decode_first.choices import DecodeFirst
from refkernels.kernels.cuda.decode_first.smaller import with_smaller_decoded
from refkernels.kernels.cuda.few_rows.choices import FewRowsRoutine
from refkernels.kernels.cuda.grouped.floor import GroupedFloor
from refkernels.kernels.cuda.many_rows.choices import ManyRowsRoutine
from refkernels.kernels.cuda.staged.choices import StagedRoutine
from refkernels.kernels.routine import Route, Routine, Strategy
from refkernels.problem import Problem

ROUTINES: tuple[Routine[Hardware] | Routine[Processor], ...] = (
    FewRowsRoutine(),
    ManyRowsRoutine(),
    DecodeFirst(),
    BlockScaledRoutine(),
    StagedRoutine(),
    GroupedFloor(),
    CpuKernels(),
    CpuFloor(),
)


def strategy_names() -> tuple[str, ...]:
    """The names that `strategy=` takes, beside "autotune"."""
    return tuple(dict.fromkeys(name for routine in ROUTINES for name in routine.names))


def find(strategy: object) -> tuple[Routine[Hardware] | Routine[Processor], Strategy]:
    """The routine that a strategy belongs to, and the strategy as that routine spells it."""
    for routine in ROUTINES:
        if routine.blueprint and isinstance(strategy, routine.blueprint):
            return routine, strategy
        if isinstance(strategy, str) and (name := routine.known_as(strategy)):
            return routine, name
    blueprints = dict.fromkeys(each.blueprint.__name__ for each in ROUTINES if each.blueprint)
    raise MatmulError(
        f"a strategy is None, 'autotune', one of {strategy_names()[:4]} and the "
        f"rest of strategy_names(), or a blueprint ({', '.join(blueprints)}), not {strategy!r}"
    )


def routines_for(hardware: Hardware | Processor) -> list[Routine[Any]]:
    return [routine for routine in ROUTINES if isinstance(hardware, routine.runs_on)]


def route(problem: Problem, hardware: Hardware | Processor, strategy: Strategy) -> Route:
    """Routines may share a name. The first that takes this kind of product serves it."""
    first, strategy = find(strategy)
    refusals = []
    for routine in routines_for(hardware):
        if routine is first or strategy in routine.names:
            try:
                routine.check(problem, hardware)
            except Declined as refusal:
                refusals.append(refusal)
                continue
            if routine.weight_only and problem.x.quantized and isinstance(hardware, Hardware):
                return with_smaller_decoded(routine, problem, hardware, strategy)
            return routine.route(problem, hardware, strategy)
    raise refusals[0] if refusals else Declined("it needs a GPU; try device='emulator:sm_90'")

"""The CPU's routines. They take the names of their counterparts on a GPU."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod

import numpy as np

from layoutalg import Scheme
from layoutalg.layout import merge_fragments
from refkernels.errors import Declined
from refkernels.hardware import Processor
from refkernels.kernels.cpu.instructions import INSTRUCTION_SETS, InstructionSet
from refkernels.kernels.cpu.job import find_order, write_job
from refkernels.kernels.cpu.layouts import TYPES
from refkernels.kernels.cpu.table import KERNELS, Row, kernels_for, write_source
from refkernels.kernels.routine import Route, Routine, Strategy
from refkernels.kernels.steps import Program
from refkernels.problem import HALVES, Factor, Problem

_WORK_A_THREAD = 400_000
"""Multiply-adds that are worth handing to another thread: about 10 us."""
_TUNED_ROWS = 32
"""Past this, reading the weights again for every few rows cannot win."""
_DECODING = 3
"""The cost of decoding a weight, in multiply-adds."""


@dataclass(frozen=True, eq=False, kw_only=True)
class CpuKernel(Program):
    """A C source, and the arguments that a plan fixes. `arch` is its instruction set."""

    job: np.ndarray = field(repr=False)
    threads: int
    """The most threads that the product has work for."""
    transposed: bool
    """Whether the weights are the left operand."""
    rounds_x: bool

    def __str__(self) -> str:
        threads = f"up to {self.threads} threads" if self.threads > 1 else "one thread"
        return "\n  ".join([f"{self.name} for {self.arch}: work for {threads}", *self.notes])


class CpuKernels(Routine[Processor]):
    """The kernels of `table.py`. With more rows than one takes, the weights are read again."""

    name = "few_rows"
    runs_on = Processor
    takes_routing = True

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for row in KERNELS for name in row.strategies))

    def check(self, problem: Problem, hardware: Processor) -> None:
        super().check(problem, hardware)
        if problem.x.quantized or problem.w.values.dtype not in ("e2m1", *HALVES):
            raise Declined("it multiplies floats by NVFP4 or MXFP4 weights, or by 16-bit floats")
        _check_weights(problem.w)
        floats = problem.x.values, problem.y, problem.bias, problem.routing and problem.routing.mix
        if any(operand and operand.dtype not in TYPES for operand in floats):
            raise Declined("it sums in float32, and an operand is float64")
        if hardware.refusal:
            raise Declined(hardware.refusal)

    def candidates(self, problem: Problem, hardware: Processor) -> Iterable[Strategy]:
        return self.names if problem.m <= _TUNED_ROWS * prod(problem.stack) else ()

    def route(self, problem: Problem, hardware: Processor, strategy: Strategy) -> Route:
        isa, scheme = INSTRUCTION_SETS[hardware.name], _scheme_of(problem.w)
        kernels = kernels_for(isa, scheme, problem.activations)
        order = find_order(problem.w, isa.lanes) if scheme else "other_order"
        chosen = _choose_kernels(kernels, isa, problem, strategy, order)
        notes = [f"{row.name}.c: {row.summary}" for row in chosen]
        if scheme and order != "interleaved":
            notes.append("the weights are not in the CPU's own order, which repack gives")
        most_rows = [row.most_rows(isa) if row in chosen else 0 for row in kernels]
        rows = problem.matrices * problem.m
        work = problem.n * problem.k * (rows + _DECODING * min(rows, prod(problem.stack)))
        kernel = CpuKernel(
            str(strategy),
            isa.name,
            write_source(isa, scheme, kernels),
            notes=tuple(notes),
            job=write_job(problem, order, most_rows),
            threads=min(max(work // _WORK_A_THREAD, 1), 256),
            transposed=problem.w.values.buffer == "a",
            rounds_x=kernels[0].activations is not None,
        )
        return Route(strategy, (kernel,))


class CpuFloor(Routine[Processor]):
    """NumPy, which serves every product. The device runs it for a route with no steps."""

    name = "floor"
    runs_on = Processor
    takes_semirings = takes_routing = True

    def route(self, problem: Problem, hardware: Processor, strategy: Strategy) -> Route:
        return Route(self.name, ())


def count_few_rows(problem: Problem, processor: Processor) -> int:
    """The most rows that the strategy "few_rows" takes in one reading of the weights."""
    isa = INSTRUCTION_SETS.get(processor.name)
    if isa is None:
        return 0
    kernels = kernels_for(isa, _scheme_of(problem.w), problem.activations)
    return max(row.most_rows(isa) for row in kernels if "few_rows" in row.strategies)


def _scheme_of(w: Factor) -> Scheme | None:
    return w.scheme and Scheme.named(w.scheme.name)


def _check_weights(w: Factor) -> None:
    if not w.quantized:
        lines, k = (merge_fragments(dim) for dim in w.values.layout.dims)
        if len(lines) > 1 or len(k) > 1 or (k[0][0] > 1 and k[0][1] != 1):
            raise Declined("it reads float weights along k, and their values lie apart there")
    elif w.block_dim != 1:
        raise Declined("the weights' blocks do not lie along k")
    elif w.tensor_scale_varies_along_k:
        raise Declined("it applies the tensor scale last, and this one varies along k")


def _choose_kernels(
    kernels: tuple[Row, ...], isa: InstructionSet, problem: Problem, strategy: Strategy, order: str
) -> list[Row]:
    """The kernels that may run. An expert that gets few rows takes an earlier one."""
    usable = [row for row in kernels if order in row.orders]
    named = [row for row in usable if strategy in row.strategies]
    if not named:
        raise Declined("it has no kernel for these weights")
    last = next((row for row in named if problem.m <= row.most_rows(isa)), named[-1])
    return usable[: usable.index(last) + 1] if problem.routing else [last]

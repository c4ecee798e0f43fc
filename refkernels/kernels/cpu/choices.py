"""The CPU's routines. They take the names of their counterparts on a GPU."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import cast

import numpy as np

from layoutalg import Scheme
from refkernels.errors import Declined
from refkernels.hardware import Processor
from refkernels.kernels.cpu.job import job_for
from refkernels.kernels.cpu.layouts import PASS_ROWS, TILINGS, TYPES, source_for
from refkernels.kernels.routine import Route, Routine, Strategy
from refkernels.kernels.steps import Program
from refkernels.problem import Problem

_WORK_A_THREAD = 400_000
"""Multiply-adds that are worth handing to another thread: about 10 us."""
_TUNED_ROWS = 32
"""Past this, reading the weights again for every few rows cannot win."""
_DECODING = 3
"""What decoding a weight costs, in multiply-adds."""


@dataclass(frozen=True, eq=False, kw_only=True)
class CpuKernel(Program):
    """A C source, and the arguments that a plan fixes. `arch` is its instruction set."""

    job: np.ndarray = field(repr=False)
    threads: int
    """The most that the product has work for."""
    transposed: bool
    """Whether the weights are the left operand."""

    def __str__(self) -> str:
        threads = f"up to {self.threads} threads" if self.threads > 1 else "one thread"
        return "\n  ".join([f"{self.name} for {self.arch}: work for {threads}", *self.notes])


class _Compiled(Routine[Processor]):
    runs_on = Processor
    takes_routing = True

    def check(self, problem: Problem, hardware: Processor) -> None:
        super().check(problem, hardware)
        w, mix = problem.w, problem.routing and problem.routing.mix
        if w.values.dtype != "e2m1" or problem.x.quantized:
            raise Declined("it multiplies floats by NVFP4 or MXFP4 weights")
        if w.block_dim != 1:
            raise Declined("the weights' blocks do not lie along k")
        if w.tensor_scale_varies_along_k:
            raise Declined("it applies the tensor scale last, and this one varies along k")
        floats = problem.x.values, problem.y, problem.bias, mix
        if any(operand and operand.dtype not in TYPES for operand in floats):
            raise Declined("it sums in float32, and an operand is float64")
        if hardware.refusal:
            raise Declined(hardware.refusal)

    def candidates(self, problem: Problem, hardware: Processor) -> Iterable[Strategy]:
        return [self.name] if problem.m <= _TUNED_ROWS * prod(problem.stack) else []

    def _route(self, problem: Problem, name: str, group_rows: int, few_rows: int) -> Route:
        tiling = TILINGS[name]
        job = job_for(problem, tiling, group_rows=group_rows, few_rows=few_rows)
        rows = problem.matrices * problem.m
        work = problem.n * problem.k * (rows + _DECODING * min(rows, prod(problem.stack)))
        reading = (
            f"the weights are read in place, {tiling.step} values of a line at once"
            if job.in_steps
            else f"lines are gathered first, as their tiles break up runs of {tiling.step} values"
        )
        kernel = CpuKernel(
            self.name,
            name,
            source_for(name, Scheme.named(cast(Scheme, problem.w.scheme).name)),
            notes=(reading,),
            job=np.array(job.numbers, np.int64),
            threads=min(max(work // _WORK_A_THREAD, 1), 256),
            transposed=problem.w.values.buffer == "a",
        )
        return Route(self.name, (kernel,))


class CpuFewRows(_Compiled):
    """See `few_rows.c`. With more rows than it takes at once, it reads the weights again."""

    name = "few_rows"

    def route(self, problem: Problem, hardware: Processor, strategy: Strategy) -> Route:
        most = TILINGS[hardware.name].few_rows
        return self._route(problem, hardware.name, most, most)


class CpuManyRows(_Compiled):
    """See `many_rows.c`. An expert that gets only a few rows takes the other kernel."""

    name = "many_rows"

    def route(self, problem: Problem, hardware: Processor, strategy: Strategy) -> Route:
        few = TILINGS[hardware.name].few_rows if problem.routing else 0
        return self._route(problem, hardware.name, PASS_ROWS, few)


class CpuFloor(Routine[Processor]):
    """NumPy, which serves every product. The device runs it for a route with no steps."""

    name = "floor"
    runs_on = Processor
    takes_semirings = takes_routing = True

    def route(self, problem: Problem, hardware: Processor, strategy: Strategy) -> Route:
        return Route(self.name, ())

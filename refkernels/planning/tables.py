"""The strategies to try for a problem, in order. The GPU's thresholds are estimates."""

from typing import NamedTuple

from refkernels.hardware import Hardware, Processor
from refkernels.kernels.cpu.choices import count_few_rows
from refkernels.kernels.cuda.decode_first.smaller import smaller_first
from refkernels.problem import HALVES, Problem
from refkernels.problem.semirings import SUM_PRODUCT

_FEW_ROWS = 32
_FEW_ROWS_AN_EXPERT = 16
"""On average. Routing is uneven, so some experts get twice as many."""
_SLICED_ROWS = 128
"""Up to here, reading the weights again for each slice costs less than decoding them first."""
_CUBLAS_ROWS = 2048
"""From here, decoding first costs too little beside the product to matter."""


class Table(NamedTuple):
    title: str
    names: tuple[str, ...]
    """The last is the slow one that serves everything, and that autotune checks the others by."""


def table_for(problem: Problem, hardware: Hardware | Processor) -> Table:
    if problem.semiring != SUM_PRODUCT:
        return Table(problem.semiring, ("floor",))
    if isinstance(hardware, Processor):
        return _on_cpu(problem, hardware)
    if problem.routing:
        if problem.m <= _FEW_ROWS_AN_EXPERT * problem.routing.experts:
            return Table("grouped", ("few_rows", "floor"))
        return Table("grouped", ("many_rows", "few_rows", "floor"))
    if not problem.w.quantized:
        return Table("float", ("decode_first", "staged", "floor"))
    if not problem.x.quantized:
        return _by_rows(problem)
    table = _by_rows(smaller_first(problem))
    if hardware.capability in (120, 121):
        return Table("block-scaled", ("block_scaled", *table.names))
    return table


def _by_rows(problem: Problem) -> Table:
    if problem.m <= _FEW_ROWS:
        return Table("few-rows", ("few_rows", "decode_first", "staged", "floor"))
    if problem.m <= _SLICED_ROWS:
        return Table("many-rows", ("many_rows", "few_rows", "staged", "decode_first", "floor"))
    needs_last_pass = problem.bias or problem.accumulate or problem.x.quantized
    if problem.m >= _CUBLAS_ROWS and not needs_last_pass:
        return Table("many-rows", ("decode_first", "many_rows", "staged", "floor"))
    return Table("many-rows", ("many_rows", "staged", "decode_first", "floor"))


def _on_cpu(problem: Problem, processor: Processor) -> Table:
    rows = problem.m // (problem.routing.top_k if problem.routing else 1)
    is_few = rows <= count_few_rows(problem, processor)
    if not problem.w.quantized:
        if is_few and problem.w.values.dtype in HALVES:  # which NumPy would convert first
            return Table("few-rows", ("few_rows", "floor"))
        return Table("float", ("floor",))
    if is_few:
        return Table("few-rows", ("few_rows", "floor"))
    return Table("many-rows", ("many_rows", "floor"))

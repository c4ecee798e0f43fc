"""The kernels that run before and after a grouped product. See `route.cu` and `mix.cu`.

Routing sorts the pairs by expert into slices: runs of `rows` rows that share one expert. It leaves
three buffers of 32-bit words, whose sizes depend on shapes alone:

    SORTED        [slices, rows]    each row's pair, or 0xFFFFFFFF past an expert's last
    SLICES        [slices, 2]       each slice's expert, and how many of its rows hold a pair
    SLICE_COUNT   [1]               how many slices are in use; the others are not written
"""

from dataclasses import replace
from math import ceil, sqrt
from typing import cast

import numpy as np

from layoutalg.display import count_of
from refkernels.codegen.digits import Index
from refkernels.codegen.matrices import state_matrix, state_work
from refkernels.codegen.prelude import Prelude
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.routine import Route
from refkernels.kernels.steps import Kernel, over_items, shipped, source_of
from refkernels.problem import Factor, Operand, Problem, Routing

SORTED, SLICES, SLICE_COUNT = "sorted_pairs", "slices", "slice_count"
MAX_EXPERTS = 8192
"""Routing keeps a counter for each in shared memory."""
_FEW_PAIRS = 2048


def usual_rows(problem: Problem) -> int:
    """The rows that meet one matrix. Under even routing, few experts get more than this."""
    if not problem.routing:
        return problem.m
    average = problem.m / problem.routing.experts
    return min(ceil(average + 2 * sqrt(average)), problem.m)


def most_slices(problem: Problem, rows: int) -> int:
    """The most that any routing can fill: each expert in use wastes at most `rows - 1` rows."""
    in_use = min(problem.m, problem.routing.experts) if problem.routing else 1
    return (problem.m + in_use * (rows - 1)) // rows


def add_routing(
    route: Route, problem: Problem, hardware: Hardware, rows: int, *, dependent: bool = False
) -> Route:
    """Put any routing before a route whose kernel reads slices of `rows`, and any mixing after."""
    if not (routing := problem.routing):
        return route
    if routing.experts > MAX_EXPERTS:
        raise Declined(f"routing takes at most {MAX_EXPERTS} experts, not {routing.experts}")
    out, slices = grouped_prelude(problem, dependent=dependent), most_slices(problem, rows)
    out.constants(ROWS=rows, N=problem.n, MIXES=routing.mix is not None)
    shapes = {SORTED: (slices, rows), SLICES: (slices, 2), SLICE_COUNT: (1, 1)}
    kernel = Kernel(
        name="route",
        arch=hardware.arch,
        source=source_of("cuda/grouped/route.cu", out, "include/matrix.cuh"),
        grid=(routing.experts,),
        block=(256 if problem.m <= _FEW_PAIRS else 1024,),
        args=(routing.ids.buffer, *shapes, problem.y.buffer, np.uint32(problem.m)),
        notes=(
            f"{count_of(problem.m, 'pair')} in at most {count_of(slices, 'slice')} of {rows} rows",
        ),
        dependent=dependent,
    )
    scratch = (Operand.dense(name, (), shape, "int32") for name, shape in shapes.items())
    route = route._replace(steps=(kernel, *route.steps), scratch=(*route.scratch, *scratch))
    return add_mixing(route, problem, hardware, dependent=dependent)


def add_mixing(
    route: Route, problem: Problem, hardware: Hardware, *, dependent: bool = False
) -> Route:
    """Follow the route with the sum over each token's slots, if the problem asks for one."""
    routing = cast(Routing, problem.routing)
    if routing.mix is None or routing.mixed is None:
        return route
    out, tokens = grouped_prelude(problem, dependent=dependent), problem.m // routing.top_k
    state_matrix(out, "Weights", Factor(routing.mix), ())
    state_matrix(out, "Mixed", Factor(routing.mixed), ())
    out.constants(TOP_K=routing.top_k)
    items = state_work(out, (), tokens, problem.n)
    buffers = (each.buffer for each in (problem.y, routing.ids, routing.mix, routing.mixed))
    kernel = over_items(
        "mix", "cuda/grouped/mix.cu", out, hardware.arch, items, *buffers, np.uint32(tokens)
    )
    kernel = replace(kernel, dependent=dependent)
    return route._replace(steps=(*route.steps, kernel), scratch=(*route.scratch, problem.y))


def grouped_prelude(problem: Problem, *, dependent: bool = False) -> Prelude:
    """A prelude that defines the functions of `experts.cuh`, the matrix `Y` and the type `Sum`."""
    routing, out = cast(Routing, problem.routing), Prelude()
    wide = "float64" in (problem.x.values.dtype, problem.y.dtype)
    out.text(f"using Sum = {'double' if wide else 'float'};")
    out.constants(EXPERTS=routing.experts, BY_OFFSETS=routing.by_offsets, DEPENDENT=dependent)
    out.function("id_at", Index.of(routing.ids.layout, "i"), wide=True)
    out.text(shipped("include/dependent.cuh"))
    out.text(shipped("cuda/grouped/experts.cuh") + '#line 1 "prelude"')
    state_matrix(out, "Y", Factor(problem.y), ())
    return out

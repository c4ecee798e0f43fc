"""The kernels that run before and after a grouped product. See `route.cu` and `mix.cu`.

Routing sorts the pairs by expert into slices: runs of `rows` rows that share one expert. It leaves
three buffers of 32-bit words, whose sizes depend on shapes alone:

    SORTED        [slices, rows]    each row's pair, or 0xFFFFFFFF past an expert's last
    SLICES        [slices, 2]       each slice's expert, and how many of its rows hold a pair
    SLICE_COUNT   [1]               how many slices are in use; the others are not written
"""

from math import ceil, sqrt
from typing import cast

import numpy as np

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
    in_use = min(problem.m, problem.stack[0])
    return (problem.m + in_use * (rows - 1)) // rows


def routed(route: Route, problem: Problem, hardware: Hardware, rows: int) -> Route:
    """A route whose kernel reads slices of `rows`, with the routing before it and any mixing."""
    routing = cast(Routing, problem.routing)
    if routing.experts > MAX_EXPERTS:
        raise Declined(f"routing takes at most {MAX_EXPERTS} experts, not {routing.experts}")
    out, slices = prelude_for(problem), most_slices(problem, rows)
    out.constants(ROWS=rows, N=problem.n, MIXES=routing.mix is not None)
    shapes = {SORTED: (slices, rows), SLICES: (slices, 2), SLICE_COUNT: (1, 1)}
    kernel = Kernel(
        name="route",
        arch=hardware.arch,
        source=source_of("cuda/grouped/route.cu", out, "include/matrix.cuh"),
        grid=(routing.experts,),
        block=(256 if problem.m <= _FEW_PAIRS else 1024,),
        args=(routing.ids.buffer, *shapes, problem.y.buffer, np.uint32(problem.m)),
        notes=(f"{problem.m} pairs in at most {slices} slices of {rows} rows",),
    )
    scratch = (Operand.dense(name, (), shape, "int32") for name, shape in shapes.items())
    route = route._replace(steps=(kernel, *route.steps), scratch=(*route.scratch, *scratch))
    return mixed(route, problem, hardware)


def mixed(route: Route, problem: Problem, hardware: Hardware) -> Route:
    """The route, followed by the sum over each token's slots if the problem asks for one."""
    routing = cast(Routing, problem.routing)
    if routing.mix is None or routing.mixed is None:
        return route
    out, tokens = prelude_for(problem), problem.m // routing.top_k
    state_matrix(out, "Weights", Factor(routing.mix), ())
    state_matrix(out, "Mixed", Factor(routing.mixed), ())
    out.constants(TOP_K=routing.top_k)
    items = state_work(out, (), tokens, problem.n)
    buffers = (each.buffer for each in (problem.y, routing.ids, routing.mix, routing.mixed))
    kernel = over_items(
        "mix", "cuda/grouped/mix.cu", out, hardware.arch, items, *buffers, np.uint32(tokens)
    )
    return route._replace(steps=(*route.steps, kernel), scratch=(*route.scratch, problem.y))


def prelude_for(problem: Problem) -> Prelude:
    """One that defines `expert_of`, the matrix `Y`, and the type `Sum`."""
    routing, out = cast(Routing, problem.routing), Prelude()
    wide = "float64" in (problem.x.values.dtype, problem.y.dtype)
    out.text(f"using Sum = {'double' if wide else 'float'};")
    out.constants(EXPERTS=routing.experts, BY_OFFSETS=routing.by_offsets)
    out.function("id_at", Index.of(routing.ids.layout, "i"), wide=True)
    out.text(shipped("cuda/grouped/experts.cuh") + '#line 1 "prelude"')
    state_matrix(out, "Y", Factor(problem.y), ())
    return out

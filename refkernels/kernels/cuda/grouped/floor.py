"""The grouped product that serves every type, scheme and card. See `floor.cu`."""

from typing import cast

import numpy as np

from refkernels.codegen.digits import LANES
from refkernels.codegen.matrices import state_matrix, state_work
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.grouped.passes import add_mixing, grouped_prelude
from refkernels.kernels.routine import Route, Routine, Strategy
from refkernels.kernels.steps import over_items
from refkernels.problem import Factor, Problem, Routing


class GroupedFloor(Routine[Hardware]):
    name = "floor"

    def check(self, problem: Problem, hardware: Hardware) -> None:
        if not problem.routing:
            raise Declined("it takes only routed experts")

    def route(self, problem: Problem, hardware: Hardware, strategy: Strategy) -> Route:
        out, bias = grouped_prelude(problem), problem.bias or problem.w.tensor_scale or problem.y
        state_matrix(out, "X", problem.x, ())
        state_matrix(out, "W", problem.w, problem.stack)
        state_matrix(out, "Bias", Factor(bias), problem.stack)  # with no bias, it is never read
        out.constants(K=problem.k, HAS_BIAS=problem.bias is not None)
        items = state_work(out, (problem.n,), problem.m, LANES)
        ids = cast(Routing, problem.routing).ids
        buffers = problem.x.values.buffer, *problem.w.buffers, bias.buffer, ids.buffer
        args = *buffers, problem.y.buffer, np.uint32(problem.m)
        kernel = over_items(
            "grouped_floor", "cuda/grouped/floor.cu", out, hardware.arch, items, *args
        )
        return add_mixing(Route(self.name, (kernel,)), problem, hardware)

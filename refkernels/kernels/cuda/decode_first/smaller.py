"""Gives two quantized operands to a weight-only kernel, by decoding the smaller one first."""

from dataclasses import replace
from math import prod

from layoutalg import broadcast
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.conversion.layouts import convert
from refkernels.kernels.cuda.decode_first.choices import common_type, unrepeated
from refkernels.kernels.routine import Route, Routine, Strategy
from refkernels.problem import HALVES, Factor, Operand, Problem, varies


def smaller_first(problem: Problem) -> Problem:
    """The same product with the smaller operand as x, unless that would put a bias along rows."""
    x, w = problem.x, problem.w
    x_lines, w_lines = (
        lines * prod(unrepeated(factor, problem.batch))
        for factor, lines in ((x, problem.m), (w, problem.n))
    )
    if x_lines <= w_lines or problem.bias:
        return problem
    first, second = x.tensor_scale, w.tensor_scale
    if first and second and not (varies(first.layout) or varies(second.layout)):
        # Two plain numbers change places too, so that the sums still meet them in the same order.
        x, w = (
            replace(x, tensor_scale=replace(second, layout=first.layout), divides=w.divides),
            replace(w, tensor_scale=replace(first, layout=second.layout), divides=x.divides),
        )
    return replace(problem, x=w, w=x, y=problem.y.T)


def with_smaller_decoded(
    routine: Routine[Hardware], problem: Problem, hardware: Hardware, strategy: Strategy
) -> Route:
    """Each code times its block scale is exact in 16 bits. The tensor scale waits for the sums."""
    dtype = common_type(problem, hardware)
    if dtype not in HALVES:
        raise Declined(
            f"no 16-bit type holds {problem.x.scheme} and {problem.w.scheme} exactly, with their "
            "tensor scales left for the sums"
        )
    ordered = smaller_first(problem)
    x = ordered.x
    copy = Operand.dense("decoded_x", unrepeated(x, problem.batch), (ordered.m, problem.k), dtype)
    seen = replace(copy, batch=broadcast(copy.batch, problem.batch))
    floats = Factor(seen, tensor_scale=x.tensor_scale, divides=x.divides)
    route = routine.route(replace(ordered, x=floats), hardware, strategy)
    side = "left" if ordered is problem else "right"
    return route._replace(
        steps=(convert(x, copy, hardware, scaled=False), *route.steps),
        scratch=(copy, *route.scratch),
        title=f"{route.title or route.strategy}, with the {side} operand decoded first",
    )

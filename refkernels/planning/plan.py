"""A plan: what will run for a product, and why. It is a pure function of product and hardware."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from math import prod
from typing import Any

import numpy as np

from layoutalg.caching import cached_property
from refkernels.errors import Declined, MatmulError
from refkernels.hardware import Hardware, Processor
from refkernels.kernels import registry
from refkernels.kernels.routine import Route, Strategy
from refkernels.kernels.steps import Kernel, Program, WeightPath
from refkernels.planning.tables import table_for
from refkernels.problem import BITS, Problem
from refkernels.problem.lowering import lower
from refkernels.problem.product import Dense, Product, Quantized
from refkernels.problem.semirings import SUM_PRODUCT


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The kernels that `matmul` would run. Printing a plan shows the choice and its reasons."""

    device: str
    _product: Product
    _route: Route | None
    _reasons: tuple[str, ...]
    _refusal: str = ""
    """Why the CPU's compiled kernels cannot run here, if they would have served."""

    @property
    def strategy(self) -> Strategy | None:
        """The `strategy=` that gives this plan again. None where no kernel runs."""
        return self._route.strategy if self._route else None

    @cached_property
    def kernels(self) -> tuple[Any, ...]:
        """The generated kernels, in launch order.

        Each has a `name` and a `source`. A GPU's also have `ptx`, `cubin`, `grid` and `block`.
        """
        steps = self._route.steps if self._route else ()
        return tuple(step for step in steps if isinstance(step, Program))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return self._product.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the result."""
        return self._product.dtype

    def _weight_path(self) -> tuple[str, WeightPath, tuple[int, int]]:
        """For `layoutalg.viz.explore`: a kernel, the path of its weights, and their n and k."""
        for kernel in self.kernels:
            if isinstance(kernel, Kernel) and kernel.weight_path:
                problem = lower(self._product)[0]
                return kernel.name, kernel.weight_path, (problem.n, problem.k)
        raise MatmulError(
            f"{self.strategy or self.device} has no path of 4-bit weights to tensor cores to "
            "follow; plan nvfp4 or mxfp4 weights by a few rows of bfloat16, with device='H100'"
        )

    def _repr_html_(self) -> str:
        """Each reason and step with its notes under it. Its colours are the page's."""
        items = []
        for first, *notes in map(str.splitlines, self._reasons):
            name, colon, rest = map(escape, first.partition(": "))
            under = "".join(f"<li>{escape(note.strip())}</li>" for note in notes)
            items.append(
                f"<li><code>{name}</code>{colon}{rest}{under and f'<ul>{under}</ul>'}</li>"
            )
        title = escape(f"{self._product} on {self.device}")
        return f"<div><p><b>{title}</b></p><ul>{''.join(items)}</ul></div>"

    def __repr__(self) -> str:
        text = "\n".join([f"{self._product} on {self.device}", *self._reasons])
        return text.replace("\n", "\n  ")


def make_plan(
    product: Product,
    device: str,
    hardware: Hardware | Processor,
    strategy: Strategy | None = None,
    remembered: Strategy | None = None,
) -> Plan:
    """`remembered` is autotune's winner, which is tried first."""
    if is_empty(product):
        return Plan(device, product, None, ("a dim is empty, so no kernel runs",))

    try:
        problem, transposed = lower(product)
    except MatmulError as reason:
        if isinstance(hardware, Hardware) or strategy not in (None, "floor"):
            raise
        return Plan(device, product, None, (f"no kernel serves it: {reason}", *_by_numpy(product)))
    table, names = table_for(problem, hardware)
    tried = [strategy] if strategy else dict.fromkeys(filter(None, [remembered, *names]))
    declined, refusal = [], ""
    for candidate in tried:
        try:
            if isinstance(hardware, Hardware) and hardware.capability < 75:
                raise Declined(f"the kernels need sm_75 or later, and this card is {hardware.arch}")
            route = registry.route(problem, hardware, candidate)
            if not strategy and _copies_floats(product, route):
                raise Declined("it would copy an operand")
        except Declined as reason:
            declined.append(f"{candidate} declined: {reason}")
            if isinstance(hardware, Processor) and str(reason) == hardware.refusal:
                refusal = hardware.refusal
            continue
        why = f"the first of the {table} table that serves it"
        if strategy or candidate is remembered:
            why = "as asked" if strategy else "autotune's winner"
        if transposed and route.steps:
            why += "; run as the transposed product"
        reasons = [f"{route.title or route.strategy}: {why}", *declined]
        reasons += map(str, route.steps or _by_numpy(product))
        if isinstance(hardware, Hardware):
            reasons.append(_roofline(product, problem, route, hardware))
        return Plan(device, product, route, tuple(reasons), refusal)
    raise MatmulError("\n  ".join([f"nothing serves {product} on {device}:", *declined]))


def candidates(product: Product, device: str, hardware: Hardware | Processor) -> Iterator[Plan]:
    """Every plan worth timing, the default first."""
    problem, seen = lower(product)[0], set()
    strategies: list[Strategy] = [*table_for(problem, hardware).names[:-1]]  # not the last resort
    for routine in registry.routines_for(hardware):
        strategies += routine.candidates(problem, hardware)
    for strategy in strategies:
        with suppress(MatmulError):
            plan = make_plan(product, device, hardware, strategy)
            if plan.strategy not in seen and not _copies_floats(product, plan._route):
                seen.add(plan.strategy)
                yield plan


def _copies_floats(product: Product, route: Route | None) -> bool:
    """`contract` copies a float operand only when a strategy is asked for."""
    return bool(product.contraction and route and route.copies_floats)


def is_empty(product: Product) -> bool:
    return prod(product.shape) == 0 or product.k == 0


def roofline_seconds(moved_bytes: float, flops: float, hardware: Hardware) -> float:
    return max(moved_bytes / hardware.bytes_per_second, flops / hardware.flops)


def _roofline(product: Product, problem: Problem, route: Route, hardware: Hardware) -> str:
    a, b = (prod(operand.shape) * _bytes_a_value(operand) for operand in (product.a, product.b))
    if problem.routing:  # at most one expert is read for each pair
        b *= min(problem.m / problem.routing.experts, 1)
    moved = a + b + prod(product.shape) * product.dtype.itemsize
    flops = 2 * problem.matrices * problem.m * problem.n * problem.k
    seconds = roofline_seconds(moved, flops / route.speedup, hardware)
    bound = "memory" if seconds == roofline_seconds(moved, 0, hardware) else "the tensor cores"
    return (
        f"roofline: {1e6 * seconds:,.2f} us on the {hardware.name}, bound by {bound} (an estimate)"
    )


def _bytes_a_value(operand: Dense | Quantized) -> float:
    if isinstance(operand, Dense):
        return operand.dtype.itemsize
    scheme = operand.scheme
    return (scheme.bits + BITS.get(scheme.block_scale or "", 0) / scheme.block_size) / 8


def _by_numpy(product: Product) -> tuple[str, ...]:
    streamed = product.streamed
    decoded = [
        f"{name} is decoded {'a strip at a time' if name == streamed else 'first, whole'}"
        for name, operand in (("a", product.a), ("b", product.b))
        if isinstance(operand, Quantized)
    ]
    return ("numpy.matmul" if product.semiring == SUM_PRODUCT else "NumPy", *decoded)

"""Times a product's candidates, and remembers the winner for this device."""

import json
import warnings
from dataclasses import asdict, replace
from functools import cache as memoize
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from refkernels.compile import cache
from refkernels.devices.base import Device, Routed
from refkernels.kernels import registry
from refkernels.kernels.routine import Enumerated, Strategy
from refkernels.planning.plan import Plan, candidates, make_plan
from refkernels.planning.tables import table_for
from refkernels.problem import ceil_div
from refkernels.problem.accuracy import relative_error, tolerance
from refkernels.problem.lowering import lower
from refkernels.problem.product import Product

_ROUNDING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


def remembered(product: Product, device: Device) -> Strategy | None:
    if not device.has_clock:
        return None
    try:
        name, choices = json.loads(cache.read("tuning", _key(product, device)) or "")
        routine, strategy = registry.find(name)
        return routine.blueprint(**choices) if choices and routine.blueprint else strategy
    except (ValueError, TypeError):  # nothing is stored, or nothing that this version knows
        return None


def tune(product: Product, device: Device, a: Any, b: Any, bias: Any, routed: Routed) -> Strategy:
    """The fastest candidate whose result agrees with the floor's. It writes only scratch outputs.

    A device with no clock takes the first that agrees, and remembers nothing.
    """
    fresh = replace(product, out=None, accumulate=False)

    def result(plan: Plan) -> tuple[Any, Any]:
        out = device.empty(plan.shape, plan.dtype)
        out[...] = np.nan
        device.multiply(plan, a, b, bias, out, routed)
        return out, np.asarray(device.download(out), np.float64)

    floor = table_for(lower(fresh)[0], device.hardware).names[-1]
    expected = result(make_plan(fresh, device.name, device.hardware, floor))[1]
    finite = np.isfinite(expected)
    allowed = 2 * tolerance(product.k, device.name) + _ROUNDING.get(product.dtype.name, 0)
    times: dict[Strategy, float] = {}
    for plan in candidates(fresh, device.name, device.hardware):
        strategy = plan.strategy or floor
        if not isinstance(strategy, str | Enumerated):  # it is inferred again for each m
            strategy = registry.find(strategy)[0].name
        out, found = result(plan)
        error = relative_error(found[finite], expected[finite])
        if not error <= allowed:
            message = (
                f"autotune drops {strategy} for {product}: it is {error:.1e} off the floor's result"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            continue
        seconds = device.seconds(partial(device.multiply, plan, a, b, bias, out, routed))
        if seconds is None:
            return strategy
        times[strategy] = seconds
    winner = min(times, key=times.__getitem__, default=floor)
    if times and expected[finite].any():  # zeros would let a wrong kernel agree
        cache.write("tuning", _key(product, device), _encode(winner))
    return winner


def _encode(strategy: Strategy) -> bytes:
    if isinstance(strategy, Enumerated):
        return json.dumps([registry.find(strategy)[0].name, asdict(strategy)]).encode()
    return json.dumps([strategy, {}]).encode()


def _key(product: Product, device: Device) -> str:
    """Products that differ only a little in their rows or their batch share a winner."""
    problem = lower(product)[0]
    x, w = problem.x.values, problem.w.values
    # Up to 256 rows a tile fits m in steps of 16. Outside that, a doubling makes a new product.
    rows = (
        ceil_div(problem.m, 16) * 16 if 16 < problem.m <= 256 else 1 << (problem.m - 1).bit_length()
    )
    sizes = rows, (problem.matrices - 1).bit_length(), problem.n, problem.k
    activations = x.dtype, x.layout.dims[1], x.alignment, str(problem.x.scheme)
    weights = w.dtype, w.layout, w.alignment, str(problem.w.scheme), problem.w.block_dim
    kinds = activations, weights, problem.semiring, problem.routing and problem.routing.experts
    output = problem.y.dtype, problem.bias is None
    return repr((device.name, device.hardware, _source_hash(), sizes, kinds, output))


@memoize
def _source_hash() -> str:
    sources = sorted(Path(registry.__file__).parent.rglob("*.*"))
    return sha256(b"".join(f.read_bytes() for f in sources if f.suffix != ".pyc")).hexdigest()

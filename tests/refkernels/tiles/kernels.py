"""What the tile tests share: a short way to state a kernel, and to run one on a `Place`."""

import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels.kernels.tiles.signature import type_name

EXAMPLES = Path(__file__).parents[3] / "examples"
PRODUCT = {"x": "M K", "w": "N K", "y": "M N"}
MATMUL = "Sums s(m, n); for (K k : K()) s.mma(x(m, k), w(n, k)); y(m, n) = s;"


@cache
def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def kernel(body, operands=PRODUCT, *, extras="", tiles="m, n", **options):
    """`body` is line 3 of a kernel called "test", whose output y has the `tiles`."""
    parameters = ", ".join(f"{type_name(name)} {name}" for name in operands) + extras
    source = (
        f'extern "C" __global__ void test({parameters}) {{\n'
        f"  const auto [{tiles}] = y.my_tile();\n  {body}\n}}"
    )
    options = {"tile": {"M": 16, "N": 16, "K": 32}} | options
    return rk.TileKernel(source, "test", operands=operands, out="y", **options)


def run(*arguments, **options):
    return run_and_report(*arguments, **options)[0]


def run_and_report(place, tile_kernel, inputs, shape, *extras, dtype=np.float32, fill=np.nan):
    """The output starts as `fill`, and lies inside a margin that must stay as it was."""
    around = np.full([extent + 8 for extent in shape], -7, dtype)
    inside = tuple(slice(4, 4 + extent) for extent in shape)
    around[inside] = fill
    there = place.put(around)
    arguments = *map(place.put, inputs), there[inside], *map(place.put, extras)
    try:
        report = tile_kernel(*arguments, device=place.device)
    except rk.MatmulError as error:
        if place.cupy is None or "needs sm_" not in str(error):
            raise
        pytest.skip(str(error))
    around = place.get(there)
    y, around[inside] = around[inside].copy(), -7
    assert (around == -7).all()
    return y, report


def values(x):
    return (x.dequantize() if isinstance(x, la.QuantizedTensor) else x).astype(np.float64)


def quantized(*shape, scheme="nvfp4", axis=-1, seed=0):
    """Blocks of very different sizes, so that a wrong scale shows."""
    random = np.random.default_rng([seed, *shape])
    sizes = 2.0 ** random.integers(-2, 3, shape)
    return la.quantize(random.standard_normal(shape) * sizes, scheme=scheme, axis=axis, pad=True)


def assert_close(y, expected, tolerance=1e-5):
    assert y.shape == expected.shape
    assert abs(y - expected).max(initial=0) <= tolerance * abs(expected).max(initial=0)

"""What the kernel tests share. A test takes a `Place` and does not know which device it is."""

from itertools import groupby

import ml_dtypes
import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels.bench.sass import nvdisasm
from refkernels.compile.nvrtc import can_compile
from refkernels.devices.base import named
from refkernels.devices.emulated import Emulated
from refkernels.hardware import CARDS
from refkernels.problem.accuracy import relative_error, tolerance

BF16, F16, F32 = map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32))
ROUTES = ("few_rows", "many_rows", "decode_first", "floor", "staged")
"""The strategies that the planner chooses from by itself."""
needs_nvrtc = pytest.mark.skipif(not can_compile(), reason="NVRTC does not exist here")
needs_nvdisasm = pytest.mark.skipif(not nvdisasm(), reason="nvdisasm does not exist here")


class Place:
    def __init__(self, device, cupy=None):
        self.device, self.cupy = device, cupy

    def put(self, x):
        if self.cupy is None or not isinstance(x, np.ndarray | la.QuantizedTensor):
            return x
        return self.cupy.asarray(x) if isinstance(x, np.ndarray) else x.to("cuda")

    def get(self, y):
        return y if self.cupy is None else y.get()

    def matmul(self, a, b, **options):
        return self.get(rk.matmul(self.put(a), self.put(b), device=self.device, **options))

    def linear(self, x, q, bias=None, **options):
        operands = map(self.put, (x, q, bias))
        return self.get(rk.linear(*operands, device=self.device, **options))

    def grouped(self, x, q, experts=None, bias=None, **options):
        operands = map(self.put, (x, q, experts, bias))
        options = {name: self.put(value) for name, value in options.items()}
        return self.get(rk.grouped_linear(*operands, device=self.device, **options))

    def assert_close(self, y, expected, k):
        assert y.shape == expected.shape
        assert relative_error(y, expected) <= tolerance(k, self.device)

    def check(self, x, q, **options):
        """`x @ q.T` in float32, against float64."""
        y = self.linear(x, q, out_dtype=F32, **options)
        self.assert_close(y, reference(x, q.T), q.shape[1])

    def require(self, strategy):
        """Skip a strategy that the card at hand cannot run."""
        try:
            rk.plan(
                self.put(normal(1, 128)),
                self.put(weights(8, 128).T),
                strategy=strategy,
                device=self.device,
            )
        except rk.MatmulError as error:
            pytest.skip(str(error))


def emulate(plan, x, q, y, **options):
    """Run only the last kernel of a plan for `x @ q.T`, and return the emulator's report."""
    device, buffers = Emulated(CARDS["H100"]), named("a", x) | named("b", q) | {"y": y}
    for scratch in plan._route.scratch:
        buffers[scratch.buffer] = np.zeros(scratch.dense_bytes, np.uint8)
    return device.run(plan.kernels[-1], device.arguments(plan.kernels[-1], buffers), **options)


def pieces_of(schedule, worker):
    """Each `(tile, begin, end)` that a worker should take, in its order."""
    steps, whole = schedule.steps, schedule.tiles - schedule.left_over
    pieces = []
    if worker < schedule.sharers:
        pairs = schedule.left_over * steps
        run = range(worker * pairs // schedule.sharers, (worker + 1) * pairs // schedule.sharers)
        for tile, of_tile in groupby(run, lambda pair: pair // steps):
            taken = [pair % steps for pair in of_tile]
            pieces.append((whole + tile, taken[0], taken[-1] + 1))
    return pieces + [(tile, 0, steps) for tile in range(worker, whole, schedule.workers)]


def kernel_for(m, n, k, strategy=None, card="H100"):
    x, w = rk.placeholder((m, k), F16), rk.placeholder((n, k), "nvfp4", tile=(128, 8))
    return rk.plan(x, w.T, strategy=strategy, device=card).kernels[-1]


def normal(*shape, dtype=F16):
    return np.random.default_rng([1, *shape]).standard_normal(shape).astype(dtype)


def weights(n, k, tile=(128, 8)):
    """Blocks of very different sizes, so that a wrong scale shows."""
    random = np.random.default_rng([2, n, k])
    sizes = 2.0 ** random.uniform(-3, 3, (n, -(-k // 16))).repeat(16, 1)[:, :k]
    q = la.quantize(random.standard_normal((n, k)) * sizes, pad=True)
    return q.to_tile_order(tile) if tile else q


def integers(m, n, k):
    """x and weights whose every partial sum is exact in float32, and differs from step to step."""
    random = np.random.default_rng([3, m, n, k])
    packed = random.integers(0, 256, (n, k // 2), np.uint8)
    scales = random.choice(np.uint8([0x38, 0x40, 0x44]), (n, k // 16))
    q = la.QuantizedTensor.from_packed(packed, scales, 1).to_tile_order()
    return random.integers(-4, 5, (m, k)).astype(F16), q


def reference(a, b):
    a, b = (x.dequantize() if isinstance(x, la.QuantizedTensor) else x for x in (a, b))
    return a.astype(np.float64) @ b.astype(np.float64)


def stacked(experts, n, k, scheme="nvfp4", tile=None):
    """Experts of different sizes, so that each has a tensor scale of its own."""
    random = np.random.default_rng([4, experts, n, k])
    sizes = (random.standard_normal((n, k)) * 1.5 ** (e % 7) for e in range(experts))
    q = la.stack(la.quantize(w, scheme=scheme, pad=True) for w in sizes)
    return q.to_tile_order(tile) if tile else q


def grouped_reference(x, q, experts, bias=None, mix=None):
    w, y = q.dequantize().astype(np.float64), np.zeros((*experts.shape, q.shape[1]))
    for (token, slot), e in np.ndenumerate(experts):
        if 0 <= e < len(w):
            row = (x[token] if x.ndim == 2 else x[token, slot]).astype(np.float64)
            y[token, slot] = w[e] @ row + (0 if bias is None else bias[e].astype(np.float64))
            y[token, slot] *= 1 if mix is None else float(mix[token, slot])
    return y if mix is None else y.sum(1)

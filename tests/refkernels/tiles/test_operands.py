"""A kernel takes any operand that `matmul` takes."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from tests.refkernels.support import BF16, F16, F32, needs_nvrtc, normal
from tests.refkernels.tiles.kernels import MATMUL, assert_close, kernel, quantized, run, values

pytestmark = needs_nvrtc
M, N, K = 19, 37, 96


def dividing(q):
    return la.QuantizedTensor.from_packed(q.packed, q.scales, 1 / q.tensor_scale, divides=True)


def by_line():
    parts = (la.quantize(normal(n, K) * size) for n, size in ((8, 1), (N - 8, 50)))
    return la.concatenate(list(parts))


WEIGHTS = {
    "by line, in tiles that do not nest": lambda: by_line().to_tile_order((48, 3)),
    "repacked, dividing": lambda: rk.repack(dividing(quantized(N, K)), device="cpu"),
    "mxfp4": lambda: quantized(N, K, scheme="mxfp4").to_tile_order(),
    "blocks along n": lambda: quantized(N, K, axis=0),
    "int4": lambda: quantized(N, K, scheme="int4"),
    "int8-tensor": lambda: quantized(N, K, scheme="int8-tensor"),
    "int8-block16": lambda: quantized(N, K, scheme="int8-block16").to_tile_order(),
    "int4-tensor": lambda: quantized(N, K, scheme="int4-tensor"),
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_each_scheme_and_stored_layout(card, kind):
    x, w = normal(M, K, dtype=BF16), WEIGHTS[kind]()
    y = run(card, kernel(MATMUL, warps={"N": 2}), (x, w), (M, N))
    assert_close(y, values(x) @ values(w).T)


def test_two_quantized_factors_that_end_inside_a_block(card):
    x, w = quantized(M, 37), quantized(N, 37)
    assert_close(run(card, kernel(MATMUL), (x, w), (M, N)), values(x) @ values(w).T)


def test_axes_may_have_the_names_that_the_header_gives_its_own(card):
    body = "Sums s(m, n); for (I k : I()) s.mma(x(m, k), w(n, k)); y(m, n) = s;"
    axes, tile = {"x": "J I", "w": "Line I", "y": "J Line"}, {"J": 16, "Line": 16, "I": 32}
    x, w = normal(M, 32), normal(N, 32)
    y = run(card, kernel(body, axes, tile=tile), (x, w), (M, N))
    assert_close(y, values(x) @ values(w).T)


def test_floats_with_any_strides(card):
    x, w, y = normal(2 * K + 1, M), normal(N, K), card.put(np.full((N, M), np.nan, F16))
    kernel(MATMUL)(card.put(x)[1::2].T, card.put(w)[::-1], y.T, device=card.device)
    assert_close(card.get(y).T, values(x[1::2].T) @ values(w[::-1]).T, 1e-3)


def test_float64_on_the_register_leaf(card):
    x, w = normal(M, 7, dtype=np.float64), normal(N, 7, dtype=np.float64)
    y = run(card, kernel(MATMUL, leaf="register"), (x, w), (M, N), dtype=np.float64)
    assert_close(y, x @ w.T, 1e-14)


def test_empty_sizes(card):
    product = kernel(MATMUL)
    assert (run(card, product, (normal(M, 0), la.quantize(normal(N, 0))), (M, N)) == 0).all()
    assert run(card, product, (normal(0, 0), la.quantize(normal(N, 0))), (0, N)).shape == (0, N)
    body = "Shared ws(w); Sums s(m, n); for (K k : K()) copy(ws(n, k), w(n, k)); y(m, n) = s;"
    shared = kernel(body, shared={"w": "tma"})
    assert (run(card, shared, (normal(M, 0), la.quantize(normal(N, 0))), (M, N)) == 0).all()


def test_a_warm_kernel_follows_strides_alignment_and_tensor_scale(card):
    product, wide, w = kernel(MATMUL), normal(M, 80), quantized(N, 32)
    there, y = card.put(wide), card.put(np.empty((M, N), F32))
    for columns, scale in (np.s_[:32], 1), (np.s_[8:40], 3), (np.s_[1:33], 3), (np.s_[31::-1], 1):
        scaled = replace(w, tensor_scale=np.array(scale, F32))
        product(there[:, columns], card.put(scaled), y, device=card.device)
        assert_close(card.get(y), values(wide[:, columns]) @ values(scaled).T)


def test_out_may_be_an_input_only_tile_for_tile(card):
    double = kernel("y(m, n) = 2 * x(m, n);", {"x": "M N", "y": "M N"}, tile={"M": 16, "N": 8})
    x = card.put(normal(25, 24).copy())
    double(x[1:], x[1:], device=card.device)
    assert (card.get(x)[1:] == 2 * normal(25, 24)[1:]).all()
    for call, arguments in (double, (x[:24], x[1:])), (kernel(MATMUL), (x[1:], x[:24], x[1:])):
        with pytest.raises(rk.MatmulError, match="y shares memory with x, which would change"):
            call(*arguments, device=card.device)


def test_batch_axes_go_to_the_grid_and_broadcast(card):
    x, w = normal(2, 1, M, 32), la.stack(la.quantize(normal(N, 32) * size) for size in (1, 9, 50))
    expected = values(x) @ values(w).mT
    assert_close(run(card, kernel(MATMUL), (x, w), (2, 3, M, N)), expected)
    named = kernel(MATMUL, {"x": "B M K", "w": "H N K", "y": "B H M N"})
    assert_close(run(card, named, (x[:, 0], w), (2, 3, M, N)), expected)


def test_blocks_along_a_batch_axis(card):
    x, w = normal(3, 16), quantized(5, 4, 16, axis=0)
    assert_close(run(card, kernel(MATMUL), (x, w), (5, 3, 4)), values(x) @ values(w).mT)


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    x, w, y = torch.ones(3, 32).half(), torch.ones(5, 32).half(), torch.empty(3, 5)
    kernel(MATMUL)(x, w, y)
    assert (y == 32).all()


@pytest.mark.parametrize(
    ("scheme", "dtype", "options"),
    [
        ("nvfp4", F16, {}),
        ("nvfp4", BF16, {}),
        ("mxfp4", BF16, {}),
        ("nvfp4", F16, {"tile": {"M": 16, "N": 64, "K": 16}}),  # codes are decoded one at a time
        ("mxfp4", F32, {"leaf": "register"}),
    ],
    ids=str,
)
def test_every_code_and_scale_is_exact_under_cupys_flush_to_zero(scheme, dtype, options):
    block, scales = (16, 127) if scheme == "nvfp4" else (32, 253)  # larger ones overflow
    packed = np.resize(np.arange(0x10, 0x100, 0x22, np.uint8), (scales, block // 2))
    by_line = np.arange(scales, dtype=np.uint8)[:, None]
    w = la.QuantizedTensor.from_packed(packed, by_line, scheme=scheme)
    x, y = np.eye(block, dtype=dtype), np.empty((block, scales), F32)
    launch = kernel(MATMUL, **options).plan(x, w, y)
    rk.emulator.RawKernel(launch.source, launch.name)(launch.grid, launch.block, launch.args)
    assert {*w.codes().flat} == {*range(16)}
    assert (w.dequantize() == y.T).all()


def test_numbers_and_arrays_follow_the_operands(card):
    body = "y(m, n) = computed(m, n, [&](int i, int j) { return a * table[i] + b + c / 1e9 + j; });"
    extras = ", float a, unsigned b, long long c, const int* table"
    fill = kernel(body, {"y": "M N"}, tile={"M": 16, "N": 8}, extras=extras)
    table = np.arange(M, dtype=np.int32) ** 2
    y = run(card, fill, (), (M, N), ml_dtypes.bfloat16(0.5), 3, 5 * 10**9, table)
    assert (y == table[:, None] / 2 + 8 + np.arange(N)).all()

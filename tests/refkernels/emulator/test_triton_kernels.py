"""Triton kernels other than plain matmuls give NumPy's results, with no fault."""

import ml_dtypes
import numpy as np
import pytest

import refkernels as rk
from tests.refkernels.emulator.running import compiled_by_triton

triton = pytest.importorskip("triton", reason="Triton does not exist here")
tl = triton.language

NAMES = {"float16": "fp16", "float32": "fp32", "float64": "fp64", "int8": "i8", "int32": "i32"}
NAMES |= {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5", "uint8": "u8"}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def launch(function, grid, *args, arch=90, warps=4, **constants):
    types = ["*" * isinstance(arg, np.ndarray) + NAMES[arg.dtype.name] for arg in args]
    signature = dict(zip(function.arg_names, types, strict=False))
    aligned = [i for i, name in enumerate(types) if name[0] == "*"]
    kernel = compiled_by_triton(function, signature, constants, aligned, arch, warps, 2)
    ptx, shared = kernel.asm["ptx"], kernel.metadata.shared
    rk.emulator.run(ptx, grid, (32 * warps,), (*args, 0, 0), shared, unfenced_copies=True)
    return ptx


def softmax_of(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    inside, places = tl.arange(0, BLOCK) < n, tl.program_id(0) * n + tl.arange(0, BLOCK)
    row = tl.load(x + places, inside, -float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + places, powers / tl.sum(powers), inside)


def test_softmax():
    x = normal(5, 300)
    launch(softmax, (5,), x, out := np.zeros_like(x), np.int32(300), BLOCK=512)
    assert np.allclose(out, softmax_of(x), rtol=2e-6, atol=0)


@triton.jit
def layer_norm(x, out, total, lock, BLOCK: tl.constexpr):
    """It also adds its rows up under a lock, as a backward pass does for the weights."""
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * BLOCK + columns).to(tl.float32)
    row -= tl.sum(row) / BLOCK
    row /= tl.sqrt(tl.sum(row * row) / BLOCK + 1e-5)
    tl.store(out + tl.program_id(0) * BLOCK + columns, row)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + columns, tl.load(total + columns) + row)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_layer_norm():
    x, out, total = normal(6, 256, dtype="f2"), np.zeros((6, 256), "f4"), np.zeros(256, "f4")
    launch(layer_norm, (6,), x, out, total, np.zeros(1, np.int32), BLOCK=256)
    centred = x - x.mean(1, float, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    assert np.allclose(out, expected, atol=1e-5)
    assert np.allclose(total, expected.sum(0), atol=1e-5)


@triton.jit
def dropout(x, out, seed, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, tl.where(tl.rand(seed, places) > 0.25, tl.load(x + places) / 0.75, 0))


def philox(seed, counters):
    """The first word of Philox 4x32 with ten rounds (Salmon and others, 2011)."""
    words, key = [counters.astype(np.uint64), *np.zeros((3, 1), np.uint64)], np.uint32([seed, 0])
    for _ in range(10):
        a, b = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [b >> 32 ^ words[1] ^ key[0], b % 2**32, a >> 32 ^ words[3] ^ key[1], a % 2**32]
        key += np.uint32([0x9E3779B9, 0xBB67AE85])
    return words[0].astype(np.int32)


def test_dropout():
    x = normal(1024)
    launch(dropout, (2,), x, out := np.zeros_like(x), np.int32(123), BLOCK=512)
    kept = np.abs(philox(123, np.arange(1024)) / 2**31) > 0.25
    assert np.allclose(out, x * kept / 0.75, rtol=3e-7, atol=0)


@triton.jit
def attention(q, k, v, out, BLOCK: tl.constexpr, D: tl.constexpr):
    own, along = tl.arange(0, BLOCK), tl.arange(0, D)[None, :]
    rows = tl.program_id(0) * BLOCK + own
    queries = tl.load(q + rows[:, None] * D + along)
    peak, weight = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, D), tl.float32)
    for step in range(tl.program_id(0) + 1):
        keys = step * BLOCK + own
        scores = tl.dot(queries, tl.load(k + keys[:, None] * D + along).T) * D**-0.5
        scores = tl.where(keys[None, :] <= rows[:, None], scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        powers, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(v + keys[:, None] * D + along)
        total = tl.dot(powers.to(tl.float16), values, total * fade[:, None])
        peak, weight = higher, weight * fade + tl.sum(powers, 1)
    tl.store(out + rows[:, None] * D + along, total / weight[:, None])


@pytest.mark.parametrize("arch", [80, 90])
def test_fused_attention(arch):
    (q, k, v), out = normal(3, 192, 32, dtype="f2"), np.zeros((192, 32), "f4")
    launch(attention, (3,), q, k, v, out, arch=arch, BLOCK=64, D=32)
    scores = np.where(np.tri(192), q.astype(float) @ k.T / 32**0.5, -np.inf)
    assert np.allclose(out, softmax_of(scores) @ v, atol=1e-3)


@triton.jit
def histogram_and_scan(x, by_block, by_value, sums, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places)
    tl.atomic_add(by_block + tl.arange(0, 64), tl.histogram(values, 64))
    tl.atomic_add(by_value + values, 1.0)
    tl.store(sums + places, tl.cumsum(values))


def test_a_histogram_and_a_scan():
    x = np.random.default_rng(0).integers(0, 64, (3, 256), np.int32)
    by_block, by_value, sums = np.zeros(64, np.int32), np.zeros(64, np.float32), np.zeros_like(x)
    launch(histogram_and_scan, (3,), x, by_block, by_value, sums, BLOCK=256)
    assert by_block.tolist() == by_value.tolist() == np.bincount(x.ravel(), minlength=64).tolist()
    assert np.array_equal(sums, x.cumsum(1))


@triton.jit
def product(a, b, out, M: tl.constexpr, K: tl.constexpr):
    rows, columns, along = tl.arange(0, M)[:, None], tl.arange(0, 16)[None, :], tl.arange(0, K)
    left, right = tl.load(a + rows * K + along[None, :]), tl.load(b + columns * K + along[:, None])
    tl.store(out + rows * 16 + columns, tl.dot(left, right, out_dtype=out.dtype.element_ty))


@pytest.mark.parametrize(
    ("arch", "dtype", "sums", "instruction"),
    [
        (80, "f4", "f4", "mma.sync.aligned.m16n8k8.row.col.f32.tf32"),
        (80, "f2", "f2", "mma.sync.aligned.m16n8k16.row.col.f16.f16"),
        (80, "i1", "i4", "mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8"),
        (80, "f8", "f8", "f64.f64.f64.f64"),
        (89, ml_dtypes.float8_e4m3fn, "f4", "mma.sync.aligned.m16n8k32.row.col.f32.e4m3"),
        (90, "f4", "f4", "m64n16k8.f32.tf32"),
        (90, "f2", "f2", "m64n16k16.f16.f16"),
        (90, "i1", "i4", "m64n16k32.s32.s8"),
        (90, ml_dtypes.float8_e5m2, "f4", "m64n16k32.f32.e5m2"),
    ],
    ids=str,
)
def test_the_other_types_of_mma(arch, dtype, sums, instruction):
    a, b = (np.clip(normal(rows, 64).round(), -3, 3) for rows in (64, 16))
    out = np.zeros((64, 16), sums)
    ptx = launch(product, (1,), a.astype(dtype), b.astype(dtype), out, arch=arch, M=64, K=64)
    assert instruction in ptx
    assert np.array_equal(out, a @ b.T)


@triton.jit
def scaled_product(a, b, scales, out):
    rows, along, blocks = tl.arange(0, 32), tl.arange(0, 128), tl.arange(0, 4)[None, :]
    left = tl.load(a + rows[:, None] * 128 + along[None, :])
    right = tl.load(b + rows[None, :] * 128 + along[:, None])
    first = scales + rows[:, None] * 4 + blocks
    total = tl.dot_scaled(left, tl.load(first), "e4m3", right, tl.load(first + 128), "e4m3")
    tl.store(out + rows[:, None] * 32 + rows[None, :], total)


def test_block_scaled_mma_on_eight_bits():
    values = normal(2, 32, 128, dtype=ml_dtypes.float8_e4m3fn)
    scales = np.random.default_rng(0).integers(125, 130, (2, 32, 4), np.uint8)
    out = np.zeros((32, 32), np.float32)
    assert "mxf8f6f4" in launch(scaled_product, (1,), *values, scales, out, arch=120, warps=2)
    a, b = values.astype(float) * 2 ** (scales - 127.0).repeat(32, axis=2)
    assert np.allclose(out, a @ b.T, atol=1e-4)

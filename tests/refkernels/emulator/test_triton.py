"""An outside witness: Triton's matmuls are right on real cards, so they must be right here."""

import re
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import refkernels as rk
from refkernels.emulator.instructions import mma
from refkernels.emulator.launch import running
from refkernels.problem.accuracy import relative_error
from tests.refkernels.emulator.running import compiled_by_triton as compiled
from tests.refkernels.support import BF16, F16, F32, normal, reference

triton = pytest.importorskip("triton", reason="Triton does not exist here")
tl = triton.language


@triton.jit
def matmul(
    a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, FORM: tl.constexpr
):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    columns = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        across, down = (start + tl.arange(0, BK))[None, :], (start + tl.arange(0, BK))[:, None]
        place = across * m + rows if FORM == "a.T" else rows * k + across
        left = tl.load(a + place, (rows < m) & (across < k), 0.0)
        if FORM == "2a":  # arithmetic on A keeps it in registers
            left += left
        spot = columns * k + down if FORM == "b.T" else down * n + columns
        total = tl.dot(left, tl.load(b + spot, (down < k) & (columns < n), 0.0), total)
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), (rows < m) & (columns < n))


@triton.jit
def matmul_by_tma(a, b, c, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    row, column = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        total = tl.dot(a.load([row, start]), b.load([column, start]).T, total)
    c.store([row, column], total.to(tl.float16))


@triton.jit
def matmul_by_built_maps(a, b, c, m, n, k, SIDE: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [SIDE, SIDE])
    right = tl.make_tensor_descriptor(b, [n, k], [k, 1], [SIDE, SIDE])
    out = tl.make_tensor_descriptor(c, [m, n], [n, 1], [SIDE, SIDE])
    matmul_by_tma(left, right, out, k, SIDE, SIDE, SIDE)


@triton.jit
def block_scaled_matmul(
    a, a_scales, b, b_scales, c, n, k, TILE: tl.constexpr, BK: tl.constexpr, BLOCK: tl.constexpr
):
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(k // BK):
        pairs = step * (BK // 2) + tl.arange(0, BK // 2)
        blocks = (step * (BK // BLOCK) + tl.arange(0, BK // BLOCK))[None, :]
        left = tl.load(a + rows * (k // 2) + pairs[None, :])
        right = tl.load(b + columns[None, :] * (k // 2) + pairs[:, None])
        left_scales = tl.load(a_scales + rows * (k // BLOCK) + blocks)
        right_scales = tl.load(b_scales + columns[:, None] * (k // BLOCK) + blocks)
        total = tl.dot_scaled(left, left_scales, "e2m1", right, right_scales, "e2m1", total)
    tl.store(c + rows * n + columns[None, :], total)


M, N, K = 80, 144, 400
NO_SCRATCH = (0, 0)
TOLERANCE = {F32: 1e-6, F16: 3e-4, BF16: 2e-3}


def run(kernel, tile, args, shape=(M, N), **options):
    grid, block = (
        (-(-shape[0] // tile[0]), -(-shape[1] // tile[1])),
        (32 * kernel.metadata.num_warps,),
    )
    rk.emulator.run(
        kernel.asm["ptx"], grid, block, (*args, *NO_SCRATCH), kernel.metadata.shared, **options
    )


def pointer_matmul(arch, tile, warps, stages, form, dtype=F16, out_dtype=F32, **options):
    names = {F16: "*fp16", BF16: "*bf16", F32: "*fp32"}
    constants = dict(zip(("BM", "BN", "BK", "FORM"), (*tile, form), strict=True))
    signature = {"a": names[dtype], "b": names[dtype], "c": names[out_dtype]}
    kernel = compiled(
        matmul, signature | dict.fromkeys("mnk", "i32"), constants, range(6), arch, warps, stages
    )
    a, b, c = (
        normal(M, K, dtype=dtype),
        normal(K, N, dtype=dtype),
        np.full((M, N), np.nan, out_dtype),
    )
    operands = a.T.copy() if form == "a.T" else a, b.T.copy() if form == "b.T" else b
    run(kernel, tile, (*operands, c, *np.int32([M, N, K])), **options)
    assert relative_error(c, reference(a, b) * (2 if form == "2a" else 1)) < TOLERANCE[out_dtype]
    return kernel.asm["ptx"]


# On sm_90, Triton turns to wgmma from 64 rows and four warps. These stay on mma.sync.
@pytest.mark.parametrize(
    "case",
    [
        (80, (16, 16, 16), 1, 1, "", F16, F32),
        (80, (32, 32, 64), 2, 4, "b.T", F16, F32),
        (80, (64, 64, 32), 4, 3, "b.T", F16, F16),
        (80, (128, 64, 64), 8, 3, "", F16, F32),
        (80, (64, 128, 32), 4, 2, "", BF16, BF16),
        (90, (32, 64, 32), 4, 3, "", F16, F16),
        (90, (16, 128, 64), 4, 4, "b.T", F16, F32),
        (90, (64, 32, 16), 2, 2, "b.T", F16, F32),
        (90, (32, 32, 128), 8, 3, "", BF16, F32),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_mma(case):
    ptx = pointer_matmul(*case)
    assert "mma.sync.aligned.m16n8k16" in ptx
    assert ("cp.async" in ptx) == (case[3] > 1)


@pytest.mark.parametrize(
    "case",
    [
        (90, (64, 64, 16), 4, 1, "b.T"),
        (90, (64, 64, 32), 4, 3, ""),
        (90, (128, 128, 64), 8, 3, "b.T", BF16),
        (90, (128, 128, 128), 4, 2, "a.T"),
        (90, (64, 16, 32), 4, 3, ""),
        (90, (64, 64, 32), 4, 1, "2a"),
        (90, (128, 128, 64), 8, 1, "2a", BF16),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_wgmma(case):
    ptx = pointer_matmul(*case, unfenced_copies=True)
    a_in_registers = re.search(r"wgmma\.mma_async\S+ \{[^}]*\}, \{", ptx) is not None
    assert "wgmma.mma_async" in ptx
    assert a_in_registers == (case[4] == "2a")


def test_registers_that_triton_leaves_for_the_assembler_to_rename_are_noticed():
    with pytest.raises(rk.emulator.KernelFault, match=r"async.*while a wgmma owns it"):
        pointer_matmul(90, (64, 64, 32), 4, 3, "2a", unfenced_copies=True)


def test_the_proxy_fence_that_triton_omits_is_noticed():
    with pytest.raises(
        rk.emulator.KernelFault, match=r"async.*no fence\.proxy\.async.*unfenced_copies"
    ):
        pointer_matmul(90, (64, 64, 32), 4, 3, "")


@pytest.mark.parametrize(
    ("tile", "warps", "serial"),
    [
        ((64, 64, 16), 4, False),
        ((64, 32, 32), 4, True),
        ((128, 128, 64), 8, False),
        ((64, 64, 128), 4, False),
    ],
    ids=str,
)
def test_tma(tile, warps, serial):
    (bm, bn, bk), constants = tile, dict(zip(("BM", "BN", "BK"), tile, strict=True))
    boxes = {"a": (bm, bk), "b": (bn, bk), "c": (bm, bn)}
    signature = {name: f"tensordesc<fp16[{p}, {q}]>" for name, (p, q) in boxes.items()}
    kernel = compiled(matmul_by_tma, signature | {"k": "i32"}, constants, [], 90, warps, 3)
    assert "cp.async.bulk.tensor" in kernel.asm["ptx"]

    m, n = (40, 24) if serial else (M, N)
    a, b, c, args = normal(m, K), normal(n, K), np.full((m, n), np.nan, F16), []
    for array, meta in zip((a, b, c), kernel.metadata.tensordesc_meta, strict=True):
        tensor = rk.emulator.TensorMap(
            array=array,
            item_bytes=2,
            shape=array.shape[::-1],
            strides=array.strides[:1],
            box=tuple(meta["block_size"][::-1]),
            swizzle=(0, 32, 64, 128)[meta["swizzle"]],
        )
        args += [tensor, *np.int32(array.shape), *np.int64([array.shape[1], 1])]
    run(kernel, tile, (*args, np.int32(K)), (m, n), one_warp_at_a_time=serial)
    assert relative_error(c, reference(a, b.T)) < TOLERANCE[F16]


def test_tensor_maps_that_triton_builds_in_the_kernel():
    signature = dict.fromkeys("abc", "*fp16") | dict.fromkeys("mnk", "i32")
    kernel = compiled(matmul_by_built_maps, signature, {"SIDE": 64}, range(6), 90, 4, 3)
    assert "tensormap.replace" in kernel.asm["ptx"]
    a, b, c = normal(M, K), normal(N, K), np.full((M, N), np.nan, F16)
    scratch = np.zeros(2 * 3 * kernel.metadata.global_scratch_size, np.uint8)
    args = (a, b, c, *np.int32([M, N, K]), scratch, 0)
    rk.emulator.run(kernel.asm["ptx"], (2, 3), (128,), args, kernel.metadata.shared)
    assert relative_error(c, reference(a, b.T)) < TOLERANCE[F16]


# By the values that share a scale: the scales' type in Triton and in NumPy, and a range of codes.
SCALES = {
    16: ("*fp8e4nv", ml_dtypes.float8_e4m3fn, (0, 127)),
    32: ("*u8", ml_dtypes.float8_e8m0fnu, (120, 135)),
}
E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


@cache
def block_scaled_kernel(block, tile, warps):
    scales = SCALES[block][0]
    signature = {"a": "*u8", "a_scales": scales, "b": "*u8", "b_scales": scales, "c": "*fp32"}
    signature |= dict.fromkeys("nk", "i32")
    constants = {"TILE": tile, "BK": 128, "BLOCK": block}
    return compiled(block_scaled_matmul, signature, constants, range(7), 120, warps, 2)


def block_scaled_error(block, tile, warps, side=128, k=512):
    kernel, (_, scale_type, limits) = block_scaled_kernel(block, tile, warps), SCALES[block]
    random = np.random.default_rng(block)
    codes = random.integers(0, 16, (2, side, k), np.uint8)
    scales = random.integers(*limits, (2, side, k // block), np.uint8)
    packed, c = codes[..., ::2] | codes[..., 1::2] << 4, np.full((side, side), np.nan, F32)
    args = (packed[0], scales[0], packed[1], scales[1], c, *np.int32([side, k]), *NO_SCRATCH)
    grid = (side // tile,) * 2
    rk.emulator.run(kernel.asm["ptx"], grid, (32 * warps,), args, kernel.metadata.shared)
    a, b = E2M1[codes] * scales.view(scale_type).astype(np.float64).repeat(block, 2)
    return relative_error(c, a @ b.T)


@pytest.mark.parametrize("case", [(16, 32, 2), (16, 128, 4), (32, 32, 2)], ids=str)
def test_block_scaled_mma(case):
    scaling = {16: "4X.f32.e2m1.e2m1.f32.ue4m3", 32: "2X.f32.e2m1.e2m1.f32.ue8m0"}[case[0]]
    head = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::"
    assert head + scaling in block_scaled_kernel(*case).asm["ptx"]
    assert block_scaled_error(*case) < TOLERANCE[F32]


# Nibbles swapped in both factors would only reorder the sum, on a GPU as here.
MISREADINGS = {
    "A's scales from the pair's other lane": (
        "_scale_lanes",
        lambda right: lambda lines: right(lines) ^ (lines == 16),
    ),
    "B's scales from the next four lanes": (
        "_scale_lanes",
        lambda right: lambda lines: right(lines) ^ 4 * (lines == 8),
    ),
    "A's high nibble first": (
        "fragment",
        lambda right: lambda v, lines, n: right(v[:, np.arange(8 * n) ^ (lines == 16)], lines, n),
    ),
    "B's registers exchanged": (
        "fragment",
        lambda right: lambda v, lines, n: right(v[:, np.arange(8 * n) ^ lines & 8], lines, n),
    ),
}


@pytest.mark.parametrize(("name", "spoil"), MISREADINGS.values(), ids=MISREADINGS)
def test_triton_would_show_a_misreading_of_the_block_scaled_mma(name, spoil, monkeypatch):
    monkeypatch.setattr(mma, name, spoil(getattr(mma, name)))
    monkeypatch.setattr(running, "decode", running.decode.__wrapped__)  # past the cache
    assert block_scaled_error(16, 32, 2, side=32) > 0.5

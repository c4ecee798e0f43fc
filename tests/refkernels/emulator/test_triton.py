"""An outside witness: Triton's matmuls are right on real cards, so they must be right here."""

import re

import numpy as np
import pytest

import refkernels as rk
from refkernels.accuracy import relative_error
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


M, N, K = 144, 176, 400
NO_SCRATCH = (0, 0)
TOLERANCE = {F32: 1e-6, F16: 3e-4, BF16: 2e-3}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def compiled(function, signature, constants, aligned, arch, warps, stages):
    signature |= dict.fromkeys(constants, "constexpr")
    attributes = {(i,): [["tt.divisibility", 16]] for i in aligned}
    return triton.compile(
        triton.compiler.ASTSource(function, signature, constants, attributes),
        target=triton.backends.compiler.GPUTarget("cuda", arch, 32),
        options={"num_warps": warps, "num_stages": stages},
    )


def run(kernel, tile, args, **options):
    grid, block = (-(-M // tile[0]), -(-N // tile[1])), (32 * kernel.metadata.num_warps,)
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
def test_wgmma(case):
    ptx = pointer_matmul(*case, unfenced_copies=True)
    a_in_registers = re.search(r"wgmma\.mma_async\S+ \{[^}]*\}, \{", ptx) is not None
    assert "wgmma.mma_async" in ptx
    assert a_in_registers == (case[4] == "2a")


def test_registers_that_triton_leaves_for_the_assembler_to_rename_are_noticed():
    with pytest.raises(rk.emulator.KernelFault, match=r"async.*while a wgmma owns it"):
        pointer_matmul(90, (64, 64, 32), 4, 3, "2a", unfenced_copies=True)


def test_the_proxy_fence_that_triton_omits_is_noticed():
    with pytest.raises(rk.emulator.KernelFault, match=r"async.*no fence\.proxy\.async"):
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

    a, b, c, args = normal(M, K), normal(N, K), np.full((M, N), np.nan, F16), []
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
    run(kernel, tile, (*args, np.int32(K)), one_warp_at_a_time=serial)
    assert relative_error(c, reference(a, b.T)) < TOLERANCE[F16]

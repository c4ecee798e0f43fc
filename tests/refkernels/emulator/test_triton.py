"""An outside witness: Triton's matmuls are right on real cards, so they must be right here."""

import numpy as np
import pytest

import refkernels as rk
from refkernels.accuracy import relative_error
from tests.refkernels.support import BF16, F16, F32, normal, reference

triton = pytest.importorskip("triton", reason="Triton does not exist here")
tl = triton.language


@triton.jit
def matmul(
    a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BT: tl.constexpr
):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    columns = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        across, down = (start + tl.arange(0, BK))[None, :], (start + tl.arange(0, BK))[:, None]
        left = tl.load(a + rows * k + across, (rows < m) & (across < k), 0.0)
        place = columns * k + down if BT else down * n + columns
        total = tl.dot(left, tl.load(b + place, (down < k) & (columns < n), 0.0), total)
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), (rows < m) & (columns < n))


# On sm_90, Triton turns to wgmma from 64 rows and four warps. These stay on mma.sync.
@pytest.mark.parametrize(
    ("arch", "tile", "warps", "stages", "transposed", "dtype", "out_dtype"),
    [
        (80, (16, 16, 16), 1, 1, False, F16, F32),
        (80, (32, 32, 64), 2, 4, True, F16, F32),
        (80, (64, 64, 32), 4, 3, True, F16, F16),
        (80, (128, 64, 64), 8, 3, False, F16, F32),
        (80, (64, 128, 32), 4, 2, False, BF16, BF16),
        (90, (32, 64, 32), 4, 3, False, F16, F16),
        (90, (16, 128, 64), 4, 4, True, F16, F32),
        (90, (64, 32, 16), 2, 2, True, F16, F32),
        (90, (32, 32, 128), 8, 3, False, BF16, F32),
    ],
    ids=str,
)
def test_a_triton_matmul_gives_the_product(
    arch, tile, warps, stages, transposed, dtype, out_dtype, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    names = {F16: "*fp16", BF16: "*bf16", F32: "*fp32"}
    constants = dict(zip(("BM", "BN", "BK", "BT"), (*tile, transposed), strict=True))
    signature = {"a": names[dtype], "b": names[dtype], "c": names[out_dtype]}
    signature |= dict.fromkeys("mnk", "i32") | dict.fromkeys(constants, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i in (0, 1, 2, 4, 5)}
    kernel = triton.compile(
        triton.compiler.ASTSource(matmul, signature, constants, aligned),
        target=triton.backends.compiler.GPUTarget("cuda", arch, 32),
        options={"num_warps": warps, "num_stages": stages},
    )
    ptx = kernel.asm["ptx"]
    assert "mma.sync.aligned.m16n8k16" in ptx
    assert ("cp.async" in ptx) == (stages > 1)

    m, n, k = 139, 144, 400
    a, b, c = (
        normal(m, k, dtype=dtype),
        normal(k, n, dtype=dtype),
        np.full((m, n), np.nan, out_dtype),
    )
    no_scratch = (0, 0)
    args = (a, b.T.copy() if transposed else b, c, *np.int32([m, n, k]), *no_scratch)
    grid = (-(-m // tile[0]), -(-n // tile[1]))
    rk.emulator.run(ptx, grid, (32 * warps,), args, kernel.metadata.shared)
    assert relative_error(c, reference(a, b)) < {F32: 1e-6, F16: 3e-4, BF16: 2e-3}[out_dtype]

"""The block-scaled `mma`, fed as the atoms say."""

import ml_dtypes
import numpy as np
import pytest

from layoutalg import atoms
from refkernels.emulator import KernelFault, PtxError, run
from tests.refkernels.emulator.running import compiled
from tests.refkernels.support import needs_nvrtc

pytestmark = needs_nvrtc

NVFP4 = (
    "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X"
    ".f32.e2m1.e2m1.f32.ue4m3"
)
KIND_FIRST = (
    "mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col"
    ".f32.e2m1.e2m1.f32.ue4m3"
)
MXFP4 = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0"
LANE = np.arange(32)[:, None]
RANDOM = np.random.default_rng(0)
A, B = (RANDOM.integers(0, 16, shape, np.uint8) for shape in ((16, 64), (64, 8)))
C = RANDOM.integers(-99, 99, (16, 8)).astype(np.float32)
A_SCALES, B_SCALES = (RANDOM.integers(48, 72, shape, np.uint8) for shape in ((16, 4), (4, 8)))


def kernel(instruction):
    body = f"""if (t < 32) return;
    int lane = t - 32; a += 4 * lane, b += 2 * lane, c += 4 * lane, ids += 4 * lane;
    asm("{instruction} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}}, "
        "%10, {{%12, %13}}, %11, {{%14, %15}};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(sa[lane]),
          "r"(sb[lane]), "h"(ids[0]), "h"(ids[1]), "h"(ids[2]), "h"(ids[3]));"""
    return compiled(body, "int* a, int* b, float* c, int* sa, int* sb, short* ids", arch="sm_120a")


def held(matrix, atom):
    return matrix.ravel()[atom.offsets()]


def multiply(ptx, ids=(0, 0, 0, 0), a_scales=A_SCALES, b_scales=B_SCALES):
    """Only the lanes that the selectors name give scales. The others give NaN."""
    ids = np.tile(np.int16(ids), (32, 1)) if np.ndim(ids) == 1 else ids
    a, b = held(A, atoms.MMA_M16N8K64_A), held(B, atoms.MMA_M16N8K64_B)
    c = held(C, atoms.MMA_M16N8_C)
    sa = np.where(ids[0, 1] == LANE % 4 // 2, held(a_scales, atoms.MMA_M16N8K64_A_SCALES), 255)
    sb = np.where(ids[0, 3] == LANE % 4, held(b_scales, atoms.MMA_M16N8K64_B_SCALES), 255)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4 for codes in (a, b))
    run(ptx, (1,), (64,), (*packed, c, sa, sb, ids))
    return c


def expected(a_scales, b_scales, scale_type=ml_dtypes.float8_e4m3fn):
    a, b = (codes.view(ml_dtypes.float4_e2m1fn).astype(float) for codes in (A, B))
    sa, sb = (scales.view(scale_type).astype(float) for scales in (a_scales, b_scales))
    block = 64 // len(sb)
    return held((a * sa.repeat(block, 1)) @ (b * sb.repeat(block, 0)) + C, atoms.MMA_M16N8_C)


@pytest.mark.parametrize("instruction", [NVFP4, KIND_FIRST])
@pytest.mark.parametrize("ids", [(0, 0, 0, 0), (0, 1, 0, 1), (0, 0, 0, 2), (0, 1, 0, 3)], ids=str)
def test_the_operands_lie_as_the_atoms_say(instruction, ids):
    assert np.array_equal(multiply(kernel(instruction), ids), expected(A_SCALES, B_SCALES))


@pytest.mark.parametrize(("i", "j"), [(0, 2), (2, 0)])
def test_byte_ids_pick_two_of_four_scales(i, j):
    sa, sb = A_SCALES % 4 + 126, B_SCALES % 4 + 126
    product = expected(sa[:, i : i + 2], sb[j : j + 2], ml_dtypes.float8_e8m0fnu)
    assert np.array_equal(multiply(kernel(MXFP4), (i, 1, j, 2), sa, sb), product)


@pytest.mark.parametrize("code", [0x7F, 0xB8])
def test_a_scale_that_is_no_number_spoils_its_row(code):
    scales = A_SCALES.copy()
    scales[9, 2] = code
    spoilt = np.isnan(multiply(kernel(NVFP4), a_scales=scales))
    assert np.array_equal(spoilt, atoms.MMA_M16N8_C.offsets() // 8 == 9)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ((2, 0, 0, 0), r"byte-id 2, which is not one of \[0\]"),
        ((0, 2, 0, 0), r"thread-id 2, which is not one of \[0, 1\]"),
        ((0, 0, 0, 4), "thread-id 4"),
        (np.int16(LANE // 31 * [0, 1, 0, 0]), "thread 63 .* another thread-id"),
    ],
)
def test_selectors_with_no_meaning_fault(ids, message):
    with pytest.raises(KernelFault, match=f"undefined.*{message}"):
        multiply(kernel(NVFP4), ids)


def test_another_scale_vector_is_refused():
    with pytest.raises(PtxError, match=r"does not know \.scale_vec::2X"):
        multiply(kernel(NVFP4).replace("::4X", "::2X"))

"""Launches, control flow, instructions and counts."""

import numpy as np
import pytest

import refkernels as rk
from refkernels.emulator import PtxError
from tests.refkernels.emulator.running import assembled, compiled, launch
from tests.refkernels.support import needs_nvrtc

pytestmark = needs_nvrtc
T = np.arange(64)


def ints(size=64):
    return np.zeros(size, np.int32)


def test_three_dims_and_a_partial_warp():
    body = """int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t;
    __syncthreads(); out[block * 30 + thread] = block * 100 + thread;"""
    out = ints((12, 30))
    rk.emulator.run(compiled(body), (2, 3, 2), (5, 3, 2), (out,))
    assert np.array_equal(out, 100 * np.arange(12)[:, None] + np.arange(30))


def test_divergent_loops_and_early_exits():
    body = """if (t % 7 == 0) return; int n = t, steps = 0;
    while (n != 1) { n = n % 2 ? 3 * n + 1 : n / 2; ++steps; } __syncthreads(); out[t] = steps;"""

    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    launch(body, out := ints())
    assert out.tolist() == [collatz(t) if t % 7 else 0 for t in range(64)]


def test_a_warp_gathers_after_a_rare_branch():
    body = """int v = t;
    if (__builtin_expect(out[t] == 5, 0)) { for (int i = 0; i < out[0] + 3; ++i) v += out[i]; }
    for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d); out[64 + t] = v;"""
    out = np.concatenate([T, T]).astype(np.int32)
    launch(body, out)
    assert out[64:].tolist() == [sum(range(32)) + 3] * 32 + [sum(range(32, 64))] * 32


def test_generic_pointers_reach_every_space():
    body = """extern __shared__ int s[]; int mine[2] = {-t, -t}; s[t] = 100 + t;
    int* from = out[t] % 3 == 0 ? s + t : out[t] % 3 == 1 ? mine + out[t] % 2 : out + t;
    out[t] = *(volatile int*)from * 2;"""
    launch(body, out := T.astype(np.int32), shared_mem=256)
    assert np.array_equal(out, 2 * np.choose(T % 3, [100 + T, -T, T]))


A = np.random.default_rng(0).integers(-(2**31), 2**31, 64).astype(np.int32)
B = np.where(T % 2, T - 32, A[::-1]).astype(np.int32)
WIDE, UNSIGNED = A.astype(object), A.view(np.uint32).astype(object)
BYTES = np.stack([A, B], 1).view(np.uint8)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("a / b", np.trunc(A / B)),
        ("a % b", np.fmod(A, B)),
        ("a / 7", np.trunc(A / 7)),
        ("unsigned(a) / 10u", UNSIGNED // 10),
        ("(long long)a * b", WIDE * B),
        ("(unsigned long long)(unsigned)a * 1000003ull / 48", UNSIGNED * 1000003 // 48),
        ("a >> (b & 31)", A >> (B & 31)),
        ("unsigned(a) >> (b & 31)", UNSIGNED >> (B & 31).astype(object)),
        ("(signed char)a + (unsigned short)b", A.astype(np.int8).astype(int) + B.astype(np.uint16)),
        ("(a << 9) >> 20", (A << 9) >> 20),
        (
            "__funnelshift_r(a, b, 12)",
            (B.view("u4").astype(object) << 32 | UNSIGNED) >> 12 & 2**32 - 1,
        ),
        ("max(a, b) - (long long)min(abs(b), 9)", np.maximum(WIDE, B) - np.minimum(abs(B), 9)),
        ("(int)__byte_perm(a, b, 0x1507)", BYTES[:, [7, 0, 5, 1]].copy().view(np.int32)[:, 0]),
        ("(int)(b * 0.75f)", np.trunc(B.astype("f4") * np.float32(0.75))),
        (
            "__float2int_rn(a * 4.0f)",
            np.clip(A.astype("f4").astype(float) * 4, -(2**31), 2**31 - 1),
        ),
        ("__shfl_up_sync(~0u, a, 3, 8)", A[np.where(T % 8 < 3, T, T - 3)]),
        ("__shfl_down_sync(~0u, a, 1)", A[np.where(T % 32 == 31, T, T + 1)]),
        ("__shfl_sync(~0u, a, 5, 16)", A[T // 16 * 16 + 5]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_c_expressions(expression, expected):
    out = np.zeros(64, np.int64)
    body = f"int a = as[t], b = bs[t]; out[t] = {expression};"
    launch(body, out, A, B, parameters="long long* out, int* as, int* bs")
    assert out.tolist() == [int(value) for value in expected]


@pytest.mark.parametrize(
    ("instruction", "a", "b", "c", "expected"),
    [
        ("lop3.b32 %0, %1, %2, %3, 0x1A", 0xF0, 0xCC, 0xAA, 0x1A),
        ("prmt.b32 %0, %1, %2, %3", 0x7F80, 0, 0x9810, 0x00FF7F80),
        ("bfi.b32 %0, %1, %2, %3, 4", 0xFA, 0x1111, 8, 0x1A11),
        ("bfe.s32 %0, %1, %2, %3", 0x80000000, 28, 8, 0xFFFFFFF8),
        ("dp4a.u32.s32 %0, %1, %2, %3", 0xFF010203, 0x01FF0204, 1, 255 - 1 + 4 + 12 + 1),
        ("dp2a.hi.s32.u32 %0, %1, %2, %3", 0xFFFF0100, 0xFF020909, 1, -255 + 512 + 1),
        ("shl.b32 %0, %1, %2", 1, 33, 0, 0),
        ("shr.s32 %0, %1, %2", 0x80000000, 256, 0, 0xFFFFFFFF),
        ("fma.rn.f16x2 %0, %1, %2, %3", 0x00010200, 0x3C004000, 0x80008000, 0x00010400),
        ("fma.rn.ftz.f16x2 %0, %1, %2, %3", 0x3C000200, 0x3C007800, 0x80008000, 0x3C000000),
        ("fma.rn.bf16x2 %0, %1, %2, %3", 0x80400040, 0x7B007B00, 0x80008000, 0xBB803B80),
        ("mul.rn.f32 %0, %1, %2", 0x00800000, 0x3F000000, 0, 0x00400000),
        ("mul.rn.ftz.f32 %0, %1, %2", 0x00800000, 0x3F000000, 0, 0),
        ("cvt.rn.bf16x2.f32 %0, %1, %2", 0x3F808000, 0x3F818000, 0, 0x3F803F82),
    ],
)
def test_single_instructions(instruction, a, b, c, expected):
    out = np.uint32([0, a, b, c])
    body = f'asm("{instruction};" : "=r"(out[0]) : "r"(out[1]), "r"(out[2]), "r"(out[3]));'
    launch(body, out, block=1)
    assert hex(out[0]) == hex(expected)


def test_labels_and_registers_are_local_to_their_braces():
    ptx = "{ .reg .pred p; AGAIN: add.s32 %0, %0, N; setp.lt.s32 p, %0, LIMIT; @p bra AGAIN; }"
    loop = f'asm volatile("{ptx}" : "+r"(v));'
    twice = loop.replace(" N;", " 7;").replace("LIMIT", "64") + loop.replace(" N;", " 50;").replace(
        "LIMIT", "200"
    )
    launch(f"int v = t; {twice} out[t] = v;", out := ints())
    assert out.tolist() == [64 + (t - 64) % 7 + 150 for t in range(64)]


@pytest.mark.parametrize(
    ("type_", "index", "conflicts"),
    [
        ("int", "t", 0),
        ("int", "0", 0),
        ("int", "2 * t", 1),
        ("int", "32 * t", 31),
        ("int", "33 * t", 0),
        ("short", "t", 0),
        ("int2", "t", 0),
        ("int2", "2 * t", 2),
        ("int4", "t", 0),
        ("int4", "8 * t", 28),
    ],
)
def test_bank_conflicts(type_, index, conflicts):
    body = f"extern __shared__ {type_} s[]; s[{index}] = out[0]; __syncthreads();"
    report = launch(body, ints(), block=32, shared_mem=8192, parameters=f"{type_}* out")
    assert report.bank_conflicts == conflicts


def test_sectors_are_counted_for_each_warp_and_argument():
    body = "out[t] = dense[t] + strided[8 * t] + same[0];"
    parameters = "int* out, int* dense, int* strided, int* same"
    report = launch(body, ints(), ints(), ints(512), ints(1), parameters=parameters)
    assert (report.sectors_by_arg, report.sectors_read) == ([0, 8, 64, 2], 74)


def test_a_sample_of_blocks_brings_its_clusters():
    ptx = compiled("if (t == 0) out[blockIdx.x] = 1;", attributes="__cluster_dims__(2, 1, 1)")
    assert rk.emulator.run(ptx, (8,), (32,), (out := ints(8),), blocks=[3, 6]).blocks == 4
    assert out.tolist() == [0, 0, 1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ('if (out[0] == 12345) asm volatile("pmevent 1;");', "pmevent"),
        ('asm("prmt.b32.f4e %0, %1, %1, %1;" : "=r"(out[t]) : "r"(t));', r"\.f4e"),
        ('asm("mov.u32 %0, %%pm0;" : "=r"(out[t]));', "%pm0"),
        ("out[t] = tex1Dfetch<int>(out[0], t);", "textures"),
        ("out[t] = (long long)malloc(t);", "malloc"),
    ],
)
def test_what_is_unknown_is_named_before_anything_runs(body, named):
    with pytest.raises(PtxError, match=named):
        launch(f"out[63 - t] = 7; __syncthreads(); {body}", out := ints())
    assert not out.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ptx": "hello"}, "no .entry"),
        ({"ptx": b"\x7fELF"}, "as a str"),
        ({"kernel": "other"}, r"holds the kernels \['k'\]"),
        ({"args": (ints(),)}, "takes 2 arguments, not 1"),
        ({"args": (ints(), 1)}, "argument 1 has 8 bytes and its parameter has 4"),
        ({"args": ([1], np.int32(1))}, "argument 0 is a list"),
        ({"grid": 1}, "tuple of one to three"),
        ({"grid": (0,)}, "is outside"),
        ({"block": (1024, 2)}, "2048 threads"),
        ({"shared_mem": 2**20}, "bytes of shared memory"),
        ({"blocks": [1]}, "blocks 0 to 0"),
    ],
)
def test_a_launch_that_does_not_fit_is_refused(change, message):
    ptx = compiled("out[t] = n;", "int* out, int n")
    good = {"ptx": ptx, "grid": (1,), "block": (64,), "args": (ints(), np.int32(1))}
    with pytest.raises(PtxError, match=message):
        rk.emulator.run(**good | change)


def test_ptx_that_is_cut_short():
    ptx = assembled("")
    with pytest.raises(PtxError, match="cut short"):
        rk.emulator.run(ptx[: ptx.index("ret;")], (1,), (64,), (ints(),))


def test_the_report_counts_the_multiply_adds_that_ran():
    body = """
    @first mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
      {r0, r1, r2, r3}, {r4, r5, r6, r7}, {r8, r9}, {r0, r1, r2, r3};
    mov.u64 d0, 64; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {r0, r1, r2, r3}, d0, d0, 0, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    report = rk.emulator.run(assembled(body), (3,), (128,), (ints(),))
    assert report.multiply_adds == 3 * (16 + 64) * 8 * 16

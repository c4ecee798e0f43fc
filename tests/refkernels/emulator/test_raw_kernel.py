"""`RawKernel`: CuPy's interface, checked arguments, and what CUDA C++ gives a kernel."""

import numpy as np
import pytest

import refkernels as rk
from refkernels.emulator import KernelFault, PtxError, RawKernel
from tests.refkernels.support import BF16, needs_nvrtc

pytestmark = needs_nvrtc
T = np.arange(64)


def kernel(parameters, body, before="", options=(), **more):
    head = f'extern "C" __global__ void k({parameters}) {{ const int t = threadIdx.x;'
    return RawKernel(f"{before}\n{head}\n{body}\n}}", "k", options, **more)


SIGNED = kernel(
    "double* out, const float* __restrict__ x, int n, double a, float b, long long c, bool d, "
    "Pair p, const int* maybe, Mode mode",
    "out[0] = x[0] + n + a + b + c + d + p.first + p.rest[n] + (maybe ? *maybe : mode - ON);",
    before="struct Pair { float first; short rest[2]; };\nenum Mode { OFF, ON };\n"
    "#define N 4\n#define T float\n#define size 2",
    options=("-std=c++11",),
)
PAIR = np.array((0.5, [0, 64]), [("first", "f4"), ("rest", "i2", 2)])
GOOD = (np.zeros(1), np.float32([2]), 1, 4.0, np.float32(8), 16, True, PAIR, None, 1)


def test_arguments_arrive_as_cupy_passes_them():
    SIGNED((1,), (1,), GOOD)
    assert GOOD[0][0] == 2 + 1 + 4 + 8 + 16 + 1 + 0.5 + 64


@pytest.mark.parametrize(
    ("place", "wrong", "message"),
    [
        (3, 2, r"argument 3 of k is `double`.* Python int 2.*np\.float64"),
        (3, np.float32(2), r"np\.float64"),
        (4, 2.0, r"`float`.*as float64; pass an np\.float32"),
        (2, np.float32(2), r"np\.int32"),
        (2, 2**31, r"np\.int32"),
        (2, 10**30, r"np\.int32"),
        (2, np.zeros(4, np.int32), "an array of int32"),
        (5, np.int32(2), r"`long long`.*np\.int64"),
        (5, None, r"np\.int64"),
        (1, np.zeros(1), r"`float\*`.*float64.*astype\(np\.float32\)"),
        (1, np.zeros(1, np.int32), r"`float\*`.*int32"),
        (8, np.zeros(1, np.int64), r"`int\*`.*int64"),
        (8, np.zeros(1, np.float32), r"`int\*`.*float32"),
        (8, np.zeros(4, bool), r"`int\*`.*bool"),
        (1, np.zeros(4, bool), r"`float\*`.*bool"),
        (1, 3.0, "is a pointer"),
        (1, [1.0], "is a list"),
        (7, np.float32(1), "has 8 bytes"),
    ],
)
def test_an_argument_that_a_gpu_would_misread_is_refused(place, wrong, message):
    with pytest.raises(PtxError, match=message):
        SIGNED((1,), (1,), (*GOOD[:place], wrong, *GOOD[place + 1 :]))


def test_blocks_may_all_set_one_flag_but_not_to_different_values():
    mark = kernel("int* flag, int step", "if (t % 3) *flag = 1 + step * blockIdx.x;")
    mark((3,), (32,), (flag := np.zeros(1, np.int32), 0))
    assert flag[0] == 1
    with pytest.raises(KernelFault, match=r"^race"):
        mark((3,), (32,), (flag, 1))


def test_pointers_to_vectors_and_signed_integers():
    run = kernel("const float4* v, long long* wide, unsigned* words", "")
    good = [np.zeros(8, dtype) for dtype in ("f2", "i8", "u2")]
    run((1,), (1,), good)
    with pytest.raises(PtxError, match=r"`floatN\*`.*float64.*np\.float32"):
        run((1,), (1,), [np.zeros(8), *good[1:]])
    with pytest.raises(PtxError, match=r"`long long\*`.*int32"):
        run((1,), (1,), [good[0], np.zeros(8, "i4"), good[2]])


def test_pointers_to_bools_and_unsigned_words():
    run = kernel("bool* mask, unsigned long long* count, unsigned* bits, char* any", "")
    good = [np.zeros(8, dtype) for dtype in (bool, "i8", "f4", bool)]
    run((1,), (1,), good)
    with pytest.raises(PtxError, match=r"`bool\*`.*int32.*np\.bool"):
        run((1,), (1,), [np.zeros(8, "i4"), *good[1:]])
    with pytest.raises(PtxError, match=r"`unsigned long long\*`.*float64"):
        run((1,), (1,), [good[0], np.zeros(8), *good[2:]])


def test_dynamic_shared_memory_that_was_not_asked_for():
    run = kernel("int* y", "extern __shared__ int s[]; s[t] = t; __syncthreads(); y[t] = s[3 - t];")
    y = np.zeros(4, np.int32)
    with pytest.raises(KernelFault, match=r"^out-of-bounds.*shared_mem=, which is 0"):
        run((1,), (4,), (y,))
    run((1,), (4,), (y,), shared_mem=16)
    assert y.tolist() == [3, 2, 1, 0]


def test_a_mangled_name():
    code = "__global__ void put(float* out, float v, int i) { out[i] = v; }"
    with pytest.raises(PtxError, match=r"no kernel called put.*_Z3putPffi.*extern \"C\""):
        RawKernel(code, "put").compile()
    put = RawKernel(code, "_Z3putPffi")
    put((1,), (1,), (out := np.zeros(2, np.float32), np.float32(3), 1))
    assert out.tolist() == [0, 3]
    with pytest.raises(PtxError, match=r"np\.float32"):
        put((1,), (1,), (out, np.int32(3), 1))


def test_options_subnormals_and_edited_headers(tmp_path):
    options = ("-DSCALE=0.5f", f"-I{tmp_path}", "-std=c++11", "-lineinfo", "-arch=sm_80")
    for offset in (0, 4):
        (tmp_path / "mine.cuh").write_text(f"#define OFFSET {offset}")
        x = np.float32([2, 2.0**-126])
        scale = kernel("float* x", "x[t] = x[t] * SCALE + OFFSET;", '#include "mine.cuh"', options)
        scale((1,), (2,), (x,))
        assert x.tolist() == [1 + offset, offset]


def test_much_shared_memory_must_be_asked_for():
    fill = kernel("int* out", "extern __shared__ int s[]; s[t] = t; out[t] = s[t];")
    with pytest.raises(PtxError, match="max_dynamic_shared_size_bytes"):
        fill((1,), (1,), (np.zeros(1, np.int32),), shared_mem=50_000)
    fill.max_dynamic_shared_size_bytes = 50_000
    assert fill((1,), (1,), (np.zeros(1, np.int32),), shared_mem=50_000).blocks == 1


def test_half_and_bfloat16():
    body = """half2 v = __hfma2(h[t], __half2half2(a), __float2half2_rn(1));
    h[t] = __hmul2(v, __hgt2(v, __float2half2_rn(9)));
    b[t] = __hmax(b[t] * b[t], __float2bfloat16(4)); atomicAdd(sum, __low2half(h[t]));"""
    headers = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>"
    h, b, total = np.arange(16, dtype=np.float16), T[:8].astype(BF16), np.zeros(2, np.float16)
    run = kernel("half2* h, __nv_bfloat16* b, half a, half* sum", body, headers)
    run((1,), (8,), (h, b, np.float16(2), total))
    assert np.array_equal(h, (2 * T[:16] + 1) * (T[:16] > 4))
    assert np.array_equal(b, np.maximum(T[:8] ** 2, 4))
    assert total[0] == h[::2].sum()
    with pytest.raises(PtxError, match=r"`half\*`.*float32"):
        run((1,), (8,), (h.astype("f4"), b, np.float16(2), total))
    with pytest.raises(PtxError, match=r"`__nv_bfloat16\*`.*float16"):
        run((1,), (8,), (h, h, np.float16(2), total))


GROUPS = """#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
namespace cg = cooperative_groups;"""


def test_cooperative_groups():
    body = """auto block = cg::this_thread_block(); auto grid = cg::this_grid();
    int* mine = out + 4 * grid.thread_rank();
    mine[0] = cg::reduce(cg::tiled_partition<8>(block), t, cg::plus<int>());
    if (t % 3 == 0) mine[1] = cg::coalesced_threads().thread_rank();
    mine[2] = cg::reduce(cg::tiled_partition<64>(block), t + int(blockIdx.x), cg::plus<int>());
    grid.sync();
    mine[3] = out[4 * (grid.size() - 1 - grid.thread_rank()) + 2];"""
    run = kernel("int* out", body, GROUPS, enable_cooperative_groups=True)
    run((3,), (64,), (out := np.zeros((3, 64, 4), np.int32),))
    assert np.array_equal(out[1, :, 0], T.reshape(8, 8).sum(1).repeat(8))
    assert out[1, ::3, 1].tolist() == [*range(11), *range(11)]
    assert np.array_equal(out[:, 0, 2], T.sum() + 64 * np.arange(3))
    assert np.array_equal(out[:, :, 3], out[::-1, :, 2])
    run.enable_cooperative_groups = False
    with pytest.raises(KernelFault, match=r"^trap"):
        run((3,), (64,), (out,))


def test_variables_keep_their_values_between_launches():
    before = """__constant__ float taps[3] = {1, 2}; __device__ int launches;
    __device__ const float* chosen = taps + 1;"""
    run = kernel("float* out", "out[t] = taps[t] + *chosen; if (!t) ++launches;", before)
    run((1,), (3,), (out := np.zeros(4, np.float32),))
    assert out.tolist() == [3, 4, 2, 0]
    run.get_global("taps").view(np.float32)[:] = 10, 20, 30
    run((1,), (3,), (out,))
    assert out.tolist() == [30, 40, 50, 0]
    with pytest.raises(KernelFault, match="byte 12 of 12 in the variable taps"):
        run((1,), (4,), (out,))
    assert run.get_global("launches").view(np.int32)[0] == 2
    with pytest.raises(PtxError, match=r"no variable called tap, only (?!.*rk_).*'taps'"):
        run.get_global("tap")


def test_a_table_of_pointers():
    arrays = [np.zeros(2, np.float32) for _ in range(3)]
    table = np.uint64([array.ctypes.data for array in arrays])
    fill = kernel("float** table", "table[t][1] = t;")
    with pytest.raises(KernelFault, match="in no argument"):
        fill((1,), (3,), (table,))
    fill((1,), (3,), (table,), reaches=arrays)
    assert [array[1] for array in arrays] == [0, 1, 2]


CALLS = """
struct Two { double a; int b[3]; };
__device__ __noinline__ Two swap(Two v, int i) {
  v.b[i] += 1;
  return {-v.a, {v.b[2], v.b[1], v.b[0]}};
}
__device__ __noinline__ int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
__device__ __noinline__ int walk(int n, int* outer) {
  int own[2] = {n, *outer};
  return n == 0 ? *outer : walk(n - 1, own + n % 2) + own[0];
}
struct Shape { __device__ virtual int sides() const { return 3; } };
struct Square : Shape { __device__ int sides() const override { return 4; } };
__device__ __noinline__ int count(const Shape& shape) { return shape.sides(); }
__device__ int minus(int n) { return -n; }
__device__ int (*table[2])(int) = {fib, minus};
"""


def test_calls_recursion_and_function_pointers():
    body = """Two v = swap({0.5 * t, {t, 0, 7}}, t % 3); Shape s; Square q; int seed = 100;
    out[t] = v.b[2] + 2 * v.a; out[64 + t] = table[t % 2](t % 9);
    out[128 + t] = count(t % 3 ? s : static_cast<Shape&>(q)); out[192 + t] = walk(t % 5, &seed);"""
    kernel("int* out", body, CALLS)((1,), (64,), (out := np.zeros((4, 64), np.int32),))
    assert np.array_equal(out[0], T % 3 == 0)
    assert np.array_equal(
        out[1], np.where(T % 2, -(T % 9), np.take([0, 1, 1, 2, 3, 5, 8, 13, 21], T % 9))
    )
    assert np.array_equal(out[2], np.where(T % 3, 3, 4))
    assert np.array_equal(out[3], np.take([100, 101, 5, 8, 12], T % 5))


def test_endless_recursion():
    before = "__device__ __noinline__ int down(int* p) { return *p ? 0 : 3 * down(p) + p[1]; }"
    with pytest.raises(KernelFault, match="overflows its stack"):
        kernel("int* out", "out[0] = down(out);", before)((1,), (1,), (np.zeros(2, np.int32),))


def test_printf_and_assert(capsys):
    body = r"""char word[3] = {'h', char('a' + t), 0};
    printf("%d|%5.2f|%s|%-3s|%llx|%c|%u|%*d|100%%\n",
           -t, t / 4.f, "é{;}", word, 255ull << 32, 65, -1, 2, t);
    assert(t < n);"""
    run = kernel("int n", body)
    lines = [
        f"{-t}| 0.{25 * t:02}|é{{;}}|h{'ab'[t]} |ff00000000|A|4294967295| {t}|100%\n"
        for t in (0, 1)
    ]
    assert run((1,), (2,), (2,)).printed == capsys.readouterr().out == "".join(lines)
    with pytest.raises(KernelFault, match=r"^trap: thread 1 .*kernel.cu:6.*assert\(t < n\)"):
        run((1,), (2,), (1,))
    assert capsys.readouterr().out == "".join(lines)


@pytest.mark.parametrize("options", [(), ("-rdc=true",)])
def test_dynamic_parallelism_is_refused_by_name(options):
    launches = kernel("", "child<<<1, 1>>>();", "__global__ void child() {}", options)
    with pytest.raises((PtxError, rk.CompileError), match="dynamic parallelism is not emulated"):
        launches.compile()

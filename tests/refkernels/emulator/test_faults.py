"""Each kind of fault, in a deliberately broken kernel, beside the mended one."""

import pickle

import numpy as np
import pytest

import refkernels as rk
from refkernels.emulator import KernelFault
from tests.refkernels.emulator.running import compiled, launch
from tests.refkernels.support import needs_nvrtc

pytestmark = needs_nvrtc

S = "__shared__ int s[64];"
VOLATILE = "__shared__ volatile int s[64];"
COPY = (
    f'{S} asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: '
    '"r"(unsigned(__cvta_generic_to_shared(s + t))), "l"(out + t) : "memory");'
)
COMMIT = 'asm volatile("cp.async.commit_group;" ::: "memory");'


def wait(pending):
    return f'asm volatile("cp.async.wait_group {pending};" ::: "memory");'


# Each kernel has a hole `#`: what breaks it, and what mends it.
CASES = {
    "read past the end": ("out-of-bounds", "if (t == 63) out[0] = out[t + #];", "1", "0"),
    "write before the start": ("out-of-bounds", "out[t - #] = 1;", "1", "0"),
    "a wild pointer": ("out-of-bounds", "out[t + (#ll << 45)] = 1;", "1", "0"),
    "past a shared array": ("out-of-bounds", f"{VOLATILE} s[t + #] = 1;", "1", "0"),
    "past a local array": (
        "out-of-bounds",
        "volatile int a[4] = {}; a[t % #] = 1; out[t] = a[0];",
        "5",
        "4",
    ),
    "a misaligned global vector": (
        "misaligned",
        "if (t == 0) *(int4*)(out + #) = int4{1, 2, 3, 4};",
        "1",
        "4",
    ),
    "a misaligned shared word": (
        "misaligned",
        f"{VOLATILE} if (t == 0) *(volatile int*)((char*)s + out[0] * #) = 1;",
        "2",
        "4",
    ),
    "read after write": ("race", f"{S} s[t] = t; # out[t] = s[63 - t];", "", "__syncthreads();"),
    "a warp barrier across warps": (
        "race",
        f"{S} s[t] = t; __syncwarp(); out[t] = s[t ^ #];",
        "32",
        "1",
    ),
    "within a warp": ("race", f"{S} s[t] = t; # out[t] = s[t ^ 1];", "", "__syncwarp();"),
    "a shuffle orders nothing": (
        "race",
        f"{S} s[t] = t; int v = __shfl_xor_sync(~0u, t, 1); # out[t] = s[v];",
        "",
        "__syncwarp();",
    ),
    "write after read": (
        "race",
        f"{VOLATILE} s[t] = t; __syncthreads(); out[t] = s[63 - t]; # s[t] = 0;",
        "",
        "__syncthreads();",
    ),
    "write after an earlier read": (
        "race",
        f"{VOLATILE} s[t] = t; __syncthreads(); int v = s[63 - t]; out[t] = v + s[t]; # s[t] = 0;",
        "__syncwarp();",
        "__syncthreads();",
    ),
    "write after write": ("race", f"{VOLATILE} s[t] = 1; # s[63 - t] = 2;", "", "__syncthreads();"),
    "two lanes at once": ("race", f"{VOLATILE} s[t / #] = t;", "2", "1"),
    "bytes of one word": ("race", f"{VOLATILE} ((volatile char*)s)[t / #] = t;", "2", "1"),
    "never written": (
        "uninitialized",
        f"{S} if (t < #) s[t] = t; __syncthreads(); out[t] = s[63 - t];",
        "63",
        "64",
    ),
    "never written, but unused": (
        "uninitialized",
        f"{VOLATILE} if (t < 32) s[t] = t; __syncthreads(); int v = s[t]; out[t] = t < # ? v : 0;",
        "33",
        "32",
    ),
    "never written, under a max": (
        "uninitialized",
        f"{S} if (t < #) s[t] = t; __syncthreads(); out[t] = max(s[63 - t], 5);",
        "63",
        "64",
    ),
    "no wait": ("async", f"{COPY} {COMMIT} # out[t] = s[t];", "", wait(0)),
    "a wait that leaves it pending": (
        "async",
        f"{COPY} {COMMIT} # out[t] = s[t];",
        wait(1),
        wait(0),
    ),
    "no commit": ("async", f"{COPY} # {wait(0)} out[t] = s[t];", "", COMMIT),
    "a barrier is no wait": (
        "async",
        f"{COPY} {COMMIT} # __syncthreads(); out[t] = s[t ^ 1];",
        "",
        wait(0),
    ),
    "a wait is no barrier": (
        "race",
        f"{COPY} {COMMIT} {wait(0)} # out[t] = s[t ^ 1];",
        "",
        "__syncwarp();",
    ),
    "two barriers": (
        "deadlock",
        'if (t < 32) asm volatile("bar.sync 1, 64;"); else asm volatile("bar.sync #, 64;");',
        "2",
        "1",
    ),
    "a barrier for too many": ("deadlock", 'asm volatile("bar.sync 1, #;");', "96", "64"),
    "a warp split between barriers": (
        "deadlock",
        "if (t % 2) __syncwarp(#); __syncthreads(); out[t] = 1;",
        "~0u",
        "0xAAAAAAAAu",
    ),
    "a shuffle that half the warp skips": (
        "deadlock",
        "if (t % 2) out[t] = __shfl_xor_sync(#, t, 2); __syncthreads();",
        "~0u",
        "0xAAAAAAAAu",
    ),
}


@pytest.mark.parametrize(("kind", "body", "broken", "mended"), CASES.values(), ids=CASES)
def test_a_broken_kernel_faults_and_its_mended_twin_does_not(kind, body, broken, mended):
    out = np.ones(64, np.int32)
    with pytest.raises(KernelFault) as caught:
        launch(body.replace("#", broken), out)
    assert caught.value.kind == kind
    assert caught.value.line.endswith("kernel.cu:3")
    assert (out == 1).all()
    assert launch(body.replace("#", mended), out).blocks == 1


def test_a_fault_names_its_thread_and_the_line_through_inlining():
    helper = "__device__ void put(int* p, int i) { p[i] = 1; }\n"
    with pytest.raises(KernelFault) as caught:
        launch("put(out, blockIdx.x * 64 + t);", np.zeros(133, np.int32), grid=3, before=helper)
    fault = pickle.loads(pickle.dumps(caught.value))
    assert (fault.block, fault.thread, fault.line) == (2, 5, "kernel.cu:1 < kernel.cu:4")
    assert "thread 5 of block 2" in str(fault)
    assert "byte 532 of 532 in argument 0" in str(fault)


@pytest.mark.parametrize("grid", [2, 200])
def test_two_blocks_write_one_byte(grid):
    body = "if (t == 0 && (blockIdx.x == 0 || blockIdx.x == gridDim.x - 1)) out[0] = 1;"
    with pytest.raises(KernelFault, match=r"race.*as another block does"):
        launch(body, np.zeros(1, np.int32), grid=grid)


def test_a_read_only_array_is_not_written():
    with pytest.raises(KernelFault, match="read-only"):
        launch("out[t] = 1;", np.frombuffer(bytes(256), np.int32))


@pytest.mark.parametrize("flag", ["((volatile int*)out)[0]", "s[t]"])
def test_an_endless_loop(flag):
    ptx = compiled(f"{VOLATILE} s[t] = 0; __syncthreads(); while ({flag} == 0) {{}}")
    with pytest.raises(KernelFault, match=r"deadlock.*max_steps=1000"):
        rk.emulator.run(ptx, (1,), (32,), (np.zeros(1, np.int32),), max_steps=1000)

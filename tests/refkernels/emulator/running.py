import os
import tempfile
from unittest import mock

import numpy as np

import refkernels as rk
from refkernels.compile.nvrtc import compile_source


def compiled(body, parameters="int* out", attributes="", before="", arch="sm_90"):
    """The kernel's body starts on line 3 of kernel.cu."""
    head = f'{before} extern "C" __global__ void {attributes} k({parameters}) {{'
    return compile_source(f"{head}\nconst int t = threadIdx.x;\n{body}\n}}", arch).ptx


def launch(body, *args, grid=1, block=64, shared_mem=0, **source):
    return rk.emulator.run(compiled(body, **source), (grid,), (block,), args, shared_mem)


def compiled_by_triton(function, signature, constants, aligned, arch, warps, stages):
    import triton

    signature |= dict.fromkeys(constants, "constexpr")
    attributes = {(i,): [["tt.divisibility", 16]] for i in aligned}
    with tempfile.TemporaryDirectory() as own, mock.patch.dict(os.environ, TRITON_CACHE_DIR=own):
        return triton.compile(
            triton.compiler.ASTSource(function, signature, constants, attributes),
            target=triton.backends.compiler.GPUTarget("cuda", arch, 32),
            options={"num_warps": warps, "num_stages": stages},
        )


def assembled(body, before="", attributes="", target="sm_90a"):
    """Hand-written PTX, which needs no compiler.

    `t` is the thread, `lane` its lane, `odd` tells whether that is odd, `first` whether the warp
    is the block's first, and `zero` whether the thread is. `base` is the one argument, `out` the
    thread's own word of it, `s` the address of 4 KB of shared memory and `mine` its word of those.
    """
    return f""".version 8.8
.target {target}
.address_size 64
{before}
.visible .entry k(.param .u64 argument) {attributes} {{
  .reg .pred p, q, odd, first, zero;
  .reg .b32 t, lane, s, mine, r<10>;
  .reg .b64 base, out, d<4>;
  .shared .align 1024 .b8 tile[4096];
  mov.u32 t, %tid.x; mov.u32 lane, %laneid; and.b32 r0, t, 1;
  setp.eq.u32 odd, r0, 1; setp.lt.u32 first, t, 32; setp.eq.u32 zero, t, 0;
  mov.u32 s, tile; mad.lo.u32 mine, t, 4, s;
  ld.param.u64 base, [argument]; mad.wide.u32 out, t, 4, base;
  {body}
  ret;
}}"""


def run_ptx(body, *, block=64, grid=1, before="", attributes="", target="sm_90a", **options):
    """Run `assembled(body)`, and return the argument's words."""
    out = np.zeros(max(block, 256), np.int32)
    ptx = assembled(body, before, attributes, target)
    rk.emulator.run(ptx, (grid,), (block,), (out,), **options)
    return out[:block]
